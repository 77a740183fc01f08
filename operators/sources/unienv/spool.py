"""For a remote column whose episodes interleave, so that each of them needs a little of the same chunks."""

from __future__ import annotations

import tempfile

import numpy as np

from ...containers.bands import BandedColumn
from ...model.columns import Array, Column


class SpooledColumn(Column):
    """Keeps the bands that it has fetched in a temporary file, each at its own place."""

    def __init__(self, source: BandedColumn) -> None:
        super().__init__(source.type, len(source))
        self._source = source
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  Closed by `close`.
        self._is_kept = np.zeros(-(-len(source) // source.band_rows), bool)

    def fetch(self, start: int, stop: int) -> None:
        """Rows `start:stop` in one forward pass, which is what reading ahead expects."""
        step = self._source.band_rows
        for band in (start // step + np.flatnonzero(~self._is_kept[start // step : -(-stop // step)])).tolist():
            rows = np.asarray(self._source.read(band * step, min((band + 1) * step, len(self))))
            self._file.seek(band * step * self.type.row_bytes)
            self._file.write(rows.tobytes())
            self._is_kept[band] = True

    def read(self, start: int, stop: int) -> Array:
        self.fetch(start, stop)
        self._file.seek(start * self.type.row_bytes)
        data = self._file.read((stop - start) * self.type.row_bytes)
        return np.frombuffer(data, self.type.numpy_dtype).reshape(stop - start, *(self.type.shape or ()))

    def close(self) -> None:
        self._file.close()
