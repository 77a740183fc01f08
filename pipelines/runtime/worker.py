"""What runs on a Ray worker around a piece of work."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .stopping import Stop, obeying

_STORAGE_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
)


@dataclass(frozen=True, repr=False)
class Assignment:
    """The work, and what a worker needs of the driver's surroundings.

    It travels as an object rather than as a runtime environment, which Ray logs and puts on command lines.
    """

    work: Callable[[Any], Any]
    deadline: float
    variables: dict[str, str]
    folder: str

    @classmethod
    def here(cls, work: Callable[[Any], Any], deadline: float) -> Assignment:
        variables = {name: os.environ[name] for name in _STORAGE_VARIABLES if name in os.environ}
        return cls(work, deadline, variables, os.getcwd())

    def run(self, piece: Any) -> Any:
        if self.folder not in sys.path and os.path.isdir(self.folder):
            sys.path.insert(0, self.folder)
        with environment(self.variables), obeying(Stop(self.deadline)):
            return self.work(piece)


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def run_piece(assignment: Assignment, piece: Any) -> Any:
    return assignment.run(piece)


class RollmillWorker:
    """An actor, which keeps its work object, and so whatever that has set up, from piece to piece."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment

    def run(self, piece: Any) -> Any:
        return self._assignment.run(piece)
