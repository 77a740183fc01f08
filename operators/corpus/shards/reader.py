"""Reading the episodes of one shard."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...codecs.chunk import VIDEO
from ...model.columns import Array, Column, ColumnLike, LazyColumn
from ...model.episode import EpisodeData
from ..files.parquet import from_parquet
from ..files.store import ByteRanges, CorpusFiles
from .arrays import ArraySink, StoredArray
from .description import ARRAY, EPISODES_FILE, STACK, TABLE, Shard
from .stacks import StackSink, StoredStack
from .steps import StepsReader, whole_steps_file
from .videos import StoredVideo, VideoSink


class StoredColumn(Protocol):
    """A column of a shard that lies outside its steps table."""

    def column(self, placement: Any, rows: int, /) -> Column: ...

    def byte_ranges(self, placements: pa.Array, starts: Array, stops: Array, /) -> Iterator[ByteRanges]: ...


# For each kind of storage other than the steps table: its field in `episodes.parquet`, and its reader.
_READERS: dict[str, tuple[str, Callable[[CorpusFiles, Shard, str], StoredColumn]]] = {
    ARRAY: (ArraySink.placement_field, StoredArray),
    VIDEO: (VideoSink.placement_field, StoredVideo),
    STACK: (StackSink.placement_field, StoredStack),
}
_TEXTS = ("key", "metadata")


class ShardReader:
    """A shard's episode list, of which only the fields in use are decoded, and through it the episodes' columns."""

    def __init__(self, store: CorpusFiles, shard: Shard) -> None:
        self.shard = shard
        self._store = store
        self._list = store.read(shard.files[EPISODES_FILE])
        self._fields: dict[str, pa.Array] = {}
        self._stored: dict[str, StoredColumn] = {}

    @classmethod
    def of(cls, store: CorpusFiles, shard: Shard) -> ShardReader:
        size = shard.files[EPISODES_FILE].size + 8 * shard.episodes * (2 + len(shard.columns)) + 20_000
        return store.cached(("reader", shard.id), lambda: cls(store, shard), lambda _: size)

    @property
    def episodes(self) -> pa.Table:
        """The whole list, decoded anew."""
        return from_parquet(self._list)

    @property
    def steps(self) -> StepsReader:
        return StepsReader.of(self._store, self.shard)

    def _field(self, name: str) -> pa.Array:
        """A field that places episodes. Gathering from the steps table needs only `row`; other readers need all."""
        if name not in self._fields:
            names = ["row"]
            if name != "row":
                names = [name for name in pq.read_schema(pa.BufferReader(self._list)).names if name not in _TEXTS]
            table = from_parquet(self._list, set(names))
            self._fields |= {name: table[name].combine_chunks() for name in names}
        return self._fields[name]

    def _text(self, name: str, slot: int) -> Any:
        # Metadata may be thousands of times larger than the rest, so it leaves the cache by itself.
        texts = self._store.cached(("texts", self.shard.id), lambda: from_parquet(self._list, _TEXTS), _nbytes)
        return texts[name][slot].as_py()

    def lengths(self, slot: int) -> dict[str, int]:
        """The columns that an episode has, with their rows."""
        lengths = {name: self._field(f"length:{name}")[slot].as_py() for name in self.shard.columns}
        return {name: rows for name, rows in lengths.items() if rows is not None}

    def metadata(self, slot: int) -> dict[str, Any]:
        return dict(json.loads(self._text("metadata", slot) or "{}"))

    def data(self, slot: int) -> tuple[EpisodeData, str | None]:
        """All that the shard knows of an episode: its columns, and the JSON of its large metadata."""
        columns: dict[str, ColumnLike] = {name: self.column(slot, name) for name in self.lengths(slot)}
        episode = EpisodeData(self._text("key", slot), columns, self._field("num_steps")[slot].as_py())
        return episode, self._text("metadata", slot)

    def stored(self, name: str) -> StoredColumn:
        if name not in self._stored:
            _, reader = _READERS[self.shard.columns[name].storage.kind]
            self._stored[name] = reader(self._store, self.shard, name)
        return self._stored[name]

    def all_lengths(self, name: str) -> Array:
        """The rows of a column in each slot, and -1 where the episode lacks it."""
        return np.asarray(self._field(f"length:{name}").fill_null(-1))

    def placements(self, name: str) -> pa.Array:
        """For each slot, the row at which a column starts, or its clips."""
        kind = self.shard.columns[name].storage.kind
        if kind == TABLE:
            return self._field("row")
        field, _ = _READERS[kind]
        return self._field(f"{field}:{name}")

    def byte_ranges(self, name: str, slots: Array, starts: Array, stops: Array) -> list[ByteRanges]:
        """What reading rows `starts:stops` of these episodes will ask the store for."""
        placements = self.placements(name).take(slots)
        if self.shard.columns[name].storage.kind != TABLE:
            return list(self.stored(name).byte_ranges(placements, starts, stops))
        firsts = np.asarray(placements)
        return [whole_steps_file(self.shard) or self.steps.byte_ranges(name, firsts + starts, firsts + stops)]

    def column(self, slot: int, name: str) -> Column:
        storage = self.shard.columns[name].storage
        rows = self._field(f"length:{name}")[slot].as_py()
        first = self.placements(name)[slot].as_py()
        if storage.kind != TABLE:
            return self.stored(name).column(first, rows)
        gaps = "gaps" in self.shard.columns[name].details
        return LazyColumn(storage.type, rows, lambda a, b: self.steps.read(name, first + a, first + b), gaps=gaps)


def lookups(store: CorpusFiles, shard: Shard, names: Iterable[str]) -> Iterator[Callable[[], object]]:
    """The reads that tell where some columns' rows lie. None needs another, and the store caches what they find."""
    yield partial(ShardReader.of, store, shard)
    kinds = {name: shard.columns[name].storage.kind for name in names}
    if TABLE in kinds.values() and not whole_steps_file(shard):
        yield partial(StepsReader.of, store, shard)
    for name, kind in kinds.items():
        if kind == ARRAY:
            yield StoredArray(store, shard, name).offsets


def _nbytes(table: pa.Table) -> int:
    return int(table.nbytes)
