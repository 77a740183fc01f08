"""Goals that are chosen after the fact, from what an episode went on to reach."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ...errors import UsageError
from ...model.columns import Array
from .samples import Seed


@dataclass(frozen=True)
class Hindsight:
    """How `transitions` gives goals from later in the same episode.

    Args:
        goals: For each goal's key, the observation column that supplies it. A key that is a column replaces it.
        strategy: `future` draws evenly among the observations after the step, and `final` takes the last.
        share: How many of the samples get such a goal. The others keep the one that was recorded.
        reward: Gives the rewards of those samples, from stacked rows: `reward(achieved, goal)`.
    """

    goals: Mapping[str, str]
    strategy: Literal["future", "final"] = "future"
    share: float = 1.0
    reward: Callable[[Array, Array], ArrayLike] | None = None

    def __post_init__(self) -> None:
        goals = self.goals
        if (
            not isinstance(goals, Mapping)
            or not goals
            or not all(isinstance(n, str) for n in (*goals, *goals.values()))
        ):
            raise UsageError(f"Expected goals such as {{'goal': 'observation/state'}}; found {goals!r:.80}.")
        if self.strategy not in ("future", "final"):
            raise UsageError(f"Expected the strategy future or final, found {self.strategy!r:.80}.")
        if not isinstance(self.share, int | float | np.number) or not 0 <= self.share <= 1:
            raise UsageError(f"Expected a share from 0 to 1, found {self.share!r:.80}.")
        if self.reward is not None and not (callable(self.reward) and len(goals) == 1):
            raise UsageError("Expected reward= as a function of what was achieved and the goal, with one goal only.")


@dataclass(frozen=True)
class Goals:
    """The goals of one batch."""

    rows: Array  # The observation that each is taken from.
    is_new: Array  # False where the recorded goal stays.

    @classmethod
    def draw(cls, hindsight: Hindsight, steps: Array, last_rows: Array, seed: Seed) -> Goals:
        if seed is None:  # A DataLoader seeds the global state anew for each worker and epoch.
            seed = [np.random.randint(2**31)]
        where, whether = np.random.default_rng(seed).random((2, len(steps)))
        rows = last_rows
        if hindsight.strategy == "future":
            rows = last_rows - (where * (last_rows - steps)).astype(np.int64)
        return cls(rows, whether < hindsight.share)

    def replace(self, recorded: Array, new: Array) -> Array:
        """`recorded`, changed in place where the goal is new."""
        recorded[self.is_new] = new[self.is_new]
        return recorded
