"""From the user's options to the new document of an array."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..codecs.chunk import (
    COMPRESSORS,
    DELTA,
    EXACT_JPEG_XL,
    PICTURES_BY_ZARR_NAME,
    Codec,
    can_be_lossy,
    difference_filters,
    zarr_2_compressor,
    zarr_3_codecs,
)
from ..containers.zarr import codecs as zarr_codecs
from ..containers.zarr import grid
from ..containers.zarr.array import Document, ZarrArray, name_of
from ..containers.zarr.grid import Shape
from ..corpus.shards.candidates import check_goal
from ..corpus.shards.description import ColumnStorage
from ..corpus.shards.layout import DEFAULT_CHUNK_BYTES, PARSERS, check_axes, check_one_way, chunk_for, parse_chunks
from ..errors import UsageError
from ..model.patterns import ALL, matches, parse_rules, rule_for
from ..model.schema import ColumnType
from ..options import listed
from ..options.layout import ArrayOptions

KEEP = "keep"
LARGEST_SHARD_BYTES = 128 * 2**20  # Decoded. A shard is put together in memory.
_ANY_COMPRESSOR = (*COMPRESSORS, "gzip", "zlib", "bz2", "lzma")
_LARGEST_TYPESIZE = 255  # That Blosc takes.
_SHOWN_ARRAYS = 20
_WAYS_TO_CHUNK = ("chunks", "chunk_length", "chunk_size")


def _parse_length(text: str | int) -> int:
    if not str(text).strip().isdecimal() or not int(text):
        raise UsageError(f"Expected a chunk length of one row or more, found {text!r}.")
    return int(text)


def _parse_chunks(value: str | int | Sequence[int]) -> str | Shape:
    if value == KEEP:
        return KEEP
    return parse_chunks(value)


def _parse_compression(text: object) -> Codec:
    codec = Codec.parse(str(text), (*COMPRESSORS, EXACT_JPEG_XL.name))
    if codec.is_compressor:
        return codec
    return EXACT_JPEG_XL


_PARSERS = PARSERS | {
    "compression": _parse_compression,
    "chunks": _parse_chunks,
    "chunk_length": _parse_length,
    "max_chunk_length": _parse_length,
}


@dataclass(frozen=True)
class Rules:
    """What `ArrayOptions` ask of each array."""

    arrays: tuple[str, ...]
    options: dict[str, dict[str, Any]]  # By option, then by pattern.
    auto: str | None = None

    @classmethod
    def parse(cls, options: ArrayOptions) -> Self:
        given = options.values_of(ArrayOptions)
        arrays: list[str] = listed(given.pop("arrays"))
        auto = given.pop("auto")
        check_goal(auto)
        parsed = {}
        for name, value in given.items():
            parsed[name] = {pattern.strip("/"): each for pattern, each in parse_rules(value, _PARSERS[name]).items()}
        check_one_way({way: parsed[way] for way in _WAYS_TO_CHUNK})
        return cls(tuple(name.strip("/") for name in arrays), parsed, auto)

    @property
    def _patterns(self) -> list[str]:
        return [pattern for rules in self.options.values() for pattern in rules]

    def check_against(self, paths: Sequence[str]) -> None:
        for pattern in (*self.arrays, *self._patterns):
            if pattern != ALL and not any(matches(path, pattern) for path in paths):
                shown = [path or "only the root, which takes no pattern" for path in paths[:_SHOWN_ARRAYS]]
                if len(paths) > _SHOWN_ARRAYS:
                    shown.append("…")
                raise UsageError(f"{pattern!r} matches no array. The store has {', '.join(shown)}.")

    def selects(self, path: str) -> bool:
        """Where every option has a pattern, only the arrays that they match."""
        if self.auto and not self.arrays:
            return True
        return any(matches(path, pattern) for pattern in self.arrays or self._patterns or [ALL])

    def goal_for(self, path: str) -> str | None:
        """`auto`, unless another option applies to the array."""
        if any(matches(path, pattern) for pattern in self._patterns):
            return None
        return self.auto

    def decodes_pictures(self, path: str) -> bool:
        """That makes an array many times larger, so no option for all arrays does it."""
        return any(pattern != ALL and matches(path, pattern) for pattern in self.options["compression"])

    def changes(self, array: ZarrArray, document: Mapping[str, Any]) -> Document:
        """The fields of its document that have to change. Empty if the array is in shape."""
        chunks, asked = self._chunks(array), rule_for(array.path, self.options["compression"])
        codec = None
        if asked == EXACT_JPEG_XL:
            if not can_take_pictures(array):
                raise UsageError(
                    f"jpegxl takes uint8 pictures with 1 or 3 channels last and no filters; {array.path!r} is "
                    f"{array.dtype} of shape {array.shape}. Name only such arrays, as in --compression data/img=jpegxl."
                )
            chunks = (1, *array.shape[1:])
            if PICTURES_BY_ZARR_NAME.get(compressor_of(array).name) != asked.name:
                codec = asked
        elif asked and not compressor_of(array).satisfies(asked):
            codec = asked.with_defaults()
        if chunks == array.chunks and codec is None:
            return {}
        if document["zarr_format"] == 2:
            return (
                {"chunks": list(chunks)}
                | _compressed_2(document, codec)
                | _refitted_differences(array, document, chunks)
            )
        codecs, files = document["codecs"], chunks
        if array.sharding:
            inner = codecs[0]["configuration"]
            inner = inner | {"codecs": _compressed_3(inner["codecs"], codec, array), "chunk_shape": list(chunks)}
            codecs = [codecs[0] | {"configuration": inner}]
            files = grid.covering(array.file_shape, chunks, array.file_shape, LARGEST_SHARD_BYTES // array.item_bytes)
        else:
            codecs = _compressed_3(codecs, codec, array)
        return {"chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(files)}}, "codecs": codecs}

    def _chunks(self, array: ZarrArray) -> Shape:
        if not array.shape:
            return ()
        sizes = tuple(max(1, size) for size in array.shape)
        ways = {pattern: (way, value) for way in _WAYS_TO_CHUNK[::-1] for pattern, value in self.options[way].items()}
        rule: tuple[str, Any] = rule_for(array.path, ways) or ("chunk_size", DEFAULT_CHUNK_BYTES)
        way, value = rule
        if value == KEEP:
            chunks = array.chunks
        elif way == "chunk_length":
            chunks = (value, *array.chunks[1:])
        elif way == "chunks":
            check_axes(array.path, array.shape, self.options["chunks"])
            chunks = chunk_for(value, array.shape[1:], array.item_bytes)
        else:
            fitted = chunk_for(value, array.shape[1:], array.item_bytes)
            chunks = (min(fitted[0], array.shape[0] or fitted[0]), *fitted[1:])
            if tuple(map(min, chunks, sizes)) == tuple(map(min, array.chunks, sizes)) or not math.prod(array.shape):
                chunks = array.chunks  # They differ only beyond the array's end.
        longest = rule_for(array.path, self.options["max_chunk_length"])
        return (min(chunks[0], longest or chunks[0]), *chunks[1:])


def _is_plain(array: ZarrArray) -> bool:
    """Whether it has no filters of its own, and its values lie in the usual order."""
    has_no_filter = all(_is_compressor(each["id"]) or each["id"] in zarr_codecs.CHECKSUMS for each in array.codecs)
    return has_no_filter and array.dtype.isnative and list(array.axes) == sorted(array.axes)


def can_take_differences(array: ZarrArray, document: Document) -> bool:
    """In format 3, zarr gives the filter a chunk in the order of its memory, so a later write could scramble it."""
    return _is_plain(array) and (document["zarr_format"] == 2 or math.prod(array.shape[1:]) == 1)


def can_take_pictures(array: ZarrArray) -> bool:
    return array.dtype == "uint8" and can_be_lossy(ColumnType("uint8", array.shape[1:])) and _is_plain(array)


def changes_for(array: ZarrArray, document: Document, storage: ColumnStorage) -> Document:
    """The fields of its document that give an array the chunks and codec of a candidate."""
    assert storage.codec
    assert storage.chunk
    codec = storage.codec
    if codec.name == DELTA:
        codec = Codec("zstd", codec.level)
    options: dict[str, dict[str, Any]] = {name: {} for name in _PARSERS}
    options |= {"chunks": {ALL: storage.chunk}, "compression": {ALL: codec}}
    changes = Rules((), options).changes(array, document)
    if storage.codec.name != DELTA:
        return changes
    filters, new = difference_filters(storage.chunk, array.dtype, document["zarr_format"]), document | changes
    if document["zarr_format"] == 2:
        return changes | {"filters": [*filters, *(new.get("filters") or ())]}
    if not array.sharding:
        return changes | {"codecs": [*filters, *new["codecs"]]}
    (sharding,) = new["codecs"]
    inner = sharding["configuration"]
    return changes | {"codecs": [sharding | {"configuration": inner | {"codecs": [*filters, *inner["codecs"]]}}]}


def _refitted_differences(array: ZarrArray, document: Mapping[str, Any], chunks: Shape) -> Document:
    """In format 2, the filters of differences name the size of a part of the chunk, and so change with it."""
    if chunks and document.get("filters") == difference_filters(array.chunks, array.dtype, 2):
        return {"filters": difference_filters(chunks, array.dtype, 2)}
    return {}


def _is_compressor(name: str) -> bool:
    return name in _ANY_COMPRESSOR or zarr_codecs.is_picture({"id": name})


def compressor_of(array: ZarrArray) -> Codec:
    for config in reversed(array.codecs):
        if _is_compressor(config["id"]):
            return Codec(config["id"], config.get("clevel", config.get("level")), config.get("cname"))
    return Codec("none")


def _compressed_2(document: Mapping[str, Any], codec: Codec | None) -> Document:
    if codec is None:
        return {}
    filters = document.get("filters") or []
    kept = [config for config in filters if not _is_compressor(config["id"])]
    changes: Document = {"compressor": zarr_2_compressor(codec)}
    if kept != filters:
        changes["filters"] = kept or None
    return changes


def _compressed_3(codecs: list[Any], codec: Codec | None, array: ZarrArray) -> list[Any]:
    """The new compressor goes after the filters and before the checksums."""
    if codec is None:
        return codecs
    item_bytes = 1
    if not array.dtype.hasobject:
        item_bytes = min(array.item_bytes, _LARGEST_TYPESIZE)
    serializer, *compressor = zarr_3_codecs(codec, item_bytes)
    kept = [each for each in codecs if not _is_compressor(name_of(each))]
    if codec == EXACT_JPEG_XL:
        return [serializer, *(each for each in kept if name_of(each) in zarr_codecs.CHECKSUMS)]
    if array.holds_pictures and "bytes" not in map(name_of, kept):
        kept.insert(sum(name_of(each) == "transpose" for each in kept), serializer)
    end = len(kept)
    while name_of(kept[end - 1]) in zarr_codecs.CHECKSUMS:
        end -= 1
    return [*kept[:end], *compressor, *kept[end:]]
