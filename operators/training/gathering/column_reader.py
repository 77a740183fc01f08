"""Reading any rows of one column from the shards, in the order in which they are stored."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from ...codecs.video import VideoColumn
from ...corpus.reading.placements import Placements
from ...corpus.shards.arrays import StoredArray
from ...corpus.shards.description import ARRAY, TABLE
from ...corpus.shards.reader import ShardReader
from ...corpus.shards.steps import StepsReader
from ...errors import CorpusError, EpisodeError
from ...model.columns import Array, Column, Values
from ...model.rows import equal_runs, groups, runs
from ...model.schema import TEXT, ColumnType

Gaps: TypeAlias = list[tuple[Array, Array]]  # Positions in an output, each with the mask of the rows there.


def room_for(rows: int, type: ColumnType) -> Array:
    """An array to read rows into. Text, and rows whose shape varies, are objects in it."""
    if type.is_fixed_size:
        return np.empty((rows, *(type.shape or ())), type.numpy_dtype)
    return np.empty((rows, *(type.shape or ())), object)


def finished(values: Array, mask: Array | None, type: ColumnType) -> Array:
    """Rows as users get them: text as NumPy's, and masked if there are gaps among them."""
    if type.dtype == TEXT and type.shape is not None:
        values = values.astype(str)
    if mask is None or not mask.any():
        return values
    return np.ma.masked_array(values, mask)


class ColumnReader:
    """One column across some episodes. It opens a shard when it first reads from it."""

    def __init__(self, placements: Placements, name: str, type: ColumnType) -> None:
        self._placements, self._name, self._type = placements, name, type
        self._slots = placements.locate(name)

    def read(self, places: Array, rows: Array) -> Array:
        """For each of `places`, the row of that episode that `rows` names."""
        out = room_for(len(rows), self._type)
        gaps = self.read_into(out, np.arange(len(rows)), places, rows)
        if not gaps:
            return finished(out, None, self._type)
        mask = np.zeros(out.shape, bool)
        for positions, found in gaps:
            mask[positions] = found
        return finished(out, mask, self._type)

    def read_into(self, out: Array, positions: Array, places: Array, rows: Array) -> Gaps:
        """The same, to `positions` of `out`. Each row group, chunk or run of frames is decoded once."""
        try:
            return self._gather(out, positions, places, rows)
        except (EpisodeError, CorpusError):
            for place, members in groups(places):  # Reading each by itself names the episode at fault.
                episode, wanted = self._placements.selection.episode(place), np.unique(rows[members])
                for first, end in runs(np.diff(wanted) > 1):
                    episode.read(self._name, wanted[first], wanted[end - 1] + 1)
            raise

    def _gather(self, out: Array, positions: Array, places: Array, rows: Array) -> Gaps:
        name, slots = self._name, self._slots
        stored_at = self.stored_order(places)
        ahead = np.diff(stored_at)
        if ((ahead < 0) | ((ahead == 0) & (np.diff(rows) < 0))).any():
            order = np.lexsort((rows, stored_at))
            positions, places, rows = positions[order], places[order], rows[order]
        shards = slots.shard_of[places]
        gaps: Gaps = []
        for start, stop in equal_runs(shards):
            number, here = int(shards[start]), slice(start, stop)
            shard = slots.shards[number]
            kind = shard.columns[name].storage.kind
            if kind == TABLE:
                firsts = slots.look_up("row", places[here], self._first_rows)
                for run, values in StepsReader.of(self._placements.store, shard).take(name, firsts + rows[here]):
                    gaps += self._put(out, positions[here][run], values)
            elif kind == ARRAY and self._type.is_fixed_size:
                stored = slots.reader(number).stored(name)
                assert isinstance(stored, StoredArray)
                firsts = slots.look_up(f"start:{name}", places[here], self._first_rows)
                stored.read_into(out, positions[here], firsts + rows[here])
            else:
                for first, end in runs((np.diff(places[here]) != 0) | (np.diff(rows[here]) > 1)):
                    column = slots.reader(number).column(int(slots.slot_of[places[start + first]]), name)
                    self._read_run(out, positions[here][first:end], column, rows[here][first:end])
        return gaps

    def stored_order(self, places: Array) -> Array:
        """Numbers that sort these episodes by shard and slot."""
        order: Array = self._slots.shard_of[places].astype(np.int64) << 32 | self._slots.slot_of[places]
        return order

    def _first_rows(self, reader: ShardReader) -> Array:
        return np.asarray(reader.placements(self._name).fill_null(0))

    def _put(self, out: Array, positions: Array, values: Values) -> Gaps:
        if isinstance(values, list) or self._type.shape is None:
            for position, row in zip(positions.tolist(), values, strict=True):
                out[position] = row
            return []
        out[positions] = values
        if np.ma.isMaskedArray(values):
            return [(positions, np.ma.getmaskarray(values))]
        return []

    def _read_run(self, out: Array, positions: Array, column: Column, rows: Array) -> None:
        """Read a run of ascending `rows` of one episode's frames to `positions`."""
        start, at, count = int(rows[0]), int(positions[0]), len(rows)
        rows = rows - start
        is_aligned = positions.tolist() == list(range(at, at + count)) and rows[-1] == count - 1
        if is_aligned and isinstance(column, VideoColumn) and column.type == self._type:
            column.read_into(out[at : at + count], start)
            return
        values = column.read(start, start + int(rows[-1]) + 1)
        for position, row in zip(positions.tolist(), rows.tolist(), strict=True):
            out[position] = values[row]
