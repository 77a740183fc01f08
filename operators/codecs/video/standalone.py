"""A column as a video file of its own, for other tools and for people."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from ...errors import EpisodeError
from ...model.columns import Array, Column, LazyColumn
from ...model.schema import ColumnType
from ...storage import Location, ScratchFolder
from ..chunk import VIDEO, Codec, can_be_lossy
from .column import Clip, VideoColumn
from .decoder import stored_pixel_format
from .encoder import encode_exactly, encode_video
from .opening import open_video
from .writer import Mp4Writer

_LOSSY, _EXACT = Codec(VIDEO, 18, "h264"), Codec(VIDEO, None, "ffv1")
_BROWSER_CODECS = ("h264", "av1", "vp9")


def exact_clips(columns: Iterable[VideoColumn], fps: float | Fraction) -> Iterator[tuple[VideoColumn, bool]]:
    """Each column as one clip, so that together they bring no other frame into a file; and whether it was encoded.

    Packets are kept for a run of adjacent frames that starts at a keyframe and needs no later frame. What lies outside
    such runs is encoded again, without loss.
    """
    first = last = None  # Of the run.
    waiting: list[VideoColumn] = []  # Its end so far, which needs later frames.
    for column in columns:
        joined = _joined(column)
        if not (joined and last and _follows(last, joined.clips[0])):
            yield from ((encode_exactly(each, fps), True) for each in waiting)
            first, last, waiting = None, None, []
        if joined is None or (first is None and not _starts_at_keyframe(joined.clips[0])):
            yield encode_exactly(column, fps), True
            continue
        (last,) = joined.clips
        first = first or last
        waiting.append(joined)
        if not _needs_later_frames(first, last):
            yield from ((each, False) for each in waiting)
            waiting = []
    yield from ((encode_exactly(each, fps), True) for each in waiting)


def _follows(before: Clip, clip: Clip) -> bool:
    return clip.file.table is before.file.table and clip.first_frame == before.first_frame + before.count


def _starts_at_keyframe(clip: Clip) -> bool:
    return Clip.of(clip.file, clip.first_frame, clip.count).skip == 0


def _needs_later_frames(first: Clip, last: Clip) -> bool:
    """Whether B-frames from the keyframe `first` to the end of `last` refer to frames after that."""
    with first.file.blamed():
        table, stop = first.file.table, last.first_frame + last.count
        key = table.key_for(first.first_frame)
        return len(table.decodable(key, key, table.end_of(key, stop))) > stop - first.first_frame


def _joined(column: VideoColumn) -> VideoColumn | None:
    """The same packets as one clip. None where clips differ in their parameters, or other frames would come between."""
    if len(column.clips) <= 1:
        return column
    scratch = ScratchFolder()
    writer = Mp4Writer(scratch.path / "video.mp4", column.clips[0].file.table.fps)
    frames: list[range] = []
    for clip in column.clips:
        if not writer.accepts(clip):
            return None
        first = writer.add(clip).frame
        if frames and first != frames[-1].stop:
            return None
        frames.append(range(first, first + clip.count))
    writer.close()
    clip = Clip.of(open_video(Location.parse(writer.path), scratch=scratch), frames[0].start, len(column))
    return VideoColumn(column.type, [clip], column.codec, column.depth)


def write_mp4(
    column: Column, path: Path, fps: float | Fraction, codec: Codec | None = None, *, playable: bool = False
) -> Codec:
    """Write a file for players, in which frame t is row t, at time t / fps. Returns its codec.

    Video keeps its packets where it can, and an edit list hides the frames that come along with them. Anything else is
    encoded with `codec`: by default H.264, or FFV1 for what is not 8-bit grey or colour.
    With `playable`, what a browser could not play is turned into 8-bit colour of an even size, and encoded.
    """
    if not len(column):
        raise EpisodeError(f"A video needs at least one frame, and {path} would have none.")
    if playable and not _is_playable(column):
        column, codec = _for_viewing(column), None
    video = None
    if isinstance(column, VideoColumn):
        video = _joined(column)
    if video is None and can_be_lossy(column.type):
        video = encode_video(column, codec or _LOSSY, fps)
    elif video is None:
        video = encode_video(column, codec or _EXACT, fps)
    writer = Mp4Writer(path, fps)
    first = writer.add(video.clips[0]).frame
    writer.close(range(first, first + len(video)))
    return video.codec


def _is_playable(column: Column) -> bool:
    if not isinstance(column, VideoColumn) or column.codec.variant not in _BROWSER_CODECS or column.depth:
        return False
    return stored_pixel_format(column.clips[0].file, column.clips[0].first_frame) in ("yuv420p", "yuvj420p")


def _for_viewing(column: Column) -> Column:
    """Other types than uint8 are stretched over their range. Gaps, NaN and infinities are black."""
    if not column.type.is_picture:
        raise EpisodeError(f"Expected pictures of at least 16 × 16, found rows of {column.type}. Name another column.")
    height, width = (column.type.shape or ())[:2]
    low, high = 0.0, 255.0
    if column.type.dtype != "uint8":
        finite = (np.ma.masked_invalid(np.asanyarray(block)).compressed() for block in column.blocks())
        ends = [float(end) for values in finite if len(values) for end in (values.min(), values.max())]
        low, high = min(ends, default=0), max(ends, default=0)

    def read(start: int, stop: int) -> Array:
        frames = np.ma.filled(np.asanyarray(column.read(start, stop)), 0).reshape(stop - start, height, width, -1)
        if frames.dtype != np.uint8:
            stretched = (np.nan_to_num(frames.astype(np.float32), nan=low, posinf=low, neginf=low) - low) * 255
            frames = np.rint(stretched / (high - low or 1)).clip(0, 255).astype(np.uint8)
        frames = np.broadcast_to(frames[..., :3], (*frames.shape[:3], 3))
        return np.pad(frames, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), "edge")

    return LazyColumn(ColumnType("uint8", (height + height % 2, width + width % 2, 3)), len(column), read)
