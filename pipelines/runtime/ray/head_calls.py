"""Calls that tidy up at Ray's head. If that is lost, they block until Ray ends the driver and its work."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

_PATIENCE_SECONDS = 10

_unanswered: list[threading.Thread] = []


def make(call: Callable[[], object]) -> None:
    """Wait for it a while, and not at all if an earlier one is still waiting."""
    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    if not is_stuck():
        thread.join(_PATIENCE_SECONDS)
    if thread.is_alive():
        _unanswered.append(thread)


def is_stuck() -> bool:
    """Whether a call is still waiting. Python's usual exit would then wait too, and crash."""
    return any(thread.is_alive() for thread in _unanswered)


def end_actors(handles: Iterable[Any]) -> None:
    import ray
    from ray.exceptions import RayError

    def end() -> None:
        for handle in handles:
            if not ray.is_initialized():  # The job has left meanwhile, and `ray.kill` would start a new Ray.
                return
            with contextlib.suppress(RayError):
                ray.kill(handle)

    make(end)
