"""Samples as a map-style dataset, which a PyTorch `DataLoader` takes as it is."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..corpus.files.held_bytes import HeldBytes
from ..corpus.reading.flat_index import StepIndex
from ..corpus.writing.replacement import unfinished_note
from ..errors import UsageError
from ..model.columns import Array
from ..model.schema import ColumnType
from .normalizer import Normalizer
from .samples import SampleBatch, Samples
from .stream import Stream

Transform: TypeAlias = Callable[[dict[str, Any]], Any]

_SAMPLES_AT_ONCE = 32


class SampleDataset:
    """Samples by index. An int gives one, as a dict of arrays; any other index a batch, stacked along a first axis."""

    def __init__(
        self, samples: Samples, normalizer: Normalizer | None, channels_first: bool, transform: Transform | None
    ) -> None:
        if not isinstance(normalizer, Normalizer | None):
            raise UsageError(f"Expected a normalizer from `corpus.normalizer(…)`, found {normalizer!r:.80}.")
        if not (transform is None or callable(transform)):
            raise UsageError(f"Expected a function of one sample as the transform, found {transform!r:.80}.")
        self._samples, self._transform = samples, transform
        self._normalizer = dict(normalizer or {})
        self._channels_first = channels_first
        scaled = [name for name in samples.readers if name in self._normalizer]
        if self._normalizer and samples.readers and not scaled:
            raise UsageError(
                f"The normalizer is for {', '.join(self._normalizer)}, and would change none of the columns read: "
                f"{', '.join(samples.readers)}. Fit it to this data, or leave it out."
            )
        for name in scaled:
            self._normalizer[name].check(name, samples.readers[name].type.shape)
        selection = samples.placements.selection
        note = unfinished_note(selection.index, selection.rows())
        if note:
            warnings.warn(note, stacklevel=3)
        self._brightness = {
            name
            for name, type in self.columns.items()
            if channels_first and samples.placements.holds_brightness(name, type)
        }

    def __repr__(self) -> str:
        return f"<{len(self):,} {self._samples.index.noun}s of {', '.join(self.columns) or 'no columns'}>"

    @property
    def columns(self) -> dict[str, ColumnType]:
        """The columns that are read, with their stored types."""
        return {name: reader.type for name, reader in self._samples.readers.items()}

    def __len__(self) -> int:
        return len(self._samples.index)

    def __getitem__(self, index: StepIndex) -> Any:
        numbers = self._samples.index.numbers(index)
        if numbers.ndim > 1:
            raise IndexError(f"Expected an index with one axis, found shape {numbers.shape}.")
        if numbers.ndim:
            return self._batch(numbers)
        return self._separate(numbers.reshape(1))[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """PyTorch's batched fetch."""
        return self._separate(self._samples.index.numbers(list(indices)))

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _SAMPLES_AT_ONCE):
            yield from self._separate(np.arange(start, min(start + _SAMPLES_AT_ONCE, len(self))))

    def locate(self, index: StepIndex) -> tuple[Array, Array]:
        """Where samples come from: each one's episode, as a place in the corpus, and the step at which it starts.

        A window that is padded in front starts below zero.
        """
        return self._samples.origin(self._samples.index.numbers(index))

    def stream(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        epoch: int = 0,
        start: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        weights: Mapping[str, float] | None = None,
        buffer: int | str = "128MB",
        rank: int | None = None,
        world_size: int | None = None,
        worker: int | None = None,
        num_workers: int | None = None,
    ) -> Stream:
        """An epoch of batches, fetched ahead in large reads.

        Args:
            start: How many of this rank's batches to pass over, to resume in mid-epoch.
            weights: Each dataset's share of the samples, by name. By default every sample comes once.
            buffer: The stored bytes that are shuffled together. Each worker holds up to twice this.
            rank: With `world_size`, this process's part of the epoch. By default torch.distributed's, if it is in use.
            worker: With `num_workers`, a part of the rank's batches. By default the DataLoader worker's.
        """
        return Stream(
            self._samples,
            self._batch,
            batch_size=batch_size,
            seed=seed,
            epoch=epoch,
            start=start,
            shuffle=shuffle,
            drop_last=drop_last,
            weights=weights,
            buffer=buffer,
            rank=(rank, world_size),
            worker=(worker, num_workers),
        )

    def _batch(self, numbers: Array, held: HeldBytes | None = None) -> Any:
        if self._transform is None or not len(numbers):
            return self._samples.read(numbers, held, self._prepare)
        return _stack(self._separate(numbers, held))

    def _separate(self, numbers: Array, held: HeldBytes | None = None) -> list[Any]:
        batch = self._samples.read(numbers, held, self._prepare)
        samples: list[SampleBatch] = [dict(zip(batch, each, strict=True)) for each in zip(*batch.values(), strict=True)]
        if self._transform is None:
            return samples
        return list(map(self._transform, samples))

    def _prepare(self, name: str, values: Array) -> Array:
        if name in self._normalizer:
            values = self._normalizer[name].normalize(values)
        if not self._channels_first:
            return values
        type = self._samples.readers[name].type
        if not type.is_picture:
            return values
        if len(type.shape or ()) == 3:
            moved = np.moveaxis(values, -1, -3)
        else:
            moved = values[..., None, :, :]
        moved = moved.copy(order="C")  # Before widening, while there are fewest bytes to move.
        if values.dtype == np.uint8 and name in self._brightness:
            scaled: Array = np.divide(moved, 255, dtype=np.float32)
            return scaled
        return moved.astype(np.float32, copy=False)


def _stack(samples: Sequence[Any]) -> Any:
    """A batch of whatever a transform returned. What is not arrays of one shape stays a list."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: _stack([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(_stack, zip(*samples, strict=True)))
    if isinstance(first, int | float) or hasattr(first, "__array__"):
        arrays = list(map(np.asanyarray, samples))
        if len({array.shape for array in arrays}) == 1:
            if any(map(np.ma.isMaskedArray, arrays)):
                return np.ma.stack(arrays)
            return np.stack(arrays)
    return list(samples)
