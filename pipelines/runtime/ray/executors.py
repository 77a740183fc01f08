"""Running pieces as Ray tasks or on Ray actors. Ray's own retries are off: the runtime counts attempts."""

from __future__ import annotations

import contextlib
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from ....operators.errors import WorkerError
from ....operators.logs import logger_for
from ....operators.units import counted
from ..scheduling.executor import Attempt, OpenAttempts, WornOut
from ..scheduling.schedule import MAX_ATTEMPTS
from . import head_calls, worker_logs
from .room import AFTER_A_LOST_CLUSTER, ClusterRoom
from .session import is_private
from .worker import Assignment, RollmillWorker, run_piece

# A second piece waits behind each running one, so that workers stay busy while the driver commits.
PIECES_PER_WORKER = 2

_Ref: TypeAlias = "ray.ObjectRef[Any]"

_log = logger_for(__name__)


def summary(error: RayError) -> str:
    """One line of an error of Ray's, which may have dozens."""
    cause: BaseException = error
    if isinstance(error, RayTaskError):
        cause = error.cause
    lines = str(cause).strip().splitlines() or [""]
    telling = lines[0]
    if any("Traceback" in line for line in lines):
        telling = lines[-1]
    return f"{type(cause).__name__}: {telling.strip()}"


def advice_on_start(error: RayError) -> str:
    """What to do about an actor that keeps dying as it starts."""
    if "ModuleNotFoundError" in summary(error):
        return "Install that module on every node, or put its folder in PYTHONPATH before Ray starts."
    return "Check the nodes' memory."


class _OnRay(ABC):
    def __init__(self, assignment: Assignment, capacity: ClusterRoom) -> None:
        self._assignment = ray.put(assignment)
        self._capacity = capacity
        self._running: dict[_Ref, Attempt] = {}

    def __str__(self) -> str:
        return f"on Ray, which has room for {counted(self.workers, 'worker')}"

    @property
    def workers(self) -> int:
        return self._capacity.workers

    @abstractmethod
    def submit(self, attempt: Attempt) -> None: ...

    def wait(self, seconds: float) -> list[Attempt]:
        self._capacity.watch()
        return [self._collect(ref) for ref in ready_among(list(self._running), seconds)]

    def _collect(self, ref: _Ref) -> Attempt:
        attempt = self._running.pop(ref)
        try:
            attempt.result, traffic, records = ray.get(ref)
            attempt.traffic += traffic
            worker_logs.replay(records)
        except RayTaskError as error:
            attempt.error = error.cause
            attempt.error.add_note(str(error))
            worker_logs.replay(worker_logs.records_of(error.cause))
        except RayError as error:
            attempt.lost, attempt.out_of_memory = summary(error), isinstance(error, OutOfMemoryError)
        return attempt

    def _refs_of(self, attempt: Attempt) -> list[_Ref]:
        return [ref for ref, other in self._running.items() if other is attempt]


def ready_among(refs: list[_Ref], seconds: float) -> list[_Ref]:
    if not refs:
        time.sleep(seconds)
        return []
    try:
        if not ray.wait(refs, timeout=seconds)[0]:
            return []
        return list(ray.wait(refs, num_returns=len(refs), timeout=0)[0])
    except OSError as error:
        raise WorkerError(f"Ray has ended on the driver's node ({error}). {AFTER_A_LOST_CLUSTER}") from error


class RayTasks(_OnRay):
    def __init__(self, assignment: Assignment, capacity: ClusterRoom) -> None:
        super().__init__(assignment, capacity)
        self._task: Any = ray.remote(max_retries=0, **capacity.options)(run_piece)

    @property
    def has_room(self) -> bool:
        # Where Ray has more room, or may get it, only the number of pieces in flight holds a job to its `--workers`.
        if self._capacity.most and (self._capacity.has_spare_room or not is_private()):
            return len(self._running) < self._capacity.most
        # The tasks that wait are also what makes an autoscaler add nodes.
        return len(self._running) < max(self._enough(), self._capacity.need)

    def _enough(self) -> int:
        """How many tasks keep the present workers busy."""
        return PIECES_PER_WORKER * max(1, self.workers)

    def surplus(self) -> list[Attempt]:
        return list(self._running.values())[self._enough() :]

    def wait(self, seconds: float) -> list[Attempt]:
        for attempt in self.surplus():  # To wait for a node is not to straggle.
            attempt.submitted = time.monotonic()
        return super().wait(seconds)

    def submit(self, attempt: Attempt) -> None:
        task = self._task
        if kills := attempt.ticket.memory_kills:  # Holding more cores leaves it a larger share of a node's memory.
            task = task.options(
                num_cpus=min(self._capacity.options["num_cpus"] * 4**kills, self._capacity.largest_cpus)
            )
        self._running[task.remote(self._assignment, attempt.piece)] = attempt

    def abandon(self, attempt: Attempt) -> None:
        for ref in self._refs_of(attempt):
            self._cancel(ref)

    def close(self) -> None:
        for ref in list(self._running):
            self._cancel(ref)

    def _cancel(self, ref: _Ref) -> None:
        del self._running[ref]
        with contextlib.suppress(RayError):
            ray.cancel(ref, force=True)


@dataclass(eq=False)
class _Actor:
    handle: Any
    refs: list[_Ref] = field(default_factory=list)  # The first is running, and any other waits behind it.
    open: OpenAttempts = field(default_factory=OpenAttempts)


class RayActors(_OnRay):
    """Runs pieces on actors, and replaces those that die.

    Only an actor that has started gets pieces, so none waits for a node that never comes.
    """

    def __init__(self, assignment: Assignment, capacity: ClusterRoom, *, overlapping: bool = False) -> None:
        super().__init__(assignment, capacity)
        self._overlapping = overlapping
        self._class: Any = ray.remote(**capacity.options)(RollmillWorker)
        self._starting: dict[_Ref, _Actor] = {}
        self._actors: list[_Actor] = []
        self._owners: dict[_Ref, _Actor] = {}
        self._queue: list[Attempt] = []
        self._failed_starts = 0

    @property
    def has_room(self) -> bool:
        return len(self._running) + len(self._queue) < PIECES_PER_WORKER * self._wanted()

    def _wanted(self) -> int:
        """How many actors to ask for. Those that do not fit yet are what makes an autoscaler add nodes."""
        if is_private():
            return max(1, self.workers)
        return self._capacity.most or self.workers + max(1, self.workers // 4)

    def surplus(self) -> list[Attempt]:
        return []  # It is actors that wait for nodes, and they hold no piece.

    def submit(self, attempt: Attempt) -> None:
        self._queue.append(attempt)
        self._dispatch()

    def _dispatch(self) -> None:
        pieces = len(self._running) + len(self._queue) + sum(len(actor.open.attempts) for actor in self._actors)
        wanted = min(self._wanted(), pieces)
        if pieces:
            wanted = max(wanted, self._capacity.need)
        while len(self._actors) + len(self._starting) < wanted:
            actor = _Actor(self._class.remote(self._assignment))
            self._starting[actor.handle.ping.remote()] = actor
        while self._queue and self._actors:
            actor = min(self._actors, key=lambda actor: (len(actor.refs), len(actor.open.attempts)))
            # The last pieces are kept for whichever actor is free first.
            last = len(self._queue) <= len(self._starting) and len(self._actors) < self.workers
            needs_idle_actor = last or self._queue[0].is_backup
            if len(actor.refs) >= PIECES_PER_WORKER or (needs_idle_actor and actor.refs):
                break
            if self._queue[0].is_backup and actor.open.attempts:
                break
            attempt = self._queue.pop(0)
            self._call(actor, attempt, attempt.piece)

    def _call(self, actor: _Actor, attempt: Attempt, piece: object) -> None:
        ref = actor.handle.run.remote(piece)
        actor.refs.append(ref)
        self._running[ref], self._owners[ref] = attempt, actor

    def wait(self, seconds: float) -> list[Attempt]:
        self._capacity.watch()
        self._dispatch()
        for actor in self._actors:
            if actor.open.attempts and not actor.refs:  # There is no piece to follow those that it has begun.
                self._call(actor, actor.open.attempts.pop(), None)
        ready = set(ready_among([*self._running, *self._starting], seconds))
        for ref in ready & self._starting.keys():
            self._admit(ref)
        ended = []
        for actor in {self._owners[ref] for ref in ready if ref in self._owners}:
            while actor.refs and actor.refs[0] in ready:
                ref = actor.refs.pop(0)
                del self._owners[ref]
                attempt = self._collect(ref)
                if isinstance(attempt.error, WornOut):
                    _log.info("A worker takes too much memory, and is replaced")
                    attempt.error = None
                    self._remove(actor)
                    self._queue.insert(0, attempt)
                    continue
                if self._overlapping:
                    ended += actor.open.after_call(attempt)
                else:
                    ended.append(attempt)
                if attempt.lost:
                    self._remove(actor)
        if any(attempt.lost for attempt in ended):
            self._doubt_idle_actors()
        self._dispatch()
        return ended

    def _doubt_idle_actors(self) -> None:
        """Ping them again: they may have gone with the same node, and a piece sent to each would be blamed for it."""
        for actor in [actor for actor in self._actors if not actor.refs and not actor.open.attempts]:
            self._actors.remove(actor)
            self._starting[actor.handle.ping.remote()] = actor

    def _admit(self, ref: _Ref) -> None:
        actor = self._starting.pop(ref)
        try:
            ray.get(ref)
        except RayError as error:
            _log.warning("A worker died as it started or idled: %s", summary(error))
            self._failed_starts += 1
            if self._failed_starts >= MAX_ATTEMPTS * max(self._wanted(), self._capacity.peak):
                raise WorkerError(
                    f"Workers keep dying as they start ({summary(error)}). What was finished is committed. "
                    f"{advice_on_start(error)} With --workers 0, the work runs in this process."
                ) from error
        else:
            self._failed_starts = 0
            self._actors.append(actor)

    def _remove(self, actor: _Actor) -> None:
        """End an actor. The pieces that only waited on it go back to the queue, and it is not held against them."""
        self._actors.remove(actor)
        head_calls.end_actors([actor.handle])
        while actor.refs:
            ref = actor.refs.pop()
            del self._owners[ref]
            self._queue.insert(0, self._running.pop(ref))
        self._queue[:0] = actor.open.attempts

    def abandon(self, attempt: Attempt) -> None:
        for ref in self._refs_of(attempt):
            self._remove(self._owners[ref])
        for actor in [actor for actor in self._actors if attempt in actor.open.attempts]:
            self._remove(actor)
        if attempt in self._queue:
            self._queue.remove(attempt)

    def close(self) -> None:
        head_calls.end_actors([actor.handle for actor in (*self._actors, *self._starting.values())])
