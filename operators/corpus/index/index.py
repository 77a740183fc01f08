"""Questions about one snapshot, answered from as few index files as possible."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import CorpusError, NotFoundError
from ..files.file_ref import FileRef
from ..files.store import CorpusFiles
from ..shards.description import Shard
from . import pages
from .datasets import DatasetEntry
from .schemas import DATASETS, EPISODES, RUNS, SHARDS, TABLES, UNSETTLED, key_rank
from .snapshot import Snapshot, TablePart
from .sorted_table import SortedTable, TableKind


class Index:
    """The tables of one snapshot."""

    def __init__(self, store: CorpusFiles, snapshot: Snapshot) -> None:
        self.store = store
        self.snapshot = snapshot

    def table(self, kind: TableKind) -> SortedTable:
        return SortedTable(self.store, kind, pages.unfold(self.store, self._entries(kind)))

    def _entries(self, kind: TableKind) -> tuple[TablePart, ...]:
        return self.snapshot.tables.get(kind.name, ())

    def total(self, stat: str, kind: TableKind = EPISODES) -> int:
        """Live `episodes`, `steps` or `bytes`, from the snapshot alone."""
        return sum(entry.stats[stat] for entry in self._entries(kind))

    def count(self, kind: TableKind) -> int:
        """A table's rows, from the snapshot alone."""
        return sum(entry.rows for entry in self._entries(kind))

    @property
    def datasets(self) -> dict[int, DatasetEntry]:
        table = self.table(DATASETS)
        return self.store.cached(
            ("datasets", *(part.file.path for part in table.parts)),
            lambda: {row["id"]: DatasetEntry.from_row(row) for row in table.read().to_pylist()},
            lambda entries: 600 * len(entries),
        )

    def dataset_named(self, name: str) -> DatasetEntry | None:
        return next((entry for entry in self.datasets.values() if entry.name == name), None)

    def require_dataset(self, name: str) -> DatasetEntry:
        entry = self.dataset_named(name)
        if entry:
            return entry
        names = [entry.name for entry in self.datasets.values()]
        raise NotFoundError(f"{self.store.root} has no dataset {name!r}. Its first ones are {names[:10]}.")

    def nested_datasets(self) -> Iterator[tuple[DatasetEntry, DatasetEntry]]:
        """The pairs of datasets where one's name, with a slash, starts the other's. No others can share an id."""
        by_name = {entry.name: entry for entry in self.datasets.values()}
        for name, inner in by_name.items():
            head = name
            while "/" in head:
                head = head.rpartition("/")[0]
                if head in by_name:
                    yield by_name[head], inner

    def run(self, dataset: int) -> dict[str, Any] | None:
        row = self.table(RUNS).get(dataset)
        if row is None:
            return None
        return dict(json.loads(row["report"]))

    def ledger(self, dataset: int) -> Iterator[pa.Table]:
        """A dataset's rows in every state, in order."""
        return self.table(EPISODES).scan_with(dataset)

    def find(self, dataset: int, keys: Sequence[str]) -> pa.Table:
        """The ledger's rows for these keys, where it has them."""
        table, wanted = self.table(EPISODES), pa.array(keys, pa.string())
        if not keys:
            return table.concat([])
        parts = self._parts_with_keys(dataset, min(keys, key=key_rank), max(keys, key=key_rank))
        return table.concat(
            [
                rows.filter(pc.and_(pc.equal(rows["dataset"], dataset), pc.is_in(rows["key"], wanted)))
                for rows in map(table.load, parts)
            ]
        )

    def rows_like(self, others: pa.Table) -> pa.Table:
        """The ledger's rows for the datasets and keys of other rows, in any order."""
        groups = others.group_by("dataset", use_threads=False).aggregate([("key", "list")]).to_pylist()
        return self.table(EPISODES).concat([self.find(group["dataset"], group["key_list"]) for group in groups])

    def is_settled(self, dataset: int, key: str) -> bool:
        return any(key in self._settled_keys(part, dataset) for part in self._parts_with_keys(dataset, key, key))

    def episodes_with_id(self, id: str) -> pa.Table:
        """The ledger's rows that `<dataset>/<key>` can mean, in any state."""
        entries = [entry for entry in self.datasets.values() if id.startswith(entry.name + "/")]
        return self.table(EPISODES).concat([self.find(entry.id, [id[len(entry.name) + 1 :]]) for entry in entries])

    def _settled_keys(self, part: TablePart, dataset: int) -> frozenset[str]:
        def load() -> frozenset[str]:
            rows = self.table(EPISODES).load(part)
            settled = pc.and_(pc.equal(rows["dataset"], dataset), pc.invert(is_unsettled(rows)))
            return frozenset(rows["key"].filter(settled).to_pylist())

        return self.store.cached((part.file.path, "keys", dataset), load, lambda keys: 100 * len(keys))

    def _parts_with_keys(self, dataset: int, lowest: str, highest: str) -> list[TablePart]:
        return [
            part
            for part in self.table(EPISODES).parts_with(dataset)
            if key_rank(part.stats["min_key"]) <= key_rank(highest)
            and key_rank(lowest) <= key_rank(part.stats["max_key"])
        ]

    def next_position(self, dataset: int) -> int:
        table = self.table(EPISODES)
        parts = table.parts_with(dataset)
        if not parts:
            return 0
        last_dataset, last_position, _ = parts[-1].last
        if last_dataset != dataset:
            rows = table.load(parts[-1])
            last_position = pc.max(rows["position"].filter(pc.equal(rows["dataset"], dataset))).as_py()
        if last_position is None:
            return 0
        return int(last_position) + 1

    def shard(self, id: str) -> Shard:
        def load() -> Shard:
            row = self.table(SHARDS).get(id)
            if row is None:
                reason = f"names a shard {id} that its shard list lacks"
                raise CorpusError(f"The index of {self.store.root} {reason}.", file=self.store.root, reason=reason)
            return Shard.from_row(row)

        return self.store.cached(("shard", id), load, lambda shard: 1000 * len(shard.columns))

    def shard_rows(self) -> Iterator[dict[str, Any]]:
        for rows in self.table(SHARDS).scan():
            yield from rows.to_pylist()

    def index_files(self) -> list[FileRef]:
        parts = [part.file for kind in TABLES for part in self.table(kind).parts]
        return parts + [entry.file for entry in self.datasets.values()]


def is_unsettled(rows: pa.Table) -> pa.ChunkedArray:
    return pc.is_in(rows["state"], pa.array(UNSETTLED))
