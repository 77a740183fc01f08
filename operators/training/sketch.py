"""Quantiles of many columns of numbers at once, in bounded memory and with a known error."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..model.columns import Array

_VALUES_PER_LEVEL = 2**20
_SHORTEST_LEVEL, _LONGEST_LEVEL = 1024, 65_536


class Sketch:
    """A weighted sample of some lines of numbers, from which their quantiles can be read.

    A value at level h stands for 2^h values. A full level is sorted, and every second value moves up. That moves no
    rank by more than 2^h, and `rank_error` is the sum of those moves: a bound, not an estimate.
    """

    def __init__(self, width: int) -> None:
        self.rank_error = 0
        self._width = width
        self._capacity = min(max(_VALUES_PER_LEVEL // max(1, width), _SHORTEST_LEVEL), _LONGEST_LEVEL)
        self._levels: list[list[Array]] = []
        self._offsets: list[int] = []

    def add(self, values: Array, level: int = 0) -> None:
        """Take over an array of `width` lines. NaN stands for no value."""
        while len(self._levels) <= level:
            self._levels.append([])
            self._offsets.append(0)
        blocks = self._levels[level]
        blocks.append(values)
        length = sum(block.shape[1] for block in blocks)
        if length <= self._capacity:
            if len(blocks) > 64:
                blocks[:] = [np.concatenate(blocks, axis=1)]
            return
        ordered = np.concatenate(blocks, axis=1)
        ordered.sort(axis=1)
        even = length - length % 2
        blocks[:] = [ordered[:, even:].copy()]
        self._offsets[level] ^= 1  # Alternating makes the moves cancel, so the real error is far below the bound.
        self.rank_error += 1 << level
        self.add(ordered[:, self._offsets[level] : even : 2].copy(), level + 1)

    def merge(self, other: Sketch) -> None:
        self.rank_error += other.rank_error
        for level, blocks in enumerate(other._levels):
            for block in blocks:
                self.add(block, level)

    def weighted(self, line: int) -> tuple[Array, Array]:
        """The ascending values kept of one line, and how many each stands for."""
        blocks = [(block[line], 1 << level) for level, each in enumerate(self._levels) for block in each]
        values = np.concatenate([np.empty(0), *(block for block, _ in blocks)])
        weights = np.repeat([weight for _, weight in blocks], [len(block) for block, _ in blocks])
        order = np.argsort(values)
        return values[order], weights[order]


def weighted_quantiles(values: Array, weights: Array, count: int, fractions: Sequence[float]) -> Array:
    """Quantiles of the first `count` values that ascending `values` stand for, interpolated as NumPy does."""
    ranks = np.asarray(fractions, float) * (count - 1)
    ends = np.cumsum(weights)
    below, above = (values[ends.searchsorted(rounded(ranks), "right")] for rounded in (np.floor, np.ceil))
    quantiles: Array = below + (above - below) * (ranks - np.floor(ranks))
    return quantiles
