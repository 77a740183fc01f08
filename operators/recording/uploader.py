"""The thread that commits a recorder's spool, and those that earlier recorders left."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path

from ..errors import RollmillError, StorageError, describe
from ..storage import failures
from ..units import counted
from .assembler import Warn
from .courier import Courier
from .spool import Spool


class Uploader:
    def __init__(
        self, courier: Courier, spool: Spool, folder: Path, warn: Warn, fail: Callable[[Exception], None]
    ) -> None:
        self.committed = 0  # Of this recorder's own episodes.
        self._courier, self._spool, self._warn, self._fail = courier, spool, warn, fail
        self._left_over = list(Spool.abandoned(folder))
        self._lock = threading.Lock()
        self._wanted = threading.Event()
        self._closed = False
        self._wanted.set()
        threading.Thread(target=self._run, name="rollmill-upload", daemon=True).start()

    def wake(self) -> None:
        self._wanted.set()

    def deliver(self) -> None:
        """Commit all that waits, in the caller's thread."""
        with self._lock:
            if self._closed:
                return
            try:
                while self._left_over:
                    self._recover(self._left_over[0])
                    self._left_over.pop(0).release()
                self.committed += self._courier.deliver(self._spool, self._spool.waiting())
            except RollmillError as error:
                if not self._spool.waiting():
                    self._warn("left over", f"{error} An earlier recorder's episodes go on waiting in their spool.")
                    return
                raise type(error)(
                    f"{error} The episodes that are not committed are kept in {self._spool.path}, and the next "
                    "recorder for this corpus uploads them."
                ) from error

    def _recover(self, spool: Spool) -> None:
        """A spool that cannot be committed must not stop this recorder."""
        try:
            if added := self._courier.deliver(spool, spool.waiting()):
                self._warn(str(spool.path), f"Committed {counted(added, 'episode')} that an earlier recorder left.")
        except (RollmillError, OSError, ValueError, KeyError) as error:
            if isinstance(error, StorageError) and failures.is_passing(error):
                raise
            self._warn(
                str(spool.path),
                f"The episodes that an earlier recorder left in {spool.path} cannot be committed: {describe(error)} "
                "Remove that folder to give them up.",
            )

    def _run(self) -> None:
        pauses, pause, told = failures.pauses(1.0, 10.0), None, False
        while not self._closed:
            self._wanted.wait(pause)
            self._wanted.clear()
            try:
                self.deliver()
                pauses, pause, told = failures.pauses(1.0, 10.0), None, False
            except Exception as error:
                pause = next(pauses)
                if failures.is_passing(error):
                    self._warn("outage", f"Recording goes on, and uploads resume when the store answers. {error}")
                elif not told:
                    told = True
                    self._fail(error)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for spool in (*self._left_over, self._spool):
                spool.release()
        self._wanted.set()
