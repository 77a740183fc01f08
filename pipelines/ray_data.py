"""Steps as a Ray Data dataset."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..operators.corpus.reading.numbering import Numbering
from ..operators.corpus.reading.placements import Placements
from ..operators.corpus.reading.selection import Selection
from ..operators.extras import require
from ..operators.model.schema import ColumnType
from ..operators.options import ColumnPatterns
from ..operators.training.gathering.gatherer import Gatherer
from ..operators.training.sampling.samples import SampleBatch
from .runtime import RunOptions, Runtime

if TYPE_CHECKING:
    import ray.data

RayDataset: TypeAlias = "ray.data.Dataset"

_BLOCK_BYTES = 16 * 2**20  # Decoded.


def to_ray(selection: Selection, columns: ColumnPatterns, options: RunOptions) -> RayDataset:
    """A row for each step, with its episode's id in `_episode` and its place there in `_step`."""
    require("pandas", extra="data", purpose="Ray Data")
    placements = Placements.with_steps(selection)
    types = placements.chosen(columns, placements.matching(None))
    selection = selection.unloaded()
    index = Numbering(selection)
    size = max(1, _BLOCK_BYTES // (64 + sum(type.row_bytes for type in types.values())))
    runtime = Runtime("to_ray", options)
    runtime.require(reads=[placements.store.root])
    read = runtime.hand_over(partial(_read, selection, index, types, size))

    def read_blocks(batch: Mapping[str, Any]) -> Iterator[SampleBatch]:
        yield from map(read, batch["id"].tolist())

    import ray.data  # Only now, as Ray reads some of its settings when it is imported.

    blocks = -(-len(index) // size)
    numbers = ray.data.range(blocks, override_num_blocks=max(1, blocks))
    return numbers.map_batches(read_blocks, batch_size=None)


def _read(
    selection: Selection, index: Numbering, types: Mapping[str, ColumnType], size: int, block: int
) -> SampleBatch:
    numbers = np.arange(block * size, min((block + 1) * size, len(index)))
    places, rows = index.locate(numbers)
    touched, places = np.unique(places, return_inverse=True)
    placements = Placements(selection, touched)
    batch: SampleBatch = Gatherer(placements, types, 0).rows(places, rows)
    ids = np.asarray(placements.selection.table()["id"])
    for name, values in batch.items():
        if np.ma.isMaskedArray(values):  # A tensor has no gaps, so this becomes lists with None in them.
            batch[name] = values.tolist()
    return {"_episode": ids[places], "_step": rows, **batch}
