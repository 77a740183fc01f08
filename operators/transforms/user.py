"""The user's own transform, and the episode that it is handed."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..corpus.comparing.exact import column_difference
from ..errors import EpisodeError, NotFoundError, StorageError, UserCodeError, describe, raised_within
from ..model.columns import Array, Column, ColumnLike, as_column, read_all
from ..model.episode import EpisodeData, count_steps, flatten, nest
from ..model.schema import ColumnType, is_under
from ..options import UserCode
from ..user_code import loading
from .changes import Changes, Dropped
from .rows import map_rows

_FIELDS = ("seed", "instruction", "metadata", "success", "complete", "splits")


class EditableEpisode(MutableMapping[str, Any]):
    """Columns by name, each read when first asked for. A prefix gives the nested dict or tuple.

    `seed`, `instruction`, `metadata`, `success`, `complete` and `splits` may be set as well.
    """

    def __init__(self, episode: EpisodeData, transform: str) -> None:
        self.key, self.num_steps = episode.key, episode.num_steps
        self.seed, self.instruction, self.splits = episode.seed, episode.instruction, episode.splits
        self.success, self.complete = episode.is_success(), episode.is_complete()
        self.metadata = copy.deepcopy(episode.metadata)
        self._columns = dict(episode.columns)
        self._copies: dict[str, Any] = {}  # Handed out, and so perhaps changed in place.
        self._transform = transform

    def __repr__(self) -> str:
        return f"<Episode {self.key!r}: {self.num_steps} steps of {', '.join(self)}>"

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._columns))

    def __len__(self) -> int:
        return len(self._columns)

    def __contains__(self, name: object) -> bool:
        return any(is_under(column, str(name)) for column in self._columns)

    def __getitem__(self, name: str) -> Any:
        if name not in self._columns:
            return nest({column[len(name) + 1 :]: self[column] for column in self._under(name)})
        if name not in self._copies:
            self._copies[name] = copy.deepcopy(read_all(self._columns[name]))
        return self._copies[name]

    def __setitem__(self, name: str, values: object) -> None:
        columns = flatten({name: values})
        for old in [column for column in self._columns if is_under(column, name)]:
            self._copies.pop(old, None)
            if old not in columns:
                del self._columns[old]
        self._columns |= columns

    def __delitem__(self, name: str) -> None:
        for column in self._under(name):
            del self._columns[column]
            self._copies.pop(column, None)

    def map(self, name: str, function: Callable[[Array], Any]) -> None:
        """Replace a column by `function` of it, a block of rows at a time, so that it need not fit in memory."""
        if self._under(name) != [name]:
            raise NotFoundError(f"{name!r} is a group. Map each of its columns: {', '.join(self._under(name))}.")
        column = as_column(self._current(name))
        if not len(column):
            return

        def call(rows: Array) -> Array:
            return np.asarray(_call(self._transform, function, rows.copy()))

        def type_of(rows: Array) -> ColumnType:
            if column.type.shape is None:
                return ColumnType.of(rows.dtype, None)
            return ColumnType.of(rows.dtype, rows.shape[1:])

        def checked(rows: Array) -> Array:
            result = call(rows)
            if result.shape[:1] != rows.shape[:1] or type_of(result) != mapped:
                raise UserCodeError(
                    f"{self._transform} mapped {len(rows)} rows to {result.dtype} of shape {result.shape}; "
                    f"expected as many rows, of {mapped}."
                )
            return result

        mapped = type_of(call(np.asarray(column.read(0, 1))))
        self[name] = map_rows(name, column, mapped, checked)

    def _under(self, name: str) -> list[str]:
        if name not in self:
            raise NotFoundError(f"There is no column {name!r}. The episode has {', '.join(self) or 'none'}.")
        return [column for column in self._columns if is_under(column, name)]

    def _current(self, name: str) -> ColumnLike:
        if name in self._copies:
            return flatten({name: self._copies[name]})[name]
        return self._columns[name]


@dataclass(frozen=True)
class UserTransform:
    """A function of an episode that the user gave. Whatever goes wrong in it is blamed on it."""

    code: UserCode
    folder: str  # The driver's, where a worker looks for the module.

    def __str__(self) -> str:
        return loading.name_of(self.code)

    def load(self) -> Callable[..., Any]:
        return loading.load(self.code, "transform", self.folder)

    def apply(self, episode: EpisodeData, changes: Changes) -> EpisodeData:
        try:
            result = self._apply(episode, changes)
            result.check_rows()
        except EpisodeError as error:
            if raised_within(error, Column):
                raise
            raise UserCodeError(f"The transform {self} gave what cannot be stored. {error}") from error
        return result

    def _apply(self, episode: EpisodeData, changes: Changes) -> EpisodeData:
        editable = EditableEpisode(episode, str(self))
        derived = {name: getattr(editable, name) for name in ("success", "complete")}
        result = _call(str(self), self.load(), editable)
        if result is None:
            changes.warnings.append(f"The transform {self} returned None for some episodes, which count as filtered.")
            raise Dropped(f"{self} returned None")
        if not isinstance(result, Mapping):
            raise UserCodeError(
                f"The transform {self} returned a {type(result).__name__}; expected the episode, a dict of columns, "
                "or None to leave the episode out."
            )
        if result is editable:
            columns = {name: editable._current(name) for name in editable}
        else:
            columns = flatten(result)
        self._compare(episode.columns, columns, changes)
        fields = {name: getattr(editable, name) for name in _FIELDS}
        for name, value in derived.items():
            if fields[name] == value:
                del fields[name]  # It is derived again from the new columns.
        steps = episode.num_steps
        if any(name not in episode.columns or len(new) != len(episode.columns[name]) for name, new in columns.items()):
            steps = count_steps(columns)
        return replace(episode, columns=columns, num_steps=steps, **fields)

    def _compare(self, old: Mapping[str, ColumnLike], new: dict[str, ColumnLike], changes: Changes) -> None:
        """Note what differs. A column that does not is put back as it was, since it may be encoded."""
        for name in old.keys() - new.keys():
            changes.drop(name, f"by {self}")
        for name, column in new.items():
            if name not in old:
                changes.added[name] = str(self)
            elif _is_unchanged(old[name], column):
                new[name] = old[name]
            else:
                changes.note(name, f"changed by {self}", is_by_user_code=True)


def _is_unchanged(old: ColumnLike, new: ColumnLike) -> bool:
    if isinstance(new, Column) and new.type.is_fixed_size:  # Mapped, and too costly to compare.
        return new is old
    return new is old or column_difference(as_column(old), as_column(new)) is None


def _call(name: str, function: Callable[..., Any], argument: object) -> Any:
    try:
        return function(argument)
    except (Exception, SystemExit) as error:
        if isinstance(error, UserCodeError | StorageError) or raised_within(error, Column):
            raise  # It has its blame already, or comes from reading the source.
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if frame.filename == frames[0].filename]
        place = ""
        if own:
            place = f" at {own[-1].filename}, line {own[-1].lineno}"
        raise UserCodeError(f"The transform {name} raised {describe(error)}{place}.") from error
