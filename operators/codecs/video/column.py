"""Rows that are frames of video files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ...errors import EpisodeError
from ...model.columns import Array, Column
from ...model.rows import runs
from ...model.schema import ColumnType
from ..chunk import VIDEO, Codec
from .decoder import codec_name, decode_into
from .file import VideoFile

# FFmpeg's name for rows of a dtype and a number of channels.
_PIXEL_FORMATS = {("uint8", 1): "gray", ("uint8", 3): "rgb24", ("uint8", 4): "rgba", ("uint16", 1): "gray16le"}
_DEPTH_CODES = 4096


def pixel_format_of(type: ColumnType) -> str | None:
    shape = type.shape or ()
    if len(shape) == 2:
        shape = (*shape, 1)
    if len(shape) != 3 or not all(shape):
        return None
    return _PIXEL_FORMATS.get((type.dtype, shape[2]))


@dataclass(frozen=True)
class DepthScale:
    """How 12-bit codes map to metres from `near` to `far`: evenly, or evenly in log(depth + `shift`)."""

    near: float
    far: float
    shift: float
    log: bool


@lru_cache(16)
def _depths(scale: DepthScale, dtype: str) -> Array:
    """The value of each code: uint16 is in millimetres, float32 in metres."""
    fraction = np.arange(_DEPTH_CODES) / (_DEPTH_CODES - 1)
    metres = scale.near + (scale.far - scale.near) * fraction
    if scale.log:
        near, far = scale.near + scale.shift, scale.far + scale.shift
        metres = near * (far / near) ** fraction - scale.shift
    values: Array = metres
    if dtype == "uint16":
        values = np.rint(metres * 1000).clip(0, 65535)
    return values.astype(dtype)


@dataclass(frozen=True)
class Clip:
    """A run of frames: start decoding `file` at the keyframe `packet`, skip `skip` frames, and take `count`."""

    file: VideoFile
    packet: int
    skip: int
    count: int

    @classmethod
    def of(cls, file: VideoFile, first_frame: int, count: int) -> Clip:
        with file.blamed():
            table = file.table
            key = table.key_for(first_frame)
        return cls(file, key, first_frame - int(table.frame_of[key]), count)

    @property
    def first_frame(self) -> int:
        return int(self.file.table.frame_of[self.packet]) + self.skip


class VideoColumn(Column):
    """A column whose rows are the frames of clips, end to end.

    With `depth`, frames hold 12-bit codes, and rows hold the depths that those stand for.
    """

    def __init__(self, type: ColumnType, clips: Sequence[Clip], codec: Codec, depth: DepthScale | None = None) -> None:
        super().__init__(type, sum(clip.count for clip in clips))
        self.clips = [clip for clip in clips if clip.count]
        self.codec: Codec = codec
        self.depth = depth

    @classmethod
    def of(
        cls,
        parts: Sequence[tuple[VideoFile, Sequence[int] | Array]],
        dtype: str = "uint8",
        channels: tuple[int, ...] = (3,),
        depth: DepthScale | None = None,
    ) -> VideoColumn:
        """The given frames of one or more files. The size and the codec are the files' own."""
        first = parts[0][0]
        clips = []
        for file, frames in parts:
            if file.table.size != first.table.size:
                raise EpisodeError(
                    f"The video {file.name} is of size {file.table.size}; expected {first.table.size}, "
                    f"as in {first.name}. Give an episode's frames one size."
                )
            stretches = np.split(np.asarray(frames), np.flatnonzero(np.diff(frames) != 1) + 1)
            clips += [Clip.of(file, int(run[0]), len(run)) for run in stretches if len(run)]
        with first.blamed():
            codec = Codec(VIDEO, None, codec_name(first.table.parameters))
        return cls(ColumnType(dtype, (*first.table.size, *channels)), clips, codec, depth)

    def read(self, start: int, stop: int) -> Array:
        rows = np.empty((stop - start, *(self.type.shape or ())), self.type.dtype)
        self.read_into(rows, start)
        return rows

    def read_into(self, out: Array, start: int) -> None:
        """Fill the contiguous `out`, which has the column's type, with the rows from `start` on."""
        pixel_format, frames = pixel_format_of(self.type), out
        if self.depth:
            pixel_format, frames = "gray12le", np.empty(out.shape, np.uint16)
        if pixel_format is None:
            raise EpisodeError(f"Video cannot hold rows of {self.type}. Expected 8-bit pictures or 16-bit depth.")
        row = 0
        for clip in self._clips(start, start + len(out)):
            decode_into(frames[row : row + clip.count], clip.file, clip.first_frame, pixel_format)
            row += clip.count
        if self.depth:
            _depths(self.depth, self.type.dtype).take(frames, mode="clip", out=out)

    def slice(self, start: int, stop: int) -> VideoColumn:
        return VideoColumn(self.type, list(self._clips(start, stop)), self.codec, self.depth)

    def take(self, rows: Array) -> VideoColumn:
        """Some rows, in rising order and perhaps repeated, as a clip for each run of them."""
        starts = np.cumsum([0, *(clip.count for clip in self.clips)])
        owners = starts.searchsorted(rows, "right") - 1
        clips = []
        for first, last in runs((np.diff(rows) != 1) | (np.diff(owners) != 0)):
            clip = self.clips[owners[first]]
            skip = clip.skip + int(rows[first] - starts[owners[first]])
            clips.append(Clip(clip.file, clip.packet, skip, last - first))
        return VideoColumn(self.type, clips, self.codec, self.depth)

    def _clips(self, start: int, stop: int) -> Iterator[Clip]:
        for clip in self.clips:
            first, last = max(start, 0), min(stop, clip.count)
            if first < last:
                yield Clip(clip.file, clip.packet, clip.skip + first, last - first)
            start, stop = start - clip.count, stop - clip.count
