"""Zarr arrays as columns. Chunks are fetched ahead, decoded once, and passed on as they are if each is a picture."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..codecs.chunk import Codec, can_be_lossy, encode
from ..codecs.encoded import EncodedColumn, jpeg_column
from ..columns import Array, ColumnLike, read_all
from ..errors import SourceError, describe
from ..plain import to_plain
from ..schema import MAX_ROW_BYTES, ColumnType
from ..storage.read_ahead import WINDOW_BYTES, LookAhead
from ..units import format_size
from . import zarr_codecs
from .rows import BandedColumn, fit_metadata, text_if_possible
from .source import Source
from .zarr_layout import ArrayLayout, Hierarchy
from .zarr_store import Store

OPTIONS = {
    "absent_chunks": "warn (default): read the fill value and say so; fill: do so silently; error: fail the episode"
}
_PART_BYTES = 2**20
_SMALLEST_FETCH = 16 * 2**10  # Counts a tiny chunk as the request that it is.
_LARGEST_TEXT_CHUNK = 64 * 2**20


class ZarrReader:
    def __init__(self, store: Store, source: Source) -> None:
        self._store = store
        self._account = source.account
        self._when_absent = source.choice("absent_chunks", ("warn", "fill", "error"))
        self._warned: set[str] = set()

    def check_stored(self, hierarchy: Hierarchy, arrays: Iterable[ArrayLayout]) -> None:
        """Refuse an array that declares far more than it stores."""
        for array in arrays:
            absent = hierarchy.absent_bytes(array)
            if absent > max(MAX_ROW_BYTES, 0.9 * array.rows * array.row_bytes) and self._when_absent != "fill":
                raise SourceError(
                    f"In {self._store.location}, {array.path!r} declares the shape {array.shape}, but chunks for "
                    f"{format_size(absent)} of it are absent. Copy it again, or if they are meant to be empty, "
                    "set the option absent_chunks=fill."
                )

    def columns(self, arrays: Iterable[ArrayLayout], wanted: range) -> dict[str, ColumnLike]:
        """Arrays by path, to cut with `rows.take`. Only the `wanted` rows are fetched ahead."""
        arrays = list(arrays)
        total = max(1, sum(map(_fetched_per_row, arrays)))
        return {a.path: self._column(a, wanted, int(WINDOW_BYTES * _fetched_per_row(a) / total)) for a in arrays}

    def whole(self, array: ArrayLayout) -> Array:
        """A small array."""
        if (size := array.rows * array.row_bytes) > MAX_ROW_BYTES:
            raise self._store.damage(array.path, f"declares the shape {array.shape} ({format_size(size)}), too large")
        return np.asarray(read_all(self._column(array, range(array.rows), WINDOW_BYTES))).reshape(array.shape)

    def metadata(self, hierarchy: Hierarchy, arrays: Iterable[ArrayLayout]) -> dict[str, Any]:
        """All attributes, and arrays that are no columns, as plain values that are accounted for."""
        found = {
            f"{path}@{name}" if path else name: value
            for path, attributes in hierarchy.attributes.items()
            for name, value in attributes.items()
        }
        for name in found:
            self._account.map(name if "@" in name else f"@{name}", "dataset metadata")
        by_path = {array.path: array for array in arrays}
        sizes = {path: array.rows * array.row_bytes for path, array in by_path.items()}
        for path in fit_metadata(sizes, self._account, "dataset metadata"):
            found[path.removeprefix("meta/")] = to_plain(self.whole(by_path[path]))
        return found

    def _column(self, array: ArrayLayout, wanted: range, window: int) -> ColumnLike:
        type = ColumnType.of(array.dtype, array.shape[1:])
        if _is_read_in_parts(array):
            return self._in_parts(array, type)
        store, band_rows = self._store, array.band_rows
        bands = range(wanted.start // band_rows, -(-min(wanted.stop, array.rows) // band_rows))
        ahead = LookAhead(
            dict.fromkeys(() if store.location.is_local else bands, int(_fetched_per_row(array) * band_rows)),
            lambda numbers: store.prefetch(key for number in numbers for key in array.band(number)),
            window,
        )
        codec = array.codecs[0]["id"] if len(array.codecs) == 1 else None
        if codec in zarr_codecs.PICTURES and array.has_whole_rows and band_rows == 1 and can_be_lossy(type):
            return self._pictures(array, type, ahead)

        def read(start: int, stop: int) -> Array:
            return self._rows(array, start, stop, ahead)

        if array.dtype.kind in "OS":
            if array.rows * array.row_bytes > _LARGEST_TEXT_CHUNK:
                raise self._store.damage(array.path, f"declares {array.shape} strings, which is too many")
            return text_if_possible(read(0, array.rows))
        return BandedColumn(type, array.rows, read, band_rows)

    def _rows(self, array: ArrayLayout, start: int, stop: int, ahead: LookAhead[int] | None) -> Array:
        native = array.dtype.newbyteorder("=")
        step = array.band_rows
        rows: Array | None = None
        for band in range(start // step, -(-stop // step)):
            if ahead:
                ahead.reach(band)
            first, last = max(start, band * step), min(stop, (band + 1) * step)
            for key, place in array.band(band).items():
                chunk = self._chunk(array, key)[first - band * step : last - band * step]
                if chunk.shape == (stop - start, *array.shape[1:]):
                    return chunk.astype(native, copy=False)
                rows = np.empty((stop - start, *array.shape[1:]), native) if rows is None else rows
                cell = (slice(at * size, (at + 1) * size) for at, size in zip(place[1:], array.chunks[1:], strict=True))
                target = rows[(slice(first - start, last - start), *cell)]
                target[...] = chunk[tuple(map(slice, target.shape))]
        return np.empty((stop - start, *array.shape[1:]), native) if rows is None else rows

    def _in_parts(self, array: ArrayLayout, type: ColumnType) -> ColumnLike:
        """Large uncompressed chunks, often a whole array each, are read only where they are needed."""
        step = array.band_rows
        whole = BandedColumn(type, array.rows, lambda a, b: self._rows(array, a, b, None), step)

        def read(start: int, stop: int) -> Array:
            parts = []
            for band in range(start // step, -(-stop // step)):
                (key,) = array.band(band)
                first, last = max(start - band * step, 0), min(stop - band * step, step)
                data = self._store.read_part(key, first * array.row_bytes, last * array.row_bytes)
                if data is None:
                    return np.asarray(whole.read(start, stop))
                if len(data) != (last - first) * array.row_bytes:
                    raise self._store.damage(key, "is cut short")
                parts.append(np.frombuffer(data, array.dtype).reshape(-1, *array.shape[1:]))
            return np.concatenate(parts, dtype=type.numpy_dtype)

        return BandedColumn(type, array.rows, read, max(1, _PART_BYTES // array.row_bytes))

    def _pictures(self, array: ArrayLayout, type: ColumnType, ahead: LookAhead[int]) -> ColumnLike:
        config = array.codecs[0]
        name = zarr_codecs.PICTURES[config["id"]]

        def file(row: int) -> bytes:
            ahead.reach(row)
            (key,) = array.band(row)
            if (data := self._store.read(key, _longest_file(array))) is None:
                return encode(Codec(name, 100, "444"), self._absent(array, key))
            if not zarr_codecs.looks_whole(config, data):
                raise self._store.damage(key, f"is not a whole {name} picture")
            return data

        def fetch(start: int, stop: int) -> list[bytes]:
            return [file(row) for row in range(start, stop)]

        if name == "jpeg":
            return jpeg_column(type, array.rows, fetch)
        return EncodedColumn(type, array.rows, Codec(name), fetch)

    def _chunk(self, array: ArrayLayout, key: str) -> Array:
        shape = array.chunks or (1,)
        data: Any = self._store.read(key, _longest_file(array))
        if data is None:
            return self._absent(array, key)
        try:
            for config in reversed(array.codecs):
                if zarr_codecs.is_picture(config):
                    zarr_codecs.decode_picture(config, data, data := np.empty(shape, array.dtype))
                else:
                    limit = array.chunk_bytes if len(array.codecs) == 1 else _longest_file(array)
                    data = zarr_codecs.decode(config, data, math.prod(shape), limit)
            values: Array = data if array.dtype.hasobject else np.frombuffer(data, array.dtype)
            return values.reshape(shape, order="F" if array.order == "F" else "C")
        except Exception as error:  # Each codec has its own kinds.
            raise self._store.damage(key, f"does not decode to {shape} values ({describe(error)})") from error

    def _absent(self, array: ArrayLayout, key: str) -> Array:
        if self._when_absent == "error" or array.fill is None:
            raise self._store.damage(key, "is absent")
        if self._when_absent == "warn" and array.path not in self._warned:
            self._warned.add(array.path)
            self._account.warn(
                f"The chunk {key!r}, and perhaps others of its array, is absent and reads as {array.fill!r}. Zarr may "
                "omit a chunk that holds only that value; if it was lost instead, set the option absent_chunks=error."
            )
        fill = "" if array.dtype.hasobject and array.fill == 0 else array.fill
        return np.broadcast_to(np.array(fill).astype(array.dtype), array.chunks or (1,))


def band_bytes(array: ArrayLayout) -> int:
    """What has to be decoded to reach one row."""
    return _PART_BYTES if _is_read_in_parts(array) else min(array.band_rows, array.rows) * array.row_bytes


def _is_read_in_parts(array: ArrayLayout) -> bool:
    is_plain = array.has_whole_rows and not array.codecs and array.dtype.kind in "biufc"
    return is_plain and array.chunk_bytes > 2 * _PART_BYTES


def _longest_file(array: ArrayLayout) -> int:
    """No codec grows a chunk by more, except for text, whose size its shape does not tell."""
    return _LARGEST_TEXT_CHUNK if array.dtype.hasobject else array.chunk_bytes * (1 + len(array.codecs)) + 2**16


def _fetched_per_row(array: ArrayLayout) -> float:
    return max(array.row_bytes, _SMALLEST_FETCH * math.prod(array.grid[1:]) / array.band_rows)


def storage_of(arrays: Mapping[str, ArrayLayout]) -> dict[str, Any]:
    """How arrays were stored, for a dataset's metadata."""
    return {path: {"chunks": list(array.chunks), "codecs": list(array.codecs)} for path, array in arrays.items()}
