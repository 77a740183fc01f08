"""Errors, grouped by what the caller does next.

Each takes one message that says where, what was expected and found, and what to do. Code reads the fields `file` and
`reason`, never the message. Errors pickle with their fields, so they cross Ray.
"""

from types import UnionType
from typing import Any, ClassVar, TypeVar


class RollmillError(Exception):
    """Base of every error that rollmill raises on purpose."""

    code: ClassVar[str] = "error"
    exit_status: ClassVar[int] = 1
    report: dict[str, Any] | None = None  # What a job had done before this stopped it.

    def __init__(self, *args: object, file: object = None, reason: str | None = None) -> None:
        super().__init__(*args)
        self.file: str | None = None  # The path or URL that is at fault, without secrets.
        if file is not None:
            self.file = str(file)
        self.reason = reason  # What is wrong with it, without the advice.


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


class WithheldFileError(StorageError):
    """The store has the file and will not give it, as it is archived or gated: release it, or skip it."""

    code = "withheld-file"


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


E = TypeVar("E", bound=RollmillError)


def file_error(kind: type[E], file: object, reason: str, advice: str = "") -> E:
    """The error "FILE REASON. ADVICE", with its fields."""
    return kind(f"{file} {reason}. {advice}".rstrip(), file=file, reason=reason)


def bad_source(file: object, reason: str, advice: str = "") -> SourceError:
    return file_error(SourceError, file, reason, advice)


def bad_content(file: object, reason: str, advice: str = "") -> SourceError:
    """The error "In FILE, REASON. ADVICE", about one part of a source's file."""
    return SourceError(f"In {file}, {reason}. {advice}".rstrip(), file=file, reason=reason)


def reworded(error: E, message: str) -> E:
    """The same error with a fuller message. Its class and its fields stay."""
    other = type(error)(message)
    vars(other).update(vars(error))
    return other


def describe(error: BaseException) -> str:
    """An error as a phrase for a message. Foreign errors keep their type, which is often all that they say."""
    if isinstance(error, RollmillError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def raised_within(error: BaseException, kind: type | UnionType) -> bool:
    """Whether a caught error came out of a method of such an object, however deep in other code it was called."""
    import traceback  # `import rollmill` loads this module, and must stay quick.

    return any(isinstance(frame.f_locals.get("self"), kind) for frame, _ in traceback.walk_tb(error.__traceback__))
