"""Some or all of the live episodes of one snapshot, in a given order."""

from __future__ import annotations

import bisect
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import ConflictError, NotFoundError
from ...model.columns import Array
from ...model.rows import groups
from ...options import Place, StorageOptions
from ..files.disk_cache import DiskCache
from ..files.store import CorpusFiles
from ..index import history
from ..index.index import Index
from ..index.schemas import EPISODES, live, qualified_keys
from ..index.snapshot import TablePart
from ..index.sorted_table import SortedTable
from .episode import Episode
from .where import Where, index_columns

_ROWS_AT_ONCE = 16_384
_SMALL_PART_BYTES = 2**18  # Decoded. Such a part is loaded whole, whichever columns are wanted.
_SHARE_TO_LOOK_UP = 1 / 4  # For more ids, all rows of a selection are read.
_SUBQUERY = re.compile(r"\b(select|from)\b", re.IGNORECASE)


class LedgerSegment(NamedTuple):
    """Neighbours in a selection whose ledger rows are loaded together."""

    places: slice
    part: TablePart | None  # The ledger's part, if these are all of its live episodes.


@dataclass(frozen=True, eq=False)
class Selection:
    """The episodes that a `Corpus` or a job works on, as numbers: their ledger rows are loaded on demand."""

    index: Index
    numbers: range | Array  # Places among the snapshot's live episodes.
    conditions: tuple[str, ...] | None = None  # The SQL that chose them from all, unless places or ids did.

    def __reduce__(self) -> tuple[object, ...]:
        if isinstance(self.numbers, range):
            return Selection, (self.index, self.numbers, self.conditions)
        # Not the conditions alone, as one with `random()` or `now()` would choose others.
        packed = zlib.compress(np.diff(self.numbers.astype(np.int64), prepend=0).tobytes(), 1)
        return _unpacked, (self.index, packed, self.conditions)

    @classmethod
    def all(cls, index: Index) -> Selection:
        return cls(index, range(index.total("episodes")), ())

    @classmethod
    def open(
        cls,
        place: Place,
        version: int | str | None = None,
        options: StorageOptions | None = None,
        disk_cache: DiskCache | None = None,
    ) -> Selection:
        store, label = history.parse_address(place, options)
        store.disk_cache = disk_cache
        if version is None:
            version = label
        return cls.all(Index(store, history.resolve(store, version)))

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def is_whole(self) -> bool:
        return isinstance(self.numbers, range) and self.numbers == range(self.index.total("episodes"))

    def take(self, which: slice | Array) -> Selection:
        if isinstance(which, slice):
            return Selection(self.index, self.numbers[which])
        which, numbers = np.asarray(which), self.numbers
        if isinstance(numbers, range) and which.dtype.kind == "i" and which.size:
            is_inside = which.min() >= 0 and which.max() < len(numbers)
            if is_inside:
                return Selection(self.index, numbers.start + numbers.step * which.astype(np.int64, copy=False))
        return Selection(self.index, _array(numbers)[which])

    def unloaded(self) -> Selection:
        """The same episodes without the bytes that were loaded into memory, so that it is small to send."""
        store = self.index.store
        fresh = history.pin(CorpusFiles(store.root, store.disk_cache), self.index.snapshot.version)
        return replace(self, index=Index(fresh, self.index.snapshot))

    def newest(self) -> Selection:
        """All episodes of the corpus's newest snapshot. What is cached or loaded is shared with them."""
        store = self.index.store.sharing_caches()
        snapshot = history.latest(store, self.index.snapshot)
        return Selection.all(Index(history.pin(store, snapshot.version), snapshot))

    def meeting(self, sql: str, meets: Array) -> Selection:
        """The episodes that a condition was found to hold for."""
        chosen = self.take(meets)
        if self.conditions is None:
            return chosen
        return replace(chosen, conditions=(*self.conditions, sql))

    def where(self, sql: str | None) -> Selection:
        if sql is None:
            return self
        condition = Where(sql)
        pieces = [self.take(segment.places) for segment in self.segments()]
        if _SUBQUERY.search(sql) or not pieces:  # It may compare an episode with all others.
            pieces = [self]
        return self.meeting(sql, np.concatenate([condition.test(piece.table()) for piece in pieces]))

    def table(self) -> pa.Table:
        """The index columns."""
        return index_columns(self.rows(), {id: entry.name for id, entry in self.index.datasets.items()})

    def rows(self, columns: tuple[str, ...] | None = None) -> pa.Table:
        """The ledger's rows, or only some of their columns, with `shard` then as a dictionary."""
        if not len(self):
            return _only(EPISODES.rows([]), columns)
        parts, starts, store = self._parts, self._starts, self.index.store
        if self.is_whole:
            return pa.concat_tables(store.map(lambda part: self._live(part, columns), parts))
        numbers = _array(self.numbers)
        by_part = list(groups(np.searchsorted(starts, numbers, side="right") - 1))

        def piece(group: tuple[int, Array]) -> pa.Table:
            number, places = group
            return self._live(parts[number], columns).take(numbers[places] - starts[number])

        rows = pa.concat_tables(store.map(piece, by_part))
        if len(by_part) == 1 or self._is_ascending:
            return rows
        return rows.take(np.argsort(np.concatenate([places for _, places in by_part])))

    def column(self, name: str) -> Array:
        """A column of the ledger that holds numbers."""
        values: Array = self.rows((name,))[name].to_numpy()
        return values

    def segments(self) -> list[LedgerSegment]:
        """The selection cut where the ledger's parts end. One that is out of order stays in one piece."""
        if not len(self):
            return []
        if not self._is_ascending:
            return [LedgerSegment(slice(0, len(self)), None)]
        bounds = [bisect.bisect_left(self.numbers, start) for start in self._starts.tolist()]
        segments = []
        for part, (start, stop) in zip(self._parts, pairwise(bounds), strict=True):
            if 0 < stop - start < part.stats["episodes"]:
                segments.append(LedgerSegment(slice(start, stop), None))
            elif stop > start:
                segments.append(LedgerSegment(slice(start, stop), part))
        return segments

    def row_blocks(self) -> Iterator[pa.Table]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield self.take(slice(start, start + _ROWS_AT_ONCE)).rows()

    def __iter__(self) -> Iterator[Episode]:
        for rows in self.row_blocks():
            for batch in _plain(rows).to_batches(1024):
                for row in batch.to_pylist():
                    yield Episode(self.index, row)

    def episode(self, place: int) -> Episode:
        if not -len(self) <= place < len(self):
            raise IndexError(f"There is no episode {place}: there are {len(self)}.")
        number = self.numbers[place]
        part = int(np.searchsorted(self._starts, number, side="right")) - 1
        rows = self._live(self._parts[part]).slice(number - self._starts[part], 1)
        return Episode(self.index, _plain(rows).to_pylist()[0])

    def find(self, id: str) -> Episode:
        """The episode `<dataset>/<key>`."""
        states, found = [], []
        rows = self.index.episodes_with_id(id)
        for number, row in enumerate(_plain(rows).to_pylist()):
            if not row["shard"]:
                states.append(row["state"])
            elif self.is_whole or len(self._places_with(rows.slice(number, 1))):
                found.append(Episode(self.index, row))
            else:
                states.append("not in this selection")
        if len(found) > 1:
            raise ConflictError(
                f"In {self.index.store.root}, the datasets {found[0].dataset!r} and {found[1].dataset!r} each have an "
                f"episode with the id {id!r}. Rename one of them, or choose with a condition on `dataset`."
            )
        if found:
            return found[0]
        why = "ids look like <dataset>/<key>, and `corpus.episodes` lists them"
        if states:
            why = f"it is {states[0]}"
        raise NotFoundError(f"{self.index.store.root} has no episode {id!r}: {why}.")

    def places_of(self, ids: Sequence[str]) -> Array:
        """The place in this selection of each of these episodes."""
        wanted = pa.array(ids, pa.string())
        candidates, shown = None, self
        if len(self) > _ROWS_AT_ONCE and len(ids) < _SHARE_TO_LOOK_UP * len(self):
            candidates = self._places_with(live(self.index.episodes_with_ids(dict.fromkeys(ids))))
            shown = self.take(candidates)
        held = shown.table()["id"].combine_chunks()
        places = pc.index_in(wanted, held)
        if any(self.index.nested_datasets()):
            counted = held.filter(pc.is_in(held, wanted)).value_counts()
            for id in counted.field("values").filter(pc.greater(counted.field("counts"), 1)).to_pylist():
                self.find(id)  # Raises if they are two episodes, rather than one chosen twice.
        if places.null_count:
            self.find(ids[pc.index(places.is_null(), True).as_py()])  # Raises, saying why it is not there.
        if candidates is None:
            return np.asarray(places)
        return np.asarray(candidates[np.asarray(places)])

    def _places_with(self, rows: pa.Table) -> Array:
        """The places in this selection, in order, of any of these live rows. Only their parts are read."""
        keys = zip(*(rows[name].to_pylist() for name in EPISODES.order), strict=True)
        lasts = [part.last for part in self._parts]
        found = [np.zeros(0, np.int64)]
        for part, members in groups(np.array([bisect.bisect_left(lasts, key) for key in keys], np.int64)):
            wanted, held = rows.take(members), self._live(self._parts[part]).select(["dataset", "key"])
            namesakes = np.flatnonzero(pc.is_in(held["key"], wanted["key"].combine_chunks()).to_numpy())
            is_wanted = pc.is_in(qualified_keys(held.take(namesakes)), qualified_keys(wanted).combine_chunks())
            found.append(self._starts[part] + namesakes[is_wanted.to_numpy()])
        numbers = np.concatenate(found)
        if not isinstance(self.numbers, range):
            return np.flatnonzero(np.isin(self.numbers, numbers))
        places, rest = np.divmod(numbers - self.numbers.start, self.numbers.step)
        return np.sort(places[(rest == 0) & (places >= 0) & (places < len(self))])

    @cached_property
    def _is_ascending(self) -> bool:
        if isinstance(self.numbers, range):
            return self.numbers.step > 0
        return bool((self.numbers[1:] > self.numbers[:-1]).all())

    @cached_property
    def _ledger(self) -> SortedTable:
        return self.index.table(EPISODES)

    @property
    def _parts(self) -> tuple[TablePart, ...]:
        return self._ledger.parts

    @cached_property
    def _starts(self) -> Array:
        return np.cumsum([0, *(part.stats["episodes"] for part in self._parts)])

    def _live(self, part: TablePart, columns: tuple[str, ...] | None = None) -> pa.Table:
        if columns is None and part.stats["episodes"] == part.rows:
            return self._ledger.load(part)
        key = part.file.path, "live", columns
        return self.index.store.cached(key, lambda: self._read_live(part, columns), lambda rows: rows.nbytes)

    def _read_live(self, part: TablePart, columns: tuple[str, ...] | None) -> pa.Table:
        is_at_hand = part.file.path in self._ledger.unsaved or part.stats["decoded_bytes"] <= _SMALL_PART_BYTES
        if columns is None or is_at_hand:
            return _only(live(self._ledger.load(part)), columns)
        data = self.index.store.read(part.file)
        if part.stats["episodes"] == part.rows:
            return _only(EPISODES.from_bytes(data, columns), columns)
        return _only(live(EPISODES.from_bytes(data, list({*columns, "state"}))), columns)


def _unpacked(index: Index, packed: bytes, conditions: tuple[str, ...] | None) -> Selection:
    return Selection(index, np.cumsum(np.frombuffer(zlib.decompress(packed), np.int64)), conditions)


def _only(rows: pa.Table, columns: tuple[str, ...] | None) -> pa.Table:
    if columns is None:
        return rows
    arrays = {name: rows[name] for name in columns}
    if "shard" in arrays:
        arrays["shard"] = arrays["shard"].dictionary_encode()
    return pa.table(arrays)


def _array(numbers: range | Array) -> Array:
    if isinstance(numbers, range):
        return np.arange(numbers.start, numbers.stop, numbers.step)
    return numbers


def _plain(rows: pa.Table) -> pa.Table:
    return rows.drop_columns("added_at")  # Slow to turn into Python objects.
