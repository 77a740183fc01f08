"""Adding the steps of many episodes to `steps.parquet` at once."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from ...model.arrow_rows import to_arrow
from ...model.episode_table import EpisodeTable
from ...model.rows import joined_ranges
from ...model.schema import ColumnType
from .steps import StepsWriter, _StepRows, _variable_bytes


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
        for name, values in table.arrays.items():
            if not types[name].is_fixed_size:
                self.bytes += _variable_bytes(name, types[name], values)
            if np.ma.is_masked(values):
                self.with_gaps.add(name)
            places = joined_ranges(np.cumsum(table.rows) - table.rows, table.lengths[name])
            columns[name] = to_arrow(types[name], values, places, total)
        count = max(1, min(self._group_rows, self._group_bytes // row_bytes))
        for start in range(0, total, count):
            self._group = pa.table(columns)[start : start + count]
            self._append(_StepRows(first_slot, 0, len(self._group), {}), len(self._group) * row_bytes)
            self._spool_blocks()

    def _take_blocks(self) -> pa.Table:
        group, self._group = self._group, None
        if group is None:
            return super()._take_blocks()
        return group
