"""Samples numbered end to end across a selection, with nothing held for each episode until it is needed."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from ...model.columns import Array
from ...model.rows import equal_runs, groups
from .flat_index import FlatIndex, StepIndex
from .selection import LedgerSegment, Selection


class Numbering:
    """An episode of T steps has a sample at every `stride`-th of T − `shortfall` starts, if T is `least_steps` or more.

    It keeps a total for each segment of the selection, which mostly follows from the snapshot alone.
    """

    def __init__(
        self,
        selection: Selection,
        noun: str = "step",
        *,
        least_steps: int = 1,
        shortfall: int = 0,
        stride: int = 1,
        one_fewer: Array | None = None,
    ) -> None:
        """`one_fewer` says for each place whether that episode gives up its last start."""
        self.noun, self.least_steps = noun, least_steps
        self._selection, self._shortfall, self._stride, self._one_fewer = selection, shortfall, stride, one_fewer
        segments = selection.segments()
        self._places = [segment.places for segment in segments]
        self._datasets = list(map(_only_dataset, segments))
        tallies = np.array(selection.index.store.map(self._tally, segments), np.int64).reshape(-1, 3)
        self.episodes = int(tallies[:, 0].sum())  # That have `least_steps`.
        self.steps = int(tallies[:, 1].sum())  # Of those.
        self._by_segment = FlatIndex(tallies[:, 2], noun)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("flat", "_of_only_segment")}

    def __len__(self) -> int:
        return len(self._by_segment)

    def numbers(self, index: StepIndex) -> Array:
        """The samples that `index` names, counted from zero. An int gives an array without axes."""
        return self._by_segment.numbers(index)

    def _tally(self, segment: LedgerSegment) -> tuple[int, int, int]:
        """The episodes that take part, their steps, and their samples."""
        if segment.part and "shortest" in segment.part.stats and self._one_fewer is None:
            stats = segment.part.stats
            lengths, episodes = map(np.array, stats["shortest"])
            longer, their_steps = stats["episodes"] - episodes.sum(), stats["steps"] - lengths @ episodes
            if not longer or (self._stride == 1 and lengths[-1] >= max(self.least_steps, self._shortfall)):
                episodes = episodes * (lengths >= self.least_steps)
                samples = self._counts(lengths) @ episodes + their_steps - longer * self._shortfall
                return episodes.sum() + longer, lengths @ episodes + their_steps, samples
        steps, counts = self._load(segment.places)
        takes_part = steps >= self.least_steps
        return takes_part.sum(), steps[takes_part].sum(), counts.sum()

    def _counts(self, steps: Array) -> Array:
        counts: Array = np.maximum((steps - self._shortfall - 1) // self._stride + 1, 0) * (steps >= self.least_steps)
        return counts

    def _load(self, places: slice) -> tuple[Array, Array]:
        """The steps and the samples of each episode of a segment."""
        steps = self._selection.take(places).column("num_steps")
        counts = self._counts(steps)
        if self._one_fewer is not None:
            counts -= self._one_fewer[places]
        return steps, counts

    def _taking_part(self, places: slice) -> Array:
        steps, counts = self._load(places)
        taking_part: Array = counts[steps >= self.least_steps]
        return taking_part

    @cached_property
    def flat(self) -> FlatIndex:
        """All of it at once, for fast look-ups. Its places count only the episodes that have `least_steps`."""
        counts = self._selection.index.store.map(self._taking_part, self._places)
        return FlatIndex(np.concatenate([np.empty(0, np.int64), *counts]), self.noun)

    @cached_property
    def _of_only_segment(self) -> FlatIndex:
        return FlatIndex(self._load(self._places[0])[1])

    def locate(self, numbers: Array) -> tuple[Array, Array]:
        """For each sample, its episode's place in the selection, and which of that episode's samples it is."""
        if len(self._places) == 1:  # It may be of any size, so it is not worked out each time.
            return self._of_only_segment.places_and_offsets(numbers)
        segments, within = self._by_segment.places_and_offsets(numbers.ravel())
        places, offsets = np.empty_like(within), np.empty_like(within)

        def locate_in(group: tuple[int, Array]) -> None:
            segment, positions = group
            index = FlatIndex(self._load(self._places[segment])[1])
            places[positions], offsets[positions] = index.places_and_offsets(within[positions])
            places[positions] += self._places[segment].start

        self._selection.index.store.map(locate_in, groups(segments))
        return places.reshape(numbers.shape), offsets.reshape(numbers.shape)

    @cached_property
    def by_dataset(self) -> dict[int, tuple[Array, Array]]:
        """For each selected dataset, by ascending id, its runs of samples: where each starts, and how many it has."""
        ids, sizes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for places, dataset, total in zip(self._places, self._datasets, self._by_segment.counts, strict=True):
            if dataset is not None:
                ids.append(np.array([dataset]))
                sizes.append(np.array([total]))
                continue
            dataset_of = self._selection.take(places).column("dataset")
            firsts = [start for start, _ in equal_runs(dataset_of)]
            ids.append(dataset_of[firsts])
            sizes.append(np.add.reduceat(self._load(places)[1], firsts))
        index = FlatIndex(np.concatenate(sizes))
        return {id: (index.starts[runs], index.counts[runs]) for id, runs in groups(np.concatenate(ids))}

    @cached_property
    def fingerprint(self) -> str:
        """A checksum of `flat.starts`, taken a segment at a time. Saved states of streams hold it."""
        digest = xxhash.xxh3_64(np.int64(0).tobytes())
        for places, start in zip(self._places, self._by_segment.starts, strict=False):
            digest.update((start + np.cumsum(self._taking_part(places))).tobytes())
        return digest.hexdigest()


def _only_dataset(segment: LedgerSegment) -> int | None:
    if segment.part and segment.part.first[0] == segment.part.last[0]:
        return int(segment.part.first[0])
    return None
