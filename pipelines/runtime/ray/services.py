"""Actors that last for a job and answer its workers.

Ray restarts one that crashes or loses its node. The driver replaces one that is ended for good, as by `ray.kill`, so
workers know each by its name.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import RayError

from ....operators.errors import WorkerError
from . import head_calls
from .executors import advice_on_start, summary
from .room import ClusterRoom
from .worker import Assignment

_MOST_REQUESTS = 100_000  # In flight at one actor. The workers' slots bound them.
_POLL_SECONDS = 0.25
_REPLACEMENT_SECONDS = 30  # For the driver to ask for one. Starting it may take any time.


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

    def __init__(self, name: str) -> None:
        self._name = name
        self._actor: Any = None
        self._is_in_doubt = True

    def submit(self, request: object) -> Future[Any]:
        if self._is_in_doubt:  # Ray would refuse a plain call while the actor restarts.
            self._actor = self._find()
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

    def _find(self) -> Any:
        deadline = time.monotonic() + _REPLACEMENT_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(ValueError):
                return ray.get_actor(self._name)
            time.sleep(_POLL_SECONDS)
        raise WorkerError(
            f"The actor {self._name} was ended, and not replaced within {_REPLACEMENT_SECONDS} s. What was finished is "
            "committed. Check the cluster, and the same command does the rest."
        )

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
    names = [f"rollmill-service-{secrets.token_hex(8)}" for _ in range(count)]
    actors = {name: kind.options(name=name).remote(assignment) for name in names}
    has_ended = threading.Event()

    def replace_ended() -> None:
        while not has_ended.wait(_POLL_SECONDS):
            for name in names:
                if has_ended.is_set():  # Once the job has left a lost head, asking would start a new Ray.
                    return
                with contextlib.suppress(RayError, ValueError):  # The next round tries again.
                    if _is_gone(name) and not has_ended.is_set():
                        actors[name] = kind.options(name=name).remote(assignment)

    keeper = threading.Thread(target=replace_ended, name="rollmill-services", daemon=True)
    keeper.start()
    try:
        starting = [actor.ping.options(max_task_retries=3).remote() for actor in actors.values()]
        while starting and not should_stop():
            room.watch()
            started, starting = ray.wait(starting, timeout=_POLL_SECONDS)
            try:
                ray.get(started)
            except RayError as error:
                raise WorkerError(
                    f"A {room.role} keeps dying as it starts ({summary(error)}). {advice_on_start(error)}"
                ) from error
        yield list(map(ServiceHandle, names))
    finally:
        has_ended.set()
        head_calls.make(keeper.join)
        head_calls.end_actors(list(actors.values()))


def _is_gone(name: str) -> bool:
    """An actor keeps its name while it restarts."""
    try:
        ray.get_actor(name)
    except ValueError:
        return True
    return False
