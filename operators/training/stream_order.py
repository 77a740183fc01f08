"""The order of a stream's epoch, which follows from its settings alone.

Samples are cut into blocks of neighbours, each of which is one read. The blocks are shuffled and shared out to ranks,
and a rank's batches to its workers. A worker then shuffles the samples of a pool of blocks at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..corpus.reading.flat_index import FlatIndex
from ..model.columns import Array

_BLOCKS_PER_POOL = 128
_FIRST_POOL_CUTS = (16, 8, 4, 2)  # A 16th comes first, and each later piece doubles what has come.


@dataclass(frozen=True)
class Settings:
    """All that decides a stream's order, besides the epoch. Its fields are saved in the stream's state."""

    samples: int
    batch_size: int
    pool_size: int  # Samples.
    seed: int
    shuffle: bool
    drop_last: bool
    weights: Mapping[str, float] | None
    rank: int
    world_size: int
    starts_small: bool = False  # The first pool comes in pieces, so that the first batch waits for few shards.

    @property
    def share(self) -> range:
        """This rank's part of the epoch."""
        if self.drop_last:
            size = self.samples // self.world_size // self.batch_size * self.batch_size
            return range(self.rank * size, (self.rank + 1) * size)
        return range(self.samples * self.rank // self.world_size, self.samples * (self.rank + 1) // self.world_size)

    @property
    def batches(self) -> int:
        """How many this rank has. All have as many if they can, as a rank with one more would wait forever."""
        longest = -(-self.samples // self.world_size)
        if self.drop_last:
            longest = len(self.share)
        return min(-(-longest // self.batch_size), len(self.share))

    def sizes(self, batches: Array) -> Array:
        """Each batch's samples. It is full except at the end, where a rank with one fewer may cut a batch in two."""

        def start(batch: Array) -> Array:
            return np.where(
                batch < self.batches,
                np.minimum(batch * self.batch_size, len(self.share) - (self.batches - batch)),
                len(self.share),
            )

        sizes: Array = start(batches + 1) - start(batches)
        return sizes


@dataclass(frozen=True)
class WeightedGroup:
    """Some runs of samples, and their share of the epoch."""

    starts: Array
    counts: Array
    weight: float


class EpochOrder:
    """The numbers of the samples in each batch of one epoch."""

    def __init__(self, settings: Settings, epoch: int, sources: Sequence[WeightedGroup]) -> None:
        self._settings, self._epoch = settings, epoch
        # Blocks count in the samples of one source after another.
        self._run_starts = np.concatenate([source.starts for source in sources])
        self._by_source = FlatIndex(np.concatenate([source.counts for source in sources]))
        bounds = self._by_source.starts[np.cumsum([0, *(len(source.counts) for source in sources)])]
        shares = np.cumsum([0, *(source.weight for source in sources)])
        amounts = np.diff(np.rint(shares / shares[-1] * settings.samples).astype(np.int64))
        rng = np.random.default_rng([settings.seed, epoch])
        drawn = [
            self._blocks(rng, *span, amount) for span, amount in zip(pairwise(bounds), amounts, strict=True) if amount
        ]
        starts, sizes, moments = map(np.concatenate, zip(*drawn, strict=True))
        order = np.argsort(moments, kind="stable")
        self._block_starts, self._blocks_index = starts[order], FlatIndex(sizes[order])

    def _blocks(self, rng: np.random.Generator, low: int, high: int, amount: int) -> tuple[Array, Array, Array]:
        """Blocks with `amount` samples in all, and how far through the epoch each comes.

        No sample comes again before all have come. Blocks are cut elsewhere each time, so that neighbours part.
        """
        settings = self._settings
        passes = -(-amount // (high - low))
        size = min(max(1, settings.pool_size // _BLOCKS_PER_POOL), high - low)
        shifts = rng.integers(size, size=(passes, 1))
        if not settings.shuffle:
            shifts[:] = 0
        cuts = np.clip(low - shifts + size * np.arange(-(-(high - low) // size) + 2), low, high)
        order = np.tile(np.arange(cuts.shape[1] - 1), (passes, 1))
        if settings.shuffle:
            order = rng.permuted(order, axis=1)
        starts, sizes = (np.take_along_axis(each, order, 1).ravel() for each in (cuts, np.diff(cuts)))
        sizes = np.diff(np.minimum(np.cumsum(sizes), amount), prepend=0)
        return starts, sizes, (np.cumsum(sizes) - sizes / 2) / amount

    def pools(self, first_batch: int, workers: int) -> Iterator[list[Array]]:
        """The samples of every `workers`-th batch from `first_batch` on, a pool of batches at a time."""
        settings = self._settings
        lane = first_batch % workers
        batches = range(lane, settings.batches, workers)
        # A worker's samples lie side by side, after those of the workers before it.
        position = settings.share.start + sum(self._count(range(n, settings.batches, workers)) for n in range(lane))
        count = -(-len(batches) // max(1, settings.pool_size // settings.batch_size))
        ends = [len(batches) * (number + 1) // count for number in range(count)]
        if settings.starts_small and ends:
            ends = sorted({*ends, *(ends[0] // cut for cut in _FIRST_POOL_CUTS)} - {0})
        for first, end in pairwise([0, *ends]):
            pool = batches[first:end]
            start = position
            position += self._count(pool)
            if pool[-1] >= first_batch:
                samples = self._samples(np.arange(start, position))
                if settings.shuffle:
                    np.random.default_rng([settings.seed, self._epoch, start, 1]).shuffle(samples)
                cuts = np.cumsum(settings.sizes(np.array(pool)))[:-1]
                yield np.split(samples, cuts)[max(0, first_batch - pool[0]) // workers :]

    def _count(self, batches: range) -> int:
        """The samples in these batches. Only a rank's last two can be short."""
        tail = np.array(batches[-2:], np.int64)
        return (len(batches) - len(tail)) * self._settings.batch_size + int(self._settings.sizes(tail).sum())

    def _samples(self, positions: Array) -> Array:
        blocks, within = self._blocks_index.places_and_offsets(positions)
        runs, offsets = self._by_source.places_and_offsets(self._block_starts[blocks] + within)
        samples: Array = self._run_starts[runs] + offsets
        return samples
