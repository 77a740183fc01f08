"""Writing to a local disk so that a file appears whole and survives a power cut."""

import contextlib
import ctypes
import errno
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..errors import StorageError

_LARGEST_READ_BYTES = 2**30  # One system call reads no more than about twice this.
_HALF_WRITTEN = re.compile(r"(.*/)?\.[0-9a-f]{16}\.tmp")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # From Linux's headers.


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def is_half_written(name: str) -> bool:
    """Whether it is the temporary file of a write, which a kill leaves behind."""
    return name.endswith(".tmp") and bool(_HALF_WRITTEN.fullmatch(name))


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
    with _publishing(target, secrets.token_hex(8), exclusive=exclusive) as temporary:
        fill(temporary)


def writing(target: Path) -> contextlib.AbstractContextManager[Path]:
    """A temporary file that becomes `target`. Several may be written at once, and the last to end stays."""
    return _publishing(target, _mark(target) + secrets.token_hex(4), exclusive=False)


def remove_attempts(target: Path) -> None:
    for attempt in target.parent.glob(f".{_mark(target)}????????.tmp"):
        attempt.unlink(missing_ok=True)


def _mark(target: Path) -> str:
    return f"{zlib.crc32(os.fsencode(target.name)):08x}"


@contextlib.contextmanager
def _publishing(target: Path, token: str, *, exclusive: bool) -> Iterator[Path]:
    make_folder(target.parent)
    temporary = target.with_name(f".{token}.tmp")
    try:
        yield temporary
        sync(temporary)
        if exclusive:
            _link(temporary, target)
        else:
            os.replace(temporary, target)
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
            "Nothing was committed. Write the corpus to another disk or to an s3:// URL; a copy can be read here.",
            file=target,
            reason="its file system has no hard links",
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


def copy_unsynced(path: str, target: str) -> None:
    """Our files are replaced and never changed, so a second name serves as a copy where the disk allows one."""
    _make_parent(target)
    temporary = os.path.join(os.path.dirname(target), f".{secrets.token_hex(8)}.tmp")
    try:
        os.link(path, temporary)
    except OSError:
        shutil.copyfile(path, temporary)
    os.replace(temporary, target)


def exchange(first: str, second: str) -> bool:
    """Swap the names of two folders in one step. False where that cannot be done, as on NFS or outside Linux."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None:
        return False
    return bool(rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0)


def remove_tree(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _make_parent(path: str) -> None:
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)


def sync_below(folder: str, names: Sequence[str]) -> None:
    """Sync files inside a folder, and every folder on the way to them."""
    if not names:
        return
    between = {name[:at] for name in names for at, character in enumerate(name) if character == "/"}
    for name in (*names, *between, ""):
        sync(os.path.join(folder, name))


def read(path: str, start: int, stop: int | None) -> bytes:
    with open(path, "rb") as file:
        file.seek(start)
        if stop is None:
            return file.read()
        # Never ask for more than is there: Python allocates the whole request first.
        return file.read(max(0, min(stop, os.fstat(file.fileno()).st_size) - start))


def read_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        parts = []
        for start, stop in ranges:
            if 0 <= stop - start <= _LARGEST_READ_BYTES:
                parts.append(memoryview(os.pread(descriptor, stop - start, start)))
            else:
                parts.append(memoryview(read(path, start, stop)))
        return parts
    finally:
        os.close(descriptor)
