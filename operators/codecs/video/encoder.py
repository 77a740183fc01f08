"""Turning frames into video."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import EpisodeError, StorageError, UsageError
from ...model.columns import Array, Column
from ...model.schema import ColumnType
from ...storage import Location, ScratchFolder
from ..chunk import VIDEO, Codec, can_be_lossy
from .column import Clip, VideoColumn, pixel_format_of
from .decoder import stored_frames
from .ffv1 import Ffv1Container
from .mp4 import frame_rate
from .opening import open_video
from .priority import keeping_priority
from .pyav import LIMITED_RANGE, PixelConverter

if TYPE_CHECKING:
    from av import VideoFrame

DEFAULT_FPS = 30
GOP = 8  # A random frame costs four or five to decode; a keyframe every second frame would double the size.

# codec: (encoder, highest CRF, options). One thread, no B-frames, closed GOPs and no messages.
_ENCODERS = {
    "h264": ("libx264", 51, {"preset": "veryfast", "bf": "0"}),
    "hevc": (
        "libx265",
        51,
        {"preset": "veryfast", "x265-params": "log-level=none:pools=none:frame-threads=1:bframes=0:open-gop=0:info=0"},
    ),
    "av1": ("libsvtav1", 63, {"preset": "10", "svtav1-params": "lp=1:pred-struct=1"}),
    "vp9": ("libvpx-vp9", 63, {"b": "0", "deadline": "good", "cpu-used": "5", "lag-in-frames": "0"}),
    "ffv1": ("ffv1", 63, {"level": "3", "g": "1"}),
}
# What is added to those options for an encoder to lose nothing.
_LOSSLESS = {
    "h264": ("qp", "0"),
    "hevc": ("x265-params", ":lossless=1"),
    "av1": ("svtav1-params", ":lossless=1"),
    "vp9": ("lossless", "1"),
}
_EXACT_FORMATS = {"rgb24": "bgr0", "rgba": "bgra"}
# x265 has two faults with narrow pictures. At one block wide it predicts from memory that it never filled, and writes
# wrong frames. Up to 48 pixels, its `cutree` writes past a buffer.
_SMALLEST_HEVC_BLOCK, _LARGEST_HEVC_BLOCK = 16, 64
_BT601 = 6


def can_encode(codec: Codec, type: ColumnType) -> bool:
    """Lossy codecs take 8-bit grey and colour. FFV1 also takes alpha and 16-bit grey."""
    if codec.variant == "hevc" and type.is_picture and (type.shape or ())[1] <= _SMALLEST_HEVC_BLOCK:
        return False
    if codec.is_lossy:
        return can_be_lossy(type)
    return type.is_picture and pixel_format_of(type) is not None


class VideoEncoder:
    """Takes frames one at a time into a local MP4 file, which is a temporary one unless `path` is given.

    With `like`, it takes decoded frames of that one's pixel format and colours, and keeps them exactly.
    """

    def __init__(
        self,
        type: ColumnType,
        codec: Codec,
        path: Path | None = None,
        fps: float | Fraction = DEFAULT_FPS,
        like: VideoFrame | None = None,
    ) -> None:
        import av

        self.type = type
        self.codec = codec = codec.with_defaults()
        self.rows = 0
        self._period = 1 / frame_rate(fps)
        encoder, highest, options = _ENCODERS[str(codec.variant)]
        if (codec.level or 0) > highest:
            raise UsageError(f"In {str(codec)!r}, expected a CRF from 0 to {highest}, found {codec.level}.")
        if like is None and not can_encode(codec, type):
            raise EpisodeError(
                f"{codec} cannot hold rows of {type}. Expected 8-bit grey or colour pictures of at least 16 × 16 "
                "(wider for HEVC), or with video:ffv1 also alpha or 16-bit grey. Store the column lossless."
            )
        self._scratch = None
        if path is None:
            self._scratch = ScratchFolder()
            path = self._scratch.path / "video.mp4"
        self.path = path
        self._format = str(pixel_format_of(type))
        self._converter = PixelConverter()
        height, width = (type.shape or ())[:2]
        settings: dict[str, Any] = {"pix_fmt": _EXACT_FORMATS.get(self._format, self._format)}
        self._color_range: int | None = None
        if like is not None:
            settings = {"pix_fmt": like.format.name, "colorspace": like.colorspace, "color_range": like.color_range}
            settings["gop_size"] = GOP
            option, value = _LOSSLESS[str(codec.variant)]
            options = {**options, option: options.get(option, "") + value}
        elif codec.is_lossy:
            self._color_range = LIMITED_RANGE
            pixels = "yuv420p"
            if codec.variant in ("h264", "hevc") and (height % 2 or width % 2):  # For 4:2:0 they need even sides.
                pixels = "yuv444p"
            settings = {"pix_fmt": pixels, "colorspace": _BT601, "color_range": LIMITED_RANGE, "gop_size": GOP}
            options = {**options, "crf": str(codec.level)}
        if codec.variant == "hevc" and width <= _LARGEST_HEVC_BLOCK:
            options["x265-params"] += f":ctu={_SMALLEST_HEVC_BLOCK}:cutree=0"
        self._stored_format: str = settings["pix_fmt"]
        os.environ.setdefault("SVT_LOG", "0")  # SVT-AV1 has no other way to be quiet.
        self._container: Any
        if codec.variant == "ffv1":
            self._container = Ffv1Container(path)
        else:
            self._container = av.open(str(path), "w", format="mp4")
        self._stream: Any = self._container.add_stream(
            encoder, frame_rate(fps), options, width=width, height=height, thread_count=1, **settings
        )

    def add(self, frame: Array) -> None:
        import av

        found = ColumnType.of(frame.dtype, frame.shape)
        if found != self.type or np.ma.is_masked(frame):
            raise EpisodeError(f"Frame {self.rows} of a video is a gap or {found}; expected {self.type}.")
        pixels = np.ascontiguousarray(frame, self.type.dtype)
        if self._format.startswith("gray"):
            pixels = pixels.reshape(pixels.shape[:2])
        self.add_picture(av.VideoFrame.from_ndarray(pixels, self._format))

    def add_picture(self, picture: VideoFrame) -> None:
        opening: AbstractContextManager[None] = nullcontext()
        if not self.rows:  # The first frame opens the encoder.
            opening = keeping_priority()
        with self._explained(), opening:
            picture = self._converter.convert(picture, self._stored_format, self._color_range)
            picture.pts, picture.time_base = self.rows, self._period
            self._container.mux(self._stream.encode(picture))
        self.rows += 1

    def finish(self) -> VideoColumn:
        """Close the file, and return its frames."""
        with self._explained(), self._container:
            if self.rows:
                self._container.mux(self._stream.encode())
        if not self.rows:
            return VideoColumn(self.type, [], self.codec)
        file = open_video(Location.parse(self.path), self.path.stat().st_size, self._scratch)
        if len(file.table) != self.rows:
            raise EpisodeError(f"{self.codec} was given {self.rows} frames and wrote {len(file.table)}. Use another.")
        return VideoColumn(self.type, [Clip.of(file, 0, self.rows)], self.codec)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        import av

        try:
            yield
        except OSError as error:
            message = f"Cannot write {self.path}: {error.strerror}. Check the disk and its space."
            raise StorageError(message, file=self.path, reason=error.strerror) from error
        except av.FFmpegError as error:
            raise EpisodeError(
                f"{self.codec} cannot encode rows of {self.type} ({error.strerror}). Choose another codec."
            ) from error


def encode_video(column: Column, codec: Codec, fps: float | Fraction = DEFAULT_FPS) -> VideoColumn:
    """Encode a column of pictures into a temporary file, which lasts as long as the result is used."""
    encoder = VideoEncoder(column.type, codec, fps=fps)
    for block in column.blocks():
        for frame in block:
            encoder.add(np.asanyarray(frame))
    return encoder.finish()


def encode_exactly(column: VideoColumn, fps: float | Fraction) -> VideoColumn:
    """The same pixels in a temporary file of their own, which is several times larger. It keeps the codec if it can."""
    from av.video.frame import PictureType

    first = column.clips[0]
    (like,) = stored_frames(first.file, first.first_frame, first.first_frame + 1)
    for codec in _lossless_codecs(str(column.codec.variant), like):
        encoder = VideoEncoder(column.type, codec, fps=fps, like=like)
        for frame in _frames(column):
            frame.pict_type = PictureType.NONE  # Or the encoder would repeat the old choice of keyframes.
            encoder.add_picture(frame)
        encoded = VideoColumn(column.type, encoder.finish().clips, codec, column.depth)
        if all(map(_same_picture, _frames(column), _frames(encoded))):  # SVT-AV1's lossless mode is not always so.
            return encoded
    raise EpisodeError(f"No codec keeps the frames of {first.file.name} exactly. Export them with --images lossless.")


def _frames(column: VideoColumn) -> Iterator[VideoFrame]:
    for clip in column.clips:
        yield from stored_frames(clip.file, clip.first_frame, clip.first_frame + clip.count)


def _same_picture(frame: VideoFrame, encoded: VideoFrame) -> bool:
    return len(frame.planes) == len(encoded.planes) and all(map(np.array_equal, _samples(frame), _samples(encoded)))


def _samples(frame: VideoFrame) -> Iterator[Array]:
    """The bytes of each plane, without the padding of its lines."""
    sample_bytes = math.ceil(frame.format.components[0].bits / 8)
    for plane in frame.planes:
        lines = np.asarray(plane, np.uint8).reshape(plane.height, -1)
        yield lines[:, : plane.width * sample_bytes]


def _lossless_codecs(preferred: str, frame: VideoFrame) -> Iterator[Codec]:
    """Those that take such a frame as it is."""
    import av

    for variant in sorted(_LOSSLESS, key=lambda variant: variant != preferred):
        formats = {format.name for format in av.Codec(_ENCODERS[variant][0], "w").video_formats or ()}
        if frame.format.name in formats and (variant != "hevc" or frame.width > _SMALLEST_HEVC_BLOCK):
            yield Codec(VIDEO, None, variant)
