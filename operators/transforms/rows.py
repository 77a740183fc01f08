"""Lazy columns made from another's rows. However much smaller they are, the input is read a block at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..codecs.encoded import EncodedColumn
from ..errors import EpisodeError
from ..model.columns import BLOCK_BYTES, Array, Column, ColumnLike, LazyColumn, Values, join
from ..model.rows import equal_runs
from ..model.schema import ColumnType


def map_rows(name: str, column: Column, type: ColumnType, function: Callable[[Array], Array]) -> Column:
    """`function` of each block of rows. It never sees a gap."""

    def apply(block: Values) -> Values:
        if isinstance(block, list):
            return [None if row is None else function(row[np.newaxis])[0, ...] for row in block]
        if not np.ma.isMaskedArray(block):
            return function(block)
        present = ~np.ma.getmaskarray(block).reshape(len(block), -1).all(axis=1)
        result = np.ma.masked_array(np.zeros((len(block), *(type.shape or ())), type.numpy_dtype), mask=True)
        if present.any():
            result[present] = function(np.ma.getdata(block)[present])
        return result

    def read(start: int, stop: int) -> Values:
        blocks, step = [], _rows_per_block(column)
        for first in range(start, stop, step):
            last = min(first + step, stop)
            block = column.read(first, last)
            try:
                blocks.append(apply(block))
            except EpisodeError as error:
                raise EpisodeError(f"{name!r}, rows {first} to {last - 1}: {error}") from error
        return join(blocks)

    return LazyColumn(type, len(column), read, gaps=column.gaps)


def take_rows(column: ColumnLike, rows: Array) -> ColumnLike:
    """Some rows, in rising order. Pictures that are encoded one by one stay so."""
    if not isinstance(column, Column):
        return column[rows]
    source = column

    def gather(read: Callable[[int, int], Any], wanted: Array) -> Iterator[Any]:
        for start, stop in equal_runs(wanted // _rows_per_block(source)):
            run = wanted[start:stop]
            block = read(int(run[0]), int(run[-1]) + 1)
            if isinstance(block, np.ndarray):
                yield block[run - run[0]]
            else:
                yield [block[row] for row in run - run[0]]

    if isinstance(source, EncodedColumn) and source.grid.chunk == (1, *(source.type.shape or ())):

        def fetch(start: int, stop: int) -> Sequence[bytes]:
            return [bytes(chunk) for run in gather(source.fetch, rows[start:stop]) for chunk in run]

        return EncodedColumn(source.type, len(rows), source.codec, fetch)
    return LazyColumn(source.type, len(rows), lambda a, b: join(list(gather(source.read, rows[a:b]))), gaps=source.gaps)


def _rows_per_block(column: Column) -> int:
    return max(1, BLOCK_BYTES // max(1, column.type.row_bytes))
