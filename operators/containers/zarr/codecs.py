"""Decoding the chunks of other people's Zarr arrays, with no codec that could run code or fill memory."""

from __future__ import annotations

import bz2
import lzma
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from ...codecs.chunk import EXACT_JPEG_XL, PICTURES_BY_ZARR_NAME, encode
from ...model.columns import Array

TEXT_FILTERS = ("vlen-utf8", "vlen-bytes")
CHECKSUMS = ("adler32", "crc32", "crc32c", "fletcher32")
VALUE_FILTERS = ("astype", "bitround", "delta", "fixedscaleoffset", "quantize")  # They may round.
_FILTERS = (*VALUE_FILTERS, "packbits", "shuffle", *TEXT_FILTERS)
_STREAMS: dict[str, Callable[[], Any]] = {
    "zlib": zlib.decompressobj,
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "bz2": bz2.BZ2Decompressor,
    "lzma": lzma.LZMADecompressor,
}
_SIZE_FIELDS = {"blosc": slice(4, 8), "lz4": slice(0, 4)}  # Where their headers state the decoded size.
_BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")  # Format 3 names them, and numcodecs numbers them.
KNOWN = (*_SIZE_FIELDS, "zstd", *_STREAMS, *PICTURES_BY_ZARR_NAME, "imagecodecs_png", *CHECKSUMS, *_FILTERS)


def decode(config: Mapping[str, Any], data: Any, items: int, limit: int) -> Any:
    """Undo one compressor or filter of a chunk of `items` values, giving at most about `limit` bytes."""
    import numcodecs

    name = config["id"]
    if name in _STREAMS:
        stream = _STREAMS[name]()
        decoded = stream.decompress(data, limit + 1)
        if not stream.eof:
            raise ValueError(f"its {name} stream is cut short or too long")
        return decoded
    if name == "zstd":
        import imagecodecs

        return imagecodecs.zstd_decode(data, out=limit)
    if name in _SIZE_FIELDS:
        head = bytes(memoryview(data)[:16])
        if int.from_bytes(head[_SIZE_FIELDS[name]], "little") > limit:
            raise ValueError("it declares more bytes than a chunk holds")
        if name == "blosc" and int.from_bytes(head[12:16], "little") != max(16, len(data)):
            raise ValueError("it is not as long as its header says")
        numcodecs.blosc.use_threads = False  # Workers already take every core.
        return numcodecs.get_codec({"id": name}).decode(data)
    if name in TEXT_FILTERS and int.from_bytes(memoryview(data)[:4], "little") != items:
        raise ValueError("it declares another number of strings than a chunk holds")
    return numcodecs.get_codec(dict(config)).decode(data)


def encoder(config: Mapping[str, Any]) -> Any:
    """numcodecs' codec for one compressor or filter."""
    import numcodecs

    numcodecs.blosc.use_threads = False  # Workers already take every core.
    settings = dict(config)
    if settings.get("shuffle") in _BLOSC_SHUFFLES:
        settings["shuffle"] = _BLOSC_SHUFFLES.index(settings["shuffle"])
    return numcodecs.get_codec(settings)


def is_picture(config: Mapping[str, Any]) -> bool:
    return bool(config["id"].startswith("imagecodecs_"))


def decode_picture(config: Mapping[str, Any], data: bytes, out: Array) -> None:
    """Fill `out`. Given an array, the decoders refuse a picture of another size before they take memory."""
    import imagecodecs

    name = config["id"].removeprefix("imagecodecs_")
    if name == "jpeg":
        name = "jpeg8"
    getattr(imagecodecs, f"{name}_decode")(data, out=out.squeeze())


def encode_picture(config: Mapping[str, Any], frame: Array) -> bytes:
    """Only without loss, whatever settings other writers of the array use."""
    if PICTURES_BY_ZARR_NAME.get(config["id"]) != EXACT_JPEG_XL.name:
        raise ValueError(f"{config['id']} is not written")
    return encode(EXACT_JPEG_XL, frame)


def looks_whole(config: Mapping[str, Any], data: bytes) -> bool:
    """What can be told of a JPEG 2000 or JPEG XL chunk without decoding it."""
    import imagecodecs

    if config["id"] == "imagecodecs_jpeg2k":
        return bool(imagecodecs.jpeg2k_check(data)) and data.endswith(b"\xff\xd9")
    return config["id"] != "imagecodecs_jpegxl" or data.startswith((b"\xff\x0a", b"\0\0\0\x0cJXL "))
