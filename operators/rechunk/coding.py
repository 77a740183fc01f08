"""Between the chunks of an array and the bytes of its files."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numcodecs
import numpy as np

from ..columns import Array
from ..formats import zarr_codecs
from .array import Sharding, ZarrArray

ABSENT = 2**64 - 1  # A shard's offset and length for a chunk that it lacks.
_LARGEST_TEXT_CHUNK = 2**30
_WIDEST_FILTERED_ITEM = 16


class ChunkCoder:
    def __init__(self, array: ZarrArray) -> None:
        self._array = array
        self._stored_shape = tuple(array.chunks[axis] for axis in array.axes)
        self._axes_back = tuple(np.argsort(array.axes).tolist())
        self._items = math.prod(array.chunks)
        # What a file, or any step of its decoding, may take.
        widest = max(array.chunk_bytes, self._items * _WIDEST_FILTERED_ITEM * (len(array.codecs) > 1))
        self.most_bytes = _LARGEST_TEXT_CHUNK if array.dtype.hasobject else 2 * widest + 2**16
        self._encoders: list[Any] | None = None

    def decode(self, data: Any) -> Array:
        array = self._array
        for step, config in reversed(list(enumerate(array.codecs))):
            if zarr_codecs.is_picture(config):
                zarr_codecs.decode_picture(config, data, data := np.empty(self._stored_shape, array.dtype))
            else:
                data = zarr_codecs.decode(config, data, self._items, self.most_bytes if step else array.chunk_bytes)
        values: Array = data if array.dtype.hasobject else np.frombuffer(_flat(data), array.dtype)
        return values.reshape(self._stored_shape).transpose(self._axes_back)

    def encode(self, chunk: Array) -> bytes:
        if self._encoders is None:
            numcodecs.blosc.use_threads = False  # Workers already take every core.
            self._encoders = [numcodecs.get_codec(dict(config)) for config in self._array.codecs]
        data: Any = np.ascontiguousarray(chunk.transpose(self._array.axes)).reshape(-1)
        for encoder in self._encoders:
            data = encoder.encode(data)
        return data if isinstance(data, bytes) else bytes(_flat(data))


def _flat(data: Any) -> Any:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8) if isinstance(data, np.ndarray) else data


def same_values(a: Array, b: Array) -> bool:
    """Bit for bit, so NaN equals NaN."""
    if a.dtype.hasobject:
        return bool(a.tolist() == b.tolist())
    first, second = _flat(a), _flat(b)
    words = np.uint8 if len(first) % 8 else np.uint64
    return np.array_equal(first.view(words), second.view(words))


def index_span(array: ZarrArray, sharding: Sharding, file_size: int) -> tuple[int, int]:
    size = 16 * array.chunks_per_file + 4 * sharding.index_checksum
    return (0, size) if sharding.index_first else (max(0, file_size - size), file_size)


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
    offset = index_span(array, sharding, 0)[1] if sharding.index_first else 0
    entries = np.full((len(chunks), 2), ABSENT, "<u8")
    for number, chunk in enumerate(chunks):
        if chunk is not None:
            entries[number] = offset, len(chunk)
            offset += len(chunk)
    index = entries.tobytes()
    index += _checksum(index) if sharding.index_checksum else b""
    return b"".join([index, *parts] if sharding.index_first else [*parts, index])


def unpack(array: ZarrArray, file: bytes) -> list[bytes | None]:
    if array.sharding is None:
        return [file]
    entries = parse_index(array, array.sharding, file[slice(*index_span(array, array.sharding, len(file)))])
    return [None if offset == ABSENT else file[offset : offset + length] for offset, length in entries.tolist()]


def _checksum(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(4, "little")
