"""Trims, splits and cuts: stored episodes of which some steps stay, as one episode or as several.

Workers write the pieces with `write_trims`, and the commit puts them in place with `apply_trims`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import ConflictError, UsageError
from ...model.episode import EpisodeData
from ...model.step_runs import StepRuns, take_steps
from ..commits.draft import Draft
from ..index.datasets import is_valid_name
from ..index.index import Index
from ..index.provenance import Provenance, Row
from ..index.schemas import CUT, DELETED, EPISODES, PAIR_SIDES, PAIRS, qualified_keys, with_values
from ..reading.flat_index import FlatIndex
from ..reading.locator import stored_data
from ..reading.selection import Selection
from .edits import merged_within_limit, unchanged
from .step_edits import EpisodeRewrite, write_episodes


@dataclass(frozen=True)
class TrimPiece:
    """An episode that is to be made of some steps of a stored one, with the labels that it is given."""

    key: str
    runs: StepRuns
    labels: dict[str, object] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)

    def narrowed(self, runs: StepRuns) -> TrimPiece:
        """The same episode with only some of its steps."""
        return replace(self, runs=self.runs.then(runs))

    def part(self, runs: StepRuns) -> TrimPiece:
        """Some of its steps, as an episode of their own."""
        key = runs.piece_key(self.key, len(self.runs))
        if not is_valid_name(key):
            raise UsageError(f"The key of episode {self.key!r:.80} is too long to name a piece of it.")
        return replace(self.narrowed(runs), key=key)

    def labelled(self, labels: dict[str, object], metadata: dict[str, Any]) -> TrimPiece:
        return replace(self, labels=self.labels | labels, metadata=self.metadata | metadata)


@dataclass
class Trim:
    """A ledger row as it was seen, and what is to take its place."""

    row: Row
    pieces: list[TrimPiece]
    idle_rule: str = ""  # That chose the steps.

    @classmethod
    def of(cls, row: Row) -> Trim:
        """One that changes nothing yet."""
        return cls(row, [TrimPiece(row["key"], StepRuns(((0, row["num_steps"]),)))])

    @property
    def keeps_key(self) -> bool:
        return [piece.key for piece in self.pieces] == [self.row["key"]]


def plan_cut(index: Index, start: int | None, stop: int | None) -> tuple[pa.Table, list[Trim]]:
    """The rows that a range of the corpus's steps touches, and the trims of those that have steps outside it."""
    selection = Selection.all(index)
    flat = FlatIndex.of(selection)
    spans = list(flat.spans(*slice(start, stop).indices(len(flat))[:2]))
    if not spans:
        return EPISODES.rows([]), []
    seen = selection.take(pa.array([place for place, _, _ in spans]).to_numpy()).rows()
    trims = []
    for number in sorted({0, len(spans) - 1}):  # Nothing is left of those between.
        trim = Trim.of(seen.slice(number, 1).to_pylist()[0])
        (whole,), (_, low, high) = trim.pieces, spans[number]
        sides = ((0, int(low)), (int(high), len(whole.runs)))
        trim.pieces = [whole.part(StepRuns((side,))) for side in sides if side[0] < side[1]]
        trims.append(trim)
    return seen, [trim for trim in trims if trim.pieces]


def write_trims(index: Index, revision: int, dry_run: bool, trims: Sequence[Trim]) -> EpisodeRewrite:
    """Store the pieces. In a dry run their rows go on naming the shards of their parents."""
    seen = EPISODES.rows([dict(trim.row) for trim in trims])
    pieces = (piece for trim in trims for piece in _pieces(index, trim, revision))
    if dry_run:
        return EpisodeRewrite(seen, EPISODES.rows([row for _, row, _ in pieces]), [])
    return write_episodes(index, seen, pieces)


def _pieces(index: Index, trim: Trim, revision: int) -> Iterator[tuple[EpisodeData, dict[str, Any], str | None]]:
    old = trim.row
    whole, large_metadata = stored_data(index, old)
    whole = replace(whole, seed=old["seed"], success=old["success"], complete=old["complete"])
    for piece in trim.pieces:
        episode = replace(take_steps(whole, piece.runs), key=piece.key)
        provenance = Provenance.of(old).taking(piece.runs, old).labelled(piece.labels, piece.metadata)
        if episode.num_steps < whole.num_steps:
            provenance = provenance.with_stale_columns()
        if trim.idle_rule:
            provenance = replace(provenance, idle=sorted({*provenance.idle, trim.idle_rule}))
        row = {
            **old,
            "key": piece.key,
            "num_steps": episode.num_steps,
            "seed": episode.seed,
            "total_reward": episode.total_reward(),
            "complete": episode.is_complete(),
            "edited": True,
            "revision": revision,
            "reason": provenance.to_reason(revision),
            **piece.labels,
        }
        if row["complete"] is None and trim.keeps_key:  # No end flags say otherwise.
            row["complete"] = old["complete"]
        if piece.metadata:
            row |= merged_within_limit(old, piece.metadata)
        yield episode, row, large_metadata


def apply_trims(draft: Draft, trims: Sequence[Trim], rewrite: EpisodeRewrite) -> None:
    """Put the pieces in place of their episodes, whose preference pairs follow the steps."""
    old = unchanged(draft, rewrite.seen)
    _move_pairs(draft, trims)
    is_trimmed = pa.array([trim.keeps_key for trim in trims], pa.bool_())
    _exchange(draft, old, is_trimmed, trims, rewrite)
    trimmed = sum(trim.keeps_key for trim in trims)
    draft.counts.update(trimmed=trimmed, split=len(trims) - trimmed, pieces=len(rewrite.rows) - trimmed)
    draft.counts["deleted"] -= len(trims) - trimmed  # They live on in their pieces.
    draft.counts["steps_removed"] += _steps(old) - _steps(rewrite.rows)


def apply_cut(draft: Draft, seen: pa.Table, trims: Sequence[Trim], rewrite: EpisodeRewrite) -> None:
    """Delete the episodes of `seen`, with their pairs, and add what is left of them."""
    old = unchanged(draft, seen)
    _exchange(draft, old, pa.repeat(False, len(old)), trims, rewrite)
    draft.counts["pieces"] += len(rewrite.rows)
    draft.counts["steps_removed"] += _steps(old) - _steps(rewrite.rows)


def _exchange(draft: Draft, old: pa.Table, stays: pa.Array, trims: Sequence[Trim], rewrite: EpisodeRewrite) -> None:
    """A conversion may have moved the rows or confirmed their source since they were seen, so `old` tells both."""
    parents = {_name(trim.row, piece.key): _name(trim.row, trim.row["key"]) for trim in trims for piece in trim.pieces}
    names = qualified_keys(rewrite.rows)
    wanted = pa.array([parents[name] for name in names.to_pylist()], pa.string())
    parent_rows = old.take(pc.index_in(wanted, qualified_keys(old).combine_chunks()))
    is_piece = pc.not_equal(names, wanted)
    versions = pc.if_else(is_piece, None, parent_rows["source_version"])
    new = with_values(rewrite.rows, position=parent_rows["position"], source_version=versions)
    taken = draft.rows_like(new.filter(is_piece))
    if len(taken):
        raise ConflictError(
            f"A piece of a cut episode would get the key {taken['key'][0].as_py()!r}, which {draft.store.root} "
            "already has. Nothing was changed. Cut at another step."
        )
    draft.replace_episodes(old.filter(stays), new, rewrite.shards)
    draft.retire(old.filter(pc.invert(stays)), DELETED, CUT)


def _name(row: Row, key: str) -> str:
    return f"{row['dataset']}/{key}"


def _move_pairs(draft: Draft, trims: Sequence[Trim]) -> None:
    """A side goes to the piece that has most of its steps. A pair is dropped only if a side has none left."""
    by_name = {_name(trim.row, trim.row["key"]): trim for trim in trims}
    episodes = EPISODES.rows([{name: trim.row[name] for name in ("dataset", "key")} for trim in trims])
    fates: dict[bool, list[dict[str, Any]]] = defaultdict(list)
    for pair in draft.pairs_naming(episodes).to_pylist():
        for side in PAIR_SIDES:
            trim = by_name.get(f"{pair['dataset' + side]}/{pair['key' + side]}")
            if trim:
                place = _place(trim.pieces, pair["start" + side], pair["stop" + side])
                pair["key" + side], pair["start" + side], pair["stop" + side] = place
        fates[all(pair["start" + side] < pair["stop" + side] for side in PAIR_SIDES)].append(pair)
    draft.put(PAIRS, PAIRS.rows(fates[True]), remove=PAIRS.rows(fates[False]))
    draft.counts.update(pairs_moved=len(fates[True]), pairs_dropped=len(fates[False]))


def _place(pieces: Iterable[TrimPiece], start: int, stop: int) -> tuple[str, int, int]:
    places = [(piece.key, piece.runs.place_of(start), piece.runs.place_of(stop)) for piece in pieces]
    return max(places, key=lambda place: place[2] - place[1])


def _steps(rows: pa.Table) -> int:
    return int(pc.sum(rows["num_steps"]).as_py() or 0)
