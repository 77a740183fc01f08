"""Picture messages as columns: raw, compressed, depth and H.264."""

from __future__ import annotations

import base64
import re
import struct
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from ...codecs.chunk import Bytes
from ...codecs.pictures import decode_picture, picture_column, picture_kind
from ...codecs.video.column import VideoColumn
from ...codecs.video.opening import open_video
from ...errors import EpisodeError
from ...model.columns import Array, Column, LazyColumn
from ...model.schema import ColumnType
from ...storage import Location
from .fields import members

RAW, FILE, DEPTH, H264 = "raw", "file", "depth", "h264"
_NAMED = {"mono8": "8UC1", "mono16": "16UC1", "rgb8": "8UC3", "bgr8": "8UC3", "rgba8": "8UC4", "bgra8": "8UC4"}
_NAMED |= {"rgb16": "16UC3", "bgr16": "16UC3", "rgba16": "16UC4", "bgra16": "16UC4"}
_SLICE, _KEY_SLICE = 1, 5
_UNIT = re.compile(rb"\0\0\x01(.)", re.DOTALL)


def kind_of(message: Any) -> str | None:
    """How a message holds a picture, if it does."""
    fields = members(message)
    format = fields.get("format", fields.get("encoding"))
    if "data" not in fields or not isinstance(format, str):
        return None
    if "step" in fields:
        return RAW
    if "264" in format:
        return H264
    if "compressedDepth" in format:
        return DEPTH
    return FILE


def payload(message: Any) -> memoryview:
    data = members(message)["data"]
    if isinstance(data, str):  # As JSON holds bytes.
        data = base64.b64decode(data)
    return memoryview(data)


def first_slice(data: memoryview) -> int | None:
    """The type of an H.264 packet's first picture unit. None if it has only parameters."""
    for unit in _UNIT.finditer(data):
        if unit[1][0] & 31 in (_SLICE, _KEY_SLICE):
            return unit[1][0] & 31
    return None


def is_key_frame(message: Any) -> bool:
    return first_slice(payload(message)) == _KEY_SLICE


def rows_column(name: str, count: int, row: Callable[[int], Array]) -> Column:
    first = row(0)
    type = ColumnType.of(first.dtype.newbyteorder("="), first.shape)

    def read(start: int, stop: int) -> Array:
        rows = np.empty((stop - start, *first.shape), type.numpy_dtype)
        for number in range(start, stop):
            found = row(number)
            if (found.shape, found.dtype.name) != (first.shape, first.dtype.name):
                raise EpisodeError(
                    f"Message {number:,} of {name} holds {found.dtype.name} {found.shape}; expected {type}."
                )
            rows[number - start] = found
        return rows

    return LazyColumn(type, count, read)


def still_column(name: str, count: int, message: Callable[[int], Any], file: Callable[[int], Bytes]) -> Column:
    """`file` gives a message's payload alone."""
    first = message(0)
    if kind_of(first) == RAW:
        return rows_column(name, count, lambda number: _raw(name, message(number)))
    if kind_of(first) == DEPTH:
        return rows_column(name, count, lambda number: _depth(name, message(number)))
    format = members(first).get("format", members(first).get("encoding"))
    if not picture_kind(payload(first)):
        raise EpisodeError(f"{name} is in the format {format!r:.60}; expected JPEG, PNG, TIFF or H.264. Leave it out.")

    def fetch(start: int, stop: int) -> list[Bytes]:
        return [file(number) for number in range(start, stop)]

    return picture_column(count, fetch, channel_axis=True, bgr="compressed rgb" in format)


def _raw(name: str, message: Any) -> Array:
    fields = members(message)
    encoding, height, width, step = fields["encoding"], int(fields["height"]), int(fields["width"]), int(fields["step"])
    match = re.fullmatch(r"(8|16|32|64)([USF])C([1-4])", _NAMED.get(encoding, encoding))
    if not match:
        raise EpisodeError(
            f"{name} has the encoding {encoding!r:.40}; expected {', '.join(_NAMED)} or one such as 16UC1. "
            "Use the topic that image_proc makes of it."
        )
    order = "<>"[bool(fields.get("is_bigendian"))]
    dtype = np.dtype(f"{order}{match[2].lower().replace('s', 'i')}{int(match[1]) // 8}")
    data, channels = payload(message), int(match[3])
    used = width * channels * dtype.itemsize
    if not 0 < used <= step or len(data) != height * step:
        raise EpisodeError(f"A picture of {name} has {len(data):,} bytes for {height} rows of {step:,}, {width} wide.")
    pixels = np.frombuffer(data, np.uint8).reshape(height, step)[:, :used].view(dtype).reshape(height, width, channels)
    if encoding.startswith("bgr"):
        return pixels[..., [2, 1, 0, 3][:channels]]
    return pixels


def _depth(name: str, message: Any) -> Array:
    format, data = members(message)["format"], payload(message)
    if "rvl" in format:
        raise EpisodeError(f"{name} is depth in RVL, which is not read. Record it as PNG, or use the raw topic.")
    pixels = decode_picture(bytes(data[12:]), f"A picture of {name}")[..., None]
    if not format.startswith("32FC1"):
        return pixels
    scale, shift = map(np.float32, struct.unpack_from("<ff", data, 4))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(pixels == 0, np.float32("nan"), scale / (pixels.astype(np.float32) - shift))


def video_column(count: int, message: Callable[[int], Any], shown: Sequence[int], folder: Path) -> Column:
    """H.264 packets from a key frame on, wrapped as MP4 and not encoded again. `shown` sorts them as they are seen."""
    import av

    frames = np.argsort(np.argsort(shown, kind="stable"))
    delay = int((np.arange(count) - frames).max())
    head, path = folder / "head.h264", folder / "video.mp4"
    head.write_bytes(b"".join(payload(message(number)) for number in range(min(count, 8))))
    with av.open(str(head), format="h264") as source, av.open(str(path), "w", format="mp4") as target:
        stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
        for number in range(count):
            data = payload(message(number))
            packet = av.Packet(bytes(data))
            packet.stream, packet.time_base, packet.duration = stream, Fraction(1, 30), 1
            packet.pts, packet.dts = int(frames[number]), number - delay
            packet.is_keyframe = first_slice(data) == _KEY_SLICE
            target.mux(packet)
    return VideoColumn.of([(open_video(Location.parse(path)), frames)])
