"""The table of jobs. Each is a function of `rollmill`, a command, and a step of job files, under one name."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple, get_type_hints

ADD, LOOK, CHECK, EDIT, MAINTAIN, HAND_OVER = "Add data", "Look", "Check", "Edit", "Maintain", "For other tools"


class Job(NamedTuple):
    section: str  # Of `--help`.
    module: str  # It is loaded only when the job is called.
    is_step: bool = True


JOBS = {
    "collect": Job(ADD, ".collect"),
    "convert": Job(ADD, ".convert"),
    "run": Job(ADD, ".jobfile", is_step=False),
    "scan": Job(LOOK, ".convert.scan"),
    "info": Job(LOOK, ".info"),
    "query": Job(LOOK, ".query"),
    "stats": Job(LOOK, ".stats"),
    "status": Job(LOOK, ".status"),
    "report": Job(LOOK, ".evaluation"),
    "verify": Job(CHECK, ".verify"),
    "lint": Job(CHECK, ".lint"),
    "replay": Job(CHECK, ".replay"),
    "diff": Job(CHECK, ".diff"),
    "doctor": Job(CHECK, ".doctor"),
    "delete": Job(EDIT, ".editing.delete"),
    "relabel": Job(EDIT, ".editing.relabel"),
    "trim": Job(EDIT, ".editing.trim"),
    "cut": Job(EDIT, ".editing.single_edits"),
    "amend": Job(EDIT, ".editing.single_edits"),
    "annotate": Job(EDIT, ".annotate"),
    "drop": Job(EDIT, ".editing.single_edits"),
    "rename": Job(EDIT, ".editing.single_edits"),
    "remove": Job(EDIT, ".editing.single_edits"),
    "capacity": Job(EDIT, ".editing.single_edits"),
    "optimize": Job(MAINTAIN, ".optimize"),
    "gc": Job(MAINTAIN, ".gc"),
    "log": Job(MAINTAIN, ".log"),
    "tag": Job(MAINTAIN, ".versions"),
    "rollback": Job(MAINTAIN, ".versions"),
    "export": Job(HAND_OVER, ".export"),
    "card": Job(HAND_OVER, ".card"),
    "rechunk": Job(HAND_OVER, ".rechunk"),
}


def function_of(job: str) -> Callable[..., Mapping[str, Any]]:
    function: Callable[..., Mapping[str, Any]] = getattr(import_module(JOBS[job].module, __package__), job)
    return function


def report_type_of(job: str) -> type:
    """The `TypedDict` that a job's function is declared to return."""
    import inspect  # `import rollmill` loads this module, and must stay quick.

    report: type = get_type_hints(inspect.unwrap(function_of(job)))["return"]
    return report
