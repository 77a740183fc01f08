"""The driver's side of `annotate`: handing out pieces, and committing their results."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator

from ...operators.annotating.ledger import AnnotatedBatch, settle
from ...operators.capped_list import CappedList
from ...operators.corpus.commits.chain import Chain
from .piece import AnnotateOutcome

_FIRST_PIECE, _LARGEST_PIECE = 2, 8192  # Episodes.
_SHORTEST_PIECE_SECONDS, _LONGEST_PIECE_SECONDS = 1, 30


class AnnotatePublisher:
    def __init__(self, chain: Chain, name: str, version: str) -> None:
        self.counts: Counter[str] = Counter()
        self.columns: dict[str, None] = {}
        self.changed: CappedList[str] = CappedList()
        self._chain, self._name, self._version = chain, name, version
        self._waiting: list[AnnotatedBatch] = []
        self._worked_seconds = 0.0

    def pieces(self, total: int, largest: int) -> Iterator[slice]:
        """Only running the function tells what it costs, so pieces start small and grow with what is known.

        Each becomes a shard, which should not be tiny; and each is what a kill can lose, which should not be long.
        """
        started, start = time.monotonic(), 0
        while start < total:
            size = _FIRST_PIECE
            if self._worked_seconds:
                seconds = min(max((time.monotonic() - started) / 2, _SHORTEST_PIECE_SECONDS), _LONGEST_PIECE_SECONDS)
                size = int(seconds * self.counts["reached"] / self._worked_seconds)
            stop = start + max(1, min(size, largest, _LARGEST_PIECE))
            yield slice(start, stop)
            start = stop

    def receive(self, piece: slice, outcome: AnnotateOutcome) -> int:
        reached = len(outcome.batch.changes) + outcome.skipped
        self.counts.update(reached=reached, skipped=outcome.skipped)
        self.columns |= dict.fromkeys(outcome.columns)
        self._worked_seconds += outcome.seconds
        if outcome.batch.changes:
            self._waiting.append(outcome.batch)
        return reached

    def commit(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        settled = self._chain.commit("annotate", lambda draft: settle(draft, waiting, self._name, self._version))
        self.counts.update(
            annotated=settled.annotated, already_done=settled.done_by_others, gone=settled.gone, bytes=settled.bytes
        )
        self.changed.extend(settled.changed)
