"""The errors that rollmill raises. All are a `RollmillError`."""

from .operators.errors import (
    ConflictError,
    CorpusError,
    EpisodeError,
    FormatVersionError,
    NotFoundError,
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
    "FormatVersionError",
    "NotFoundError",
    "RollmillError",
    "SourceError",
    "StorageError",
    "UsageError",
    "UserCodeError",
    "WorkerError",
]
