"""Where the episodes of a selection lie, and which columns they share."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np

from ...errors import NotFoundError, UsageError
from ...model.columns import Array
from ...model.patterns import matches
from ...model.roles import Roles
from ...model.rows import groups
from ...model.schema import ColumnType, common_type
from ...options import ColumnPatterns, listed
from ...storage.location import in_parallel
from ..files.store import ByteRanges
from ..shards.reader import ShardReader
from .flat_index import FlatIndex
from .locator import Locator, Slots
from .selection import Selection

T = TypeVar("T")
U = TypeVar("U")

_NAMES_SHOWN = 8


def is_numeric(type: ColumnType) -> bool:
    return type.is_fixed_size and type.numpy_dtype.kind in "biuf"


class Placements:
    """Arrays with an entry for each episode, by its place in the selection.

    With `places`, only those episodes of the given selection take part.
    """

    def __init__(self, selection: Selection, places: Array | None = None) -> None:
        if places is None:
            places = np.arange(len(selection))
        else:
            selection = selection.take(places)
        self.given_places = places
        self.selection = selection
        self.store = selection.index.store
        rows = selection.rows()
        self._locator = Locator(selection.index, rows)
        self.dataset_of: Array = rows["dataset"].to_numpy()
        self.dataset_names = {id: entry.name for id, entry in selection.index.datasets.items()}
        self.num_steps: Array = rows["num_steps"].to_numpy()
        # For each column, how many of the selected episodes have it in each of its shards.
        self._holders: dict[str, dict[int, int]] = {}
        for slots in self._locator.all_slots:
            self._count_holders(slots)

    @classmethod
    def with_steps(cls, selection: Selection) -> Placements:
        """Without the episodes that have no steps, whose empty columns may be of any type."""
        return cls(selection, np.flatnonzero(FlatIndex.of(selection).counts))

    def __len__(self) -> int:
        return len(self.num_steps)

    def locate(self, name: str) -> Slots:
        """The shard and slot in which each episode has a column."""
        return self._locator.locate(name)

    def for_shards(self, call: Callable[[T], U], items: Sequence[T]) -> list[U]:
        """Call a function that may make a request for each of several shards."""
        if self.store.root.is_local:
            return list(map(call, items))
        return in_parallel(call, items)

    def _count_holders(self, slots: Slots) -> None:
        def count(shard: int) -> dict[str, int]:
            reader = slots.reader(shard)
            selected = slots.slot_of[members[shard]]
            return {name: int((reader.all_lengths(name)[selected] >= 0).sum()) for name in reader.shard.columns}

        members = slots.members
        for shard, counts in enumerate(self.for_shards(count, range(len(slots.shards)))):
            for name, episodes in counts.items():
                if episodes and self.locate(name) is slots:
                    self._holders.setdefault(name, {})[shard] = episodes

    def per_episode(self, name: str, per_slot: Callable[[ShardReader], Array]) -> Array:
        """A number that the shards which hold a column give for each of their slots."""
        slots = self.locate(name)
        shards = list(self._holders[name])
        by_shard = self.for_shards(lambda shard: per_slot(slots.reader(shard)), shards)
        values = np.full(len(self), -1)
        for shard, by_slot in zip(shards, by_shard, strict=True):
            places = slots.members[shard]
            values[places] = by_slot[slots.slot_of[places]]
        return values

    def lengths(self, name: str) -> Array:
        """The rows that each episode has of a column, or -1."""
        return self.per_episode(name, lambda reader: reader.all_lengths(name))

    def byte_ranges(self, name: str, places: Array, starts: Array, stops: Array) -> list[ByteRanges]:
        """What reading rows `starts:stops` of a column of these episodes will ask the store for."""
        slots = self.locate(name)

        def of_shard(group: tuple[int, Array]) -> list[ByteRanges]:
            shard, members = group
            reader = slots.reader(shard)
            return reader.byte_ranges(name, slots.slot_of[places[members]], starts[members], stops[members])

        by_shard = self.for_shards(of_shard, list(groups(slots.shard_of[places])))
        return [ranges for each in by_shard for ranges in each]

    def load(self, columns: ColumnPatterns) -> None:
        """Hold the stored bytes of some columns in memory, for whichever episodes have them."""
        for name in self.matching(columns):
            lengths = self.lengths(name)
            places = np.flatnonzero(lengths > 0)
            self.store.load(name, self.byte_ranges(name, places, np.zeros_like(places), lengths[places]))

    def matching(self, columns: ColumnPatterns) -> list[str]:
        """The columns that any of the episodes has; with patterns, those that match them."""
        if columns is None or not len(self):
            return list(self._holders)
        return list(dict.fromkeys(name for pattern in listed(columns) for name in self._matched_by(pattern)))

    def _matched_by(self, pattern: object) -> list[str]:
        if not isinstance(pattern, str):
            raise UsageError(f"Expected names of columns, found {pattern!r:.80}.")
        if pattern in self._holders:
            return [pattern]
        found = [name for name in self._holders if matches(name, pattern)]
        if found:
            return found
        hint = f"They have {', '.join(self._holders) or 'none'}."
        near = difflib.get_close_matches(pattern, self._holders, 1)
        if near:
            hint = f"Did you mean {near[0]!r}?"
        raise NotFoundError(f"No selected episode of {self.store.root} has a column {pattern!r}. {hint}")

    def _stored_types(self, name: str) -> set[ColumnType]:
        shards = self.locate(name).shards
        return {shards[shard].columns[name].storage.type for shard in self._holders[name]}

    def shared_type(self, name: str) -> ColumnType | None:
        """The type that holds a column's rows from every episode, if every episode has it and there is one."""
        if sum(self._holders[name].values()) < len(self):
            return None
        return common_type(self._stored_types(name))

    def difference(self, name: str) -> str:
        """How the datasets differ in a column that has no shared type."""
        has = self.lengths(name) >= 0
        kinds: dict[str, dict[str, None]] = {}
        slots = self.locate(name)
        for shard, places in zip(slots.shards, slots.members, strict=True):
            dataset = repr(self.dataset_names[int(self.dataset_of[places[0]])])
            if has[places].any():
                kinds.setdefault(str(shard.columns[name].storage.type), {})[dataset] = None
            if not has[places].all():
                kinds.setdefault("missing", {})[dataset] = None
        text = "; ".join(f"{kind} in {_listed(list(datasets))}" for kind, datasets in kinds.items())
        if not has.all():
            text += f" ({self.selection.episode(int(has.argmin())).id!r} lacks it)"
        return text

    def types(self, names: Sequence[str]) -> dict[str, ColumnType]:
        """The shared type of each column. One that has none is refused."""
        shared = {name: self.shared_type(name) for name in names}
        types = {name: type for name, type in shared.items() if type}
        differing = [name for name in names if name not in types]
        if differing:
            lines = "".join(f"  {name}: {self.difference(name)}\n" for name in differing[:_NAMES_SHOWN])
            raise UsageError(
                f"The selected episodes of {self.store.root} do not share {_listed(list(map(repr, differing)))}:\n"
                f"{lines}Ask for other columns, or select episodes that agree, as with \"dataset = '…'\"."
            )
        return types

    @cached_property
    def roles(self) -> dict[str, Roles]:
        """Those of each dataset that takes part, by its name."""
        entries = [self.selection.index.datasets[id] for id in np.unique(self.dataset_of).tolist()]
        records = self.for_shards(lambda entry: entry.record(self.store), entries)
        return {entry.name: Roles.in_metadata(record.metadata) for entry, record in zip(entries, records, strict=True)}

    def holds_brightness(self, name: str, type: ColumnType) -> bool:
        """Whether a column is 8-bit pictures to be scaled, not depth or a mask. The datasets must agree."""
        if not type.is_picture or type.dtype != "uint8":
            return False
        datasets = {roles.must_stay_exact(name, type): dataset for dataset, roles in self.roles.items()}
        if len(datasets) > 1:
            raise UsageError(
                f"{name!r} is depth or a mask in dataset {datasets[True]!r}, but not in {datasets[False]!r}, so it "
                "cannot be scaled one way. State the same role for both with roles=, or select one of them."
            )
        return True not in datasets

    def numeric(self) -> list[str]:
        """The columns that hold real numbers of a fixed shape, in whichever episodes have them."""
        return [name for name in self._holders if all(map(is_numeric, self._stored_types(name)))]

    def chosen(self, columns: ColumnPatterns, defaults: list[str]) -> dict[str, ColumnType]:
        """Without `columns`, the shared ones among `defaults`. Observations and actions are never passed over."""
        if columns is not None:
            return self.types(self.matching(columns))
        always = ("observation", "action")
        return self.types([name for name in defaults if name.partition("/")[0] in always or self.shared_type(name)])


def _listed(names: list[str]) -> str:
    text = ", ".join(names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        text += f" and {len(names) - _NAMES_SHOWN:,} more"
    return text
