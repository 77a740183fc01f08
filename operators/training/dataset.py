"""Samples as a map-style dataset, which a PyTorch `DataLoader` takes as it is."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np

from ..corpus.index.datasets import UNFINISHED
from ..corpus.reading.flat_index import StepIndex
from ..corpus.reading.placements import Placements
from ..corpus.reading.selection import Selection
from ..corpus.writing.replacement import unfinished_note
from ..errors import UsageError
from ..model.columns import Array
from ..model.schema import ColumnType, is_under
from .collation import collatable, separated, stacked, with_presence, without_gaps
from .normalizer import Normalizer
from .sampling.fields import METADATA
from .sampling.samples import SampleBatch, Samples, Seed
from .stream import Stream, Streamable

Transform: TypeAlias = Callable[[dict[str, Any]], Any]

_SAMPLES_AT_ONCE = 32
_LEDGER_ROWS_PER_RECORD = 10_000  # Reading so many takes about as long as reading one dataset's record.


class Readable(Streamable, Protocol):
    """Samples that can also be read in any order."""

    @property
    def types(self) -> Mapping[str, ColumnType]: ...

    def numbers(self, index: StepIndex) -> Array: ...

    def read(self, numbers: Array, seed: Seed = None) -> SampleBatch: ...


S = TypeVar("S", bound=Readable)


class IndexedDataset(Generic[S]):
    """Samples by index. An int gives one, as a dict of arrays; any other index a batch, stacked along a first axis."""

    def __init__(
        self,
        samples: S,
        transform: Transform | None,
        batch_transform: Transform | None,
        fields: Sequence[str],
        with_gaps: Sequence[str] = (),
        weights: Mapping[str, float] | None = None,
    ) -> None:
        """`with_gaps` are the keys whose arrays may be masked, and `weights` those of a stream that states none."""
        if not (transform is None or callable(transform)):
            raise UsageError(f"Expected a function of one sample as the transform, found {transform!r:.80}.")
        if not (batch_transform is None or callable(batch_transform)):
            raise UsageError(f"Expected a function of one batch as batch_transform, found {batch_transform!r:.80}.")
        self._samples, self._weights = samples, weights
        self._transform, self._batch_transform = transform, batch_transform
        self._with_gaps = [*with_gaps, *(name for name in fields if name.startswith(METADATA + "/"))]
        has_text = not all(type.is_fixed_size for type in samples.types.values())
        has_metadata = any(is_under(name, METADATA) for name in fields)
        self._collates_as_it_is = not (self._with_gaps or has_text or has_metadata)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: StepIndex) -> Any:
        numbers = self._samples.numbers(index)
        if numbers.ndim > 1:
            raise IndexError(f"Expected an index with one axis, found shape {numbers.shape}.")
        if numbers.ndim:
            return self._finish(self._samples.read(numbers), len(numbers))
        return self._separate(numbers.reshape(1))[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """PyTorch's batched fetch, whose samples its default collation takes: gaps are told by `present/<key>`."""
        numbers = self._samples.numbers(list(indices))
        if self._collates_as_it_is:
            return self._separate(numbers)
        batch = self._transform_batch(self._samples.read(numbers))
        if isinstance(batch, dict):
            batch = with_presence(batch, self._with_gaps)
            if self._transform is None:  # Now, while a gap among single numbers still has their type.
                batch = {key: without_gaps(values) for key, values in batch.items()}
        return list(collatable(self._transform_samples(batch, len(numbers))))

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _SAMPLES_AT_ONCE):
            yield from self._separate(np.arange(start, min(start + _SAMPLES_AT_ONCE, len(self))))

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
            weights: Each dataset's share of the samples, by name. By default every sample comes once, unless the
                parts of a mix have weights.
            buffer: The stored bytes that are shuffled together. Each worker holds up to twice this.
            rank: With `world_size`, this process's part of the epoch. By default torch.distributed's, if it is in use.
            worker: With `num_workers`, a part of the rank's batches. By default the DataLoader worker's.
        """
        if weights is None:
            weights = self._weights
        return Stream(
            self._samples,
            self._finish,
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

    def _finish(self, batch: SampleBatch, count: int) -> Any:
        transformed = self._transform_batch(batch)
        if self._transform is None or not count:
            return transformed
        return stacked(self._transform_samples(transformed, count))

    def _separate(self, numbers: Array) -> list[Any]:
        return self._transform_samples(self._transform_batch(self._samples.read(numbers)), len(numbers))

    def _transform_batch(self, batch: SampleBatch) -> Any:
        if self._batch_transform is None:
            return batch
        return self._batch_transform(batch)

    def _transform_samples(self, batch: Any, count: int) -> list[Any]:
        if self._transform is None:
            return list(separated(batch, count))
        return list(map(self._transform, separated(batch, count)))


class SampleDataset(IndexedDataset[Samples]):
    """Windows or transitions of one corpus. An int gives a sample, and any other index a batch."""

    def __init__(
        self,
        selection: Selection,
        refreshed: Callable[[Selection], Selection],
        make: Callable[[Selection], Samples],
        normalizer: Normalizer | None,
        channels_first: bool,
        transform: Transform | None,
        batch_transform: Transform | None = None,
    ) -> None:
        self._refreshed = refreshed
        self._recipe = make, normalizer, channels_first, transform, batch_transform
        samples = make(selection)
        samples.prepare = _Preparation(samples, normalizer, channels_first)
        note = unfinished_conversion(samples.placements)
        if note:
            warnings.warn(note, stacklevel=3)
        columns = {key: name for key, name in samples.keys().items() if name and name in samples.types}
        with_gaps = [key for key, name in columns.items() if samples.placements.holding(name).has_gaps]
        super().__init__(samples, transform, batch_transform, samples.fields.names, with_gaps)

    def __repr__(self) -> str:
        return f"<{len(self):,} {self._samples.numbering.noun}s of {', '.join(self.columns) or 'no columns'}>"

    @property
    def columns(self) -> dict[str, ColumnType]:
        """The columns that are read, with their stored types."""
        return dict(self._samples.types)

    def refresh(self) -> SampleDataset:
        """The same samples of the corpus's newest snapshot. What this dataset has decoded is not decoded again."""
        earlier = self._samples.placements.given
        selection = self._refreshed(earlier)
        if selection is earlier:
            return self
        dataset = SampleDataset(selection, self._refreshed, *self._recipe)
        dataset._samples.take_over(self._samples)
        return dataset

    def locate(self, index: StepIndex) -> tuple[Array, Array]:
        """Where samples come from: each one's episode, as a place in the corpus, and the step at which it starts.

        A window that is padded in front starts below zero.
        """
        return self._samples.origin(self._samples.numbers(index))


def unfinished_conversion(placements: Placements) -> str | None:
    index = placements.given.index
    if len(placements) > _LEDGER_ROWS_PER_RECORD * len(placements.datasets):
        records = index.store.map(lambda id: index.datasets[id].record(index.store), placements.datasets)
        if not any(UNFINISHED in record.settings for record in records):
            return None
    return unfinished_note(index, placements.selection.rows(("dataset", "state", "source_version")))


class _Preparation:
    """What is done to a column's values as they are read: normalising, then moving pictures' channels first."""

    def __init__(self, samples: Samples, normalizer: Normalizer | None, channels_first: bool) -> None:
        if not isinstance(normalizer, Normalizer | None):
            raise UsageError(f"Expected a normalizer from `corpus.normalizer(…)`, found {normalizer!r:.80}.")
        self._types = types = samples.types
        self._normalizer = dict(normalizer or {})
        self._channels_first = channels_first
        scaled = [name for name in types if name in self._normalizer]
        if self._normalizer and types and not scaled:
            raise UsageError(
                f"The normalizer is for {', '.join(self._normalizer)}, and would change none of the columns read: "
                f"{', '.join(types)}. Fit it to this data, or leave it out."
            )
        for name in scaled:
            self._normalizer[name].check(name, types[name].shape)
        self._brightness = {
            name for name, type in types.items() if channels_first and samples.placements.holds_brightness(name, type)
        }

    def __call__(self, name: str, values: Array) -> Array:
        if name in self._normalizer:
            values = self._normalizer[name].normalize(values)
        if not self._channels_first:
            return values
        type = self._types[name]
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
