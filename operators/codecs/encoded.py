"""Columns that are already encoded, and so can move into a shard as bytes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from ..errors import EpisodeError
from ..model.columns import Array, Column
from ..model.schema import ColumnType
from .chunk import Bytes, Codec, decode, encode


class Grid:
    """A column's rows cut into chunks. A band is the chunks that share the same rows, in C order."""

    def __init__(self, type: ColumnType, chunk: tuple[int, ...]) -> None:
        self.dtype = type.numpy_dtype
        self.row_shape = type.shape or ()
        self.chunk = chunk
        self.band_rows = chunk[0]
        self._whole_rows = chunk[1:] == self.row_shape

    @cached_property
    def cells(self) -> list[tuple[slice, ...]]:
        """The part of a band that each of its chunks holds."""
        axes = [
            [slice(start, start + step) for start in range(0, size, step)]
            for size, step in zip(self.row_shape, self.chunk[1:], strict=True)
        ]
        return [(slice(None), *cell) for cell in itertools.product(*axes)]

    def encode(self, codec: Codec, rows: Array) -> Iterator[bytes]:
        """The chunks of rows that start a band. Edge chunks are padded with zeros."""
        rows = np.asarray(rows, self.dtype)
        for start in range(0, len(rows), self.band_rows):
            for cell in self.cells:
                part = rows[start : start + self.band_rows][cell]
                if part.shape != self.chunk:
                    padded = np.zeros(self.chunk, self.dtype)
                    padded[tuple(map(slice, part.shape))] = part
                    part = padded
                yield encode(codec, part)

    def decode(self, codec: Codec, chunks: Sequence[Bytes]) -> Array:
        """The rows of whole bands."""
        bands = np.empty((len(chunks) // len(self.cells), self.band_rows, *self.row_shape), self.dtype)
        for number, data in enumerate(chunks):
            if self._whole_rows:
                decode(codec, data, bands[number])
                continue
            band, cell = divmod(number, len(self.cells))
            part = np.empty(self.chunk, self.dtype)
            decode(codec, data, part)
            target = bands[band][self.cells[cell]]
            target[...] = part[tuple(map(slice, target.shape))]
        return bands.reshape(-1, *self.row_shape)


class EncodedColumn(Column):
    """Rows held as encoded chunks: by default one picture each.

    `fetch(a, b)` returns the chunks of bands `a:b`.
    """

    def __init__(
        self,
        type: ColumnType,
        rows: int,
        codec: Codec,
        fetch: Callable[[int, int], Sequence[Bytes]],
        chunk: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(type, rows)
        self.codec: Codec = codec
        self.fetch = fetch
        self.grid = Grid(type, chunk or (1, *(type.shape or ())))

    def chunks(self, start: int, stop: int) -> Sequence[Bytes]:
        """The chunks of every band that holds one of rows `start:stop`."""
        if stop <= start:
            return []
        return self.fetch(start // self.grid.band_rows, -(-stop // self.grid.band_rows))

    def read(self, start: int, stop: int) -> Array:
        skip = start % self.grid.band_rows
        return self.grid.decode(self.codec, self.chunks(start, stop))[skip : skip + stop - start]

    def slice(self, start: int, stop: int) -> Column:
        if self.grid.band_rows > 1:
            return super().slice(start, stop)
        return EncodedColumn(
            self.type, stop - start, self.codec, lambda a, b: self.fetch(start + a, start + b), self.grid.chunk
        )

    def take(self, rows: Array) -> Column:
        if self.grid.chunk != (1, *(self.type.shape or ())):
            return super().take(rows)

        def fetch(start: int, stop: int) -> Sequence[bytes]:
            return [bytes(chunk) for block in self.gather(self.fetch, rows[start:stop]) for chunk in block]

        return EncodedColumn(self.type, len(rows), self.codec, fetch)


def jpeg_column(
    type: ColumnType, rows: int, fetch: Callable[[int, int], Sequence[Bytes]], *, bgr: bool = False
) -> EncodedColumn:
    """A source's JPEG files. They are copied undecoded, so each one's header and end are checked as it passes."""
    import simplejpeg

    size = (type.shape or ())[:2]

    def checked(start: int, stop: int) -> Sequence[Bytes]:
        files = fetch(start, stop)
        for row, file in enumerate(files, start):
            try:
                found = simplejpeg.decode_jpeg_header(file, strict=False)[:2]
                if bytes(file[-2:]) != b"\xff\xd9":  # Either cut short or followed by padding: decoding tells which.
                    simplejpeg.decode_jpeg(file, min_factor=8)
            except (ValueError, KeyError) as error:  # The second comes from a header that ends early.
                raise EpisodeError(f"Row {row} is not a whole JPEG file ({error}).") from error
            if found != size:
                raise EpisodeError(f"Row {row} is a picture of size {found}; expected {size}, as in the other rows.")
        return files

    return EncodedColumn(type, rows, Codec("jpeg", bgr=bgr), checked)
