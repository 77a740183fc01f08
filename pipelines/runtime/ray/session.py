"""Getting a Ray: the caller's, a cluster's, or a private one that stays on this machine."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import pkgutil
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from ....operators.errors import UsageError, WorkerError, describe
from ....operators.storage.failures import without_secrets
from . import head_calls
from .user_folder import packed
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
JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # Set by Ray's Jobs API for the driver that it starts.
_CONNECT_SECONDS = 2
_LONGEST_TMPDIR = 39  # Ray's sockets lie 68 bytes below it, and a socket's path may have 107.


@dataclass
class _KeptRay:
    least_cpus: int
    session: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    cpus: int = 0  # Of the Ray that is running.
    users: list[None] = field(default_factory=list)  # One for each job, in any thread.


_private_sessions: list[None] = []
_kept: list[_KeptRay] = []


def is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def is_private() -> bool:
    """Whether the Ray in use is one that this process started, so that all of it is on this machine for good."""
    return bool(_private_sessions)


@contextlib.contextmanager
def keeping_private_ray(cpus: int) -> Iterator[None]:
    """A private Ray that a job starts within the block has at least this many cores, and stays for the next job."""
    kept = _KeptRay(cpus)
    _kept.append(kept)
    try:
        with kept.session:
            yield
    finally:
        _kept.pop()


def is_only_kept() -> bool:
    """Whether Ray is running only because an earlier job needed it."""
    return any(kept.cpus and not kept.users for kept in _kept)


def end_kept_ray() -> None:
    for kept in _kept:
        if not kept.users:
            kept.cpus = 0
            kept.session.close()


def head_answers() -> bool:
    import ray

    is_client = ray.util.client.ray.is_connected()  # type: ignore[no-untyped-call]
    return is_private() or is_client or _answers(ray.get_runtime_context().gcs_address)


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


@contextlib.contextmanager
def ray_session(address: str | None, cpus: int, *, send_folder: bool = False, for_data: bool = False) -> Iterator[bool]:
    """Yields whether the workers were sent a copy of the current folder.

    With `for_data`, a private Ray's object store has Ray's usual size, a share of the machine's memory.
    """
    if is_only_kept() and (for_data or cpus > max(kept.cpus for kept in _kept)):
        end_kept_ray()
    with contextlib.ExitStack() as stack:
        sent = False
        if not is_connected():
            if address:
                is_sent_already = "working_dir" in os.environ.get(JOB_CONFIG_VARIABLE, "")
                sent = stack.enter_context(_attached(address, send_folder and not is_sent_already))
            elif _kept:
                cpus = max(cpus, _kept[-1].least_cpus)
                _kept[-1].session.enter_context(_private_ray(cpus, for_data))
                _kept[-1].cpus = cpus
            else:
                stack.enter_context(_private_ray(cpus, for_data))
        for kept in _kept:
            if kept.cpus:
                kept.users.append(None)
                stack.callback(kept.users.pop)
        yield sent


@contextlib.contextmanager
def _attached(address: str, send_folder: bool) -> Iterator[bool]:
    if address.startswith(("http://", "https://")):
        raise UsageError(
            f"Expected --address or RAY_ADDRESS to be such as HOST:6379, found the dashboard's URL, "
            f"{without_secrets(address)}. To go through the dashboard, use `rollmill run JOB.yaml --submit URL`; to "
            "stay on this machine, --address local."
        )
    if address != "auto" and not _answers(address.removeprefix("ray://")):  # Ray itself would try for minutes.
        raise WorkerError(
            f"Cannot reach Ray at {address}: nothing answers there. Expected the head's HOST:PORT, as `ray start` "
            "prints it, in --address or RAY_ADDRESS. To stay on this machine, use --address local."
        )
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(_ANY_RAY))
        files = {"working_dir": str(stack.enter_context(packed(Path.cwd())))} if send_folder else None
        stack.enter_context(_connected(address=address, runtime_env=files))
        yield send_folder


@contextlib.contextmanager
def _private_ray(cpus: int, for_data: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # A token of its own keeps other users of the machine out, and writes nothing to the home folder.
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        stack.enter_context(environment(_PRIVATE_RAY | token))
        if "RAY_TMPDIR" not in os.environ and len(os.fsencode(os.environ.get("TMPDIR", ""))) > _LONGEST_TMPDIR:
            stack.enter_context(environment({"RAY_TMPDIR": "/tmp"}))
        stack.enter_context(_patched("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))  # Read at import.
        stack.enter_context(_fresh_token())
        try:
            stack.enter_context(_started(cpus, for_data))
        except WorkerError:  # Ray gives its agents only 15 s to start, which a busy machine can miss.
            stack.enter_context(_started(cpus, for_data))
        _private_sessions.append(None)
        stack.callback(_private_sessions.pop)
        yield


@contextlib.contextmanager
def _started(cpus: int, for_data: bool) -> Iterator[None]:
    options = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    if not for_data:
        options["object_store_memory"] = _OBJECT_STORE_BYTES
    before = set(psutil.Process().children())
    started: list[psutil.Process] = []
    guard = subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("guard.py"), str(os.getpid())],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        with contextlib.ExitStack() as stack:
            try:
                # The dashboard process asks cloud metadata services where it runs, and no setting stops that.
                with _patched("ray._private.node.Node.start_api_server", lambda *args, **kwargs: None):
                    stack.enter_context(_connected(address="local", num_cpus=cpus, **options))
            finally:
                roots = set(psutil.Process().children()) - before
                stack.callback(lambda: started.extend(_with_descendants(roots)))
            yield
    finally:
        _end(started)
        guard.kill()
        guard.wait()


@contextlib.contextmanager
def _connected(**options: Any) -> Iterator[None]:
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    # Ray records the driver's command line, where a storage option may hold a secret.
    with _patched("ray._private.utils.get_entrypoint_name", lambda: "rollmill"):
        try:
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception as error:
            ray.shutdown()
            where = f"reach Ray at {options['address']}"
            if options["address"] == "local":
                where = "start Ray"
            raise WorkerError(f"Cannot {where}: {describe(error)} Use --workers 0 to run without Ray.") from error
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler exits at once.
    # Ray would print a paragraph for each lost worker and a stack trace for a lost node, which the runtime deals with.
    with _patched("ray._private.worker.print_to_stdstream", lambda *args, **kwargs: None):
        try:
            yield
        finally:
            if options["address"] == "local":
                ray.shutdown()
            else:
                _leave_cluster()


def _leave_cluster() -> None:
    import ray

    head_calls.make(ray.shutdown)
    if head_calls.is_stuck():
        atexit.unregister(_private_part("ray._private.worker.shutdown"))


@contextlib.contextmanager
def _fresh_token() -> Iterator[None]:
    """Ray remembers the first token that it reads in a process."""
    loader = _private_part("ray._raylet.AuthenticationTokenLoader.instance")()
    reset = _private_part("ray._raylet.AuthenticationTokenLoader.reset_cache")
    reset(loader)
    try:
        yield
    finally:
        reset(loader)


def _with_descendants(roots: set[psutil.Process]) -> Iterator[psutil.Process]:
    for root in roots:
        with contextlib.suppress(psutil.Error):
            yield from [root, *root.children(recursive=True)]


def _end(processes: list[psutil.Process]) -> None:
    """Ray's agents and workers outlive `ray.shutdown` for a while."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _private_part(path: str) -> Any:
    """Something that Ray does not promise to keep, by its dotted name. Every such use goes through here."""
    import ray

    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise WorkerError(
            f"Ray {ray.__version__} has no {path}, which rollmill needs to run it safely. Install a version that "
            "rollmill allows (`pip check` names them), or use --workers 0 to run without Ray."
        ) from error


@contextlib.contextmanager
def _patched(path: str, value: object) -> Iterator[None]:
    """Replace a private part of Ray for a while."""
    original = _private_part(path)
    owner_path, _, name = path.rpartition(".")
    owner = _private_part(owner_path)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
