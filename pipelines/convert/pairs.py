"""Bringing a source's preference pairs into the corpus, without undoing votes that were cast there."""

from __future__ import annotations

import base64
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from ...operators.corpus.commits.draft import Draft
from ...operators.corpus.index.provenance import Provenance, Row
from ...operators.corpus.index.schemas import PAIR_SIDES, PAIRS, live
from ...operators.model.step_runs import StepRuns
from ...operators.sources.source import Pair

_MARK_BYTES = 8


@dataclass(frozen=True)
class PairSync:
    marks: str  # A checksum of each pair as the source gave it, which tells the next run who has changed it since.
    brought: int  # The pairs that were added, or given the source's new votes.
    disputed: int  # The pairs that both sides have changed. They keep the corpus's votes.


def sync_pairs(
    draft: Draft, dataset: int, pairs: Sequence[Pair], members: Mapping[str | None, int], marks: str, prune: bool
) -> PairSync:
    """Add the pairs whose episodes are live, and follow the source's votes. `members` are its datasets' ids."""
    packed = base64.b64decode(marks)
    earlier = {packed[start : start + _MARK_BYTES] for start in range(0, len(packed), _MARK_BYTES)}
    stored: dict[tuple[object, ...], deque[dict[str, Any]]] = defaultdict(deque)
    for rows in draft.table(PAIRS).scan():
        for row in rows.filter(pc.equal(rows["dataset"], dataset)).to_pylist():
            stored[_identity(row)].append(row)

    new, updated, agreed, disputed = [], [], set(), 0
    for theirs in _as_rows(draft, dataset, pairs, members):
        if not stored[_identity(theirs)]:
            new.append(theirs)
        else:
            ours = stored[_identity(theirs)].popleft()
            source_changed = _mark(theirs) != _mark(ours) and _mark(theirs) not in earlier
            if source_changed and not prune and _mark(ours) not in earlier:
                disputed += 1
                continue
            if source_changed:
                updated.append(theirs | {"id": ours["id"]})
        agreed.add(_mark(theirs))
    draft.add_pairs(new)
    draft.put(PAIRS, PAIRS.rows(updated))
    draft.counts["pairs_updated"] += len(updated)
    return PairSync(base64.b64encode(b"".join(sorted(agreed))).decode(), len(new) + len(updated), disputed)


def _as_rows(
    draft: Draft, dataset: int, pairs: Sequence[Pair], members: Mapping[str | None, int]
) -> list[dict[str, Any]]:
    members = {**members, None: dataset}
    wanted = pa.array({key for pair in pairs for key in pair.keys}, pa.string())
    stored = {
        (row["dataset"], row["key"]): row
        for id in {dataset, *(members.get(pair.other_member, dataset) for pair in pairs)}
        for row in live(draft.find(id, wanted)).drop_columns("added_at").to_pylist()
    }
    found = []
    for pair in pairs:
        episodes = (dataset, pair.keys[0]), (members.get(pair.other_member), pair.keys[1])
        if not all(episode in stored for episode in episodes):
            continue
        row: dict[str, object] = {}
        is_gone = False  # Whether trims have left a side no step.
        for n, side in enumerate(PAIR_SIDES):
            start, stop = 0, stored[episodes[n]]["num_steps"]
            if pair.spans:
                start, stop = (_place_of(step, stored[episodes[n]]) for step in pair.spans[n])
            is_gone |= start == stop and Provenance.of(stored[episodes[n]]).has_step_edits
            values = {"dataset": episodes[n][0], "key": pair.keys[n], "start": start, "stop": stop}
            values |= {"votes": pair.votes[n], "beta_priori": pair.priors and pair.priors[n]}
            row |= {name + side: value for name, value in values.items()}
        if not is_gone:
            found.append(row)
    return list(PAIRS.rows(found).to_pylist())  # With the types of stored pairs.


def _place_of(step: int, row: Row) -> int:
    """Where a step of the transformed source lies in the stored episode."""
    kept = Provenance.of(row).kept or [[0, row["num_steps"]]]
    return StepRuns.of(kept).place_of(step)


def _identity(pair: dict[str, object]) -> tuple[object, ...]:
    return tuple(pair[name + side] for side in PAIR_SIDES for name in ("dataset", "key", "start", "stop"))


def _mark(pair: dict[str, Any]) -> bytes:
    facts = [pair[name + side] for side in PAIR_SIDES for name in ("key", "start", "votes", "beta_priori")]
    return xxhash.xxh3_64_digest(ascii(facts).encode())
