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

import pyarrow as pa

from ...codecs.chunk import VIDEO
from ...model.columns import Column, as_column
from ...model.episode import EpisodeData
from ...model.schema import ColumnType, Shapes, shapes_of
from ...storage import ScratchFolder, failures, local
from ..files.file_ref import FileRef, unique_name
from ..files.parquet import to_parquet
from ..files.store import CorpusFiles
from ..shards.arrays import ArraySink, safe_path
from ..shards.description import ARRAY, EPISODES_FILE, TABLE, ColumnStorage, Shard, ShardColumn, length_details
from ..shards.layout import Layout
from ..shards.steps import StepsWriter
from ..shards.videos import VideoSink
from .upload import ShardUpload

# A reader loads `episodes.parquet` whole.
_MAX_EPISODES = 50_000
_MAX_METADATA_BYTES = 16 * 2**20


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


_SINKS: dict[str, Callable[[Path, str, str, ColumnStorage], Sink]] = {ARRAY: ArraySink, VIDEO: VideoSink}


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
        self._slots: list[_Slot] = []
        self._upload: ShardUpload | None = None
        self._metadata_bytes = 0
        self._begun = math.inf
        self.bytes = 0
        self.is_intact = True  # False once a write has failed.

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def is_full(self) -> bool:
        return fullness(self._layout, self.bytes, self._metadata_bytes, len(self._slots)) >= 1

    def accepts(self, plan: StoragePlan) -> bool:
        return plan in self._plans or all(
            self._columns.get(n, storage) == storage for n, storage in plan.columns.items()
        )

    def add(self, episode: EpisodeData, plan: StoragePlan, metadata: str | None) -> int:
        """Add an episode and return its slot. If reading it fails, the shard stays usable."""
        if plan not in self._plans:
            self._plans.add(plan)
            self._columns.update(plan.columns)
        columns = episode.columns
        lengths = {name: len(column) for name, column in columns.items()}
        row, slot = self._steps.rows, len(self._slots)
        try:
            placements = {name: self._sink(name).add(as_column(columns[name])) for name in plan.others}
            small = {name: columns[name] for name in plan.table_types} if plan.others else columns
            self._steps.add(slot, small, plan.table_types, max(lengths.values(), default=episode.num_steps))
        except OSError as error:
            if error.errno in failures.NO_SPACE:
                self.is_intact = False
                raise failures.explain(error, "write", self._folder) from error
            raise
        self._slots.append(_Slot(episode.key, episode.num_steps, metadata, row, lengths, placements))
        self._metadata_bytes += len(metadata or "")
        self.bytes = self._steps.bytes + self._metadata_bytes + sum([sink.bytes for sink in self._sinks.values()])
        return slot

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
        used = {name for slot in self._slots for name in slot.lengths}
        stored = {name: storage for name, storage in self._columns.items() if name in used}
        with self._writing():
            self._begin()
            sizes, footer = self._steps.finish(StoragePlan(stored).table_types)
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
        return Shard(self.id, len(self._slots), columns, files, footer, (self.bytes, self._metadata_bytes), self._begun)

    def _episodes_table(self, stored: Mapping[str, ColumnStorage]) -> pa.Table:
        keys, steps, metadata, rows, lengths, placements = zip(*self._slots, strict=True)
        arrays = {
            "key": pa.array(keys, pa.string()),
            "num_steps": pa.array(steps, pa.int64()),
            "metadata": pa.array(metadata, pa.string()),
            "row": pa.array(rows, pa.int64()),
        }
        for name in stored:
            arrays[f"length:{name}"] = pa.array([each.get(name) for each in lengths], pa.int64())
            if name in self._sinks:
                sink = self._sinks[name]
                values = [each.get(name) for each in placements]
                arrays[f"{sink.placement_field}:{name}"] = pa.array(values, sink.placement_type)
        return pa.table(arrays)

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
