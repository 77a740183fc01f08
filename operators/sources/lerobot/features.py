"""From LeRobot's features to columns."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from ...codecs.chunk import Bytes
from ...codecs.pictures import picture_column
from ...codecs.video import DepthScale, VideoColumn, VideoFile
from ...containers.documents import lookup
from ...containers.parquet.arrow import binary_rows, is_list
from ...containers.parquet.rows import ParquetRows
from ...errors import SourceError, bad_content
from ...model.columns import Array, Column, ColumnLike
from ...model.schema import MAX_ROW_BYTES, is_under
from ...storage import Location
from ...storage.lfs import refuse_lfs_pointer
from .meta import MetaRow

INDICES = ("index", "episode_index", "frame_index", "task_index")
_FLAGS = {"next.done": "terminated", "next.truncated": "truncated"}
_DEPTH_DTYPES = {"mm": "uint16", "m": "float32"}
_DEPTH_DEFAULTS = {"video.depth_min": 0.01, "video.depth_max": 10.0, "video.shift": 3.5}


def column_names(keys: Collection[str], pictures: Collection[str], *, actions_as_info: bool = False) -> dict[str, str]:
    """The column of each feature that has one. `actions_as_info` leaves the parts of `actions` under `info/`."""
    heads = {key.partition(".")[0] for key in keys}
    reward = "reward"
    if "next.reward" in keys:
        reward = "next.reward"

    def name_of(key: str) -> str:
        path = key.replace(".", "/")
        if key == reward or key in _FLAGS:
            return _FLAGS.get(key, "reward")
        if any(key.startswith(f"{other}.") for other in keys):
            return f"info/{key}"
        head = key.partition(".")[0]
        if head in ("observation", "action"):
            return path
        if head == "actions" and "action" not in heads and not actions_as_info:
            return "action" + path.removeprefix("actions")
        if "observation" not in heads and (key == "state" or key in pictures):
            return f"observation/{path}"
        return f"info/{path}"

    names = {key: name_of(key) for key in keys if key not in INDICES}
    owners: dict[str, str] = {}
    for key, name in names.items():
        if owners.setdefault(name, key) != key:
            raise SourceError(f"The features {owners[name]!r} and {key!r} would both become {name!r}. Rename one.")
    return names


def has_actions_as_info(stored_features: object) -> bool:
    """Whether a converted dataset's metadata says that parts of `actions` went under `info/`."""
    if not isinstance(stored_features, dict) or "actions" in stored_features:
        return False
    columns = [str(lookup(feature, "column")) for feature in stored_features.values()]
    has_action = any(is_under(column, "action") for column in columns)
    return not has_action and any(column.startswith("info/actions/") for column in columns)


def plain_column(rows: ParquetRows, path: tuple[str, ...], feature: MetaRow) -> tuple[ColumnLike, str]:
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


def image_column(rows: ParquetRows, key: str, root: Location) -> Column:
    """Picture files that lie inside the rows, or else in the dataset's folder."""

    def beside(row: int) -> bytes:
        name = None
        if (key, "path") in rows.types:
            name = rows.arrow((key, "path"), row, row + 1)[0].as_py()
        if not isinstance(name, str):
            raise bad_content(rows.where(row), f"row {row} of {key!r} has neither a picture nor a path")
        content = (root / name).read(0, MAX_ROW_BYTES)
        refuse_lfs_pointer(root / name, content)
        return content

    def fetch(start: int, stop: int) -> Sequence[Bytes]:
        files: list[Bytes] = []
        for row, file in enumerate(binary_rows(rows.arrow((key, "bytes"), start, stop)), start):
            if file is None:
                files.append(beside(row))
            else:
                files.append(file)
        return files

    return picture_column(len(rows), fetch, channel_axis=True)


def video_column(file: VideoFile, frames: Array, key: str, settings: MetaRow) -> VideoColumn:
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
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        return bool(np.ma.filled(np.asanyarray(column), 0).any())
    return None
