"""Publishing batches exactly once: the ledger decides which of their rows still count."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...model.columns import Array
from ...model.rows import among
from ...model.schema import merge_shapes
from ..commits.draft import Draft
from ..index.datasets import DatasetEntry
from ..index.hashing import text_hashes
from ..index.index import is_unsettled
from ..index.provenance import Row, with_labels_of
from ..index.schemas import EPISODES, FAILED, LIVE, PAIRS, with_values
from .batch import Batch
from .replacement import Succession

ADDED, REPLACED, KNOWN = "added", "replaced", "known"


def append(
    draft: Draft,
    dataset: DatasetEntry,
    batches: Sequence[Batch],
    *,
    at_end: bool = False,
    succession: Succession | None = None,
) -> Counter[str]:
    """Add batches to a dataset. Counts each row as added, replaced, known (dropped), filtered or failed.

    With `at_end`, the rows go after the dataset's last, and their positions only order them among themselves.
    `succession` decides which stored rows give way, and takes the account of it.
    """
    dataset = draft.still_there(dataset)
    rows = pa.concat_tables([batch.rows for batch in batches])
    found = draft.find(dataset.id, rows["key"])
    succession = succession or Succession(draft, dataset.id)

    # Only rows that compete for their key are looked at one by one.
    rows, known = _without_settled(rows, found)
    is_contested = _is_contested(rows["key"], found["key"])
    outcomes = Counter({KNOWN: known})
    for each in rows["state"].filter(~is_contested).value_counts().to_pylist():
        outcomes[_outcome(each["values"], None)] += each["counts"]
    new = rows
    if is_contested.any():
        contested = np.flatnonzero(is_contested)
        rivals = found.filter(pc.is_in(found["key"], rows["key"].take(contested).combine_chunks()))
        stored: dict[str, Row] = {row["key"]: row for row in rivals.drop_columns("added_at").to_pylist()}
        succession.expect(stored)
        winners = contested[_winners(rows.take(contested), stored, succession, outcomes)]
        heirs = _inherit(draft, succession, stored, rows.take(winners))
        order = np.argsort(np.concatenate([np.flatnonzero(~is_contested), winners]))
        new = pa.concat_tables([rows.filter(~is_contested), heirs]).take(order)
    if not len(new):
        return +outcomes

    new = with_values(new, dataset=dataset.id, added_at=draft.time)
    if at_end:
        if (np.diff(new["position"].to_numpy()) < 0).any():
            new = new.sort_by("position")
        new = with_values(new, position=draft.positions_at_end(dataset.id, len(new)))
    old_rows = found
    if len(found):
        old_rows = found.filter(pc.is_in(found["key"], new["key"].combine_chunks()))
    draft.replace_episodes(old_rows, new, [shard for batch in batches for shard in batch.shards])

    record = dataset.record(draft.store)
    shapes = record.shapes
    for batch in batches:
        shapes = merge_shapes(shapes, batch.shapes)
    if shapes != record.shapes:
        draft.put_datasets([draft.with_record(dataset, replace(record, shapes=shapes))])
    draft.counts.update({outcome: count for outcome, count in outcomes.items() if outcome != KNOWN})
    return +outcomes


def _without_settled(rows: pa.Table, found: pa.Table) -> tuple[pa.Table, int]:
    """Drop and count the rows that no source gave, and whose keys are settled. Nothing gives way to those."""
    if not len(found):
        return rows, 0
    settled = found["key"].filter(pc.invert(is_unsettled(found))).combine_chunks()
    is_unsourced = pc.and_(rows["source_version"].is_null(), pc.not_equal(rows["state"], FAILED))
    rest = rows.filter(pc.invert(pc.and_(is_unsourced, pc.is_in(rows["key"], settled))))
    return rest, len(rows) - len(rest)


def _is_contested(keys: pa.ChunkedArray, stored: pa.ChunkedArray) -> Array:
    """Whether each key may be stored already, or be there twice."""
    hashes = text_hashes(keys)
    ordered = np.sort(np.concatenate([hashes, text_hashes(stored)]))
    return among(hashes, ordered[1:][ordered[1:] == ordered[:-1]])


def _winners(rows: pa.Table, stored: dict[str, Row], succession: Succession, outcomes: Counter[str]) -> list[int]:
    """The numbers of the rows that get their key. Each row is counted in `outcomes`."""
    winners: dict[str, int] = {}
    states = rows["state"].to_pylist()
    columns = (rows[name].to_pylist() for name in ("key", "source_version", "num_steps"))
    for number, (key, version, steps) in enumerate(zip(*columns, strict=True)):
        old, state = stored.get(key), states[number]
        if key in winners and states[winners[key]] != FAILED:
            outcomes[KNOWN] += 1
        elif old and not succession.gives_way(old, {"state": state, "source_version": version, "num_steps": steps}):
            is_failure = state == FAILED and version != old["source_version"]
            outcomes[FAILED if is_failure else KNOWN] += 1
        else:
            winners[key] = number
            outcomes[_outcome(state, old)] += 1
    return sorted(winners.values())


def _outcome(state: str, old: Row | None) -> str:
    if state != LIVE:
        return state
    if old and old["state"] == LIVE:
        return REPLACED
    return ADDED


def _inherit(draft: Draft, succession: Succession, stored: dict[str, Row], rows: pa.Table) -> pa.Table:
    """Pass the labels and pairs of the stored rows on to those that take their place."""
    if not stored or not len(rows):
        return rows
    heirs = []
    for row in rows.to_pylist():
        old = stored.get(row["key"])
        if old and succession.hand_over(old, row):
            row = with_labels_of(old, row, draft.time)
        heirs.append(row)
    changed = [pair for id, pair in succession.changed_pairs.items() if id not in succession.dropped_pairs]
    draft.put(PAIRS, PAIRS.rows(changed), remove=PAIRS.rows(list(succession.dropped_pairs.values())))
    draft.counts["pairs_dropped"] += len(succession.dropped_pairs)
    return EPISODES.rows(heirs)
