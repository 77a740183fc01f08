"""Where the episodes of a selection lie, and which columns they share."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np

from ...errors import NotFoundError, UsageError
from ...model.columns import Array
from ...model.patterns import matches
from ...model.schema import BYTES, TEXT, ColumnType
from ...options import ColumnPatterns
from ...storage.location import in_parallel
from ..files.store import ByteRanges
from ..shards.reader import ShardReader
from .flat_index import FlatIndex
from .selection import Selection

T = TypeVar("T")
U = TypeVar("U")

_NAMES_SHOWN = 8


def runs(is_break: Array) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of some items, given whether each item is unlike the next."""
    return pairwise([0, *(is_break.nonzero()[0] + 1).tolist(), len(is_break) + 1])


def groups(keys: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct key, in ascending order, with the positions that hold it."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    for start, stop in runs(ordered[1:] != ordered[:-1]) if len(keys) else ():
        yield int(ordered[start]), order[start:stop]


def is_numeric(type: ColumnType) -> bool:
    return type.is_fixed_size and type.numpy_dtype.kind in "biuf"


class Placements:
    """Arrays with an entry for each episode, by its place in the selection.

    With `places`, only those episodes of the given selection take part.
    """

    def __init__(self, selection: Selection, places: Array | None = None) -> None:
        self.given_places = np.arange(len(selection)) if places is None else places
        self.selection = selection = selection if places is None else selection.take(places)
        self.store = selection.index.store
        rows = selection.rows()
        shards = rows["shard"].combine_chunks().dictionary_encode()
        self.shards = [selection.index.shard(id) for id in shards.dictionary.to_pylist()]
        self.shard_of: Array = np.asarray(shards.indices, np.int64)
        self.slot_of: Array = rows["slot"].to_numpy()
        self.dataset_of: Array = rows["dataset"].to_numpy()
        self.dataset_names = {id: entry.name for id, entry in selection.index.datasets.items()}
        self.num_steps: Array = rows["num_steps"].to_numpy()
        self._members = [places for _, places in groups(self.shard_of)]
        # For each column, the selected episodes that have it in each shard.
        self._holders: dict[str, dict[int, int]] = {}
        for number, counts in enumerate(self.for_shards(self._count_columns, range(len(self.shards)))):
            for name in filter(counts.get, counts):
                self._holders.setdefault(name, {})[number] = counts[name]

    @classmethod
    def with_steps(cls, selection: Selection) -> Placements:
        """Without the episodes that have no steps, whose empty columns may be of any type."""
        return cls(selection, np.flatnonzero(FlatIndex.of(selection).counts))

    def __len__(self) -> int:
        return len(self.shard_of)

    def reader(self, shard: int) -> ShardReader:
        return ShardReader.of(self.store, self.shards[shard])

    def for_shards(self, call: Callable[[T], U], items: Sequence[T]) -> list[U]:
        """Call a function that may make a request for each of several shards."""
        return list(map(call, items)) if self.store.root.is_local else in_parallel(call, items)

    def _count_columns(self, shard: int) -> dict[str, int]:
        reader, slots = self.reader(shard), self.slot_of[self._members[shard]]
        return {name: int((reader.all_lengths(name)[slots] >= 0).sum()) for name in reader.shard.columns}

    def per_episode(self, name: str, per_slot: Callable[[ShardReader], Array]) -> Array:
        """A number that the shards which hold a column give for each of their slots."""
        values, shards = np.full(len(self), -1), list(self._holders[name])
        for shard, found in zip(shards, self.for_shards(lambda n: per_slot(self.reader(n)), shards), strict=True):
            values[self._members[shard]] = found[self.slot_of[self._members[shard]]]
        return values

    def lengths(self, name: str) -> Array:
        """The rows that each episode has of a column, or -1."""
        return self.per_episode(name, lambda reader: reader.all_lengths(name))

    def byte_ranges(self, name: str, places: Array, starts: Array, stops: Array) -> list[ByteRanges]:
        """What reading rows `starts:stops` of a column of these episodes will ask the store for."""

        def of_shard(group: tuple[int, Array]) -> list[ByteRanges]:
            shard, members = group
            return self.reader(shard).byte_ranges(name, self.slot_of[places[members]], starts[members], stops[members])

        return [ranges for each in self.for_shards(of_shard, list(groups(self.shard_of[places]))) for ranges in each]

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
        names: list[str] = []
        for pattern in columns if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]:
            if not isinstance(pattern, str):
                raise UsageError(f"Expected names of columns, found {pattern!r:.80}.")
            found = [pattern] if pattern in self._holders else [n for n in self._holders if matches(n, pattern)]
            if not found:
                near = difflib.get_close_matches(pattern, self._holders, 1)
                hint = f"Did you mean {near[0]!r}?" if near else f"They have {', '.join(self._holders) or 'none'}."
                raise NotFoundError(f"No selected episode of {self.store.root} has a column {pattern!r}. {hint}")
            names += found
        return list(dict.fromkeys(names))

    def _stored_types(self, name: str) -> set[ColumnType]:
        return {self.shards[shard].columns[name].storage.type for shard in self._holders[name]}

    def shared_type(self, name: str) -> ColumnType | None:
        """The type that holds a column's rows from every episode, if every episode has it and there is one."""
        if sum(self._holders[name].values()) < len(self):
            return None
        types = self._stored_types(name)
        dtypes, shapes = {type.dtype for type in types}, {type.shape for type in types}
        if len(types) == 1:
            return types.pop()
        if (len(shapes) > 1 and None not in shapes) or (len(dtypes) > 1 and dtypes & {TEXT, BYTES}):
            return None
        try:
            dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes).name
        except TypeError:
            return None
        return ColumnType(dtype, None if None in shapes else shapes.pop())

    def difference(self, name: str) -> str:
        """How the datasets differ in a column that has no shared type."""
        has = self.lengths(name) >= 0
        kinds: dict[str, dict[str, None]] = {}
        for shard, places in enumerate(self._members):
            dataset = repr(self.dataset_names[int(self.dataset_of[places[0]])])
            if has[places].any():
                kinds.setdefault(str(self.shards[shard].columns[name].storage.type), {})[dataset] = None
            if not has[places].all():
                kinds.setdefault("missing", {})[dataset] = None
        example = "" if has.all() else f" ({self.selection.episode(int(has.argmin())).id!r} lacks it)"
        return "; ".join(f"{kind} in {_listed(list(datasets))}" for kind, datasets in kinds.items()) + example

    def types(self, names: Sequence[str]) -> dict[str, ColumnType]:
        """The shared type of each column. One that has none is refused."""
        types = {name: type for name in names if (type := self.shared_type(name))}
        if differing := [name for name in names if name not in types]:
            lines = "".join(f"  {name}: {self.difference(name)}\n" for name in differing[:_NAMES_SHOWN])
            raise UsageError(
                f"The selected episodes of {self.store.root} do not share {_listed(list(map(repr, differing)))}:\n"
                f"{lines}Ask for other columns, or select episodes that agree, as with \"dataset = '…'\"."
            )
        return types

    def numeric(self) -> list[str]:
        """The columns that hold real numbers of a fixed shape, in whichever episodes have them."""
        return [name for name in self._holders if all(map(is_numeric, self._stored_types(name)))]

    def chosen(self, columns: ColumnPatterns, defaults: list[str]) -> dict[str, ColumnType]:
        """Without `columns`, the shared ones among `defaults`. Observations and actions are never passed over."""
        if columns is not None:
            return self.types(self.matching(columns))
        return self.types(
            [n for n in defaults if n.partition("/")[0] in ("observation", "action") or self.shared_type(n)]
        )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
