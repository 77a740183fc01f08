"""Rows of an unfinished episode, kept on the local disk so that its length costs no memory."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..codecs.chunk import VIDEO, Codec, encode
from ..codecs.encoded import EncodedColumn, Grid
from ..codecs.stacks import StackColumn, Unstacker
from ..codecs.video import VideoEncoder
from ..corpus.shards.description import STACK, ColumnStorage
from ..corpus.shards.stacks import frames_storage
from ..model.arrow_rows import DecodedRows, arrow_type, to_arrow
from ..model.columns import Array, Column, LazyColumn, Values, as_column
from ..storage import failures, scratch_file


class Spill:
    """Keeps numbered byte strings, in a file once they take room. No file stays open, as there may be thousands."""

    def __init__(self, in_memory: int) -> None:
        self._in_memory = in_memory
        self._ends = array("Q", [0])
        self._recent: list[bytes] = []
        self._path: Path | None = None

    def __len__(self) -> int:
        return len(self._ends) - 1

    @property
    def size(self) -> int:
        return self._ends[-1]

    def append(self, data: bytes) -> None:
        self._recent.append(data)
        self._ends.append(self._ends[-1] + len(data))
        if self._ends[-1] - self._ends[-1 - len(self._recent)] > self._in_memory:
            self._write()

    def _write(self) -> None:
        if self._path is None:
            self._path = scratch_file(self)
        with failures.explained("write", self._path), self._path.open("ab") as file:
            file.writelines(self._recent)
        self._recent = []

    def read(self, start: int, stop: int) -> list[bytes]:
        written = len(self) - len(self._recent)
        items = []
        if self._path and start < written:
            with self._path.open("rb", buffering=2**18) as file:
                file.seek(self._ends[start])
                items = [file.read(b - a) for a, b in itertools.pairwise(self._ends[start : min(stop, written) + 1])]
        return items + self._recent[max(0, start - written) : max(0, stop - written)]

    def keep(self, values: Values) -> Column:
        """Rows of any kind, as a column that reads them back from here."""
        column = as_column(values)
        number = len(self)
        type, rows = column.type, len(column)
        schema = pa.schema([("rows", arrow_type(type))])
        self.append(pa.record_batch([to_arrow(type, values, np.arange(rows), rows)], schema).serialize().to_pybytes())

        def read(start: int, stop: int) -> Values:
            batch = pa.ipc.read_record_batch(self.read(number, number + 1)[0], schema)
            return DecodedRows(type, batch.column(0)).read(start, stop)

        return LazyColumn(type, rows, read, gaps=column.gaps)


class SpillEncoder:
    """Encodes a large column as it arrives, in the form that its shard takes over as bytes."""

    def __init__(self, storage: ColumnStorage, fps: float, in_memory: int) -> None:
        assert storage.codec is not None
        self.type = storage.type
        self.codec: Codec = storage.codec
        self.rows = 0
        self._video: VideoEncoder | None = None
        self._unstacker: Unstacker | None = None
        if storage.kind == STACK:
            stacking, storage = frames_storage(storage)
            self._unstacker = Unstacker(stacking)
        if storage.kind == VIDEO:
            self._video = VideoEncoder(storage.type, self.codec, fps=fps)
        self._encoded_type = storage.type  # That of a stack's frames.
        self._grid = Grid(storage.type, storage.chunk or (1, *(storage.type.shape or ())))
        self._chunks = Spill(in_memory)
        self._band: list[Array] = []

    @property
    def size(self) -> int:
        return self._chunks.size

    def accepts(self, rows: Sequence[object]) -> bool:
        dtype, shape = self.type.numpy_dtype, self.type.shape
        return all(type(row) is np.ndarray and row.dtype == dtype and row.shape == shape for row in rows)

    def add(self, rows: Sequence[Array]) -> None:
        if self._unstacker:
            self._encode([frame for row in rows for frame in self._unstacker.add(row)])
        else:
            self._encode(rows)
        self.rows += len(rows)

    def _encode(self, rows: Sequence[Array]) -> None:
        for row in rows:
            if self._video:
                self._video.add(row)
            elif self._grid.chunk == (1, *row.shape):
                self._chunks.append(encode(self.codec, row[np.newaxis]))
            else:
                self._band.append(row)
                if len(self._band) == self._grid.band_rows:
                    self._encode_band()

    def _encode_band(self) -> None:
        for chunk in self._grid.encode(self.codec, np.array(self._band)):
            self._chunks.append(chunk)
        self._band = []

    def finish(self) -> Column:
        if self._unstacker:
            return StackColumn(self._unstacker.stacking, self._encoded(len(self._chunks)), self._unstacker.firsts)
        return self._encoded(self.rows)

    def _encoded(self, rows: int) -> Column:
        if self._video:
            return self._video.finish()
        if self._band:
            self._encode_band()
        chunks, cells = self._chunks, len(self._grid.cells)
        return EncodedColumn(
            self._encoded_type, rows, self.codec, lambda a, b: chunks.read(a * cells, b * cells), self._grid.chunk
        )
