"""The map from our columns to a server's keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from ...errors import UsageError
from ...model.episode import nest
from ...model.schema import is_under
from ...model.spaces import AnySpace
from ...model.subscripts import Subscript
from ..policy import PolicyError

INSTRUCTION = "instruction"
_EXAMPLE = '{"observation/front": "observation/image", "action": "actions[:7]"}'


@dataclass(frozen=True)
class KeyMap:
    """What the user said of keys. Where several parts have one destination, they are joined in their order."""

    inputs: dict[str, list[Subscript]]  # Our columns, by the server's key.
    outputs: dict[str, list[Subscript]]  # The server's keys, by our action's column.
    named: frozenset[str]  # Our columns that it mentions, also to leave them out.

    @classmethod
    def parse(cls, given: object) -> KeyMap:
        if not isinstance(given, Mapping):
            raise UsageError(
                f"Expected the policy's `keys` to map columns to keys, as {_EXAMPLE}; found {given!r:.80}."
            )
        inputs: dict[str, list[Subscript]] = {}
        outputs, named = {}, set()
        for ours, value in given.items():
            theirs = _keys(ours, value)
            part = Subscript.parse(str(ours))
            if is_under(str(ours), "action") and not part.ranges and theirs:
                outputs[part.name] = list(map(Subscript.parse, theirs))
            elif part.name == INSTRUCTION or is_under(part.name, "observation"):
                named.add(part.name)
                for key in theirs:
                    inputs.setdefault(key, []).append(part)
            else:
                raise UsageError(
                    f"The policy's `keys` has {ours!r:.80}. Expected on the left `instruction`, an observation's "
                    f"column or a whole column of the action, as in {_EXAMPLE}."
                )
        return cls(inputs, outputs, frozenset(named))

    def check(self, observation_space: AnySpace, action_space: AnySpace) -> None:
        known = [*columns_of(observation_space, "observation"), INSTRUCTION, *columns_of(action_space, "action")]
        for name in (*sorted(self.named), *self.outputs):
            if name not in known:
                raise PolicyError(f"The policy's `keys` has {name!r}, but the columns are {', '.join(known)}.")


def _keys(ours: object, value: object) -> list[str]:
    if value is None:
        return []
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list | tuple) or not all(isinstance(key, str) for key in value):
        raise UsageError(
            f"Expected the policy's `keys` to give {ours!r:.80} a key, a list or null; found {value!r:.80}."
        )
    return list(value)


def columns_of(tree: Any, name: str) -> dict[str, Any]:
    """The leaves of a space, or of a batch of its values, by the names of their columns."""
    if isinstance(tree, spaces.Dict | spaces.Tuple):
        tree = tree.spaces
    if isinstance(tree, tuple):
        tree = dict(enumerate(tree))
    if not isinstance(tree, Mapping):
        return {name: tree}
    return {leaf: value for key, member in tree.items() for leaf, value in columns_of(member, f"{name}/{key}").items()}


def joined(parts: Sequence[Subscript], values: Mapping[str, Any], leading_axes: int) -> Any:
    """Parts side by side, where a number counts as a vector of one."""
    if len(parts) == 1:
        return parts[0].take(values[parts[0].name])
    arrays = [np.asarray(part.take(values[part.name])) for part in parts]
    return np.concatenate([array.reshape(*array.shape[:leading_axes], -1) for array in arrays], axis=-1)


def as_actions(outputs: Mapping[str, Sequence[Subscript]], arrays: Mapping[str, Any], leading_axes: int) -> Any:
    """A server's arrays as a value of the action space."""
    return nest({name: joined(parts, arrays, leading_axes) for name, parts in outputs.items()})["action"]
