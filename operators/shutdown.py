"""Closing writers when the interpreter exits."""

import atexit
import concurrent.futures.thread  # noqa: F401  Its hook must be registered before ours, so that it runs after.
import sys
import threading
from collections.abc import Callable

from .errors import RollmillError
from .units import printable

_closers: dict[Callable[[], object], None] = {}
_is_closing = threading.Event()


def can_start_threads() -> bool:
    """Pools refuse work once the main thread has ended, and Python 3.12.0 to 3.12.2 refuse threads even sooner."""
    return threading.main_thread().is_alive() and not _is_closing.is_set()


def close_at_exit(close: Callable[[], object]) -> None:
    _closers[close] = None


def forget(close: Callable[[], object]) -> None:
    _closers.pop(close, None)


def _close_all() -> None:
    _is_closing.set()
    while _closers:
        try:
            _closers.popitem()[0]()
        except RollmillError as error:
            lines = f"rollmill: error[{error.code}]: {error}".split("\n")
            print(*map(printable, lines), sep="\n", file=sys.stderr)


def _close_early() -> None:
    """By the time of `atexit`, thread pools refuse work, and S3 clients need one to look up a host."""
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    if all(thread.daemon or thread.name.startswith(("asyncio", "rollmill")) for thread in others):
        _close_all()


atexit.register(_close_all)
if hasattr(threading, "_register_atexit"):
    threading._register_atexit(_close_early)
