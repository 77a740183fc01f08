"""Running the cells of a matrix. Each has a thread of the driver and a share of the workers."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ..runtime import RunOptions, Runtime
from ..runtime.scheduling.stopping import Stop, catching_signals, obeying

# Runs the cell of this number with some other keywords, and keeps its report or its error.
RunCell: TypeAlias = Callable[[int, Mapping[str, Any]], None]

_MOST_AT_ONCE = 16  # They all commit to one corpus.
_POLL_SECONDS = 0.25


def run_cells(cells: Sequence[Mapping[str, Any]], run: RunCell, *, dry_run: bool) -> bool:
    """Returns whether a signal ended them."""
    options = RunOptions(address=cells[0].get("address"), workers=cells[0].get("workers"), progress=False)
    stop = Stop()
    with Runtime("collect", options) as runtime:
        workers = at_once = 1
        # In one process, environments would share the global random generators. A dry run times each cell alone.
        if len(cells) > 1 and options.workers not in (0, 1) and not dry_run:
            runtime.require(user_code=any(map(_may_have_user_code, cells)))
            workers, gpus = runtime.room()
            at_once = min(len(cells), workers, _MOST_AT_ONCE)
            gpus_each = max(map(_least_gpus, cells))
            if gpus_each:
                at_once = min(at_once, int(gpus / gpus_each + 1e-6))
        if at_once > 1:
            with catching_signals(stop):
                _side_by_side(len(cells), run, workers, at_once, stop)
        else:
            for number in range(len(cells)):
                run(number, {})
    return stop.signalled


def _side_by_side(count: int, run: RunCell, workers: int, at_once: int, stop: Stop) -> None:
    returned: queue.SimpleQueue[int] = queue.SimpleQueue()  # The workers of the cells that have ended.

    def run_with(number: int, share: int) -> None:
        try:
            with obeying(stop):
                run(number, {"workers": share, "progress": False})
        finally:
            returned.put(share)

    running = 0
    for number in range(count):
        if running == at_once:
            workers += _next_of(returned)
            running -= 1
        if stop.signalled:
            break
        share = workers // min(at_once - running, count - number)
        threading.Thread(target=run_with, args=(number, share), daemon=True).start()
        workers -= share
        running += 1
    for _ in range(running):
        _next_of(returned)


def _next_of(returned: queue.SimpleQueue[int]) -> int:
    """Wait in short spells. A signal that lands in another thread is handled only when the main one wakes."""
    while True:
        with contextlib.suppress(queue.Empty):
            return returned.get(timeout=_POLL_SECONDS)


def _may_have_user_code(cell: Mapping[str, Any]) -> bool:
    is_plain_id = isinstance(cell["env"], str) and ":" not in cell["env"]
    return not is_plain_id or any(cell.get(key) for key in ("policy", "wrappers", "tasks"))


def _least_gpus(cell: Mapping[str, Any]) -> float:
    return float(cell.get("policy_replicas", 0) * cell.get("gpus_per_policy", 0) + cell.get("gpus_per_worker", 0))
