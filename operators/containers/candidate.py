"""A file or folder that may be a dataset. Formats share one look at it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import TypeVar, cast

from ..storage import FileInfo, Location

T = TypeVar("T")

_HEAD_BYTES = 1024


class Candidate:
    """What `Source.detect` is shown. Each part of it is fetched once, when a format first asks."""

    def __init__(self, location: Location, info: FileInfo) -> None:
        self.location = location
        self.info = info
        self.resources = ExitStack()  # Closed when detection is over.
        self._opened: dict[object, object] = {}

    def shared(self, open: Callable[[Candidate], T]) -> T:
        """`open(self)`, called once however many formats ask."""
        if open not in self._opened:
            self._opened[open] = open(self)
        return cast(T, self._opened[open])

    @cached_property
    def children(self) -> dict[str, FileInfo]:
        """What a folder holds directly, by name. Empty for a file."""
        if not self.info.is_folder:
            return {}
        return {child.name: child for child in self.location.children()}

    @cached_property
    def head(self) -> bytes:
        """A file's first bytes. Empty for a folder."""
        if self.info.is_folder:
            return b""
        return self.location.read(0, min(self.info.size, _HEAD_BYTES))
