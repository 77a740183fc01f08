"""The files of one corpus, each checked against what the manifest says about it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import xxhash
from cachetools import LRUCache

from ...errors import CorpusError, MissingFileError, file_error
from ...model.columns import Array
from ...storage import Location
from ...storage.ranges import GAP_BYTES, ByteSpan, merge
from ...storage.store import PARALLEL_REQUESTS, PARALLEL_SMALL_REQUESTS, in_parallel
from .disk_cache import DiskCache
from .file_ref import FileRef, checksum
from .held_bytes import HeldBytes

T = TypeVar("T")
U = TypeVar("U")

CACHE_BYTES = 128 * 2**20
_ADVICE = "Restore it from a copy, or run `rollmill verify` to see which episodes it affects."
_STREAM_BYTES = 16 * 2**20
_REQUEST_BYTES = 4 * 2**20

_cache_lock = threading.Lock()
os.register_at_fork(before=_cache_lock.acquire, after_in_parent=_cache_lock.release, after_in_child=_cache_lock.release)


class ByteRanges(NamedTuple):
    """What a read will need of one file."""

    file: FileRef
    starts: Array
    stops: Array


class CorpusFiles:
    """Reads and writes below a corpus's root, and caches what is decoded from its immutable files."""

    def __init__(
        self, root: Location, disk_cache: DiskCache | None = None, loaded: dict[str, list[HeldBytes]] | None = None
    ) -> None:
        self.root = root
        self.disk_cache = disk_cache
        self.loaded = loaded or {}  # By column.
        self._held = [held for each in self.loaded.values() for held in each]  # Replaced, never changed in place.
        self._cache: LRUCache[Hashable, tuple[Any, int]] = LRUCache(CACHE_BYTES, getsizeof=lambda item: item[1])
        self._locations: LRUCache[str, Location] = LRUCache(4096)
        self.when_missing: Callable[[CorpusFiles], None] | None = None  # May raise a better error for a missing file.

    def __reduce__(self) -> tuple[object, ...]:
        return CorpusFiles, (self.root, self.disk_cache, self.loaded), {"when_missing": self.when_missing}

    def sharing_caches(self) -> CorpusFiles:
        """The same files for a reader of another snapshot, with all that is cached and loaded."""
        other = CorpusFiles(self.root, self.disk_cache, self.loaded)
        other._cache = self._cache
        return other

    def map(self, call: Callable[[U], T], items: Iterable[U]) -> list[T]:
        """Call a function that may make requests for each item: side by side, unless the files are on a local disk."""
        if self.root.is_local:
            return list(map(call, items))
        return in_parallel(call, items)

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

    def uncache(self, keys: Iterable[Hashable]) -> None:
        with _cache_lock:
            for key in keys:
                self._cache.pop(key, None)

    def clear_cache(self) -> None:
        with _cache_lock:
            self._cache.clear()

    def location_of(self, file: FileRef) -> Location:
        with _cache_lock:
            location = self._locations.get(file.path)
            if location is None:
                location = self._locations[file.path] = self.root / file.path
        return location

    def write(self, path: str, data: bytes) -> FileRef:
        (self.root / path).write(data)
        return FileRef(path, len(data), checksum(data))

    def read(self, file: FileRef) -> bytes:
        """A whole file that matches its checksum."""
        with _cache_lock:
            hit = self._cache.get(("bytes", file.path))
        if hit is not None:
            return bytes(hit[0])
        if self.disk_cache or self._find(file, 0, file.size) is not None:
            data = bytes(self.read_ranges(file, [(0, file.size)])[0])
        else:
            with self._expecting(file):
                data = self.location_of(file).read()
        self._compare(file, len(data), checksum(data))
        return data

    def read_ahead(self, files: Iterable[FileRef]) -> None:
        """Fetch small files side by side, for `read` to find. Those that are cached under their paths are left out."""
        with _cache_lock:
            lacking = [file for file in files if not (file.path in self._cache or ("bytes", file.path) in self._cache)]
        self.map(lambda file: self.cached(("bytes", file.path), lambda: self.read(file), len), lacking)

    def read_ranges(self, file: FileRef, ranges: Sequence[ByteSpan]) -> list[memoryview]:
        """Byte ranges at their full length. Their content is for the caller to check."""
        if not self._held:
            return self._through_disk_cache(file, ranges)
        held = [self._find(file, *span) for span in ranges]
        missing = [span for span, piece in zip(ranges, held, strict=True) if piece is None]
        fetched: Iterator[memoryview] = iter(())
        if missing:
            fetched = iter(self._through_disk_cache(file, missing))
        return [next(fetched) if piece is None else piece for piece in held]

    def hold(self, wanted: Iterable[ByteRanges]) -> HeldBytes:
        """Fetch what is not in memory yet, in few requests that run side by side. `using` makes reads find it."""
        by_file: dict[FileRef, list[ByteSpan]] = {}
        for file, starts, stops in wanted:
            by_file.setdefault(file, []).extend(zip(starts.tolist(), stops.tolist(), strict=True))
        loaded = [kept for column in self.loaded.values() for kept in column]
        held = HeldBytes()
        requests = []
        for file, ranges in by_file.items():
            for start, stop in merge(ranges, GAP_BYTES):
                if any(kept.find(file.path, start, stop) for kept in loaded):
                    continue
                room = held.reserve(file.path, start, stop)
                for at in range(0, len(room), _REQUEST_BYTES):
                    requests.append((file, start + at, room[at : at + _REQUEST_BYTES]))

        def fill(request: tuple[FileRef, int, memoryview]) -> None:
            file, start, room = request
            room[:] = self.read_ranges(file, [(start, start + len(room))])[0]

        largest = max((len(room) for _, _, room in requests), default=1)
        in_parallel(fill, requests, min(PARALLEL_REQUESTS * _REQUEST_BYTES // largest, PARALLEL_SMALL_REQUESTS))
        return held

    @contextmanager
    def using(self, held: HeldBytes) -> Iterator[None]:
        with _cache_lock:
            self._held = [held, *self._held]
        try:
            yield
        finally:
            with _cache_lock:
                self._held = [other for other in self._held if other is not held]

    def load(self, column: str, wanted: Iterable[ByteRanges]) -> None:
        """Hold some of a column's bytes from now on."""
        held = self.hold(wanted)
        with _cache_lock:
            self.loaded = self.loaded | {column: [*self.loaded.get(column, ()), held]}
            self._held = [held, *self._held]

    def _find(self, file: FileRef, start: int, stop: int) -> memoryview | None:
        for held in self._held:
            piece = held.find(file.path, start, stop)
            if piece is not None:
                return piece
        return None

    def _through_disk_cache(self, file: FileRef, ranges: Sequence[ByteSpan]) -> list[memoryview]:
        if self.disk_cache is None:
            return self._fetch(file, ranges)
        return self.disk_cache.read_ranges(
            file, self.location_of(file), ranges, lambda blocks: self._fetch(file, blocks)
        )

    def _fetch(self, file: FileRef, ranges: Sequence[ByteSpan]) -> list[memoryview]:
        with self._expecting(file):
            pieces = self.location_of(file).read_ranges(ranges)
        for piece, (start, stop) in zip(pieces, ranges, strict=True):
            if len(piece) != stop - start:
                raise self.damaged(file, f"it ends before byte {stop:,} of {file.size:,}")
        return pieces

    def stream(self, file: FileRef) -> Iterator[bytes]:
        """A whole file in blocks. A mismatch raises after the last one."""
        digest, size = xxhash.xxh3_64(), 0
        with self._expecting(file):
            while size <= file.size:  # One byte more than expected shows a file that has grown.
                block = self.location_of(file).read(size, min(size + _STREAM_BYTES, file.size + 1))
                digest.update(block)
                size += len(block)
                yield block
                if len(block) < _STREAM_BYTES:
                    break
        self._compare(file, size, digest.hexdigest())

    def damaged(self, file: FileRef, how: str) -> CorpusError:
        if self.disk_cache:
            self.disk_cache.forget(file)
        return file_error(CorpusError, self.location_of(file), f"is damaged: {how}", _ADVICE)

    def _compare(self, file: FileRef, size: int, found: str) -> None:
        if size < file.size:
            raise self.damaged(file, f"expected {file.size:,} bytes, found {size}")
        if size > file.size:
            raise self.damaged(file, f"expected {file.size:,} bytes, found more")
        if found != file.checksum:
            raise self.damaged(file, f"expected checksum {file.checksum}, found {found}")

    @contextmanager
    def _expecting(self, file: FileRef) -> Iterator[None]:
        try:
            yield
        except MissingFileError as error:
            if self.when_missing:
                self.when_missing(self)
            raise file_error(CorpusError, self.location_of(file), "is missing", _ADVICE) from error
