"""Which piece runs next: each once, again if its worker is lost, and twice at once if it straggles."""

from __future__ import annotations

import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ....operators.errors import WorkerError
from ....operators.logs import logger_for
from .executor import Attempt, Executor, Ticket
from .metrics import Metrics

MAX_ATTEMPTS = 5
MAX_MEMORY_KILLS = 3
LEAST_STRAGGLER_SECONDS = 15.0  # A new worker may need this long for its imports.
_STRAGGLER_FACTOR = 4
_MOST_RIVALS = 3  # Attempts at one piece at the same time.

_log = logger_for(__name__)


class Schedule:
    """Hands pieces to an executor and results to the job, holding only the pieces in flight.

    `seconds` is the job's guess at how long all would take on one core. `Runtime.run` explains the rest.
    """

    def __init__(
        self,
        executor: Executor,
        pieces: Iterable[object],
        seconds: float,
        metrics: Metrics,
        take_back: Callable[[Any, str], None] | None,
        *,
        ordered: bool,
    ) -> None:
        self._executor, self._metrics, self._guess = executor, metrics, seconds
        self._fresh: Iterator[Ticket] = map(Ticket, pieces, itertools.count())
        self._take_back, self._ordered = take_back, ordered
        self._early: dict[int, Attempt] = {}  # Finished, by their ticket's number, and waiting for their turn.
        self._next_number = 0
        self._again: deque[Ticket] = deque()
        self._running: set[Ticket] = set()
        self._durations: deque[float] = deque(maxlen=200)

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    @property
    def is_stalled(self) -> bool:
        """Whether nothing in flight can be expected to end soon."""
        return not self._executor.workers or len(self._stragglers()) == len(self._running)

    def fill(self) -> None:
        while self._executor.has_room:
            ticket = self._again.popleft() if self._again else next(self._fresh, None)
            if ticket is None:
                self._back_up_stragglers()
                return
            self._start(ticket)

    def withdraw_surplus(self) -> None:
        """For a job that must stop: give up the pieces that only wait for more nodes."""
        for attempt in self._executor.surplus():
            self._executor.abandon(attempt)
            attempt.ticket.attempts.remove(attempt)
            if not attempt.ticket.attempts:
                self._running.remove(attempt.ticket)

    def _start(self, ticket: Ticket) -> None:
        attempt = Attempt(ticket, is_backup=bool(ticket.attempts))
        ticket.attempts.append(attempt)
        self._running.add(ticket)
        self._executor.submit(attempt)

    def _stragglers(self) -> list[Ticket]:
        usual = statistics.median(self._durations) if self._durations else self._guess
        overdue = time.monotonic() - max(LEAST_STRAGGLER_SECONDS, _STRAGGLER_FACTOR * usual)
        return [ticket for ticket in self._running if ticket.attempts[-1].submitted < overdue]

    def _back_up_stragglers(self) -> None:
        """Start slow pieces a second time, on workers that would otherwise be idle."""
        workers = self._executor.workers
        if workers < 2:
            return
        stragglers = self._stragglers()
        idle = workers - (len(self._running) - len(stragglers))
        wanting = [ticket for ticket in stragglers if len(ticket.attempts) < min(workers, _MOST_RIVALS)]
        for ticket in wanting[: max(0, idle)]:
            _log.warning("The worker for %s is slow, so another starts the same", ticket.piece)
            self._metrics.add(retries=1)
            self._start(ticket)

    def settle(self, attempt: Attempt, receive: Callable[[Any, Any], None]) -> None:
        ticket = attempt.ticket
        if attempt not in ticket.attempts:
            return  # Its rival ended in the same instant.
        ticket.attempts.remove(attempt)
        self._metrics.add(**attempt.traffic)
        if attempt.lost:
            _log.warning("Lost the worker for %s on attempt %d: %s", ticket.piece, ticket.losses + 1, attempt.lost)
            if not ticket.attempts:
                self._running.remove(ticket)
                self._retry(attempt)
            return
        self._running.remove(ticket)
        while ticket.attempts:
            self._executor.abandon(ticket.attempts.pop())
        if attempt.error:
            raise attempt.error
        self._durations.append(time.monotonic() - attempt.submitted)
        if not self._ordered:
            receive(ticket.piece, attempt.result)
            return
        self._early[ticket.number] = attempt
        while self._next_number in self._early:
            due = self._early.pop(self._next_number)
            self._next_number += 1
            receive(due.piece, due.result)

    def _retry(self, attempt: Attempt) -> None:
        ticket = attempt.ticket
        ticket.losses += 1
        ticket.memory_kills += attempt.out_of_memory
        if ticket.memory_kills >= MAX_MEMORY_KILLS:
            raise WorkerError(
                f"The worker for {ticket.piece} was killed {MAX_MEMORY_KILLS} times because its node ran out of "
                "memory. What was finished is committed. Run again with fewer --workers, or on nodes with more memory."
            )
        if self._take_back and ticket.losses > 1 and not attempt.out_of_memory:
            self._metrics.add(retries=1)
            self._take_back(ticket.piece, str(attempt.lost))
            return
        if ticket.losses >= MAX_ATTEMPTS:
            raise WorkerError(
                f"The worker for {ticket.piece} died {MAX_ATTEMPTS} times ({attempt.lost}). What was finished is "
                "committed. Run with --workers 0 to see the crash itself."
            )
        self._metrics.add(retries=1)
        self._again.append(ticket)
