"""Which columns some episodes have, and how those are stored, learnt from as few files as possible."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ...model.columns import Array
from ..index.index import Index
from ..index.snapshot import OVERLAYS
from ..shards.description import TABLE, ColumnStorage, Shard
from .locator import Locator, Slots

_FEW_EPISODES = 2**16


@dataclass
class Holding:
    """One column, over the episodes that have it."""

    episodes: int = 0
    stored_bytes: float = 0.0  # Taking the episodes of a shard to be of one size.
    has_gaps: bool = False  # In one of their shards.
    storages: set[ColumnStorage] = field(default_factory=set)
    extras: set[int] = field(default_factory=set)  # The rows that episodes have beyond their steps.

    @property
    def extra_rows(self) -> int | None:
        """1 if all have a final row, 0 if none has, and None if they differ."""
        if len(self.extras) != 1:
            return None
        return min(self.extras)

    @property
    def is_small(self) -> bool:
        """Whether its rows are of a fixed size, and all lie in steps tables."""
        return all(storage.kind == TABLE and storage.type.is_fixed_size for storage in self.storages)


@dataclass
class ColumnSurvey:
    episodes: int = 0
    datasets: set[int] = field(default_factory=set)
    columns: dict[str, Holding] = field(default_factory=dict)  # In the order in which they first come.

    def _add(self, shard: Shard, name: str, episodes: int, extras: set[int]) -> None:
        column, holding = shard.columns[name], self.columns.setdefault(name, Holding())
        holding.episodes += episodes
        holding.stored_bytes += column.bytes / shard.episodes * episodes
        holding.has_gaps |= "gaps" in column.details
        holding.storages.add(column.storage)
        holding.extras |= extras

    @classmethod
    def of_shard_list(cls, index: Index, is_for_all: bool) -> ColumnSurvey | None:
        """A whole snapshot's, without its ledger or any shard, or None where the list does not tell enough.

        Where it is to hold for some of the episodes only, all must have the same columns, and store them alike.
        """
        if OVERLAYS in index.snapshot.features:
            return None
        survey = cls()
        # Only the ledger knows which of unlike shards comes first, and so the columns' order. A small one is read.
        may_differ = is_for_all and index.total("episodes") > _FEW_EPISODES
        for row in index.shard_rows():
            shard = Shard.from_row(row)
            if not may_differ and survey.episodes and shard.columns.keys() != survey.columns.keys():
                return None
            survey.episodes += row["live"]
            survey.datasets.add(row["dataset"])
            for name, column in shard.columns.items():
                if column.extra_rows is None:
                    return None
                survey._add(shard, name, row["live"], {column.extra_rows})
        if is_for_all or all(each.is_small and len(each.storages) == 1 for each in survey.columns.values()):
            return survey
        return None

    @classmethod
    def of_episodes(cls, index: Index, locator: Locator, num_steps: Array, dataset_of: Array) -> ColumnSurvey:
        """A shard is opened only where its description does not say which of its episodes have a column."""
        survey = cls(len(num_steps), set(np.flatnonzero(np.bincount(dataset_of)).tolist()))
        for slots in locator.all_slots:
            counts = np.bincount(slots.shard_of).tolist()
            found = index.store.map(partial(_holders, slots, counts, num_steps), range(len(slots.shards)))
            for shard, holders in zip(slots.shards, found, strict=True):
                for name, (episodes, extras) in holders.items():
                    if episodes and locator.locate(name) is slots:
                        survey._add(shard, name, episodes, extras)
        return survey


def _holders(slots: Slots, counts: list[int], num_steps: Array, shard: int) -> dict[str, tuple[int, set[int]]]:
    """For each column of a shard, how many of these episodes have it there, and with which extra rows."""
    found = {}
    for name, column in slots.shards[shard].columns.items():
        if column.extra_rows is not None:
            found[name] = counts[shard], {column.extra_rows}
            continue
        members = slots.members[shard]
        lengths = slots.reader(shard).all_lengths(name)[slots.slot_of[members]]
        extras = (lengths - num_steps[members])[lengths >= 0]
        found[name] = len(extras), set(np.unique(extras).tolist())
    return found
