"""A job's time limit, for the commits that it makes."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from ...errors import ConflictError

_is_due: ContextVar[Callable[[], bool]] = ContextVar("is_due", default=lambda: False)


class CommitGivenUp(ConflictError):
    """A commit still lost its races when its job had to stop. Nothing of it was published."""


@contextlib.contextmanager
def until(is_due: Callable[[], bool]) -> Iterator[None]:
    """Within the block, a commit gets only a few more attempts once `is_due` says so."""
    token = _is_due.set(is_due)
    try:
        yield
    finally:
        _is_due.reset(token)


def has_run_out() -> bool:
    return _is_due.get()()
