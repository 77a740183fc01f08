"""Cutting a job's work into pieces."""

from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike


def cut(costs: ArrayLike, target: float, *, follows: ArrayLike | None = None, early: bool = False) -> list[range]:
    """Runs of adjacent items that cost about `target` each. One ends wherever the total passes a multiple of it.

    Args:
        follows: For each item, whether it has to stay with the one before.
        early: The item that passes a multiple begins the next run, rather than ending its own.
    """
    each = np.asarray(costs)
    totals = np.cumsum(each)
    if not early:
        totals = totals - each
    starts = np.arange(len(each))
    if follows is not None:
        starts = starts[(starts == 0) | ~np.asarray(follows, bool)]
    multiples = np.floor(totals[starts] / target)
    starts = starts[np.diff(multiples, prepend=-1) > 0]
    return [range(start, stop) for start, stop in pairwise([*starts.tolist(), len(each)])]
