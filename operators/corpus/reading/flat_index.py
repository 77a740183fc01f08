"""Steps numbered end to end across episodes, and indexed as NumPy would index them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import SupportsIndex, TypeAlias

import numpy as np

from ...model.columns import Array
from ...model.rows import groups
from .selection import Selection

StepIndex: TypeAlias = SupportsIndex | slice | EllipsisType | Sequence[int] | Sequence[bool] | Array


class FlatIndex:
    """Which episode each item belongs to, given how many each episode has.

    An episode of T steps has T: its final observation is not a step.
    """

    def __init__(self, counts: Array, noun: str = "step") -> None:
        self.counts = counts
        self.starts = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])  # And then the total.
        self.noun = noun

    @classmethod
    def of(cls, selection: Selection) -> FlatIndex:
        return cls(selection.column("num_steps"))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def numbers(self, index: StepIndex) -> Array:
        """The items that `index` names, counted from zero. An int gives an array without axes."""
        total, noun = len(self), self.noun
        if index is Ellipsis:
            return np.arange(total)
        if isinstance(index, slice):
            return np.arange(*index.indices(total))
        numbers = np.asarray(index)
        if numbers.dtype.kind == "b" and numbers.ndim:
            if numbers.shape != (total,):
                raise IndexError(f"A mask needs one value for each of {total:,} {noun}s; found shape {numbers.shape}.")
            return np.flatnonzero(numbers)
        if not numbers.size:
            return numbers.astype(np.int64)
        if isinstance(index, tuple) or not (numbers.dtype.kind in "iu" or type(index) is int):
            raise IndexError(f"Expected an int, a slice, a mask, a list or array of ints, or ...; found {index!r:.80}.")
        lowest, highest = int(numbers.min()), int(numbers.max())
        if lowest < -total or highest >= total:
            missing = lowest if lowest < -total else highest
            raise IndexError(f"There is no {noun} {missing}: there are {total:,}.")
        numbers = numbers.astype(np.int64, copy=False)
        if lowest < 0:
            return np.asarray(numbers % total)
        return numbers

    def places_and_offsets(self, numbers: Array) -> tuple[Array, Array]:
        """For each item, its episode's place in the selection, and its row in that episode."""
        places = self.starts.searchsorted(numbers, "right") - 1
        return places, numbers - self.starts[places]

    def by_episode(self, numbers: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each episode that `numbers` touch: its place, its rows, and where those are in `numbers.ravel()`."""
        places, rows = self.places_and_offsets(numbers.ravel())
        for place, positions in groups(places):
            yield place, rows[positions], positions

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each episode that has some of items `start:stop`: its place, and those rows as a start and a stop."""
        first = int(self.starts.searchsorted(start, "right")) - 1
        end = int(self.starts.searchsorted(stop))
        for place in range(max(first, 0), min(end, len(self.counts))):
            base, count = int(self.starts[place]), int(self.counts[place])
            low, high = max(start - base, 0), min(stop - base, count)
            if low < high:
                yield place, low, high
