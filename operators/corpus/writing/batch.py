"""Turning episodes of one dataset into shards and ledger rows, which a commit can then publish."""

from __future__ import annotations

import json
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache

from ...errors import EpisodeError, StorageError
from ...model.columns import Column, as_column
from ...model.episode import EpisodeData, check_instruction
from ...model.episode_table import EpisodeTable
from ...model.json_values import to_json, to_plain
from ...model.schema import Shapes, check_names, merge_shapes
from ...options import is_whole_number
from ..files.store import CorpusFiles
from ..index.datasets import MAX_NAME_LENGTH, is_valid_name
from ..index.schemas import EPISODES, LIVE, with_values
from ..shards.description import Shard
from ..shards.layout import Layout
from .shard_writer import MAX_LOOSE_ROWS, ShardWriter, StoragePlan
from .upload import DamagedFileError

MAX_INDEXED_METADATA_BYTES = 1024
MAX_METADATA_BYTES = 64 * 2**20
_MAX_OPEN_SHARDS = 8
_MAX_REASON_LENGTH = 1000


@dataclass(frozen=True)
class Batch:
    """Stored, but not yet committed. Its rows lack the dataset and the time."""

    rows: pa.Table
    shards: list[Shard]
    shapes: Shapes

    def stored_as(self, shards: list[Shard]) -> Batch:
        """The same batch after an upload, which gave its shards, in their order, new ids."""
        old = pa.array([shard.id for shard in self.shards], pa.string())
        new = pa.array([shard.id for shard in shards], pa.string())
        return Batch(with_values(self.rows, shard=new.take(pc.index_in(self.rows["shard"], old))), shards, self.shapes)


def describe_episode(episode: EpisodeData) -> tuple[dict[str, Any], str | None]:
    """An episode's ledger row, less its place; and the JSON of metadata too large for the index."""
    if not is_valid_name(episode.key):
        raise EpisodeError(f"A key must be 1 to {MAX_NAME_LENGTH} characters of text; found {episode.key!r:.80}.")
    check_instruction(episode.instruction, EpisodeError)
    small, large = _split_metadata(episode.metadata)
    row = {
        "key": episode.key,
        "state": LIVE,
        "num_steps": episode.num_steps,
        "seed": _check_seed(episode.seed),
        "instruction": episode.instruction,
        "total_reward": episode.total_reward(),
        "success": episode.is_success(),
        "complete": episode.is_complete(),
        "splits": episode.splits,
        "metadata": small,
        "shard_metadata": list(large) or None,
    }
    if large:
        return row, to_json(large)
    return row, None


def describe_table(table: EpisodeTable) -> pa.Table:
    """The ledger rows of a table's episodes, less their places. Their metadata is whole, however large."""
    known = dict(zip(table.labels.column_names, table.labels.columns, strict=True))
    known |= {"state": pa.repeat(LIVE, len(table)), "total_reward": table.total_rewards(), "success": table.successes()}
    columns = [known.get(each.name, pa.nulls(len(table), each.type)) for each in EPISODES.schema]
    return pa.table(columns, schema=EPISODES.schema)


def _check_seed(seed: Any) -> int | None:
    if seed is None:
        return None
    if not is_whole_number(seed, 0, 2**64 - 1):
        raise EpisodeError(f"A seed must be an integer from 0 to 2**64 - 1; found {seed!r:.80}.")
    return operator.index(seed)


def _split_metadata(metadata: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """The JSON for the index, and the rest. The largest values leave first, so that small ones can be queried."""
    if not metadata:
        return None, {}
    plain = to_plain(metadata)
    text = json.dumps(plain, separators=(",", ":"))
    if len(text) <= MAX_INDEXED_METADATA_BYTES:
        return text, {}
    if len(text) > MAX_METADATA_BYTES:
        raise EpisodeError(f"Metadata takes {len(text):,} bytes; the limit is {MAX_METADATA_BYTES:,}. Use a column.")
    sizes = {key: len(to_json({key: value})) for key, value in plain.items()}
    room, large = MAX_INDEXED_METADATA_BYTES, {}
    for key in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[key]
        if room < 0:
            large[key] = plain.pop(key)
    if plain:
        return to_json(plain), large
    return None, large


@dataclass
class _LedgerRows:
    """Rows that come one by one, or by the table."""

    single: list[dict[str, Any]] = field(default_factory=list)
    tables: list[pa.Table] = field(default_factory=list)

    def add(self, row: dict[str, Any]) -> None:
        self.single.append(row)
        if len(self.single) >= MAX_LOOSE_ROWS:
            self.tables.append(EPISODES.rows(self.single))
            self.single = []

    def joined(self) -> pa.Table:
        return pa.concat_tables([*self.tables, EPISODES.rows(self.single)])


class BatchWriter:
    """Writes episodes into shards, and gives them as batches.

    Episodes that differ in how a column is stored go to different shards. Leaving by an error discards the rest.
    """

    def __init__(self, store: CorpusFiles, layout: Layout, shapes: Shapes | None = None) -> None:
        self._store, self._layout = store, layout
        self._shapes = dict(shapes or {})
        self._plans: LRUCache[Hashable, StoragePlan] = LRUCache(256)
        self._open: dict[ShardWriter, _LedgerRows] = {}
        self._sealed: list[tuple[ShardWriter, Shard, pa.Table]] = []  # Not yet uploaded.
        self._shards: list[Shard] = []
        self._tables: list[pa.Table] = []
        self._settled = _LedgerRows()

    @property
    def has_full_shard(self) -> bool:
        return bool(self._sealed or self._tables)

    def add(self, episode: EpisodeData, position: int, source_version: str | None = None) -> StoragePlan:
        """Store an episode. After a StorageError, those in the same unfinished shard are lost; see `keys`."""
        episode.check_rows()
        row, large_metadata = describe_episode(episode)
        row["position"], row["source_version"] = position, source_version
        return self.put(episode, row, large_metadata)

    def put(self, episode: EpisodeData, row: dict[str, Any], large_metadata: str | None) -> StoragePlan:
        """Store an episode that is already described by `row`, which the writer keeps."""
        plan, shapes = self._plan(episode)
        shard = self._shard_for(plan)
        before = shard.bytes
        try:
            row["slot"] = shard.add(episode, plan, large_metadata)
        except StorageError:
            self._drop_if_broken(shard)
            raise
        self._shapes = shapes
        row["shard"], row["bytes"] = shard.id, shard.bytes - before + 1
        row.pop("overlays", None)  # The new shard has all of the episode's columns.
        self._open[shard].add(row)
        if shard.is_full:
            self._seal(shard)
            self._upload()
        return plan

    def add_table(self, table: EpisodeTable) -> None:
        """Store many episodes. Those with video, chunks of several rows or ragged rows go one by one."""
        rows = describe_table(table)
        has_large_metadata = (pc.max(pc.binary_length(rows["metadata"])).as_py() or 0) > MAX_INDEXED_METADATA_BYTES
        if len(table.arrays) + len(table.encoded) == len(table.columns) and not has_large_metadata:
            plan, shapes = self._plan(table.episode(0))
            if plan.takes_whole(table):
                self._put_table(table, rows, plan, shapes)
                return
        for number, row in enumerate(rows.to_pylist()):
            row["metadata"], large = _split_metadata(json.loads(row["metadata"] or "{}"))
            row["shard_metadata"] = list(large) or None
            large_metadata = None
            if large:
                large_metadata = to_json(large)
            self.put(table.episode(number), row, large_metadata)

    def _put_table(self, table: EpisodeTable, rows: pa.Table, plan: StoragePlan, shapes: Shapes) -> None:
        while True:
            shard = self._shard_for(plan)
            count, before = shard.room_for(table, plan), shard.bytes
            head = table
            if count < len(table):
                head = table.take(np.arange(count))
            try:
                slots = shard.add_table(head, plan)
            except BaseException:
                self._drop_if_broken(shard)
                raise
            self._shapes = shapes
            weights = plan.bytes_of(head) + 1
            sizes = (weights * ((shard.bytes - before) / weights.sum())).astype(np.int64) + 1
            self._open[shard].tables.append(with_values(rows[:count], slot=pa.array(slots), bytes=pa.array(sizes)))
            if shard.is_full:
                self._seal(shard)
                self._upload()
            if head is table:
                return
            table, rows = table.take(np.arange(count, len(table))), rows[count:]

    def _drop_if_broken(self, shard: ShardWriter) -> None:
        if not shard.is_intact:
            del self._open[shard]
            shard.discard()

    def set_rows_aside(self, rows: pa.Table) -> None:
        """Note keys that were filtered or failed, by their ledger rows."""
        self._settled.tables.append(rows)

    def set_aside(
        self, key: str, position: int, state: str, reason: str | None, version: str | None = None, **description: object
    ) -> None:
        """Note a key that was filtered or failed, with any index columns that are known of it."""
        reason = reason and reason[:_MAX_REASON_LENGTH].encode(errors="replace").decode()
        self._settled.add(
            {
                "key": key,
                "position": position,
                "state": state,
                "reason": reason,
                "source_version": version,
                **description,
            }
        )

    def _plan(self, episode: EpisodeData) -> tuple[StoragePlan, Shapes]:
        parts: list[Hashable] = []
        for name, column in episode.columns.items():
            if type(column) is np.ndarray:
                parts.append((name, column.dtype, column.shape[1:]))
            else:
                parts.append((name, *_signature(as_column(column))))
        signature = tuple(parts)
        plan = self._plans.get(signature)
        if plan is None:
            check_names(episode.columns)
            storage = {name: self._layout.storage_for(name, as_column(c)) for name, c in episode.columns.items()}
            plan = self._plans[signature] = StoragePlan(storage)
        if plan.shapes.items() <= self._shapes.items():
            return plan, self._shapes
        # A column without rows, such as an empty list of actions, says nothing about its shape.
        return plan, merge_shapes(
            self._shapes, {n: shape for n, shape in plan.shapes.items() if len(episode.columns[n])}
        )

    def _shard_for(self, plan: StoragePlan) -> ShardWriter:
        for shard in self._open:
            if shard.accepts(plan):
                return shard
        if len(self._open) >= _MAX_OPEN_SHARDS:
            self._seal(next(iter(self._open)))
        shard = ShardWriter(self._store, self._layout)
        self._open[shard] = _LedgerRows()
        return shard

    def _seal(self, writer: ShardWriter) -> None:
        rows = self._open.pop(writer).joined()
        if not len(rows):
            writer.discard()
            return
        try:
            shard = writer.seal()
        except BaseException:
            writer.discard()
            raise
        sizes = rows["bytes"].to_numpy()
        shares = (sizes * (shard.bytes / sizes.sum())).astype(np.int64)
        self._sealed.append((writer, shard, with_values(rows, bytes=pa.array(shares))))

    def _upload(self) -> None:
        while self._sealed:
            writer, sealed, rows = self._sealed[0]
            try:
                shard = writer.upload(sealed)
            except DamagedFileError:
                del self._sealed[0]
                writer.discard()
                raise
            self._shards.append(shard)
            self._tables.append(with_values(rows, shard=shard.id))
            del self._sealed[0]

    def keys(self) -> Sequence[str]:
        """The episodes that the next batch will hold."""
        tables = [
            *self._tables,
            *(rows for _, _, rows in self._sealed),
            *(rows.joined() for rows in self._open.values()),
        ]
        return [key for table in tables for key in table["key"].to_pylist()]

    def finish(self) -> Batch:
        """Everything since the last call. After a failed upload it can be called again."""
        for writer in list(self._open):
            self._seal(writer)
        self._upload()
        batch = Batch(pa.concat_tables([*self._tables, self._settled.joined()]), self._shards, self._shapes)
        self._tables, self._shards, self._settled = [], [], _LedgerRows()
        return batch

    def discard(self) -> None:
        for writer in [*self._open, *(writer for writer, _, _ in self._sealed)]:
            writer.discard()
        self._open, self._sealed, self._tables, self._shards, self._settled = {}, [], [], [], _LedgerRows()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()


def _signature(column: Column) -> tuple[Hashable, ...]:
    grid = getattr(column, "grid", None)
    return column.type, column.gaps, column.codec, getattr(column, "depth", None), grid and grid.chunk
