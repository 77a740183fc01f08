"""Room on a local disk for one commit, since `gc` must commit before it may delete."""

import contextlib
import hashlib
import os
from pathlib import Path

from .store import CorpusFiles

_NAME = ".reserve"
_LEAST_BYTES = 16 * 2**10


def keep(store: CorpusFiles, snapshot_bytes: int) -> None:
    """Hold room for a snapshot of about this size. Where there is none to be had, a later commit tries again."""
    if not store.root.is_local:
        return
    path = Path(store.root.path, _NAME)
    needed = _LEAST_BYTES + 2 * snapshot_bytes
    with contextlib.suppress(OSError):
        if not path.exists() or path.stat().st_size < needed:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
                file.write(hashlib.shake_128().digest(needed + snapshot_bytes))  # No file system can compress these.


def release(store: CorpusFiles) -> None:
    if store.root.is_local:
        (store.root / _NAME).remove()
        store.root.sync_files(["manifest"])  # Some file systems reuse space only once its release is on disk.
