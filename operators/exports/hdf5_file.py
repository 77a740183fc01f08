"""An HDF5 file whose every write is checked."""

from __future__ import annotations

import io
import os
from pathlib import Path

import h5py


class CheckedHdf5:
    """HDF5 writes much of its data as objects close, where it drops errors, and it can crash after seeing one.

    So it writes through a file that never fails. `check` raises the first error that there was.
    """

    def __init__(self, path: Path) -> None:
        """Make the file, or add to it if it is there."""
        mode = "w"
        if path.exists():
            mode = "r+"
        self._disk = _ForgivingFile(path)
        self.root = h5py.File(self._disk, mode)

    def check(self) -> None:
        if self._disk.error:
            raise self._disk.error

    def close(self) -> None:
        """It may be called again. Call `check` afterwards, as closing writes too."""
        self.root.close()
        self._disk.close()


class _ForgivingFile(io.RawIOBase):
    """After the first failure, writes go to memory, so that HDF5 still reads back what it wrote until it is closed."""

    def __init__(self, path: Path) -> None:
        self.error: OSError | None = None
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._position, self._size = 0, os.fstat(self._descriptor).st_size
        self._unwritten: list[tuple[int, bytes]] = []

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def write(self, data: memoryview) -> int:  # type: ignore[override]
        rest = memoryview(data)
        size = len(rest)
        try:
            while rest and not self.error:
                rest = rest[os.pwrite(self._descriptor, rest, self._position + size - len(rest)) :]
        except OSError as error:
            self.error = error.with_traceback(None)  # Its frames would point into HDF5's buffer.
        if self.error:
            self._unwritten.append((self._position, bytes(data)))
        self._position += size
        self._size = max(self._size, self._position)
        return size

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        view, start = memoryview(buffer), self._position
        view[:] = os.pread(self._descriptor, len(view), start).ljust(len(view), b"\0")
        for offset, data in self._unwritten:
            first, stop = max(start, offset), min(start + len(view), offset + len(data))
            if first < stop:
                view[first - start : stop - start] = data[first - offset : stop - offset]
        self._position += len(view)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        assert size is not None
        self._size = size
        try:
            os.ftruncate(self._descriptor, size)
        except OSError as error:
            self.error = self.error or error
        return size

    def close(self) -> None:
        if not self.closed:
            super().close()
            os.close(self._descriptor)
