"""Fetching bytes before they are asked for, so that a store's latency overlaps with the work on earlier ones."""

from __future__ import annotations

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeAlias, TypeVar

from ..errors import SourceError
from .location import PARALLEL_REQUESTS, FileInfo, Location
from .range_file import RangeFile

K = TypeVar("K", bound=Hashable)
Span: TypeAlias = tuple[int, int]

WINDOW_BYTES = 32 * 2**20
_KEPT_BYTES = 3 * WINDOW_BYTES
_SMALLEST_REQUEST = 4 * 2**10
_LARGEST_REQUEST = 4 * 2**20


class LookAhead(Generic[K]):
    """Starts work on the items that come next in a known order, about `window` bytes of them at a time."""

    def __init__(self, sizes: Mapping[K, int], start: Callable[[list[K]], None], window: int = WINDOW_BYTES) -> None:
        self._items = list(sizes)
        self._places = {item: place for place, item in enumerate(sizes)}
        self._offsets = [0, *itertools.accumulate(sizes.values())]
        self._start = start
        self._window = window
        self._started = range(0)

    def reach(self, item: K) -> None:
        """Say that `item` is needed now. It is started, if it was not already."""
        place = self._places.get(item)
        if place is None:
            self._start([item])
            return
        first = self._started.stop if place in self._started else place
        if first > place and self._offsets[first] - self._offsets[place + 1] > self._window // 2:
            return  # Topping up in batches lets neighbours share a request.
        stop = min(bisect.bisect_left(self._offsets, self._offsets[place + 1] + self._window), len(self._items))
        self._started = range(place, max(stop, first, place + 1))
        if items := self._items[first : self._started.stop]:
            self._start(items)


class FileFetcher:
    """Whole files, fetched in the background. Each is handed over once."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(PARALLEL_REQUESTS)
        self._pending: dict[Location, Future[bytes]] = {}

    def start(self, files: Iterable[Location]) -> None:
        for file in files:
            if not file.is_local and file not in self._pending:
                self._pending[file] = self._pool.submit(file.read)

    def take(self, file: Location) -> bytes:
        pending = self._pending.pop(file, None)
        return pending.result() if pending else file.read()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._pending.clear()


class PrefetchingFile(RangeFile):
    """A remote file that fetches the spans it is told about, and little else.

    A read outside them costs one small request. Such requests grow while reading goes straight on.
    """

    def __init__(self, location: Location, info: FileInfo) -> None:
        super().__init__(location, info, _SMALLEST_REQUEST)
        self._pool = ThreadPoolExecutor(PARALLEL_REQUESTS)
        self._pieces: OrderedDict[int, tuple[int, Future[bytes]]] = OrderedDict()  # By start: the stop and the bytes.
        self._starts: list[int] = []  # Sorted. Pieces never overlap.
        self._kept = 0
        self._last_miss = (0, 0)

    def prefetch(self, spans: Iterable[Span]) -> None:
        merged: list[list[int]] = []
        for start, stop in sorted(spans):
            if merged and start - merged[-1][1] <= _SMALLEST_REQUEST:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        wanted = [gap for start, stop in merged for gap in self._gaps(start, min(stop, self._size))]
        self._make_room(sum(stop - start for start, stop in wanted))
        for start, stop in wanted:
            for first in range(start, stop, _LARGEST_REQUEST):
                last = min(first + _LARGEST_REQUEST, stop)
                self._pieces[first] = last, self._pool.submit(self._request, first, last)
                bisect.insort(self._starts, first)
                self._kept += last - first

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start, stop = self._position, min(self._position + len(target), self._size)
        while self._position < stop:
            if (first := self._piece_at(self._position)) is None:
                self._miss(self._position, min(stop, self._position + WINDOW_BYTES))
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
        return self._starts[place] if place >= 0 and position < self._pieces[self._starts[place]][0] else None

    def _gaps(self, start: int, stop: int) -> Iterator[Span]:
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
        stop = max(stop, start + min(max(_SMALLEST_REQUEST, (start - run_start) // 4), _LARGEST_REQUEST))
        self._last_miss = run_start, stop
        self.prefetch([(start, stop)])

    def _make_room(self, size: int) -> None:
        while self._pieces and self._kept + size > _KEPT_BYTES:
            start, (stop, _) = self._pieces.popitem(last=False)
            del self._starts[bisect.bisect_left(self._starts, start)]
            self._kept -= stop - start

    def _request(self, start: int, stop: int) -> bytes:
        data = self._location.read(start, stop)
        if len(data) != stop - start:
            raise SourceError(f"{self._location} became shorter while it was read. Run again once it is complete.")
        return data
