"""Reading the clock of a store, which is the one clock that all its writers share."""

import os
import tempfile
from pathlib import Path

from . import failures, local
from .location import Location


def present(folder: Location) -> float | None:
    """The store's time in seconds since 1970, if it tells it. This needs no free space and leaves no file.

    That of S3 may be a second behind.
    """
    if folder.is_local:
        with failures.explained("write", folder):
            return _disk_time(Path(folder.path))
    if folder.scheme == "s3":
        return folder.server_time()
    return None


def _disk_time(folder: Path) -> float:
    local.make_folder(folder)
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
            return os.fstat(file.fileno()).st_mtime
    except OSError:  # A full disk may have no room even for an empty file.
        os.utime(folder)
        return folder.stat().st_mtime


def arrival(file: Location) -> float:
    """When a file came to a disk or was last touched there, which no copy can date back. Zero if that is unknown."""
    if not file.is_local:
        return 0.0
    try:
        return os.lstat(file.path).st_ctime
    except OSError:
        return 0.0
