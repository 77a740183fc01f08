"""One Zarr array of format 2 or 3, as its document describes it."""

from __future__ import annotations

import itertools
import math
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ...errors import describe
from ...model.columns import Array
from ...model.schema import MAX_NESTING
from ...units import format_size
from . import codecs as zarr_codecs
from . import grid
from .grid import Shape

Document: TypeAlias = dict[str, Any]

LARGEST_CHUNK_BYTES = 2 * 10**9  # Blosc and LZ4 take no more.
MOST_CHUNKS = 50_000_000
SHARDING = "sharding_indexed"
_TYPICAL_TEXT_BYTES = 64
_NUMPY_TYPE = re.compile(r"[<>|]([biuf][1248]|[SU][1-9][0-9]{0,3})|bool|u?int(8|16|32|64)|float(16|32|64)")


class Unsupported(Exception):
    """Why an array cannot be read."""


class UnknownCodec(Unsupported):
    def __init__(self, codec: str) -> None:
        super().__init__(f"its codec {codec!r} is unknown, or could run code, as pickle can")
        self.codec = codec


@dataclass(frozen=True)
class Sharding:
    shape: Shape
    index_first: bool
    index_checksum: bool


@dataclass(frozen=True, eq=False)
class ZarrArray:
    """A file holds one chunk, or in a sharded array several. A place counts chunks or files along each axis."""

    path: str
    shape: Shape
    chunks: Shape  # In a sharded array, those inside a shard.
    fill: Array  # One value, of the array's dtype.
    codecs: tuple[Document, ...]  # Each with its name as `id`, in the order that encodes.
    axes: Shape  # Their order within a stored chunk.
    key_start: str = ""
    separator: str = "."
    sharding: Sharding | None = None
    states_fill: bool = True  # Format 2 may leave open what an absent chunk holds.

    @classmethod
    def parse(cls, path: str, document: Mapping[str, Any]) -> ZarrArray:
        try:
            parse = {2: _format_2, 3: _format_3}[document["zarr_format"]]
            array = parse(path, document)
            _check_grid(array)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise Unsupported(f"its document does not describe an array that is known ({describe(error)})") from error
        _check_limits(array)
        return array

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return self.fill.dtype

    @property
    def item_bytes(self) -> int:
        if self.dtype.hasobject:
            return _TYPICAL_TEXT_BYTES
        return max(1, self.dtype.itemsize)

    @cached_property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.item_bytes

    @property
    def rows(self) -> int:
        """The length of the first axis. A single value counts as one row."""
        return math.prod(self.shape[:1])

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def has_whole_rows(self) -> bool:
        """Whether a chunk is a run of rows, stored one after another."""
        return self.chunks[1:] == self.shape[1:] and list(self.axes) == sorted(self.axes)

    @property
    def file_shape(self) -> Shape:
        if self.sharding:
            return self.sharding.shape
        return self.chunks

    @property
    def file_rows(self) -> int:
        return math.prod(self.file_shape[:1])

    @property
    def file_counts(self) -> Shape:
        return grid.counts(self.shape, self.file_shape)

    @property
    def chunks_per_file(self) -> int:
        return math.prod(grid.counts(self.file_shape, self.chunks))

    @property
    def holds_pictures(self) -> bool:
        return any(map(zarr_codecs.is_picture, self.codecs))

    def box(self, start: int, stop: int) -> grid.Box:
        """Rows `start:stop`, as far as the array has them."""
        if not self.shape:
            return ()
        return (min(start, self.rows), min(stop, self.rows)), *grid.whole(self.shape[1:])

    def key(self, place: Shape) -> str:
        """The file at a place in the grid of files, within the array's folder."""
        if not place:
            return self.key_start[:1] or "0"
        return self.key_start + self.separator.join(map(str, place))

    def store_key(self, place: Shape) -> str:
        """Like `key`, within the store."""
        return self._folder + self.key(place)

    def store_keys(self) -> Iterator[str]:
        """The `store_key` of every file, in C order. Several times quicker than naming them one by one."""
        if not self.shape:
            return iter([self.store_key(())])
        start = self._folder + self.key_start
        numbers = [map(str, range(count)) for count in self.file_counts]
        return (start + self.separator.join(place) for place in itertools.product(*numbers))

    @cached_property
    def _folder(self) -> str:
        return posixpath.join(self.path, "")

    @cached_property
    def key_pattern(self) -> re.Pattern[str]:
        if not self.shape:
            return re.compile(self.key(()))
        numbers = re.escape(self.separator).join([r"\d+"] * len(self.shape))
        return re.compile(re.escape(self.key_start) + numbers)


def name_of(codec: str | Mapping[str, Any]) -> str:
    if not isinstance(codec, str):
        codec = str(codec["name"])
    return codec.removeprefix("numcodecs.")


def settings_of(codec: str | Mapping[str, Any]) -> Document:
    if isinstance(codec, str):
        return {}
    return dict(codec.get("configuration") or {})


def _check_grid(array: ZarrArray) -> None:
    sizes = [*(size + 1 for size in array.shape), *array.chunks, *array.file_shape]
    if len(sizes) != 3 * len(array.shape) or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"shape {array.shape} in chunks of {array.chunks}")
    if any(outer % inner for outer, inner in zip(array.file_shape, array.chunks, strict=True)):
        raise ValueError(f"shards of {array.file_shape} in chunks of {array.chunks}")


def _check_limits(array: ZarrArray) -> None:
    chunks = math.prod(max(1, count) for count in grid.counts(array.shape, array.chunks))
    if (
        array.chunk_bytes > LARGEST_CHUNK_BYTES
        or len(array.shape) > MAX_NESTING
        or max(chunks, array.chunks_per_file) > MOST_CHUNKS
    ):
        raise Unsupported(
            f"it declares the shape {array.shape} in chunks of {array.chunks}, past the limits, which are "
            f"{format_size(LARGEST_CHUNK_BYTES)} a chunk and {MOST_CHUNKS:,} chunks"
        )


def _format_2(path: str, document: Mapping[str, Any]) -> ZarrArray:
    configs = list(document.get("filters") or ())
    if document.get("compressor"):
        configs.append(document["compressor"])
    codecs = _known(configs)
    value = document.get("fill_value")
    fill = _fill(document["dtype"], value, codecs, 2)
    shape = tuple(document["shape"])
    chunks = _lengths(document["chunks"], shape)
    axes = tuple(range(len(shape)))
    if document.get("order") == "F":
        axes = axes[::-1]
    separator = _checked_separator(document.get("dimension_separator") or ".")
    return ZarrArray(path, shape, chunks, fill, codecs, axes, separator=separator, states_fill=value is not None)


def _format_3(path: str, document: Mapping[str, Any]) -> ZarrArray:
    if document["chunk_grid"]["name"] != "regular" or document.get("storage_transformers"):
        raise Unsupported("it has an irregular grid or a storage transformer")
    shape = tuple(document["shape"])
    chunks = _lengths(document["chunk_grid"]["configuration"]["chunk_shape"], shape)
    listed, sharding = document["codecs"], None
    if [name_of(codec) for codec in listed] == [SHARDING]:
        settings = listed[0]["configuration"]
        sharding = _sharding(chunks, settings)
        chunks, listed = tuple(settings["chunk_shape"]), settings["codecs"]
    codecs, axes, is_big_endian = _chunk_codecs(listed, len(shape))
    fill = _fill(document["data_type"], document["fill_value"], codecs, 3)
    if is_big_endian:
        fill = fill.astype(fill.dtype.newbyteorder(">"))
    keys = document["chunk_key_encoding"]
    start, usual_separator = {"default": ("c", "/"), "v2": ("", ".")}[name_of(keys)]
    separator = _checked_separator(settings_of(keys).get("separator", usual_separator))
    if start:
        start += separator
    return ZarrArray(path, shape, chunks, fill, codecs, axes, start, separator, sharding)


def _sharding(shape: Shape, settings: Mapping[str, Any]) -> Sharding:
    index = [(name_of(codec), settings_of(codec).get("endian", "little")) for codec in settings["index_codecs"]]
    if index[0] != ("bytes", "little") or index[1:] not in ([], [("crc32c", "little")]):
        raise Unsupported("its shards have an unusual index")
    return Sharding(shape, settings.get("index_location") == "start", len(index) > 1)


def _chunk_codecs(listed: list[Any], dimensions: int) -> tuple[tuple[Document, ...], Shape, bool]:
    """Format 3's codecs as the filters and compressors, the order of the axes, and whether values are big-endian."""
    configs: list[Document] = []
    axes, is_big_endian = tuple(range(dimensions)), False
    for codec in listed:
        name, settings = name_of(codec), settings_of(codec)
        if name == SHARDING:
            raise Unsupported("its shards are nested, or wrapped in other codecs")
        if name not in ("transpose", "bytes"):
            configs.append(settings | {"id": name})
        elif configs and (name == "transpose" or settings.get("endian") == "big"):
            raise Unsupported("it changes the order of axes or bytes after a filter")
        elif name == "transpose":
            if sorted(settings["order"]) != sorted(axes):
                raise ValueError(f"axes in the order {settings['order']}")
            axes = tuple(axes[axis] for axis in settings["order"])
        elif settings.get("endian") == "big":
            is_big_endian = True
    return _known(configs), axes, is_big_endian


def _checked_separator(separator: str) -> str:
    if separator not in ("/", "."):
        raise ValueError(f"the separator {separator!r}")
    return separator


def _lengths(chunks: list[int], shape: Shape) -> Shape:
    """Some writers give an empty axis chunks of length 0."""
    lengths = []
    for length, size in zip(chunks, shape, strict=True):
        if length == size == 0:
            length = 1
        lengths.append(length)
    return tuple(lengths)


def _known(codecs: list[Document]) -> tuple[Document, ...]:
    for codec in codecs:
        if codec["id"] not in zarr_codecs.KNOWN:
            raise UnknownCodec(codec["id"])
    return tuple(codecs)


def _fill(dtype: Any, value: Any, codecs: tuple[Document, ...], format: Any) -> Array:
    """The value of an absent chunk, as zarr reads it.

    The usual ones are read without zarr, which takes longer to import than a small buffer takes to convert.
    """
    text_filter = None
    if codecs and codecs[0]["id"] in zarr_codecs.TEXT_FILTERS:
        text_filter = codecs[0]["id"]
    is_numpy_type = isinstance(dtype, str) and _NUMPY_TYPE.fullmatch(dtype)
    if is_numpy_type and np.dtype(dtype).kind in "biuf" and (isinstance(value, int | float) or value == "NaN"):
        return np.array(value, dtype)
    if value in (0, ""):  # Old releases of zarr write 0 whatever the type.
        value = None
    if is_numpy_type and value is None:
        return np.zeros((), dtype)
    if text_filter == "vlen-utf8" and value is None:
        return np.array("", object)

    from zarr.dtype import data_type_registry

    if format == 2:
        dtype = {"name": dtype, "object_codec_id": text_filter}
    kind = data_type_registry.match_json(dtype, zarr_format=format)
    if text_filter:
        fill = np.array(kind.default_scalar(), object)
    else:
        fill = np.zeros((), kind.to_native_dtype())
        if fill.dtype.kind in "OT":
            raise Unsupported("it holds objects that are not text")
    if value is not None:
        fill[()] = kind.from_json_scalar(value, zarr_format=format)
    return fill
