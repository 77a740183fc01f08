"""The next snapshot in the making. Its changes keep the tables consistent with each other."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import ConflictError
from ...model.json_values import to_json
from ...model.roles import merged_metadata
from ...storage.location import in_parallel
from ..files.store import CorpusFiles
from ..index import code_settings, pages
from ..index.datasets import UNFINISHED, DatasetEntry, DatasetRecord, check_dataset_name, settings_conflict
from ..index.index import Index, is_unsettled
from ..index.overlays import has_overlays, slots_in_use
from ..index.provenance import as_first_stored, labels_to_keep
from ..index.schemas import DATASETS, EPISODES, LOST, PAIRS, RUNS, SHARDS, live, with_values
from ..index.snapshot import OVERLAYS, STACKS, Snapshot, TablePart
from ..index.sorted_table import SortedTable, TableKind
from ..shards.description import STACK, Shard

_MOST_UNSAVED_BYTES = 64 * 2**20
_MANY_ROWS = 2048  # Fewer are changed again about as fast as a draft is rebased.
_POSITIONS_FOR_RIVALS = 2**24


class Draft(Index):
    """An index that can be changed. Questions see the changes made so far."""

    def __init__(self, store: CorpusFiles, base: Snapshot) -> None:
        super().__init__(store, base)
        self.base = base
        self.before = Index(store, base)  # What the changes that are yet to be checked and saved were made to.
        self.appended_from: dict[int, int] = {}  # By dataset, the first position that was taken at its end.
        self.counts: Counter[str] = Counter()  # What the log says about this commit.
        self.details: dict[str, Any] = {}
        self.new_shards: list[Shard] = []
        self._rows_changed = 0
        self._time: int | None = None
        self._changed: dict[str, SortedTable] = {}

    @property
    def time(self) -> int:
        """Of the commit, in microseconds since 1970."""
        if self._time is None:
            self._time = self._read_clock()
        return self._time

    def _read_clock(self) -> int:
        return max(time.time_ns() // 1000, self.base.committed_at + 1)

    def table(self, kind: TableKind) -> SortedTable:
        return self._changed.get(kind.name) or super().table(kind)

    def set(self, **fields: Any) -> None:
        self.snapshot = replace(self.snapshot, **fields)

    def use_feature(self, name: str) -> None:
        """Move to format version 2, so that a reader which lacks the feature refuses the corpus."""
        self.set(features=tuple(sorted({*self.snapshot.features, name})))

    def set_entries(self, table: str, entries: tuple[TablePart, ...]) -> None:
        tables = self.snapshot.tables | {table: entries}
        self.set(tables={name: parts for name, parts in tables.items() if parts})

    def has_changed(self, kind: TableKind) -> bool:
        return kind.name in self._changed

    @property
    def is_large(self) -> bool:
        return self._rows_changed >= _MANY_ROWS

    def move_onto(self, base: Snapshot) -> None:
        """Once saved, become the successor of a later snapshot. What that one changed is for the caller to repeat."""
        self.base, self.before, self._time = base, Index(self.store, self.snapshot), None

    def positions_at_end(self, dataset: int, count: int) -> pa.Array:
        """Places after a dataset's last row. Many leave room before them, for the rows of those who win a race."""
        first = self.next_position(dataset)
        if count >= _MANY_ROWS and dataset in self.before.datasets:
            first += _POSITIONS_FOR_RIVALS
        self.appended_from.setdefault(dataset, first)
        return pa.array(first + np.arange(count))

    def put(self, kind: TableKind, rows: pa.Table | None = None, remove: pa.Table | None = None) -> None:
        count = max((len(each) for each in (rows, remove) if each is not None), default=0)
        if not count:
            return
        self._rows_changed += count
        table = self.table(kind).changed(rows, remove)
        if (
            sum(part.stats["decoded_bytes"] for part in table.parts if part.file.path in table.unsaved)
            > _MOST_UNSAVED_BYTES
        ):
            table = table.saved()
        self._keep(table)

    def split(self, kind: TableKind, key: tuple[int | str, ...]) -> None:
        self._keep(self.table(kind).split_after(key))

    def save(self) -> None:
        """Write the index files that the snapshot names. Until then, changes cost no requests."""
        tables = list(self._changed.values())
        if self.store.root.is_local:
            saved = [table.saved() for table in tables]
        else:
            saved = in_parallel(SortedTable.saved, tables)
        for table in saved:
            self._keep(table)
        folded = {
            name: pages.fold(self.store, table.parts, self.before.snapshot.tables.get(name, ()))
            for name, table in self._changed.items()
            if table.parts
        }
        self.set(tables=self.snapshot.tables | folded)

    def superseded(self) -> Iterable[str]:
        """The paths of the index parts that this draft replaces."""
        base = Index(self.store, self.base)
        old = {part.file.path for table in self._changed.values() for part in base.table(table.kind).parts}
        return old - {part.file.path for table in self._changed.values() for part in table.parts}

    def _keep(self, table: SortedTable) -> None:
        self._changed[table.kind.name] = table
        self.set_entries(table.kind.name, table.parts)

    def replace_episodes(self, old: pa.Table, new: pa.Table | None, shards: Iterable[Shard] = ()) -> None:
        """Exchange ledger rows. `shards` are those that `new` brings. A shard left with no live episode is dropped."""
        change: Counter[str] = Counter()
        owners = {}
        if new is None:
            new = old[:0]
        if has_overlays(new):
            self.use_feature(OVERLAYS)
        for rows, sign in ((slots_in_use(live(old), "dataset"), -1), (slots_in_use(live(new), "dataset"), 1)):
            groups = rows.group_by(["shard", "dataset"], use_threads=False).aggregate([([], "count_all")])
            for group in groups.to_pylist():
                change[group["shard"]] += sign * group["count_all"]
                owners[group["shard"]] = group["dataset"]
        brought = {shard.id: shard for shard in shards}
        ids = [id for id, difference in change.items() if difference]
        stored = {row["id"]: row for row in self.table(SHARDS).get_many(pa.array(ids, pa.string())).to_pylist()}
        updated = []
        for id in ids:
            row = stored.get(id)
            if row is None:
                row = brought[id].to_row(owners[id])
                self.new_shards.append(brought[id])
                if any(column.storage.kind == STACK for column in brought[id].columns.values()):
                    self.use_feature(STACKS)
            updated.append(row | {"live": row["live"] + change[id]})
        self.put(EPISODES, new, remove=old)
        self.put(SHARDS, SHARDS.rows([row for row in updated if row["live"]]), remove=SHARDS.rows(updated))

    def retire(self, rows: pa.Table, state: str, reason: str | pa.Array | None = None) -> None:
        """Take live episodes out of the corpus. Their keys stay in the ledger, in `state`."""
        emptied: dict[str, Any] = dict.fromkeys(("shard", "slot", "bytes", "shard_metadata", "overlays"))
        remembered = rows
        if state == LOST:
            emptied |= labels_to_keep(rows)
        else:
            emptied |= dict.fromkeys(("metadata", "instruction"))
            remembered = as_first_stored(rows)
        self.replace_episodes(rows, with_values(remembered, state=state, reason=reason, **emptied))
        self.drop_pairs(rows)
        self.counts[state] += len(rows)

    def forget(self, rows: pa.Table) -> None:
        """Remove keys from the ledger, as if no job had seen them."""
        self.replace_episodes(rows, None)
        self.drop_pairs(rows)
        self.counts["removed"] += len(live(rows))

    def drop_pairs(self, episodes: pa.Table) -> None:
        if not self.table(PAIRS).parts or not len(episodes):
            return
        hit = self.pairs_naming(episodes)
        self.put(PAIRS, remove=hit)
        self.counts["pairs_dropped"] += len(hit)

    def add_pairs(self, pairs: list[dict[str, Any]]) -> range:
        """Add rows of the pairs table, which get the next ids."""
        first = self.snapshot.next_pair
        self.set(next_pair=first + len(pairs))
        self.put(PAIRS, PAIRS.rows([pair | {"id": id} for id, pair in enumerate(pairs, first)]))
        self.counts["pairs_added"] += len(pairs)
        return range(first, first + len(pairs))

    def put_runs(self, reports: Mapping[int, Mapping[str, object]]) -> None:
        self.put(RUNS, RUNS.rows([{"dataset": id, "report": to_json(report)} for id, report in reports.items()]))

    def put_datasets(self, entries: Iterable[DatasetEntry]) -> None:
        stored = self.datasets
        changed = {entry.id: entry for entry in entries if stored.get(entry.id) != entry}
        if not changed:
            return
        self.store.uncache([self._datasets_key, ("names", self._datasets_key)])
        self.put(DATASETS, DATASETS.rows([entry.to_row() for entry in changed.values()]))
        # A commit to many datasets would otherwise parse them all again after each.
        now = dict(sorted((stored | changed).items()))
        self.store.cached(self._datasets_key, lambda: now, lambda entries: 600 * len(entries))

    def claim_dataset(
        self, name: str, record: DatasetRecord, *, source: str | None = None, overwrite: bool = False
    ) -> DatasetEntry:
        """The entry that a job adds to, for `put_datasets`. One that holds work done with other settings is refused."""
        entry = self.dataset_named(check_dataset_name(name))
        if entry and not overwrite:
            conflict = conflict_with(self, entry, record.settings, source)
            if conflict:
                raise conflict
            entry = self._with_code_of(entry, record)
            stored = entry.record(self.store)
            if has_settled_rows(self, entry) or UNFINISHED in stored.settings:
                merged = replace(stored, metadata=merged_metadata(stored.metadata, record.metadata))
                return self.with_record(entry, merged.edited(stored.edited_metadata))
            if not _differences(entry, stored, record.settings, source):
                return self.with_record(entry, record)
        if entry:
            self.remove_dataset(entry)
        self.set(next_dataset=self.snapshot.next_dataset + 1)
        return DatasetEntry(self.snapshot.next_dataset - 1, name, source, record.write(self.store))

    def _with_code_of(self, entry: DatasetEntry, record: DatasetRecord) -> DatasetEntry:
        """The entry with a job's fingerprints. Mended code uses up the leave that its failure gave."""
        stored = entry.record(self.store)
        if code_settings.code_conflict(entry.name, stored.settings, record.settings):
            self.details["code_changed"] = entry.name
            run = self.run(entry.id) or {}
            if run.pop(code_settings.FAILED, False):
                self.put_runs({entry.id: run})
        settings = code_settings.with_code_of(record.settings, stored.settings)
        return self.with_record(entry, replace(stored, settings=settings))

    def with_record(self, entry: DatasetEntry, record: DatasetRecord) -> DatasetEntry:
        if to_json(vars(record), sort_keys=True) == to_json(vars(entry.record(self.store)), sort_keys=True):
            return entry
        return replace(entry, file=record.write(self.store))

    def remove_dataset(self, entry: DatasetEntry) -> None:
        for rows in self.ledger(entry.id):
            self.forget(rows)
        self.put(DATASETS, remove=DATASETS.rows([entry.to_row()]))
        if self.run(entry.id) is not None:
            self.put(RUNS, remove=RUNS.rows([{"dataset": entry.id}]))

    def still_there(self, dataset: DatasetEntry) -> DatasetEntry:
        """A dataset's present entry. It may have been renamed since, but not removed."""
        if dataset.id not in self.datasets:
            raise ConflictError(
                f"Dataset {dataset.name!r} was removed or overwritten in {self.store.root} while this job ran. "
                "Nothing more was committed to it. Run the job again."
            )
        return self.datasets[dataset.id]


def conflict_with(
    index: Index, entry: DatasetEntry, settings: Mapping[str, Any], source: str | None
) -> ConflictError | None:
    """Why a job with these settings may not add to the dataset. One that holds no work yet is free to take."""
    if code_settings.has_named_code(settings) and code_settings.has_failed(index.run(entry.id)):
        settings = code_settings.without_named_code(settings)
    conflict = _differences(entry, entry.record(index.store), settings, source)
    if conflict and has_settled_rows(index, entry):
        return conflict
    return None


def _differences(
    entry: DatasetEntry, stored: DatasetRecord, settings: Mapping[str, Any], source: str | None
) -> ConflictError | None:
    return settings_conflict(entry.name, {"source": entry.source, **stored.settings}, {"source": source, **settings})


def has_settled_rows(index: Index, entry: DatasetEntry) -> bool:
    for part in index.table(EPISODES).parts_with(entry.id):
        if part.first[0] == part.last[0] and part.stats["episodes"]:
            return True
    return any(len(rows) and not pc.all(is_unsettled(rows)).as_py() for rows in index.ledger(entry.id))
