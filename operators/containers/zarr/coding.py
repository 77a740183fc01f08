"""Between the chunks of an array and the bytes of its files."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import google_crc32c
import numpy as np

from ...model.columns import Array
from . import codecs
from .array import Sharding, ZarrArray

ABSENT = 2**64 - 1  # A shard's offset and length for a chunk that it lacks.
LARGEST_TEXT_CHUNK = 2**30
_WIDEST_FILTERED_ITEM = 16


class ChunkCoder:
    """Decodes and encodes the chunks of one array. `text_bytes` limits a chunk of text, whose shape tells no size."""

    def __init__(self, array: ZarrArray, text_bytes: int = LARGEST_TEXT_CHUNK) -> None:
        self._array = array
        self._stored_shape = tuple(array.chunks[axis] for axis in array.axes)
        self._axes_back = tuple(np.argsort(array.axes).tolist())
        self._items = math.prod(array.chunks)
        widest = array.chunk_bytes
        if any(config["id"] in codecs.VALUE_FILTERS for config in array.codecs):
            widest = max(widest, self._items * _WIDEST_FILTERED_ITEM)
        self.most_bytes = 2 * widest + 2**16  # What a stored chunk, or any step of its decoding, may take.
        if array.dtype.hasobject:
            self.most_bytes = text_bytes
        self._encoders: list[Callable[[Any], Any]] | None = None

    def decode(self, data: Any) -> Array:
        array = self._array
        for step, config in reversed(list(enumerate(array.codecs))):
            if codecs.is_picture(config):
                pixels = np.empty(self._stored_shape, array.dtype)
                codecs.decode_picture(config, data, pixels)
                data = pixels
            elif step == 0:
                data = codecs.decode(config, data, self._items, array.chunk_bytes)
            else:
                data = codecs.decode(config, data, self._items, self.most_bytes)
        if not array.dtype.hasobject:
            data = np.frombuffer(_flat(data), array.dtype)
        values: Array = data.reshape(self._stored_shape)
        return values.transpose(self._axes_back)

    def encode(self, chunk: Array) -> bytes:
        if self._encoders is None:
            self._encoders = list(map(self._encoder, self._array.codecs))
        data: Any = np.ascontiguousarray(chunk.transpose(self._array.axes)).reshape(-1)
        for encode in self._encoders:
            data = encode(data)
        if isinstance(data, bytes):
            return data
        return bytes(_flat(data))

    def _encoder(self, config: Mapping[str, Any]) -> Callable[[Any], Any]:
        if codecs.is_picture(config):
            return lambda values: codecs.encode_picture(config, values.reshape(self._stored_shape))
        encode: Callable[[Any], Any] = codecs.encoder(config).encode
        return encode


def _flat(data: Any) -> Any:
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return data


def same_values(a: Array, b: Array) -> bool:
    """Bit for bit, so NaN equals NaN."""
    if a.dtype.hasobject:
        return bool(a.tolist() == b.tolist())
    first, second = _flat(a), _flat(b)
    if len(first) % 8 == 0:  # Words compare faster than bytes.
        first, second = first.view(np.uint64), second.view(np.uint64)
    return np.array_equal(first, second)


def index_span(array: ZarrArray, sharding: Sharding, file_size: int) -> tuple[int, int]:
    size = 16 * array.chunks_per_file + 4 * sharding.index_checksum
    if sharding.index_first:
        return 0, size
    return max(0, file_size - size), file_size


def parse_index(array: ZarrArray, sharding: Sharding, data: bytes) -> Array:
    """The offset and length of each chunk of a shard, in C order."""
    if sharding.index_checksum:
        data, checksum = data[:-4], data[-4:]
        if _checksum(data) != checksum:
            raise ValueError("its index does not match its checksum")
    return np.frombuffer(data, "<u8").reshape(array.chunks_per_file, 2)


def pack(array: ZarrArray, chunks: Sequence[bytes | None]) -> bytes:
    """A file from its encoded chunks, in C order."""
    sharding = array.sharding
    parts = [chunk for chunk in chunks if chunk is not None]
    if sharding is None:
        return parts[0]
    offset = 0
    if sharding.index_first:
        _, offset = index_span(array, sharding, 0)
    entries = np.full((len(chunks), 2), ABSENT, "<u8")
    for number, chunk in enumerate(chunks):
        if chunk is not None:
            entries[number] = offset, len(chunk)
            offset += len(chunk)
    index = entries.tobytes()
    if sharding.index_checksum:
        index += _checksum(index)
    if sharding.index_first:
        return b"".join([index, *parts])
    return b"".join([*parts, index])


def unpack(array: ZarrArray, file: bytes) -> list[bytes | None]:
    if array.sharding is None:
        return [file]
    entries = parse_index(array, array.sharding, file[slice(*index_span(array, array.sharding, len(file)))])
    chunks: list[bytes | None] = [None] * len(entries)
    for number, (offset, length) in enumerate(entries.tolist()):
        if offset != ABSENT:
            chunks[number] = file[offset : offset + length]
    return chunks


def _checksum(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(4, "little")
