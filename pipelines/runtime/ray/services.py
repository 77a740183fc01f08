"""Actors that last for a job and answer its workers. Ray restarts one that dies, and its handle stays good."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import RayError

from ....operators.errors import WorkerError
from .executors import summary
from .room import ClusterRoom
from .worker import Assignment

_MOST_REQUESTS = 100_000  # In flight at one actor. The workers' slots bound them.
_POLL_SECONDS = 0.25


class RollmillService:
    """An actor around an object whose `submit(request)` returns a future. The assignment's work makes the object."""

    def __init__(self, assignment: Assignment) -> None:
        self._surroundings = contextlib.ExitStack()  # For the actor's whole life.
        self._surroundings.enter_context(assignment.with_access())
        self._service: Any = assignment.run(None).result

    async def ping(self) -> None:
        pass

    async def submit(self, request: object, after: None = None) -> object:
        return await asyncio.wrap_future(self._service.submit(request))


class ServiceHandle:
    """A worker's way to a service. A reply raises if the actor died, and later requests wait for its replacement."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._is_in_doubt = False

    def submit(self, request: object) -> Future[Any]:
        if self._is_in_doubt:  # Ray would refuse a plain call while the actor restarts.
            call = self._actor.submit.remote(request, self._actor.ping.options(max_task_retries=-1).remote())
        else:
            call = self._actor.submit.remote(request)
        reply: Future[Any] = Future()

        def pass_on(done: Future[Any]) -> None:
            self._is_in_doubt = done.exception() is not None
            if self._is_in_doubt:
                reply.set_exception(done.exception())
            else:
                reply.set_result(done.result())

        call.future().add_done_callback(pass_on)
        return reply

    def restart(self) -> None:
        """Replace an actor that has hung."""
        self._is_in_doubt = True
        with contextlib.suppress(RayError):
            ray.kill(self._actor, no_restart=False)


@contextlib.contextmanager
def running_services(
    assignment: Assignment, room: ClusterRoom, count: int, should_stop: Callable[[], bool]
) -> Iterator[list[ServiceHandle]]:
    """They start before any worker, which could otherwise take the GPUs that they need."""
    options = {"max_restarts": -1, "max_concurrency": _MOST_REQUESTS, "scheduling_strategy": "SPREAD", **room.options}
    # Hundreds of calls a second are no tasks for Ray's head to keep a record of.
    options["enable_task_events"] = False
    kind: Any = ray.remote(**options)(RollmillService)
    room.watch()
    actors = [kind.remote(assignment) for _ in range(count)]
    try:
        starting = [actor.ping.options(max_task_retries=3).remote() for actor in actors]
        while starting and not should_stop():
            room.watch()
            started, starting = ray.wait(starting, timeout=_POLL_SECONDS)
            try:
                ray.get(started)
            except RayError as error:
                raise WorkerError(
                    f"A {room.role} keeps dying as it starts ({summary(error)}). Check the nodes' memory."
                ) from error
        yield [ServiceHandle(actor) for actor in actors]
    finally:
        for actor in actors:
            with contextlib.suppress(RayError):
                ray.kill(actor)
