"""The codecs that turn one chunk of an array into bytes and back, and how Zarr's documents name them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from ..errors import EpisodeError, describe
from ..model.codec import COMPRESSORS, DELTA, VIDEO, Codec
from ..model.columns import Array
from ..model.schema import ColumnType

__all__ = ["COMPRESSORS", "DELTA", "VIDEO", "Codec"]  # For those who encode, beside what is defined here.

Bytes: TypeAlias = bytes | memoryview
Chunks: TypeAlias = Iterable[tuple[Bytes, int]]  # Each with the row that it fills.
Config: TypeAlias = dict[str, Any]

EXACT_JPEG_XL = Codec("jpegxl", variant="lossless")
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}


class ChunkCodec(ABC):
    """All that is particular to the codecs of one name. The `Codec` that each method takes has the settings."""

    @abstractmethod
    def encode(self, codec: Codec, chunk: Array) -> bytes: ...

    @abstractmethod
    def decode_rows(self, codec: Codec, chunks: Chunks, out: Array) -> None: ...

    @abstractmethod
    def zarr_2(self, codec: Codec) -> Config | None:
        """The `compressor` of a format 2 array, with only the keys that old numcodecs and imagecodecs take."""

    @abstractmethod
    def zarr_3(self, codec: Codec, item_bytes: int) -> list[Config]:
        """The `codecs` of a format 3 array."""


class _Compressor(ChunkCodec):
    """Lossless, and for any values. numcodecs does the work."""

    def encode(self, codec: Codec, chunk: Array) -> bytes:
        return bytes(self._numcodec(codec).encode(chunk))

    def decode_rows(self, codec: Codec, chunks: Chunks, out: Array) -> None:
        rows, numcodec = _as_bytes(out), self._numcodec(codec)
        for data, row in chunks:
            numcodec.decode(data, rows[row])

    def _numcodec(self, codec: Codec) -> Any:
        import numcodecs

        numcodecs.blosc.use_threads = False  # Workers already take every core.
        return numcodecs.get_codec(self.zarr_2(codec))


class _Zstd(_Compressor):
    def decode_rows(self, codec: Codec, chunks: Chunks, out: Array) -> None:
        import imagecodecs  # For a small frame, numcodecs' checks of its arguments add a quarter to the cost.

        rows = _as_bytes(out)
        for data, row in chunks:
            size = len(imagecodecs.zstd_decode(data, out=rows[row]))
            if size != rows.shape[1]:
                raise ValueError(f"expected {rows.shape[1]:,} bytes, found {size:,}")

    def zarr_2(self, codec: Codec) -> Config:
        return {"id": "zstd", "level": codec.level}

    def zarr_3(self, codec: Codec, item_bytes: int) -> list[Config]:
        return [_LITTLE_ENDIAN, {"name": "zstd", "configuration": {"level": codec.level, "checksum": False}}]


class _Delta(_Zstd):
    """Differences along a chunk's first axis that is longer than one: in time, or between the rows of one frame.

    That axis is moved last, which lets Zarr's flat delta filter undo them. See `difference_filters`.
    """

    def encode(self, codec: Codec, chunk: Array) -> bytes:
        values = chunk.reshape(_first_long_axis(chunk.shape)[1], -1).T.ravel()
        return super().encode(codec, np.diff(values, prepend=values.dtype.type(0)))

    def decode_rows(self, codec: Codec, chunks: Chunks, out: Array) -> None:
        _, length = _first_long_axis(out.shape[1:])
        rows = out.reshape(len(out), length, -1)
        values = np.empty((1, rows[0].size), out.dtype)
        for data, row in chunks:
            super().decode_rows(codec, [(data, 0)], values)
            rows[row] = values.cumsum(dtype=out.dtype).reshape(-1, length).T


class _Lz4(_Compressor):
    def zarr_2(self, codec: Codec) -> Config:
        return {"id": "lz4", "acceleration": 1}

    def zarr_3(self, codec: Codec, item_bytes: int) -> list[Config]:
        return [_LITTLE_ENDIAN, {"name": "numcodecs.lz4", "configuration": {"acceleration": 1}}]


class _Blosc(_Compressor):
    def zarr_2(self, codec: Codec) -> Config:
        return {"id": "blosc", "cname": codec.variant, "clevel": codec.level, "shuffle": 1, "blocksize": 0}

    def zarr_3(self, codec: Codec, item_bytes: int) -> list[Config]:
        settings = {"cname": codec.variant, "clevel": codec.level, "shuffle": "shuffle", "typesize": item_bytes}
        return [_LITTLE_ENDIAN, {"name": "blosc", "configuration": settings | {"blocksize": 0}}]


class _Uncompressed(ChunkCodec):
    def encode(self, codec: Codec, chunk: Array) -> bytes:
        return chunk.tobytes()

    def decode_rows(self, codec: Codec, chunks: Chunks, out: Array) -> None:
        rows = _as_bytes(out)
        for data, row in chunks:
            rows[row] = np.frombuffer(data, np.uint8).reshape(rows.shape[1])

    def zarr_2(self, codec: Codec) -> None:
        return None

    def zarr_3(self, codec: Codec, item_bytes: int) -> list[Config]:
        return [_LITTLE_ENDIAN]


class _Picture(ChunkCodec):
    """One frame to a chunk. imagecodecs does the work, and has the codec under `name`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.zarr_name = f"imagecodecs_{name}"

    def encode(self, codec: Codec, chunk: Array) -> bytes:
        import imagecodecs

        encoder = getattr(imagecodecs, f"{self._name}_encode")
        if codec == EXACT_JPEG_XL:
            return bytes(encoder(_frame_of(codec, chunk), lossless=True, effort=1, numthreads=1))
        return bytes(encoder(_frame_of(codec, chunk), level=codec.level, numthreads=1))

    def decode_rows(self, codec: Codec, chunks: Chunks, out: Array) -> None:
        import imagecodecs

        decoder = getattr(imagecodecs, f"{self._name}_decode")
        for data, row in chunks:
            decoded = decoder(data, numthreads=1)
            _check_fits(decoded, out[row])
            if codec.bgr:
                decoded = decoded[..., ::-1]
            out[row] = decoded.reshape(out.shape[1:])

    def zarr_2(self, codec: Codec) -> Config:
        if codec == EXACT_JPEG_XL:
            return {"id": self.zarr_name, "lossless": True, "effort": 1}
        return {"id": self.zarr_name, "level": codec.with_defaults().level or 99}

    def zarr_3(self, codec: Codec, item_bytes: int) -> list[Config]:
        return [{"name": self.zarr_name, "configuration": {}}]


class _SimpleJpeg(_Picture):
    """Through simplejpeg, which decodes straight into the caller's array, in either order of colours."""

    def encode(self, codec: Codec, chunk: Array) -> bytes:
        import simplejpeg

        frame = _frame_of(codec, chunk)
        if _is_grey(frame.shape):
            return bytes(simplejpeg.encode_jpeg(frame.reshape(*frame.shape[:2], 1), codec.level, "GRAY", "Gray"))
        return bytes(simplejpeg.encode_jpeg(frame, codec.level, "RGB", codec.variant))

    def decode_rows(self, codec: Codec, chunks: Chunks, out: Array) -> None:
        import simplejpeg

        colours = "RGB"
        if _is_grey(out.shape[1:]):
            colours = "GRAY"
        elif codec.bgr:
            colours = "BGR"
        for data, row in chunks:
            frame = out[row]
            _check_fits(simplejpeg.decode_jpeg(data, colours, buffer=frame, strict=False), frame)


CHUNK_CODECS: dict[str, ChunkCodec] = {
    "zstd": _Zstd(),
    DELTA: _Delta(),
    "lz4": _Lz4(),
    "blosc": _Blosc(),
    "none": _Uncompressed(),
    "jpeg": _SimpleJpeg("jpeg"),
    "jpeg2000": _Picture("jpeg2k"),
    "jpegxl": _Picture("jpegxl"),
}
PICTURES_BY_ZARR_NAME = {each.zarr_name: name for name, each in CHUNK_CODECS.items() if isinstance(each, _Picture)}


def encode(codec: Codec, chunk: Array) -> bytes:
    """Encode with a codec whose settings are all stated. Picture codecs take one frame, with or without a row axis."""
    return CHUNK_CODECS[codec.name].encode(codec, np.ascontiguousarray(chunk))


def decode(codec: Codec, data: Bytes, out: Array) -> None:
    """Fill the contiguous `out` exactly, or raise EpisodeError. Picture codecs fill one frame."""
    if not _is_one_row(out):
        out = out[np.newaxis]
    decode_rows(codec, [(data, 0)], out)


def decode_rows(codec: Codec, chunks: Chunks, out: Array) -> None:
    """Like `decode`, for chunks that each come with the row of `out` that they fill."""
    try:
        CHUNK_CODECS[codec.name].decode_rows(codec, chunks, out)
    except (ValueError, RuntimeError) as error:
        raise EpisodeError(f"A {codec.name} chunk does not decode ({describe(error)}).") from error


def zarr_2_compressor(codec: Codec) -> Config | None:
    """What reads the bytes of `encode` in a format 2 array."""
    return CHUNK_CODECS[codec.name].zarr_2(codec)


def zarr_3_codecs(codec: Codec, item_bytes: int) -> list[Config]:
    """What reads the bytes of `encode` in a format 3 array."""
    return CHUNK_CODECS[codec.name].zarr_3(codec, item_bytes)


def difference_filters(chunk: tuple[int, ...], dtype: np.dtype[Any], zarr_format: int) -> list[Config]:
    """What goes before zstd for `DELTA`. Format 2 cannot move an axis, but a shuffle of bytes does as much."""
    axis, length = _first_long_axis(chunk)
    if zarr_format == 2:
        stride = math.prod(chunk) // length * dtype.itemsize
        return [{"id": "shuffle", "elementsize": stride}, {"id": "delta", "dtype": "|u1", "astype": "|u1"}]
    order = [*range(axis), *range(axis + 1, len(chunk)), axis]
    return [
        {"name": "transpose", "configuration": {"order": order}},
        {"name": "numcodecs.delta", "configuration": {"dtype": dtype.str}},
    ]


def _first_long_axis(shape: tuple[int, ...]) -> tuple[int, int]:
    """Its number and its length."""
    return next(((axis, length) for axis, length in enumerate(shape) if length > 1), (0, 1))


def can_be_lossy(type: ColumnType) -> bool:
    """Whether the picture and video codecs take frames of this type without changing their dtype or shape."""
    return type.is_picture and type.dtype == "uint8" and (type.shape or ())[2:] in ((), (1,), (3,))


def _as_bytes(rows: Array) -> Array:
    return rows.reshape(len(rows), -1).view(np.uint8)


def _is_one_row(chunk: Array) -> bool:
    return chunk.shape[0] == 1 and chunk.ndim > 2


def _is_grey(frame_shape: tuple[int, ...]) -> bool:
    return len(frame_shape) == 2 or frame_shape[2] == 1


def _frame_of(codec: Codec, chunk: Array) -> Array:
    """A chunk's one frame, with its colours in the order in which they are stored."""
    if _is_one_row(chunk):
        chunk = chunk[0]
    if codec.bgr:
        return np.ascontiguousarray(chunk[..., ::-1])
    return chunk


def _check_fits(decoded: Array, frame: Array) -> None:
    if decoded.shape[:2] != frame.shape[:2] or decoded.size != frame.size:
        raise ValueError(f"expected a picture of shape {frame.shape}, found {decoded.shape}")
