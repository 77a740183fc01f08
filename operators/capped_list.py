"""Keeping the first few of many things, so that a report stays small however much went wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Item = TypeVar("Item")


@dataclass
class CappedList(Generic[Item]):
    """The first `most` items that were added, and a count of them all."""

    most: int = 100
    items: list[Item] = field(default_factory=list)
    total: int = 0

    @property
    def room(self) -> int:
        return self.most - len(self.items)

    def append(self, item: Item) -> None:
        self.total += 1
        if len(self.items) < self.most:
            self.items.append(item)

    def extend(self, items: Sequence[Item]) -> None:
        self.items += items[: self.room]
        self.total += len(items)
