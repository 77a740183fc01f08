"""Temporary files and folders that do not pile up when their process is killed."""

import contextlib
import fcntl
import itertools
import os
import shutil
import tempfile
import time
import weakref
from functools import cache
from pathlib import Path

_PREFIX = "rollmill-scratch-"
_SECONDS_TO_LOCK = 60


class _ProcessFolder:
    """A folder below TMPDIR, locked while it is in use. The next process removes those left unlocked.

    A lock takes an open file, so all of a process's temporary files and folders share one.
    """

    def __init__(self) -> None:
        _remove_abandoned()
        self._path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._numbers = itertools.count()
        lock = os.open(self._path, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        # A recorder's commit at exit may still need it.
        weakref.finalize(self, _unlock, self._path, lock, os.getpid()).atexit = False

    def new_path(self) -> Path:
        return self._path / str(next(self._numbers))


_in_use: weakref.WeakValueDictionary[tuple[int, str], _ProcessFolder] = weakref.WeakValueDictionary()


def _process_folder() -> _ProcessFolder:
    key = os.getpid(), tempfile.gettempdir()
    folder = _in_use.get(key)
    if folder is None:
        folder = _in_use[key] = _ProcessFolder()
    return folder


class ScratchFolder:
    """A temporary folder, which goes with this object or at `remove()`."""

    def __init__(self) -> None:
        parent = _process_folder()
        self.path = parent.new_path()
        self.path.mkdir()
        self.remove = weakref.finalize(self, _remove, parent, self.path, os.getpid())


def scratch_file(owner: object) -> Path:
    """A path for a temporary file, which goes with its owner, and lasts through the commit at exit."""
    parent = _process_folder()
    path = parent.new_path()
    weakref.finalize(owner, _remove, parent, path, os.getpid()).atexit = False
    return path


def _remove(parent: _ProcessFolder, path: Path, owner: int) -> None:
    """Being given the parent keeps that alive until now."""
    if os.getpid() != owner:  # A forked child.
        return
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _unlock(path: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:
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
