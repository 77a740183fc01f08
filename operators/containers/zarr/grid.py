"""How two chunk grids over one array meet."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[tuple[int, int], ...]  # Start and stop on each axis.
Region: TypeAlias = tuple[Any, ...]  # A slice for each axis.


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def volume(box: Box) -> int:
    return math.prod(stop - start for start, stop in box)


def counts(shape: Shape, cell: Shape) -> Shape:
    return tuple(-(-size // step) for size, step in zip(shape, cell, strict=True))


def tiles(box: Box, tile: Shape) -> Iterator[Box]:
    axes = [
        [(first, min(first + step, stop)) for first in range(start, stop, step)]
        for (start, stop), step in zip(box, tile, strict=True)
    ]
    return itertools.product(*axes)


def places(box: Box, cell: Shape) -> Iterator[Shape]:
    """The cells of a grid that overlap a box, in C order."""
    return itertools.product(*(range(a // step, -(-b // step)) for (a, b), step in zip(box, cell, strict=True)))


def overlaps(box: Box, cell: Shape) -> Iterator[tuple[Shape, Region, Region]]:
    """Each of `places`, with the part that it shares with the box: within the cell, and within the box."""
    within_cell, within_box = [], []
    for (start, stop), step in zip(box, cell, strict=True):
        parts = [(at, max(at, start), min(at + step, stop)) for at in range(start - start % step, stop, step)]
        within_cell.append([slice(first - at, last - at) for at, first, last in parts])
        within_box.append([slice(first - start, last - start) for _, first, last in parts])
    return zip(places(box, cell), itertools.product(*within_cell), itertools.product(*within_box), strict=True)


def covering(shape: Shape, unit: Shape, other: Shape, most: int) -> Shape:
    """Whole units that span a cell of the other grid, or as much of one as `most` values allow."""
    multiples = list(counts(tuple(max(1, min(pair)) for pair in zip(other, shape, strict=True)), unit))
    while max(multiples, default=1) > 1:
        excess = math.prod(multiples) * math.prod(unit) / most
        if excess <= 1:
            break
        axis = multiples.index(max(multiples))
        multiples[axis] = int(multiples[axis] / min(excess, 2))
    return tuple(multiple * size for multiple, size in zip(multiples, unit, strict=True))


def grown(shape: Shape, unit: Shape, most: int) -> Shape:
    """Whole units, up to `most` values, filling the last axes first."""
    result = list(unit)
    for axis, available in reversed(list(enumerate(counts(shape, unit)))):
        result[axis] *= max(1, min(available, most // math.prod(result)))
    return tuple(result)


def rereads(shape: Shape, cell: Shape, block: Shape) -> float:
    """How often each cell is read, on average, when the array is read block by block."""
    times = 1.0
    for size, step, length in zip(shape, cell, block, strict=True):
        if size:
            cuts_inside_cells = (size - 1) // length - (size - 1) // math.lcm(step, length)
            times *= 1 + cuts_inside_cells / -(-size // step)
    return times
