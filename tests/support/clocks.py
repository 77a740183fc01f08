"""Clocks that are wrong, and time that passes."""

import contextlib
import os
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

DAY = 86_400


def age(url, days):
    """Let time pass, as the store's clock tells it."""
    for path in Path(url).rglob("*"):
        os.utime(path, (path.stat().st_mtime - days * DAY,) * 2)


def time_limit_held_until(condition):
    """No job in this process sees its time limit pass before `condition()` holds, however slow the machine is."""
    clock = SimpleNamespace(time=lambda: time.time() if condition() else 0)
    return mock.patch("rollmill.pipelines.runtime.scheduling.stopping.time", clock)


@contextlib.contextmanager
def writer_clock(days):
    """This process is ahead by so many days, and the store is right."""
    real = time.time_ns
    with mock.patch("time.time_ns", side_effect=lambda: real() + round(days * DAY * 1e9)):
        yield


@contextlib.contextmanager
def machine_clock(url, days):
    """The disk is as wrong as the process, as it is on a machine of its own."""
    before = set(Path(url).rglob("*"))
    try:
        with (
            writer_clock(days),
            mock.patch("rollmill.operators.storage.clock.present", side_effect=lambda _: time.time_ns() / 1e9),
        ):
            yield
    finally:
        for path in set(Path(url).rglob("*")) - before:
            os.utime(path, (path.stat().st_mtime + days * DAY,) * 2)
