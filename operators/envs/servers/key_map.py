"""The map from our columns to a server's keys."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from ...errors import UsageError
from ...model.episode import nest
from ...model.schema import is_under
from ...model.spaces import AnySpace
from ..policy import PolicyError

INSTRUCTION = "instruction"
_SLICE = re.compile(r"(.+)\[(-?\d{0,9}):(-?\d{0,9})\]")
_EXAMPLE = '{"observation/front": "observation/image", "action": "actions[:7]"}'


@dataclass(frozen=True)
class NamedPart:
    """An array by its name, or a range of its last axis, as in `observation/state[:3]`."""

    name: str
    bounds: tuple[int | None, int | None] | None = None

    @classmethod
    def parse(cls, text: str) -> NamedPart:
        match = _SLICE.fullmatch(text)
        if match is None:
            return cls(text)
        start, stop = (int(bound) if bound not in ("", "-") else None for bound in match.groups()[1:])
        return cls(match[1], (start, stop))

    def of(self, values: Any) -> Any:
        if self.bounds is None:
            return values
        return values[..., slice(*self.bounds)]


@dataclass(frozen=True)
class KeyMap:
    """What the user said of keys. Where several parts have one destination, they are joined in their order."""

    inputs: dict[str, list[NamedPart]]  # Our columns, by the server's key.
    outputs: dict[str, list[NamedPart]]  # The server's keys, by our action's column.
    named: frozenset[str]  # Our columns that it mentions, also to leave them out.

    @classmethod
    def parse(cls, given: object) -> KeyMap:
        if not isinstance(given, Mapping):
            raise UsageError(
                f"Expected the policy's `keys` to map columns to keys, as {_EXAMPLE}; found {given!r:.80}."
            )
        inputs: dict[str, list[NamedPart]] = {}
        outputs, named = {}, set()
        for ours, value in given.items():
            theirs = _keys(ours, value)
            part = NamedPart.parse(str(ours))
            if is_under(str(ours), "action") and part.bounds is None and theirs:
                outputs[part.name] = list(map(NamedPart.parse, theirs))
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


def joined(parts: Sequence[NamedPart], values: Mapping[str, Any], leading_axes: int) -> Any:
    """Parts side by side, where a number counts as a vector of one."""
    if len(parts) == 1:
        return parts[0].of(values[parts[0].name])
    arrays = [np.asarray(part.of(values[part.name])) for part in parts]
    return np.concatenate([array.reshape(*array.shape[:leading_axes], -1) for array in arrays], axis=-1)


def as_actions(outputs: Mapping[str, Sequence[NamedPart]], arrays: Mapping[str, Any], leading_axes: int) -> Any:
    """A server's arrays as a value of the action space."""
    return nest({name: joined(parts, arrays, leading_axes) for name, parts in outputs.items()})["action"]
