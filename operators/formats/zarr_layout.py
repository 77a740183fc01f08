"""What a Zarr hierarchy holds, from its documents and the names of its files. Formats 2 and 3, without shards."""

from __future__ import annotations

import itertools
import math
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from ..columns import Array
from ..errors import SourceError, describe
from ..schema import MAX_NESTING, MAX_ROW_BYTES
from ..units import format_size
from . import zarr_codecs
from .documents import MAX_JSON_BYTES, natural_order, parse_object
from .zarr_store import Store

_DOCUMENTS = (".zarray", ".zattrs", "zarr.json")
_MOST_DOCUMENTS = 10_000
_MOST_BANDS = 50_000_000
_LARGEST_CHUNK_BYTES = 2 * MAX_ROW_BYTES


@dataclass(frozen=True)
class ArrayLayout:
    """One array, as plain data. A band is the chunks that share the same rows."""

    path: str
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: Any
    codecs: tuple[dict[str, Any], ...]  # In the order that encodes.
    order: str = "C"
    separator: str = "."
    key_prefix: str = ""

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def band_rows(self) -> int:
        return self.chunks[0] if self.chunks else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def has_whole_rows(self) -> bool:
        return self.chunks[1:] == self.shape[1:] and self.order == "C"

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(-(-size // step) for size, step in zip(self.shape, self.chunks, strict=True))

    def band(self, number: int) -> dict[str, tuple[int, ...]]:
        """The keys of a band's chunks, with their places in the grid."""
        if not self.shape:
            return {f"{self.path}/{self.key_prefix[:1] or '0'}": ()}
        places = itertools.product([number], *map(range, self.grid[1:]))
        return {f"{self.path}/{self.key_prefix}{self.separator.join(map(str, place))}": place for place in places}


class Hierarchy:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.versions = store.versions()
        self.arrays: dict[str, ArrayLayout] = {}
        self.attributes: dict[str, dict[str, Any]] = {}
        keys = sorted((key for key in self.versions if posixpath.basename(key) in _DOCUMENTS), key=natural_order)
        if len(keys) > _MOST_DOCUMENTS:
            raise SourceError(f"{store.location} has over {_MOST_DOCUMENTS:,} arrays and groups, which is the limit.")
        store.prefetch(keys)
        for key in keys:
            path, name = posixpath.split(key)
            document = parse_object(store.read(key, MAX_JSON_BYTES) or b"", f"{key!r} in {store.location}")
            if attributes := document if name == ".zattrs" else document.get("attributes"):
                self.attributes[path] = attributes
            if name == ".zarray" or (name == "zarr.json" and document.get("node_type") == "array"):
                self.arrays[path] = _checked(store, key, path, document)
        self._refuse_chunks_without_array()

    def _refuse_chunks_without_array(self) -> None:
        """Copying with a shell's `*` loses the files that start with a dot, and with them whole arrays."""
        self._chunks: dict[str, list[str]] = {path: [] for path in self.arrays}
        for key in self.versions:
            path, _, name = key.rpartition("/")
            if name[:1].isdigit() or name == "c" or name.startswith("c."):
                while path and path not in self._chunks:
                    path = path.rpartition("/")[0]
                if path in self._chunks:
                    self._chunks[path].append(key)
                elif key.startswith(("data/", "meta/")) and name.replace(".", "").isdigit():
                    raise self.store.damage(key, "is a chunk whose array has lost its .zarray file")

    def band_digests(self, array: ArrayLayout) -> Array:
        """For each band, a number that changes with its chunks' versions."""
        digests = np.zeros(-(-array.rows // array.band_rows), np.uint64)
        for key, band in self._bands(array).items():
            digests[band] ^= np.uint64(xxhash.xxh3_64_intdigest(ascii((key, self.versions[key])).encode()))
        return digests

    def absent_keys(self, array: ArrayLayout, start: int, stop: int) -> list[str]:
        """The chunks of these rows that the store lacks."""
        bands = range(start // array.band_rows, -(-min(stop, array.rows) // array.band_rows))
        return [key for band in bands for key in array.band(band) if key not in self.versions]

    def absent_parts(self, array: ArrayLayout) -> dict[str, range]:
        """The rows of each chunk that the store lacks."""
        step = array.band_rows
        starts = range(0, array.rows, step)
        return {key: range(at, at + step) for at in starts for key in self.absent_keys(array, at, at + step)}

    def absent_bytes(self, array: ArrayLayout) -> int:
        return max(0, array.rows * array.row_bytes - len(self._bands(array)) * array.chunk_bytes)

    def _bands(self, array: ArrayLayout) -> dict[str, int]:
        """The band of each stored chunk."""
        start, bands = len(array.path) + 1 + len(array.key_prefix), -(-array.rows // array.band_rows)
        firsts = {key: key[start:].partition(array.separator)[0] or "0" for key in self._chunks[array.path]}
        return {key: int(first) for key, first in firsts.items() if first.isdecimal() and int(first) < bands}


def _checked(store: Store, key: str, path: str, document: Mapping[str, Any]) -> ArrayLayout:
    where = f"In {store.location}, the array {path!r}"
    try:
        array = (_format_2 if key.endswith(".zarray") else _format_3)(path, document)
        sizes = [size + 1 for size in array.shape] + list(array.chunks)
        if len(array.shape) != len(array.chunks) or not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(f"shape {array.shape} and chunks {array.chunks}")
        names = [codec["id"] for codec in array.codecs]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise store.damage(key, f"does not describe an array ({describe(error)})") from error
    if unknown := [name for name in names if name not in zarr_codecs.KNOWN]:
        raise SourceError(
            f"{where} uses the codec {unknown[0]!r}, which is not read: it is unknown, or could run code, as pickle "
            "can. Save the array again with blosc or zstd."
        )
    if array.dtype.kind == "V" or (array.dtype.hasobject and not set(names) & set(zarr_codecs.TEXT_FILTERS)):
        raise SourceError(f"{where} holds records or objects ({array.dtype}); expected numbers or text. Split it.")
    if (
        max(array.chunk_bytes, array.row_bytes) > _LARGEST_CHUNK_BYTES * (4 if not names else 1)
        or len(array.shape) > MAX_NESTING
        or math.prod(max(1, size) for size in array.grid) > _MOST_BANDS
    ):
        raise SourceError(
            f"{where} declares the shape {array.shape} in chunks of {array.chunks}. The limits are "
            f"{format_size(_LARGEST_CHUNK_BYTES)} a chunk and {_MOST_BANDS:,} chunks. Check them, or rechunk it."
        )
    return array


def _format_2(path: str, document: Mapping[str, Any]) -> ArrayLayout:
    codecs = [*(document.get("filters") or ()), *([document["compressor"]] if document.get("compressor") else ())]
    dtype = np.dtype(document["dtype"] if isinstance(document["dtype"], str) else "V1")
    shape, chunks = tuple(document["shape"]), tuple(document["chunks"])
    order, separator = document.get("order", "C"), "/" if document.get("dimension_separator") == "/" else "."
    return ArrayLayout(path, shape, chunks, dtype, document.get("fill_value"), tuple(codecs), order, separator)


def _format_3(path: str, document: Mapping[str, Any]) -> ArrayLayout:
    kind = document["data_type"]
    if isinstance(kind, dict):
        kind = f"U{kind['configuration']['length_bytes'] // 4}" if kind["name"] == "fixed_length_utf32" else "V1"
    dtype = np.dtype(object if kind in ("string", "variable_length_bytes") else kind)
    codecs = []
    for codec in document["codecs"]:
        name, settings = codec["name"].removeprefix("numcodecs."), codec.get("configuration", {})
        if name == "bytes":
            dtype = dtype.newbyteorder(">" if settings.get("endian") == "big" else "<")
        else:
            codecs.append(settings | {"id": name})
    keys = document["chunk_key_encoding"]
    separator = keys.get("configuration", {}).get("separator", "/" if keys["name"] == "default" else ".")
    prefix = f"c{separator}" if keys["name"] == "default" else ""
    shape, chunks = tuple(document["shape"]), tuple(document["chunk_grid"]["configuration"]["chunk_shape"])
    return ArrayLayout(path, shape, chunks, dtype, document["fill_value"], tuple(codecs), "C", separator, prefix)
