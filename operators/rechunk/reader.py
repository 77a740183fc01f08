"""Filling blocks of an array from the chunks that overlap them."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Sequence

from cachetools import LRUCache

from ..columns import Array
from ..errors import RollmillError, describe
from ..formats.zarr_store import Store
from ..storage.read_ahead import LookAhead
from . import coding, grid
from .array import Sharding, ZarrArray
from .files import Sizes
from .grid import Box, Part, Shape

_CARRIED_BYTES = 64 * 2**20
_WHOLE_SHARD_BYTES = 32 * 2**20
SMALLEST_FETCH = 16 * 2**10  # Counts a tiny chunk as the request that it is.


class BlockReader:
    """Reads `blocks` in turn. `stored` has the size of each of their files that exists, by its key."""

    def __init__(self, store: Store, array: ZarrArray, stored: Sizes, blocks: Sequence[Box]) -> None:
        self._store, self._array, self._stored = store, array, stored
        self._coder = coding.ChunkCoder(array)
        self._prefix = prefix = posixpath.join(array.path, "")
        self._chunks_per_shard = grid.counts(array.file_shape, array.chunks)
        self._carried: dict[Shape, Array] = {}
        self._shards: LRUCache[str, tuple[Array, bytes | None]] = LRUCache(
            3 * _WHOLE_SHARD_BYTES + 16 * array.chunks_per_file, lambda shard: shard[0].nbytes + len(shard[1] or b"")
        )
        is_far = not store.location.is_local
        keys = (
            (array.key(place) for block in blocks for place in grid.places(block, array.file_shape)) if is_far else ()
        )
        self._coming = {key: max(stored[key], SMALLEST_FETCH) for key in keys if key in stored and self._is_whole(key)}
        # Naming `self` here would make a cycle, and keep every finished piece's chunks until the next collection.
        self._ahead = LookAhead(self._coming, lambda keys: store.prefetch(prefix + key for key in keys))

    def fill(self, block: Box, out: Array) -> list[Part] | None:
        """Put a block at the start of `out`. If some chunks are absent, return the parts that the others cover."""
        array, carried, self._carried = self._array, self._carried, {}
        present, is_whole = [], True
        for place, within_chunk, within_block in grid.overlaps(block, array.chunks):
            chunk = carried.pop(place) if place in carried else self._chunk(place)
            if chunk is None:
                out[*within_block, ...], is_whole = array.fill, False
                continue
            out[*within_block, ...] = part = chunk[*within_chunk, ...]
            present.append(within_block)
            reaches_on = part.size < chunk.size and any(
                s.stop < n for s, n in zip(within_chunk, array.chunks, strict=True)
            )
            if reaches_on and len(self._carried) * array.chunk_bytes < _CARRIED_BYTES:
                self._carried[place] = chunk
        return None if is_whole else present

    def _chunk(self, place: Shape) -> Array | None:
        array, file, number = self._array, place, 0
        if array.sharding:
            file = tuple(at // count for at, count in zip(place, self._chunks_per_shard, strict=True))
            for at, count in zip(place, self._chunks_per_shard, strict=True):
                number = number * count + at % count
        if (key := array.key(file)) not in self._stored:
            return None
        try:
            data = self._from_shard(key, array.sharding, number) if array.sharding else self._file(key)
            return None if data is None else self._coder.decode(data)
        except (RollmillError, MemoryError):
            raise
        except Exception as error:  # Each codec has its own kinds.
            count = math.prod(array.chunks)
            raise self._store.damage(
                self._prefix + key, f"does not decode to {count:,} values ({describe(error)})"
            ) from error

    def _is_whole(self, key: str) -> bool:
        return not self._array.sharding or self._stored[key] <= _WHOLE_SHARD_BYTES

    def _file(self, key: str) -> bytes:
        if self._coming and self._coming.pop(key, 0):
            self._ahead.reach(key)
        limit = self._stored[key] if self._array.sharding else self._coder.most_bytes
        if (data := self._store.read(self._prefix + key, limit)) is None:
            raise self._store.damage(self._prefix + key, "vanished while it was read")
        return data

    def _from_shard(self, key: str, sharding: Sharding, number: int) -> bytes | None:
        if (shard := self._shards.get(key)) is None:
            start, stop = coding.index_span(self._array, sharding, self._stored[key])
            whole, index = None, None if self._is_whole(key) else self._store.read_part(self._prefix + key, start, stop)
            if index is None:
                whole = self._file(key)
                index = whole[start:stop]
            shard = coding.parse_index(self._array, sharding, index), whole
            if self._shards.getsizeof(shard) > self._shards.maxsize:  # Deflated in a zip, and so only to be had whole.
                self._shards = LRUCache(self._shards.getsizeof(shard), self._shards.getsizeof)
            self._shards[key] = shard
        offset, length = shard[0][number].tolist()
        if offset == length == coding.ABSENT:
            return None
        if offset + length > self._stored[key] or length > self._coder.most_bytes:
            raise ValueError("its index points outside it")
        if shard[1] is not None:
            return shard[1][offset : offset + length]
        return self._store.read_part(self._prefix + key, offset, offset + length) or b""
