"""Questions about one snapshot, answered from as few index files as possible."""

from __future__ import annotations

import bisect
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import CorpusError, NotFoundError
from ..files.file_ref import FileRef
from ..files.store import CorpusFiles
from ..shards.description import Shard
from . import key_file, pages
from .datasets import DatasetEntry
from .key_file import KeyFile
from .key_search import KeySearch
from .schemas import (
    DATASETS,
    EPISODES,
    PAIR_SIDES,
    PAIRS,
    RUNS,
    SHARDS,
    TABLES,
    UNSETTLED,
    qualified_keys,
    source_tally,
)
from .snapshot import Snapshot, TablePart
from .sorted_table import SortedTable, TableKind

Keys: TypeAlias = Sequence[str] | pa.Array | pa.ChunkedArray

_SMALL_TABLE_FILES, _SMALL_TABLE_BYTES = 12, 2**20


class Index:
    """The tables of one snapshot."""

    def __init__(self, store: CorpusFiles, snapshot: Snapshot) -> None:
        self.store = store
        self.snapshot = snapshot

    def table(self, kind: TableKind) -> SortedTable:
        return SortedTable(self.store, kind, pages.unfold(self.store, self._entries(kind)))

    def _entries(self, kind: TableKind) -> tuple[TablePart, ...]:
        return self.snapshot.tables.get(kind.name, ())

    def read_ahead(self) -> None:
        """From a bucket, fetch in one round trip those of the tables that place episodes which are small."""
        if self.store.root.is_local:
            return
        files: list[FileRef] = []
        for kind in (DATASETS, SHARDS, EPISODES):
            table = [entry.file for entry in self._entries(kind)]
            if len(table) <= _SMALL_TABLE_FILES and sum(file.size for file in table) <= _SMALL_TABLE_BYTES:
                files += table
        self.store.read_ahead(files)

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
            self._datasets_key,
            lambda: {row["id"]: DatasetEntry.from_row(row) for row in table.read().to_pylist()},
            lambda entries: 600 * len(entries),
        )

    @property
    def _datasets_key(self) -> tuple[str, ...]:
        return "datasets", *(part.file.path for part in self.table(DATASETS).parts)

    def dataset_named(self, name: str) -> DatasetEntry | None:
        return self._datasets_by_name.get(name)

    @property
    def _datasets_by_name(self) -> dict[str, DatasetEntry]:
        return self.store.cached(
            ("names", self._datasets_key),
            lambda: {entry.name: entry for entry in self.datasets.values()},
            lambda entries: 100 * len(entries),
        )

    def meanings_of(self, id: str) -> Iterator[tuple[DatasetEntry, str]]:
        """Each dataset and key that `<dataset>/<key>` can stand for."""
        by_name, slash = self._datasets_by_name, id.find("/")
        while slash >= 0:
            if id[:slash] in by_name:
                yield by_name[id[:slash]], id[slash + 1 :]
            slash = id.find("/", slash + 1)

    def require_dataset(self, name: str) -> DatasetEntry:
        entry = self.dataset_named(name)
        if entry:
            return entry
        names = [entry.name for entry in self.datasets.values()]
        raise NotFoundError(f"{self.store.root} has no dataset {name!r}. Its first ones are {names[:10]}.")

    def nested_datasets(self) -> Iterator[tuple[DatasetEntry, DatasetEntry]]:
        """The pairs of datasets where one's name, with a slash, starts the other's. No others can share an id."""
        by_name = self._datasets_by_name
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

    def key_files(self, kind: TableKind) -> list[KeyFile]:
        return [KeyFile(self.store, entry) for entry in self.snapshot.tables.get(key_file.table_name(kind), ())]

    def _search(self, kind: TableKind, keys: Keys) -> KeySearch:
        if isinstance(keys, pa.ChunkedArray):
            keys = keys.combine_chunks()
        elif not isinstance(keys, pa.Array):
            keys = pa.array(keys, pa.string())
        return KeySearch(self.table(kind), self.key_files(kind), keys)

    def find(self, dataset: int, keys: Keys) -> pa.Table:
        """The ledger's rows for these keys, where it has them."""
        rows = self._search(EPISODES, keys).rows(self.table(EPISODES).parts_with(dataset))
        if not len(rows):
            return rows
        return rows.filter(pc.equal(rows["dataset"], dataset))

    def rows_at(self, dataset: int, position: int) -> pa.Table:
        """The ledger's rows at one place, which an episode shares with its pieces."""
        table, place = self.table(EPISODES), (dataset, position)
        parts = [part for part in table.parts_with(dataset) if part.first[:2] <= place <= part.last[:2]]
        rows = table.concat(list(map(table.load, parts)))
        return rows.filter(pc.and_(pc.equal(rows["dataset"], dataset), pc.equal(rows["position"], position)))

    def rows_like(self, others: pa.Table) -> pa.Table:
        """The ledger's rows for the datasets and keys of other rows, in any order."""
        datasets = others["dataset"].unique().to_pylist()
        if len(datasets) == 1:
            return self.find(datasets[0], others["key"])
        table = self.table(EPISODES)
        parts = {part.file.path: part for dataset in sorted(datasets) for part in table.parts_with(dataset)}
        rows = self._search(EPISODES, others["key"].unique()).rows(list(parts.values()))
        return rows.filter(pc.is_in(qualified_keys(rows), qualified_keys(others).combine_chunks()))

    def is_settled(self, dataset: int, key: str) -> bool:
        parts = self._search(EPISODES, [key]).parts(self.table(EPISODES).parts_with(dataset))
        return any(key in self._settled_keys(part, dataset) for part in parts)

    def episodes_with_id(self, id: str) -> pa.Table:
        """The ledger's rows that `<dataset>/<key>` can mean, in any state."""
        return self.episodes_with_ids([id])

    def episodes_with_ids(self, ids: Iterable[str]) -> pa.Table:
        """The same for many ids, in the ledger's order."""
        keys = defaultdict(list)
        for id in ids:
            for entry, key in self.meanings_of(id):
                keys[entry.id].append(key)
        return self.table(EPISODES).concat([self.find(dataset, keys[dataset]) for dataset in sorted(keys)])

    def pairs_naming(self, episodes: pa.Table) -> pa.Table:
        """The pairs with one of these episodes on either side, given their `dataset` and `key`."""
        table = self.table(PAIRS)
        if not table.parts:
            return PAIRS.empty
        pairs = self._search(PAIRS, episodes["key"].unique()).rows(table.parts)
        wanted = qualified_keys(episodes).combine_chunks()
        return pairs.filter(pc.or_(*(pc.is_in(qualified_keys(pairs, side), wanted) for side in PAIR_SIDES)))

    def parts_with_shards(self, ids: Iterable[str], dataset: int | None = None) -> list[TablePart]:
        """The ledger's parts that may have live episodes in these shards."""
        table, ordered = self.table(EPISODES), sorted(ids)

        def may_name_one(part: TablePart) -> bool:
            if not part.stats["episodes"] or not ordered:
                return False
            lowest, highest = part.stats.get("shards", (ordered[0], ordered[-1]))  # The first release notes none.
            return bisect.bisect_left(ordered, lowest) < bisect.bisect_right(ordered, highest)

        if dataset is None:
            return list(filter(may_name_one, table.parts))
        return list(filter(may_name_one, table.parts_with(dataset)))

    def source_tally(self, dataset: int) -> Counter[str]:
        """`schemas.source_tally` of a dataset. Only parts that it shares, or that the first release wrote, are read."""
        table = self.table(EPISODES)
        tally: Counter[str] = Counter()
        for part in table.parts_with(dataset):
            if part.first[0] == part.last[0] and "shards" in part.stats:
                tally.update(part.stats.get("sourced", {}))
            else:
                rows = table.load(part)
                tally.update(source_tally(rows.filter(pc.equal(rows["dataset"], dataset))))
        tally["digest"] %= 2**64
        return tally

    def _settled_keys(self, part: TablePart, dataset: int) -> frozenset[str]:
        def load() -> frozenset[str]:
            rows = self.table(EPISODES).load(part)
            settled = pc.and_(pc.equal(rows["dataset"], dataset), pc.invert(is_unsettled(rows)))
            return frozenset(rows["key"].filter(settled).to_pylist())

        return self.store.cached((part.file.path, "keys", dataset), load, lambda keys: 100 * len(keys))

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
        parts += [file.entry.file for kind in TABLES for file in self.key_files(kind)]
        return parts + [entry.file for entry in self.datasets.values()]


def is_unsettled(rows: pa.Table) -> pa.ChunkedArray:
    return pc.is_in(rows["state"], pa.array(UNSETTLED))
