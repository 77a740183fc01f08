"""Filling blocks of an array from the chunks that overlap them."""

from __future__ import annotations

from collections.abc import Sequence

from ..containers.zarr import grid
from ..containers.zarr.array import ZarrArray
from ..containers.zarr.chunks import ChunkReader
from ..containers.zarr.grid import Box, Region, Shape
from ..containers.zarr.store import ZarrStore
from ..model.columns import Array
from .files import Sizes

_CARRIED_BYTES = 64 * 2**20


class BlockReader:
    """Reads `blocks` in turn. `stored` has the size of each of their files that exists, by its key."""

    def __init__(self, store: ZarrStore, array: ZarrArray, stored: Sizes, blocks: Sequence[Box]) -> None:
        self._array = array
        self._carried: dict[Shape, Array] = {}  # Decoded chunks that reach into the next block.
        coming = (place for block in blocks for place in grid.places(block, array.file_shape))
        # Naming `self` here would make a cycle, and keep every finished piece's chunks until the next collection.
        self._chunks = ChunkReader(store, array, lambda place: stored.get(array.key(place)), coming)

    def fill(self, block: Box, out: Array) -> list[Region] | None:
        """Put a block at the start of `out`. If some chunks are absent, return the parts that the others cover."""
        array = self._array
        carried, self._carried = self._carried, {}
        present, is_whole = [], True
        for place, within_chunk, within_block in grid.overlaps(block, array.chunks):
            chunk = carried.pop(place, None)
            if chunk is None:
                chunk = self._chunks.decoded(place)
            if chunk is None:
                out[*within_block, ...] = array.fill
                is_whole = False
                continue
            part = chunk[*within_chunk, ...]
            out[*within_block, ...] = part
            present.append(within_block)
            reaches_on = part.size < chunk.size and any(
                span.stop < length for span, length in zip(within_chunk, array.chunks, strict=True)
            )
            if reaches_on and len(self._carried) * array.chunk_bytes < _CARRIED_BYTES:
                self._carried[place] = chunk
        if is_whole:
            return None
        return present
