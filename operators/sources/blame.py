"""Whose fault it is that a source or one of its episodes could not be converted."""

import tempfile
import traceback

from ..errors import (
    InternalError,
    MissingFileError,
    RollmillError,
    SourceError,
    StorageError,
    UserCodeError,
    WithheldFileError,
    WorkerError,
    describe,
    raised_within,
    reworded,
)
from ..model.columns import Column
from ..storage import Location
from ..storage.failures import NO_SPACE
from .source import Source

_ADVICE: dict[type[RollmillError], str] = {
    SourceError: "Mend the source",
    UserCodeError: "Mend the transform (--debug shows the traceback)",
    StorageError: "Mend the storage",
    WorkerError: "Free some memory",
    InternalError: "Report it with the traceback that --debug shows",
}


def is_source_fault(error: BaseException) -> bool:
    """Whether an error concerns only the data at hand, so that other episodes and sources may still convert."""
    if isinstance(error, RollmillError):
        if isinstance(error, StorageError):
            return isinstance(error, MissingFileError | WithheldFileError)
        return error.exit_status == 1
    return isinstance(error, Exception)


def why_unreadable(location: Location, error: BaseException) -> RollmillError:
    """Why a source cannot be read at all, as an error that names the source or one of its files."""
    kind, text = _diagnose(error, is_from_source=True)
    file, reason = _fields(location, error, text)
    names_a_file = isinstance(error, RollmillError) and error.file is not None
    if not (names_a_file and file.startswith(str(location))):
        text = f"{location}: {text}"
    return kind(text, file=file, reason=reason)


def blame(location: Location, error: BaseException, key: str) -> RollmillError:
    """An episode's failure, as an error of whoever caused it: the source, the user's code, the machine or rollmill."""
    # Columns are lazy, so the source is also read while its episode is transformed and written.
    kind, text = _diagnose(error, is_from_source=raised_within(error, Source | Column))
    blamed = kind(f"{location}, episode {key}: {text}")
    if kind is SourceError or isinstance(error, StorageError):
        blamed.file, blamed.reason = _fields(location, error, text)
    blamed.add_note("".join(traceback.format_exception(error)))  # Unlike a cause, a note crosses Ray.
    return blamed


def with_advice(blamed: RollmillError) -> RollmillError:
    """What `blame` gave, as the error that ends a conversion."""
    advice = f"{_ADVICE[type(blamed)]} and run again, or set bad episodes aside with --on-error skip."
    return reworded(blamed, f"{blamed}\nWhat was finished is committed. {advice}")


def _diagnose(error: BaseException, *, is_from_source: bool) -> tuple[type[RollmillError], str]:
    text = describe(error)
    if isinstance(error, UserCodeError):
        return UserCodeError, text
    if isinstance(error, StorageError) and not is_from_source:
        return StorageError, text
    if not isinstance(error, StorageError) and any(
        getattr(each, "errno", 0) in NO_SPACE for each in (error, error.__cause__)
    ):
        folder = tempfile.gettempdir()
        return StorageError, f"there is no space for temporary files in {folder}. Free some, or set TMPDIR."
    if isinstance(error, MemoryError):
        return WorkerError, f"there is not enough memory to read it ({text}). Use fewer --workers."
    if isinstance(error, RollmillError):
        return SourceError, text
    if is_from_source:
        return SourceError, f"cannot be read ({text}). It may be damaged or cut short; copy it again."
    return InternalError, f"it was read, but rollmill failed to store it ({text}). The fault is rollmill's."


def _fields(source: Location, error: BaseException, text: str) -> tuple[str, str]:
    """An error's file and reason. Where it names no file, the source stands for it."""
    if isinstance(error, RollmillError):
        return error.file or str(source), error.reason or text
    return str(source), text
