"""Running a job's pieces: bounded work in flight, retries, commits as it goes."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from cachetools import TTLCache, cached

from ...operators.errors import RollmillError, UsageError, WorkerError
from ...operators.units import parse_duration
from .executor import Attempt, Executor, InProcess
from .progress import Progress
from .ray_session import is_connected, ray_session
from .stopping import Interrupted, Stop, catching_signals
from .worker import Assignment

Piece = TypeVar("Piece")
Result = TypeVar("Result")

MAX_ATTEMPTS = 5
_SECONDS_WORTH_RAY = 12  # Of work on one core. Starting Ray takes about a third of that.
_FIRST_COMMIT_SECONDS, _LONGEST_COMMIT_SECONDS = 1.0, 10.0
_POLL_SECONDS = 0.25
_NO_MORE = object()


@dataclass(frozen=True)
class RunOptions:
    """The options that every job takes."""

    workers: int | None = None
    address: str | None = None
    time_limit: float | str | None = None
    progress: bool = True


class Runtime:
    """One job's use of workers. Ray starts when work first needs it, and ends with the `with` block."""

    def __init__(self, job: str, options: RunOptions) -> None:
        if options.workers is not None and options.workers < 0:
            raise UsageError(f"Expected 0 workers or more, found {options.workers}.")
        self._job, self._options = job, options
        self._address = options.address or os.environ.get("RAY_ADDRESS")
        limit = math.inf if options.time_limit is None else parse_duration(options.time_limit)
        self._stop = Stop(time.time() + limit)
        self._started = time.monotonic()
        self._resources = ExitStack()
        self._has_ray = False
        self._on_private_ray = not self._address and not is_connected()
        self._workers = self._retries = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def uses_ray(self, seconds: float) -> bool:
        """Whether work that would take one core about this long goes to Ray."""
        if self._options.workers is not None:
            return self._options.workers > 0
        return self._has_ray or not self._on_private_ray or (seconds > _SECONDS_WORTH_RAY and _cores() > 1)

    def expected_workers(self, seconds: float) -> int:
        """How many pieces will run at once, for cutting the work. It starts nothing."""
        if not self.uses_ray(seconds):
            return 1
        return self._options.workers or (_cluster_slots({}) if is_connected() else _cores())

    def run(
        self,
        work: Callable[[Piece], Result],
        pieces: Iterable[Piece],
        receive: Callable[[Piece, Result], int],
        *,
        total: int,
        seconds: float,
        unit: str = "episodes",
        commit: Callable[[], object] = lambda: None,
        actors: bool = False,
        resources: Mapping[str, Any] | None = None,
        preparatory: bool = False,
    ) -> None:
        """Call `work` on each piece, in any order, until all are done, something raises, or the job must stop.

        `work`, pieces and results must pickle. A piece may run twice, and only one result is received.

        Args:
            receive: Takes each result on the driver, and returns how many of `total` units it covers.
            commit: Publishes what was received. It is called every few seconds, and at the end whatever happens.
            seconds: Roughly how long all pieces would take on one core.
            actors: Keep `work` alive on Ray actors, rather than sending it with each task.
            resources: Ray's options for each worker, such as `num_gpus`.
            preparatory: The work is brief, so it stays in this process and shows no progress.
        """
        if not total:
            return
        with catching_signals(self._stop):
            on_ray = not preparatory and self.uses_ray(seconds)
            executor = self._on_ray(work, actors, resources or {}) if on_ray else InProcess(work, self._stop)
            with Progress(self._job, total, unit, visible=self._options.progress and not preparatory) as progress:
                try:
                    with closing(executor):
                        self._drive(executor, pieces, lambda p, r: progress.advance(receive(p, r)), commit, progress)
                finally:
                    commit()

    def _drive(
        self,
        executor: Executor,
        pieces: Iterable[Piece],
        receive: Callable[[Piece, Any], None],
        commit: Callable[[], object],
        progress: Progress,
    ) -> None:
        fresh, again = iter(pieces), deque[Attempt]()
        interval = _FIRST_COMMIT_SECONDS
        commit_at = time.monotonic() + interval
        while True:
            while executor.has_room and not self._stop.is_due:
                attempt = again.popleft() if again else Attempt(next(fresh, _NO_MORE))
                if attempt.piece is _NO_MORE:
                    break
                executor.submit(attempt)
            if not executor.is_busy:
                return
            signalled = self._stop.signalled
            errors = []
            for attempt in executor.wait(0 if signalled else _POLL_SECONDS):
                try:
                    self._settle(attempt, receive, again)
                except Exception as error:  # The other finished pieces are still worth keeping.
                    errors.append(error)
            if signalled:
                return
            if errors:
                raise errors[0]
            progress.advance(0)
            if time.monotonic() >= commit_at:
                commit()
                interval = min(2 * interval, _LONGEST_COMMIT_SECONDS)
                commit_at = time.monotonic() + interval

    def _settle(self, attempt: Attempt, receive: Callable[[Any, Any], None], again: deque[Attempt]) -> None:
        if attempt.error:
            raise attempt.error
        if not attempt.lost:
            receive(attempt.piece, attempt.result)
        elif attempt.number < MAX_ATTEMPTS:
            self._retries += 1
            again.append(Attempt(attempt.piece, attempt.number + 1))
        else:
            raise WorkerError(
                f"The worker for {attempt.piece} died {MAX_ATTEMPTS} times ({attempt.lost}). What was finished is "
                "committed. Run with --workers 0 to see the crash itself."
            )

    def _on_ray(self, work: Callable[[Any], Any], actors: bool, resources: Mapping[str, Any]) -> Executor:
        if not self._has_ray:
            self._resources.enter_context(ray_session(self._address, self._options.workers or _cores()))
            self._has_ray = True
        from .ray_executors import PIECES_PER_WORKER, RayActors, RayTasks

        @cached(TTLCache(1, 2))
        def workers() -> int:
            count = self._options.workers or _cluster_slots(resources)
            self._workers = max(self._workers, count)
            return count

        assignment = Assignment.here(work, self._stop.deadline)
        if actors:
            return RayActors(assignment, workers, resources)
        # On a shared cluster only the number of pieces in flight holds a job to its `--workers`.
        depth = 1 if self._options.workers and not self._on_private_ray else PIECES_PER_WORKER
        return RayTasks(assignment, lambda: depth * workers(), resources)

    def finish(self, report: dict[str, Any], error: RollmillError | None = None) -> dict[str, Any]:
        """Complete a job's report and return it; or raise, with the report, what ended the job."""
        elapsed = round(time.monotonic() - self._started, 3)
        report = report | {"seconds": elapsed, "workers": self._workers, "retries": self._retries}
        failure = error or (Interrupted(_INTERRUPTED) if self._stop.signalled else None)
        if failure is None:
            return report
        failure.report = report | {"status": "failed" if error else "interrupted"}
        raise failure


_INTERRUPTED = "Interrupted. What was finished is committed, and the same command does the rest."


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cluster_slots(resources: Mapping[str, Any]) -> int:
    import ray

    available = ray.cluster_resources()
    needs = {"CPU": resources.get("num_cpus", 1), "GPU": resources.get("num_gpus", 0)}
    return max(1, min(int(available.get(name, 0) / need) for name, need in needs.items() if need))
