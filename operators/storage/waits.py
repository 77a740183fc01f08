"""Telling the user that a store's rate limit makes a job wait."""

import contextlib
import time
from collections.abc import Callable, Iterator

from ..logs import logger_for
from ..units import format_duration

_log = logger_for(__name__)

_SAME_WAIT_SECONDS = 3  # Ends that lie this close are one wait, told by several replies.

_listeners: list[Callable[[], object]] = []
_reason, _until = "", 0.0


def begin(reason: str, seconds: float) -> None:
    """Note that requests are held back for this long."""
    global _reason, _until
    until = time.monotonic() + seconds
    if current() and until < _until + _SAME_WAIT_SECONDS:
        return
    _reason, _until = reason, until
    _log.info("A request is %s", current())
    if _listeners:
        _listeners[-1]()


def current() -> str | None:
    """The wait that is going on, as a phrase."""
    left = _until - time.monotonic()
    if left <= 0:
        return None
    return f"waiting {format_duration(left)} for {_reason}"


@contextlib.contextmanager
def shown_by(listener: Callable[[], object]) -> Iterator[None]:
    """Have the innermost listener called, in any thread, when a wait begins."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
