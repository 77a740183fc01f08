"""Where pieces of work run. `ray_executors` has the other places."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from .stopping import Stop, obeying


class WornOut(Exception):
    """Work on an actor raises this before it starts a piece, to have the actor replaced."""


@dataclass(eq=False)
class Ticket:
    """A piece, from when it is first handed out until one attempt's result is received."""

    piece: object
    number: int  # Its place among the pieces.
    attempts: list["Attempt"] = field(default_factory=list)  # Those that are running.
    losses: int = 0
    memory_kills: int = 0


@dataclass(eq=False)
class Attempt:
    ticket: Ticket
    is_backup: bool = False  # Another attempt still runs, but is slow.
    submitted: float = field(default_factory=time.monotonic)
    result: object = None
    traffic: Counter[str] = field(default_factory=Counter)
    error: BaseException | None = None  # The work raised it.
    lost: str | None = None  # Why the worker vanished, in which case the piece can be tried again.
    out_of_memory: bool = False

    @property
    def piece(self) -> object:
        return self.ticket.piece


class Executor(Protocol):
    @property
    def workers(self) -> int:
        """How many pieces can run at once, just now."""

    @property
    def has_room(self) -> bool: ...

    def submit(self, attempt: Attempt) -> None: ...

    def wait(self, seconds: float) -> list[Attempt]:
        """The attempts that have ended, waiting up to `seconds` for the first."""

    def abandon(self, attempt: Attempt) -> None:
        """Stop an attempt whose result is no longer wanted."""

    def close(self) -> None:
        """Abandon whatever still runs."""


class InProcess:
    workers = 1

    def __init__(self, work: Callable[[Any], object], stop: Stop) -> None:
        self._work, self._stop = work, stop
        self._ended: list[Attempt] = []

    def __str__(self) -> str:
        return "in this process"

    @property
    def has_room(self) -> bool:
        return not self._ended

    def submit(self, attempt: Attempt) -> None:
        with obeying(self._stop):
            attempt.result = self._work(attempt.piece)
        self._ended.append(attempt)

    def wait(self, seconds: float) -> list[Attempt]:
        ended, self._ended = self._ended, []
        return ended

    def abandon(self, attempt: Attempt) -> None:
        pass

    def close(self) -> None:
        pass
