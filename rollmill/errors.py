"""The errors that rollmill raises. All are a `RollmillError`, but for the one warning."""

from .operators.errors import (
    ConflictError,
    CorpusError,
    EpisodeError,
    ExpiredError,
    FormatVersionError,
    NotFoundError,
    RecordingWarning,
    RollmillError,
    SourceError,
    StorageError,
    UsageError,
    UserCodeError,
    WorkerError,
)

__all__ = [
    "ConflictError",
    "CorpusError",
    "EpisodeError",
    "ExpiredError",
    "FormatVersionError",
    "NotFoundError",
    "RecordingWarning",
    "RollmillError",
    "SourceError",
    "StorageError",
    "UsageError",
    "UserCodeError",
    "WorkerError",
]
