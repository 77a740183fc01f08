"""Rows of a Parquet row group in any order, though it decodes only forwards."""

from __future__ import annotations

import bisect
import io
import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from ...errors import bad_source
from ...model.columns import Array
from .file import GROUP_BYTES, ParquetFile, Path, Unit, fields_of

_BATCH_BYTES = 2 * 2**20
_SCATTERED_BATCH_BYTES = 64 * 2**10
_ONE_PAGE_ROWS = 128  # So few are decoded at once: a waiting decoder would hold several copies of their page.


class RowGroup:
    """One unit of one row group, in any order of rows.

    Parquet decodes only forwards, so batches that were passed are kept: on disk once they exceed `GROUP_BYTES`.
    For rows that are wanted a few at a time over many episodes, `shared_spool` takes the whole group at once.
    """

    def __init__(self, file: ParquetFile, group: int, unit: Unit, shared_spool: IO[bytes] | None = None) -> None:
        self._location, self._unit = file.location, unit
        self._rows = int(file.starts[group + 1] - file.starts[group])
        batch_bytes = _BATCH_BYTES
        if shared_spool:
            batch_bytes = _SCATTERED_BATCH_BYTES
        self._source: Iterator[pa.RecordBatch] = file.batches(group, unit, batch_bytes)
        self._starts = [0]
        self._kept: list[dict[Path, pa.Array] | tuple[int, int]] = []  # Fields, or a span of the spool.
        self._last: tuple[int, dict[Path, pa.Array]] = (-1, {})
        self._spool, self._is_scattered = shared_spool, shared_spool is not None
        self._memory = 0

    @property
    def is_open(self) -> bool:
        """Whether it holds a temporary file or a decoder, besides its batches."""
        return not self._is_scattered and (self._spool is not None or self._starts[-1] < self._rows)

    @property
    def nbytes(self) -> int:
        if self.is_open:
            return GROUP_BYTES
        return min(GROUP_BYTES, self._memory + 1000 * len(self._unit) + 200 * len(self._kept))

    def take(self, path: Path, rows: Array) -> list[pa.Array]:
        """A field's values in ascending `rows`, in one or more arrays."""
        if self._is_scattered or self._rows <= _ONE_PAGE_ROWS:
            self._advance(self._rows - 1)
        else:
            self._advance(int(rows[-1]))
        first, last = (bisect.bisect_right(self._starts, int(row)) - 1 for row in (rows[0], rows[-1]))
        parts = [rows]
        if last > first:
            parts = np.split(rows, np.searchsorted(rows, self._starts[first + 1 : last + 1]))
        arrays = []
        for number, part in enumerate(parts, first):
            if not len(part):
                continue
            array, start = self._batch(number)[path], self._starts[number]
            if part[-1] - part[0] == len(part) - 1:
                arrays.append(array.slice(part[0] - start, len(part)))
            else:
                arrays.append(array.take(part - start))
        if self._is_scattered:
            self._last = -1, {}
        return arrays

    def _advance(self, row: int) -> None:
        """Decode up to and including `row`."""
        while self._starts[-1] <= row:
            batch = next(self._source, None)
            if batch is None:
                raise bad_source(self._location, "is damaged: a row group ends early", "Restore the file.")
            self._last = len(self._kept), fields_of(batch, self._unit)
            if self._memory < GROUP_BYTES and not self._is_scattered:
                self._memory += batch.get_total_buffer_size()
                self._kept.append(self._last[1])
            else:
                self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115  It goes with this object.
                start = self._spool.seek(0, io.SEEK_END)
                with pa.ipc.new_stream(self._spool, batch.schema) as stream:
                    stream.write(batch)
                self._kept.append((start, self._spool.tell() - start))
            self._starts.append(self._starts[-1] + batch.num_rows)
        if self._starts[-1] >= self._rows:
            self._source = iter(())  # Frees the decoder and what it fetched.

    def _batch(self, number: int) -> dict[Path, pa.Array]:
        kept = self._kept[number]
        if isinstance(kept, dict):
            return kept
        if self._last[0] != number and self._spool:
            self._spool.seek(kept[0])
            self._last = number, fields_of(pa.ipc.open_stream(self._spool.read(kept[1])).read_next_batch(), self._unit)
        return self._last[1]

    def close(self) -> None:
        if self._spool:
            self._spool.close()
