"""One column of an episode that arrives in several blocks."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..model.columns import Array, Column, LazyColumn, Values, as_column, join
from ..model.schema import ColumnType
from .spill import Spill, SpillEncoder
from .stacking import Refuse, kind_of, stack


class ColumnBuffer:
    """Collects the rows of one column.

    They stream through an encoder while they are all there and alike, and are kept as they are from then on.
    """

    def __init__(self, name: str, spill: Spill, stream: SpillEncoder | None, refuse: Refuse, piece_bytes: int) -> None:
        self.stream = stream
        self._name, self._spill, self._refuse, self._piece_bytes = name, spill, refuse, piece_bytes
        self._waiting: list[Any] = []  # Beside cameras, a block has too few small rows to be worth a piece.
        self._waiting_start = self._waiting_bytes = 0
        self._starts: list[int] = []
        self._pieces: list[Column] = []

    def streams(self, start: int, rows: Sequence[Any]) -> bool:
        """Whether these rows are for `stream`. If not, they go to `add`."""
        return self.stream is not None and self.stream.rows == start and self.stream.accepts(rows)

    def add(self, start: int, rows: Sequence[Any]) -> None:
        self._end_stream()
        if not self._waiting:
            self._waiting_start, self._waiting_bytes = start, 0
        gap = [None] * (start - self._waiting_start - len(self._waiting))
        self._waiting += gap
        self._waiting += rows
        self._waiting_bytes += sys.getsizeof(gap) + sum(map(sys.getsizeof, rows))
        if self._waiting_bytes >= self._piece_bytes:
            self._end_piece(self._spill.keep)

    def _end_piece(self, keep: Callable[[Values], Column]) -> None:
        rows, self._waiting = self._waiting, []
        if not rows:
            return
        values = stack(self._name, rows, self._refuse)
        if values is not None:
            self._add_piece(self._waiting_start, keep(values))

    def add_column(self, start: int, column: Column) -> None:
        """In place of `add`, for rows that are stacked already."""
        for first, stop in column.spans():
            self._add_piece(start + first, self._spill.keep(column.read(first, stop)))

    def _add_piece(self, start: int, piece: Column) -> None:
        if self._pieces:
            kind, before = kind_of(piece.type.numpy_dtype), kind_of(self._pieces[0].type.numpy_dtype)
            if kind != before:
                self._refuse(self._name, f"holds {kind} after {before}")
                return
        self._starts.append(start)
        self._pieces.append(piece)

    def _end_stream(self) -> None:
        if self.stream and self.stream.rows:
            self._starts.append(0)
            self._pieces.append(self.stream.finish())
        self.stream = None

    def finish(self, rows: int) -> Column | None:
        self._end_stream()
        self._end_piece(as_column)
        pieces = self._pieces
        if not pieces:
            return None
        if len(pieces[0]) == rows:
            return pieces[0]
        shape = pieces[0].type.shape
        if any(piece.type.shape != shape for piece in pieces):
            shape = None
        dtype = np.result_type(*{piece.type.numpy_dtype for piece in pieces})
        type = ColumnType.of(dtype, shape)
        gaps = sum(map(len, pieces)) < rows or any(piece.gaps for piece in pieces)
        return LazyColumn(type, rows, lambda start, stop: self._read(type, start, stop), gaps=gaps)

    def _read(self, type: ColumnType, start: int, stop: int) -> Values:
        blocks = []
        first_piece = max(0, bisect.bisect_right(self._starts, start) - 1)
        for number in range(first_piece, bisect.bisect_left(self._starts, stop)):
            first, piece = self._starts[number], self._pieces[number]
            if first > start:
                blocks.append(_gap(type, first - start))
                start = first
            end = min(stop, first + len(piece))
            if end > start:
                blocks.append(_converted(piece.read(start - first, end - first), type))
                start = end
        if start < stop:
            blocks.append(_gap(type, stop - start))
        return join(blocks)


def _gap(type: ColumnType, rows: int) -> Values:
    if type.shape is None:
        return [None] * rows
    return np.ma.MaskedArray(np.zeros((rows, *type.shape), type.numpy_dtype), True)


def _converted(values: Values, type: ColumnType) -> Values:
    if type.shape is not None and not isinstance(values, list):
        return values.astype(type.numpy_dtype, copy=False)
    rows: list[Array | None] = []
    for row in values:
        if row is None or np.ma.is_masked(row):
            rows.append(None)
        else:
            rows.append(np.array(row, type.numpy_dtype))
    return rows
