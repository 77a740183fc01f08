"""What runs on a Ray worker around a piece of work."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....operators.storage import failures, handover, traffic
from ..scheduling.stopping import Stop, obeying
from . import worker_logs
from .preflight import Requirements

_PROBE_PATIENCE_SECONDS = 20

_checked: set[str] = set()


class Delivery(NamedTuple):
    """What a worker sends back for a piece."""

    result: Any
    traffic: Counter[str]
    records: Iterable[logging.LogRecord]


@dataclass(frozen=True, repr=False)
class Assignment:
    """The work, and what a worker needs of the driver's surroundings.

    It travels as an object rather than as a runtime environment, which Ray logs and puts on command lines.
    """

    work: Callable[[Any], object]
    deadline: float
    requirements: Requirements
    variables: Mapping[str, str]
    known: list[Any]  # Of stores.
    folder: str | None
    id: str
    log_level: int

    @classmethod
    def here(
        cls, work: Callable[[Any], object], deadline: float, requirements: Requirements, folder: str | None
    ) -> Assignment:
        variables, known = handover.storage_variables(), handover.knowledge()
        return cls(work, deadline, requirements, variables, known, folder, secrets.token_hex(8), worker_logs.level())

    def with_access(self) -> contextlib.AbstractContextManager[None]:
        """Use stores as the driver does."""
        handover.learn(self.known)
        return environment(handover.taking_over(self.variables))

    def run(self, piece: object) -> Delivery:
        if self.folder and self.folder not in sys.path and os.path.isdir(self.folder):
            sys.path.append(self.folder)
        # The driver has reached the stores, so silence is an outage and not a mistyped endpoint.
        with (
            worker_logs.keeping(self.log_level) as records,
            self.with_access(),
            obeying(Stop(self.deadline)),
            failures.first_contact(failures.PATIENCE_SECONDS),
        ):
            if self.id not in _checked:
                self.requirements.check()
                _checked.add(self.id)
            return Delivery(self.work(piece), traffic.take(), records)


@contextlib.contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    set_variables(values)
    try:
        yield
    finally:
        set_variables(before)


def set_variables(values: Mapping[str, str | None]) -> None:
    """None unsets a variable."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def run_piece(assignment: Assignment, piece: object) -> Delivery:
    return assignment.run(piece)


def probe(assignment: Assignment) -> object:
    """Run the work once, whether or not this node meets the requirements."""
    with assignment.with_access(), failures.first_contact(_PROBE_PATIENCE_SECONDS):
        return assignment.work(None)


class RollmillWorker:
    """An actor, which keeps its work object, and so whatever that has set up, from piece to piece."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment

    def ping(self) -> None:
        pass

    def run(self, piece: object) -> Delivery:
        return self._assignment.run(piece)
