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
    WorkerError,
    describe,
    raised_within,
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
        return error.exit_status == 1 and (isinstance(error, MissingFileError) or not isinstance(error, StorageError))
    return isinstance(error, Exception)


def locate(location: Location, error: BaseException, key: str | None = None) -> str:
    """The message of an error from reading a source, led by the source and the episode."""
    return _placed(location, key, _diagnose(error, is_from_source=True)[1])


def blame(location: Location, error: BaseException, key: str) -> RollmillError:
    """An episode's failure, as an error of whoever caused it: the source, the user's code, the machine or rollmill."""
    # Columns are lazy, so the source is also read while its episode is transformed and written.
    kind, text = _diagnose(error, is_from_source=raised_within(error, Source | Column))
    blamed = kind(_placed(location, key, text))
    blamed.add_note("".join(traceback.format_exception(error)))  # Unlike a cause, a note crosses Ray.
    return blamed


def with_advice(blamed: RollmillError) -> RollmillError:
    """What `blame` gave, as the error that ends a conversion."""
    error = type(blamed)(
        f"{blamed}\nWhat was finished is committed. {_ADVICE[type(blamed)]} and run again, or set bad episodes aside "
        "with --on-error skip."
    )
    error.__notes__ = blamed.__notes__
    return error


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


def _placed(location: Location, key: str | None, text: str) -> str:
    if key is not None:
        return f"{location}, episode {key}: {text.removeprefix(f'{location}: ')}"
    if str(location) in text:
        return text
    return f"{location}: {text}"
