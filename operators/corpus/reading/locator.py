"""Which shard and slot hold an episode's columns.

No reader takes those from the ledger itself, so only this module knows that all columns of an episode share a shard.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ...model.columns import Array
from ...model.episode import EpisodeData
from ...model.rows import groups
from ..index.index import Index
from ..index.provenance import Row
from ..shards.description import Shard
from ..shards.reader import ShardReader

# Ledger rows that agree in these have the same steps, since files never change.
PLACE_FIELDS = ("shard", "slot")


class Slots:
    """Where some columns of several episodes lie. `shard_of` counts in `shards`."""

    def __init__(self, index: Index, shard_ids: pa.ChunkedArray, slots: pa.ChunkedArray) -> None:
        encoded = shard_ids.combine_chunks().dictionary_encode()
        self._index = index
        self._shard_ids: list[str] = encoded.dictionary.to_pylist()
        self.shard_of: Array = np.asarray(encoded.indices, np.int64)
        self.slot_of: Array = slots.to_numpy()

    @cached_property
    def shards(self) -> list[Shard]:
        return [self._index.shard(id) for id in self._shard_ids]

    @cached_property
    def members(self) -> list[Array]:
        """For each shard, the places of its episodes."""
        return [places for _, places in groups(self.shard_of)]

    def reader(self, shard: int) -> ShardReader:
        return ShardReader.of(self._index.store, self.shards[shard])


class Locator:
    """Finds the columns of many episodes at once, given their ledger rows. Columns that lie together share `Slots`."""

    def __init__(self, index: Index, rows: pa.Table) -> None:
        self.all_slots = [Slots(index, rows["shard"], rows["slot"])]

    def locate(self, column: str) -> Slots:
        """Where each episode has a column, if it has it."""
        return self.all_slots[0]


def locate(index: Index, row: Row, column: str) -> tuple[ShardReader, int]:
    """The shard and slot of a column of one episode, given its ledger row."""
    return _written_to(index, row)


def column_lengths(index: Index, row: Row) -> dict[str, int]:
    """The columns that an episode has, with their rows."""
    reader, slot = _written_to(index, row)
    return reader.lengths(slot)


def large_metadata(index: Index, row: Row) -> dict[str, Any]:
    """The part of an episode's metadata that is too large for the ledger."""
    reader, slot = _written_to(index, row)
    return reader.metadata(slot)


def stored_data(index: Index, row: Row) -> tuple[EpisodeData, str | None]:
    """All that shards know of an episode: its columns, and the JSON of its large metadata."""
    reader, slot = _written_to(index, row)
    return reader.data(slot)


def _written_to(index: Index, row: Row) -> tuple[ShardReader, int]:
    return ShardReader.of(index.store, index.shard(row["shard"])), row["slot"]
