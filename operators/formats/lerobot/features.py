"""From LeRobot's features to columns."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...codecs.chunk import Bytes
from ...codecs.pictures import picture_column
from ...codecs.video import DepthScale, VideoColumn, VideoFile
from ...columns import Array, Column, ColumnLike
from ...errors import SourceError
from ...schema import MAX_ROW_BYTES
from ...storage import Location
from ...storage.lfs import refuse_lfs_pointer
from ..arrow import binary_rows, is_list
from ..parquet_rows import Rows

INDICES = ("index", "episode_index", "frame_index", "task_index")
_FLAGS = {"next.done": "terminated", "next.truncated": "truncated"}
_DEPTH_DTYPES = {"mm": "uint16", "m": "float32"}
_DEPTH_DEFAULTS = {"video.depth_min": 0.01, "video.depth_max": 10.0, "video.shift": 3.5}
_SLACK = 1e-3  # Of a frame period, for times that were summed or stored as float32.


def column_names(keys: Collection[str], pictures: Collection[str]) -> dict[str, str]:
    """The column of each feature that has one."""
    heads = {key.partition(".")[0] for key in keys}
    reward = "next.reward" if "next.reward" in keys else "reward"

    def name_of(key: str) -> str:
        path = key.replace(".", "/")
        if key == reward or key in _FLAGS:
            return _FLAGS.get(key, "reward")
        if key == "actions" and "action" not in heads:
            return "action"
        if any(key.startswith(f"{other}.") for other in keys):
            return f"info/{key}"
        if key.partition(".")[0] in ("observation", "action"):
            return path
        is_observed = "observation" not in heads and (key == "state" or key in pictures)
        return f"observation/{path}" if is_observed else f"info/{path}"

    names = {key: name_of(key) for key in keys if key not in INDICES}
    owners: dict[str, str] = {}
    for key, name in names.items():
        if owners.setdefault(name, key) != key:
            raise SourceError(f"The features {owners[name]!r} and {key!r} would both become {name!r}. Rename one.")
    return names


def plain_column(rows: Rows, path: tuple[str, ...], feature: dict[str, Any]) -> tuple[ColumnLike, str]:
    """A field of numbers or text, and how its values changed."""
    item = rows.types[path]
    while is_list(item):
        item = item.value_type
    if pa.types.is_nested(item):
        texts = [json.dumps(row, default=str, ensure_ascii=False) for row in rows.arrow(path).to_pylist()]
        return np.array(texts, str), "each row as JSON text"
    column = rows.column(path)
    if isinstance(column, Column):
        return column, ""
    if column.shape[1:] == (1,) and feature.get("shape") in ([1], None):
        column = column[:, 0]
    if path[0] in _FLAGS and column.dtype.kind in "iuf":
        return column != 0, "true where not zero"
    return column, ""


def image_column(rows: Rows, key: str, root: Location) -> Column:
    def beside(row: int) -> bytes:
        name = rows.arrow((key, "path"), row, row + 1)[0].as_py() if (key, "path") in rows.types else None
        if not isinstance(name, str):
            raise SourceError(f"In {rows.where(row)}, row {row} of {key!r} has neither a picture nor a path.")
        content = (root / name).read(0, MAX_ROW_BYTES)
        refuse_lfs_pointer(root / name, content)
        return content

    def fetch(start: int, stop: int) -> Sequence[Bytes]:
        files = binary_rows(rows.arrow((key, "bytes"), start, stop))
        return [beside(row) if file is None else file for row, file in enumerate(files, start)]

    return picture_column(len(rows), fetch, channel_axis=True)


def matching_frames(file: VideoFile, span: range, offsets: Array, start: float, fps: float) -> tuple[Array, bool]:
    """The frame of each row, and whether some had to be matched by their timestamps.

    `span` holds the frames that may be the episode's, and `offsets` each row's seconds after `start`.
    """
    times, period, steps = file.table.times[span.start : span.stop], 1 / fps, len(offsets)
    first = int(np.searchsorted(times, start - period / 2, "right"))
    count = int(np.searchsorted(times, start + (steps - 0.5) * period)) - first
    if count == steps:
        return span.start + first + np.arange(steps), False
    wanted, row = start + offsets, 0
    if len(times):
        nearest = np.searchsorted((times[1:] + times[:-1]) / 2, wanted)
        # A video that ends one frame early is short: its last frame must not stand in for the missing one.
        found = (abs(times[nearest] - wanted) <= period * (1 + _SLACK)) & (wanted < times[-1] + period * 0.9)
        if found.all():
            return span.start + nearest, True
        row = int(found.argmin())
    raise SourceError(
        f"The video {file.name} has {count:,} frames for the episode's {steps:,} rows, and none near row {row:,} "
        f"(at {wanted[row]:.3f} s). It is shorter than its rows or has a hole: restore it, or skip the episode."
    )


def video_column(file: VideoFile, frames: Array, key: str, settings: dict[str, Any]) -> VideoColumn:
    if not (settings.get("is_depth_map") or settings.get("video.is_depth_map")):
        return VideoColumn.of([(file, frames)])
    unit = settings.get("depth_unit", "mm")
    near, far, shift = (settings.get(name, default) for name, default in _DEPTH_DEFAULTS.items())
    log = bool(settings.get("video.use_log", True))
    are_numbers = all(type(value) in (int, float) and abs(value) < 1e9 for value in (near, far, shift))
    if str(unit) not in _DEPTH_DTYPES or not are_numbers or near >= far or (log and near + shift <= 0):
        raise SourceError(
            f"The depth camera {key!r} should have the unit mm or m and a rising range; found {unit!r}, "
            f"{near!r} to {far!r}, shifted by {shift!r}. Correct meta/info.json."
        )
    scale = DepthScale(float(near), float(far), float(shift), log)
    return VideoColumn.of([(file, frames)], _DEPTH_DTYPES[unit], (1,), scale)


def any_true(column: ColumnLike | None) -> bool | None:
    is_flags = isinstance(column, np.ndarray) and column.dtype.kind in "biuf"
    return bool(np.ma.filled(np.asanyarray(column), 0).any()) if is_flags else None
