"""How many episodes a task is to have.

Budgets of steps and of kept episodes are met by the fewest first episodes that reach them. That depends on no worker's
speed, and takes a long episode as readily as a short one.
"""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...operators.corpus.index.schemas import FILTERED, UNSETTLED
from ...operators.envs.seeds import MAX_EPISODES
from ...operators.model.columns import Array

_UNITS = ("steps", "kept episodes")
_KEPT = 1


class Budget:
    """Counts finished episodes in the order of their numbers, until any one of the given budgets is reached."""

    def __init__(self, episodes: int | None, steps: int | None, keep: int | None) -> None:
        self.limit = MAX_EPISODES  # No episode from this number on is wanted. It falls when a budget is reached.
        if episodes is not None:
            self.limit = episodes
        self.is_fixed = steps is None and keep is None
        self._goals = {place: goal for place, goal in enumerate((steps, keep)) if goal is not None}
        self._counted = 0  # The episodes before the first that is missing.
        self._totals = np.zeros(2, np.int64)  # Their steps, and how many were kept.
        self._waiting: Array = np.empty((0, 3), np.int64)  # The number, steps and keeping of each later one.
        if 0 in self._goals.values():
            self.limit = 0

    @property
    def is_reached(self) -> bool:
        return self._counted >= self.limit

    @property
    def unit(self) -> str:
        """What `left` counts."""
        return _UNITS[max(self._goals)]

    @property
    def left(self) -> int:
        if self.is_reached:
            return 0
        place = max(self._goals)
        return self._goals[place] - int(self._totals[place])

    @property
    def played_in_vain(self) -> int:
        """How many episodes are counted, if only `keep` can end the run and none of them was kept."""
        if self.limit < MAX_EPISODES or self._totals[_KEPT] or list(self._goals) != [_KEPT]:
            return 0
        return self._counted

    def add(self, rows: pa.Table) -> None:
        """Count ledger rows, which may come in any order. A failed episode has no steps, and is not kept."""
        if self.is_fixed or self.is_reached or not len(rows):
            return
        waiting = np.concatenate([self._waiting, _counts(rows)])
        waiting = waiting[np.argsort(waiting[:, 0], kind="stable")]
        in_turn = np.count_nonzero(waiting[:, 0] == self._counted + np.arange(len(waiting)))
        self._waiting = waiting[in_turn:]
        if not in_turn:
            return
        totals = self._totals + np.cumsum(waiting[:in_turn, 1:], axis=0)
        for place, goal in self._goals.items():
            if totals[-1, place] >= goal:
                self.limit = min(self.limit, self._counted + int(np.searchsorted(totals[:, place], goal)) + 1)
        self._counted, self._totals = self._counted + int(in_turn), totals[-1]

    def decided(self) -> int:
        """Below this number, every episode is known to be wanted or not."""
        if self.is_fixed or self.is_reached:
            return MAX_EPISODES
        return self._counted

    def estimate(self, trial: pa.Table | None = None) -> int:
        """How many episodes it will take in all, going by those that are finished, and the rows of a trial."""
        if self.is_fixed or self.is_reached:
            return self.limit
        others = self._waiting
        if trial is not None:
            others = np.concatenate([others, _counts(trial)])
        seen, totals = self._counted + len(others), self._totals + others[:, 1:].sum(axis=0)
        guesses = [self.limit]
        for place, goal in self._goals.items():
            if totals[place]:
                guesses.append(math.ceil(goal * seen / int(totals[place])))
            elif _UNITS[place] == "steps":
                guesses.append(2 * seen + 1)
            else:
                guesses.append(max(goal, 2 * seen))
        return max(min(guesses), self._counted + 1)


def _counts(rows: pa.Table) -> Array:
    is_kept = pc.invert(pc.is_in(rows["state"], pa.array([FILTERED, *UNSETTLED])))
    columns = (rows["position"], rows["num_steps"].fill_null(0), is_kept.cast(pa.int64()))
    return np.stack([column.to_numpy() for column in columns], axis=1)
