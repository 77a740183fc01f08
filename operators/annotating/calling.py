"""Calling the user's function on an episode, whole or in blocks, and checking what it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np

from ..capture.column_buffer import ColumnBuffer
from ..capture.spill import Spill
from ..corpus.index.index import Index
from ..corpus.reading.episode import Episode
from ..corpus.reading.locator import column_lengths
from ..errors import EpisodeError, RollmillError, UserCodeError, describe
from ..model.columns import BLOCK_BYTES, Column, ColumnLike, as_column
from ..model.episode import EpisodeData, check_instruction, flatten, to_rows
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
        except (Exception, SystemExit) as error:
            raise UserCodeError(f"Making {name_of(self._code)} raised {describe(error)}") from error
        if not callable(instance):
            raise UserCodeError(f"{name_of(self._code)} cannot be called. Give it a method __call__(self, episode).")
        return instance

    def __call__(self, index: Index, row: dict[str, Any]) -> Annotated:
        episode, size = Episode(index, row), self._block_steps
        if size is None:
            return self._call(episode, f"episode {episode.id!r}", is_last=True)
        if episode.num_steps <= size:
            return self._call(StepBlock(index, row, 0, episode.num_steps), f"episode {episode.id!r}", is_last=True)
        joined = _JoinedBlocks()
        for start in range(0, episode.num_steps, size):
            stop = min(start + size, episode.num_steps)
            block, where = StepBlock(index, row, start, stop), f"steps {start} to {stop} of episode {episode.id!r}"
            part = self._call(block, where, is_last=block.is_last)
            with _checking(where):
                joined.add(start, part)
        return joined.finish()

    def _call(self, episode: Episode, where: str, *, is_last: bool) -> Annotated:
        function = self.prepare()
        try:
            returned = function(episode)
        except RollmillError:
            raise
        except (Exception, SystemExit) as error:
            raise UserCodeError(f"The function raised on {where}: {describe(error)}") from error
        with _checking(where):
            annotated = _parsed(returned)
            _check_rows(annotated.columns, episode.num_steps, is_last)
        return annotated


@contextmanager
def _checking(where: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RuntimeError) as error:  # Tensors that NumPy cannot take raise the last two.
        raise EpisodeError(f"What the function returned for {where} cannot be stored. {error}") from error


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


class _JoinedBlocks:
    """The results of an episode's blocks. Large columns wait on the local disk, so its length costs no memory."""

    def __init__(self) -> None:
        self._whole = Annotated()
        self._spill = Spill(BLOCK_BYTES)
        self._buffers: dict[str, ColumnBuffer] = {}
        self._rows: dict[str, int] = {}

    def add(self, start: int, part: Annotated) -> None:
        if start == 0:
            self._buffers = {name: ColumnBuffer(name, self._spill, None, _refuse, 0) for name in part.columns}
        if part.columns.keys() != self._buffers.keys():
            raise EpisodeError(
                f"Expected the columns {list(self._buffers)} from each block, found {list(part.columns)}."
            )
        self._whole.labels |= part.labels
        self._whole.metadata |= part.metadata
        for name, column in part.columns.items():
            self._rows[name] = start + len(column)
            if not _is_all_none(column):
                self._buffers[name].add_column(start, as_column(column))

    def finish(self) -> Annotated:
        for name, rows in self._rows.items():
            self._whole.columns[name] = self._buffers[name].finish(rows) or to_rows(name, [None] * rows)
        return self._whole


def _is_all_none(column: ColumnLike) -> bool:
    """Whether this is what a list of nothing but None becomes, which says nothing of the column's type."""
    if not isinstance(column, np.ma.MaskedArray):
        return False
    return column.ndim == 1 and column.dtype == np.float64 and not column.count()


def _refuse(name: str, fault: str) -> NoReturn:
    raise EpisodeError(f"{name!r} {fault}. Give every row the same kind.")
