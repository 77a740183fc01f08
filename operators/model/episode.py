"""An episode on its way from a source or an environment to a shard."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import EpisodeError, RollmillError, UsageError
from .columns import Array, Column, ColumnLike, as_column
from .rows import stack_rows
from .schema import MAX_NESTING, is_storable_text, is_under, refuse_trailing_nul

_END_FLAGS = ("terminated", "truncated")
_PER_STEP = ("action", "reward", *_END_FLAGS)
SUCCESS_COLUMNS = ("info/success", "info/is_success")


@dataclass(slots=True)
class EpisodeData:
    """Flat columns of T or T + 1 rows, and what the index says about them.

    `success` and `complete` are worked out from the columns where they are left None.
    """

    key: str
    columns: dict[str, ColumnLike]
    num_steps: int
    seed: int | None = None
    instruction: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    success: bool | None = None
    complete: bool | None = None
    splits: tuple[str, ...] | None = None

    def check_rows(self) -> None:
        steps = self.num_steps
        for name, column in self.columns.items():
            rows = len(column)
            if rows != steps and (rows != steps + 1 or is_per_step(name)):
                expected = f"{steps} or {steps + 1}"
                if is_per_step(name):
                    expected = str(steps)
                raise EpisodeError(
                    f"{name!r} has {rows} rows, but an episode of {steps} steps needs {expected}. "
                    "Give one row per action; observations and infos may have one more."
                )

    def without(self, names: Container[str]) -> EpisodeData:
        """The same episode, less these columns."""
        return replace(self, columns={name: column for name, column in self.columns.items() if name not in names})

    def total_reward(self) -> float | None:
        """The sum over all steps, and over all agents."""
        blocks = self._numbers("reward")
        if blocks is None:
            rewards = [self._numbers(f"reward/{agent}") for agent in self._agents()]
            if not any(each is not None for each in rewards):
                return None
            blocks = (block for each in rewards for block in each or ())
        return float(sum([np.add.reduce(block, None, np.float64) for block in blocks]))

    def _agents(self) -> list[str]:
        """Those that have end flags of their own."""
        return [name.partition("/")[2] for name in self.columns if name.startswith("terminated/")]

    def is_success(self) -> bool | None:
        """Whether any step reported success."""
        if self.success is not None:
            return self.success
        for name in SUCCESS_COLUMNS:
            reported = self._numbers(name)
            if reported is not None:
                return any(block.any() for block in reported)
        return None

    def is_complete(self) -> bool | None:
        """Whether the last step has an end flag. Without both flags, their absence proves nothing."""
        if self.complete is not None:
            return self.complete
        known = 0
        for name in _END_FLAGS:
            flags = self._numbers(name, last=True)
            if flags is not None:
                if any(map(np.count_nonzero, flags)):
                    return True
                known += 1
        if known == len(_END_FLAGS):
            return False
        return self._have_all_agents_ended()

    def _have_all_agents_ended(self) -> bool | None:
        """None without agents. One that is absent from the last step has left, or never came."""
        ended = []
        for agent in self._agents():
            flags = [
                as_column(self.columns[name])
                for name in (f"terminated/{agent}", f"truncated/{agent}")
                if name in self.columns
            ]
            last = [row for column in flags for row in column.read(max(0, len(column) - 1), len(column))]
            present = [row for row in last if row is not None and not np.ma.is_masked(row)]
            if present:
                ended.append(any(map(np.any, present)))
        if not ended:
            return None
        return all(ended)

    def _numbers(self, name: str, *, last: bool = False) -> Iterable[Array] | None:
        """A numeric column, or its last row, in blocks and with its gaps as zeros; or None."""
        values = self.columns.get(name)
        if values is None:
            return None
        if type(values) is np.ndarray:
            if values.dtype.kind not in "biuf":
                return None
            return (values[-1:] if last else values,)
        column = as_column(values)
        if not column.type.is_numeric:
            return None
        spans: Iterable[tuple[int, int]] = column.spans()
        if last:
            spans = [(max(0, len(column) - 1), len(column))]
        return (np.ma.filled(np.asanyarray(column.read(*span)), 0) for span in spans)


def is_per_step(name: str) -> bool:
    return name.partition("/")[0] in _PER_STEP


def count_steps(columns: Mapping[str, ColumnLike]) -> int:
    """T: the rows of the action, reward or flags, else of the shortest column."""
    for prefix in _PER_STEP:
        for name, column in columns.items():
            if is_under(name, prefix):
                return len(column)
    return min(map(len, columns.values()), default=0)


def check_instruction(text: object, error: type[RollmillError] = UsageError) -> str | None:
    if text is None or (isinstance(text, str) and is_storable_text(text)):
        return text
    raise error(f"An instruction must be text; found {text!r:.80}.")


def flatten(tree: Mapping[str, Any]) -> dict[str, ColumnLike]:
    """Copy a user's flat or nested columns. Dicts and tuples nest; a list holds the rows."""
    return {name: to_rows(name, leaf) for name, leaf in leaves_by_name(tree, _members).items()}


def _members(name: str, node: object) -> Mapping[Any, object] | None:
    if isinstance(node, list) and any(isinstance(row, Mapping) for row in node):
        return _transpose(name, node)
    if isinstance(node, Mapping):
        return node
    return None


def leaves_by_name(
    tree: Mapping[str, Any], members_of: Callable[[str, Any], Mapping[Any, object] | None]
) -> dict[str, Any]:
    """What lies at the ends of tuples, and of whatever else `members_of` opens."""
    leaves: dict[str, Any] = {}

    def visit(name: str, node: object, depth: int) -> None:
        if depth > MAX_NESTING:
            raise EpisodeError(f"{name!r} is nested more than {MAX_NESTING} levels deep. Flatten it.")
        members = dict(enumerate(node)) if isinstance(node, tuple) else members_of(name, node)
        if members is not None:
            for key, member in members.items():
                visit(f"{name}/{key}", member, depth + 1)
        elif name in leaves:
            raise EpisodeError(f"{name!r} is given twice, flat and nested. Keep one.")
        else:
            leaves[name] = node

    for name, node in tree.items():
        visit(str(name), node, 1)
    return leaves


def _transpose(name: str, rows: list[Any]) -> dict[Any, list[Any]]:
    if not all(row is None or isinstance(row, Mapping) for row in rows):
        raise EpisodeError(f"{name!r} mixes dicts with other rows. Give every row the same structure.")
    keys = dict.fromkeys(key for row in rows for key in row or ())
    return {key: [(row or {}).get(key) for row in rows] for key in keys}


def to_rows(name: str, values: Any) -> ColumnLike:
    """A copy of `values` as a column. In a list, None is a gap and rows may differ in shape."""
    if isinstance(values, Column):
        return values
    if not isinstance(values, list):
        if np.ma.isMaskedArray(values):
            array: Array = values.copy()
        else:
            array = np.array(np.asarray(values))
        if array.ndim == 0:
            raise EpisodeError(
                f"{name!r} is one {type(values).__name__}; expected a list or array with a row per step. "
                "Put values of the whole episode in `metadata`."
            )
        if array.dtype.kind == "T":
            refuse_trailing_nul(array.flat, repr(name))
        if array.dtype.kind != "O":
            return array
        values = array.tolist()
    rows = [None if row is None else _to_row(name, row) for row in values]
    kinds = {row.dtype.kind for row in rows if row is not None}
    if len(kinds) > 1 and not kinds <= set("biufc"):
        raise EpisodeError(f"{name!r} mixes numbers, text or bytes. Give every row the same kind.")
    stacked = stack_rows(rows)
    if isinstance(stacked, list):
        return as_column(stacked)
    return stacked


def exact_array(name: str, values: object) -> Array:
    """As `np.asarray`, whose types for text and bytes drop NULs at the end. Bytes keep theirs, and text is refused."""
    array = np.asarray(values)
    if array.dtype.kind in "UT":
        refuse_trailing_nul(np.array(values, object).flat, repr(name))
    if array.dtype.kind == "S" and not isinstance(values, np.ndarray):
        return np.array(values, object)
    return array


def _to_row(name: str, value: object) -> Array:
    try:
        row = np.array(exact_array(name, value))
    except EpisodeError:
        raise
    except ValueError:
        raise EpisodeError(f"{name!r} has a row that is not rectangular. Pad it, or split the column.") from None
    if row.dtype.kind == "O" and not all(isinstance(item, bytes) for item in row.flat):
        raise EpisodeError(f"{name!r} holds a {type(value).__name__}; expected numbers, text or bytes. Convert it.")
    return row


def nest(flat: Mapping[str, Any]) -> Any:
    """Undo `flatten`. Members named 0, 1, … become a tuple."""
    groups: dict[str, dict[str, Any]] = {}
    for name, values in flat.items():
        head, _, rest = name.partition("/")
        groups.setdefault(head, {})[rest] = values
    members = {}
    for head, group in groups.items():
        members[head] = group[""] if "" in group else nest(group)
    positions = [str(position) for position in range(len(members))]
    if members and set(members) == set(positions):
        return tuple(members[key] for key in positions)
    return members
