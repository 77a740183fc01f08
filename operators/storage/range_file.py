"""A seekable file over ranged requests, for libraries that read a little here and a little there."""

from __future__ import annotations

import bisect
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

from ..errors import bad_source
from . import failures
from .location import PARALLEL_REQUESTS, FileInfo, Location
from .ranges import ByteSpan, SeekableFile, merge

_KEPT_BYTES = 96 * 2**20  # Three windows of read-ahead.
_SMALLEST_REQUEST = 4 * 2**10
_LARGEST_REQUEST = 4 * 2**20
SMALL_PIECE_BYTES = 32 * 2**10


def open_file(location: Location, block_size: int = _SMALLEST_REQUEST, info: FileInfo | None = None) -> BinaryIO:
    """Open for reading. A remote file is a `RangeFile`."""
    if location.is_local:
        return failures.retrying(lambda: open(location.path, "rb"), "read", location, has_answered=False)
    info = info or location.info()
    if info is None or info.is_folder:
        raise failures.no_such_file(location)
    return RangeFile(location, info, block_size)  # type: ignore[return-value]


class RangeFile(SeekableFile):
    """A remote file that fetches the spans it is told about, and little else.

    A read outside them costs one request of `block_size`. Such requests grow while reading goes straight on.
    """

    def __init__(self, location: Location, info: FileInfo, block_size: int = _SMALLEST_REQUEST) -> None:
        super().__init__(location.read, info.size)
        self._location = location
        self._block_size = block_size
        self._pool = ThreadPoolExecutor(PARALLEL_REQUESTS)
        self._pieces: OrderedDict[int, tuple[int, Future[bytes]]] = OrderedDict()  # By start: the stop and the bytes.
        self._starts: list[int] = []  # Sorted. Pieces never overlap.
        self._kept = 0
        self._fetched = 0
        self._last_miss = (0, 0)

    def prefetch(self, spans: Iterable[ByteSpan]) -> None:
        merged = merge(spans, _SMALLEST_REQUEST)
        wanted = [gap for start, stop in merged for gap in self._gaps(start, min(stop, self._size))]
        size = sum(stop - start for start, stop in wanted)
        self._make_room(size)
        self._fetched += size
        for start, stop in wanted:
            for first in range(start, stop, _LARGEST_REQUEST):
                last = min(first + _LARGEST_REQUEST, stop)
                self._pieces[first] = last, self._pool.submit(self._request, first, last)
                bisect.insort(self._starts, first)
                self._kept += last - first

    def read(self, size: int = -1) -> bytes:
        buffer = bytearray(self._available(size))
        self.readinto(buffer)
        return bytes(buffer)

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start, stop = self._position, min(self._position + len(target), self._size)
        while self._position < stop:
            first = self._piece_at(self._position)
            if first is None:
                self._miss(self._position, min(stop, self._position + _KEPT_BYTES // 3))
                continue
            piece = memoryview(self._pieces[first][1].result())[self._position - first : stop - first]
            target[self._position - start : self._position - start + len(piece)] = piece
            self._position += len(piece)
        return self._position - start

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._pieces.clear()
        self._starts.clear()
        super().close()

    def _piece_at(self, position: int) -> int | None:
        place = bisect.bisect_right(self._starts, position) - 1
        if place < 0 or position >= self._pieces[self._starts[place]][0]:
            return None
        return self._starts[place]

    def _gaps(self, start: int, stop: int) -> Iterator[ByteSpan]:
        """The parts of a span that no piece holds."""
        place = max(0, bisect.bisect_right(self._starts, start) - 1)
        for first in self._starts[place : bisect.bisect_left(self._starts, stop)]:
            if start < first:
                yield start, first
            start = max(start, self._pieces[first][0])
        if start < stop:
            yield start, stop

    def _miss(self, start: int, stop: int) -> None:
        run_start, run_stop = self._last_miss
        if start != run_stop:
            run_start = start
        # Guessing a quarter of what the run has read bounds the waste by that quarter.
        stop = max(stop, start + min(max(self._block_size, (start - run_start) // 4), _LARGEST_REQUEST))
        self._last_miss = run_start, stop
        self.prefetch([(start, stop)])

    def _make_room(self, size: int) -> None:
        """The oldest go first. Small pieces are mostly a file's own index, which is read again, so a few stay."""
        spared = 0
        while self._pieces and self._kept + size > _KEPT_BYTES:
            start, (stop, data) = self._pieces.popitem(last=False)
            if stop - start <= SMALL_PIECE_BYTES and spared + stop - start <= _KEPT_BYTES // 64:
                self._pieces[start] = stop, data
                spared += stop - start
                continue
            del self._starts[bisect.bisect_left(self._starts, start)]
            self._kept -= stop - start

    def _request(self, start: int, stop: int) -> bytes:
        data = self._fetch(start, stop)
        if len(data) != stop - start:
            raise bad_source(self._location, "became shorter while it was read", "Run again once it is complete.")
        return data
