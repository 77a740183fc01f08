"""Statistics of a column, gathered block by block and merged between workers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..corpus.reading.placements import Placements
from ..corpus.reading.selection import Selection
from ..errors import NotFoundError, UsageError
from ..model.columns import Array
from ..model.schema import ColumnType
from ..options import ColumnPatterns, listed
from ..records import ColumnFigures
from .gathering.gatherer import column_blocks
from .sketch import Sketch, weighted_quantiles

QUANTILES = (0.01, 0.1, 0.5, 0.9, 0.99)
_MOST_ELEMENTS, _MOST_CHANNELS = 4096, 16
_VALUES_AT_ONCE = 2**19


@dataclass(frozen=True, eq=False)
class Statistics:
    """One column's statistics: float64 in the shape of a row, or by channel for pictures. NaN where nothing counted."""

    count: int  # Rows.
    missing: Array  # Values that were left out: gaps, NaN and infinities.
    min: Array
    max: Array
    mean: Array
    std: Array  # With divisor N.
    quantiles: dict[float, Array]
    quantile_error: float  # The quantile given for q lies between the true ones for q − this and q + this.

    def quantile(self, fraction: float) -> Array:
        if fraction not in self.quantiles:
            raise NotFoundError(f"The quantiles worked out are {list(self.quantiles)}. Ask `stats` for {fraction!r}.")
        return self.quantiles[fraction]

    def to_plain(self) -> ColumnFigures:
        return {
            "count": self.count,
            "missing": self.missing.tolist(),
            "min": self.min.tolist(),
            "max": self.max.tolist(),
            "mean": self.mean.tolist(),
            "std": self.std.tolist(),
            "quantiles": {str(fraction): values.tolist() for fraction, values in self.quantiles.items()},
            "quantile_error": self.quantile_error,
        }


def check_quantiles(fractions: Sequence[float]) -> tuple[float, ...]:
    if np.ndim(fractions) != 1 or not all(isinstance(q, int | float | np.number) and 0 <= q <= 1 for q in fractions):
        raise UsageError(f"Expected a list of quantiles from 0 to 1, such as [0.01, 0.99]; found {fractions!r:.80}.")
    return tuple(map(float, fractions))


def summary_shape(type: ColumnType) -> tuple[int, ...]:
    """The shape of a column's statistics. Pictures and large tensors are pooled over all but their channels."""
    shape = type.shape or ()
    if type.is_picture and (len(shape) == 3 or math.prod(shape) > _MOST_ELEMENTS or type.dtype == "uint8"):
        return shape[2:]
    if math.prod(shape) <= _MOST_ELEMENTS:
        return shape
    most_channels = _MOST_ELEMENTS if len(shape) == 2 else _MOST_CHANNELS
    if shape[-1] <= most_channels:
        return shape[-1:]
    return ()


class Summary:
    """Gathers one column's statistics from blocks of rows, in memory that hardly grows with them. It pickles."""

    def __init__(self, type: ColumnType) -> None:
        self._shape = summary_shape(type)
        self._width = width = math.prod(self._shape)
        self._rows = self._values = 0  # The second counts those of one element, missing or not.
        self._counts = np.zeros(width, np.int64)
        self._min, self._max = np.full(width, np.inf), np.full(width, -np.inf)
        self._mean, self._squares = np.zeros(width), np.zeros(width)
        self._sketch = Sketch(width)
        self._histogram = None
        if type.dtype == "uint8" and width <= 4:  # Counting bytes is exact, and several times faster than sorting them.
            self._histogram = np.zeros((width, 256), np.int64)

    def add(self, rows: Array) -> None:
        """Rows may be masked."""
        self._rows += len(rows)
        if not rows.size:
            return
        values = rows.reshape(-1, self._width)
        step = max(1, _VALUES_AT_ONCE // self._width)
        self._values += len(values)
        for start in range(0, len(values), step):
            lines = values[start : start + step].T
            if self._histogram is None:
                self._add_lines(lines)
                continue
            for counts, line in zip(self._histogram, lines, strict=True):
                if np.ma.isMaskedArray(line):
                    line = np.ma.compressed(line)
                counts += np.bincount(line, minlength=256)

    def _add_lines(self, lines: Array) -> None:
        values = np.array(np.ma.getdata(lines), np.float64, order="C")
        present = np.isfinite(values) & ~np.ma.getmask(lines)
        counts = present.sum(axis=1)
        where = True if present.all() else present  # NumPy is quicker without a mask.
        mean = values.sum(axis=1, where=where) / np.maximum(counts, 1)
        lowest = values.min(1, initial=np.inf, where=where)
        highest = values.max(1, initial=-np.inf, where=where)
        values[~present] = np.nan
        self._combine(counts, lowest, highest, mean, np.square(values - mean[:, None]).sum(axis=1, where=where))
        if np.can_cast(lines.dtype, np.float32):
            values = values.astype(np.float32)
        self._sketch.add(values)

    def _combine(self, counts: Array, lowest: Array, highest: Array, mean: Array, squares: Array) -> None:
        """Chan's update, which loses no precision to a large mean."""
        share = counts / np.maximum(self._counts + counts, 1)
        shift = mean - self._mean
        self._squares = self._squares + squares + shift**2 * self._counts * share
        self._mean = self._mean + shift * share
        self._counts = self._counts + counts
        self._min, self._max = np.minimum(self._min, lowest), np.maximum(self._max, highest)

    def merge(self, other: Summary) -> None:
        """Add what another summary of the same type was given."""
        self._rows += other._rows
        self._values += other._values
        self._combine(other._counts, other._min, other._max, other._mean, other._squares)
        self._sketch.merge(other._sketch)
        if self._histogram is not None and other._histogram is not None:
            self._histogram += other._histogram

    def state(self) -> dict[str, Any]:
        """All that it holds, as JSON values and arrays."""
        return vars(self) | {"_sketch": vars(self._sketch)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Summary:
        summary, sketch = cls.__new__(cls), Sketch(state["_width"])
        vars(sketch).update(state["_sketch"])
        vars(summary).update(state, _shape=tuple(state["_shape"]), _sketch=sketch)
        return summary

    def result(self, fractions: Sequence[float] = QUANTILES) -> Statistics:
        counts = self._counts
        if self._histogram is not None:
            counts = self._histogram.sum(axis=1)
        table = np.full((4 + len(fractions), self._width), np.nan)
        for line in np.flatnonzero(counts).tolist():
            table[:, line] = self._describe(line, int(counts[line]), fractions)
        lowest, highest, mean, std, *quantiles = (values.reshape(self._shape) for values in table)
        error = 0.0
        if counts.any():
            error = min(1.0, self._sketch.rank_error / counts[counts > 0].min())
        missing = (self._values - counts).reshape(self._shape)
        by_fraction = dict(zip(fractions, quantiles, strict=True))
        return Statistics(self._rows, missing, lowest, highest, mean, std, by_fraction, float(error))

    def _describe(self, line: int, count: int, fractions: Sequence[float]) -> list[float]:
        if self._histogram is None:
            values, weights = self._sketch.weighted(line)
            lowest, highest, mean, squares = (each[line] for each in (self._min, self._max, self._mean, self._squares))
        else:
            (values,) = self._histogram[line].nonzero()
            weights = self._histogram[line][values]
            lowest, highest = values[0], values[-1]
            mean = values @ weights / count
            squares = (values - mean) ** 2 @ weights
        quantiles = weighted_quantiles(np.fmin(values, highest), weights, count, fractions)  # NaN sorts last.
        quantiles = np.select([np.equal(fractions, 0), np.equal(fractions, 1)], [lowest, highest], quantiles)
        if lowest == highest:  # Rounding would leave a constant column with a tiny spread.
            mean, squares = lowest, 0.0
        return [lowest, highest, mean, math.sqrt(squares / count), *quantiles]


def numeric_types(placements: Placements, columns: ColumnPatterns) -> dict[str, ColumnType]:
    """The columns to take statistics of. A group or glob stands for its numeric columns."""
    numeric = placements.numeric()
    if columns is None:
        return placements.chosen(None, numeric)
    named = listed(columns)
    types = placements.types([name for name in placements.matching(columns) if name in numeric or name in named])
    for name, type in types.items():
        if not type.is_numeric:
            raise UsageError(f"{name!r} is {type}, and statistics need real numbers of one shape. Leave it out.")
    return types


def summarise(types: Mapping[str, ColumnType], selection: Selection) -> dict[str, Summary]:
    """Summaries of every stored row of some columns, final observations included."""
    placements = Placements(selection)
    summaries = {}
    for name, type in types.items():
        summaries[name] = Summary(type)
        for block in column_blocks(placements, name, type):
            summaries[name].add(block)
    return summaries
