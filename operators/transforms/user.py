"""The user's own transform, and the episode that it is handed."""

from __future__ import annotations

import copy
import inspect
import os
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from ..corpus.comparing.exact import column_difference
from ..errors import EpisodeError, NotFoundError, StorageError, UsageError, UserCodeError, describe, raised_within
from ..model.columns import Array, Column, ColumnLike, as_column, read_all
from ..model.episode import EpisodeData, count_steps, flatten, nest
from ..model.schema import ColumnType, is_under
from ..model.step_runs import StepRuns, take_steps
from ..options import UserCode
from ..user_code import loading
from .changes import Changes, Dropped
from .rows import map_rows

_FIELDS = ("seed", "instruction", "metadata", "success", "complete", "splits")
_MOST_PIECES = 10_000
_KEY_STEPS = 9999  # Keys are padded as for this many, so that they stay the same when a source grows.
_END = object()


class EditableEpisode(MutableMapping[str, Any]):
    """Columns by name, each read when first asked for. A prefix gives the nested dict or tuple.

    `seed`, `instruction`, `metadata`, `success`, `complete` and `splits` may be set as well.
    `episode[start:stop]` and `episode[mask]` give some of its steps as another episode, and decode nothing.
    """

    def __init__(self, episode: EpisodeData, transform: str, dataset: str, fps: float | None) -> None:
        self.key, self.num_steps = episode.key, episode.num_steps
        self.dataset, self.fps = dataset, fps
        self._given = episode
        self._runs = StepRuns(((0, episode.num_steps),))  # Of the steps that the transform was handed.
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

    def __getitem__(self, name: str | slice | Array | Sequence[bool]) -> Any:
        if not isinstance(name, str):
            return self._take(name)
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

    def _take(self, steps: slice | Array | Sequence[bool]) -> EditableEpisode:
        whole = self._stored({name: self._current(name) for name in self})
        if isinstance(steps, slice):
            runs = StepRuns.of_steps(np.arange(whole.num_steps)[steps])
        else:
            runs = StepRuns.parse_mask(steps, whole.num_steps, self.key)
        if not runs or (np.diff(runs.steps()) < 0).any():
            raise UsageError(f"{steps!r:.60} takes none of its {whole.num_steps} steps in their order")
        part = EditableEpisode(take_steps(whole, runs), self._transform, self.dataset, self.fps)
        part._runs = runs
        if whole.num_steps == len(self._runs):
            part._runs = self._runs.then(runs)
        return part

    def _stored(self, columns: dict[str, ColumnLike]) -> EpisodeData:
        """The episode with these columns, and the labels that it has now."""
        given = self._given
        fields = {name: getattr(self, name) for name in _FIELDS}
        for name, derived in (("success", given.is_success()), ("complete", given.is_complete())):
            if fields[name] == derived:
                del fields[name]  # It is derived again from the new columns.
        steps = given.num_steps
        if any(name not in given.columns or len(new) != len(given.columns[name]) for name, new in columns.items()):
            steps = count_steps(columns)
        return replace(given, columns=columns, num_steps=steps, **fields)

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
    kwargs: Mapping[str, Any]

    def __str__(self) -> str:
        return loading.name_of(self.code)

    def load(self) -> Callable[..., Any]:
        return loading.load(self.code, "transform", self.folder)

    def apply(
        self, episodes: list[EpisodeData], changes: Changes, dataset: str, fps: float | None
    ) -> list[EpisodeData]:
        """All that the function makes of these episodes."""
        results = []
        try:
            for episode in episodes:
                results += self._apply(EditableEpisode(episode, str(self), dataset, fps), changes)
        except EpisodeError as error:
            if raised_within(error, Column):
                raise
            raise UserCodeError(f"The transform {self} gave what cannot be stored. {error}") from error
        if not results:
            changes.warnings.append(f"The transform {self} returned None for some episodes, which count as filtered.")
            raise Dropped(f"{self} returned None")
        return results

    def _apply(self, editable: EditableEpisode, changes: Changes) -> list[EpisodeData]:
        returned = _call(str(self), partial(self.load(), **self.kwargs), editable)
        if isinstance(returned, list | tuple | Iterator):
            returned = islice(returned, _MOST_PIECES + 1)
        else:
            returned = iter([returned])
        found: list[tuple[StepRuns, EpisodeData]] = []
        # Each is taken as it comes, since a generator may change one episode and yield it again.
        while True:
            result = _call(str(self), partial(next, returned), _END)
            if result is _END:
                break
            if result is not None:
                found.append(self._episode(editable, result, changes))
        if len(found) > _MOST_PIECES:
            raise UserCodeError(f"The transform {self} made over {_MOST_PIECES:,} episodes of one, which is the limit.")
        if len(found) > 1:
            repeats: Counter[str] = Counter()
            for runs, episode in found:
                key = episode.key = runs.piece_key(editable.key, max(editable.num_steps, _KEY_STEPS))
                if repeats[key]:
                    episode.key = f"{key[:-1]}~{repeats[key]}]"
                repeats[key] += 1
        return [episode for _, episode in found]

    def _episode(self, editable: EditableEpisode, result: object, changes: Changes) -> tuple[StepRuns, EpisodeData]:
        handed = editable._given.columns
        if isinstance(result, EditableEpisode):
            editable, columns = result, {name: result._current(name) for name in result}
        elif isinstance(result, Mapping):
            columns = flatten(result)
        else:
            raise UserCodeError(
                f"The transform {self} returned a {type(result).__name__}; expected the episode, a dict of columns, "
                "a list of those, or None to leave the episode out."
            )
        self._compare(editable._given.columns, columns, changes)
        for name in handed.keys() - editable._given.columns.keys():  # Before it took some of the steps.
            changes.drop(name, f"by {self}")
        changes.added |= dict.fromkeys(columns.keys() - handed.keys(), str(self))
        episode = editable._stored(columns)
        episode.metadata = copy.deepcopy(episode.metadata)
        episode.check_rows()
        return editable._runs, episode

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


def load_transforms(codes: Sequence[UserCode], kwargs: Mapping[str, Any]) -> tuple[UserTransform, ...]:
    """Import the user's functions, and give each the arguments that it takes."""
    transforms = []
    for code in codes:
        function, taken = loading.load(code, "transform"), {}
        if kwargs:
            parameters = list(inspect.signature(function).parameters.values())[1:]
            takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
            taken = {key: kwargs[key] for key in kwargs if takes_any or key in (each.name for each in parameters)}
        transforms.append(UserTransform(code, os.getcwd(), taken))
    unused = kwargs.keys() - {key for transform in transforms for key in transform.kwargs}
    if unused:
        raise UsageError(f"No --transform takes the argument {min(unused)!r}. Check --transform-kwargs.")
    return tuple(transforms)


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
