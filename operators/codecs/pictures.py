"""Columns of picture files, one a row, whose kind is told from their bytes."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

import numpy as np

from ..errors import EpisodeError, describe
from ..model.columns import Array, Column, LazyColumn
from ..model.schema import MAX_ROW_BYTES, ColumnType
from ..units import format_size
from .chunk import Bytes, Codec, encode
from .encoded import EncodedColumn, jpeg_column

_SIGNATURES = {b"\xff\xd8\xff": "jpeg", b"\x89PNG\r\n\x1a\n": "png", b"II*\0": "tiff", b"MM\0*": "tiff", b"BM": "bmp"}
_DECODERS = {"jpeg": "jpeg8_decode", "png": "png_decode", "tiff": "tiff_decode", "bmp": "bmp_decode"}
_PNG_CHANNELS = {0: 1, 2: 3, 3: 4, 4: 2, 6: 4}  # By colour type. A palette may hold transparency.
_TIFF_SIZE_TAGS = {256: "width", 257: "height", 258: "bits", 277: "channels", 32997: "depth"}


def picture_kind(file: Bytes) -> str | None:
    """`jpeg`, `png`, `tiff`, `bmp` or None."""
    head = bytes(file[:8])
    return next((kind for signature, kind in _SIGNATURES.items() if head.startswith(signature)), None)


def picture_files(column: Column, start: int, stop: int, codec: Codec | None = None) -> list[bytes]:
    """A file for each of some rows. Stored JPEG files are copied, and others get `codec`, or else become PNG."""
    import imagecodecs

    if isinstance(column, EncodedColumn) and column.codec.name == "jpeg" and not column.codec.bgr:
        return list(map(bytes, column.chunks(start, stop)))
    frames = np.ascontiguousarray(column.read(start, stop))
    if codec:
        return [encode(codec, frame[np.newaxis]) for frame in frames]
    return [bytes(imagecodecs.png_encode(frame, level=1)) for frame in frames]


def picture_column(
    rows: int, fetch: Callable[[int, int], Sequence[Bytes]], *, channel_axis: bool = False, bgr: bool = False
) -> Column:
    """One or more picture files of one type. `fetch(a, b)` returns the files of rows `a:b`.

    Grey pictures are height × width, or height × width × 1 with `channel_axis`. JPEG files stay encoded.
    `bgr` says that red and blue are exchanged in the files.
    """
    (first,) = fetch(0, 1)

    def type_of(dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> ColumnType:
        if channel_axis and len(shape) == 2:
            shape = (*shape, 1)
        return ColumnType.of(dtype, shape)

    if picture_kind(first) == "jpeg":
        return jpeg_column(type_of(np.dtype(np.uint8), _jpeg_shape(first)), rows, fetch, bgr=bgr)
    sample = decode_picture(first)
    type = type_of(sample.dtype, sample.shape)

    def read(start: int, stop: int) -> Array:
        frames = np.empty((stop - start, *(type.shape or ())), type.numpy_dtype)
        for row, (frame, file) in enumerate(zip(frames, fetch(start, stop), strict=True), start):
            found = decode_picture(file, f"Row {row}")
            if (found.dtype, found.shape) != (sample.dtype, sample.shape):
                raise EpisodeError(
                    f"Row {row} is a picture of {ColumnType.of(found.dtype, found.shape)}; "
                    f"expected {type}, as in the first row."
                )
            frame[...] = found.reshape(frame.shape)
        if bgr and sample.ndim == 3 and sample.shape[2] >= 3:
            frames[..., :3] = frames[..., 2::-1]
        return frames

    return LazyColumn(type, rows, read)


def decode_picture(file: Bytes, what: str = "Row 0") -> Array:
    """The pixels of a file, in its own bit depth. A grey picture has no channel axis."""
    import imagecodecs

    kind = picture_kind(file)
    if kind is None:
        raise EpisodeError(f"{what} is not a JPEG, PNG, TIFF or BMP file: it starts with {bytes(file[:8])!r}.")
    try:
        size = _declared_bytes(kind, file)
        if size > MAX_ROW_BYTES:
            raise ValueError(f"it declares {format_size(size)} of pixels; the limit is {format_size(MAX_ROW_BYTES)}")
        pixels: Array = getattr(imagecodecs, _DECODERS[kind])(file)
    except (ValueError, RuntimeError, IndexError, KeyError, struct.error) as error:
        raise EpisodeError(f"{what} is not a readable {kind.upper()} file ({describe(error)}).") from error
    return pixels


def _jpeg_shape(file: Bytes) -> tuple[int, ...]:
    import simplejpeg

    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(file, strict=False)
    except (ValueError, KeyError) as error:
        raise EpisodeError(f"Row 0 is not a whole JPEG file ({error}).") from error
    if colours == "Gray":
        return height, width
    return height, width, 3


def _declared_bytes(kind: str, file: Bytes) -> int:
    """What the header says that the pixels take, so that no decoder allocates it unchecked."""
    if kind == "jpeg":
        return int(np.prod(_jpeg_shape(file)))
    if kind == "png":
        width, height, bits, colour = struct.unpack_from(">IIBB", file, 16)
        return int(width * height * _PNG_CHANNELS[colour] * -(-bits // 8))
    if kind == "bmp":
        width, height = struct.unpack_from("<ii", file, 18)
        return int(abs(width * height) * 4)
    return _declared_tiff_bytes(file)


def _declared_tiff_bytes(file: Bytes) -> int:
    order = {b"II": "<", b"MM": ">"}[bytes(file[:2])]
    (directory,) = struct.unpack_from(order + "I", file, 4)
    (count,) = struct.unpack_from(order + "H", file, directory)
    sizes = {"bits": 8, "channels": 1, "depth": 1}
    for position in range(directory + 2, directory + 2 + 12 * count, 12):
        tag, field_type, values = struct.unpack_from(order + "HHI", file, position)
        if tag in _TIFF_SIZE_TAGS:
            number = order + ("H" if field_type == 3 else "I")
            at = position + 8
            if values * struct.calcsize(number) > 4:  # Too long to lie in the entry itself.
                (at,) = struct.unpack_from(order + "I", file, at)
            (sizes[_TIFF_SIZE_TAGS[tag]],) = struct.unpack_from(number, file, at)
    return sizes["width"] * sizes["height"] * sizes["depth"] * sizes["channels"] * -(-sizes["bits"] // 8)
