"""A seekable file over ranged requests, for libraries that read a little here and a little there."""

from __future__ import annotations

import io
from typing import Any, BinaryIO

from cachetools import LRUCache

from ..errors import MissingFileError, SourceError
from . import failures
from .location import FileInfo, Location

_CACHE_BYTES = 64 * 2**20


def open_file(location: Location, block_size: int = 2**20, info: FileInfo | None = None) -> BinaryIO:
    """Open for reading. Remote bytes are fetched in whole blocks: use small ones for scattered metadata."""
    if location.is_local:
        return failures.retrying(lambda: open(location.path, "rb"), "read", location, has_answered=False)
    info = info or location.info()
    if info is None or info.is_folder:
        raise MissingFileError(f"Cannot read {location}: there is no such file. Check the path.")
    return RangeFile(location, info, block_size)  # type: ignore[return-value]


class RangeFile(io.RawIOBase):
    def __init__(self, location: Location, info: FileInfo, block_size: int) -> None:
        self._location = location
        self._size = info.size
        self._block_size = block_size
        self._blocks: LRUCache[int, bytes] = LRUCache(max(2, _CACHE_BYTES // block_size))
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("negative seek position")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._position)
        buffer = bytearray(left if size < 0 else min(size, left))
        self.readinto(buffer)
        return bytes(buffer)

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start, stop = self._position, min(self._position + len(target), self._size)
        while self._position < stop:
            number, within = divmod(self._position, self._block_size)
            block = self._blocks.get(number) or self._fetch(number, (stop - 1) // self._block_size)
            piece = memoryview(block)[within : within + stop - self._position]
            target[self._position - start : self._position - start + len(piece)] = piece
            self._position += len(piece)
        return self._position - start

    def _fetch(self, first: int, last: int) -> bytes:
        """Fetch block `first`, and in the same request those up to `last` that are missing too."""
        end = first + 1
        while end <= last and end - first < self._blocks.maxsize // 2 and end not in self._blocks:
            end += 1
        start, stop = first * self._block_size, min(end * self._block_size, self._size)
        data = self._location.read(start, stop)
        if len(data) != stop - start:
            raise SourceError(f"{self._location} became shorter while it was read. Run again once it is complete.")
        for number in range(first, end):
            offset = (number - first) * self._block_size
            self._blocks[number] = data[offset : offset + self._block_size]
        return self._blocks[first]
