"""The trims and splits of an edit. They wait until it needs their result, and are then written as one job."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from ...operators.corpus.commits.draft import Draft
from ...operators.corpus.index.provenance import Row
from ...operators.corpus.index.schemas import EPISODES
from ...operators.corpus.writing.step_edits import EpisodeRewrite
from ...operators.corpus.writing.trims import Trim, TrimPiece, write_trims
from ...operators.model.rows import equal_runs
from ...operators.pieces import cut
from ..runtime import Interrupted, RunOptions, Runtime

_BYTES_PER_SECOND = 300e6  # Copied on one core.
_BYTES_PER_EPISODE = 300_000  # Opening one costs about as much.
_LARGEST_TASK = 2**30
_BRIEF_SECONDS = 1.0


class PendingTrims:
    """Further changes to a waiting piece are folded into it, so that each stored episode is rewritten once."""

    def __init__(self) -> None:
        self._trims: list[Trim] = []
        self._by_id: dict[str, Trim] = {}  # By the ids of the stored episodes and of all pieces, gone or not.

    def __contains__(self, id: str) -> bool:
        return id in self._by_id

    def piece(self, id: str) -> TrimPiece | None:
        """The waiting episode with this id. None if there is none, as after it was split."""
        trim = self._by_id.get(id)
        if trim is None:
            return None
        dataset = id[: id.rindex("/" + trim.row["key"])]
        return next((piece for piece in trim.pieces if f"{dataset}/{piece.key}" == id), None)

    def begin(self, id: str, row: Row) -> TrimPiece:
        """Take in a stored episode, and return it as a piece of all its steps."""
        trim = self._by_id[id] = Trim.of(row)
        self._trims.append(trim)
        return trim.pieces[0]

    def exchange(self, id: str, pieces: Sequence[TrimPiece]) -> list[str]:
        """Put pieces in place of the waiting one with this id, and return their ids."""
        trim, old = self._by_id[id], self.piece(id)
        assert old is not None
        place = trim.pieces.index(old)
        trim.pieces[place : place + 1] = pieces
        ids = [id.removesuffix(old.key) + piece.key for piece in pieces]
        self._by_id |= dict.fromkeys(ids, trim)
        return ids

    def changes(self) -> list[Trim]:
        """The trims, less those that leave their episode as it is."""
        return [trim for trim in self._trims if trim != Trim.of(trim.row)]


@dataclass(frozen=True)
class _TrimTask:
    trims: list[Trim]

    def __str__(self) -> str:
        return f"episodes {self.trims[0].row['key']} to {self.trims[-1].row['key']}"


def _write(draft: Draft, revision: int, dry_run: bool, task: _TrimTask) -> EpisodeRewrite:
    return write_trims(draft, revision, dry_run, task.trims)


def in_stored_order(trims: Iterable[Trim]) -> list[Trim]:
    return sorted(trims, key=lambda trim: tuple(trim.row[name] for name in EPISODES.order))


def write_all(
    runtime: Runtime, options: RunOptions, draft: Draft, trims: list[Trim], *, dry_run: bool
) -> EpisodeRewrite:
    """Write trims in a task for each worker, or more where that would be very large. Each task makes few shards."""
    costs = np.array([trim.row["bytes"] * (not dry_run) + _BYTES_PER_EPISODE for trim in trims])
    seconds = float(costs.sum()) / _BYTES_PER_SECOND
    is_brief = seconds < _BRIEF_SECONDS and not (options.workers or options.address)
    count = 1
    if not is_brief:
        runtime.require(reads=[draft.store.root], writes=[draft.store.root] * (not dry_run))
        count = max(runtime.expected_workers(seconds), math.ceil(costs.sum() / _LARGEST_TASK))
    tasks = []
    for first, end in equal_runs(np.array([trim.row["dataset"] for trim in trims])):  # Datasets share no shard.
        runs = cut(costs[first:end], math.ceil(costs.sum() / count))
        tasks += [_TrimTask(trims[first + run.start : first + run.stop]) for run in runs]
    written: list[EpisodeRewrite] = []

    def receive(task: _TrimTask, rewrite: EpisodeRewrite) -> int:
        written.append(rewrite)
        return len(task.trims)

    work = partial(_write, draft, draft.time, dry_run)
    runtime.run(work, tasks, receive, total=len(trims), seconds=seconds, preparatory=is_brief, ordered=True)
    if len(written) < len(tasks):
        raise Interrupted("Interrupted. Nothing was committed.")
    none = EPISODES.rows([])
    return EpisodeRewrite(
        pa.concat_tables([none, *(each.seen for each in written)]),
        pa.concat_tables([none, *(each.rows for each in written)]),
        [shard for each in written for shard in each.shards],
    )
