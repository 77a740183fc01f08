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


class OpenAttempts:
    """The attempts that overlapping work has begun, and has yet to give a result for."""

    def __init__(self) -> None:
        self.attempts: list[Attempt] = []

    def after_call(self, attempt: Attempt) -> list[Attempt]:
        """Those that have ended. `attempt` holds what came of the call: results by piece, an error or a loss."""
        if attempt.error:
            return [attempt]
        self.attempts.append(attempt)
        results: Any = attempt.result
        ended = [each for each in self.attempts if attempt.lost or each.piece in results]
        self.attempts = [each for each in self.attempts if each not in ended]
        for each in ended:
            each.lost, each.out_of_memory = attempt.lost, attempt.out_of_memory
            if not attempt.lost:
                each.result = results[each.piece]
        return sorted(ended, key=lambda each: each.ticket.number)


class Executor(Protocol):
    @property
    def workers(self) -> int:
        """How many pieces can run at once, just now."""

    @property
    def has_room(self) -> bool: ...

    def submit(self, attempt: Attempt) -> None: ...

    def wait(self, seconds: float) -> list[Attempt]:
        """The attempts that have ended, waiting up to `seconds` for the first."""

    def surplus(self) -> list[Attempt]:
        """The attempts that only wait for nodes which the cluster does not have yet."""

    def abandon(self, attempt: Attempt) -> None:
        """Stop an attempt whose result is no longer wanted."""

    def close(self) -> None:
        """Abandon whatever still runs."""


class InProcess:
    workers = 1

    def __init__(self, work: Callable[[Any], object], stop: Stop, *, overlapping: bool = False) -> None:
        self._work, self._stop, self._overlapping = work, stop, overlapping
        self._open = OpenAttempts()
        self._ended: list[Attempt] = []

    def surplus(self) -> list[Attempt]:
        return []

    def __str__(self) -> str:
        return "in this process"

    @property
    def has_room(self) -> bool:
        return not self._ended and not self._stop.is_due

    def submit(self, attempt: Attempt) -> None:
        self._call(attempt, attempt.piece)

    def _call(self, attempt: Attempt, piece: object) -> None:
        with obeying(self._stop):
            attempt.result = self._work(piece)
        if self._overlapping:
            self._ended += self._open.after_call(attempt)
        else:
            self._ended.append(attempt)

    def wait(self, seconds: float) -> list[Attempt]:
        if self._open.attempts and (self._stop.is_due or not self._ended):
            self._call(self._open.attempts.pop(), None)
        ended, self._ended = self._ended, []
        return ended

    def abandon(self, attempt: Attempt) -> None:
        pass

    def close(self) -> None:
        pass
