"""An episode's cameras, and a video of them."""

from __future__ import annotations

import math
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from ..codecs.video import VideoColumn, write_mp4
from ..codecs.video.encoder import DEFAULT_FPS
from ..errors import EpisodeError, UsageError
from ..model.columns import Array, Column, LazyColumn, as_column
from ..model.episode import EpisodeData
from ..model.roles import COLOUR, Roles
from ..model.rows import rows_for
from ..model.schema import ColumnType, is_under
from ..storage import Location
from .colours import Display

_MOST_IN_A_ROW = 3


def cameras(episode: EpisodeData) -> dict[str, Column]:
    """The columns that can be shown as pictures."""
    columns = {name: as_column(column) for name, column in episode.columns.items()}
    return {name: c for name, c in columns.items() if c.type.is_frame and c.type.holds_numbers and len(c)}


def frame_rate(dataset_metadata: dict[str, Any]) -> float | None:
    fps = dataset_metadata.get("fps")
    if isinstance(fps, int | float) and 0 < fps < math.inf:
        return fps
    return None


def save_video(episode: EpisodeData, target: Location, names: list[str], fps: float | None, roles: Roles) -> None:
    """Write an MP4 of the cameras under `names`, or of all."""
    if fps is not None and not 0 < fps < math.inf:
        raise UsageError(f"Expected a frame rate above zero, found {fps}.")
    if PurePosixPath(target.name).suffix.lower() not in ("", ".mp4"):
        raise UsageError(f"The video is an MP4 file, so expected a name ending in .mp4; found {target.name!r}.")
    found = cameras(episode)
    if not found:
        raise EpisodeError(f"Episode {episode.key!r} has no pictures to make a video of. Record it with a camera.")
    for name in names:
        if not any(is_under(camera, name) for camera in found):
            raise UsageError(f"Episode {episode.key!r} has no camera {name!r}. It has {', '.join(found)}.")
    chosen = {camera: found[camera] for name in names or found for camera in found if is_under(camera, name)}
    target.remove_attempts()
    with target.writing() as path:
        write_mp4(_tiled(chosen, roles), path, fps or DEFAULT_FPS, playable=True)


def _tiled(columns: dict[str, Column], roles: Roles) -> Column:
    """The cameras in a grid, at one height. One that ends a row early holds its last frame."""
    tiles = [(column, Display.of(name, column, roles)) for name, column in columns.items()]
    first, first_display = tiles[0]
    if len(tiles) == 1 and isinstance(first, VideoColumn) and first_display.kind == COLOUR:
        return first  # Its packets can be copied.
    height = max(display.height for _, display in tiles)
    widths = [display.width * height // display.height for _, display in tiles]
    across = len(tiles)
    if across > _MOST_IN_A_ROW:
        across = math.ceil(math.sqrt(len(tiles)))
    width = max(sum(widths[start : start + across]) for start in range(0, len(tiles), across))
    shape = (height * math.ceil(len(tiles) / across), width, 3)

    def read(start: int, stop: int) -> Array:
        frames = np.zeros((stop - start, *shape), np.uint8)
        for number, (column, display) in enumerate(tiles):
            rows = rows_for(column, np.arange(start, stop))
            rgb = display.to_rgb(np.asanyarray(column.read(int(rows[0]), int(rows[-1]) + 1)))[rows - rows[0]]
            if display.height != height:
                rgb = rgb.take(np.arange(height) * display.height // height, 1)
                rgb = rgb.take(np.arange(widths[number]) * display.width // widths[number], 2)
            top = number // across * height
            left = sum(widths[number - number % across : number])
            frames[:, top : top + height, left : left + widths[number]] = rgb
        return frames

    return LazyColumn(ColumnType("uint8", shape), max(map(len, columns.values())), read)
