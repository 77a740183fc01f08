"""The entries that a conversion has yet to read, at a few dozen bytes each."""

from __future__ import annotations

import pickle
import zlib
from array import array
from collections.abc import Iterator
from itertools import chain, islice
from typing import TypeAlias

from ....operators.sources.source import Entry

PlacedEntry: TypeAlias = tuple[int, Entry]  # With its place in the dataset.

_BLOCK_ENTRIES = 1024


class Worklist:
    """Entries in order. Full blocks of them are packed as they would be for a worker, and unpacked only to be read."""

    def __init__(self) -> None:
        self.sizes = array("q")
        self.follows = bytearray()
        self._blocks: list[bytes] = []
        self._last: list[PlacedEntry] = []
        self._skip = 0  # A part begins inside its first block.

    def append(self, work: PlacedEntry) -> None:
        self.sizes.append(int(work[1].size))
        self.follows.append(bool(work[1].follows))
        self._last.append(work)
        if len(self._last) == _BLOCK_ENTRIES:
            self._blocks.append(zlib.compress(pickle.dumps(self._last), 1))
            self._last = []

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[PlacedEntry]:
        unpacked = chain.from_iterable(pickle.loads(zlib.decompress(block)) for block in self._blocks)
        return islice(chain(unpacked, self._last), self._skip, self._skip + len(self))

    def part(self, run: slice) -> Worklist:
        """Some adjacent entries, which share the blocks that they lie in."""
        part = Worklist()
        part.sizes, part.follows = self.sizes[run], self.follows[run]
        first, part._skip = divmod(self._skip + run.start, _BLOCK_ENTRIES)
        part._blocks = self._blocks[first : first + (part._skip + len(part)) // _BLOCK_ENTRIES + 1]
        in_last = part._skip + len(part) - len(part._blocks) * _BLOCK_ENTRIES
        part._last = self._last[: max(0, in_last)]
        if not part._blocks:
            part._last, part._skip = part._last[part._skip :], 0
        return part
