"""Reading the episodes of one shard."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from ...codecs.chunk import VIDEO
from ...model.columns import Array, Column, LazyColumn
from ...model.episode import EpisodeData
from ..files.parquet import from_parquet
from ..files.store import ByteRanges, CorpusFiles
from .arrays import ArraySink, StoredArray
from .description import ARRAY, EPISODES_FILE, TABLE, Shard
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
}


class ShardReader:
    def __init__(self, store: CorpusFiles, shard: Shard) -> None:
        self.shard = shard
        self.episodes: pa.Table = from_parquet(store.read(shard.files[EPISODES_FILE]))
        self._store = store
        self._fields = {name: self.episodes[name].combine_chunks() for name in self.episodes.column_names}
        self._stored: dict[str, StoredColumn] = {}

    @classmethod
    def of(cls, store: CorpusFiles, shard: Shard) -> ShardReader:
        return store.cached(("reader", shard.id), lambda: cls(store, shard), lambda r: int(r.episodes.nbytes) + 20_000)

    @property
    def steps(self) -> StepsReader:
        return self._store.cached(("steps", self.shard.id), lambda: StepsReader(self._store, self.shard), _nbytes)

    def lengths(self, slot: int) -> dict[str, int]:
        """The columns that an episode has, with their rows."""
        lengths = {name: self._fields[f"length:{name}"][slot].as_py() for name in self.shard.columns}
        return {name: rows for name, rows in lengths.items() if rows is not None}

    def metadata(self, slot: int) -> dict[str, Any]:
        return dict(json.loads(self._fields["metadata"][slot].as_py() or "{}"))

    def data(self, slot: int) -> tuple[EpisodeData, str | None]:
        """All that the shard knows of an episode: its columns, and the JSON of its large metadata."""
        key, steps, metadata = (self._fields[name][slot].as_py() for name in ("key", "num_steps", "metadata"))
        return EpisodeData(key, {name: self.column(slot, name) for name in self.lengths(slot)}, steps), metadata

    def stored(self, name: str) -> StoredColumn:
        if name not in self._stored:
            _, reader = _READERS[self.shard.columns[name].storage.kind]
            self._stored[name] = reader(self._store, self.shard, name)
        return self._stored[name]

    def all_lengths(self, name: str) -> Array:
        """The rows of a column in each slot, and -1 where the episode lacks it."""
        return np.asarray(self._fields[f"length:{name}"].fill_null(-1))

    def placements(self, name: str) -> pa.Array:
        """For each slot, the row at which a column starts, or its clips."""
        kind = self.shard.columns[name].storage.kind
        if kind == TABLE:
            return self._fields["row"]
        field, _ = _READERS[kind]
        return self._fields[f"{field}:{name}"]

    def byte_ranges(self, name: str, slots: Array, starts: Array, stops: Array) -> list[ByteRanges]:
        """What reading rows `starts:stops` of these episodes will ask the store for."""
        placements = self.placements(name).take(slots)
        if self.shard.columns[name].storage.kind != TABLE:
            return list(self.stored(name).byte_ranges(placements, starts, stops))
        return [self.table_ranges(name, np.asarray(placements) + starts, np.asarray(placements) + stops)]

    def table_ranges(self, name: str, starts: Array, stops: Array) -> ByteRanges:
        """The same for rows of the steps table."""
        return whole_steps_file(self.shard) or self.steps.byte_ranges(name, starts, stops)

    def column(self, slot: int, name: str) -> Column:
        storage = self.shard.columns[name].storage
        rows = self._fields[f"length:{name}"][slot].as_py()
        first = self.placements(name)[slot].as_py()
        if storage.kind != TABLE:
            return self.stored(name).column(first, rows)
        gaps = "gaps" in self.shard.columns[name].details
        return LazyColumn(storage.type, rows, lambda a, b: self.steps.read(name, first + a, first + b), gaps=gaps)


def _nbytes(reader: StepsReader) -> int:
    return reader.nbytes
