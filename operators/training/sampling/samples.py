"""What every kind of sample shares: numbered samples of a selection, read a batch or a stream's pool at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...corpus.reading.flat_index import StepIndex
from ...corpus.reading.numbering import Numbering
from ...corpus.reading.placements import Placements
from ...logs import logger_for
from ...model.columns import Array
from ...model.schema import ColumnType, is_under
from ...options import ColumnPatterns
from ..gathering import gatherer
from ..gathering.gatherer import Gatherer, Needs, can_be_kept, spans_of
from ..gathering.kept_rows import Spans
from .fields import Fields

SampleBatch: TypeAlias = dict[str, Any]
Prepare: TypeAlias = Callable[[str, Array], Array]  # Changes a column's values, once they are read.
Seed: TypeAlias = Sequence[int] | None  # For what a batch draws at random. None takes NumPy's global state.
ReadBatch: TypeAlias = Callable[[Array, Seed], SampleBatch]

TO_THE_END = 2**40  # A reach beyond any episode.
_MOST_EPISODES_TO_SHARE = 2**18  # A stream of more keeps nothing from one pool to the next.
_SCATTERED = 64  # Episodes in one batch.

logger = logger_for(__name__)


class Starts(NamedTuple):
    """The samples of a batch: each one's episode, as a place in the gatherer, and the step at which it starts."""

    places: Array
    steps: Array


def _unchanged(name: str, values: Array) -> Array:
    return values


def default_columns(placements: Placements) -> list[str]:
    """The numeric columns, and the actions whatever they are: a sample without them would be of no use."""
    numeric = set(placements.numeric())
    return [name for name in placements.matching(None) if name in numeric or is_under(name, "action")]


class Samples(ABC):
    """Numbered samples, each of which is some rows of one episode. It pickles as the recipe that it is.

    A kind of sample says which rows it may read, in `reach`, and makes a batch of them, in `arrange`.
    """

    placements: Placements
    types: Mapping[str, ColumnType]

    def __init__(
        self,
        placements: Placements,
        types: Mapping[str, ColumnType],
        numbering: Numbering,
        reach: Mapping[str, tuple[int, int]],
        fields: ColumnPatterns = None,
    ) -> None:
        """`reach` has each column's lowest and highest row, counted from a sample's start."""
        self.placements, self.types, self.numbering = placements, types, numbering
        self.prepare: Prepare = _unchanged
        self._reach = reach
        self.fields = Fields(fields, self.keys())
        self._has_advised = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_whole"}

    def __len__(self) -> int:
        return len(self.numbering)

    def numbers(self, index: StepIndex) -> Array:
        return self.numbering.numbers(index)

    @abstractmethod
    def arrange(self, source: Gatherer, starts: Starts, seed: Seed) -> SampleBatch:
        """A batch. Values go through `prepare`."""

    def keys(self) -> Mapping[str, str | None]:
        """What a batch has besides its fields, each with the column whose rows it holds, if there is one."""
        return {name: name for name in self.types}

    def first_steps(self, offsets: Array) -> Array:
        """The step at which an episode's sample starts, given which of its samples it is."""
        return offsets

    def origin(self, numbers: Array) -> tuple[Array, Array]:
        """Each sample's episode, as a place in the selection that the user gave, and the step that it starts at."""
        places, offsets = self.numbering.locate(numbers)
        return places, self.first_steps(offsets)

    @cached_property
    def _whole(self) -> Gatherer:
        return Gatherer(self.placements, self.types)

    def take_over(self, earlier: Samples) -> None:
        """Keep what the same samples of another snapshot have decoded."""
        if "_whole" in vars(earlier):
            self._whole.take_over(earlier._whole)

    def read(self, numbers: Array, seed: Seed = None) -> SampleBatch:
        """A batch of any samples. From a bucket, what it needs is first fetched all at once."""
        source, index = self._whole, self.numbering.flat
        places, offsets = index.places_and_offsets(numbers)
        if source.too_large and not self._has_advised:
            self._advise(source, places)
        if self.is_local or not len(numbers):
            return self._batch(source, places, offsets, seed)
        runs, _ = spans_of(*index.places_and_offsets(np.sort(numbers)))
        with source.holding(source.fetch(self._needs(runs))):
            return self._batch(source, places, offsets, seed)

    def _advise(self, source: Gatherer, places: Array) -> None:
        if np.count_nonzero(np.abs(np.diff(places)) > 1) >= _SCATTERED:
            self._has_advised = True
            logger.warning(
                "%s cannot stay decoded within 256 MiB, so random batches are slow. Use `.stream(…)`, or call "
                "`corpus.load()` first.",
                ", ".join(source.too_large),
            )

    def _batch(self, source: Gatherer, places: Array, offsets: Array, seed: Seed) -> SampleBatch:
        starts = Starts(places, self.first_steps(offsets))
        batch = self.arrange(source, starts, seed)
        if self.fields.names:
            batch |= self.fields.read(source, *starts)
        return batch

    def _needs(self, runs: Spans) -> Needs:
        """The rows for runs of episodes' samples."""
        firsts, lasts = self.first_steps(runs.starts), self.first_steps(runs.stops - 1)
        by_reach = {
            (low, high): Spans(runs.places, firsts + low, lasts + high + 1) for low, high in set(self._reach.values())
        }
        return {name: by_reach[reach] for name, reach in self._reach.items()}

    # The rest is what a stream asks for.

    @cached_property
    def is_local(self) -> bool:
        return self.placements.store.root.is_local

    @property
    def episodes(self) -> int:
        return self.numbering.episodes

    def pool(self, numbers: Array, buffer: int) -> ReadBatch:
        """Fetch and decode what many samples need, each row group once, and return what reads batches of them."""
        numbers = np.sort(numbers)
        if self._keeps_all():
            runs, firsts = spans_of(*self.numbering.flat.places_and_offsets(numbers))
            source, needs = self._whole, self._needs(runs)
        else:
            runs, firsts = spans_of(*self.numbering.locate(numbers))
            placements = self.placements.within(runs.places)  # An episode has a place there for each of its runs.
            runs = runs._replace(places=np.arange(len(firsts)))
            needs = self._needs(runs)
            source = Gatherer(placements, self.types, max(2 * buffer, gatherer.DECODED_BYTES), needs)
        held = source.fetch(needs)
        lowest = numbers[firsts]
        zeroth = lowest - runs.starts  # The number of the first sample of each run's episode.

        def read(numbers: Array, seed: Seed) -> SampleBatch:
            run = lowest.searchsorted(numbers, "right") - 1
            with source.holding(held):
                return self._batch(source, runs.places.take(run), numbers - zeroth.take(run), seed)

        return read

    def _keeps_all(self) -> bool:
        """Whether all that can stay decoded will, so that later pools and epochs find it."""
        placements, numbering = self.placements, self.numbering
        names = [name for name, type in self.types.items() if can_be_kept(placements, name, type)]
        row_bytes = sum(self.types[name].row_bytes for name in names if name not in placements.store.loaded)
        if names and not row_bytes:
            return True
        fits = row_bytes * (numbering.steps + numbering.episodes) <= gatherer.DECODED_BYTES
        return fits and numbering.episodes <= _MOST_EPISODES_TO_SHARE

    def bytes_each(self) -> float:
        """The memory that a sample takes while it waits to be read: encoded, or decoded for a small column."""
        steps, per_step = self.numbering.steps, []
        for name, type in self.types.items():
            holding = self.placements.holding(name)
            if holding.is_small:
                per_step.append(float(type.row_bytes))
            else:
                per_step.append(holding.stored_bytes / max(1, steps))
        return steps / max(1, len(self)) * sum(per_step)

    def fingerprint(self) -> str:
        return self.numbering.fingerprint

    def groups(self) -> dict[str, tuple[Array, Array]]:
        """For each dataset that has samples, where each run of them starts, and how many it has."""
        names = self.placements.dataset_names
        return {names[id]: runs for id, runs in self.numbering.by_dataset.items() if runs[1].any()}
