"""Rows of a column that stay decoded in one array, so that a batch of them is a single `take`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from ...model.columns import BLOCK_BYTES, Array
from ...model.schema import ColumnType
from .column_reader import Gaps, finished, room_for

ReadInto: TypeAlias = Callable[[Array, Array, Array, Array], Gaps]  # As `ColumnReader.read_into`.

_ABSENT = -(2**62)  # Stays negative whichever row is added to it.
_MOST_ROWS_AT_ONCE = 2**17


class Spans(NamedTuple):
    """Rows `starts:stops` of the episodes at `places`."""

    places: Array
    starts: Array
    stops: Array

    def take(self, which: Array | slice) -> Spans:
        return Spans(self.places[which], self.starts[which], self.stops[which])

    def rows(self, at_once: int = _MOST_ROWS_AT_ONCE) -> Iterator[tuple[Array, Array]]:
        """The place and the number of every row, in order, so many at a time."""
        ends = np.cumsum(self.stops - self.starts)
        for start in range(0, int(ends[-1:].sum()), at_once):
            stop = min(start + at_once, int(ends[-1]))
            some = slice(ends.searchsorted(start, "right"), ends.searchsorted(stop) + 1)
            counts = np.diff(np.minimum(ends[some], stop), prepend=start)
            yield (
                self.places[some].repeat(counts),
                np.arange(start, stop) + (self.stops[some] - ends[some]).repeat(counts),
            )


class _Room:
    """Memory for rows. The system provides it only as it is written to."""

    def __init__(self, rows: int, type: ColumnType, has_gaps: bool) -> None:
        self.values = room_for(rows, type)
        self.mask = None
        if has_gaps:
            self.mask = np.zeros(self.values.shape, bool)
        self.promised = 0

    def promise(self, counts: Array) -> Array:
        """Where each of some spans of rows is to start."""
        starts: Array = self.promised + np.cumsum(counts) - counts
        self.promised += int(counts.sum())
        return starts


class KeptRows:
    """Room for one span of each episode, which is filled on demand.

    Each span's address is fixed beforehand, so threads that fill the same one write the same bytes, and need no lock.
    """

    def __init__(self, type: ColumnType, starts: Array | int, counts: Array, has_gaps: bool = False) -> None:
        self._type = type
        self._room = _Room(int(counts.sum()), type, has_gaps)
        self._promised = self._room.promise(counts) - starts  # The address that each episode's row 0 has, or would.
        self._address = np.full(len(counts), _ABSENT)  # The same, once it is filled.
        self._is_full = False

    def lacks(self, places: Array) -> Array:
        lacking: Array = self._address[places] == _ABSENT
        return lacking

    def fill(self, spans: Spans, read_into: ReadInto) -> None:
        room = self._room
        for places, rows in spans.rows(min(_MOST_ROWS_AT_ONCE, 1 + 4 * BLOCK_BYTES // max(1, self._type.row_bytes))):
            for positions, found in read_into(room.values, self._promised[places] + rows, places, rows):
                assert room.mask is not None
                room.mask[positions] = found
        self._address[spans.places] = self._promised[spans.places]
        self._is_full = bool((self._address != _ABSENT).all())

    def take(self, places: Array, rows: Array) -> Array | None:
        """For each of `places`, a row or a line of rows. None if one of those episodes has not been filled."""
        addresses = self._address.take(places)
        if not self._is_full and addresses.min(initial=0) == _ABSENT:
            return None
        if rows.ndim > 1:
            addresses = addresses[:, None]
        addresses = addresses + rows
        values, mask = self._room.values.take(addresses, axis=0), self._room.mask
        if mask is not None:
            mask = mask.take(addresses, axis=0)
        return finished(values, mask, self._type)

    def take_over(self, earlier: KeptRows, places_there: Array, counts: Array) -> None:
        """Start with what another holds, given each episode's place there, or -1. Both are for whole episodes.

        The two share their memory while that has room, and is not mostly taken by episodes that are gone.
        """
        room, total = earlier._room, int(counts.sum())
        if earlier._type != self._type or (room.mask is None) != (self._room.mask is None):
            return
        is_new = places_there < 0
        shared = np.flatnonzero(~is_new)
        filled = shared[~earlier.lacks(places_there[shared])]
        if room.promised + counts[is_new].sum() <= min(len(room.values), 2 * total):
            self._room = room
            self._promised[shared] = earlier._promised[places_there[shared]]
            self._promised[is_new] = room.promise(counts[is_new])
            self._address[filled] = self._promised[filled]
            return

        def copy(out: Array, positions: Array, places: Array, rows: Array) -> Gaps:
            addresses = earlier._address[places_there[places]] + rows
            out[positions] = room.values[addresses]
            if room.mask is None:
                return []
            return [(positions, room.mask[addresses])]

        self._room = _Room(2 * total, self._type, room.mask is not None)
        self._promised = self._room.promise(counts)
        self.fill(Spans(filled, np.zeros_like(filled), counts[filled]), copy)
