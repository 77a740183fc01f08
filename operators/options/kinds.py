"""The kinds of value that users give."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

Place: TypeAlias = str | os.PathLike[str]  # A path or an fsspec URL.
StorageOptions: TypeAlias = Mapping[str, Any]  # For fsspec, such as an endpoint or credentials.
Size: TypeAlias = int | str  # Bytes, or text such as "256MB".
Time: TypeAlias = float | str  # Seconds, or text such as "2h".
UserCode: TypeAlias = str | Callable[..., Any]  # `module:attribute`, or the thing itself.
Ids: TypeAlias = str | Iterable[str]
ColumnPatterns: TypeAlias = str | Sequence[str] | None  # Names, groups or globs.
# One value for all columns, `PATTERN=VALUE`, a list of those, or a dict from pattern to value.
PerColumn: TypeAlias = str | int | Sequence[Any] | Mapping[str, Any]


@runtime_checkable
class CorpusView(Protocol):
    """An open corpus, or some of its episodes."""

    _selection: Any


# The value of such a key is text, whatever it looks like.
TEXT_KEYS = ("key", "secret", "token", "password", "username", "profile")
