"""The contract between `collect` and a user's policy."""

from typing import Any, NamedTuple


class PolicyOutput(NamedTuple):
    """An action, or a batch of them, with values to store beside it as `info/policy/<key>`."""

    action: Any
    extras: dict[str, Any]
