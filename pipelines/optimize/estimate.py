"""What a change of layout would give, from a sample that is rewritten into a temporary folder."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ...operators.corpus.files.store import CorpusFiles
from ...operators.corpus.index.index import Index
from ...operators.corpus.shards.description import ColumnStorage
from ...operators.corpus.shards.layout import Layout
from ...operators.corpus.shards.reader import ShardReader
from ...operators.corpus.writing.batch import BatchWriter
from ...operators.corpus.writing.quality import QualityMeter
from ...operators.model.columns import Column
from ...operators.model.episode import EpisodeData
from ...operators.storage import Location, ScratchFolder
from ..reports.maintaining import ExpectedColumn, TriedStorage
from .plan import OldShard, RewritePiece, dataset_layout
from .rewrite import live_rows

_SAMPLED_SHARDS, _SAMPLED_EPISODES, _SAMPLED_BYTES = 3, 12, 8 * 2**20
_WINDOW_ROWS, _WINDOWS = 2, 24


@dataclass(frozen=True)
class _StorageChange:
    name: str
    before: ColumnStorage
    after: ColumnStorage


def estimate(index: Index, layout: Layout, pieces: list[RewritePiece]) -> list[ExpectedColumn]:
    """For each column whose storage would change: its size, read speed and PSNR before and after."""
    changes: dict[_StorageChange, list[OldShard]] = defaultdict(list)
    layouts: dict[_StorageChange, Layout] = {}  # One that leads to each change.
    for piece in pieces:
        for old in piece.shards:
            for name in old.recoded:
                change = _StorageChange(name, old.shard.columns[name].storage, old.targets[name])
                changes[change].append(old)
                if change not in layouts:
                    layouts[change] = dataset_layout(index, layout, piece.dataset)
    return [_try_out(index, layouts[change], change, shards) for change, shards in changes.items()]


def _try_out(index: Index, layout: Layout, change: _StorageChange, shards: list[OldShard]) -> ExpectedColumn:
    samples = _samples(index, change, shards)
    scratch = ScratchFolder()
    store = CorpusFiles(Location.parse(scratch.path))
    # The old storage is copied as well, so that both are read from the same disk.
    before, _ = _copy(store, Layout(), change.name, change.before, samples)
    after, psnr = _copy(store, layout, change.name, change.after, samples)
    scratch.remove()

    size = sum(old.shard.columns[change.name].bytes * old.bytes // old.shard.bytes for old in shards)
    new_size = size
    if before["bytes"]:
        new_size = size * after["bytes"] // before["bytes"]
    before["bytes"], after["bytes"] = size, new_size
    return {"column": change.name, "before": before, "after": after, "psnr": psnr}


def _copy(
    store: CorpusFiles, layout: Layout, name: str, storage: ColumnStorage, samples: list[Column]
) -> tuple[TriedStorage, float | None]:
    """Write the samples in a layout, and return how they fare there, with their PSNR."""
    meter = QualityMeter(check=False)
    with BatchWriter(store, layout) as writer:
        for number, column in enumerate(samples):
            episode = EpisodeData(str(number), {name: column}, len(column))
            meter.watch(episode, writer.put(episode, {"key": episode.key}, None))
        batch = writer.finish()
    readers = {shard.id: ShardReader(store, shard) for shard in batch.shards}
    copies = [readers[row["shard"]].column(row["slot"], name) for row in batch.rows.to_pylist()]
    size = sum(shard.columns[name].bytes for shard in batch.shards)
    tried: TriedStorage = {**storage.describe(), "bytes": size, "windows_per_second": _read_speed(copies)}
    distortions, _ = meter.measure(store, batch)
    if name not in distortions:
        return tried, None
    return tried, distortions[name].to_plain()["psnr"]


def _samples(index: Index, change: _StorageChange, shards: list[OldShard]) -> list[Column]:
    """The first rows of a few episodes, from shards that are spread over the corpus."""
    chosen = shards[:: max(1, len(shards) // _SAMPLED_SHARDS)][:_SAMPLED_SHARDS]
    band = (change.before.chunk or (1,))[0]
    samples = []
    for old in chosen:
        reader, slots = ShardReader.of(index.store, old.shard), live_rows(index, [old])["slot"].to_numpy()
        slots = slots[reader.all_lengths(change.name)[slots] > 0]
        room = max(1, _SAMPLED_BYTES // change.before.type.row_bytes // band) * band
        for slot in slots[:: max(1, len(slots) // _SAMPLED_EPISODES)].tolist():
            column = reader.column(slot, change.name)
            samples.append(_first_rows(column, room))
            room = (room - len(column)) // band * band
            if room <= 0:
                break
    return samples


def _first_rows(column: Column, rows: int) -> Column:
    if len(column) <= rows:
        return column
    return column.slice(0, rows)


def _read_speed(columns: list[Column]) -> int | None:
    """Random windows a second, on one core."""
    if not columns:
        return None
    random = np.random.default_rng(0)
    chosen = itertools.islice(itertools.cycle(columns), _WINDOWS)
    windows = [(column, int(random.integers(len(column)))) for column in chosen]
    columns[0].read(0, 1)  # Loads the codec.
    started = time.perf_counter()
    for column, start in windows:
        column.read(start, min(start + _WINDOW_ROWS, len(column)))
    return round(_WINDOWS / (time.perf_counter() - started))
