"""Running pieces as Ray tasks or on Ray actors. Ray's own retries are off: the runtime counts attempts."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from .executor import Attempt
from .worker import Assignment, RollmillWorker, run_piece

# A second piece waits behind each running one, so that workers stay busy while the driver commits.
PIECES_PER_WORKER = 2


class _OnRay(ABC):
    def __init__(self, assignment: Assignment, limit: Callable[[], int], resources: Mapping[str, Any]) -> None:
        self._assignment = ray.put(assignment)
        self._limit = limit
        self._resources = {"num_cpus": 1, **resources}
        self._running: dict[Any, Attempt] = {}

    @property
    def has_room(self) -> bool:
        return len(self._running) < self._limit()

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def submit(self, attempt: Attempt) -> None:
        self._running[self._start(attempt.piece)] = attempt

    @abstractmethod
    def _start(self, piece: Any) -> Any: ...

    def wait(self, seconds: float) -> list[Attempt]:
        refs = list(self._running)
        if not refs or not ray.wait(refs, timeout=seconds)[0]:
            return []
        return [self._collect(ref) for ref in ray.wait(refs, num_returns=len(refs), timeout=0)[0]]

    def _collect(self, ref: Any) -> Attempt:
        attempt = self._running.pop(ref)
        try:
            attempt.result = ray.get(ref)
        except RayTaskError as error:
            attempt.error = error.cause
            attempt.error.add_note(error.traceback_str)
        except RayError as error:
            attempt.lost = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
        return attempt


class RayTasks(_OnRay):
    def __init__(self, assignment: Assignment, limit: Callable[[], int], resources: Mapping[str, Any]) -> None:
        super().__init__(assignment, limit, resources)
        self._task: Any = ray.remote(max_retries=0, **self._resources)(run_piece)

    def _start(self, piece: Any) -> Any:
        return self._task.remote(self._assignment, piece)

    def close(self) -> None:
        for ref in self._running:
            with contextlib.suppress(RayError):
                ray.cancel(ref, force=True)


class RayActors(_OnRay):
    """`limit` gives the number of actors. One that dies is replaced."""

    def __init__(self, assignment: Assignment, limit: Callable[[], int], resources: Mapping[str, Any]) -> None:
        super().__init__(assignment, lambda: PIECES_PER_WORKER * limit(), resources)
        self._wanted = limit
        self._class: Any = ray.remote(**self._resources)(RollmillWorker)
        self._loads: Counter[Any] = Counter()
        self._owners: dict[Any, Any] = {}

    def _start(self, piece: Any) -> Any:
        if len(self._loads) < self._wanted() and all(self._loads.values()):
            self._loads[self._class.remote(self._assignment)] = 0
        actor = min(self._loads, key=self._loads.__getitem__)
        ref = actor.run.remote(piece)
        self._loads[actor] += 1
        self._owners[ref] = actor
        return ref

    def _collect(self, ref: Any) -> Attempt:
        attempt, actor = super()._collect(ref), self._owners.pop(ref)
        if actor not in self._loads:
            attempt.number -= 1  # It only waited behind the piece that the actor died on.
        elif attempt.lost:
            del self._loads[actor]
            ray.kill(actor)
        else:
            self._loads[actor] -= 1
        return attempt

    def close(self) -> None:
        for actor in self._loads:
            with contextlib.suppress(RayError):
                ray.kill(actor)
