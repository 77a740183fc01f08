"""Changes to episodes and pairs that touch only the index.

Each takes ledger rows as an editor saw them, and may be applied to a later snapshot than the one they came from.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import ConflictError, UsageError
from ..commits.draft import Draft
from ..index.datasets import DatasetEntry
from ..index.provenance import Row, as_edited, merged_metadata
from ..index.schemas import DELETED, EPISODES, LIVE, PAIR_SIDES, PAIRS, qualified_keys, with_values

MAX_RELABELLED_METADATA_BYTES = 64 * 2**10
_IDENTITY = ("added_at", "revision")  # Equal for as long as an episode is the same, wherever it is stored.


def unchanged(draft: Draft, seen: pa.Table, *, may_be_gone: bool = False) -> pa.Table:
    """The present rows of these episodes, in the same order. They may have moved, but not changed."""
    found = draft.rows_like(seen)
    now = found.take(pc.index_in(qualified_keys(seen), qualified_keys(found).combine_chunks()))
    is_live = same = pc.equal(now["state"], LIVE).fill_null(False)
    for name in _IDENTITY:
        same = pc.and_(same, pc.equal(*(rows[name].cast(pa.int64()).fill_null(0) for rows in (seen, now))))
    fine = same
    if may_be_gone:
        fine = pc.or_(same, pc.invert(is_live))
    first = pc.index(fine, False).as_py()
    if first >= 0:
        fate = now["state"][first].as_py() or "removed"
        if fate == LIVE:
            fate = "changed"
        raise conflict(draft, f"Episode {seen['key'][first].as_py()!r} was {fate}")
    return now.filter(same)


def conflict(draft: Draft, what: str) -> ConflictError:
    return ConflictError(
        f"{what} in {draft.store.root} while this edit was open. Nothing was changed. "
        f"Look at version {draft.base.version}, and edit again."
    )


def delete(draft: Draft, seen: pa.Table) -> None:
    draft.retire(unchanged(draft, seen, may_be_gone=True), DELETED)


def relabel(
    draft: Draft, seen: pa.Table, labels: Mapping[str, object], metadata: Mapping[str, object], revision: int
) -> None:
    """Set index columns, and merge `metadata`, in which None removes a key."""
    old = unchanged(draft, seen)
    new = with_values(old, **labels)
    if metadata:
        merged = [
            merged_within_limit(row, metadata) for row in old.select(["key", "metadata", "shard_metadata"]).to_pylist()
        ]
        new = with_values(
            new,
            metadata=pa.array([each["metadata"] for each in merged], pa.string()),
            shard_metadata=pa.array([each["shard_metadata"] for each in merged], pa.list_(pa.string())),
        )
    if not all(new[name].equals(old[name]) for name in (*labels, "metadata", "shard_metadata")):
        draft.put(EPISODES, as_edited(new, old, revision, labels=labels, metadata=metadata))
        draft.counts["relabelled"] += len(new)


def merged_within_limit(row: Row, changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = merged_metadata(row, changes)
    size = len(merged["metadata"] or "")
    if size > MAX_RELABELLED_METADATA_BYTES:
        raise UsageError(
            f"The metadata of episode {row['key']!r} would take {size:,} bytes of the index; the limit is "
            f"{MAX_RELABELLED_METADATA_BYTES:,}. Store a reference to the large value instead."
        )
    return merged


def set_metadata(draft: Draft, dataset: DatasetEntry, changes: Mapping[str, Any]) -> None:
    """Merge into a dataset's metadata, where None removes a key. No later job undoes it."""
    dataset = draft.still_there(dataset)
    draft.put_datasets([draft.with_record(dataset, dataset.record(draft.store).edited(changes))])
    draft.details["dataset"] = dataset.name


def judgement(votes: Sequence[float] | None, priors: Sequence[Sequence[float]] | None) -> dict[str, object]:
    """Columns of the pairs table, for whichever of the two is given."""
    columns: dict[str, object] = {}
    if votes is not None:
        if not _is_two_amounts(votes):
            raise UsageError(f"Expected two vote counts of zero or more, such as (1, 0); found {votes!r:.80}.")
        columns |= {"votes" + side: float(count) for side, count in zip(PAIR_SIDES, votes, strict=True)}
    if priors is not None:
        if not (_is_two(priors) and all(map(_is_two_amounts, priors))):
            raise UsageError(f"Expected each side's Beta prior, such as ((1, 1), (1, 1)); found {priors!r:.80}.")
        columns |= {"beta_priori" + side: list(map(float, p)) for side, p in zip(PAIR_SIDES, priors, strict=True)}
    return columns


def _is_two(values: Any) -> bool:
    return hasattr(values, "__len__") and len(values) == 2


def _is_two_amounts(values: Any) -> bool:
    return _is_two(values) and all(isinstance(value, Real) and 0 <= float(value) < math.inf for value in values)


def add_pairs(draft: Draft, episodes: pa.Table, pairs: list[dict[str, Any]]) -> None:
    unchanged(draft, episodes)
    draft.add_pairs(pairs)


def update_pair(draft: Draft, seen: dict[str, Any], columns: Mapping[str, object]) -> None:
    if draft.table(PAIRS).get(seen["id"]) != seen:
        raise conflict(draft, f"Pair {seen['id']} was changed or dropped")
    pair = {**seen, **columns}
    if pair != seen:
        draft.put(PAIRS, PAIRS.rows([pair]))
        draft.counts["pairs_updated"] += 1
