"""Many episodes at once, by column, for sources that end them faster than Python could take them one by one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from .columns import Array, Column, ColumnLike
from .episode import SUCCESS_COLUMNS, EpisodeData
from .rows import joined_ranges


@dataclass(frozen=True)
class EncodedRows:
    """Rows that are one chunk of bytes each, as pictures are."""

    chunks: Array
    column_of: Callable[[Array], Column]  # Makes an encoded column of some chunks.

    def __getitem__(self, rows: Array | slice) -> EncodedRows:
        return EncodedRows(self.chunks[rows], self.column_of)

    def column(self) -> Column:
        return self.column_of(self.chunks)


# The rows of all episodes end to end. What is video, ragged or too large for that is a function of the episode.
TableColumn: TypeAlias = Array | EncodedRows | Callable[[int], Column]

# `metadata` is JSON.
LABELS = pa.schema(
    [
        ("key", pa.string()),
        ("position", pa.int64()),
        ("num_steps", pa.int64()),
        ("seed", pa.uint64()),
        ("instruction", pa.string()),
        ("complete", pa.bool_()),
        ("metadata", pa.string()),
    ]
)


@dataclass(frozen=True)
class EpisodeTable:
    """Episodes of at least one step that have the same columns, of the same types."""

    labels: pa.Table  # A row of LABELS for each.
    columns: dict[str, TableColumn]
    lengths: dict[str, Array]  # Each episode's rows of each column.

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """The columns whose values lie end to end."""
        return {name: column for name, column in self.columns.items() if isinstance(column, np.ndarray)}

    @cached_property
    def encoded(self) -> dict[str, EncodedRows]:
        return {name: column for name, column in self.columns.items() if isinstance(column, EncodedRows)}

    @cached_property
    def encoded_bytes(self) -> Array:
        """What each episode has in `encoded`."""
        total = np.zeros(len(self), np.int64)
        for name, rows in self.encoded.items():
            total += np.add.reduceat(np.fromiter(map(len, rows.chunks), np.int64), self.starts[name])
        return total

    @cached_property
    def starts(self) -> dict[str, Array]:
        return {name: np.cumsum(lengths) - lengths for name, lengths in self.lengths.items()}

    @cached_property
    def rows(self) -> Array:
        """Those of each episode's longest column."""
        rows: Array = np.maximum.reduce(list(self.lengths.values()))
        return rows

    def episode(self, number: int) -> EpisodeData:
        """One episode's columns. Its labels are the table's to tell."""
        columns: dict[str, ColumnLike] = {}
        for name, column in self.columns.items():
            start = self.starts[name][number]
            rows = slice(start, start + self.lengths[name][number])
            if isinstance(column, np.ndarray):
                columns[name] = column[rows]
            elif isinstance(column, EncodedRows):
                columns[name] = column[rows].column()
            else:
                columns[name] = column(number)
        return EpisodeData(self.labels["key"][number].as_py(), columns, self.labels["num_steps"][number].as_py())

    def take(self, numbers: Array) -> EpisodeTable:
        """The episodes at one or more ascending places."""
        is_run = numbers[-1] - numbers[0] == len(numbers) - 1
        lengths = {name: each[numbers] for name, each in self.lengths.items()}
        columns: dict[str, TableColumn] = {}
        for name, column in self.columns.items():
            starts = self.starts[name][numbers]
            if not isinstance(column, np.ndarray | EncodedRows):
                columns[name] = partial(_renumbered, column, numbers)
            elif is_run:
                columns[name] = column[starts[0] : starts[-1] + lengths[name][-1]]
            else:
                columns[name] = column[joined_ranges(starts, lengths[name])]
        return EpisodeTable(self.labels.take(numbers), columns, lengths)

    def total_rewards(self) -> pa.Array:
        return self._per_episode("reward", np.add, np.float64, EpisodeData.total_reward)

    def successes(self) -> pa.Array:
        """Whether any step of each reported success."""
        successes = pa.nulls(len(self), pa.bool_())
        for name in SUCCESS_COLUMNS:
            if successes.null_count:
                successes = self._per_episode(name, np.logical_or, np.bool_, EpisodeData.is_success)
        return successes

    def _per_episode(
        self, name: str, combine: np.ufunc, dtype: type[np.generic], of_one: Callable[[EpisodeData], object]
    ) -> pa.Array:
        column, type = self.columns.get(name), pa.from_numpy_dtype(dtype)
        if column is not None and not isinstance(column, np.ndarray):
            return pa.array([of_one(self._only(name).episode(number)) for number in range(len(self))], type)
        if column is None or column.dtype.kind not in "biuf" or not column.size:
            return pa.nulls(len(self), type)
        values = np.ma.filled(column, 0).reshape(-1).astype(dtype, copy=False)
        return pa.array(combine.reduceat(values, self.starts[name] * (column.size // len(column))), type)

    def _only(self, name: str) -> EpisodeTable:
        return EpisodeTable(self.labels, {name: self.columns[name]}, {name: self.lengths[name]})


def _renumbered(column: Callable[[int], Column], numbers: Array, number: int) -> Column:
    return column(int(numbers[number]))
