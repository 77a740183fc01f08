"""One Zarr array of format 2 or 3, as its document describes it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ..columns import Array
from ..errors import describe
from ..formats import zarr_codecs
from ..schema import MAX_NESTING
from ..units import format_size
from . import grid
from .grid import Shape

Document: TypeAlias = dict[str, Any]

LARGEST_CHUNK_BYTES = 2 * 10**9  # Blosc and LZ4 take no more.
MOST_CHUNKS = 50_000_000
SHARDING = "sharding_indexed"
_TYPICAL_TEXT_BYTES = 64
_BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")


class Unsupported(Exception):
    """Why an array has to stay as it is."""


@dataclass(frozen=True)
class Sharding:
    shape: Shape
    index_first: bool
    index_checksum: bool


@dataclass(frozen=True, eq=False)
class ZarrArray:
    path: str
    shape: Shape
    chunks: Shape  # In a sharded array, those inside a shard.
    fill: Array  # One value, of the array's dtype.
    codecs: tuple[Document, ...]  # As numcodecs configures them, in the order that encodes.
    axes: Shape  # Their order within a stored chunk.
    key_start: str = ""
    separator: str = "."
    sharding: Sharding | None = None

    @classmethod
    def parse(cls, path: str, document: Mapping[str, Any]) -> ZarrArray:
        try:
            array = (_format_2 if document["zarr_format"] == 2 else _format_3)(path, document)
            sizes = [*(size + 1 for size in array.shape), *array.chunks, *array.file_shape]
            if len(sizes) != 3 * len(array.shape) or not all(type(size) is int and size > 0 for size in sizes):
                raise ValueError(f"shape {array.shape} in chunks of {array.chunks}")
            if any(outer % inner for outer, inner in zip(array.file_shape, array.chunks, strict=True)):
                raise ValueError(f"shards of {array.file_shape} in chunks of {array.chunks}")
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise Unsupported(f"its document does not describe an array that is known ({describe(error)})") from error
        if (
            array.chunk_bytes > LARGEST_CHUNK_BYTES
            or len(array.shape) > MAX_NESTING
            or max(math.prod(max(1, n) for n in grid.counts(array.shape, array.chunks)), array.chunks_per_file)
            > MOST_CHUNKS
        ):
            raise Unsupported(
                f"the shape {array.shape} in chunks of {array.chunks} is past the limits, which are "
                f"{format_size(LARGEST_CHUNK_BYTES)} a chunk and {MOST_CHUNKS:,} chunks"
            )
        return array

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return self.fill.dtype

    @property
    def item_bytes(self) -> int:
        return _TYPICAL_TEXT_BYTES if self.dtype.hasobject else max(1, self.dtype.itemsize)

    @cached_property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.item_bytes

    @property
    def file_shape(self) -> Shape:
        return self.sharding.shape if self.sharding else self.chunks

    @property
    def chunks_per_file(self) -> int:
        return math.prod(grid.counts(self.file_shape, self.chunks))

    @property
    def holds_pictures(self) -> bool:
        return any(map(zarr_codecs.is_picture, self.codecs))

    def key(self, place: Shape) -> str:
        """The file at a place in the grid of files, within the array's folder."""
        return self.key_start + self.separator.join(map(str, place)) if place else self.key_start[:1] or "0"

    @cached_property
    def key_pattern(self) -> re.Pattern[str]:
        numbers = re.escape(self.separator).join([r"\d+"] * len(self.shape))
        return re.compile(re.escape(self.key_start) + numbers if self.shape else self.key(()))


def _format_2(path: str, document: Mapping[str, Any]) -> ZarrArray:
    codecs = _known([*(document.get("filters") or ()), *filter(None, [document.get("compressor")])])
    fill = _fill({"name": document["dtype"], "object_codec_id": None}, document.get("fill_value"), codecs, 2)
    shape, axes = tuple(document["shape"]), tuple(range(len(document["shape"])))
    axes = axes[::-1] if document.get("order") == "F" else axes
    separator = "/" if document.get("dimension_separator") == "/" else "."
    return ZarrArray(path, shape, _lengths(document["chunks"], shape), fill, codecs, axes, "", separator)


def _format_3(path: str, document: Mapping[str, Any]) -> ZarrArray:
    if document["chunk_grid"]["name"] != "regular" or document.get("storage_transformers"):
        raise Unsupported("it has an irregular grid or a storage transformer")
    shape = tuple(document["shape"])
    chunks = _lengths(document["chunk_grid"]["configuration"]["chunk_shape"], shape)
    listed, sharding = document["codecs"], None
    if [name_of(codec) for codec in listed] == [SHARDING]:
        inner = listed[0]["configuration"]
        index = [(name_of(codec), settings_of(codec).get("endian", "little")) for codec in inner["index_codecs"]]
        if index[0] != ("bytes", "little") or index[1:] not in ([], [("crc32c", "little")]):
            raise Unsupported("its shards have an unusual index")
        sharding = Sharding(chunks, inner.get("index_location") == "start", len(index) > 1)
        chunks, listed = tuple(inner["chunk_shape"]), inner["codecs"]
    axes, endian = tuple(range(len(shape))), "<"
    configs: list[Document] = []
    for codec in listed:
        name, settings = name_of(codec), settings_of(codec)
        if name == SHARDING:
            raise Unsupported("its shards are nested, or wrapped in other codecs")
        if name not in ("transpose", "bytes"):
            if settings.get("shuffle") in _BLOSC_SHUFFLES:
                settings["shuffle"] = _BLOSC_SHUFFLES.index(settings["shuffle"])
            configs.append(settings | {"id": name})
        elif configs and (name == "transpose" or settings.get("endian") == "big"):
            raise Unsupported("it changes the order of axes or bytes after a filter")
        elif name == "transpose":
            if sorted(settings["order"]) != sorted(axes):
                raise ValueError(f"axes in the order {settings['order']}")
            axes = tuple(axes[axis] for axis in settings["order"])
        elif settings.get("endian") == "big":
            endian = ">"
    codecs = _known(configs)
    fill = _fill(document["data_type"], document["fill_value"], codecs, 3)
    fill = fill.astype(fill.dtype.newbyteorder(endian))  # type: ignore[arg-type]
    keys = document["chunk_key_encoding"]
    start, separator = {"default": ("c", "/"), "v2": ("", ".")}[name_of(keys)]
    if (separator := settings_of(keys).get("separator", separator)) not in ("/", "."):
        raise ValueError(f"the separator {separator!r}")
    return ZarrArray(path, shape, chunks, fill, codecs, axes, start and start + separator, separator, sharding)


def name_of(codec: str | Mapping[str, Any]) -> str:
    return (codec if isinstance(codec, str) else str(codec["name"])).removeprefix("numcodecs.")


def settings_of(codec: str | Mapping[str, Any]) -> Document:
    return {} if isinstance(codec, str) else dict(codec.get("configuration") or {})


def _lengths(chunks: list[int], shape: Shape) -> Shape:
    """Some writers give an empty axis chunks of length 0."""
    return tuple(1 if length == size == 0 else length for length, size in zip(chunks, shape, strict=True))


def _known(codecs: list[Document]) -> tuple[Document, ...]:
    for codec in codecs:
        if codec["id"] not in zarr_codecs.KNOWN:
            raise Unsupported(f"its codec {codec['id']!r} is unknown, or could run code, as pickle can")
    return tuple(codecs)


def _fill(dtype: Any, value: Any, codecs: tuple[Document, ...], format: Any) -> Array:
    """The value of an absent chunk, as zarr reads it."""
    from zarr.dtype import data_type_registry

    if codecs and (text_filter := codecs[0]["id"]) in zarr_codecs.TEXT_FILTERS:
        if format == 2:
            dtype = {"name": "|O", "object_codec_id": text_filter}
            value = value if isinstance(value, str) else None
        kind = data_type_registry.match_json(dtype, zarr_format=format)
        text = kind.default_scalar() if value is None else kind.from_json_scalar(value, zarr_format=format)
        return np.array(text, object)
    kind = data_type_registry.match_json(dtype, zarr_format=format)
    fill = np.zeros((), kind.to_native_dtype())
    if fill.dtype.kind in "OT":
        raise Unsupported("it holds objects that are not text")
    if value is not None:
        fill[()] = kind.from_json_scalar(value, zarr_format=format)
    return fill
