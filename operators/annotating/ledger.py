"""Exactly once: which episodes an annotation has yet to do, and which results still count when they are committed."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from ..corpus.commits.draft import Draft
from ..corpus.index.provenance import Provenance, Row
from ..corpus.index.schemas import LIVE
from ..corpus.shards.description import Shard
from ..model.columns import Array
from ..model.schema import is_held_to_shape
from .changes import ColumnEdit, apply_changes, plain_rows, present_rows

_SEEN_BY_FUNCTION = ("shard", "slot", "total_reward", "instruction", "success", "splits", "metadata", "shard_metadata")


@dataclass(frozen=True)
class AnnotatedBatch:
    """Written, but not yet committed: a change for each of the rows that were `seen`."""

    seen: pa.Table
    changes: list[ColumnEdit]
    shards: list[Shard]


@dataclass
class Settlement:
    """What a commit made of some results."""

    annotated: int = 0
    done_by_others: int = 0
    gone: int = 0
    changed: list[str] = field(default_factory=list)  # Ids.
    bytes: int = 0


def done_and_stale(rows: pa.Table, name: str, version: str) -> Array:
    """For each live row, whether it has had this version, and whether its steps have changed since.

    The rows of one commit mostly share their `reason`.
    """
    reasons = rows["reason"].fill_null("{}").combine_chunks().dictionary_encode()
    noted = (json.loads(reason).get("annotations", {}).get(name, {}) for reason in reasons.dictionary.to_pylist())
    by_reason = np.array([(done.get("version") == version, "stale" in done) for done in noted], bool).reshape(-1, 2)
    return np.asarray(by_reason[np.asarray(reasons.indices)])


def settle(draft: Draft, batches: Sequence[AnnotatedBatch], name: str, version: str) -> Settlement:
    """Commit the results for those episodes that are still as the function saw them."""
    seen = pa.concat_tables([batch.seen for batch in batches])
    changes = [change for batch in batches for change in batch.changes]
    present = present_rows(draft, seen)
    settlement = Settlement()
    kept = []
    for number, (before, now) in enumerate(zip(plain_rows(seen), plain_rows(present), strict=True)):
        if now["state"] != LIVE:
            settlement.gone += 1
        elif _version_done(now, name) == version:
            settlement.done_by_others += 1
        elif _still_holds(changes[number], before, now):
            kept.append(number)
        else:
            settlement.changed.append(f"{draft.datasets[now['dataset']].name}/{now['key']}")
    if kept:
        shards = [shard for batch in batches for shard in batch.shards]
        rows, changes = present.take(kept), [changes[number] for number in kept]
        apply_changes(draft, rows, changes, shards, draft.time)
        _allow_any_shape(draft, rows["dataset"].to_pylist(), changes, name)
        draft.counts["annotated"] += len(kept)
        draft.details["annotation"] = f"{name} {version}"
    settlement.annotated = len(kept)
    settlement.bytes = sum(shard.bytes for shard in draft.new_shards)
    return settlement


def _allow_any_shape(draft: Draft, datasets: Sequence[int], changes: Sequence[ColumnEdit], name: str) -> None:
    """Added observations and actions are held to no shape, since a new version may reach only some episodes."""
    added: dict[int, set[str]] = defaultdict(set)
    for dataset, change in zip(datasets, changes, strict=True):
        done = change.annotations[name]
        assert done
        added[dataset].update(done["columns"])
    for dataset, columns in added.items():
        entry = draft.datasets[dataset]
        record = entry.record(draft.store)
        new = sorted(filter(is_held_to_shape, columns - record.shapes.keys()))
        if new:
            draft.put_datasets([draft.with_record(entry, replace(record, shapes=record.shapes | dict.fromkeys(new)))])


def _version_done(row: Row, name: str) -> str | None:
    done = Provenance.of(row).annotations.get(name)
    if done is None or "stale" in done:
        return None
    return done["version"]


def _still_holds(change: ColumnEdit, before: Row, now: Row) -> bool:
    """An episode may have been moved by `optimize`, or have gained other annotations' columns, but nothing else."""
    if before["added_at"] != now["added_at"]:
        return False
    if change.removes_columns:
        return all(before[name] == now[name] for name in ("revision", "shard"))
    if before["revision"] == now["revision"]:
        return True
    keeps_overlays = all(overlay in (now["overlays"] or ()) for overlay in before["overlays"] or ())
    return keeps_overlays and all(before[name] == now[name] for name in _SEEN_BY_FUNCTION)
