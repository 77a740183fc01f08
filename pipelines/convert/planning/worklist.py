"""The entries that a conversion has yet to read, at a few dozen bytes each."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from typing import TypeAlias

from ....operators.long_lists import PackedList
from ....operators.sources.source import Entry

PlacedEntry: TypeAlias = tuple[int, Entry]  # With its place in the dataset.


class Worklist:
    """Entries in order, with what cutting them into tasks needs at hand."""

    def __init__(self) -> None:
        self.sizes = array("q")
        self.follows = bytearray()
        self._entries: PackedList[PlacedEntry] = PackedList()

    def append(self, work: PlacedEntry) -> None:
        self.sizes.append(int(work[1].size))
        self.follows.append(bool(work[1].follows))
        self._entries.append(work)

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[PlacedEntry]:
        return iter(self._entries)

    def part(self, run: slice) -> Worklist:
        """Some adjacent entries."""
        part = Worklist()
        part.sizes, part.follows, part._entries = self.sizes[run], self.follows[run], self._entries.part(run)
        return part
