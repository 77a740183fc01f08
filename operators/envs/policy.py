"""The contract between `collect` and a user's policy."""

from typing import Any, NamedTuple

from ..errors import UserCodeError


class PolicyOutput(NamedTuple):
    """An action, or a batch of them, with values to store beside it as `info/policy/<key>`."""

    action: Any
    extras: dict[str, Any]


class PolicyError(UserCodeError):
    """The policy broke its contract, or its server is gone. That ends the run, and is the failure of no episode."""
