"""Ranges of a file's bytes: merging them into few requests, and offering a reader of them as a file."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

ByteSpan: TypeAlias = tuple[int, int]  # Its start and its stop.

GAP_BYTES = 64 * 2**10  # Fetching this much in vain costs less than another request.


def merge(ranges: Iterable[ByteSpan], gap: int, largest: float = math.inf) -> list[ByteSpan]:
    """Ascending ranges, each given one inside one of them. Those at most `gap` apart are joined, up to `largest`."""
    merged: list[ByteSpan] = []
    for start, stop in sorted(ranges):
        if merged:
            first, end = merged[-1]
            if start - end <= gap and stop - first <= largest:
                merged[-1] = first, max(end, stop)
                continue
        merged.append((start, stop))
    return merged


class SeekableFile(io.RawIOBase):
    """A file for libraries that want one, over a function that reads `start:stop`. Each read is one call of it."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("negative seek position")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        self._position += self._available(size)
        return self._fetch(start, self._position)

    def _available(self, size: int) -> int:
        """How many bytes a read of this size gives."""
        left = max(0, self._size - self._position)
        if size < 0:
            return left
        return min(size, left)
