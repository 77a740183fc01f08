"""What steps, windows and transitions share: numbered samples, read a batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from ..corpus.files.held_bytes import HeldBytes
from ..corpus.reading.flat_index import FlatIndex
from ..corpus.reading.placements import Placements
from ..model.columns import Array
from ..model.schema import ColumnType
from .gather import column_readers

SampleBatch: TypeAlias = dict[str, Any]
Prepare: TypeAlias = Callable[[str, Array], Array]  # Changes a column's values, once they are read.


def _unchanged(name: str, values: Array) -> Array:
    return values


class Samples:
    """Reads numbered samples, each of which is some rows of one episode. Here it is one row; subclasses take more."""

    def __init__(
        self, placements: Placements, types: Mapping[str, ColumnType], index: FlatIndex, kept_bytes: int | None = None
    ) -> None:
        self.placements, self.index = placements, index
        self.readers = column_readers(placements, types, kept_bytes)

    def rows(self, places: Array, offsets: Array) -> dict[str, Array]:
        """For each column, a line of ascending rows for each of these samples of these episodes."""
        return dict.fromkeys(self.readers, offsets[:, None])

    def arrange(self, values: dict[str, Array], places: Array, offsets: Array) -> SampleBatch:
        """A batch, from the values of `rows`."""
        return {name: lines[:, 0] for name, lines in values.items()}

    def origin(self, numbers: Array) -> tuple[Array, Array]:
        """Each sample's episode, as a place in the selection that the user gave, and the step that it starts at."""
        places, offsets = self.index.places_and_offsets(numbers)
        return self.placements.given_places[places], offsets

    def read(self, numbers: Array, held: HeldBytes | None = None, prepare: Prepare = _unchanged) -> SampleBatch:
        """A batch of samples. From a bucket, what it needs is first fetched all at once, unless it is `held`."""
        store = self.placements.store
        if held is None and store.root.is_local:
            return self._read(numbers, prepare)
        with store.using(held or self.hold(numbers)):
            return self._read(numbers, prepare)

    def _read(self, numbers: Array, prepare: Prepare) -> SampleBatch:
        places, offsets = self.index.places_and_offsets(numbers)
        rows = self.rows(places, offsets)
        values = {name: prepare(name, reader.read(places, rows[name])) for name, reader in self.readers.items()}
        return self.arrange(values, places, offsets)

    def hold(self, numbers: Array) -> HeldBytes:
        """The stored bytes of some samples."""
        if not len(numbers):
            return HeldBytes()
        places, offsets = self.index.places_and_offsets(np.sort(numbers))
        lasts = np.append(np.flatnonzero((np.diff(places) != 0) | (np.diff(offsets) > 1)), len(places) - 1)
        firsts = np.append(0, lasts[:-1] + 1)
        places = places[firsts]
        lowest, highest = self.rows(places, offsets[firsts]), self.rows(places, offsets[lasts])
        by_column = self.placements.for_shards(
            lambda name: self.readers[name].byte_ranges(places, lowest[name][:, 0], highest[name][:, -1] + 1),
            list(self.readers),
        )
        return self.placements.store.hold(ranges for each in by_column for ranges in each)

    def bytes_each(self) -> float:
        """The memory that a sample takes while it waits among its neighbours to be read."""
        steps_each = self.placements.num_steps.sum() / max(1, len(self.index))
        return float(steps_each * sum(reader.bytes_per_step() for reader in self.readers.values()))

    def blocks(self, block_bytes: int) -> Iterator[tuple[Array, SampleBatch]]:
        """All samples in order, with their numbers, in batches of about this decoded size."""
        size = max(1, block_bytes // max(64, sum(reader.type.row_bytes for reader in self.readers.values())))
        for start in range(0, len(self.index), size):
            numbers = np.arange(start, min(start + size, len(self.index)))
            yield numbers, self.read(numbers)
