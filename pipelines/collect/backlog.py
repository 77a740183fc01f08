"""The episode numbers that a run has yet to hand out, cut into pieces of a few seconds."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...operators.corpus.index.index import is_unsettled
from ...operators.model.columns import Array

# Short pieces at first, for an early commit and a measure of the rate. Then longer ones, for fewer shards.
_FIRST_SECONDS, _LONGEST_SECONDS = 0.5, 5.0
_SHORTEST_SECONDS = 0.2
_FIRST_EPISODES = 16
_PARTS_OF_A_SUSPECT = 8


@dataclass(frozen=True)
class CollectPiece:
    """Some episode numbers of one task, for one worker to play."""

    task: int  # Its place among the run's tasks.
    numbers: range
    seconds: float  # No episode begins after this long. The rest of the numbers go back to the job.
    failures_allowed: int
    is_suspect: bool = False  # It was cut from a piece that kept killing its worker.
    checks_seed: bool = False  # It is the run's first with its environment.
    skipped: tuple[range, ...] = ()  # Of `numbers`, those in a block that are not to be stored.
    also_makes: tuple[int, ...] = ()  # In a trial, other tasks, to show that their environments can be made.

    def __str__(self) -> str:
        return f"episodes {self.numbers[0]} to {self.numbers[-1]}"


def numbered(rows: pa.Table, episodes: int) -> pa.Table:
    """The ledger rows of a run's first episodes. Others, such as the parts of a cut episode, have other keys."""
    return rows.filter(
        pc.and_(pc.less(rows["position"], episodes), pc.equal(rows["key"], rows["position"].cast(pa.string())))
    )


def unsettled_ranges(ledger: Iterable[pa.Table], episodes: int) -> Iterator[range]:
    """The episode numbers that are still to play: those that the ledger lacks, or has as failed or lost."""
    start = 0
    for rows in ledger:
        rows = numbered(rows, episodes)
        settled = rows["position"].filter(pc.invert(is_unsettled(rows))).to_numpy()
        yield from gaps(settled, start)
        if len(settled):
            start = int(settled[-1]) + 1
    if start < episodes:
        yield range(start, episodes)


def gaps(numbers: Array, start: int) -> list[range]:
    """What ascending `numbers` leave out, from `start` up to the last of them."""
    before = np.concatenate([[start - 1], numbers[:-1]]) + 1
    return [range(before[place], numbers[place]) for place in np.flatnonzero(numbers > before)]


class Backlog:
    """An iterator of pieces, by task and then by number. It has more again when numbers are added or given back.

    `envs` has for each task a number that tells its environment from others.
    """

    def __init__(self, slots: int, envs: Sequence[int]) -> None:
        self.workers: Callable[[], int] = lambda: 1
        self.failures_allowed = 0
        self.seconds_each: float | None = None
        self.size = 0
        self._slots, self._envs = slots, envs
        self._unchecked_envs = set(envs)
        self._ranges: list[tuple[int, int, int, bool]] = []
        self._limits: dict[int, int] = {}
        self._seconds = _FIRST_SECONDS

    @property
    def capacity(self) -> int:
        """How many episodes can be in play at once."""
        return self._slots * self.workers()

    def add(self, task: int, numbers: range, *, is_suspect: bool = False) -> None:
        stop = min(numbers.stop, self._limits.get(task, numbers.stop))
        if numbers.start < stop:
            heapq.heappush(self._ranges, (task, numbers.start, stop, is_suspect))
            self.size += stop - numbers.start

    def cut(self, task: int, limit: int) -> None:
        """Hand out none of a task's numbers from `limit` on."""
        self._limits[task] = limit
        ranges, self._ranges, self.size = self._ranges, [], 0
        for each, start, stop, is_suspect in ranges:
            self.add(each, range(start, stop), is_suspect=is_suspect)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> CollectPiece:
        if not self._ranges:
            raise StopIteration
        task, start, stop, is_suspect = heapq.heappop(self._ranges)
        end = stop
        if not is_suspect:
            end = min(stop, start + self._piece_size())
        if end < stop:
            heapq.heappush(self._ranges, (task, end, stop, False))
        self.size -= end - start
        checks_seed = self._envs[task] in self._unchecked_envs
        self._unchecked_envs.discard(self._envs[task])
        return CollectPiece(task, range(start, end), 2 * self._seconds, self.failures_allowed, is_suspect, checks_seed)

    def _piece_size(self) -> int:
        """The episodes of the next piece: fewer towards the end, so that the workers finish together."""
        workers = self.workers()
        if workers == 1 and self._slots == 1:
            return self.size  # Its time limit ends the piece, and nobody waits for the rest.
        share = math.ceil(self.size / (2 * workers))
        if self.seconds_each is None and self._slots > 1:
            return self._slots  # It leaves no numbers to come back late, while a batch drains for want of them.
        if self.seconds_each is None:
            return min(share, _FIRST_EPISODES)
        longest, shortest = self._seconds / self.seconds_each, _SHORTEST_SECONDS / self.seconds_each
        batches = int(min(longest, max(share, shortest))) // self._slots  # Whole ones, so that the last is full too.
        return max(1, batches) * self._slots

    def note(self, piece: CollectPiece, finished: Array, seconds: float) -> None:
        """Learn the rate from a piece, and take back the numbers that it did not reach."""
        if len(finished):
            self.seconds_each = max(seconds / len(finished), 1e-6)
            self._seconds = min(_LONGEST_SECONDS, self._seconds + seconds / self.workers())
        for numbers in gaps(np.append(np.sort(finished), piece.numbers.stop), piece.numbers.start):
            self.add(piece.task, numbers)

    def split(self, piece: CollectPiece) -> None:
        """Narrow down which episode kills its worker."""
        step = math.ceil(len(piece.numbers) / _PARTS_OF_A_SUSPECT)
        for start in range(0, len(piece.numbers), step):
            self.add(piece.task, piece.numbers[start : start + step], is_suspect=True)
