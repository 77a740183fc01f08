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

_RANGES_SEARCHED = 1024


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
        self._parts: OnceCache[tuple[str, int, int]] = OnceCache(size)
        self._recent: deque[tuple[str, int, int]] = deque(maxlen=_RANGES_SEARCHED)

    def has_any(self, version: str) -> bool:
        return any(key[0] == version for key in self._recent.copy())

    def read(self, version: str, start: int, stop: int, fetch: Callable[[int, int], bytes]) -> bytes:
        """At most one fetch, of what is left between the parts that are held of each end."""
        overlapping = [key for key in self._recent.copy() if key[0] == version and key[1] < stop and start < key[2]]
        parts = [(key[1], self._parts.get(key) or b"") for key in sorted(overlapping)]
        head = tail = b""
        for first, data in parts:
            if first <= start < min(stop, first + len(data)):
                piece = data[start - first : stop - first]
                head, start = head + piece, start + len(piece)
        for first, data in reversed(parts):
            if max(start, first) < stop <= first + len(data):
                piece = data[max(start, first) - first : stop - first]
                tail, stop = piece + tail, stop - len(piece)
        if start == stop:
            return head + tail
        middle = self._parts.fetch((version, start, stop), lambda: fetch(start, stop))
        self._recent.append((version, start, stop))
        return head + middle + tail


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
