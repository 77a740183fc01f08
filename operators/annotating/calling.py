"""Calling the user's function on an episode, whole or in blocks, and checking what it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..corpus.index.index import Index
from ..corpus.reading.episode import Episode
from ..corpus.reading.locator import column_lengths
from ..errors import EpisodeError, RollmillError, UserCodeError, describe, reworded
from ..model.columns import Column, ColumnLike, as_column, concatenate
from ..model.episode import EpisodeData, check_instruction, flatten
from ..model.json_values import to_plain
from ..options import UserCode
from ..user_code.loading import load, name_of


@dataclass
class Annotated:
    """What a function gave for one episode."""

    columns: dict[str, ColumnLike] = field(default_factory=dict)
    labels: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)


class StepBlock(Episode):
    """Some steps of an episode, from `start` on. Only the last block has the final row of a column with T + 1."""

    def __init__(self, index: Index, row: dict[str, Any], start: int, stop: int) -> None:
        super().__init__(index, row)
        self.start = start
        self.is_last = stop == self.num_steps
        self.num_steps = stop - start

    @cached_property
    def _lengths(self) -> dict[str, int]:
        lengths = column_lengths(self._index, self._row)
        if self.is_last:
            return {name: rows - self.start for name, rows in lengths.items()}
        return dict.fromkeys(lengths, self.num_steps)

    def _column(self, name: str) -> Column:
        return super()._column(name).slice(self.start, self.start + self._lengths[name])


class Caller:
    """The user's function, or an instance of their class, which is made in the process that first calls it."""

    def __init__(self, code: UserCode, keywords: Mapping[str, Any], block_steps: int | None) -> None:
        self._code, self._keywords, self._block_steps = code, keywords, block_steps
        self._function: Callable[[Episode], object] | None = None

    def prepare(self) -> Callable[[Episode], object]:
        if self._function is None:
            self._function = self._make()
        return self._function

    def _make(self) -> Callable[[Episode], object]:
        loaded = load(self._code, "function")
        if not inspect.isclass(loaded.func if isinstance(loaded, partial) else loaded):
            return partial(loaded, **self._keywords)
        try:
            instance: Callable[[Episode], object] = loaded(**self._keywords)
        except Exception as error:
            raise UserCodeError(f"Making {name_of(self._code)} raised {describe(error)}") from error
        if not callable(instance):
            raise UserCodeError(f"{name_of(self._code)} cannot be called. Give it a method __call__(self, episode).")
        return instance

    def __call__(self, index: Index, row: dict[str, Any]) -> Annotated:
        parts = [self._call(part, where, is_last) for part, where, is_last in self._parts(index, row)]
        if len(parts) == 1:
            return parts[0]
        try:
            return _joined(parts)
        except EpisodeError as error:
            raise reworded(error, f"The blocks of episode {Episode(index, row).id!r} differ. {error}") from error

    def _parts(self, index: Index, row: dict[str, Any]) -> Iterator[tuple[Episode, str, bool]]:
        """What the function is called with, its name for messages, and whether it reaches the episode's end."""
        if self._block_steps is None:
            episode = Episode(index, row)
            yield episode, f"episode {episode.id!r}", True
            return
        for start in range(0, max(1, row["num_steps"]), self._block_steps):
            stop = min(start + self._block_steps, row["num_steps"])
            block = StepBlock(index, row, start, stop)
            yield block, f"steps {start} to {stop} of episode {block.id!r}", block.is_last

    def _call(self, episode: Episode, where: str, is_last: bool) -> Annotated:
        function = self.prepare()
        try:
            returned = function(episode)
        except RollmillError:
            raise
        except Exception as error:
            raise UserCodeError(f"The function raised on {where}: {describe(error)}") from error
        try:
            annotated = _parsed(returned)
            _check_rows(annotated.columns, episode.num_steps, is_last)
        except (ValueError, TypeError, RuntimeError) as error:  # Tensors that NumPy cannot take raise the last two.
            raise EpisodeError(f"What the function returned for {where} cannot be stored. {error}") from error
        return annotated


def _parsed(returned: object) -> Annotated:
    if not isinstance(returned, Mapping):
        raise EpisodeError(f"Expected a dict of new columns, such as {{'value': array}}; found {returned!r:.80}.")
    columns = dict(returned)
    labels = {name: columns.pop(name) for name in ("instruction", "success") if name in columns}
    check_instruction(labels.get("instruction"), EpisodeError)
    success = labels.get("success")
    if success is not None:
        if np.ndim(success) or success not in (True, False):
            raise EpisodeError(
                f"'success' labels the episode, and must be True, False or None; found {success!r:.80}. "
                "Give a column another name."
            )
        labels["success"] = bool(success)
    metadata = columns.pop("metadata", None)
    if not isinstance(metadata, Mapping | None):
        raise EpisodeError(f"Metadata must be a dict; found {metadata!r:.80}.")
    return Annotated(flatten(columns), labels, to_plain(metadata or {}))


def _check_rows(columns: dict[str, ColumnLike], steps: int, is_last: bool) -> None:
    if is_last:
        EpisodeData("", columns, steps).check_rows()
        return
    for name, column in columns.items():
        if len(column) != steps:
            raise EpisodeError(
                f"{name!r} has {len(column)} rows, but the block has {steps} steps. Give a row for each."
            )


def _joined(parts: list[Annotated]) -> Annotated:
    whole = Annotated()
    names = parts[0].columns.keys()
    for part in parts:
        if part.columns.keys() != names:
            raise EpisodeError(f"Expected the columns {list(names)} from each, found {list(part.columns)}.")
        whole.labels |= part.labels
        whole.metadata |= part.metadata
    whole.columns = {name: concatenate([as_column(part.columns[name]) for part in parts]) for name in names}
    return whole
