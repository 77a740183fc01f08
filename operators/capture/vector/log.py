"""The rows of the episodes in play, sorted by episode a few megabytes at a time, and on disk once they take room."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...codecs.chunk import Codec
from ...model.columns import Array
from ...model.rows import joined_ranges
from ...model.schema import BYTES, TEXT, ColumnType
from ...storage import failures
from ..spill import spill_file
from .block import SLOT_SHIFT

SEGMENT_BYTES = 8 * 2**20
IN_MEMORY_BYTES = 128 * 2**20
_INDEX_BYTES_PER_ROW = 16
_LEAST_LIVE_SHARE = 0.25


class RowForm(NamedTuple):
    """How the log holds some rows of a column. With a codec, each row is one chunk of bytes."""

    name: str
    type: ColumnType
    codec: Codec | None = None

    @property
    def is_numbers(self) -> bool:
        return self.codec is None and self.type.is_fixed_size


def _size_of(values: Array) -> int:
    if values.dtype.hasobject:
        return values.nbytes + sum(map(len, values.flat))
    return values.nbytes


def _width_of(slots: Array, rows: Array) -> int | None:
    """How many slots there are, if the rows are whole batches end to end and mostly in use."""
    width = int(slots[-1]) + 1
    if len(slots) % width or 2 * np.count_nonzero(rows >= 0) < len(rows):
        return None
    if (slots.reshape(-1, width) != np.arange(width)).any():
        return None
    return width


def _runs(episodes: Array, rows: Array) -> tuple[Array, Array]:
    """The flat place and the length of each run down the columns of two matrices."""
    is_first, is_last = rows >= 0, rows >= 0
    is_break = (episodes[1:] != episodes[:-1]) | (rows[1:] - rows[:-1] != 1) | ~is_last[:-1]
    is_first[1:] &= is_break
    is_last[:-1] &= is_break
    firsts, lasts = np.flatnonzero(is_first.T), np.flatnonzero(is_last.T)
    columns, times = np.divmod(firsts, len(rows))
    return times * rows.shape[1] + columns, lasts - firsts + 1


class Segment:
    """Rows of some columns, in runs: consecutive rows of one episode, `stride` apart. Runs are sorted by episode."""

    def __init__(self, episodes: Array, rows: Array, values: dict[RowForm, Array]) -> None:
        slots = episodes >> SLOT_SHIFT
        width = _width_of(slots, rows)
        if width is None:
            order = np.argsort(slots.astype(np.min_scalar_type(slots.max())), kind="stable")  # By radix, if narrow.
            order = order[rows[order] >= 0]
            episodes, rows = episodes[order], rows[order]
            values = {form: each.take(order, axis=0) for form, each in values.items()}
        self.stride = width or 1
        starts, counts = _runs(episodes.reshape(-1, self.stride), rows.reshape(-1, self.stride))
        by_episode = np.argsort(episodes[starts], kind="stable")
        self.starts, self.counts = starts[by_episode], counts[by_episode]
        self.episodes, self.first_rows = episodes[self.starts], rows[self.starts]
        self.is_live = np.ones(len(starts), bool)
        self.rows, self.live_rows = len(rows), int(counts.sum())
        self._values = values
        self.sizes = {form: _size_of(each) for form, each in self._values.items()}
        self.bytes_in_memory = sum(self.sizes.values())
        self._file: tuple[Path, dict[RowForm, tuple[int, int]]] | None = None

    def runs_of(self, episodes: Array) -> tuple[Array, Array]:
        """The runs of some episodes, and for each run its episode's place among them."""
        firsts = self.episodes.searchsorted(episodes)
        counts = self.episodes.searchsorted(episodes, "right") - firsts
        return joined_ranges(firsts, counts), np.repeat(np.arange(len(episodes)), counts)

    def take(self, form: RowForm, places: Array) -> Array:
        if self._file is None:
            return self._values[form].take(places, axis=0)
        path, ranges = self._file
        with failures.explained("read", path):
            stored = np.memmap(path, np.uint8, "r")[slice(*ranges[form])]  # Unmapped at once: no file stays open.
        shape = _shape_in_log(form)
        if form.is_numbers:
            rows = np.asarray(stored).view(form.type.numpy_dtype).reshape(self.rows, *shape)
            return rows.take(places, axis=0)
        width = math.prod(shape)
        items = pa.ipc.read_record_batch(pa.py_buffer(stored), _schema(form)).column(0)
        values: Array = items.take(joined_ranges(places * width, np.full(len(places), width))).to_numpy(False)
        if form.type.dtype == TEXT:
            values = values.astype(str)
        return values.reshape(len(places), *shape)

    def spill(self) -> None:
        path, ranges = spill_file(self), {}
        with failures.explained("write", path), path.open("wb") as file:
            for form, values in self._values.items():
                start = file.tell()
                if form.is_numbers:
                    file.write(values.reshape(-1).view(np.uint8).data)
                else:
                    file.write(pa.record_batch([values.reshape(-1).tolist()], _schema(form)).serialize())
                ranges[form] = start, file.tell()
                file.write(bytes(64 - file.tell() % 64))  # Arrow wants its buffers aligned.
        self._file, self._values, self.bytes_in_memory = (path, ranges), {}, 0


def _shape_in_log(form: RowForm) -> tuple[int, ...]:
    if form.codec:
        return ()
    return form.type.shape or ()


def _schema(form: RowForm) -> pa.Schema:
    if form.codec or form.type.dtype == BYTES:
        return pa.schema([("items", pa.large_binary())])
    return pa.schema([("items", pa.large_string())])


class Runs(NamedTuple):
    """What one segment holds of some episodes."""

    segment: Segment
    owners: Array  # The place of each run's episode among them.
    first_rows: Array
    starts: Array
    counts: Array


class RowLog:
    """Keeps rows until their episodes are forgotten. It holds no file open, and little in memory."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[RowForm, ...], list[tuple[Array, ...]]] = {}
        self._waiting_bytes = 0
        self._segments: list[Segment] = []

    def add(self, episodes: Array, rows: Array, values: Mapping[RowForm, Array]) -> None:
        self._waiting.setdefault(tuple(values), []).append((episodes, rows, *values.values()))
        self._waiting_bytes += sum(map(_size_of, values.values())) + _INDEX_BYTES_PER_ROW * len(rows) + 1000

    def sort_if_due(self) -> None:
        if self._waiting_bytes >= SEGMENT_BYTES:
            self.sort()

    def sort(self) -> None:
        """Make all rows findable. If the disk is full this raises, and they stay in memory."""
        waiting, self._waiting, self._waiting_bytes = self._waiting, {}, 0
        for forms, additions in waiting.items():
            episodes, rows, *values = map(np.concatenate, zip(*additions, strict=True))
            if len(rows) and rows.max() >= 0:
                self._segments.append(Segment(episodes, rows, dict(zip(forms, values, strict=True))))
        excess = sum(segment.bytes_in_memory for segment in self._segments) - IN_MEMORY_BYTES
        for segment in sorted(self._segments, key=lambda segment: -segment.bytes_in_memory):
            if excess <= 0:
                break
            excess -= segment.bytes_in_memory
            segment.spill()

    def row_bytes(self) -> dict[RowForm, float]:
        """What a row of each form takes here, as of late."""
        return {form: size / segment.rows for segment in self._segments for form, size in segment.sizes.items()}

    def find(self, episodes: Array) -> Iterator[Runs]:
        order = np.argsort(episodes)  # Searching is several times faster in order.
        ascending = episodes[order]
        for segment in self._segments:
            runs, owners = segment.runs_of(ascending)
            if len(runs):
                yield Runs(segment, order[owners], segment.first_rows[runs], segment.starts[runs], segment.counts[runs])

    def forget(self, episodes: Array) -> None:
        """A segment goes with its last episode. The rest of one that is mostly gone moves on, so none is pinned."""
        episodes = np.sort(episodes)
        for segment in self._segments:
            runs, _ = segment.runs_of(episodes)
            segment.is_live[runs] = False
            segment.live_rows -= int(segment.counts[runs].sum())
        for segment in [each for each in self._segments if each.live_rows < _LEAST_LIVE_SHARE * each.rows]:
            if segment.live_rows:
                live = segment.is_live
                counts = segment.counts[live]
                places = joined_ranges(segment.starts[live], counts, segment.stride)
                values = {form: segment.take(form, places) for form in segment.sizes}
                self.add(
                    np.repeat(segment.episodes[live], counts), joined_ranges(segment.first_rows[live], counts), values
                )
            self._segments.remove(segment)
            self.sort_if_due()
