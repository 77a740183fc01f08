"""Undoing what SVT-AV1 does as it opens.

Where it is allowed to, as root, it gives real-time priority to its own threads and to the one that called it. Every
thread and process started from there inherits that, and a busy one then starves the whole machine.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_THREADS = "/proc/self/task"


@contextmanager
def keeping_priority() -> Iterator[None]:
    if not os.path.isdir(_THREADS):
        yield
        return
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    before = set(os.listdir(_THREADS))
    try:
        yield
    finally:
        if (os.sched_getscheduler(0), os.sched_getparam(0)) != (policy, priority):
            for thread in (0, *map(int, set(os.listdir(_THREADS)) - before)):
                with suppress(ProcessLookupError):
                    os.sched_setscheduler(thread, policy, priority)
