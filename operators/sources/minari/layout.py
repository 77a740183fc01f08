"""What each of Minari's storage layouts provides."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...codecs.chunk import Bytes
from ...codecs.encoded import jpeg_column
from ...model.columns import Column, ColumnLike
from ...model.schema import ColumnType
from ...storage import Location
from ..source import Source

MAIN_FILE = "main_data.hdf5"
METADATA_FILE = "metadata.json"
# The fields with a row per action. The others have one more, for the reset.
PER_ACTION = {"actions": "action", "rewards": "reward", "terminations": "terminated", "truncations": "truncated"}
_COLUMNS = PER_ACTION | {"observations": "observation", "infos": "info"}
_TUPLE_MEMBER = re.compile(r"(?<=/)_index_([0-9]+)(?=/|$)")


class SpaceLeaf(NamedTuple):
    """An array in a space."""

    shape: tuple[int, ...]
    may_be_jpeg: bool

    def pictures(self, rows: int, fetch: Callable[[int, int], Sequence[Bytes]]) -> Column:
        return jpeg_column(ColumnType.of("uint8", self.shape), rows, fetch)


class MinariLocator(NamedTuple):
    place: Any  # The layout's own. None for an episode that is missing.
    is_hdf5: bool
    leaves: Mapping[str, SpaceLeaf]  # By path, as in `observations/pair/0`.


class MinariLayout(ABC):
    """One way of storing episodes, read on behalf of a `MinariSource`."""

    absent_parts: Sequence[str] = ()  # Of the episode last read.

    def __init__(self, source: Source[MinariLocator]) -> None:
        self.account = source.account
        self.resources = source.resources
        self.expected = [entry.locator.place for entry in source.expected if entry.locator.place is not None]

    @abstractmethod
    def plan(self, data: Location) -> tuple[dict[int, tuple[str, int, object]], dict[str, Any]]:
        """Each episode's version, size and place by its number, and the dataset metadata that the layout holds."""

    @abstractmethod
    def read(self, place: Any, leaves: Mapping[str, SpaceLeaf]) -> tuple[dict[str, ColumnLike], dict[str, Any]]:
        """An episode's per-step fields by path, `rewards` among them, and its metadata."""

    def _account_for(self, metadata: Mapping[str, object]) -> None:
        for key in metadata:
            self.account.map(f"episode@{key}", "seed" if key == "seed" else "episode metadata")


def without_tuple_marks(path: str) -> str:
    return _TUPLE_MEMBER.sub(r"\1", path)


def column_name(path: str) -> str:
    top, slash, rest = without_tuple_marks(path).partition("/")
    return _COLUMNS.get(top, f"info/{top}") + slash + rest
