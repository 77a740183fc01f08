"""Which shard and slot hold an episode's columns.

An episode's columns are those of its own shard and of its overlays, and the later one wins. No reader takes shards
from the ledger itself, so only this module knows that.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ...model.columns import Array
from ...model.episode import EpisodeData
from ...model.rows import groups
from ..index.index import Index
from ..index.overlays import has_overlays, overlays_of
from ..index.provenance import Row
from ..shards.description import Shard
from ..shards.reader import ShardReader

# Ledger rows that agree in these have the same steps: files never change, and overlays only with the revision.
PLACE_FIELDS = ("shard", "slot", "revision")
LOCATOR_FIELDS = ("shard", "slot", "overlays")  # All that a `Locator` needs of the ledger.
_UNKNOWN = -2


class Slots:
    """Where some columns of several episodes lie. `shard_of` counts in `shards`."""

    def __init__(self, index: Index, shard_ids: pa.ChunkedArray, slots: pa.ChunkedArray) -> None:
        encoded = shard_ids.dictionary_encode().combine_chunks()
        used = encoded.indices.dictionary_encode()  # A dictionary that came with the ids may have others too.
        self._index = index
        self.shard_ids: list[str] = encoded.dictionary.take(used.dictionary).to_pylist()
        self.shard_of: Array = np.asarray(used.indices)
        self.slot_of: Array = slots.to_numpy()
        self._known: dict[str, Array] = {}

    @cached_property
    def shards(self) -> list[Shard]:
        return [self._index.shard(id) for id in self.shard_ids]

    @cached_property
    def members(self) -> list[Array]:
        """For each shard, the places of its episodes."""
        return [places for _, places in groups(self.shard_of)]

    def reader(self, shard: int) -> ShardReader:
        return ShardReader.of(self._index.store, self.shards[shard])

    def look_up(self, field: str, places: Array, by_slot: Callable[[ShardReader], Array]) -> Array:
        """A number that shards list for each slot, for these episodes. It is remembered under the name `field`."""
        if field not in self._known:
            self._known[field] = np.full(len(self.slot_of), _UNKNOWN)
        known = self._known[field]
        missing = places[known[places] == _UNKNOWN]

        def learn(group: tuple[int, Array]) -> None:
            shard, members = group
            known[missing[members]] = by_slot(self.reader(shard))[self.slot_of[missing[members]]]

        self._index.store.map(learn, groups(self.shard_of[missing]))
        values: Array = known[places]
        return values


class Locator:
    """Finds the columns of many episodes at once, given their ledger rows. Columns that lie together share `Slots`."""

    def __init__(self, index: Index, rows: pa.Table) -> None:
        self.all_slots = [Slots(index, rows["shard"], rows["slot"])]
        self._overlaid: dict[str, Slots] = {}
        if has_overlays(rows):
            self._add_overlays(index, rows)

    def _add_overlays(self, index: Index, rows: pa.Table) -> None:
        overlays = overlays_of(rows)
        added = overlays.select(["shard", "slot"])
        places = pa.concat_tables([rows.select(["shard", "slot"]).cast(added.schema), added])
        episode_of = overlays["row"].to_numpy()
        shared: dict[bytes, Slots] = {}
        for column, holders in _holders(index, Slots(index, overlays["shard"], overlays["slot"])).items():
            chosen = np.arange(len(rows))
            np.maximum.at(chosen, episode_of[holders], len(rows) + holders)
            key = chosen.tobytes()
            if key not in shared:
                shared[key] = Slots(index, places["shard"].take(chosen), places["slot"].take(chosen))
            self._overlaid[column] = shared[key]
        self.all_slots += shared.values()

    def locate(self, column: str) -> Slots:
        """Where each episode has a column, if it has it."""
        return self._overlaid.get(column, self.all_slots[0])


def _holders(index: Index, slots: Slots) -> dict[str, Array]:
    """For each column that any of these slots has, which of them have it."""
    found: dict[str, list[Array]] = {}
    undescribed = [
        n for n, shard in enumerate(slots.shards) if any(c.extra_rows is None for c in shard.columns.values())
    ]
    index.store.map(slots.reader, undescribed)
    for number, (shard, members) in enumerate(zip(slots.shards, slots.members, strict=True)):
        for name, column in shard.columns.items():
            holders = members
            if column.extra_rows is None:
                holders = members[slots.reader(number).all_lengths(name)[slots.slot_of[members]] >= 0]
            found.setdefault(name, []).append(holders)
    return {name: np.concatenate(parts) for name, parts in found.items()}


def locate(index: Index, row: Row, column: str) -> tuple[ShardReader, int]:
    """The shard and slot of a column of one episode, given its ledger row."""
    for overlay in reversed(row["overlays"] or ()):
        if column in index.shard(overlay["shard"]).columns:
            reader, slot = open_slot(index, overlay)
            if column in reader.lengths(slot):
                return reader, slot
    return open_slot(index, row)


def column_lengths(index: Index, row: Row) -> dict[str, int]:
    """The columns that an episode has, with their rows."""
    lengths: dict[str, int] = {}
    for place in (row, *(row["overlays"] or ())):
        reader, slot = open_slot(index, place)
        lengths |= reader.lengths(slot)
    return lengths


def large_metadata(index: Index, row: Row) -> dict[str, Any]:
    """The part of an episode's metadata that is too large for the ledger."""
    reader, slot = open_slot(index, row)
    return reader.metadata(slot)


def stored_data(index: Index, row: Row) -> tuple[EpisodeData, str | None]:
    """All that shards know of an episode: its columns, and the JSON of its large metadata."""
    reader, slot = open_slot(index, row)
    episode, metadata = reader.data(slot)
    for overlay in row["overlays"] or ():
        reader, slot = open_slot(index, overlay)
        episode.columns |= reader.data(slot)[0].columns
    return episode, metadata


def open_slot(index: Index, place: Row) -> tuple[ShardReader, int]:
    """The reader and slot for a ledger row's own shard, or for one of its overlays."""
    return ShardReader.of(index.store, index.shard(place["shard"])), place["slot"]
