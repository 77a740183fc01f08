"""Room on a local disk for one commit, since `gc` must commit before it may delete."""

import contextlib
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from ...storage import FileInfo, local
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


@contextlib.contextmanager
def borrowed(store: CorpusFiles, files: Sequence[FileInfo], snapshot_bytes: int) -> Iterator[list[str]]:
    """Make room for a snapshot where there is no reserve, by moving a few of these files below TMPDIR.

    Links take their places, so they can be read meanwhile, and after a kill. This gives the names of those that were
    moved, and puts back those that the block has not deleted.
    """
    copies: dict[str, Path] = {}
    needed = _LEAST_BYTES + 2 * snapshot_bytes
    folder = None
    if store.root.is_local:
        with contextlib.suppress(OSError):  # TMPDIR may be full too.
            folder = tempfile.mkdtemp(prefix="rollmill-")  # Short, as a long link takes up a block itself.
            wanted = needed
            for file in sorted(files, key=lambda file: abs(file.size - needed)):
                path = Path(store.root.path, file.name)
                if wanted > 0 and file.size and path.exists() and not path.is_symlink():
                    copies[file.name] = _move_behind_link(path, Path(folder, str(len(copies))))
                    wanted -= file.size
            local.sync(store.root.path)
    try:
        yield list(copies)
    finally:
        with contextlib.suppress(OSError):  # Without room to put a file back, its link and its copy stay.
            for name, copy in copies.items():
                path = Path(store.root.path, name)
                if path.is_symlink():
                    local.publish(path, partial(shutil.copy2, copy))
            if folder:
                shutil.rmtree(folder)


def _move_behind_link(file: Path, copy: Path) -> Path:
    local.publish(copy, partial(shutil.copy2, file))
    link = file.with_name(f".{secrets.token_hex(8)}.tmp")
    link.symlink_to(copy)
    link.replace(file)
    return copy
