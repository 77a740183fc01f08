"""Progress on stderr: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from contextlib import ExitStack
from typing import Self

from ...operators.storage import handover, waits
from ...operators.units import format_duration

_SECONDS_BETWEEN_LINES = 10
_QUIET_SECONDS = 5  # After which a store is asked whether it makes the workers wait.


def print_wait(label: str) -> None:
    print(f"{label}: {waits.current()}", file=sys.stderr, flush=True)


class Progress:
    def __init__(self, label: str, total: int, unit: str, *, visible: bool, before: int = 0) -> None:
        self._label, self._total, self._unit, self._before = label, total, unit, before
        self._done = 0
        self._visible = visible and total > 0
        self._started = self._printed_at = time.monotonic()
        self._printed_done = -1
        self._heard_at = self._started
        self._resources = ExitStack()
        self._bar = None
        if self._visible and sys.stderr.isatty():
            from rich import console, progress

            self._bar = progress.Progress(
                progress.TextColumn(label, markup=False),
                progress.BarColumn(),
                progress.TextColumn("{task.description}", markup=False),
                console=console.Console(stderr=True),
            )
            self._task = self._bar.add_task(self._status(), total=total)

    def advance(self, amount: int) -> None:
        self._done += amount
        if amount:
            self._heard_at = time.monotonic()
        elif self._visible and time.monotonic() - self._heard_at >= _QUIET_SECONDS:
            self._heard_at = time.monotonic()
            handover.look_for_waits()
        if self._bar:
            self._bar.update(self._task, completed=self._done, description=self._status())
        elif time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self._print()

    def _status(self) -> str:
        status = f"{self._before + self._done:,}/{self._before + self._total:,} {self._unit}"
        wait = waits.current()
        if wait:
            return f"{status}, {wait}"
        if not self._done:
            return status
        rate = self._done / max(time.monotonic() - self._started, 1e-6)
        left = format_duration(max(0, self._total - self._done) / rate)
        return f"{status}, {rate:,.{0 if rate >= 100 else 1}f}/s, {left} left"

    def _print(self) -> None:
        self._printed_at, self._printed_done = time.monotonic(), self._done
        if self._visible:
            print(f"{self._label}: {self._status()}", file=sys.stderr, flush=True)

    def _show_wait(self) -> None:
        if self._bar:
            self._bar.update(self._task, description=self._status())
        else:
            self._print()

    def __enter__(self) -> Self:
        if self._visible:
            self._resources.enter_context(waits.shown_by(self._show_wait))
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()
        if self._bar:
            self._bar.stop()
        elif self._done and self._done != self._printed_done:
            self._print()
