"""Getting a Ray: the caller's, a cluster's, or a private one that stays on this machine."""

from __future__ import annotations

import contextlib
import logging
import secrets
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import psutil

from ...operators.errors import WorkerError, describe
from .worker import environment

_OBJECT_STORE_BYTES = 200 * 2**20  # Only plans and small results pass through it.
_ANY_RAY = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the current folder.
}
_PRIVATE_RAY = {
    **_ANY_RAY,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds to loopback, on Linux too.
}


def is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextlib.contextmanager
def ray_session(address: str | None, cpus: int) -> Iterator[None]:
    if is_connected():
        yield
    elif address and address != "local":
        with environment(_ANY_RAY), _connected(address=address):
            yield
    else:
        with _private_ray(cpus):
            yield


@contextlib.contextmanager
def _private_ray(cpus: int) -> Iterator[None]:
    # A token of its own keeps other users of the machine out, and writes nothing to the home folder.
    with environment({**_PRIVATE_RAY, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}):
        import ray
        from ray._private import ray_constants
        from ray._private.node import Node

        before = set(psutil.Process().children())
        started: list[psutil.Process] = []
        try:
            with contextlib.ExitStack() as stack:
                # Ray read this at import, which may have been before now.
                stack.enter_context(_patched(ray_constants, "ENABLE_RAY_CLUSTER", False))
                stack.enter_context(_fresh_token(ray))
                # The dashboard process asks cloud metadata services where it runs, and no setting stops that.
                with _patched(Node, "start_api_server", lambda *args, **kwargs: None):
                    stack.enter_context(
                        _connected(
                            address="local",
                            num_cpus=cpus,
                            include_dashboard=False,
                            object_store_memory=_OBJECT_STORE_BYTES,
                            _node_ip_address="127.0.0.1",
                        )
                    )
                roots = set(psutil.Process().children()) - before
                stack.callback(lambda: started.extend(_with_descendants(roots)))
                yield
        finally:
            _end(started)


@contextlib.contextmanager
def _connected(**options: Any) -> Iterator[None]:
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:
        ray.shutdown()
        where = "start Ray" if options["address"] == "local" else f"reach Ray at {options['address']}"
        raise WorkerError(f"Cannot {where}: {describe(error)} Use --workers 0 to run without Ray.") from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler exits at once.
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _fresh_token(ray: Any) -> Iterator[None]:
    """Ray remembers the first token that it reads in a process."""
    reset = ray._raylet.AuthenticationTokenLoader.instance().reset_cache
    reset()
    try:
        yield
    finally:
        reset()


def _with_descendants(roots: set[psutil.Process]) -> Iterator[psutil.Process]:
    for root in roots:
        with contextlib.suppress(psutil.Error):
            yield from [root, *root.children(recursive=True)]


def _end(processes: list[psutil.Process]) -> None:
    """Ray's agents and workers outlive `ray.shutdown` for a while."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


@contextlib.contextmanager
def _patched(owner: object, name: str, value: object) -> Iterator[None]:
    if not hasattr(owner, name):
        raise WorkerError(
            f"This version of Ray has no {name}, so a private Ray cannot be kept off the network. "
            "Start one with `ray start` and give --address, or use --workers 0."
        )
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
