"""Publishing batches exactly once: the ledger decides which of their rows still count."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .batch import Batch
from .datasets import DatasetEntry, merge_shapes
from .draft import Draft
from .tables import FAILED, FILTERED, LIVE, UNSETTLED, live, with_values

ADDED, REPLACED, KNOWN = "added", "replaced", "known"


def append(draft: Draft, dataset: DatasetEntry, batches: Sequence[Batch], *, at_end: bool = False) -> Counter[str]:
    """Add batches to a dataset. Counts each row as added, replaced, known (dropped), filtered or failed.

    With `at_end`, the rows go after the dataset's last, and their positions only order them among themselves.
    """
    dataset = draft.still_there(dataset)
    rows = pa.concat_tables([batch.rows for batch in batches])
    found = draft.find(dataset.id, rows["key"].to_pylist())
    current = {row["key"]: row for row in found.select(["key", "state", "source_version", "edited"]).to_pylist()}

    outcomes: Counter[str] = Counter()
    winners: dict[str, int] = {}
    columns = (rows[name].to_pylist() for name in ("key", "state", "source_version"))
    for number, (key, state, version) in enumerate(zip(*columns, strict=True)):
        old = current.get(key)
        if old is None or _supersedes(state, version, old):
            winners[key] = number
            current[key] = {"state": state, "source_version": version, "edited": False}
            outcomes[state if state != LIVE else REPLACED if old and old["state"] == LIVE else ADDED] += 1
        else:
            outcomes[FAILED if state == FAILED and version != old["source_version"] else KNOWN] += 1
    if not winners:
        return outcomes

    new = with_values(rows.take(sorted(winners.values())), dataset=dataset.id, added_at=draft.time)
    if at_end:
        positions = pa.array(draft.next_position(dataset.id) + np.arange(len(new)))
        new = with_values(new.sort_by("position"), position=positions)
    old_rows = found.filter(pc.is_in(found["key"], new["key"].combine_chunks()))
    draft.replace_episodes(old_rows, new, [shard for batch in batches for shard in batch.shards])
    draft.drop_pairs(live(old_rows))

    record = dataset.record(draft.store)
    shapes = record.shapes
    for batch in batches:
        shapes = merge_shapes(shapes, batch.shapes)
    if shapes != record.shapes:
        draft.put_datasets([draft.with_record(dataset, replace(record, shapes=shapes))])
    draft.counts.update({outcome: count for outcome, count in outcomes.items() if outcome != KNOWN})
    return outcomes


def _supersedes(state: str, version: str | None, old: Mapping[str, Any]) -> bool:
    """A settled key gives way only to a changed source. A failure never displaces data, nor a source an edit."""
    if old["state"] in UNSETTLED:
        return True
    changed = version is not None and old["source_version"] not in (None, version)
    return changed and state != FAILED and old["state"] in (LIVE, FILTERED) and not old["edited"]
