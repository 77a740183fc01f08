"""Laying the columns of many episodes, some a row shorter than others, side by side in `steps.parquet`."""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa

from ...model.arrow_rows import arrow_type, to_arrow
from ...model.columns import Array
from ...model.rows import joined_ranges
from ...model.schema import ColumnType


class RowPadding:
    """Fills each episode's rows of a column up with nulls. Moving the values by Arrow's `take` is much slower."""

    def __init__(self, lengths: Array, rows: Array) -> None:
        self._is_there = np.ones(rows.sum(), bool)
        self._is_there[joined_ranges(np.cumsum(rows) - rows + lengths, rows - lengths)] = False
        self._validity = pa.py_buffer(np.packbits(self._is_there, bitorder="little"))

    def apply(self, type: ColumnType, values: Array) -> pa.Array:
        total = len(self._is_there)
        if len(values) == total:
            return to_arrow(type, values, np.arange(total), total)
        if np.ma.isMaskedArray(values) or values.dtype.kind not in "biuf" or values.itemsize > 8:
            return to_arrow(type, values, self._is_there.nonzero()[0], total)
        if type.shape:
            offsets = np.zeros(total + 1, np.int32)
            np.cumsum(self._is_there, out=offsets[1:])
            offsets *= math.prod(type.shape)
            buffers, leaves = [self._validity, pa.py_buffer(offsets)], pa.array(values.reshape(-1))
            return pa.Array.from_buffers(arrow_type(type), total, buffers, children=[leaves])
        padded = np.zeros(total, values.dtype)
        padded[self._is_there] = values
        if values.dtype.kind == "b":
            padded = np.packbits(padded, bitorder="little")
        return pa.Array.from_buffers(arrow_type(type), total, [self._validity, pa.py_buffer(padded)])
