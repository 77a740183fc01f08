"""Where pieces of work run. `ray_executors` has the other places."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from .stopping import Stop, obeying


@dataclass
class Attempt:
    piece: Any
    number: int = 1
    result: Any = None
    error: BaseException | None = None  # The work raised it.
    lost: str | None = None  # Why the worker vanished, in which case the piece can be tried again.


class Executor(Protocol):
    @property
    def has_room(self) -> bool: ...

    @property
    def is_busy(self) -> bool: ...

    def submit(self, attempt: Attempt) -> None: ...

    def wait(self, seconds: float) -> list[Attempt]:
        """The attempts that have ended, waiting up to `seconds` for the first."""

    def close(self) -> None:
        """Abandon whatever still runs."""


class InProcess:
    def __init__(self, work: Callable[[Any], Any], stop: Stop) -> None:
        self._work, self._stop = work, stop
        self._ended: list[Attempt] = []

    @property
    def has_room(self) -> bool:
        return not self._ended

    @property
    def is_busy(self) -> bool:
        return bool(self._ended)

    def submit(self, attempt: Attempt) -> None:
        with obeying(self._stop):
            attempt.result = self._work(attempt.piece)
        self._ended.append(attempt)

    def wait(self, seconds: float) -> list[Attempt]:
        ended, self._ended = self._ended, []
        return ended

    def close(self) -> None:
        pass
