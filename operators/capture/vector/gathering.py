"""Taking the columns of ended episodes out of the log."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...codecs.chunk import VIDEO
from ...codecs.encoded import EncodedColumn, Grid
from ...codecs.video import encode_video
from ...corpus.shards.description import ARRAY, TABLE, ColumnStorage
from ...model.columns import Array, Column, LazyColumn, Values
from ...model.episode_table import EncodedRows, TableColumn
from ...model.rows import joined_ranges
from ...model.schema import ColumnType
from .log import RowForm, Runs, Segment


class RowMap:
    """Where the rows of some episodes lie in the log, and where they go when the episodes are end to end.

    Columns of the same lengths share one, since finding the places costs more than moving small values.
    """

    def __init__(self, lengths: Array) -> None:
        self.lengths = lengths
        self.starts = np.cumsum(lengths) - lengths
        self.total = int(lengths.sum())
        self._of_all: dict[Segment, tuple[Array, Array]] = {}

    def counts(self, runs: Runs) -> Array:
        """The rows of each run that count. An action that was sent, but never played, does not."""
        counts: Array = np.clip(self.lengths[runs.owners] - runs.first_rows, 0, runs.counts)
        return counts

    def places(self, runs: Runs, start: int, stop: int) -> tuple[Array, Array]:
        """The places in the segment of those of rows `start:stop` that it has, and their places among these rows."""
        is_all = stop - start == self.total
        if is_all and runs.segment in self._of_all:
            return self._of_all[runs.segment]
        targets = self.starts[runs.owners] + runs.first_rows
        firsts = np.maximum(targets, start)
        counts = np.maximum(np.minimum(targets + self.counts(runs), stop) - firsts, 0)
        stride = runs.segment.stride
        sources = joined_ranges(runs.starts + (firsts - targets) * stride, counts, stride)
        places = sources, joined_ranges(firsts - start, counts)
        if is_all:
            self._of_all[runs.segment] = places
        return places


class GatheredColumn:
    """One column of episodes that agree on its type, and on whether it has gaps."""

    def __init__(self, parts: Sequence[tuple[RowForm, Runs]], type: ColumnType, rows: RowMap, *, gaps: bool) -> None:
        self._parts, self._type, self._rows, self._gaps = parts, type, rows, gaps

    def for_table(self, storage: dict[RowForm, ColumnStorage], fps: float, *, is_small: bool) -> TableColumn:
        """`is_small` says whether all of it may be in memory, as the log holds it."""
        self._is_small, self._fps = is_small, fps
        forms = {form for form, _ in self._parts}
        self._form = self._parts[0][0]
        self._storage = storage[self._form]
        if len(forms) == 1 and self._form.codec and not self._gaps:
            if is_small and self._storage.kind == ARRAY and self._storage.chunk == (1, *(self._type.shape or ())):
                return EncodedRows(self._all_chunks, self._column_of)
            return self._encoded
        if is_small and self._type.shape is not None and all(storage[form].kind == TABLE for form in forms):
            return self._fixed(0, self._rows.total)
        return self._lazy

    def _span(self, episode: int) -> tuple[int, int]:
        return int(self._rows.starts[episode]), int(self._rows.lengths[episode])

    def _column_of(self, chunks: Array) -> Column:
        assert self._form.codec is not None
        return EncodedColumn(self._type, len(chunks), self._form.codec, lambda a, b: chunks[a:b].tolist())

    def _encoded(self, episode: int) -> Column:
        assert self._form.codec is not None
        first, rows = self._span(episode)
        column = EncodedColumn(self._type, rows, self._form.codec, lambda a, b: self._chunks(first + a, first + b))
        if self._storage.kind == VIDEO and self._storage.codec:
            return encode_video(column, self._storage.codec, self._fps)
        if self._storage.chunk != column.grid.chunk:  # A writer would keep the chunks of an encoded column.
            return LazyColumn(self._type, rows, column.read)
        return column

    def _chunks(self, start: int, stop: int) -> list[bytes]:
        if self._is_small:
            return list(self._all_chunks[start:stop])
        return list(self._read_chunks(start, stop))

    @cached_property
    def _all_chunks(self) -> Array:
        return self._read_chunks(0, self._rows.total)

    def _read_chunks(self, start: int, stop: int) -> Array:
        chunks = np.empty(stop - start, object)
        for _, targets, values in self._stored(start, stop):
            chunks[targets] = values
        return chunks

    def _lazy(self, episode: int) -> Column:
        first, rows = self._span(episode)
        return LazyColumn(self._type, rows, lambda a, b: self._read(first + a, first + b), gaps=self._gaps)

    def _read(self, start: int, stop: int) -> Values:
        if self._type.shape is not None:
            return self._fixed(start, stop)
        rows: list[Array | None] = [None] * (stop - start)
        for targets, values in self._decoded(start, stop):
            for place, target in enumerate(targets.tolist()):
                rows[target] = values[place, ...].astype(self._type.numpy_dtype)
        return rows

    def _fixed(self, start: int, stop: int) -> Array:
        parts = list(self._decoded(start, stop))
        dtype = self._type.numpy_dtype
        if dtype.kind == "U":
            dtype = np.result_type(dtype, *(values.dtype for _, values in parts if values.dtype.kind == "U"))
        rows = np.zeros((stop - start, *(self._type.shape or ())), dtype)
        for targets, values in parts:
            _put(rows, targets, values.astype(dtype, copy=False))
        if not self._gaps:
            return rows
        mask = np.ones(rows.shape, bool)
        for targets, _ in parts:
            mask[targets] = False
        return np.ma.MaskedArray(rows, mask)

    def _decoded(self, start: int, stop: int) -> Iterator[tuple[Array, Array]]:
        for form, targets, values in self._stored(start, stop):
            if form.codec:
                values = Grid(form.type, (1, *(form.type.shape or ()))).decode(form.codec, list(values))
            yield targets, values

    def _stored(self, start: int, stop: int) -> Iterator[tuple[RowForm, Array, Array]]:
        for form, runs in self._parts:
            sources, targets = self._rows.places(runs, start, stop)
            if len(sources):
                yield form, targets, runs.segment.take(form, sources)


def _put(rows: Array, targets: Array, values: Array) -> None:
    if rows.ndim > 1 and rows.size and not rows.dtype.hasobject:
        # NumPy moves a short row several times faster as one item.
        item: Any = np.dtype((np.void, rows[0].nbytes))
        rows, values = (each.reshape(len(each), -1).view(item)[:, 0] for each in (rows, values))
    rows[targets] = values
