"""Fetching bytes before they are asked for, so that a store's latency overlaps with the work on earlier ones."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from .location import PARALLEL_REQUESTS, Location

K = TypeVar("K", bound=Hashable)

WINDOW_BYTES = 32 * 2**20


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
        first = place
        if place in self._started:
            first = self._started.stop
        if first > place and self._offsets[first] - self._offsets[place + 1] > self._window // 2:
            return  # Topping up in batches lets neighbours share a request.
        stop = min(bisect.bisect_left(self._offsets, self._offsets[place + 1] + self._window), len(self._items))
        self._started = range(place, max(stop, first, place + 1))
        items = self._items[first : self._started.stop]
        if items:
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
        if pending is None:
            return file.read()
        return pending.result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._pending.clear()
