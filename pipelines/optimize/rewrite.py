"""The work of one task: write the live episodes of some shards anew, and check the result against them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...operators.corpus.comparing.distortion import Distortion
from ...operators.corpus.comparing.exact import column_difference
from ...operators.corpus.files.held_bytes import HeldBytes
from ...operators.corpus.files.store import ByteRanges, CorpusFiles
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.overlays import shards_text
from ...operators.corpus.index.provenance import Row
from ...operators.corpus.index.schemas import EPISODES
from ...operators.corpus.reading.locator import locate, stored_data
from ...operators.corpus.shards.description import ColumnStorage, Shard
from ...operators.corpus.shards.layout import Layout
from ...operators.corpus.shards.reader import ShardReader
from ...operators.corpus.writing.batch import Batch, BatchWriter
from ...operators.corpus.writing.quality import QualityMeter
from ...operators.errors import CorpusError, EpisodeError, ExpiredError
from ...operators.model.columns import Column, as_column
from ..runtime import should_stop
from .plan import OldShard, RewritePiece

_SMALL_FILE_BYTES, _MOST_HELD_BYTES = 2**20, 64 * 2**20


@dataclass
class RewriteOutcome:
    """What came of a piece. `moves` has each episode's `dataset`, `key`, `old_shards`, new place, size and `lossy`."""

    moves: pa.Table | None = None
    shards: list[Shard] = field(default_factory=list)
    distortions: dict[str, Distortion] = field(default_factory=dict)
    failure: str | None = None
    damaged: str | None = None  # The old shard to blame for the failure, if one is.
    stopped: bool = False


def live_rows(index: Index, shards: list[OldShard]) -> pa.Table:
    """The `key`, `shard`, `slot` and `overlays` of the shards' live episodes, in order."""
    table, ids = index.table(EPISODES), pa.array([old.shard.id for old in shards])
    parts = sorted({part.file.path: part for old in shards for part in old.parts}.values(), key=lambda part: part.first)
    loaded = (table.load(part).select(["key", "shard", "slot", "overlays"]) for part in parts)
    return pa.concat_tables([rows.filter(pc.is_in(rows["shard"], ids)) for rows in loaded])


def loses_detail(before: ColumnStorage, after: ColumnStorage) -> bool:
    return bool(after.codec and after.codec.is_lossy and after != before)


@dataclass(frozen=True)
class Rewriter:
    """Rewrites a piece on a worker."""

    index: Index
    layout: Layout

    def __call__(self, piece: RewritePiece) -> RewriteOutcome:
        store = self.index.store
        try:
            with store.using(_small_files_held(store, piece)):
                return self._rewrite(piece)
        except ExpiredError:
            return RewriteOutcome()  # The plan has outlived its snapshot. The next pass makes a new one.
        except (CorpusError, EpisodeError) as error:
            return RewriteOutcome(failure=str(error))
        finally:
            store.clear_cache()  # No other piece reads these shards.

    def _rewrite(self, piece: RewritePiece) -> RewriteOutcome:
        store, rows = self.index.store, live_rows(self.index, piece.shards)
        meter = QualityMeter(check=False)
        sources: dict[str, Row] = {}
        record = self.index.datasets[piece.dataset].record(store)
        with BatchWriter(store, self.layout.for_dataset(record.metadata), record.shapes) as writer:
            for row in rows.to_pylist():
                if should_stop():
                    break
                try:
                    episode, metadata = stored_data(self.index, row)
                    meter.watch(episode, writer.put(episode, {"key": row["key"]}, metadata))
                except (CorpusError, EpisodeError) as error:
                    return RewriteOutcome(failure=str(error), damaged=row["shard"])
                sources[row["key"]] = row
            batch = writer.finish()
        lossy = list(self._check(batch, sources))
        moves = batch.rows.select(["key", "shard", "slot", "bytes"])
        old_shards = shards_text(rows).take(pc.index_in(moves["key"], rows["key"].combine_chunks()))
        moves = moves.append_column("dataset", pa.array([piece.dataset] * len(moves), pa.int32()))
        moves = moves.append_column("old_shards", old_shards)
        moves = moves.append_column("lossy", pa.array(lossy, pa.bool_()))
        return RewriteOutcome(moves, batch.shards, meter.measure(store, batch)[0], stopped=len(moves) < piece.episodes)

    def _check(self, batch: Batch, sources: dict[str, Row]) -> Iterator[bool]:
        """Read each episode back from the store, and tell whether a lossy codec changed it."""
        store, shards = self.index.store, {shard.id: shard for shard in batch.shards}
        for row in batch.rows.select(["key", "shard", "slot"]).to_pylist():
            old = sources[row["key"]]
            before, metadata = stored_data(self.index, old)
            after, new_metadata = ShardReader.of(store, shards[row["shard"]]).data(row["slot"])
            lossy = {
                name
                for name, column in shards[row["shard"]].columns.items()
                if name in before.columns and loses_detail(self._storage(old, name), column.storage)
            }
            differences = []
            if (before.num_steps, set(before.columns), metadata) != (after.num_steps, set(after.columns), new_metadata):
                differences.append("its steps, columns or metadata")
            for name in before.columns.keys() & after.columns.keys():
                original, copy = as_column(before.columns[name]), as_column(after.columns[name])
                if name in lossy:
                    difference = _difference_in_form(original, copy)
                else:
                    difference = column_difference(original, copy)
                if difference:
                    differences.append(f"{name!r}, {difference}")
            if differences:
                raise CorpusError(
                    f"The copy of episode {row['key']!r} in new shard {row['shard']} differs from the original: "
                    f"{differences[0]}. The original stays in use. Check the store and the workers' memory."
                )
            yield bool(lossy)

    def _storage(self, row: Row, name: str) -> ColumnStorage:
        reader, _ = locate(self.index, row, name)
        return reader.shard.columns[name].storage


def _difference_in_form(before: Column, after: Column) -> str | None:
    decoded = sum(map(len, after.blocks()))
    if (before.type, len(before)) == (after.type, decoded):
        return None
    return f"{decoded} rows of {after.type}"


def _small_files_held(store: CorpusFiles, piece: RewritePiece) -> HeldBytes:
    """Fetch a piece's small files from a bucket all at once, rather than wait for each in turn."""
    if store.root.is_local:
        return HeldBytes()
    try:
        return store.hold(_small_files(piece))
    except CorpusError:
        return HeldBytes()  # Reading one by one tells which shard is damaged.


def _small_files(piece: RewritePiece) -> Iterator[ByteRanges]:
    room = _MOST_HELD_BYTES
    for old in piece.shards:
        for path, file in old.shard.files.items():
            if file.size <= min(room, _SMALL_FILE_BYTES) and not path.endswith("zarr.json"):
                room -= file.size
                yield ByteRanges(file, np.array([0]), np.array([file.size]))
