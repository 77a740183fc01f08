"""Entries of which a transform makes several episodes. The entry's own row is filtered, and says that it is done."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ...operators.corpus.commits.draft import Draft
from ...operators.corpus.index.datasets import DatasetEntry
from ...operators.corpus.index.schemas import FILTERED, LIVE, live
from ...operators.corpus.writing.append import ADDED, append
from ...operators.corpus.writing.replacement import Succession, is_outdated
from .piece import ConvertOutcome
from .receipt import Effect
from .survey import Survey


def land_pieces(
    draft: Draft,
    dataset: DatasetEntry,
    survey: Survey,
    outcomes: Sequence[ConvertOutcome],
    changed: Collection[str],
    succession: Succession,
) -> list[str]:
    """Add the pieces of the entries that were read whole. Remove those that they no longer give, and return these."""
    batches, stale = [], []
    for outcome in outcomes:
        if not (outcome.pieces or survey.pieces):
            continue
        done = set(outcome.keys).difference(changed, outcome.failures, outcome.kept)
        keys = {key for entry in done for key in outcome.pieces.get(entry, ())}
        stale += [key for entry in done for key in survey.pieces.get(entry, ()) if key not in keys]
        rows = outcome.piece_batch.rows
        batches.append(
            replace(outcome.piece_batch, rows=rows.filter(pc.is_in(rows["key"], pa.array(keys, pa.string()))))
        )
    if any(len(batch.rows) for batch in batches):
        append(draft, dataset, batches, succession=succession)
    rows = [row for row in draft.find(dataset.id, stale).drop_columns("added_at").to_pylist() if row["state"] == LIVE]
    going = [row for row in rows if is_outdated(row)]
    going += succession.removable([row for row in rows if not is_outdated(row)], sys.maxsize)
    for row in going:
        succession.give_up(row)
    gone = draft.find(dataset.id, [row["key"] for row in going])
    if len(gone):
        draft.forget(gone)
    return list(live(gone)["key"].to_pylist())


def count_pieces(effect: Effect, outcome: ConvertOutcome, changed: Collection[str]) -> None:
    """An entry that was stored in pieces counts as converted, unless another job had done it."""
    stored = outcome.pieces.keys() - outcome.same.keys() - set(changed)
    count = min(len(stored), effect.outcomes[FILTERED])
    effect.outcomes.update({FILTERED: -count, ADDED: count})
