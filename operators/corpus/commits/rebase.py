"""Keeping a large draft after a lost race, by doing to it what the winners did.

That is right where they only added episodes, and could have done so after the draft as well: the result is then what
the corpus would hold had the draft come first. It costs as much as their commits, however large the draft is.
"""

from __future__ import annotations

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import ExpiredError
from ..index import key_file
from ..index.datasets import DatasetEntry
from ..index.index import Index
from ..index.overlays import has_overlays, slots_in_use
from ..index.schemas import DATASETS, EPISODES, EVICTED, LIVE, PAIRS, RUNS, SHARDS, TABLES, live, qualified_keys
from ..index.snapshot import Snapshot
from ..index.sorted_table import TableKind
from .draft import Draft

_KNOWN_TABLES = {name for kind in TABLES for name in (kind.name, key_file.table_name(kind))}


class _Conflict(Exception):
    """The draft has to be made again."""


def rebase(draft: Draft, newest: Snapshot) -> bool:
    """Make a saved draft follow `newest`. After False it is of no more use."""
    base, theirs = Index(draft.store, draft.base), Index(draft.store, newest)
    try:
        _follow_fields(draft, newest)
        added, evicted = _ledger_changes(base, theirs)
        _check_appendable(draft, base, added)
        datasets = _changed_datasets(draft, base, theirs)
        _check_only_evictions_show(base, theirs, evicted)
        _, runs = _differing(base, theirs, RUNS)
        going = _still_live(draft, evicted)
    except (_Conflict, ExpiredError):
        return False

    counts = draft.counts.copy()
    counts[EVICTED] -= min(counts[EVICTED], len(evicted) - len(going))  # They came first.
    shards = theirs.table(SHARDS).get_many(live(added)["shard"].unique())
    draft.move_onto(newest)
    draft.put_datasets(datasets)
    draft.put(RUNS, RUNS.rows([run for run in runs.to_pylist() if run["dataset"] in draft.datasets]))
    draft.put(EPISODES, added)
    draft.put(SHARDS, shards)
    draft.retire(going, EVICTED)
    draft.counts = counts
    return True


def _follow_fields(draft: Draft, newest: Snapshot) -> None:
    base, ours = draft.base, draft.snapshot
    facts = {name: getattr(base, name) for name in ("version", "commit_id", "committed_at", "operation", "summary")}
    rest = replace(newest, **facts, tables=base.tables, tags=base.tags, next_dataset=base.next_dataset)
    if rest != base or ours.capacity != base.capacity or not _KNOWN_TABLES.issuperset(newest.tables):
        raise _Conflict
    for name in ("tags", "next_dataset"):
        if getattr(newest, name) != getattr(base, name):
            if getattr(ours, name) != getattr(base, name):
                raise _Conflict
            draft.set(**{name: getattr(newest, name)})


def _ledger_changes(base: Index, theirs: Index) -> tuple[pa.Table, pa.Table]:
    """The rows that they added, and the former rows of the episodes that they evicted."""
    old, new = _differing(base, theirs, EPISODES)
    places = pc.index_in(qualified_keys(old), qualified_keys(new).combine_chunks())
    was_evicted = pc.and_(pc.equal(old["state"], LIVE), pc.equal(new["state"].take(places), EVICTED))
    if not pc.all(was_evicted.fill_null(False), min_count=0).as_py():
        raise _Conflict
    added = new.filter(pc.invert(pc.is_in(qualified_keys(new), qualified_keys(old).combine_chunks())))
    shards = live(added)["shard"].unique()
    if len(base.table(SHARDS).get_many(shards)) or has_overlays(added):
        raise _Conflict  # As when a rollback brings episodes back.
    return added, old


def _check_only_evictions_show(base: Index, theirs: Index, evicted: pa.Table) -> None:
    """Any other change to pairs or to older shards would be lost."""
    old_pairs, new_pairs = _differing(base, theirs, PAIRS)
    if len(new_pairs) or len(old_pairs) != len(base.pairs_naming(evicted)):
        raise _Conflict
    old_shards, _ = _differing(base, theirs, SHARDS)
    if set(old_shards["id"].to_pylist()) != set(slots_in_use(evicted)["shard"].unique().to_pylist()):
        raise _Conflict


def _check_appendable(draft: Draft, base: Index, added: pa.Table) -> None:
    groups = added.group_by("dataset", use_threads=False).aggregate([("position", "max")]).to_pylist()
    for group in groups:
        id = group["dataset"]
        if id in base.datasets and not _extends(draft, draft.datasets.get(id), base.datasets[id]):
            raise _Conflict
        if group["position_max"] >= draft.appended_from.get(id, group["position_max"] + 1):
            raise _Conflict
    if len(draft.rows_like(added)):
        raise _Conflict


def _changed_datasets(draft: Draft, base: Index, theirs: Index) -> list[DatasetEntry]:
    old, new = _differing(base, theirs, DATASETS)
    for entry in map(DatasetEntry.from_row, old.to_pylist()):
        changed = theirs.datasets.get(entry.id)
        if draft.datasets.get(entry.id) != entry or not _extends(base, changed, entry):
            raise _Conflict
    entries = list(map(DatasetEntry.from_row, new.to_pylist()))
    for entry in entries:
        namesake = draft.dataset_named(entry.name)
        if namesake and namesake.id != entry.id:
            raise _Conflict
    return entries


def _extends(index: Index, entry: DatasetEntry | None, before: DatasetEntry) -> bool:
    """Whether the dataset still takes the episodes that it took before."""
    if entry is None or (entry.name, entry.source) != (before.name, before.source):
        return False
    if entry == before:
        return True
    now, then = entry.record(index.store), before.record(index.store)
    return now.settings == then.settings and all(now.shapes.get(name, 0) == then.shapes[name] for name in then.shapes)


def _still_live(draft: Draft, evicted: pa.Table) -> pa.Table:
    """The draft's rows for the episodes that they evicted. It may have moved or labelled them, but not replaced."""
    rows = live(draft.rows_like(evicted))
    before = evicted.take(pc.index_in(qualified_keys(rows), qualified_keys(evicted).combine_chunks()))
    if not rows["added_at"].equals(before["added_at"]):
        raise _Conflict
    return rows


def _differing(base: Index, theirs: Index, kind: TableKind) -> tuple[pa.Table, pa.Table]:
    """The rows that only the first has, and those that only the second has. Parts that both list are not read."""
    tables = base.table(kind), theirs.table(kind)
    shared = set.intersection(*({part.file.path for part in table.parts} for table in tables))
    old, new = (
        table.concat([table.load(part) for part in table.parts if part.file.path not in shared]) for table in tables
    )
    return kind.without(old, new), kind.without(new, old)
