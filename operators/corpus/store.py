"""The files of one corpus, each checked against what the manifest says about it."""

from __future__ import annotations

import os
import secrets
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from cachetools import LRUCache

from ..errors import CorpusError, MissingFileError
from ..storage import Location

T = TypeVar("T")

CACHE_BYTES = 128 * 2**20
_ADVICE = "Restore it from a copy, or run `rollmill verify` to see which episodes it affects."
_STREAM_BYTES = 16 * 2**20

_cache_lock = threading.Lock()
os.register_at_fork(before=_cache_lock.acquire, after_in_parent=_cache_lock.release, after_in_child=_cache_lock.release)


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def unique_name() -> str:
    """A name that no other attempt will choose. Later names sort last, which keeps index changes at the tail."""
    return f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(8)}"


@dataclass(frozen=True)
class FileRef:
    path: str  # Relative to the corpus.
    size: int
    checksum: str

    @classmethod
    def of_local(cls, path: str, file: Path) -> FileRef:
        digest = xxhash.xxh3_64()
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                digest.update(block)
            return cls(path, stream.tell(), digest.hexdigest())


class Store:
    """Reads and writes below a corpus's root, and caches what is decoded from its immutable files."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self._cache: LRUCache[Hashable, tuple[Any, int]] = LRUCache(CACHE_BYTES, getsizeof=lambda item: item[1])
        self._locations: LRUCache[str, Location] = LRUCache(4096)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.root,)

    def cached(self, key: Hashable, load: Callable[[], T], size: Callable[[T], int]) -> T:
        with _cache_lock:
            hit = self._cache.get(key)
        if hit is None:
            value = load()
            hit = value, min(size(value) + 256, CACHE_BYTES)
            with _cache_lock:
                self._cache[key] = hit
        found: T = hit[0]
        return found

    def locate(self, file: FileRef) -> Location:
        with _cache_lock:
            if (location := self._locations.get(file.path)) is None:
                location = self._locations[file.path] = self.root / file.path
        return location

    def write(self, path: str, data: bytes) -> FileRef:
        (self.root / path).write(data)
        return FileRef(path, len(data), checksum(data))

    def read(self, file: FileRef) -> bytes:
        """A whole file that matches its checksum."""
        with self._expecting(file):
            data = self.locate(file).read()
        self._compare(file, len(data), checksum(data))
        return data

    def read_ranges(self, file: FileRef, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
        """Byte ranges at their full length. Their content is for the caller to check."""
        with self._expecting(file):
            pieces = self.locate(file).read_ranges(ranges)
        for piece, (start, stop) in zip(pieces, ranges, strict=True):
            if len(piece) != stop - start:
                raise self.damaged(file, f"it ends before byte {stop:,} of {file.size:,}")
        return pieces

    def stream(self, file: FileRef) -> Iterator[bytes]:
        """A whole file in blocks. A mismatch raises after the last one."""
        digest, size = xxhash.xxh3_64(), 0
        with self._expecting(file):
            while size <= file.size:  # One byte more than expected shows a file that has grown.
                block = self.locate(file).read(size, min(size + _STREAM_BYTES, file.size + 1))
                digest.update(block)
                size += len(block)
                yield block
                if len(block) < _STREAM_BYTES:
                    break
        self._compare(file, size, digest.hexdigest())

    def damaged(self, file: FileRef, how: str) -> CorpusError:
        return CorpusError(f"{self.locate(file)} is damaged: {how}. {_ADVICE}")

    def _compare(self, file: FileRef, size: int, found: str) -> None:
        if size != file.size:
            raise self.damaged(file, f"expected {file.size:,} bytes, found {size if size < file.size else 'more'}")
        if found != file.checksum:
            raise self.damaged(file, f"expected checksum {file.checksum}, found {found}")

    @contextmanager
    def _expecting(self, file: FileRef) -> Iterator[None]:
        try:
            yield
        except MissingFileError as error:
            raise CorpusError(f"{self.locate(file)} is missing. {_ADVICE}") from error
