"""Lazy columns made from another's rows. However much smaller they are, the input is read a block at a time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..errors import EpisodeError
from ..model.columns import Array, Column, LazyColumn, Values, join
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
        blocks, step = [], column.rows_per_block
        for first in range(start, stop, step):
            last = min(first + step, stop)
            block = column.read(first, last)
            try:
                blocks.append(apply(block))
            except EpisodeError as error:
                raise EpisodeError(f"{name!r}, rows {first} to {last - 1}: {error}") from error
        return join(blocks)

    return LazyColumn(type, len(column), read, gaps=column.gaps)
