"""The table of jobs. Each is a function of `rollmill`, a command, and a step of job files, under one name."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

ADD, LOOK, CHECK, EDIT, MAINTAIN, HAND_OVER = "Add data", "Look", "Check", "Edit", "Maintain", "For other tools"


class Job(NamedTuple):
    section: str  # Of `--help`.
    module: str  # It is loaded only when the job is called.
    is_step: bool = True


JOBS = {
    "collect": Job(ADD, ".collect"),
    "convert": Job(ADD, ".convert"),
    "run": Job(ADD, ".jobfile", is_step=False),
    "info": Job(LOOK, ".info"),
    "query": Job(LOOK, ".query"),
    "stats": Job(LOOK, ".stats"),
    "status": Job(LOOK, ".status"),
    "verify": Job(CHECK, ".verify"),
    "lint": Job(CHECK, ".lint"),
    "replay": Job(CHECK, ".replay"),
    "diff": Job(CHECK, ".diff"),
    "delete": Job(EDIT, ".editing.delete"),
    "relabel": Job(EDIT, ".editing.single_edits"),
    "cut": Job(EDIT, ".editing.single_edits"),
    "rename": Job(EDIT, ".editing.single_edits"),
    "remove": Job(EDIT, ".editing.single_edits"),
    "capacity": Job(EDIT, ".editing.single_edits"),
    "optimize": Job(MAINTAIN, ".optimize"),
    "gc": Job(MAINTAIN, ".gc"),
    "log": Job(MAINTAIN, ".log"),
    "tag": Job(MAINTAIN, ".versions"),
    "rollback": Job(MAINTAIN, ".versions"),
    "export": Job(HAND_OVER, ".export"),
    "rechunk": Job(HAND_OVER, ".rechunk"),
}


def function_of(job: str) -> Callable[..., dict[str, Any]]:
    function: Callable[..., dict[str, Any]] = getattr(import_module(JOBS[job].module, __package__), job)
    return function
