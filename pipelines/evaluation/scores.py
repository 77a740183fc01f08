"""Success and return of groups of episodes, as running sums with 95% intervals."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...operators.corpus.index.schemas import FAILED, FILTERED
from ...operators.model.columns import Array
from ..reports.looking import Scores

_Z = 1.959963984540054
_T_OF_FEW = {1: 12.706205, 2: 4.302653, 3: 3.182446, 4: 2.776445, 5: 2.570582, 6: 2.446912}


@dataclass
class ScoreSums:
    episodes: int = 0
    filtered: int = 0
    failed: int = 0
    labelled: int = 0
    successes: int = 0
    non_finite: int = 0  # Returns that are left out.
    returns: int = 0
    mean: float = 0.0
    squares: float = 0.0  # Of the returns' distances from their mean.

    def merge(self, other: ScoreSums) -> None:
        self.episodes += other.episodes
        self.filtered += other.filtered
        self.failed += other.failed
        self.labelled += other.labelled
        self.successes += other.successes
        self.non_finite += other.non_finite
        if other.returns:
            share, distance = other.returns / (self.returns + other.returns), other.mean - self.mean
            self.squares += other.squares + self.returns * share * distance * distance
            self.mean += share * distance
            self.returns += other.returns

    def scores(self) -> Scores:
        scores: Scores = {
            "episodes": self.episodes,
            "filtered": self.filtered,
            "failed": self.failed,
            "labelled": self.labelled,
            "successes": self.successes,
            "success_rate": None,
            "success_interval": None,
            "mean_return": None,
            "return_interval": None,
        }
        if self.labelled:
            scores["success_rate"] = self.successes / self.labelled
            scores["success_interval"] = _wilson(self.successes, self.labelled)
        if self.returns:
            scores["mean_return"] = self.mean
        if self.returns > 1:
            half = _student(self.returns - 1) * math.sqrt(self.squares / (self.returns - 1) / self.returns)
            scores["return_interval"] = [self.mean - half, self.mean + half]
        return scores


def sums_by_group(rows: pa.Table, groups: Array) -> Iterator[ScoreSums]:
    """The sums of ledger rows for each group. The groups are numbered from 0 without gaps."""
    size = int(groups.max()) + 1

    def count(chosen: Array) -> Array:
        return np.bincount(groups[chosen], minlength=size)

    def total(chosen: Array, values: Array) -> Array:
        return np.bincount(groups[chosen], values[chosen], size)

    played = np.asarray(pc.not_equal(rows["state"], FAILED))
    returns = np.asarray(rows["total_reward"])
    finite = played & np.isfinite(returns)
    means = total(finite, returns) / np.maximum(count(finite), 1)
    columns = (
        count(played),
        count(np.asarray(pc.equal(rows["state"], FILTERED))),
        count(~played),
        count(played & np.asarray(rows["success"].is_valid())),
        count(played & np.asarray(rows["success"].fill_null(False))),
        count(played & ~finite & np.asarray(rows["total_reward"].is_valid())),
        count(finite),
        means,
        total(finite, (returns - means[groups]) ** 2),
    )
    for values in zip(*(column.tolist() for column in columns), strict=True):
        yield ScoreSums(*values)


def _wilson(successes: int, trials: int) -> list[float]:
    def lowest(hits: int) -> float:
        spread = _Z * math.sqrt(_Z**2 + 4 * hits * (trials - hits) / trials)
        return 2 * hits**2 / trials / (2 * hits + _Z**2 + spread)  # This form gives exactly 0 for no hits.

    return [lowest(successes), 1 - lowest(trials - successes)]


def _student(freedom: int) -> float:
    """The 97.5% quantile of Student's t, to four decimals, by the Cornish-Fisher expansion."""
    if freedom in _T_OF_FEW:
        return _T_OF_FEW[freedom]
    return _Z + 2.372271 / freedom + 2.822499 / freedom**2 + 2.555850 / freedom**3 + 1.589534 / freedom**4
