"""Reading the clock of a store, which is the one clock that all its writers share."""

import os

from .location import Location


def present(folder: Location) -> float | None:
    """The store's time in seconds since 1970, if it tells it. This needs no free space and leaves no file.

    That of a bucket may be a second behind.
    """
    return folder.store.time(folder.path)


def arrival(file: Location) -> float:
    """When a file came to a disk or was last touched there, which no copy can date back. Zero if that is unknown."""
    if not file.is_local:
        return 0.0
    try:
        return os.lstat(file.path).st_ctime
    except OSError:
        return 0.0
