"""The codecs that turn one chunk of an array into bytes and back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ..errors import EpisodeError, UsageError, describe
from ..model.columns import Array
from ..model.schema import ColumnType

Bytes: TypeAlias = bytes | memoryview

COMPRESSORS = ("zstd", "lz4", "blosc", "none")
PICTURE_CODECS = ("jpeg", "jpeg2000", "jpegxl")
VIDEO = "video"

# name: (lowest, default, highest) level.
_LEVELS = {"zstd": (-7, 3, 22), "blosc": (0, 5, 9), "jpeg": (1, 90, 100), "jpeg2000": (1, 50, 100), VIDEO: (0, 23, 63)}
_VARIANTS = {
    "blosc": ("zstd", "lz4", "lz4hc", "zlib", "blosclz"),
    "jpeg": ("420", "422", "444"),
    VIDEO: ("h264", "hevc", "av1", "vp9", "ffv1"),
}
ZARR_NAMES = {"jpeg": "imagecodecs_jpeg", "jpeg2000": "imagecodecs_jpeg2k", "jpegxl": "imagecodecs_jpegxl"}


@dataclass(frozen=True)
class Codec:
    """How a column is encoded. `level` and `variant` are None where unstated, as for bytes copied from a source."""

    name: str
    level: int | None = None  # Compression level, quality or CRF.
    variant: str | None = None  # Blosc's compressor, JPEG's chroma subsampling, or the video codec.
    bgr: bool = False  # Whether red and blue are exchanged inside the encoded bytes.

    @classmethod
    def parse(cls, text: str, names: tuple[str, ...]) -> Codec:
        """Read `name[:variant][:level]`, the last two in either order."""
        name, *settings = text.strip().lower().split(":")
        if name not in names:
            raise UsageError(f"Unknown codec {text!r}. Expected one of {', '.join(names)}.")
        level = variant = None
        variants = _VARIANTS.get(name, ())
        levels = range(_LEVELS[name][0], _LEVELS[name][2] + 1) if name in _LEVELS else range(0)
        for setting in settings:
            if variant is None and setting in variants:
                variant = setting
            elif level is None and setting in map(str, levels):
                level = int(setting)
            else:
                allowed = [*variants, *([f"a level from {levels[0]} to {levels[-1]}"] if levels else [])]
                raise UsageError(f"In {text!r}, found {setting!r}; {name} takes {', '.join(allowed) or 'no setting'}.")
        return cls(name, level, variant)

    def with_defaults(self) -> Codec:
        level = _LEVELS[self.name][1] if self.level is None and self.name in _LEVELS else self.level
        level = None if self.variant == "ffv1" else level
        return Codec(self.name, level, self.variant or _VARIANTS.get(self.name, (None,))[0], self.bgr)

    def satisfies(self, wanted: Codec) -> bool:
        """Whether this is the wanted codec in every setting that is stated."""
        return (
            self.name == wanted.name and wanted.level in (None, self.level) and wanted.variant in (None, self.variant)
        )

    @property
    def is_compressor(self) -> bool:
        return self.name in COMPRESSORS

    @property
    def is_lossy(self) -> bool:
        return not self.is_compressor and self.variant != "ffv1"

    def __str__(self) -> str:
        variant = None if self.variant == "420" else self.variant
        return ":".join(str(part) for part in (self.name, variant, self.level) if part is not None)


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
