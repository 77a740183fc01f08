"""Ending a job early, on a signal or at its time limit, without losing what is finished."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a job, after it committed what was finished."""

    report: dict[str, Any] | None = None


@dataclass
class Stop:
    deadline: float = math.inf  # By the wall clock, which workers share.
    outer: "Stop | None" = None  # That of what runs this job. Only the main thread gets signals.
    has_signal: bool = False

    @property
    def signalled(self) -> bool:
        return self.has_signal or (self.outer is not None and self.outer.signalled)

    @property
    def is_due(self) -> bool:
        return self.signalled or time.time() >= self.deadline


_current: ContextVar[Stop | None] = ContextVar("stop", default=None)


def new_stop() -> Stop:
    return Stop(outer=_current.get())


def should_stop() -> bool:
    """For a piece of work to ask between episodes. If true, it returns what it has."""
    stop = _current.get()
    return stop is not None and stop.is_due


@contextlib.contextmanager
def obeying(stop: Stop) -> Iterator[None]:
    token = _current.set(stop)
    try:
        yield
    finally:
        _current.reset(token)


@contextlib.contextmanager
def catching_signals(stop: Stop) -> Iterator[None]:
    """The first signal asks the job to stop. The second does not wait."""

    def handle(number: int, frame: object) -> None:
        if stop.signalled:
            raise KeyboardInterrupt
        stop.has_signal = True

    with _handling(_SIGNALS, handle):
        yield


@contextlib.contextmanager
def interrupting_on_sigterm() -> Iterator[None]:
    """While a job plans, SIGTERM acts as Ctrl-C does, so that Ray is shut down and the error is reported."""
    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield  # The program has a handler of its own.
        return
    with _handling([signal.SIGTERM], signal.default_int_handler):
        yield


@contextlib.contextmanager
def _handling(numbers: Iterable[int], handle: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    before = {}
    if threading.current_thread() is threading.main_thread():
        before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
