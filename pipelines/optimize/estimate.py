"""What a change of layout would give, from a sample that is rewritten into a temporary folder."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from ...operators.corpus.files.store import CorpusFiles
from ...operators.corpus.index.index import Index
from ...operators.corpus.shards.description import TABLE, ColumnStorage
from ...operators.corpus.shards.layout import Layout
from ...operators.corpus.shards.reader import ShardReader
from ...operators.corpus.writing.batch import BatchWriter
from ...operators.corpus.writing.quality import QualityMeter
from ...operators.model.columns import Column
from ...operators.model.episode import EpisodeData
from ...operators.records import TriedStorage
from ...operators.storage import Location, ScratchFolder
from ..reports.maintaining import ExpectedColumn
from .plan import OldShard, RewritePiece
from .rewrite import live_rows

T = TypeVar("T")

_SAMPLED_SHARDS, _SAMPLED_EPISODES, _SAMPLED_BYTES = 3, 12, 24 * 2**20
_WINDOW_ROWS, _LEAST_WINDOWS, _MOST_WINDOWS, _READING_SECONDS = 2, 4, 24, 0.05


@dataclass(frozen=True)
class _StorageChange:
    name: str
    before: ColumnStorage
    after: ColumnStorage


class SampleCopy(NamedTuple):
    bytes: int
    seconds: float  # To read a random window.
    psnr: float | None


@dataclass(frozen=True, kw_only=True)
class _OneStorage(Layout):
    storage: ColumnStorage

    def storage_for(self, name: str, column: Column) -> ColumnStorage:
        return self.storage


def estimate(index: Index, layout: Layout, pieces: list[RewritePiece]) -> list[ExpectedColumn]:
    """For each column whose storage would change: its size, read speed and PSNR before and after."""
    changes: dict[_StorageChange, list[OldShard]] = defaultdict(list)
    for piece in pieces:
        for old in piece.shards:
            for name in old.recoded:
                changes[_StorageChange(name, old.shard.columns[name].storage, old.targets[name])].append(old)
    return [_try_out(index, layout, change, shards) for change, shards in changes.items()]


def _try_out(index: Index, layout: Layout, change: _StorageChange, shards: list[OldShard]) -> ExpectedColumn:
    band = max((storage.chunk or (1,))[0] for storage in (change.before, change.after))
    samples = sample_of(index, change.name, spread(shards), band)
    # The old storage is copied as well, so that both are read from the same disk.
    before = try_storage(layout, change.name, change.before, samples)
    after = try_storage(layout, change.name, change.after, samples)
    size = sum(old.shard.columns[change.name].bytes * old.bytes // old.shard.bytes for old in shards)

    def described(storage: ColumnStorage, copy: SampleCopy) -> TriedStorage:
        if not before.bytes:
            return {**storage.describe(), "bytes": size, "windows_per_second": None}
        speed = round(1 / copy.seconds)
        return {**storage.describe(), "bytes": size * copy.bytes // before.bytes, "windows_per_second": speed}

    return {
        "column": change.name,
        "before": described(change.before, before),
        "after": described(change.after, after),
        "psnr": after.psnr,
    }


def try_storage(layout: Layout, name: str, storage: ColumnStorage, samples: list[Column]) -> SampleCopy:
    """Write the samples into a temporary folder, and return how they fare there."""
    if not samples:
        return SampleCopy(0, 0.0, None)
    scratch, meter = ScratchFolder(), QualityMeter(check=False)
    store = CorpusFiles(Location.parse(scratch.path))
    try:
        with BatchWriter(store, _OneStorage(row_group_size=layout.row_group_size, storage=storage)) as writer:
            for number, column in enumerate(samples):
                episode = EpisodeData(str(number), {name: column}, len(column))
                meter.watch(episode, writer.put(episode, {"key": episode.key}, None))
            batch = writer.finish()
        readers = {shard.id: ShardReader(store, shard) for shard in batch.shards}
        seconds = _read_cost(name, [(readers[row["shard"]], row["slot"]) for row in batch.rows.to_pylist()])
        distortions, _ = meter.measure(store, batch)
    finally:
        scratch.remove()
    psnr = None
    if name in distortions:
        psnr = distortions[name].to_plain()["psnr"]
    return SampleCopy(sum(shard.columns[name].bytes for shard in batch.shards), seconds, psnr)


def spread(shards: Sequence[T]) -> Sequence[T]:
    """The few that are sampled."""
    return shards[:: max(1, len(shards) // _SAMPLED_SHARDS)][:_SAMPLED_SHARDS]


def sample_of(index: Index, name: str, shards: Sequence[OldShard], band: int) -> list[Column]:
    """The first rows of a few episodes of each shard. An episode that is cut keeps a multiple of `band` rows."""
    samples = []
    for old in shards:
        reader, slots = ShardReader.of(index.store, old.shard), live_rows(index, [old])["slot"].to_numpy()
        slots = slots[reader.all_lengths(name)[slots] > 0]
        row_bytes = max(1, old.shard.columns[name].storage.type.row_bytes)
        room = max(1, _SAMPLED_BYTES // len(shards) // row_bytes // band) * band
        for slot in slots[:: max(1, len(slots) // _SAMPLED_EPISODES)].tolist():
            column = reader.column(slot, name)
            samples.append(_first_rows(column, room))
            room = (room - len(column)) // band * band
            if room <= 0:
                break
    return samples


def _first_rows(column: Column, rows: int) -> Column:
    if len(column) <= rows:
        return column
    return column.slice(0, rows)


def _read_cost(name: str, episodes: list[tuple[ShardReader, int]]) -> float:
    """The seconds that one core takes for a random window, with nothing decoded beforehand."""
    random = np.random.default_rng(0)
    costs: list[float] = []
    for reader, slot in itertools.islice(itertools.cycle(episodes), _MOST_WINDOWS + 1):
        column = reader.column(slot, name)
        start = int(random.integers(len(column)))
        started = time.thread_time()
        if reader.shard.columns[name].storage.kind == TABLE:
            reader.steps.arrow(name, 0)
        else:
            column.read(start, min(start + _WINDOW_ROWS, len(column)))
        costs.append(time.thread_time() - started)
        if len(costs) > _LEAST_WINDOWS and sum(costs) > _READING_SECONDS:
            break
    return float(np.mean(costs[1:]))  # The first loads the codec.
