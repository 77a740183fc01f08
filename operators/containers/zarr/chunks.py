"""Reading the chunks of an array from its files, sharded or not."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from cachetools import LRUCache

from ...errors import SourceError, describe
from ...model.columns import Array
from ...storage.read_ahead import WINDOW_BYTES, LookAhead
from . import coding, grid
from .array import Sharding, ZarrArray
from .grid import Shape
from .store import ZarrStore

SMALLEST_FETCH = 16 * 2**10  # Counts a tiny chunk as the request that it is.
WHOLE_SHARD_BYTES = 32 * 2**20  # A larger shard is read in parts.
KEPT_SHARD_BYTES = 3 * WHOLE_SHARD_BYTES


@dataclass(frozen=True)
class _OpenShardFile:
    index: Array
    content: bytes | None  # None if it is read in parts.

    def held_bytes(self) -> int:
        return self.index.nbytes + len(self.content or b"")


class ChunkReader:
    """The chunks of one array, by their places. A file that is absent, or a chunk that its shard omits, gives None.

    `size_of` gives the size of the file at a place as it was listed, or None if it was absent. In a remote store the
    files at the `coming` places are fetched ahead, about `window` bytes of them. Of a large shard at least `run_bytes`
    are read at a time, which suits a caller that takes its chunks in the order in which they are stored.
    """

    def __init__(
        self,
        store: ZarrStore,
        array: ZarrArray,
        size_of: Callable[[Shape], int | None],
        coming: Iterable[Shape],
        *,
        window: int = WINDOW_BYTES,
        kept_shard_bytes: int = KEPT_SHARD_BYTES,
        run_bytes: int = 0,
        text_bytes: int = coding.LARGEST_TEXT_CHUNK,
    ) -> None:
        self._store, self._array, self._size_of = store, array, size_of
        self._coder = coding.ChunkCoder(array, text_bytes)
        self._chunks_per_shard = grid.counts(array.file_shape, array.chunks)
        self._shards: LRUCache[str, _OpenShardFile] = LRUCache(
            kept_shard_bytes + 16 * array.chunks_per_file, _OpenShardFile.held_bytes
        )
        self._run_bytes = run_bytes
        self._run = "", 0, b""  # The key, offset and bytes of the part last read.
        self._coming: dict[str, int] = {}
        if not store.location.is_local:
            for place in coming:
                size = size_of(place)
                if size is not None and self._is_read_whole(size):
                    self._coming[array.store_key(place)] = max(size, SMALLEST_FETCH)
        self._ahead = LookAhead(self._coming, store.prefetch, window)

    def file_of(self, place: Shape) -> tuple[Shape, int]:
        """The place of the file that holds a chunk, and the chunk's number within it."""
        if not self._array.sharding:
            return place, 0
        file, number = [], 0
        for at, count in zip(place, self._chunks_per_shard, strict=True):
            file.append(at // count)
            number = number * count + at % count
        return tuple(file), number

    def encoded(self, place: Shape) -> bytes | None:
        file, number = self.file_of(place)
        size = self._size_of(file)
        if size is None:
            return None
        key = self._array.store_key(file)
        if not self._array.sharding:
            return self._read_file(key, self._coder.most_bytes)
        try:
            return self._read_from_shard(key, size, self._array.sharding, number)
        except ValueError as error:
            raise self._damage(place, error) from error

    def decoded(self, place: Shape) -> Array | None:
        data = self.encoded(place)
        if data is None:
            return None
        try:
            return self._coder.decode(data)
        except MemoryError:
            raise
        except Exception as error:  # Each codec has its own kinds.
            raise self._damage(place, error) from error

    def _damage(self, place: Shape, error: Exception) -> SourceError:
        key = self._array.store_key(self.file_of(place)[0])
        count = math.prod(self._array.chunks)
        return self._store.damage(key, f"does not decode to {count:,} values ({describe(error)})")

    def _is_read_whole(self, size: int) -> bool:
        return not self._array.sharding or size <= WHOLE_SHARD_BYTES

    def _read_file(self, key: str, limit: int) -> bytes:
        if self._coming.pop(key, 0):
            self._ahead.reach(key)
        data = self._store.read(key, limit)
        if data is None:
            raise self._store.damage(key, "vanished while it was read")
        return data

    def _read_from_shard(self, key: str, size: int, sharding: Sharding, number: int) -> bytes | None:
        shard = self._shards.get(key) or self._open_shard(key, size, sharding)
        offset, length = shard.index[number].tolist()
        if offset == length == coding.ABSENT:
            return None
        if offset + length > size or length > self._coder.most_bytes:
            raise ValueError("its index points outside it")
        if shard.content is None:
            return self._read_part(key, offset, length)
        return shard.content[offset : offset + length]

    def _open_shard(self, key: str, size: int, sharding: Sharding) -> _OpenShardFile:
        start, stop = coding.index_span(self._array, sharding, size)
        index = content = None
        if not self._is_read_whole(size):
            index = self._store.read_part(key, start, stop)
        if index is None:
            content = self._read_file(key, size)
            if len(content) < size:
                raise ValueError("it is shorter than it was listed")
            index = content[start:stop]
        shard = _OpenShardFile(coding.parse_index(self._array, sharding, index), content)
        if shard.held_bytes() > self._shards.maxsize:  # Deflated in a zip, and so only to be had whole.
            self._shards = LRUCache(shard.held_bytes(), _OpenShardFile.held_bytes)
        self._shards[key] = shard
        return shard

    def _read_part(self, key: str, offset: int, length: int) -> bytes:
        held_key, start, data = self._run
        if key != held_key or offset < start or offset + length > start + len(data):
            start = offset
            data = self._store.read_part(key, start, start + max(length, self._run_bytes)) or b""
            if len(data) < length:
                raise ValueError("it is shorter than it was listed")
            if self._run_bytes:
                self._run = key, start, data
        return data[offset - start : offset - start + length]
