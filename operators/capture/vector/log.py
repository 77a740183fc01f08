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
from ...model.rows import joined_ranges, places_among
from ...model.schema import BYTES, TEXT, ColumnType
from ...storage import failures, scratch_file
from .block import NO_ROW, SLOT_SHIFT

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


def _width_of(episodes: Array) -> int | None:
    """How many slots there are, if these seem to be whole batches end to end. A wrong guess only makes runs short."""
    width: int = (episodes.item(-1) >> SLOT_SHIFT) + 1  # 0 for the first slot before its first episode.
    if not width or len(episodes) % width:
        return None
    if [episodes.item(at) >> SLOT_SHIFT for at in (0, width - 1, -width)] == [0, width - 1, 0]:
        return width
    return None


def _runs(episodes: Array, rows: Array) -> tuple[Array, Array]:
    """The flat place and the length of each run down the columns of two matrices."""
    is_first = np.ones(rows.shape, bool)
    is_first[1:] = (episodes[1:] != episodes[:-1]) | (rows[1:] - rows[:-1] != 1)
    firsts = np.flatnonzero(is_first.T)
    counts = np.diff(firsts, append=rows.size)
    columns, times = np.divmod(firsts, len(rows))
    starts = times * rows.shape[1] + columns
    is_unused = rows.take(starts) == NO_ROW  # Row 0 may follow it in its run.
    starts, counts = starts + is_unused * rows.shape[1], counts - is_unused
    return starts[counts > 0], counts[counts > 0]


class Segment:
    """Rows of some columns, in runs: consecutive rows of one episode, `stride` apart. Runs are sorted by episode."""

    def __init__(self, episodes: Array, rows: Array, values: dict[RowForm, Array], width: int | None) -> None:
        """With a `width`, the rows are whole batches end to end. They then stay in place if most are in use."""
        if width is None or 2 * np.count_nonzero(rows >= 0) < len(rows):
            width, slots = 1, episodes >> SLOT_SHIFT
            order = np.argsort(slots.astype(np.min_scalar_type(slots.max())), kind="stable")  # By radix, if narrow.
            order = order[rows[order] >= 0]
            episodes, rows = episodes[order], rows[order]
            values = {form: each.take(order, axis=0) for form, each in values.items()}
        self.stride = width
        starts, counts = _runs(episodes.reshape(-1, self.stride), rows.reshape(-1, self.stride))
        by_episode = np.argsort(episodes[starts], kind="stable")
        self.starts, self.counts = starts[by_episode], counts[by_episode]
        self.episodes, self.first_rows = episodes[self.starts], rows[self.starts]
        self._bounds = np.flatnonzero(np.diff(self.episodes, prepend=-1, append=-1))  # Of each episode's runs.
        self._distinct = self.episodes[self._bounds[:-1]]
        self.is_live = np.ones(len(starts), bool)
        self.rows, self.live_rows = len(rows), int(counts.sum())
        self._values = values
        self.sizes = {form: _size_of(each) for form, each in self._values.items()}
        self.bytes_in_memory = sum(self.sizes.values())
        self._file: tuple[Path, dict[RowForm, tuple[int, int]]] | None = None

    def runs_of(self, episodes: Array) -> tuple[Array, Array]:
        """The runs of some episodes, and for each run its episode's place among them."""
        places = places_among(episodes, self._distinct)
        owners = np.flatnonzero(places >= 0)
        firsts = self._bounds[places[owners]]
        counts = self._bounds[places[owners] + 1] - firsts
        return joined_ranges(firsts, counts), np.repeat(owners, counts)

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
        path, ranges = scratch_file(self), {}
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
        # Whole batches wait apart from other rows, among which they would have to be sorted.
        self._waiting: dict[tuple[int | None, tuple[RowForm, ...]], list[tuple[Array, ...]]] = {}
        self._waiting_bytes = 0
        self._segments: list[Segment] = []

    def add(self, episodes: Array, rows: Array, values: Mapping[RowForm, Array]) -> None:
        if not len(rows):
            return
        self._waiting.setdefault((_width_of(episodes), tuple(values)), []).append((episodes, rows, *values.values()))
        self._waiting_bytes += sum(map(_size_of, values.values())) + _INDEX_BYTES_PER_ROW * len(rows) + 1000

    def sort_if_due(self) -> None:
        if self._waiting_bytes >= SEGMENT_BYTES:
            self.sort()

    def sort(self) -> None:
        """Make all rows findable. If the disk is full this raises, and they stay in memory."""
        waiting, self._waiting, self._waiting_bytes = self._waiting, {}, 0
        for (width, forms), additions in waiting.items():
            episodes, rows, *values = map(np.concatenate, zip(*additions, strict=True))
            if rows.max() >= 0:
                self._segments.append(Segment(episodes, rows, dict(zip(forms, values, strict=True)), width))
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
