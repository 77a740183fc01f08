"""The steps of a selection as one long table."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from ..corpus.reading.flat_index import StepIndex
from ..corpus.reading.numbering import Numbering
from ..corpus.reading.placements import Placements
from ..corpus.reading.selection import Selection
from ..model.episode import nest
from ..options import ColumnPatterns
from .gathering.gatherer import Gatherer
from .sampling.samples import SampleBatch


class Steps:
    """All steps end to end, indexed as a NumPy array: by an int, a slice, a mask, a list or array of ints, or `...`.

    A step is an action with the observation before it, so an episode's final observation is not among them.
    """

    def __init__(self, selection: Selection) -> None:
        self._selection = selection

    def __repr__(self) -> str:
        return f"<Steps: {len(self):,} in {len(self._selection):,} episodes>"

    @cached_property
    def _index(self) -> Numbering:
        return Numbering(self._selection)

    def __len__(self) -> int:
        if self._selection.is_whole:
            return self._selection.index.total("steps")
        return len(self._index)

    def __getitem__(self, index: StepIndex) -> SampleBatch:
        """The columns that the episodes of these steps share, by name."""
        return self._read(None, index)

    def read(self, column: str, index: StepIndex = ...) -> Any:
        """One column at these steps. A prefix gives a dict or tuple."""
        found = self._read(column, index)
        if column in found:
            return found[column]
        return nest({name.removeprefix(column + "/"): values for name, values in found.items()})

    def _read(self, columns: ColumnPatterns, index: StepIndex) -> SampleBatch:
        numbers = self._index.numbers(index)
        places, rows = self._index.locate(numbers.ravel())
        touched = np.unique(places)  # Only the episodes that are read need to agree.
        if not len(places):  # An empty result takes its types from the first.
            touched = self._index.locate(self._index.numbers(slice(1)))[0]
        placements = Placements(self._selection, touched)
        types = placements.chosen(columns, placements.matching(None))
        batch: SampleBatch = Gatherer(placements, types, 0).rows(touched.searchsorted(places), rows)
        for name, values in batch.items():
            shaped = values.reshape((*numbers.shape, *values.shape[1:]))
            batch[name] = shaped.tolist() if types[name].shape is None else shaped[()]
        return batch
