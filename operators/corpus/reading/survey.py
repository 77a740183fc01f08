"""Which columns some episodes have, and how those are stored, learnt from as few files as possible."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ...long_lists import in_batches
from ...model.columns import Array
from ..index.index import Index
from ..index.schemas import EPISODES
from ..index.snapshot import OVERLAYS
from ..shards.description import TABLE, ColumnStorage, Shard, length_details
from ..shards.reader import ShardReader
from .locator import Locator, Slots

_FEW_EPISODES = 2**16
_SHARDS_AT_ONCE = 256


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
        """A whole snapshot's, without its ledger, or None where the list of shards does not tell enough.

        Where it is to hold for some of the episodes only, all must have the same columns, and store them alike.
        """
        survey, overlays = cls(index.total("episodes")), _most_overlays(index)
        # Only the ledger knows which of unlike shards comes first, and so the columns' order. A small one is read.
        is_large = survey.episodes > _FEW_EPISODES
        slots: dict[int, Counter[frozenset[str]]] = defaultdict(Counter)  # By dataset, and by their columns.
        for row, shard, extras in _listed_shards(index, may_open=is_large):
            if extras is None or (not is_large and survey.columns and shard.columns.keys() != survey.columns.keys()):
                return None
            slots[row["dataset"]][frozenset(extras)] += row["live"]
            for name, extra in extras.items():
                survey._add(shard, name, row["live"], {extra})
        survey.datasets = set(slots)
        if overlays and not _hides_no_column(slots, survey.episodes, overlays):
            return None
        if is_for_all or all(survey._is_alike_in_all(holding) for holding in survey.columns.values()):
            return survey
        return None

    @classmethod
    def of_large_view(cls, index: Index, episodes: int) -> ColumnSurvey | None:
        """The whole snapshot's, if it holds for any of its episodes, and there are so many that this is worth a try."""
        if episodes <= _FEW_EPISODES or len(index.datasets) > 1:
            return None
        survey = cls.of_shard_list(index, is_for_all=False)
        if survey is None or any(each.has_gaps or each.extra_rows is None for each in survey.columns.values()):
            return None
        return survey

    def _is_alike_in_all(self, holding: Holding) -> bool:
        return holding.episodes == self.episodes and holding.is_small and len(holding.storages) == 1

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


def _listed_shards(index: Index, may_open: bool) -> Iterator[tuple[dict[str, Any], Shard, dict[str, int] | None]]:
    """Each shard, with the extra rows of each column if all its episodes agree in them."""

    def describe(row: dict[str, Any]) -> tuple[dict[str, Any], Shard, dict[str, int] | None]:
        shard = Shard.from_row(row)
        extras = {name: column.extra_rows for name, column in shard.columns.items() if column.extra_rows is not None}
        if may_open and len(extras) < len(shard.columns):  # As in those of the first release.
            episodes = ShardReader.of(index.store, shard).episodes
            details = {name: length_details(episodes, name) for name in shard.columns}
            extras = {name: found["extra_rows"] for name, found in details.items() if found}
        return row, shard, extras if len(extras) == len(shard.columns) else None

    for rows in in_batches(index.shard_rows(), _SHARDS_AT_ONCE):
        yield from index.store.map(describe, rows)


def _most_overlays(index: Index) -> int:
    """That any episode has."""
    if OVERLAYS not in index.snapshot.features:
        return 0
    return max((part.stats.get("overlaid", 0) for part in index.table(EPISODES).parts), default=0)


def _hides_no_column(slots: Mapping[int, Counter[frozenset[str]]], episodes: int, overlays: int) -> bool:
    """Whether an episode's shard and its overlays never share a column, so that counting slots counts episodes."""
    for kinds in slots.values():
        shares_a_column = sum(map(len, kinds)) > len(frozenset().union(*kinds))
        if shares_a_column or 1 < len(kinds) <= overlays:
            return False
    return sum(max(kinds.values()) for kinds in slots.values()) == episodes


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
