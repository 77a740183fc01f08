"""What a process keeps of the Hub. A commit never changes, so none of it can go stale."""

from __future__ import annotations

import bisect
import json
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Generic, TypeVar

from cachetools import LRUCache

from ..store import FileInfo

K = TypeVar("K")

PartKey = tuple[str, int, int]  # A file's version, and where the part starts and stops.

_RANGES_SEARCHED = 1024
_FETCHED_AGAIN = 0.02


def smallest(items: dict[K, bytes], room: int) -> dict[K, bytes]:
    """As many as fit."""
    chosen = {}
    for key, data in sorted(items.items(), key=lambda item: len(item[1])):
        room -= len(data)
        if room >= 0:
            chosen[key] = data
    return chosen


class OnceCache(Generic[K]):
    """The bytes used last, up to a size. Threads that want the same wait for one fetch."""

    def __init__(self, size: int) -> None:
        self._held: LRUCache[K, bytes] = LRUCache(size, len)
        self._lock = threading.Lock()
        self._fetching: dict[K, threading.Lock] = {}

    def get(self, key: K) -> bytes | None:
        with self._lock:
            return self._held.get(key)

    def fetch(self, key: K, fetch: Callable[[], bytes]) -> bytes:
        with self._lock:
            turn = self._fetching.setdefault(key, threading.Lock())
        try:
            with turn:
                data = self.get(key)
                if data is None:
                    data = fetch()
                    self.update({key: data})
                return data
        finally:
            with self._lock:
                self._fetching.pop(key, None)

    def update(self, items: dict[K, bytes]) -> None:
        with self._lock:
            self._held.update({key: data for key, data in items.items() if len(data) <= self._held.maxsize})

    def items(self) -> dict[K, bytes]:
        with self._lock:
            return dict(self._held)


class HeldRanges:
    """The parts of large files that were fetched last. Planning and reading often want the same ones."""

    def __init__(self, size: int) -> None:
        self._parts: OnceCache[PartKey] = OnceCache(size)
        self._recent: deque[PartKey] = deque(maxlen=_RANGES_SEARCHED)

    def has_any(self, version: str) -> bool:
        return any(key[0] == version for key in self._recent.copy())

    def read(self, version: str, start: int, stop: int, fetch: Callable[[int, int], bytes]) -> bytes:
        """Fetch what is not held. A held part that is small beside the gap before it is not worth another request."""
        overlapping = [key for key in self._recent.copy() if key[0] == version and key[1] < stop and start < key[2]]
        pieces = []
        for key in sorted(overlapping):
            first = max(key[1], start)
            held = (self._parts.get(key) or b"")[first - key[1] : stop - key[1]]
            is_inside = first + len(held) < stop
            if not held or (is_inside and len(held) < _FETCHED_AGAIN * (first - start)):
                continue
            if start < first:
                pieces.append(self._fetch(version, start, first, fetch))
            pieces.append(held)
            start = first + len(held)
        if start < stop:
            pieces.append(self._fetch(version, start, stop, fetch))
        return b"".join(pieces)

    def items(self) -> dict[PartKey, bytes]:
        recent = set(self._recent.copy())
        return {key: data for key, data in self._parts.items().items() if key in recent}

    def update(self, parts: dict[PartKey, bytes]) -> None:
        new = parts.keys() - set(self._recent.copy())
        self._parts.update(parts)
        self._recent.extend(new)

    def _fetch(self, version: str, start: int, stop: int, fetch: Callable[[int, int], bytes]) -> bytes:
        data = self._parts.fetch((version, start, stop), lambda: fetch(start, stop))
        self._recent.append((version, start, stop))
        return data


class HubListing:
    """The files of one commit, or of one folder in it."""

    def __init__(self, files: dict[str, tuple[int, str]]) -> None:
        self._files = files  # By path: the size and the id of the content.
        self._paths = sorted(files)

    @staticmethod
    def pack(files: dict[str, tuple[int, str]]) -> bytes:
        """The form in which it is kept and sent to workers."""
        return zlib.compress(json.dumps(files).encode(), 1)

    @staticmethod
    @lru_cache(maxsize=16)
    def unpack(packed: bytes) -> HubListing:
        return HubListing(json.loads(zlib.decompress(packed)))

    def info(self, path: str) -> FileInfo | None:
        if path in self._files:
            return self._file(path, path)
        if not path or next(self.files(path), None):
            return FileInfo(path, True)
        return None

    def files(self, folder: str) -> Iterator[FileInfo]:
        prefix = folder and f"{folder}/"
        for place in range(bisect.bisect_left(self._paths, prefix), len(self._paths)):
            path = self._paths[place]
            if not path.startswith(prefix):
                return
            yield self._file(path, path.removeprefix(prefix))

    def children(self, folder: str) -> list[FileInfo]:
        found = {}
        for file in self.files(folder):
            name, separator, _ = file.name.partition("/")
            if not separator:
                found[name] = file
            elif name not in found:
                found[name] = FileInfo(name, True)
        return list(found.values())

    def _file(self, path: str, name: str) -> FileInfo:
        size, content = self._files[path]
        return FileInfo(name, False, size, f"{size}:{content}")
