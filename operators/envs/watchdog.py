"""Noticing that an environment or a policy has hung."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Iterator

_SIGNAL = signal.SIGALRM
_GRACE_SECONDS = 3.0


class Hung(BaseException):
    """Raised in code that has hung. It is not an Exception, so that this code does not swallow it."""


class Watchdog:
    """Interrupts code that has hung. The watched code adds to `beats` as it makes progress.

    When that stops, `Hung` is raised in it. Native code may never let that happen; with `may_exit`, the process then
    ends, from a thread of C that needs no interpreter lock.
    """

    def __init__(self, seconds: float, *, may_exit: bool) -> None:
        self.seconds = seconds
        self.beats = 0
        self.is_paused = False  # While our own code works, which may wait long for a store.
        self._may_exit = may_exit
        self._stuck_at: int | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        can_interrupt = threading.current_thread() is threading.main_thread()
        if not self.seconds or not (can_interrupt or self._may_exit):
            yield
            return
        before = None
        if can_interrupt:
            before = signal.signal(_SIGNAL, self._interrupt)
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=(done, can_interrupt), name="rollmill-watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stuck_at = None
            done.set()
            thread.join()
            if can_interrupt:
                signal.signal(_SIGNAL, before or signal.SIG_DFL)

    def _interrupt(self, *_: object) -> None:
        if self._stuck_at == self.beats and not self.is_paused:
            self._stuck_at = None
            raise Hung

    def _watch(self, done: threading.Event, can_interrupt: bool) -> None:
        seen, since = None, 0.0
        with open(os.devnull, "w") as nowhere:
            while True:
                if self.beats != seen or self.is_paused:
                    seen, since = self.beats, time.monotonic()
                    if self._may_exit:
                        limit = min(self.seconds + _GRACE_SECONDS, 1e8)
                        faulthandler.dump_traceback_later(limit, file=nowhere, exit=True)
                elif can_interrupt and time.monotonic() - since > self.seconds:
                    self._stuck_at, since = seen, time.monotonic()
                    signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
                if done.wait(min(1.0, self.seconds / 4)):
                    break
            if self._may_exit:
                faulthandler.cancel_dump_traceback_later()
