"""Errors, grouped by what the caller does next.

Each takes one message that says where, what was expected and found, and what to do. They pickle, so they cross Ray.
"""

import traceback
from types import UnionType
from typing import Any, ClassVar


class RollmillError(Exception):
    """Base of every error that rollmill raises on purpose."""

    code: ClassVar[str] = "error"
    exit_status: ClassVar[int] = 1
    report: dict[str, Any] | None = None  # What a job had done before this stopped it.


class UsageError(RollmillError, ValueError):
    """An option or argument is wrong: correct the call."""

    code = "usage"
    exit_status = 2


class NotFoundError(RollmillError, KeyError):
    """No corpus, snapshot, dataset, episode or column has that name."""

    code = "not-found"

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would quote the message.


class SourceError(RollmillError):
    """A source is missing, damaged or of an unknown kind: repair it, or skip it."""

    code = "bad-source"


class EpisodeError(RollmillError, ValueError):
    """An episode breaks the data model, or a check that was asked for."""

    code = "bad-episode"


class StorageError(RollmillError):
    """The disk or bucket refused or did not answer: restore access, then run again."""

    code = "storage"


class MissingFileError(StorageError):
    """The store answered, and has no such file."""

    code = "missing-file"


class CorpusError(RollmillError):
    """A file of the corpus is missing or damaged, or the place is not fit to be a corpus."""

    code = "bad-corpus"


class FormatVersionError(CorpusError):
    """A newer rollmill wrote the corpus: upgrade."""

    code = "format-version"


class ExpiredError(RollmillError):
    """`gc` took a snapshot, or files that were not yet committed: open a newer one, or write them again."""

    code = "expired"


class ConflictError(RollmillError):
    """The corpus holds something that contradicts the request: choose another name, or look again and retry."""

    code = "conflict"


class UserCodeError(RollmillError):
    """The user's environment, policy or transform could not be loaded, or raised."""

    code = "user-code"


class WorkerError(RollmillError):
    """Ray could not be reached, or a piece of work kept losing its worker."""

    code = "worker"


class InternalError(RollmillError):
    """Neither the data, the user's code nor the store is at fault, but rollmill: report it."""

    code = "unexpected"


class RecordingWarning(UserWarning):
    """Recording goes on, but something needs the user's attention. Each subject is mentioned once."""


def describe(error: BaseException) -> str:
    """An error as a phrase for a message. Foreign errors keep their type, which is often all that they say."""
    if isinstance(error, RollmillError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def raised_within(error: BaseException, kind: type | UnionType) -> bool:
    """Whether a caught error came out of a method of such an object, however deep in other code it was called."""
    return any(isinstance(frame.f_locals.get("self"), kind) for frame, _ in traceback.walk_tb(error.__traceback__))
