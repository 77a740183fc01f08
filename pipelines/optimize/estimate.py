"""What a change of layout would give, from a sample that is rewritten into a temporary folder."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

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
from .plan import OldShard, RewritePiece
from .rewrite import live_rows

_SAMPLED_SHARDS, _SAMPLED_EPISODES, _SAMPLED_BYTES = 3, 12, 8 * 2**20
_WINDOW_ROWS, _WINDOWS = 2, 24


@dataclass(frozen=True)
class _StorageChange:
    name: str
    before: ColumnStorage
    after: ColumnStorage


def estimate(index: Index, layout: Layout, pieces: list[RewritePiece]) -> list[dict[str, Any]]:
    """For each column whose storage would change: its size, read speed and PSNR before and after."""
    changes: dict[_StorageChange, list[OldShard]] = defaultdict(list)
    for old in (old for piece in pieces for old in piece.shards):
        for name in old.recoded:
            changes[_StorageChange(name, old.shard.columns[name].storage, old.targets[name])].append(old)
    return [_try_out(index, layout, change, shards) for change, shards in changes.items()]


def _try_out(index: Index, layout: Layout, change: _StorageChange, shards: list[OldShard]) -> dict[str, Any]:
    name, samples = change.name, _samples(index, change, shards)
    size = sum(old.shard.columns[name].bytes * old.bytes // old.shard.bytes for old in shards)
    report = {"column": name, "before": change.before.describe(), "after": change.after.describe()}
    scratch = ScratchFolder()
    store, meter = CorpusFiles(Location.parse(scratch.path)), QualityMeter(check=False)
    # The old storage is copied as well, so that both are read from the same disk.
    as_it_is = Layout()
    for side, storage in (("before", as_it_is), ("after", layout)):
        with BatchWriter(store, storage) as writer:
            for number, column in enumerate(samples):
                episode = EpisodeData(str(number), {name: column}, len(column))
                meter.watch(episode, writer.put(episode, {"key": episode.key}, None))
            batch = writer.finish()
        readers = {shard.id: ShardReader(store, shard) for shard in batch.shards}
        copies = [readers[row["shard"]].column(row["slot"], name) for row in batch.rows.to_pylist()]
        sampled = sum(shard.columns[name].bytes for shard in batch.shards)
        report[side] |= {"bytes": sampled, "windows_per_second": _read_speed(copies)}  # type: ignore[operator]
    distortion = meter.measure(store, batch)[0].get(name)
    scratch.remove()
    return _scaled(report, size) | {"psnr": distortion and distortion.to_plain()["psnr"]}


def _scaled(report: dict[str, Any], size: int) -> dict[str, Any]:
    before, after = report["before"], report["after"]
    after["bytes"], before["bytes"] = size * after["bytes"] // before["bytes"] if before["bytes"] else size, size
    return report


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
            if (room := (room - len(column)) // band * band) <= 0:
                break
    return samples


def _first_rows(column: Column, rows: int) -> Column:
    return column if len(column) <= rows else column.slice(0, rows)


def _read_speed(columns: list[Column]) -> int | None:
    """Random windows a second, on one core."""
    if not columns:
        return None
    random = np.random.default_rng(0)
    windows = [(c, int(random.integers(len(c)))) for c in (columns[n % len(columns)] for n in range(_WINDOWS))]
    columns[0].read(0, 1)  # Loads the codec.
    started = time.perf_counter()
    for column, start in windows:
        column.read(start, min(start + _WINDOW_ROWS, len(column)))
    return round(_WINDOWS / (time.perf_counter() - started))
