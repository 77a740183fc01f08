"""Turning the values of several steps into the rows of columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from ..model.columns import Array, Values
from ..model.rows import stack_rows, with_gaps
from ..model.schema import Shapes, is_storable_text
from ..model.spaces import AnySpace
from .copying import NUMBERS, Unstorable

# What a space says about nesting: the forms of its members, a leaf's shape, or None to go by the values.
Nesting: TypeAlias = "dict[str, Nesting] | Alternatives | tuple[int, ...] | None"
# Told the column and what is wrong with a value in it. If it returns, the value becomes a gap.
Refuse: TypeAlias = Callable[[str, str], None]

_NONE = type(None)
_NUMERIC = NUMBERS | {np.ndarray}
_DTYPE_OF_EMPTY = {"text": str, "bytes": object}  # NumPy takes an empty list for numbers.


@dataclass(frozen=True)
class Alternatives:
    """A OneOf whose members cannot share columns. Each has its own, as `1/<index>`, with gaps."""

    members: dict[str, Nesting]


def form_of(space: AnySpace) -> Nesting:
    if isinstance(space, spaces.Dict):
        return {str(key): form_of(member) for key, member in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return {str(place): form_of(member) for place, member in enumerate(space.spaces)}
    if isinstance(space, spaces.OneOf):
        if _would_clash(space.spaces):
            return Alternatives({str(index): form_of(member) for index, member in enumerate(space.spaces)})
        return {}
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return space.shape
    return None


def _would_clash(members: Sequence[AnySpace]) -> bool:
    """Whether one name would be both a group and a column, or hold both text and numbers."""
    kinds = [pair for member in members for pair in _kinds("", member)]
    return len(set(kinds)) > len(dict(kinds))


def _kinds(name: str, space: AnySpace) -> list[tuple[str, str]]:
    """What values of a space become where only they tell their form."""
    members: dict[Any, AnySpace] = {}
    if isinstance(space, spaces.Dict):
        members = space.spaces
    elif isinstance(space, spaces.Tuple):
        shapes = {member.shape for member in space.spaces}
        if len(shapes) == 1 and None not in shapes:
            return [(name, "numbers")]
        members = dict(enumerate(space.spaces))
    elif isinstance(space, spaces.Sequence) and form_of(space.feature_space) != space.feature_space.shape:
        return [(name, "a sequence of groups")]
    elif isinstance(space, spaces.Sequence):
        return _kinds(name, space.feature_space)
    elif isinstance(space, spaces.OneOf | spaces.Graph):
        return [(name, f"{space}")]
    elif isinstance(space, spaces.Text):
        return [(name, "text")]
    else:
        return [(name, "numbers")]
    return [(name, "group"), *(pair for key, member in members.items() for pair in _kinds(f"{name}/{key}", member))]


def declared_shapes(observation_space: AnySpace, action_space: AnySpace) -> Shapes:
    """The row shape of each column whose space fixes one."""

    def shapes(name: str, form: Nesting) -> Shapes:
        if isinstance(form, dict):
            return {leaf: shape for key, each in form.items() for leaf, shape in shapes(f"{name}/{key}", each).items()}
        if not isinstance(form, tuple):
            return {}
        return {name: list(form)}

    return shapes("observation", form_of(observation_space)) | shapes("action", form_of(action_space))


def split(name: str, rows: Sequence[Any], form: Nesting, leaves: dict[str, Sequence[Any]], refuse: Refuse) -> None:
    """Put the rows of each leaf of nested values in `leaves`, with None where a step lacks it."""
    members: dict[str, Nesting] = {}
    if type(form) is Alternatives:
        members = {"1": form.members}
        rows = [_by_index(row) for row in rows]
    elif type(form) is dict:
        members = form
    else:
        kinds = set(map(type, rows))
        has_records = form is None and tuple in kinds and any(map(_is_record, rows))
        if dict not in kinds and not has_records:
            if name in leaves:
                refuse(name, "is given twice, flat and nested")
            elif kinds != {_NONE}:
                leaves[name] = rows
            return
    groups = rows
    if set(map(type, rows)) != {dict}:
        groups = [_as_dict(name, row, refuse) for row in rows]
    for key in dict.fromkeys(chain.from_iterable(groups)):
        split(f"{name}/{key}", [group.get(key) for group in groups], members.get(str(key)), leaves, refuse)


def _by_index(row: Any) -> Any:
    if type(row) in (tuple, list) and len(row) == 2 and np.ndim(row[0]) == 0:
        return {0: row[0], 1: {str(row[0]): row[1]}}
    return row


def _is_record(row: object) -> bool:
    """A tuple of unlike things, which nests. One of like things, such as a position, is an array."""
    return type(row) is tuple and _as_array(row) is None


def _as_dict(name: str, row: Any, refuse: Refuse) -> dict[Any, Any]:
    if type(row) is dict:
        return row
    if type(row) in (tuple, list) or (type(row) is np.ndarray and row.ndim):
        return dict(enumerate(row))
    if row is not None:
        refuse(name, "holds a single value where a dict or tuple is expected")
    return {}


def stack(name: str, rows: Sequence[object], refuse: Refuse) -> Values | None:
    """One leaf's rows as an array, masked at gaps; as a list if their shape varies; None if there is nothing."""
    kinds = set(map(type, rows))
    if kinds <= _NUMERIC:
        values = _numbers(rows)
        if values is not None:
            return values
    elif kinds - {_NONE} <= _NUMERIC:
        values = _numbers([row for row in rows if row is not None])
        if values is not None:
            return with_gaps(values, [row is not None for row in rows])
    arrays = _arrays(name, rows, refuse)
    if all(array is None for array in arrays):
        return None
    return stack_rows(arrays)


def _numbers(rows: Sequence[object]) -> Array | None:
    try:
        values = np.array(rows)
    except (ValueError, TypeError):
        return None
    if values.dtype.kind not in "biufc":
        return None
    return values


def float_if_int(reward: object) -> object:
    """Environments mix 0 with floats, which would scatter episodes over shards."""
    if type(reward) is int:
        return float(reward)
    return reward


def kind_of(dtype: np.dtype[np.generic]) -> str:
    if dtype.kind in "biufc":
        return "numbers"
    if dtype.kind == "U":
        return "text"
    return "bytes"


def _arrays(name: str, rows: Sequence[object], refuse: Refuse) -> list[Array | None]:
    arrays: list[Array | None] = []
    kind = None
    for row in rows:
        array = _as_array(row)
        if type(row) is Unstorable:
            refuse(name, f"holds a {row.what}")
        elif array is None and row is not None:
            refuse(name, f"holds a {type(row).__name__} that forms no array of numbers or text")
        elif array is not None and array.size:
            kind = kind or kind_of(array.dtype)
            if kind_of(array.dtype) != kind:
                refuse(name, f"holds {kind_of(array.dtype)} after {kind}")
                array = None
        arrays.append(array)
    if kind in _DTYPE_OF_EMPTY:
        for place, array in enumerate(arrays):
            if array is not None and not array.size:
                arrays[place] = array.astype(_DTYPE_OF_EMPTY[kind])
    return arrays


def _is_plain_text(item: object) -> bool:
    return isinstance(item, str) and is_storable_text(item) and not item.endswith("\0")  # An array would drop it.


def _as_array(value: object) -> Array | None:
    if value is None or type(value) is Unstorable:
        return None
    if type(value) is bytes:
        return np.array(value, object)  # NumPy's own bytes type drops trailing zeros.
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return None
    if array.dtype.kind in "biufc":
        return array
    items = np.array(value, object)  # NumPy would turn numbers beside text into text.
    if array.dtype.kind == "U" and all(map(_is_plain_text, items.flat)):
        return array
    if array.dtype.kind == "S" and all(type(item) is bytes for item in items.flat):
        return items
    return None
