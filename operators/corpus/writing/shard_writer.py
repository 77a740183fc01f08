"""Writing whole episodes into one shard."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from ...codecs.chunk import VIDEO
from ...model.columns import Array, Column, as_column
from ...model.episode import EpisodeData
from ...model.episode_table import EpisodeTable
from ...model.schema import ColumnType, Shapes, shapes_of
from ...storage import ScratchFolder, failures, local
from ..files.file_ref import FileRef, unique_name
from ..files.parquet import to_parquet
from ..files.store import CorpusFiles
from ..shards.arrays import ArraySink, safe_path
from ..shards.description import ARRAY, EPISODES_FILE, STACK, TABLE, ColumnStorage, Shard, ShardColumn, length_details
from ..shards.layout import Layout
from ..shards.stacks import StackSink
from ..shards.steps import StepsWriter
from ..shards.videos import VideoSink
from .upload import ShardUpload

# A reader loads `episodes.parquet` whole.
_MAX_EPISODES = 50_000
_MAX_METADATA_BYTES = 16 * 2**20
MAX_LOOSE_ROWS = 1024  # Then they become a table: as Python objects, a short episode's rows outweigh its steps.


def fullness(layout: Layout, data_bytes: int, metadata_bytes: int, episodes: int) -> float:
    """How full a shard is, where 1 is full. Merged shards are no fuller than the sum of theirs."""
    return max(data_bytes / layout.shard_size, metadata_bytes / _MAX_METADATA_BYTES, episodes / _MAX_EPISODES)


class Sink(Protocol):
    """Takes one column of every episode, for a kind of storage other than the steps table."""

    placement_field: str
    placement_type: pa.DataType
    bytes: int

    def add(self, column: Column) -> Any:
        """Store the column and return its placement, for `episodes.parquet`."""

    def finish(self) -> dict[str, Any]:
        """Complete the files, and return the column's details."""

    def close(self) -> None: ...


_SINKS: dict[str, Callable[[Path, str, str, ColumnStorage], Sink]] = {
    ARRAY: ArraySink,
    VIDEO: VideoSink,
    STACK: StackSink,
}


@dataclass(frozen=True, eq=False)
class StoragePlan:
    """The storage of each column of an episode. Episodes of the same types share one instance."""

    columns: Mapping[str, ColumnStorage]

    @cached_property
    def table_types(self) -> dict[str, ColumnType]:
        return {name: storage.type for name, storage in self.columns.items() if storage.kind == TABLE}

    @cached_property
    def shapes(self) -> Shapes:
        return shapes_of({name: storage.type for name, storage in self.columns.items()})

    @cached_property
    def others(self) -> list[str]:
        return [name for name in self.columns if name not in self.table_types]

    def takes_whole(self, table: EpisodeTable) -> bool:
        """Whether episodes may lie end to end in every column, as each has to start a new chunk."""
        chunks = [self.columns[name].chunk for name in self.others]
        return self.others == list(table.encoded) and all(chunk and chunk[0] == 1 for chunk in chunks)

    def bytes_of(self, table: EpisodeTable) -> Array:
        """About what each episode adds to a shard."""
        sizes: Array = table.rows * sum(type.row_bytes for type in self.table_types.values()) + table.encoded_bytes
        return sizes


class _Slot(NamedTuple):
    """Where one episode lies in the shard."""

    key: str
    num_steps: int
    metadata: str | None
    row: int
    lengths: dict[str, int]
    placements: dict[str, Any]


class ShardWriter:
    """Fills a local folder: the shard's own on a local disk, else one that `upload` copies."""

    def __init__(self, store: CorpusFiles, layout: Layout) -> None:
        self.id = unique_name()
        self._store, self._layout = store, layout
        self._path = f"shards/{self.id}"
        self._scratch: ScratchFolder | None = None
        if store.root.is_local:
            self._folder = Path((store.root / self._path).path)
        else:
            self._scratch = ScratchFolder()
            self._folder = self._scratch.path
        with self._writing():
            local.make_folder(self._folder)
        self._columns: dict[str, ColumnStorage] = {}
        self._plans: set[StoragePlan] = set()
        self._steps = StepsWriter(self._folder, layout)
        self._sinks: dict[str, Sink] = {}
        self._episodes = 0
        self._listed: list[pa.Table] = []  # Rows of `episodes.parquet`. Those of `_slots` come after them.
        self._slots: list[_Slot] = []
        self._upload: ShardUpload | None = None
        self._metadata_bytes = 0
        self._begun = math.inf
        self.bytes = 0
        self.is_intact = True  # False once a write has failed.

    def __len__(self) -> int:
        return self._episodes

    @property
    def is_full(self) -> bool:
        return fullness(self._layout, self.bytes, self._metadata_bytes, self._episodes) >= 1

    def accepts(self, plan: StoragePlan) -> bool:
        return plan in self._plans or all(
            self._columns.get(n, storage) == storage for n, storage in plan.columns.items()
        )

    def add(self, episode: EpisodeData, plan: StoragePlan, metadata: str | None) -> int:
        """Add an episode and return its slot. If reading it fails, the shard stays usable."""
        self._adopt(plan)
        columns = episode.columns
        lengths = {name: len(column) for name, column in columns.items()}
        row, slot = self._steps.rows, self._episodes
        try:
            placements = {name: self._sink(name).add(as_column(columns[name])) for name in plan.others}
            small = {name: columns[name] for name in plan.table_types} if plan.others else columns
            self._steps.add(slot, small, plan.table_types, max(lengths.values(), default=episode.num_steps))
        except OSError as error:
            self._raise_if_full(error)
            raise
        self._slots.append(_Slot(episode.key, episode.num_steps, metadata, row, lengths, placements))
        if len(self._slots) >= MAX_LOOSE_ROWS:
            self._list_slots()
        self._count(1, len(metadata or ""))
        return slot

    def room_for(self, table: EpisodeTable, plan: StoragePlan) -> int:
        """How many of the table's episodes fill this shard, or all if they do not."""
        sizes = np.cumsum(plan.bytes_of(table))
        fitting = int(sizes.searchsorted(self._layout.shard_size - self.bytes)) + 1
        return min(len(table), fitting, _MAX_EPISODES - self._episodes)

    def add_table(self, table: EpisodeTable, plan: StoragePlan) -> Array:
        """Add a table that the plan takes whole, and return the slots of its episodes."""
        self._adopt(plan)
        self._list_slots()
        first_rows = self._steps.rows + np.cumsum(table.rows) - table.rows
        placements = {}
        try:
            for name, rows in table.encoded.items():
                sink = self._sink(name)
                placements[f"{sink.placement_field}:{name}"] = sink.add(rows.column()) + table.starts[name]
            self._steps.add_table(self._episodes, table, plan.table_types)
        except BaseException as error:
            self.is_intact = False
            self._raise_if_full(error)
            raise
        lengths = {f"length:{name}": each for name, each in table.lengths.items()}
        labels = {name: table.labels[name] for name in ("key", "num_steps")}
        self._listed.append(pa.table(labels | {"row": first_rows} | lengths | placements))
        self._count(len(table), 0)
        return np.arange(self._episodes - len(table), self._episodes)

    def _adopt(self, plan: StoragePlan) -> None:
        if plan not in self._plans:
            self._plans.add(plan)
            self._columns.update(plan.columns)

    def _raise_if_full(self, error: BaseException) -> None:
        if isinstance(error, OSError) and error.errno in failures.NO_SPACE:
            self.is_intact = False
            raise failures.explain(error, "write", self._folder) from error

    def _count(self, episodes: int, metadata_bytes: int) -> None:
        self._episodes += episodes
        self._metadata_bytes += metadata_bytes
        self.bytes = self._steps.bytes + self._metadata_bytes + sum([sink.bytes for sink in self._sinks.values()])

    def _sink(self, name: str) -> Sink:
        if name not in self._sinks:
            storage = self._columns[name]
            with self._writing():
                self._begin()
                self._sinks[name] = _SINKS[storage.kind](self._folder, safe_path(name, self._sinks), name, storage)
        return self._sinks[name]

    def _begin(self) -> None:
        """Files on a local disk grow in place, so their own times do not tell whether `gc` has seen them."""
        if self._begun == math.inf and not self._scratch:
            os.utime(self._folder)
            self._begun = self._folder.stat().st_mtime

    def seal(self) -> Shard:
        """Complete the files."""
        self._list_slots()
        used = {name for table in self._listed for name in table.column_names}
        stored = {name: storage for name, storage in self._columns.items() if f"length:{name}" in used}
        with self._writing():
            self._begin()
            encodings = {name: storage.encoding for name, storage in stored.items() if storage.encoding}
            sizes, footer = self._steps.finish(StoragePlan(stored).table_types, encodings)
            details = {name: sink.finish() for name, sink in self._sinks.items()}
            details |= {name: {"gaps": True} for name in self._steps.with_gaps}
            sizes |= {name: sink.bytes for name, sink in self._sinks.items()}
            episodes = self._episodes_table(stored)
            details = {name: details.get(name, {}) | length_details(episodes, name) for name in stored}
            (self._folder / EPISODES_FILE).write_bytes(to_parquet(episodes))
            paths = sorted(str(path.relative_to(self._folder)) for path in self._folder.rglob("*") if path.is_file())
            arrays = [sink for sink in self._sinks.values() if isinstance(sink, ArraySink)]
            known = {sink.object: FileRef(f"{self._path}/{sink.object}", sink.bytes, sink.checksum) for sink in arrays}
            files = {p: known.get(p) or FileRef.of_local(f"{self._path}/{p}", self._folder / p) for p in paths}
        columns = {name: ShardColumn(storage, sizes[name], details[name]) for name, storage in stored.items()}
        return Shard(self.id, self._episodes, columns, files, footer, (self.bytes, self._metadata_bytes), self._begun)

    def _list_slots(self) -> None:
        if not self._slots:
            return
        keys, steps, metadata, rows, lengths, placements = zip(*self._slots, strict=True)
        arrays = {
            "key": pa.array(keys, pa.string()),
            "num_steps": pa.array(steps, pa.int64()),
            "metadata": pa.array(metadata, pa.string()),
            "row": pa.array(rows, pa.int64()),
        }
        for name in set().union(*lengths):
            arrays[f"length:{name}"] = pa.array([each.get(name) for each in lengths], pa.int64())
            if name in self._sinks:
                sink = self._sinks[name]
                values = [each.get(name) for each in placements]
                arrays[f"{sink.placement_field}:{name}"] = pa.array(values, sink.placement_type)
        self._listed.append(pa.table(arrays))
        self._slots = []

    def _episodes_table(self, stored: Mapping[str, ColumnStorage]) -> pa.Table:
        table = pa.concat_tables(self._listed, promote_options="default")
        if "metadata" not in table.column_names:
            table = table.append_column("metadata", pa.nulls(len(table), pa.string()))
        names = ["key", "num_steps", "metadata", "row"]
        for name in stored:
            names.append(f"length:{name}")
            if name in self._sinks:
                names.append(f"{self._sinks[name].placement_field}:{name}")
        return table.select(names)

    def upload(self, shard: Shard) -> Shard:
        """Make the sealed files durable, and return the shard as it is stored. After a failure, call it again."""
        if self._scratch:
            self._upload = self._upload or ShardUpload(shard, self._folder, self._store)
            stored = self._upload.run()
            self._scratch.remove()
            return stored
        with self._writing():
            for path in [*self._folder.rglob("*"), self._folder]:
                local.sync(path)
        return shard

    def discard(self) -> None:
        """Remove the local files of a shard that was never offered for commit."""
        for close in (self._steps.close, *(sink.close for sink in self._sinks.values())):
            with contextlib.suppress(OSError):
                close()
        shutil.rmtree(self._folder, ignore_errors=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise failures.explain(error, "write", self._folder) from error
