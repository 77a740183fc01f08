"""Writing to a local disk so that a file appears whole and survives a power cut."""

import errno
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import StorageError

_LARGEST_READ_BYTES = 2**30  # One system call reads no more than about twice this.


def sync(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        try:
            folder.mkdir(exist_ok=True)
        except FileExistsError:
            raise OSError(f"{folder} is a file, not a folder") from None
        sync(folder.parent)


def publish(target: Path, fill: Callable[[Path], object], *, exclusive: bool = False) -> None:
    """Fill a temporary file and give it the name `target`. If `exclusive`, an existing one raises FileExistsError."""
    make_folder(target.parent)
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        fill(temporary)
        sync(temporary)
        (_link if exclusive else os.replace)(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    sync(target.parent)


def _link(file: Path, target: Path) -> None:
    try:
        os.link(file, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        raise StorageError(
            f"Cannot commit {target}: its file system has no hard links, as with exFAT, FAT and mounted buckets. "
            "Nothing was committed. Write the corpus to another disk or to an s3:// URL; a copy can be read here."
        ) from error


def publish_unsynced(target: str, data: bytes) -> None:
    """Syncing many small files together afterwards, with `sync_below`, costs a tenth of syncing each in turn."""
    temporary = os.path.join(os.path.dirname(target), f".{secrets.token_hex(8)}.tmp")
    _make_parent(target)
    with open(temporary, "wb") as file:
        file.write(data)
    os.replace(temporary, target)


def move_unsynced(path: str, target: str) -> None:
    _make_parent(target)
    os.replace(path, target)


def _make_parent(path: str) -> None:
    if not os.path.isdir(folder := os.path.dirname(path)):
        os.makedirs(folder, exist_ok=True)


def sync_below(folder: str, names: Sequence[str]) -> None:
    """Sync files inside a folder, and every folder on the way to them."""
    between = {name[:at] for name in names for at, character in enumerate(name) if character == "/"}
    for name in (*names, *between, "") if names else ():
        sync(os.path.join(folder, name))


def read(path: str, start: int, stop: int | None) -> bytes:
    with open(path, "rb") as file:
        file.seek(start)
        # Never ask for more than is there: Python allocates the whole request first.
        return file.read(-1 if stop is None else max(0, min(stop, os.fstat(file.fileno()).st_size) - start))


def read_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return [
            memoryview(
                os.pread(descriptor, stop - start, start)
                if 0 <= stop - start <= _LARGEST_READ_BYTES
                else read(path, start, stop)
            )
            for start, stop in ranges
        ]
    finally:
        os.close(descriptor)
