"""Blocks of a corpus's files on a local disk, shared between processes.

An entry is named after its file's path, size and checksum, so it can never stand for other content.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from ...errors import CorpusError, UsageError
from ...options import Place
from ...storage import Location, failures, local
from ...units import parse_size
from .file_ref import FileRef

DEFAULT_SIZE = "10GB"
_BLOCK_BYTES = 2**20
_PAGE_BYTES = 16 * 2**10  # Each has a checksum, so that a small read need not check a whole block.
_STORED_PAGE_BYTES = _PAGE_BYTES + 8
_ROOM_AFTER_EVICTION = 0.1  # Of the size. Evicting lists the folder, so it should be rare.
_ENTRY = re.compile(r"[0-9a-f]{32}-\d+\.block")

Fetch = Callable[[list[tuple[int, int]]], list[memoryview]]


@dataclass(frozen=True)
class DiskCache:
    """A folder of blocks, of at most `size` bytes. Those that were read longest ago make room."""

    folder: str
    size: int

    @classmethod
    def at(cls, folder: Place, size: int | str) -> DiskCache:
        location = Location.parse(folder)
        if not location.is_local:
            raise UsageError(f"Expected a folder on a local disk for the cache, found {location}.")
        return cls(location.path, parse_size(size))

    def read_ranges(
        self, file: FileRef, origin: Location, ranges: Sequence[tuple[int, int]], fetch: Fetch
    ) -> list[memoryview]:
        """Ranges of a file. `fetch` supplies the blocks that are not here."""
        key = _key(file)
        parts = [[(*part, self._load(key, file.size, origin, *part)) for part in _parts(*span)] for span in ranges]
        missing = sorted({block for each in parts for block, _, _, data in each if data is None})
        fetched = {}
        if missing:
            spans = [(block * _BLOCK_BYTES, min((block + 1) * _BLOCK_BYTES, file.size)) for block in missing]
            fetched = dict(zip(missing, fetch(spans), strict=True))
        for block, content in fetched.items():
            self._save(f"{key}-{block}.block", content)
        found = []
        for each in parts:
            pieces = []
            for block, start, stop, data in each:
                if data is None:
                    data = fetched[block][start:stop]
                pieces.append(data)
            found.append(memoryview(b"".join(pieces)))
        return found

    def forget(self, file: FileRef) -> None:
        """Drop a file's entries, as it may be restored after it was found damaged."""
        for entry in Path(self.folder).glob(f"{_key(file)}-*.block"):
            with contextlib.suppress(OSError):
                entry.unlink()

    def _load(self, key: str, file_size: int, origin: Location, block: int, start: int, stop: int) -> memoryview | None:
        name = f"{key}-{block}.block"
        path = f"{self.folder}/{name}"
        first, end = start // _PAGE_BYTES, -(-stop // _PAGE_BYTES)
        try:
            (stored,) = local.read_ranges(path, [(first * _STORED_PAGE_BYTES, end * _STORED_PAGE_BYTES)])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise failures.explain(error, "read", path) from error
        with contextlib.suppress(OSError):
            os.utime(path)
        pages = [stored[at : at + _STORED_PAGE_BYTES] for at in range(0, len(stored), _STORED_PAGE_BYTES)]
        data = b"".join([page[8:] for page in pages])
        whole = len(data) == min(end * _PAGE_BYTES, file_size - block * _BLOCK_BYTES) - first * _PAGE_BYTES
        if not whole or any(page[:8] != _digest(name, n, page[8:]) for n, page in enumerate(pages, first)):
            with contextlib.suppress(OSError):
                os.unlink(path)
            raise CorpusError(
                f"{path}, a cached part of {origin}, is damaged: it does not match its checksum. It is now removed, "
                "so reading again fetches the original. Check the cache's disk.",
                file=path,
                reason="is damaged: it does not match its checksum",
            )
        return memoryview(data)[start - first * _PAGE_BYTES : stop - first * _PAGE_BYTES]

    def _save(self, name: str, data: memoryview) -> None:
        pages = [data[at : at + _PAGE_BYTES] for at in range(0, len(data), _PAGE_BYTES)]
        stored = b"".join([part for n, page in enumerate(pages) for part in (_digest(name, n, page), page)])
        if len(stored) > self.size:
            return
        entry, temporary = Path(self.folder, name), Path(self.folder, "rollmill-cache.tmp")
        try:
            with self._locked() as ledger:
                if entry.exists():
                    return
                # The count is raised first, so a kill leaves it too high, which the next eviction corrects.
                counted = os.pread(ledger, 20, 0)
                if counted.isdigit():
                    used = int(counted)
                else:
                    used = self._evict(self.size - len(stored))
                if used + len(stored) > self.size:
                    used = self._evict(int(self.size * (1 - _ROOM_AFTER_EVICTION)) - len(stored))
                os.pwrite(ledger, b"%020d" % (used + len(stored)), 0)
                temporary.write_bytes(stored)
                local.sync(temporary)
                temporary.replace(entry)
        except OSError as error:
            raise failures.explain(error, "write to the cache", self.folder) from error

    def _evict(self, keep: int) -> int:
        """Remove the entries that were read longest ago, until at most `keep` bytes are left. Returns what is."""
        entries = []
        for entry in os.scandir(self.folder):
            if _ENTRY.fullmatch(entry.name):
                with contextlib.suppress(FileNotFoundError):
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        used = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if used <= keep:
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        return used

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """The file that holds the entries' total size. One writer has it at a time; readers do not need it."""
        os.makedirs(self.folder, exist_ok=True)
        ledger = os.open(f"{self.folder}/rollmill-cache.lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            fcntl.flock(ledger, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked meanwhile.
            os.close(ledger)


def _key(file: FileRef) -> str:
    return xxhash.xxh3_128_hexdigest(f"{file.path} {file.size} {file.checksum}".encode())


def _digest(entry: str, page: int, data: memoryview) -> bytes:
    return xxhash.xxh3_64_digest(data, xxhash.xxh3_64_intdigest(entry.encode(), page))


def _parts(start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """The blocks that a range of a file lies in, each with the part of it that is wanted."""
    for block in range(start // _BLOCK_BYTES, -(-stop // _BLOCK_BYTES)):
        base = block * _BLOCK_BYTES
        yield block, max(start - base, 0), min(stop - base, _BLOCK_BYTES)
