"""Discounted sums of rewards, for many steps at once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...model.columns import Array
from ..gathering.kept_rows import Spans


def discounted_sums(rewards: Array, counts: Array, gamma: float) -> Array:
    """The sum of each line of rewards, over those that `counts` marks. Whole numbers become floats."""
    weights = counts * gamma ** np.arange(counts.shape[1])
    sums: Array = np.einsum("bn,bn...->b...", weights, rewards).astype(np.result_type(rewards, np.float32))
    return sums


def returns_to_go(
    rewards: Callable[[Array, Array], Array], num_steps: Array, gamma: float, places: Array, rows: Array
) -> Array:
    """For each of these steps, the discounted sum of its reward and all later ones of its episode."""
    if not len(places):
        return rewards(places, rows)
    episodes, which = np.unique(places, return_inverse=True)
    totals = num_steps[episodes]
    rows = np.minimum(rows, totals[which] - 1)  # A column of rewards may have a final row, which is no step's.
    firsts = totals.copy()
    np.minimum.at(firsts, which, rows)
    counts = totals - firsts
    ((all_places, all_rows),) = Spans(episodes, firsts, totals).rows(int(counts.sum()))
    sums = rewards(all_places, all_rows).astype(np.float64)
    left = num_steps[all_places] - all_rows
    # Each pass doubles the steps that a sum covers. Dividing a running total by powers of gamma would overflow.
    span = 1
    while span < counts.max():
        longer = np.flatnonzero(left > span)
        sums[longer] += gamma**span * sums[longer + span]
        span *= 2
    found: Array = sums[(np.cumsum(counts) - counts - firsts)[which] + rows]
    return found
