"""A small column, decoded into one array, so that a batch of windows is a single `take`."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from ..corpus.files.store import ByteRanges
from ..corpus.reading.placements import Placements
from ..corpus.shards.reader import ShardReader
from ..model.columns import Array
from ..model.rows import groups
from ..model.schema import ColumnType

_PAGE_BYTES = 64 * 2**10
_LONGEST_PAGE_BITS = 13


class Pages:
    """A column of the steps tables of all shards, end to end, cut into pages that are decoded when first needed.

    At most `capacity` rows are kept, and the oldest page makes room for a new one.
    """

    def __init__(self, placements: Placements, name: str, type: ColumnType, capacity: int | None) -> None:
        self._placements, self._name, self._type, self._capacity = placements, name, type, capacity
        rows_that_fit = max(1, _PAGE_BYTES // max(1, type.row_bytes))
        self._bits = min(rows_that_fit.bit_length() - 1, _LONGEST_PAGE_BITS)  # A page has 2 ** bits rows.
        firsts, lengths = placements.per_episode(name, self._first_rows), placements.lengths(name)
        self._slots = placements.locate(name)
        self._shard_rows = np.zeros(len(self._slots.shards), np.int64)
        np.maximum.at(self._shard_rows, self._slots.shard_of, firsts + lengths)
        self._shard_pages = np.concatenate([[0], np.cumsum(-(-self._shard_rows >> self._bits))])
        self.address_of = firsts + (self._shard_pages[self._slots.shard_of] << self._bits)  # Of each episode's row 0.
        self._starts, self._stops = np.sort(self.address_of), np.sort(self.address_of + lengths)

        pages = int(self._shard_pages[-1])
        frames = pages  # The places in memory, each of which holds one page.
        if capacity is not None:
            frames = min(pages, max(1, capacity >> self._bits))
        self._values = np.empty((frames << self._bits, *(type.shape or ())), type.numpy_dtype)  # Unused until filled.
        self._absent = -((pages + 1) << self._bits)  # Makes any address negative.
        self._shift_of = np.full(pages, self._absent)  # What turns an address in a page into a row of `_values`.
        self._page_in = np.full(frames, -1)
        self._has_gaps = np.zeros(pages, bool)  # Such a page is never kept.
        self._kept = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Pages, (self._placements, self._name, self._type, self._capacity)

    def _first_rows(self, reader: ShardReader) -> Array:
        return np.asarray(reader.placements(self._name))

    def take(self, addresses: Array) -> Array | None:
        """The rows at these addresses, or None if any of them is in a page with gaps."""
        if self._kept == len(self._page_in) == len(self._shift_of):  # Every page is here, at its own address.
            return self._values.take(addresses, axis=0)
        with self._lock:
            pages = addresses >> self._bits
            rows = self._shift_of.take(pages)
            rows += addresses
            values = self._values.take(rows, axis=0, mode="clip")
            if rows.min() >= 0:
                return values
            missing = np.flatnonzero(rows < 0)
            flat = values.reshape(rows.size, *self._values.shape[1:])
            for page, positions in groups(pages.ravel()[missing]):
                if self._has_gaps[page] or not self._decode(page):
                    return None
                flat[missing[positions]] = self._values[addresses.ravel()[missing[positions]] + self._shift_of[page]]
            return values

    def byte_ranges(self, starts: Array, stops: Array) -> list[ByteRanges]:
        """What the addresses `starts:stops` need, beyond the pages that are here."""
        firsts, lasts = starts >> self._bits, (stops - 1) >> self._bits
        counts = lasts - firsts + 1
        pages = np.arange(counts.sum()) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        shards, begins, ends = self._extent(np.unique(pages[self._shift_of[pages] == self._absent]))

        def ranges(group: tuple[int, Array]) -> ByteRanges:
            shard, members = group
            return self._slots.reader(shard).table_ranges(self._name, begins[members], ends[members])

        return self._placements.for_shards(ranges, list(groups(shards)))

    def _extent(self, pages: Any) -> tuple[Any, Any, Any]:
        """The shard of each page, and its first and end row there."""
        shards = self._shard_pages.searchsorted(pages, "right") - 1
        starts = (pages - self._shard_pages[shards]) << self._bits
        return shards, starts, np.minimum(starts + (1 << self._bits), self._shard_rows[shards])

    def _decode(self, page: int) -> bool:
        """Keep a page, unless it has gaps."""
        shard, start, stop = map(int, self._extent(page))
        values: Any = self._slots.reader(shard).steps.read(self._name, start, stop)
        # The table is also null past the end of a column that is a row shorter than its episode. That is no gap.
        nulls = (page << self._bits) + np.flatnonzero(np.ma.getmask(values)) // max(1, values[0:1].size)
        if (self._starts.searchsorted(nulls, "right") > self._stops.searchsorted(nulls, "right")).any():
            self._has_gaps[page] = True
            return False
        frame = page
        if len(self._page_in) < len(self._shift_of):
            frame = self._kept % len(self._page_in)
        evicted = self._page_in[frame]
        if evicted >= 0:
            self._shift_of[evicted] = self._absent
        self._values[frame << self._bits :][: len(values)] = np.ma.getdata(values)
        self._page_in[frame] = page
        self._shift_of[page] = (frame - page) << self._bits
        self._kept += 1
        return True
