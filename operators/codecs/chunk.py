"""The codecs that turn one chunk of an array into bytes and back, and how Zarr's documents name them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from ..errors import EpisodeError, describe
from ..model.codec import COMPRESSORS, VIDEO, Codec
from ..model.columns import Array
from ..model.schema import ColumnType

__all__ = ["COMPRESSORS", "VIDEO", "Codec"]  # For those who encode, beside what is defined here.

Bytes: TypeAlias = bytes | memoryview
Chunks: TypeAlias = Iterable[tuple[Bytes, int]]  # Each with the row that it fills.
Config: TypeAlias = dict[str, Any]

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
