"""Columns that are read on demand, so that an episode larger than memory can pass through."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import EpisodeError
from ..units import format_size
from .codec import Codec
from .schema import MAX_ROW_BYTES, ColumnType

Array: TypeAlias = NDArray[Any]
# Rows of a column: an array, masked where it has gaps. Where the shape varies, a list with None for a gap.
Values: TypeAlias = Array | list[Array | None]

BLOCK_BYTES = 8 * 2**20


class Column(ABC):
    """Rows of one type."""

    codec: Codec | None = None  # What the rows are held in, if they are encoded.

    def __init__(self, type: ColumnType, rows: int, *, gaps: bool = False) -> None:
        if type.row_bytes > MAX_ROW_BYTES:
            raise EpisodeError(
                f"One row of {type} takes {format_size(type.row_bytes)}, and the limit is "
                f"{format_size(MAX_ROW_BYTES)}. Check that the declared shape is right, or drop the column."
            )
        self.type = type
        self.rows = rows
        self.gaps = gaps  # Whether `read` may return masked rows.

    def __len__(self) -> int:
        return self.rows

    @abstractmethod
    def read(self, start: int, stop: int) -> Values:
        """Rows `start:stop`, where 0 <= start <= stop <= len(self). The caller does not change them."""

    def slice(self, start: int, stop: int) -> Column:
        """Rows `start:stop` as a column, reading nothing. Encoded columns stay encoded."""
        return LazyColumn(self.type, stop - start, lambda a, b: self.read(start + a, start + b), gaps=self.gaps)

    def take(self, rows: Array) -> Column:
        """Some rows, perhaps repeated, reading nothing. JPEG files and video stay encoded."""
        return LazyColumn(self.type, len(rows), lambda a, b: join(self.gather(self.read, rows[a:b])), gaps=self.gaps)

    def gather(self, read: Callable[[int, int], Any], rows: Array) -> list[Any]:
        """What `read` gives for some rows, asking for a block at a time. Rising rows need each block once."""
        blocks: list[Any] = []
        for run in np.split(rows, np.flatnonzero(np.diff(rows // self.rows_per_block)) + 1):
            first = int(run.min())
            block = read(first, int(run.max()) + 1)
            if isinstance(block, np.ndarray):
                blocks.append(block[run - first])
            else:
                blocks.append([block[row] for row in run - first])
        return blocks

    @property
    def rows_per_block(self) -> int:
        return max(1, BLOCK_BYTES // max(1, self.type.row_bytes))

    def spans(self, multiple_of: int = 1) -> Iterator[tuple[int, int]]:
        """Row ranges that cover the column, each small enough to hold decoded."""
        step = max(1, BLOCK_BYTES // max(1, self.type.row_bytes * multiple_of)) * multiple_of
        for start in range(0, self.rows, step):
            yield start, min(start + step, self.rows)

    def blocks(self) -> Iterator[Values]:
        for start, stop in self.spans():
            yield self.read(start, stop)


class LazyColumn(Column):
    """Rows that a function supplies."""

    def __init__(self, type: ColumnType, rows: int, read: Callable[[int, int], Values], *, gaps: bool = False) -> None:
        super().__init__(type, rows, gaps=gaps)
        self._read = read

    def read(self, start: int, stop: int) -> Values:
        if stop <= start:
            return empty(self.type)
        return self._read(start, stop)


# Plain arrays go unwrapped, as short episodes cannot afford an object per column.
ColumnLike: TypeAlias = Array | Column


def as_column(values: Any) -> Column:
    """Wrap `Values`, or anything with `dtype`, `shape` and slicing, such as an HDF5 dataset."""
    if isinstance(values, Column):
        return values
    if isinstance(values, list):
        dtypes = {row.dtype for row in values if row is not None}
        type = ColumnType.of(np.result_type(*dtypes) if dtypes else np.float64, None)
        return LazyColumn(type, len(values), lambda a, b: values[a:b], gaps=any(row is None for row in values))
    type = ColumnType.of(values.dtype, values.shape[1:])
    return LazyColumn(type, values.shape[0], lambda a, b: values[a:b], gaps=np.ma.isMaskedArray(values))


def read_all(column: ColumnLike) -> Values:
    if isinstance(column, Column):
        return column.read(0, len(column))
    return column


def slice_rows(column: ColumnLike, start: int, stop: int) -> ColumnLike:
    """Rows `start:stop`, or as many of them as there are, reading nothing."""
    if isinstance(column, Column):
        return column.slice(start, min(stop, len(column)))
    return column[start:stop]


def take_rows(column: ColumnLike, rows: Array) -> ColumnLike:
    """The one way to take rows, best in rising order and perhaps repeated. It decodes no picture."""
    if not isinstance(column, Column):
        return column[rows]
    if not len(rows):
        return column.slice(0, 0)
    if (np.diff(rows) == 1).all():
        return column.slice(int(rows[0]), int(rows[-1]) + 1)
    return column.take(rows)


def empty(type: ColumnType) -> Values:
    if type.shape is None:
        return []
    return np.empty((0, *type.shape), type.numpy_dtype)


def join(blocks: Sequence[Values]) -> Values:
    """One or more blocks end to end, keeping their gaps."""
    if len(blocks) == 1:
        return blocks[0]
    if isinstance(blocks[0], list):
        return [row for block in blocks for row in block]
    if np.ma.MaskedArray in set(map(type, blocks)):
        masked: Array = np.ma.concatenate(blocks)
        return masked
    return np.concatenate(blocks)  # type: ignore[arg-type]


def concatenate(parts: Sequence[Column]) -> Column:
    """Columns of one type end to end, reading nothing."""

    def read(start: int, stop: int) -> Values:
        blocks = []
        for part in parts:
            if start < len(part) and stop > 0:
                blocks.append(part.read(max(start, 0), min(stop, len(part))))
            start, stop = start - len(part), stop - len(part)
        return join(blocks)

    types = {part.type for part in parts}
    if len(types) > 1:
        raise EpisodeError(f"Expected rows of one type, found {' and '.join(sorted(map(str, types)))}.")
    return LazyColumn(parts[0].type, sum(map(len, parts)), read, gaps=any(part.gaps for part in parts))
