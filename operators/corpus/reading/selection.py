"""Some or all of the live episodes of one snapshot, in a given order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import ConflictError, NotFoundError
from ...model.columns import Array
from ...options import Place, StorageOptions
from ..files.disk_cache import DiskCache
from ..files.store import CorpusFiles
from ..index import history
from ..index.index import Index
from ..index.schemas import EPISODES, live
from .episode import Episode
from .locator import PLACE_FIELDS
from .where import Where, index_columns

_ROWS_AT_ONCE = 16_384


@dataclass(frozen=True, eq=False)
class Selection:
    """The episodes that a `Corpus` or a job works on, as numbers: their ledger rows are loaded on demand."""

    index: Index
    numbers: range | Array  # Places among the snapshot's live episodes.

    @classmethod
    def all(cls, index: Index) -> Selection:
        return cls(index, range(index.total("episodes")))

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
        return Selection(self.index, _array(self.numbers)[which])

    def unloaded(self) -> Selection:
        """The same episodes without the bytes that were loaded into memory, so that it is small to send."""
        store = self.index.store
        fresh = history.pin(CorpusFiles(store.root, store.disk_cache), self.index.snapshot.version)
        return Selection(Index(fresh, self.index.snapshot), self.numbers)

    def where(self, sql: str | None) -> Selection:
        if sql is None:
            return self
        return self.take(Where(sql).test(self.table()))

    def table(self) -> pa.Table:
        """The index columns."""
        return index_columns(self.rows(), {id: entry.name for id, entry in self.index.datasets.items()})

    def rows(self) -> pa.Table:
        """The ledger's rows."""
        table = self.index.table(EPISODES)
        if not len(self):
            return table.concat([])
        if self.is_whole:
            return table.concat([self._live(part) for part in range(len(table.parts))])
        numbers = _array(self.numbers)
        owners = np.searchsorted(self._starts, numbers, side="right") - 1
        pieces = [self._live(part).take(numbers[owners == part] - self._starts[part]) for part in np.unique(owners)]
        if len(pieces) == 1:
            return table.concat(pieces)
        by_part = np.argsort(owners, kind="stable")
        return table.concat(pieces).take(np.argsort(by_part))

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
        return Episode(self.index, _plain(self._live(part).slice(number - self._starts[part], 1)).to_pylist()[0])

    def find(self, id: str) -> Episode:
        """The episode `<dataset>/<key>`."""
        states, found = [], []
        for row in _plain(self.index.episodes_with_id(id)).to_pylist():
            if not row["shard"]:
                states.append(row["state"])
            elif self.is_whole or self._holds(row):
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
        held = self.table()["id"].combine_chunks()
        places = pc.index_in(wanted, held)
        if any(self.index.nested_datasets()):
            counted = held.filter(pc.is_in(held, wanted)).value_counts()
            for id in counted.field("values").filter(pc.greater(counted.field("counts"), 1)).to_pylist():
                self.find(id)  # Raises if they are two episodes, rather than one chosen twice.
        if places.null_count:
            self.find(ids[pc.index(places.is_null(), True).as_py()])  # Raises, saying why it is not there.
        return np.asarray(places)

    def _holds(self, row: dict[str, Any]) -> bool:
        return tuple(row[name] for name in PLACE_FIELDS) in self._places

    @cached_property
    def _places(self) -> set[tuple[object, ...]]:
        rows = self.rows()
        return set(zip(*(rows[name].to_pylist() for name in PLACE_FIELDS), strict=True))

    @cached_property
    def _starts(self) -> Array:
        return np.cumsum([0, *(part.stats["episodes"] for part in self.index.table(EPISODES).parts)])

    def _live(self, number: int) -> pa.Table:
        table = self.index.table(EPISODES)
        part = table.parts[number]
        if part.stats["episodes"] == part.rows:
            return table.load(part)
        return self.index.store.cached((part.file.path, "live"), lambda: live(table.load(part)), lambda t: t.nbytes)


def _array(numbers: range | Array) -> Array:
    if isinstance(numbers, range):
        return np.arange(numbers.start, numbers.stop, numbers.step)
    return numbers


def _plain(rows: pa.Table) -> pa.Table:
    return rows.drop_columns("added_at")  # Slow to turn into Python objects.
