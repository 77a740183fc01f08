"""What the formats that store plain arrays share: cutting episodes out of them, comparing rows, and text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ..model.columns import BLOCK_BYTES, Array, Column, ColumnLike, Values, empty, join
from ..model.rows import unequal
from ..model.schema import ColumnType, refuse_trailing_nul
from ..units import format_size
from .account import Account

# Columns up to this size are read at once: a lazy one would cost more than it saves.
SMALL_BYTES = 64 * 2**10
MAX_METADATA_BYTES = 8 * 2**20
_LARGEST_BAND_BYTES = 128 * 2**20


class BandedColumn(Column):
    """Rows that are cheap only a band at a time. The last band is kept, so reading in order decodes each once."""

    def __init__(self, type: ColumnType, rows: int, read: Callable[[int, int], Array], band_rows: int) -> None:
        super().__init__(type, rows)
        self._read = read
        parts = -(-band_rows * type.row_bytes // _LARGEST_BAND_BYTES)
        self.band_rows = max(1, -(-band_rows // max(1, parts)))
        self._held = range(0)
        self._values: Array | None = None

    def read(self, start: int, stop: int) -> Values:
        blocks = []
        while start < stop:
            if self._values is None or start not in self._held:
                self._values = None  # Freed before the next band is read.
                held = range(start - start % self.band_rows, min(stop + -stop % self.band_rows, self.rows))
                self._values, self._held = self._read(held.start, held.stop), held
            blocks.append(self._values[start - self._held.start : stop - self._held.start])
            start += len(blocks[-1])
        if stop == self.rows and len(self._held) * self.type.row_bytes > BLOCK_BYTES:
            self._values = None  # Otherwise every camera of an episode would keep its last band.
        if not blocks:
            return empty(self.type)
        return join(blocks)


def take(column: ColumnLike, start: int, stop: int) -> ColumnLike:
    """Rows `start:stop`: an array if they are few, else a column that is read later."""
    if not isinstance(column, Column):
        return column[start:stop]
    if isinstance(column, BandedColumn) and (stop - start) * column.type.row_bytes <= SMALL_BYTES:
        return np.asarray(column.read(start, stop))
    return column.slice(start, stop)


def parts_in(parts: Mapping[str, range], start: int, stop: int) -> list[str]:
    """The names of the parts that have any of the rows `start:stop`."""
    return [name for name, rows in parts.items() if rows.start < stop and start < rows.stop]


def differing_rows(ours: Array, theirs: Array) -> Array:
    """For each row, whether the two differ in the dtype of `ours`. NaN equals NaN."""
    if ours.dtype.kind in "biufc":
        theirs = theirs.astype(ours.dtype, copy=False)
    return np.asarray(unequal(ours, theirs).any(axis=tuple(range(1, ours.ndim))))


def text_if_possible(strings: Array) -> Array:
    """Byte strings as text, or as they are if any is not UTF-8 or ends in a NUL, which text would lose."""
    items = strings.reshape(-1).tolist()
    refuse_trailing_nul(items)
    if any(isinstance(item, bytes) and item.endswith(b"\0") for item in items):
        return strings.astype(object)
    try:
        texts = [item.decode() if isinstance(item, bytes) else item for item in items]
    except UnicodeDecodeError:
        return strings.astype(object)
    return np.array(texts, str).reshape(strings.shape)


def fit_metadata(sizes: Mapping[str, int], account: Account, target: str) -> Iterator[str]:
    """Which of the arrays that are no columns can be kept as metadata. All are accounted for."""
    room = MAX_METADATA_BYTES
    for path, size in sizes.items():
        if not size:
            account.drop(path, "it is empty")
        elif size > room:
            why = f"it has no row per step, and metadata is limited to {format_size(MAX_METADATA_BYTES)}"
            account.drop(path, why)
            account.warn(f"{path!r} is left out: {why}.")
        else:
            room -= size
            account.map(path, target)
            yield path
