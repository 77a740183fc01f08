"""Temporary folders that do not pile up when their process is killed."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
import weakref
from functools import cache
from pathlib import Path

_PREFIX = "rollmill-scratch-"
_SECONDS_TO_LOCK = 60


class ScratchFolder:
    """A folder below TMPDIR, locked while its owner lives. The next process removes those left unlocked."""

    def __init__(self) -> None:
        _remove_abandoned()
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        lock = os.open(self.path, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        self.remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())


def _remove(path: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked child.
        shutil.rmtree(path, ignore_errors=True)
    os.close(lock)


@cache
def _remove_abandoned() -> None:
    for path in Path(tempfile.gettempdir()).glob(_PREFIX + "*"):
        with contextlib.suppress(OSError):
            lock = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if time.time() - path.stat().st_mtime > _SECONDS_TO_LOCK:
                    shutil.rmtree(path)
            finally:
                os.close(lock)
