"""Writing many files into a folder."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from ..errors import StorageError
from ..storage import Location, failures, local
from ..storage.location import PARALLEL_REQUESTS
from .files import Sizes

_UNSENT_TO_DISK_BYTES, _UNSENT_TO_BUCKET_BYTES = 8 * 2**20, 64 * 2**20
_SMALL_FILE_BYTES = 256 * 2**10
_HELD_BYTES = 8 * 2**20


class Output:
    """All files are durable once the `with` block ends.

    Waiting for the store overlaps with the caller's work. Small local files are written at once and synced together.
    With `confirm`, a file is held until a call of it that began after the file was put has returned.
    """

    def __init__(self, folder: Location, *, read_back: bool, confirm: Callable[[], None] | None = None) -> None:
        self.sizes: Sizes = {}
        self._folder, self._read_back, self._confirm = folder, read_back, confirm
        self._held: deque[tuple[str, bytes]] = deque()
        self._held_bytes = 0
        self._pool = ThreadPoolExecutor(PARALLEL_REQUESTS)
        self._unsent: deque[tuple[int, Future[None]]] = deque()
        self._unsent_bytes = 0
        self._most_unsent = _UNSENT_TO_BUCKET_BYTES
        if folder.is_local:
            self._most_unsent = _UNSENT_TO_DISK_BYTES

    def put(self, key: str, data: bytes) -> None:
        self.sizes[key] = len(data)
        self._held.append((key, data))
        self._held_bytes += len(data)
        if self._confirm is None or self._held_bytes >= _HELD_BYTES:
            self._release()

    def _release(self) -> None:
        if self._confirm:
            self._confirm()
        while self._held:
            self._send(*self._held.popleft())
        self._held_bytes = 0

    def _send(self, key: str, data: bytes) -> None:
        if self._folder.is_local and len(data) < _SMALL_FILE_BYTES:
            self._write(key, data, sync=False)
            return
        self._unsent.append((len(data), self._pool.submit(self._write, key, data, sync=True)))
        self._unsent_bytes += len(data)
        while self._unsent and (self._unsent_bytes > self._most_unsent or self._unsent[0][1].done()):
            self._wait()

    def _write(self, key: str, data: bytes, *, sync: bool) -> None:
        file = self._folder / key
        file.write(data, sync=sync)
        if self._read_back and file.read() != data:
            raise StorageError(
                f"{file} does not read back as it was written. Check the disk or store, then run again.", file=file
            )

    def _wait(self) -> None:
        size, written = self._unsent.popleft()
        self._unsent_bytes -= size
        written.result()

    def __enter__(self) -> Self:
        if self._folder.is_local:
            with failures.explained("write", self._folder):
                local.make_folder(Path(self._folder.path))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._release()
                while self._unsent:
                    self._wait()
                self._folder.sync_files([key for key, size in self.sizes.items() if size < _SMALL_FILE_BYTES])
        finally:
            self._pool.shutdown(cancel_futures=True)
