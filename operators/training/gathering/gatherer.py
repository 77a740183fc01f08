"""The one way from rows of episodes to arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from operator import call
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...corpus.files.held_bytes import HeldBytes
from ...corpus.reading.locator import Slots
from ...corpus.reading.placements import Placements
from ...corpus.shards.description import Shard
from ...corpus.shards.reader import lookups
from ...model.columns import BLOCK_BYTES, Array
from ...model.schema import TEXT, ColumnType
from .column_reader import ColumnReader, Gaps
from .kept_rows import KeptRows, Spans

Needs: TypeAlias = Mapping[str, Spans]  # By column. Spans may reach past their episodes.

DECODED_BYTES = 256 * 2**20  # That one gatherer keeps, besides the columns that were loaded.
_NEIGHBOURS_BYTES, _MOST_NEIGHBOUR_ROWS = 2 * 2**20, 65_536  # About a row group.
_SMALL_CHUNK_BYTES = 2**16


def can_be_kept(placements: Placements, name: str, type: ColumnType) -> bool:
    """Whether a column's rows are decoded many at a time, and can lie in one array. Pictures are never kept."""
    if not (type.is_fixed_size or (type.dtype == TEXT and type.shape is not None)) or type.is_frame:
        return False
    return any(storage.chunk is None or storage.chunk[0] > 1 for storage in placements.holding(name).storages)


class Gatherer:
    """Reads any rows of some columns of some episodes, which it knows by their places in `placements`.

    Columns stay decoded, the narrowest first, as far as `kept_bytes` go. An episode is then decoded when it is first
    read, along with its neighbours. Other columns are decoded for each read, through the store's cache of row groups.
    With `only`, which has one span for each episode, no other rows may be read, and only those are kept.
    """

    def __init__(
        self,
        placements: Placements,
        types: Mapping[str, ColumnType],
        kept_bytes: int | None = None,
        only: Needs | None = None,
    ) -> None:
        self.placements, self.types = placements, types
        self._only = only
        self._readers = {name: ColumnReader(placements, name, type) for name, type in types.items()}
        self._kept: dict[str, KeptRows] = {}
        self._derived: dict[str, KeptRows] = {}
        self._ledger: dict[tuple[str, ...], pa.Table] = {}
        self.too_large: list[str] = []  # The columns that find no room, and are slow to read at random without.
        if kept_bytes is None:
            kept_bytes = DECODED_BYTES
        if kept_bytes:
            self._make_room(kept_bytes)

    def _make_room(self, free_bytes: int) -> None:
        for name, type in sorted(self.types.items(), key=lambda item: item[1].row_bytes):
            if not can_be_kept(self.placements, name, type):
                continue
            starts, counts = self._extent(name)
            if name not in self.placements.store.loaded:
                size = int(counts.sum()) * type.row_bytes
                if size > free_bytes:
                    if self._has_large_units(name):
                        self.too_large.append(name)
                    continue
                free_bytes -= size
            self._kept[name] = KeptRows(type, starts, counts, self.placements.holding(name).has_gaps)

    def _has_large_units(self, name: str) -> bool:
        chunks = [storage.chunk for storage in self.placements.holding(name).storages]
        return any(not chunk or chunk[0] * self.types[name].row_bytes > _SMALL_CHUNK_BYTES for chunk in chunks)

    def _extent(self, name: str) -> tuple[Array | int, Array]:
        """The first row to keep of each episode, and the most rows. No shard is opened for it."""
        steps = self.placements.num_steps
        if self._only is None:
            return 0, steps + 1
        spans = _within(self._only[name], steps, steps + 1)
        return spans.starts, spans.stops - spans.starts

    def read(self, name: str, places: Array, rows: Array) -> Array:
        """For each of `places`, a row or a line of rows. Rows whose shape varies come in an array of objects."""
        kept = self._kept.get(name)
        if kept is None:
            if rows.ndim == 1:
                return self._readers[name].read(places, rows)
            values = self._readers[name].read(places.repeat(rows.shape[1]), rows.ravel())
            return values.reshape(*rows.shape, *values.shape[1:])
        found = kept.take(places, rows)
        if found is None:
            kept.fill(self._to_fill(name, kept, places), self._readers[name].read_into)
            found = kept.take(places, rows)
        assert found is not None
        return found

    def read_pair(self, name: str, places: Array, rows: Array, later_rows: Array) -> tuple[Array, Array]:
        """Two rows for each of `places`. Frames that lie near each other are decoded in one pass."""
        if name in self._kept or name in self.too_large:
            return self.read(name, places, rows), self.read(name, places, later_rows)
        both = self.read(name, places, np.stack([rows, later_rows], axis=1))
        return np.require(both[:, 0], requirements="C"), np.require(both[:, 1], requirements="C")

    def read_derived(
        self, name: str, type: ColumnType, work_out: Callable[[Array, Array], Array], places: Array, rows: Array
    ) -> Array:
        """A row for each of `places` of what `work_out(places, rows)` makes of a column. It is kept if that is."""
        if name not in self._kept:
            return work_out(places, rows)
        if name not in self._derived:
            self._derived[name] = KeptRows(type, *self._extent(name))
        kept = self._derived[name]

        def read_into(out: Array, positions: Array, places: Array, rows: Array) -> Gaps:
            out[positions] = work_out(places, rows)
            return []

        found = kept.take(places, rows)
        if found is None:
            kept.fill(self._to_fill(name, kept, places), read_into)
            found = kept.take(places, rows)
        assert found is not None
        return found

    def ledger(self, columns: tuple[str, ...], places: Array) -> pa.Table:
        """Some of what the ledger says of these episodes."""
        if columns not in self._ledger:
            self._ledger[columns] = self.placements.selection.rows(columns).combine_chunks()
        return self._ledger[columns].take(places)

    @cached_property
    def _neighbours(self) -> int:
        """How many episodes in a row are decoded together."""
        row_bytes = sum(self.types[name].row_bytes for name in self._kept)
        rows = min(_NEIGHBOURS_BYTES // max(1, row_bytes), _MOST_NEIGHBOUR_ROWS)
        return max(1, int(rows / (self.placements.num_steps.mean() + 1)))

    def _to_fill(self, name: str, kept: KeptRows, places: Array) -> Spans:
        """The episodes that are not kept yet, with their neighbours in the same shards, in the order of storage."""
        missing = places[kept.lacks(places)]
        if not len(missing):
            return Spans(missing, missing, missing)
        shard_of = self.placements.locate(name).shard_of
        near = (
            np.unique(missing // self._neighbours)[:, None] * self._neighbours + np.arange(self._neighbours)
        ).ravel()
        near = near[near < len(shard_of)]
        near = near[kept.lacks(near) & np.isin(shard_of[near], shard_of[missing], kind="table")]
        near = near[np.argsort(self._readers[name].stored_order(near), kind="stable")]
        if self._only is None:
            return Spans(near, np.zeros_like(near), self.placements.lengths(name, near))
        return self._stored(name, self._only[name].take(near))

    def _stored(self, name: str, spans: Spans) -> Spans:
        return _within(spans, self.placements.num_steps[spans.places], self.placements.lengths(name, spans.places))

    def fetch(self, needs: Needs) -> HeldBytes | None:
        """Make ready to read some rows: decode the columns that are kept, and from a bucket fetch the others' bytes.

        Reads find those bytes inside `holding`. It takes few requests, which run side by side.
        """
        lacking = {name: self._to_fill(name, kept, needs[name].places) for name, kept in self._kept.items()}
        lacking = {name: spans for name, spans in lacking.items() if len(spans.places)}
        to_decode, to_hold = self._hold(lacking, needs)
        with self.holding(to_decode):
            for name, spans in lacking.items():
                self._kept[name].fill(spans, self._readers[name].read_into)
        return to_hold

    def _hold(self, lacking: Needs, needs: Needs) -> list[HeldBytes | None]:
        """The bytes for the kept columns and for the others, in two round trips: where, and then what."""
        store = self.placements.store
        if store.root.is_local:
            return [None, None]
        others = {name: self._stored(name, spans) for name, spans in needs.items() if name not in self._kept}
        columns: dict[str, tuple[Shard, list[str]]] = {}
        for name, spans in {**lacking, **others}.items():
            slots = self.placements.locate(name)
            for number in np.unique(slots.shard_of[spans.places]).tolist():
                columns.setdefault(slots.shard_ids[number], (slots.shards[number], []))[1].append(name)
        store.map(call, [each for shard, names in columns.values() for each in lookups(store, shard, names)])

        def hold(wanted: Needs) -> HeldBytes | None:
            if not wanted:
                return None
            by_column = store.map(lambda name: self.placements.byte_ranges(name, *wanted[name]), wanted)
            return store.hold(each for by_shard in by_column for each in by_shard)

        return store.map(hold, [lacking, others])

    def holding(self, held: HeldBytes | None) -> AbstractContextManager[None]:
        if held is None:
            return nullcontext()
        return self.placements.store.using(held)

    def rows(self, places: Array, rows: Array) -> dict[str, Array]:
        """One row of every column for each of `places`."""
        held = None
        if len(places) and not self.placements.store.root.is_local:
            order = np.lexsort((rows, places))
            held = self.fetch(dict.fromkeys(self.types, spans_of(places[order], rows[order])[0]))
        with self.holding(held):
            return {name: self.read(name, places, rows) for name in self.types}

    def take_over(self, earlier: Gatherer) -> None:
        """Keep what a gatherer of another snapshot has decoded of the same episodes."""
        for name in self._kept.keys() & earlier._kept.keys():
            places = _places_in(earlier.placements.locate(name), self.placements.locate(name))
            self._kept[name].take_over(earlier._kept[name], places, self._extent(name)[1])


def column_blocks(placements: Placements, name: str, type: ColumnType) -> Iterator[Array]:
    """Every stored row of a column, in order, in blocks of bounded size."""
    gatherer, places = Gatherer(placements, {name: type}, 0), np.arange(len(placements))
    spans = Spans(places, np.zeros_like(places), placements.lengths(name))
    for block in spans.rows(max(1, BLOCK_BYTES // max(64, type.row_bytes))):
        yield gatherer.rows(*block)[name]


def spans_of(places: Array, rows: Array) -> tuple[Spans, Array]:
    """Sorted rows of episodes as runs without a hole, and where among them each run begins."""
    lasts = np.append(np.flatnonzero((np.diff(places) != 0) | (np.diff(rows) > 1)), len(places) - 1)
    firsts = np.append(0, lasts[:-1] + 1)
    return Spans(places[firsts], rows[firsts], rows[lasts] + 1), firsts


def _within(spans: Spans, steps: Array, lengths: Array) -> Spans:
    """What is read in place of rows outside an episode is its first, its last step's, or its final one."""
    starts = np.clip(spans.starts, 0, steps - 1)
    return Spans(spans.places, starts, np.clip(spans.stops, starts + 1, lengths))


def _places_in(earlier: Slots, slots: Slots) -> Array:
    """For each episode, a place in `earlier` that has the same shard and slot, or -1."""
    numbers = {id: number for number, id in enumerate(earlier.shard_ids)}
    shards = np.array([numbers.get(id, -1) for id in slots.shard_ids], np.int64)[slots.shard_of]
    known = pa.array(earlier.shard_of.astype(np.int64) << 32 | earlier.slot_of)
    return np.asarray(pc.index_in(pa.array(shards << 32 | slots.slot_of), known).fill_null(-1))
