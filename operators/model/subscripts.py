"""Some elements of an array's rows, written as `action[6]`, `action[:6]` or `action[:6,7:13]`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from .columns import Array

Bounds: TypeAlias = tuple[int | None, int | None]

_NUMBER = r"\s*(-?[0-9]{1,9})?\s*"
_PLACE_OR_RANGE = re.compile(f"{_NUMBER}(?:(:){_NUMBER})?")


@dataclass(frozen=True)
class Subscript:
    """A name, and ranges of the last axis. Without ranges, it stands for whole rows."""

    name: str
    ranges: tuple[Bounds, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Subscript:
        """Other text in brackets is part of the name, which may be a glob."""
        name, bracket, inside = text.rpartition("[")
        if not (bracket and inside.endswith("]")):
            return cls(text)
        ranges = []
        for piece in inside[:-1].split(","):
            match = _PLACE_OR_RANGE.fullmatch(piece)
            if not match or not piece.strip():
                return cls(text)
            start, stop = (None if number is None else int(number) for number in match.group(1, 3))
            if not match[2]:
                stop = int(match[1]) + 1 or None  # After −1 comes the end.
            ranges.append((start, stop))
        return cls(name, tuple(ranges))

    def __str__(self) -> str:
        if not self.ranges:
            return self.name
        ranges = ",".join(f"{start}:{stop}".replace("None", "") for start, stop in self.ranges)
        return f"{self.name}[{ranges}]"

    def fits(self, width: int) -> bool:
        """Unlike Python's slices, a range may not be empty or reach past the row: that is a wrong idea of the data."""
        return all(
            range(width)[start:stop] and max(abs(start or 0), abs(stop or 0)) <= width for start, stop in self.ranges
        )

    def places(self, width: int) -> Array:
        return self.take(np.arange(width))

    def take(self, values: Array) -> Array:
        """A single place keeps its axis."""
        if not self.ranges:
            return values
        if len(self.ranges) == 1:
            return values[..., slice(*self.ranges[0])]
        places = np.arange(values.shape[-1])
        return values[..., np.concatenate([places[start:stop] for start, stop in self.ranges])]
