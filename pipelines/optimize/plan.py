"""Which shards are out of line, and which of them to write into one. It reads only the index."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...operators.codecs.chunk import VIDEO
from ...operators.codecs.encoded import EncodedColumn
from ...operators.codecs.stacks import StackColumn
from ...operators.codecs.video import VideoColumn
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.overlays import overlays_of
from ...operators.corpus.index.schemas import EPISODES
from ...operators.corpus.index.snapshot import OVERLAYS, TablePart
from ...operators.corpus.shards.description import STACK, ColumnStorage, Shard
from ...operators.corpus.shards.layout import Layout
from ...operators.corpus.shards.stacks import frames_storage
from ...operators.corpus.writing.shard_writer import fullness
from ...operators.model.columns import Column, LazyColumn

# Of a full shard. Two small ones always fit into one, so a second run finds nothing to do.
_SMALL, _LARGE = 0.5, 1.5
_COPIED_BYTES_PER_SECOND, _RECODED_BYTES_PER_SECOND, _EPISODES_PER_SECOND = 400e6, 100e6, 1500


@dataclass
class OldShard:
    """A stored shard, with how its columns ought to be stored."""

    shard: Shard
    live: int
    targets: dict[str, ColumnStorage]
    fullness: float
    is_overlaid: bool  # Some of its episodes have overlays, which are to be folded in.
    parts: list[TablePart] = field(default_factory=list)  # Of the ledger, which name its episodes.
    steps: int = 0  # These three count live episodes.
    bytes: int = 0
    largest: int = 0

    @property
    def recoded(self) -> list[str]:
        return [name for name, target in self.targets.items() if target != self.shard.columns[name].storage]

    @property
    def dead(self) -> int:
        return self.shard.episodes - self.live

    @property
    def live_fullness(self) -> float:
        if not (self.dead or self.is_overlaid):
            return self.fullness
        return self.fullness * (self.bytes / self.shard.bytes)

    @property
    def is_too_large(self) -> bool:
        """Whether it is too large even without its largest episode, which a writer had to finish."""
        return self.fullness * (self.bytes - self.largest) / self.shard.bytes > _LARGE

    @property
    def reason(self) -> str:
        if self.recoded:
            return "layout"
        if self.dead:
            return "deleted"
        if self.is_overlaid:
            return "overlays"
        if self.is_too_large:
            return "large"
        return "small"


@dataclass
class RewritePiece:
    """Shards of one dataset whose live episodes one task rewrites."""

    dataset: int
    shards: list[OldShard] = field(default_factory=list)
    targets: dict[str, ColumnStorage] = field(default_factory=dict)
    fullness: float = 0.0

    def __str__(self) -> str:
        return f"shard {self.shards[0].shard.id} and {len(self.shards) - 1} more"

    def takes(self, old: OldShard) -> bool:
        return self.fullness + old.live_fullness <= 1 and self.agrees_with(old)

    def agrees_with(self, old: OldShard) -> bool:
        return all(self.targets.get(name, target) == target for name, target in old.targets.items())

    def add(self, old: OldShard) -> None:
        self.shards.append(old)
        self.targets |= old.targets
        self.fullness += old.live_fullness

    @property
    def episodes(self) -> int:
        return sum(old.live for old in self.shards)

    @property
    def seconds(self) -> float:
        """Roughly, on one core."""
        copied = sum(old.bytes for old in self.shards)
        recoded = sum(old.steps * old.targets[name].type.row_bytes for old in self.shards for name in old.recoded)
        return (
            copied / _COPIED_BYTES_PER_SECOND
            + recoded / _RECODED_BYTES_PER_SECOND
            + self.episodes / _EPISODES_PER_SECOND
        )


@dataclass
class RewritePlan:
    """The work of one pass."""

    pieces: list[RewritePiece]
    shards: set[str]  # All that were looked at.
    columns: set[tuple[str, ColumnStorage]]  # As they will be stored.


def plan(index: Index, layout: Layout, among: set[str] | None = None) -> RewritePlan:
    """What to rewrite, of all shards or of those whose ids are `among` these."""
    result = RewritePlan([], set(), set())
    candidates: dict[int, dict[str, OldShard]] = defaultdict(dict)
    layout_of = cache(lambda dataset: dataset_layout(index, layout, dataset))

    @cache
    def target(dataset: int, name: str, storage: ColumnStorage, gaps: bool) -> ColumnStorage:
        return layout_of(dataset).storage_for(name, _column_like(storage, gaps))

    overlaid, overlays = _overlaid(index)
    for row in index.shard_rows():
        if row["id"] not in overlays and (among is None or row["id"] in among):
            shard = Shard.from_row(row)
            targets = {
                name: target(row["dataset"], name, c.storage, "gaps" in c.details) for name, c in shard.columns.items()
            }
            old = OldShard(
                shard, row["live"], targets, fullness(layout, *shard.fill, shard.episodes), shard.id in overlaid
            )
            result.shards.add(shard.id)
            result.columns.update(targets.items())
            if old.dead or old.recoded or old.is_overlaid or not _SMALL <= old.fullness <= _LARGE:
                candidates[row["dataset"]][shard.id] = old
    for dataset, shards in sorted(candidates.items()):
        if len(shards) == 1 and all(old.reason == "small" and old.fullness < _SMALL for old in shards.values()):
            continue  # A dataset's last shard, with nothing to join.
        result.pieces += _pack(dataset, _measured(index, dataset, shards))
    return result


def _overlaid(index: Index) -> tuple[set[str], set[str]]:
    """The shards whose episodes have overlays, and the shards that hold those."""
    overlaid: set[str] = set()
    overlays: set[str] = set()
    if OVERLAYS in index.snapshot.features:
        table = index.table(EPISODES)
        for rows in map(table.load, [part for part in table.parts if part.stats.get("overlaid")]):
            overlaid.update(rows["shard"].filter(rows["overlays"].is_valid()).unique().to_pylist())
            overlays.update(overlays_of(rows)["shard"].unique().to_pylist())
    return overlaid, overlays


def dataset_layout(index: Index, layout: Layout, dataset: int) -> Layout:
    """The layout with a dataset's roles. Only `images` heeds them, so without it no record is read."""
    if not layout.images:
        return layout
    return layout.for_dataset(index.datasets[dataset].record(index.store).metadata)


def _column_like(storage: ColumnStorage, gaps: bool) -> Column:
    """An empty column that a layout treats as it would the stored one."""
    if storage.codec is None:
        return LazyColumn(storage.type, 0, lambda start, stop: [], gaps=gaps)
    if storage.kind == STACK:
        stacking, frames = frames_storage(storage)
        return StackColumn(stacking, _column_like(frames, gaps), np.empty(0, np.int64))
    if storage.kind == VIDEO:
        return VideoColumn(storage.type, [], storage.codec, storage.depth)
    return EncodedColumn(storage.type, 0, storage.codec, lambda start, stop: [], storage.chunk)


def measured_shards(index: Index, ids: set[str]) -> list[OldShard]:
    """Some shards with their live contents counted, and no plan for them. Overlays are left out."""
    found = []
    for row in index.shard_rows():
        if row["id"] in ids:
            old = OldShard(Shard.from_row(row), row["live"], {}, 0.0, False)
            found += _measured(index, row["dataset"], {row["id"]: old})
    return found


def _measured(index: Index, dataset: int, shards: dict[str, OldShard]) -> list[OldShard]:
    """The shards with their live contents counted, in the order of their episodes."""
    table = index.table(EPISODES)
    ids = pa.array(list(shards))
    ordered = {}
    for part in index.parts_with_shards(shards, dataset):
        rows = table.load(part).select(["shard", "num_steps", "bytes"])
        groups = rows.filter(pc.is_in(rows["shard"], ids)).group_by("shard", use_threads=False)
        for group in groups.aggregate([("num_steps", "sum"), ("bytes", "sum"), ("bytes", "max")]).to_pylist():
            old = ordered[group["shard"]] = shards[group["shard"]]
            old.parts.append(part)
            old.steps += group["num_steps_sum"]
            old.bytes += group["bytes_sum"]
            old.largest = max(old.largest, group["bytes_max"])
    return list(ordered.values())


def _pack(dataset: int, shards: Iterable[OldShard]) -> Iterator[RewritePiece]:
    """Group shards into pieces. Neighbours go together, so that reading in order stays within one shard for long."""
    pieces: list[RewritePiece] = []
    unfilled: list[RewritePiece] = []
    for old in shards:
        if old.reason == "small" and old.live_fullness >= _SMALL:
            continue
        piece = next((piece for piece in unfilled if piece.takes(old)), None)
        if piece is None:
            unfilled = [piece for piece in unfilled if piece.fullness < _SMALL or not piece.agrees_with(old)]
            piece = RewritePiece(dataset)
            pieces.append(piece)
            unfilled.append(piece)
        piece.add(old)
    return (piece for piece in pieces if len(piece.shards) > 1 or piece.shards[0].reason != "small")
