"""The codecs that turn one chunk of an array into bytes and back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from ..errors import EpisodeError, describe
from ..model.codec import COMPRESSORS, PICTURE_CODECS, VIDEO, Codec
from ..model.columns import Array
from ..model.schema import ColumnType

__all__ = ["COMPRESSORS", "PICTURE_CODECS", "VIDEO", "Codec"]  # For those who encode, beside what is defined here.

Bytes: TypeAlias = bytes | memoryview

ZARR_NAMES = {"jpeg": "imagecodecs_jpeg", "jpeg2000": "imagecodecs_jpeg2k", "jpegxl": "imagecodecs_jpegxl"}


def encode(codec: Codec, chunk: Array) -> bytes:
    """Encode with a codec whose settings are all stated. Picture codecs take one frame, with or without a row axis."""
    chunk = np.ascontiguousarray(chunk)
    if codec.name == "none":
        return chunk.tobytes()
    if codec.is_compressor:
        return bytes(_compressor(codec).encode(chunk))
    frame = chunk[0] if chunk.shape[0] == 1 and chunk.ndim > 2 else chunk
    if codec.bgr:
        frame = np.ascontiguousarray(frame[..., ::-1])
    encoded: bytes
    if codec.name == "jpeg":
        import simplejpeg

        if frame.ndim == 2 or frame.shape[2] == 1:
            encoded = simplejpeg.encode_jpeg(frame.reshape(*frame.shape[:2], 1), codec.level, "GRAY", "Gray")
        else:
            encoded = simplejpeg.encode_jpeg(frame, codec.level, "RGB", codec.variant)
        return encoded
    import imagecodecs

    encoder = imagecodecs.jpeg2k_encode if codec.name == "jpeg2000" else imagecodecs.jpegxl_encode
    return bytes(encoder(frame, level=codec.level, numthreads=1))


def decode(codec: Codec, data: Bytes, out: Array) -> None:
    """Fill the contiguous `out` exactly, or raise EpisodeError. Picture codecs fill one frame."""
    decode_rows(codec, [(data, 0)], out if out.shape[0] == 1 and out.ndim > 2 else out[np.newaxis])


def decode_rows(codec: Codec, chunks: Iterable[tuple[Bytes, int]], out: Array) -> None:
    """Like `decode`, for chunks that each come with the row of `out` that they fill."""
    try:
        if codec.is_compressor:
            _decompress(codec, chunks, out)
        else:
            for data, row in chunks:
                _decode_picture(codec, data, out[row])
    except (ValueError, RuntimeError) as error:
        raise EpisodeError(f"A {codec.name} chunk does not decode ({describe(error)}).") from error


def _decompress(codec: Codec, chunks: Iterable[tuple[Bytes, int]], out: Array) -> None:
    rows = out.reshape(len(out), -1).view(np.uint8)
    if codec.name == "zstd":
        import imagecodecs  # For a small frame, numcodecs' checks of its arguments add a quarter to the cost.

        for data, row in chunks:
            if (size := len(imagecodecs.zstd_decode(data, out=rows[row]))) != rows.shape[1]:
                raise ValueError(f"expected {rows.shape[1]:,} bytes, found {size:,}")
        return
    for data, row in chunks:
        if codec.name == "none":
            rows[row] = np.frombuffer(data, np.uint8).reshape(rows.shape[1])
        else:
            _compressor(codec).decode(data, rows[row])


def _decode_picture(codec: Codec, data: Bytes, frame: Array) -> None:
    if codec.name == "jpeg":
        import simplejpeg

        grey = frame.ndim == 2 or frame.shape[2] == 1
        colours = "GRAY" if grey else "BGR" if codec.bgr else "RGB"
        decoded = simplejpeg.decode_jpeg(data, colours, buffer=frame, strict=False)
    else:
        import imagecodecs

        decoder = imagecodecs.jpeg2k_decode if codec.name == "jpeg2000" else imagecodecs.jpegxl_decode
        decoded = decoder(data, numthreads=1)
    if decoded.shape[:2] != frame.shape[:2] or decoded.size != frame.size:
        raise ValueError(f"expected a picture of shape {frame.shape}, found {decoded.shape}")
    if codec.name != "jpeg":
        frame[...] = (decoded[..., ::-1] if codec.bgr else decoded).reshape(frame.shape)


def _compressor(codec: Codec) -> Any:
    import numcodecs

    if codec.name == "zstd":
        return numcodecs.Zstd(level=codec.level)
    if codec.name == "lz4":
        return numcodecs.LZ4()
    numcodecs.blosc.use_threads = False  # Workers already take every core.
    return numcodecs.Blosc(cname=codec.variant, clevel=codec.level, shuffle=numcodecs.Blosc.SHUFFLE)


def can_be_lossy(type: ColumnType) -> bool:
    """Whether the picture and video codecs take frames of this type without changing their dtype or shape."""
    return type.is_picture and type.dtype == "uint8" and (type.shape or ())[2:] in ((), (1,), (3,))


def zarr_codecs(codec: Codec, type: ColumnType) -> list[dict[str, Any]]:
    """The Zarr v3 codec chain that reads what `encode` writes."""
    if codec.name in ZARR_NAMES:
        return [{"name": ZARR_NAMES[codec.name], "configuration": {}}]
    blosc = {"shuffle": "shuffle", "typesize": type.numpy_dtype.itemsize, "blocksize": 0}
    compression: dict[str, list[dict[str, Any]]] = {
        "none": [],
        "zstd": [{"name": "zstd", "configuration": {"level": codec.level, "checksum": False}}],
        "lz4": [{"name": "numcodecs.lz4", "configuration": {"acceleration": 1}}],
        "blosc": [{"name": "blosc", "configuration": {"cname": codec.variant, "clevel": codec.level, **blosc}}],
    }
    return [{"name": "bytes", "configuration": {"endian": "little"}}, *compression[codec.name]]
