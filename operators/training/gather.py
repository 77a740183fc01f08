"""Reading any rows of any episodes into one array."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..codecs.video import VideoColumn
from ..corpus.files.store import ByteRanges
from ..corpus.reading.placements import Placements
from ..corpus.shards.arrays import StoredArray
from ..corpus.shards.description import ARRAY, TABLE
from ..corpus.shards.reader import ShardReader
from ..errors import CorpusError, EpisodeError
from ..model.columns import Array, Column
from ..model.rows import equal_runs, groups, runs
from ..model.schema import TEXT, ColumnType
from .pages import Pages

DECODED_BYTES = 256 * 2**20  # Of small columns that one reader keeps, unless they were loaded.


class ColumnReader:
    """One column across the episodes of a selection."""

    def __init__(self, placements: Placements, name: str, type: ColumnType, kept_rows: int | None) -> None:
        self._placements, self._name, self.type = placements, name, type
        self._slots = placements.locate(name)
        self._kinds = [shard.columns[name].storage.kind for shard in self._slots.shards]
        self._pages = None
        if type.is_fixed_size and set(self._kinds) == {TABLE}:
            self._pages = Pages(placements, name, type, kept_rows)
        self._first_rows: Array = np.empty(0)
        if ARRAY in self._kinds:
            self._first_rows = placements.per_episode(name, self._array_starts)

    def _array_starts(self, reader: ShardReader) -> Array:
        if reader.shard.columns[self._name].storage.kind != ARRAY:
            return np.zeros(reader.shard.episodes, int)
        return np.asarray(reader.placements(self._name).fill_null(0))

    def read(self, places: Array, rows: Array) -> Array:
        """For each episode in `places`, its line of `rows`. Rows whose shape varies come in an array of objects."""
        try:
            if self._pages is not None and rows.size:
                values = self._pages.take(self._pages.address_of[places][:, None] + rows)
                if values is not None:
                    return values
            values = self._gather(places.repeat(rows.shape[1]), rows.ravel())
        except (EpisodeError, CorpusError):
            for place, positions in groups(places):  # Reading each by itself names the episode at fault.
                episode = self._placements.selection.episode(place)
                for line in rows[positions]:
                    episode.read(self._name, line.min(), line.max() + 1)
            raise
        return values.reshape(*rows.shape, *values.shape[1:])

    def _gather(self, places: Array, rows: Array) -> Array:
        type, slots = self.type, self._slots
        dtype = type.numpy_dtype if type.is_fixed_size else object
        out = np.empty((len(rows), *(type.shape or ())), dtype)
        gaps: list[tuple[Array, Array]] = []
        # In the order of storage, which suits disks and video decoders.
        shards = slots.shard_of[places]
        order = np.lexsort((rows, slots.slot_of[places], shards))
        places, rows, shards = places[order], rows[order], shards[order]
        for start, stop in equal_runs(shards):
            shard, here = int(shards[start]), slice(start, stop)
            reader = slots.reader(shard)
            if self._kinds[shard] == ARRAY and type.is_fixed_size:
                stored = reader.stored(self._name)
                assert isinstance(stored, StoredArray)
                stored.read_into(out, order[here], self._first_rows[places[here]] + rows[here])
                continue
            for first, end in runs((np.diff(slots.slot_of[places[here]]) != 0) | (np.diff(rows[here]) > 1)):
                column = reader.column(int(slots.slot_of[places[start + first]]), self._name)
                gaps += self._put(out, order[here][first:end], column, rows[here][first:end])
        if type.dtype == TEXT and type.shape is not None:
            out = out.astype(str)
        if not gaps:
            return out
        mask = np.zeros(out.shape, bool)
        for positions, found in gaps:
            mask[positions] = found
        return np.ma.masked_array(out, mask)

    def _put(self, out: Array, positions: Array, column: Column, rows: Array) -> list[tuple[Array, Array]]:
        """Read a run of ascending `rows` to `positions`, and return the gaps among them."""
        start, at, count = int(rows[0]), int(positions[0]), len(rows)
        rows = rows - start
        is_aligned = positions.tolist() == list(range(at, at + count)) and rows[-1] == count - 1
        if is_aligned and isinstance(column, VideoColumn) and column.type == self.type:
            column.read_into(out[at : at + count], start)
            return []
        values = column.read(start, start + int(rows[-1]) + 1)
        if isinstance(values, list) or self.type.shape is None or self.type.is_picture:
            for position, row in zip(positions.tolist(), rows.tolist(), strict=True):
                out[position] = values[row]
        else:
            out[positions] = values[rows]
        if self.type.shape is not None and isinstance(values, np.ma.MaskedArray):
            return [(positions, np.ma.getmaskarray(values)[rows])]
        return []

    def byte_ranges(self, places: Array, starts: Array, stops: Array) -> list[ByteRanges]:
        """What reading rows `starts:stops` of these episodes will ask the store for."""
        if self._pages is None:
            return self._placements.byte_ranges(self._name, places, starts, stops)
        addresses = self._pages.address_of[places]
        return self._pages.byte_ranges(addresses + starts, addresses + stops)

    def bytes_per_step(self) -> float:
        """The memory that a step takes while it waits to be read: encoded, or decoded for a small column."""
        if self._pages is not None:
            return self.type.row_bytes
        shards = self._slots.shards
        per_episode = np.array([shard.columns[self._name].bytes / shard.episodes for shard in shards])
        return float(per_episode[self._slots.shard_of].sum() / max(1, self._placements.num_steps.sum()))


def column_readers(
    placements: Placements, types: Mapping[str, ColumnType], kept_bytes: int | None = None
) -> dict[str, ColumnReader]:
    """A reader for each column. Together they keep up to `kept_bytes` decoded, besides the loaded columns."""
    small = [
        type.row_bytes
        for name, type in types.items()
        if placements.locate(name).shards[0].columns[name].storage.kind == TABLE
    ]
    kept_rows = (kept_bytes or DECODED_BYTES) // max(1, sum(small))
    readers = {}
    for name, type in types.items():
        limit = None if name in placements.store.loaded else kept_rows
        readers[name] = ColumnReader(placements, name, type, limit)
    return readers
