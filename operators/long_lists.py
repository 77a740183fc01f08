"""Lists of millions of small objects that are only gone through in order, and so need not all exist at once."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Generic, TypeVar, overload

Item = TypeVar("Item")

_BLOCK_ITEMS = 1024


class LazyList(Sequence[Item]):
    """Items that `make` gives anew for each pass. Asking for one by its number costs a pass up to it."""

    def __init__(self, count: int, make: Callable[[], Iterable[Item]]) -> None:
        self._count, self._make = count, make

    @classmethod
    def joining(cls, parts: Sequence[Sequence[Item]]) -> LazyList[Item]:
        return cls(sum(map(len, parts)), lambda: chain.from_iterable(parts))

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        return islice(self._make(), self._count)

    @overload
    def __getitem__(self, which: int) -> Item: ...
    @overload
    def __getitem__(self, which: slice) -> Sequence[Item]: ...
    def __getitem__(self, which: int | slice) -> Item | Sequence[Item]:
        numbers = range(self._count)[which]
        if isinstance(numbers, int):
            return next(islice(self, numbers, None))
        if numbers == range(len(numbers)):
            return LazyList(len(numbers), self._make)
        return list(self)[which]


class PackedList(Generic[Item]):
    """Items in order. Full blocks of them are packed as they would be for a worker, and unpacked only to be read."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._blocks: list[bytes] = []
        self._last: list[Item] = []
        self._skip = self._count = 0  # A part begins inside its first block.
        self.extend(items)

    def append(self, item: Item) -> None:
        self._count += 1
        self._last.append(item)
        if len(self._last) == _BLOCK_ITEMS:
            self._blocks.append(zlib.compress(pickle.dumps(self._last), 1))
            self._last = []

    def extend(self, items: Iterable[Item]) -> None:
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        unpacked = chain.from_iterable(pickle.loads(zlib.decompress(block)) for block in self._blocks)
        return islice(chain(unpacked, self._last), self._skip, self._skip + self._count)

    def part(self, run: slice) -> PackedList[Item]:
        """Some adjacent items, to be read only. They share the blocks that they lie in."""
        part: PackedList[Item] = PackedList()
        part._count = len(range(self._count)[run])
        first, part._skip = divmod(self._skip + run.start, _BLOCK_ITEMS)
        part._blocks = self._blocks[first : first + (part._skip + len(part)) // _BLOCK_ITEMS + 1]
        in_last = part._skip + len(part) - len(part._blocks) * _BLOCK_ITEMS
        part._last = self._last[: max(0, in_last)]
        if not part._blocks:
            part._last, part._skip = part._last[part._skip :], 0
        return part


def in_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])
