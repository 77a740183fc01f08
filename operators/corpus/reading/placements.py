"""Where the episodes of a selection lie, and which columns they share."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ...errors import NotFoundError, UsageError
from ...model.columns import Array
from ...model.patterns import matches
from ...model.roles import Roles
from ...model.rows import groups
from ...model.schema import ColumnType, common_type
from ...options import ColumnPatterns, listed
from ..files.store import ByteRanges
from .locator import LOCATOR_FIELDS, Locator, Slots
from .numbering import Numbering
from .selection import Selection
from .survey import ColumnSurvey, Holding

_NAMES_SHOWN = 8


class Placements:
    """The columns of some episodes, and arrays with an entry for each episode, by its place among them.

    With `places`, only those episodes of the given selection take part; with `least_steps`, only those that have so
    many. Nothing is loaded until it is asked for, and nothing that was loaded is pickled.
    """

    def __init__(self, selection: Selection, places: Array | None = None, least_steps: int = 0) -> None:
        self.given, self._places, self._least_steps = selection, places, least_steps
        self.store = selection.index.store
        selection.index.read_ahead()
        self.dataset_names = {id: entry.name for id, entry in selection.index.datasets.items()}

    def __reduce__(self) -> tuple[object, ...]:
        return Placements, (self.given, self._places, self._least_steps), {"_survey": self._survey}

    @classmethod
    def with_steps(cls, selection: Selection) -> Placements:
        """Without the episodes that have no steps, whose empty columns may be of any type."""
        return cls(selection, least_steps=1)

    def __len__(self) -> int:
        return self._count

    @cached_property
    def _count(self) -> int:
        if self._places is not None:
            return len(self._places)
        if not self._least_steps:
            return len(self.given)
        return Numbering(self.given, least_steps=self._least_steps).episodes

    @property
    def _has_all(self) -> bool:
        return self._places is None and len(self) == len(self.given)

    @cached_property
    def given_places(self) -> Array:
        """Each episode's place in the given selection."""
        if self._places is not None:
            return self._places
        if self._has_all:
            return np.arange(len(self))
        return np.flatnonzero(self.given.column("num_steps") >= self._least_steps)

    @cached_property
    def selection(self) -> Selection:
        """The episodes that take part."""
        if self._has_all:
            return self.given
        return self.given.take(self.given_places)

    @cached_property
    def num_steps(self) -> Array:
        return self.selection.column("num_steps")

    @cached_property
    def dataset_of(self) -> Array:
        return self.selection.column("dataset")

    @property
    def datasets(self) -> list[int]:
        """The ids of those that take part."""
        return sorted(self._survey.datasets)

    @cached_property
    def _locator(self) -> Locator:
        return Locator(self.given.index, self.selection.rows(LOCATOR_FIELDS))

    def locate(self, name: str) -> Slots:
        """The shard and slot in which each episode has a column."""
        return self._locator.locate(name)

    @cached_property
    def _survey(self) -> ColumnSurvey:
        index, survey = self.given.index, None
        if self._places is None and self.given.is_whole and len(self):
            survey = ColumnSurvey.of_shard_list(index, self._has_all)
        elif self._places is None:
            survey = ColumnSurvey.of_large_view(index, len(self))
        return survey or ColumnSurvey.of_episodes(index, self._locator, self.num_steps, self.dataset_of)

    @property
    def _holders(self) -> dict[str, Holding]:
        return self._survey.columns

    def holding(self, name: str) -> Holding:
        """How the episodes that have a column hold it."""
        return self._holders[name]

    def within(self, places: Array) -> Placements:
        """Those of the given selection at `places`, which all take part here, with what is known of their columns."""
        part = Placements(self.given, places)
        part._survey = self._survey
        return part

    def lengths(self, name: str, places: Array | None = None) -> Array:
        """The rows that all episodes, or some, have of a column, or -1."""
        if places is None:
            places = np.arange(len(self))
        holding = self.holding(name)
        if holding.extra_rows is not None and holding.episodes >= self._survey.episodes:
            lengths: Array = self.num_steps.take(places) + holding.extra_rows
            return lengths
        slots = self.locate(name)
        has = np.array([name in shard.columns for shard in slots.shards])[slots.shard_of[places]]
        lengths = np.full(len(places), -1)
        lengths[has] = slots.look_up(f"length:{name}", places[has], lambda reader: reader.all_lengths(name))
        return lengths

    def byte_ranges(self, name: str, places: Array, starts: Array, stops: Array) -> list[ByteRanges]:
        """What reading rows `starts:stops` of a column of these episodes will ask the store for."""
        slots = self.locate(name)

        def of_shard(group: tuple[int, Array]) -> list[ByteRanges]:
            shard, members = group
            reader = slots.reader(shard)
            return reader.byte_ranges(name, slots.slot_of[places[members]], starts[members], stops[members])

        by_shard = self.store.map(of_shard, groups(slots.shard_of[places]))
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
        return {storage.type for storage in self.holding(name).storages}

    def shared_type(self, name: str) -> ColumnType | None:
        """The type that holds a column's rows from every episode, if every episode has it and there is one."""
        if self.holding(name).episodes < self._survey.episodes:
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
        text = "; ".join(f"{kind} in {listed_names(list(datasets))}" for kind, datasets in kinds.items())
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
                f"The selected episodes of {self.store.root} do not share {listed_names(list(map(repr, differing)))}:\n"
                f"{lines}Ask for other columns, or select episodes that agree, as with \"dataset = '…'\"."
            )
        return types

    @cached_property
    def roles(self) -> dict[str, Roles]:
        """Those of each dataset that takes part, by its name."""
        entries = [self.given.index.datasets[id] for id in self.datasets]
        records = self.store.map(lambda entry: entry.record(self.store), entries)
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
        return [name for name in self._holders if all(type.is_numeric for type in self._stored_types(name))]

    def chosen(self, columns: ColumnPatterns, defaults: list[str]) -> dict[str, ColumnType]:
        """Without `columns`, the shared ones among `defaults`. Observations and actions are never passed over."""
        if columns is not None:
            return self.types(self.matching(columns))
        always = ("observation", "action")
        return self.types([name for name in defaults if name.partition("/")[0] in always or self.shared_type(name)])


def listed_names(names: list[str]) -> str:
    text = ", ".join(names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        text += f" and {len(names) - _NAMES_SHOWN:,} more"
    return text
