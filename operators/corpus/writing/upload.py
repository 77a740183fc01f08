"""The one way by which a shard that was written elsewhere gets into a corpus."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable
from pathlib import Path

from ...errors import StorageError, file_error
from ...logs import logger_for
from ...storage import Location, failures, local
from ...storage.location import in_parallel
from ..commits import garbage
from ..files.file_ref import FileRef
from ..files.store import CorpusFiles
from ..shards.description import Shard

_log = logger_for(__name__)

# Other errors, such as too many open files, say nothing about the file.
_UNREADABLE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EIO)


class DamagedFileError(StorageError):
    """A local file is no longer what was written, so trying again cannot help."""


def explain_unreadable(error: OSError, path: Path) -> StorageError:
    if error.errno in _UNREADABLE:
        return file_error(DamagedFileError, path, f"cannot be read: {error.strerror}")
    return failures.explain(error, "read", path)


def check_local(path: Path, expected: FileRef) -> None:
    """Raise DamagedFileError unless the file has the expected size and checksum."""
    try:
        found = FileRef.of_local(expected.path, path)
    except OSError as error:
        raise explain_unreadable(error, path) from error
    if found.size != expected.size:
        raise file_error(DamagedFileError, path, f"is damaged: expected {expected.size:,} bytes, found {found.size:,}")
    if found.checksum != expected.checksum:
        reason = f"is damaged: expected checksum {expected.checksum}, found {found.checksum}"
        raise file_error(DamagedFileError, path, reason)


class ShardUpload:
    """Copies one sealed shard from a local folder into a corpus, once its files match their checksums.

    Every attempt takes a new id, and first removes what the one before left, so failures pile up no copies.
    """

    def __init__(self, shard: Shard, folder: Path, corpus: CorpusFiles) -> None:
        self._shard, self._folder, self._corpus = shard, folder, corpus
        self._unfinished: Shard | None = None
        self._stored: Shard | None = None

    def run(self, check_corpus: Callable[[], None] = lambda: None) -> Shard:
        """The shard as the corpus holds it. After a failure, call it again. After a success, it copies nothing.

        `check_corpus` raises if the corpus has gone. What was copied to its place meanwhile is then removed.
        """
        if self._stored is None:
            self._remove_unfinished()
            for name, file in self._shard.files.items():
                check_local(self._folder / name, file)
            self._unfinished = self._shard.under_new_id()
            files = self._unfinished.files
            in_parallel(lambda name: _copy(self._folder / name, self._corpus.location_of(files[name])), files)
            try:
                check_corpus()
            except StorageError:
                self._remove_unfinished()
                raise
            self._stored, self._unfinished = self._unfinished, None
        return self._stored

    def _remove_unfinished(self) -> None:
        """No commit can name these files, as `run` never returned them."""
        if self._unfinished is None:
            return
        try:
            garbage.remove(self._corpus, [file.path for file in self._unfinished.files.values()])
        except StorageError as error:
            if failures.is_passing(error):
                raise
            _log.info("The files of a failed upload are left to `gc`: %s", error)  # Some writers may not delete.
        self._unfinished = None


def _copy(path: Path, target: Location) -> None:
    if target.is_local:
        with contextlib.suppress(OSError):  # Links need one file system, of a kind that has them.
            os.utime(path)  # A link keeps the file's time, by which `gc` would take it for an old leftover.
            local.publish(Path(target.path), lambda temporary: os.link(path, temporary))
            return
    target.upload(path)
