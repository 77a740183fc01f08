"""Several columns of numbers as one vector a row."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .columns import Array, Column, LazyColumn
from .schema import ColumnType


def vector_type(types: Sequence[ColumnType]) -> ColumnType:
    width = sum(math.prod(type.shape or ()) for type in types)
    return ColumnType.of(np.result_type(*(type.numpy_dtype for type in types)), (width,))


def side_by_side(columns: Sequence[Column]) -> Column:
    """Each row is flattened. The elements that come from a gap are masked."""
    type = vector_type([column.type for column in columns])
    gaps = any(column.gaps for column in columns)

    def read(start: int, stop: int) -> Array:
        blocks = [np.asanyarray(column.read(start, stop), type.numpy_dtype) for column in columns]
        blocks = [block.reshape(stop - start, math.prod(block.shape[1:])) for block in blocks]
        if gaps:
            masked: Array = np.ma.concatenate(blocks, axis=1)
            return masked
        return np.concatenate(blocks, axis=1)

    return LazyColumn(type, min(map(len, columns)), read, gaps=gaps)
