"""Zarr arrays as columns. Chunks are fetched ahead, decoded once, and passed on as they are if each is a picture."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from ...codecs.chunk import PICTURES_BY_ZARR_NAME, Codec, can_be_lossy, encode
from ...codecs.encoded import EncodedColumn, jpeg_column
from ...model.columns import Array, ColumnLike, read_all
from ...model.schema import MAX_ROW_BYTES, ColumnType
from ...storage.read_ahead import WINDOW_BYTES
from ...units import format_size
from ..bands import BandedColumn, text_if_possible
from . import codecs, grid
from .array import ZarrArray
from .chunks import KEPT_SHARD_BYTES, SMALLEST_FETCH, WHOLE_SHARD_BYTES, ChunkReader
from .grid import Shape
from .hierarchy import ListedArray
from .store import ZarrStore

_PART_BYTES = 2**20
_REMOTE_RUN_BYTES = 4 * 2**20
_LARGEST_TEXT_BYTES = 64 * 2**20


class ZarrReader:
    """Reads the arrays of a store by rows. Before an absent file reads as the fill value, `on_absent` gets its key."""

    def __init__(self, store: ZarrStore, on_absent: Callable[[ZarrArray, str], None]) -> None:
        self._store = store
        self._on_absent = on_absent

    def columns(self, arrays: Iterable[ListedArray], wanted: range) -> dict[str, ColumnLike]:
        """Arrays by path, to cut with `rows.take`. Only the `wanted` rows are fetched ahead."""
        shares = {listed: _fetched_per_row(listed.array) for listed in arrays}
        total = max(1, sum(shares.values()))
        return {
            listed.array.path: self._rows(listed, wanted, int(WINDOW_BYTES * share / total)).column()
            for listed, share in shares.items()
        }

    def whole(self, listed: ListedArray) -> Array:
        """A small array."""
        array = listed.array
        size = array.rows * array.row_bytes
        if size > MAX_ROW_BYTES:
            raise self._store.damage(array.path, f"declares the shape {array.shape} ({format_size(size)}), too large")
        column = self._rows(listed, range(array.rows), WINDOW_BYTES).column()
        return np.asarray(read_all(column)).reshape(array.shape)

    def _rows(self, listed: ListedArray, wanted: range, window: int) -> _ArrayRows:
        array = listed.array
        coming: Iterable[Shape] = ()
        if not _is_read_in_parts(array):
            coming = grid.places(array.box(wanted.start, wanted.stop), array.file_shape)
        kept_bytes = run_bytes = 0
        if array.sharding and listed.sizes is not None:
            # Rows are read in order, so only the shards of one band are needed again. Each also has its index.
            kept_bytes = 2 * int(listed.sizes.max(initial=0)) * math.prod(array.file_counts[1:])
        if array.has_whole_rows and not self._store.location.is_local:
            run_bytes = _REMOTE_RUN_BYTES
        chunks = ChunkReader(
            self._store,
            array,
            listed.size_of,
            coming,
            window=window,
            kept_shard_bytes=min(kept_bytes, KEPT_SHARD_BYTES),
            run_bytes=run_bytes,
            text_bytes=_LARGEST_TEXT_BYTES,
        )
        return _ArrayRows(self._store, listed, chunks, self._on_absent)


class _ArrayRows:
    """The rows of one array."""

    def __init__(
        self, store: ZarrStore, listed: ListedArray, chunks: ChunkReader, on_absent: Callable[[ZarrArray, str], None]
    ) -> None:
        self._store, self._listed, self._chunks, self._on_absent = store, listed, chunks, on_absent
        self._array = listed.array
        self._type = ColumnType.of(self._array.dtype, self._array.shape[1:])

    def column(self) -> ColumnLike:
        array = self._array
        if array.dtype.kind in "OS":
            if array.rows * array.row_bytes > _LARGEST_TEXT_BYTES:
                raise self._store.damage(array.path, f"declares {array.shape} strings, which is too many")
            return text_if_possible(self._decode(0, array.rows))
        if _is_read_in_parts(array):
            return self._in_parts()
        if len(array.codecs) == 1 and array.has_whole_rows and _chunk_rows(array) == 1 and can_be_lossy(self._type):
            name = PICTURES_BY_ZARR_NAME.get(array.codecs[0]["id"])
            if name:
                return self._pictures(name)
        return BandedColumn(self._type, array.rows, self._decode, _chunk_rows(array))

    def _decode(self, start: int, stop: int) -> Array:
        array = self._array
        native = array.dtype.newbyteorder("=")
        shape = (stop - start, *array.shape[1:])
        rows = np.empty(shape, native)  # It takes no memory until it is filled.
        for place, within_chunk, within_rows in grid.overlaps(array.box(start, stop), array.chunks):
            chunk = self._chunks.decoded(place)
            if chunk is None:
                chunk = self._absent(place)
            part = chunk[*within_chunk, ...]
            if part.shape == shape:
                return part.astype(native, copy=False)
            rows[*within_rows, ...] = part
        return rows

    def _in_parts(self) -> ColumnLike:
        """Large uncompressed chunks, often a whole array each, are read only where they are needed."""
        array = self._array
        whole = BandedColumn(self._type, array.rows, self._decode, _chunk_rows(array))

        def read(start: int, stop: int) -> Array:
            parts = []
            for place, (rows, *_), _ in grid.overlaps(array.box(start, stop), array.chunks):
                key = array.store_key(place)
                data = self._store.read_part(key, rows.start * array.row_bytes, rows.stop * array.row_bytes)
                if data is None:
                    return np.asarray(whole.read(start, stop))
                if len(data) != (rows.stop - rows.start) * array.row_bytes:
                    raise self._store.damage(key, "is cut short")
                parts.append(np.frombuffer(data, array.dtype).reshape(-1, *array.shape[1:]))
            return np.concatenate(parts, dtype=self._type.numpy_dtype)

        return BandedColumn(self._type, array.rows, read, max(1, _PART_BYTES // array.row_bytes))

    def _pictures(self, name: str) -> ColumnLike:
        array = self._array
        other_axes = (0,) * len(array.shape[1:])

        def picture(row: int) -> bytes:
            place = (row, *other_axes)
            data = self._chunks.encoded(place)
            if data is None:
                return encode(Codec(name, 100, "444"), self._absent(place))
            if not codecs.looks_whole(array.codecs[0], data):
                file, _ = self._chunks.file_of(place)
                raise self._store.damage(array.store_key(file), f"is not a whole {name} picture")
            return data

        def fetch(start: int, stop: int) -> list[bytes]:
            return [picture(row) for row in range(start, stop)]

        if name == "jpeg":
            return jpeg_column(self._type, array.rows, fetch)
        return EncodedColumn(self._type, array.rows, Codec(name), fetch)

    def _absent(self, place: Shape) -> Array:
        """A chunk of the fill value. One that a shard's index omits is in no doubt: its writer left it out."""
        array = self._array
        file, _ = self._chunks.file_of(place)
        if self._listed.size_of(file) is None:
            self._on_absent(array, array.store_key(file))
        return np.broadcast_to(array.fill, array.chunks)


def band_bytes(array: ZarrArray) -> int:
    """What has to be fetched or decoded to reach one row."""
    if _is_read_in_parts(array):
        return _PART_BYTES
    chunk_band = min(_chunk_rows(array), array.rows) * array.row_bytes
    file_band = min(array.file_rows, array.rows) * array.row_bytes
    return max(chunk_band, min(file_band, WHOLE_SHARD_BYTES))


def _chunk_rows(array: ZarrArray) -> int:
    return math.prod(array.chunks[:1])


def _is_read_in_parts(array: ZarrArray) -> bool:
    is_plain = array.has_whole_rows and not array.codecs and not array.sharding and array.dtype.kind in "biufc"
    return is_plain and array.chunk_bytes > 2 * _PART_BYTES


def _fetched_per_row(array: ZarrArray) -> float:
    return max(array.row_bytes, SMALLEST_FETCH * math.prod(array.file_counts[1:]) / array.file_rows)
