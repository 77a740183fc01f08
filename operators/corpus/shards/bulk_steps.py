"""Adding the steps of many episodes to `steps.parquet` at once."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from ...model.arrow_rows import arrow_type, to_arrow
from ...model.columns import Array
from ...model.episode_table import EpisodeTable
from ...model.rows import joined_ranges
from ...model.schema import ColumnType
from .steps import StepsWriter, _StepRows, _variable_bytes


class _Padding:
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


class BulkStepsWriter(StepsWriter):
    """Also takes tables of episodes."""

    _group: pa.Table | None = None

    def add_table(self, first_slot: int, table: EpisodeTable, types: Mapping[str, ColumnType]) -> None:
        """Add the rows of episodes whose columns all lie end to end."""
        self._spool_blocks()
        self._types.update(types)
        total, row_bytes = int(table.rows.sum()), max(1, sum(type.row_bytes for type in types.values()))
        slots = np.repeat(np.arange(first_slot, first_slot + len(table), dtype=np.int32), table.rows)
        steps = joined_ranges(np.zeros(len(table), np.int64), table.rows)
        columns = {"_episode": pa.array(slots), "_step": pa.array(steps)}
        paddings: dict[bytes, _Padding] = {}  # Most columns have the same lengths.
        for name, values in table.arrays.items():
            if not types[name].is_fixed_size:
                self.bytes += _variable_bytes(name, types[name], values)
            if np.ma.is_masked(values):
                self.with_gaps.add(name)
            lengths = table.lengths[name]
            if lengths.tobytes() not in paddings:
                paddings[lengths.tobytes()] = _Padding(lengths, table.rows)
            columns[name] = paddings[lengths.tobytes()].apply(types[name], values)
        groups = math.ceil(total / max(1, min(self._group_rows, self._group_bytes // row_bytes)))
        count = math.ceil(total / groups)
        for start in range(0, total, count):
            self._group = pa.table(columns)[start : start + count]
            self._append(_StepRows(first_slot, 0, len(self._group), {}), len(self._group) * row_bytes)
            self._spool_blocks()

    def _take_blocks(self) -> pa.Table:
        group, self._group = self._group, None
        if group is None:
            return super()._take_blocks()
        return group
