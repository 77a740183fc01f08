"""From columns to LeRobot's features."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import imagecodecs
import numpy as np
import pyarrow as pa

from ...codecs.chunk import VIDEO, Codec, can_be_lossy
from ...codecs.encoded import EncodedColumn
from ...codecs.video import DepthScale, VideoColumn
from ...columns import Array, Column
from ...corpus.layout import LOSSLESS, rule_for
from ...errors import UsageError
from ...schema import TEXT, ColumnType, must_stay_exact
from ..contents import ColumnFacts, Contents, Notes, cast_hint, unique_names

# What LeRobot adds to every row.
COUNTERS = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}
TASK_COLUMN, TIME_COLUMN = "info/task", "info/timestamp"
IMAGE = "image"

_KEYS = {"reward": "next.reward", "terminated": "next.done", "truncated": "next.truncated"}
_DEPTH_UNITS = {"uint16": "mm", "float32": "m"}
_MOST_AXES = 5
_IMAGE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


@dataclass(frozen=True)
class Feature:
    column: str
    type: ColumnType
    kind: str  # IMAGE, VIDEO, or a dtype.
    codec: Codec | None = None  # For video. Packets that have it are copied.
    depth: DepthScale | None = None
    names: Any = None

    @property
    def is_depth(self) -> bool:
        return self.kind in (IMAGE, VIDEO) and self.type.dtype in _DEPTH_UNITS

    def describe(self, fps: int) -> dict[str, Any]:
        shape = list(self.type.shape or (1,))
        if self.kind not in (IMAGE, VIDEO):
            return {"dtype": self.kind, "shape": shape, "names": self.names}
        info: dict[str, Any] = (
            {"is_depth_map": True, "depth_unit": _DEPTH_UNITS[self.type.dtype]} if self.is_depth else {}
        )
        if self.codec:
            video = dict(zip(("height", "width", "channels"), shape, strict=True))
            video |= {"codec": self.codec.variant, "pix_fmt": "gray12le" if self.depth else "yuv420p", "fps": fps}  # type: ignore[dict-item]
            info |= {f"video.{key}": value for key, value in video.items()}
            info |= {"video.is_depth_map": self.is_depth, "has_audio": False}
        if scale := self.depth:
            info |= {"video.depth_min": scale.near, "video.depth_max": scale.far, "video.shift": scale.shift}
            info["video.use_log"] = scale.log
        return {
            "dtype": self.kind,
            "shape": shape,
            "names": ["height", "width", "channels"],
            **({"info": info} if info else {}),
        }

    def to_arrow(self, column: Column, start: int, stop: int) -> tuple[pa.Array, Array | None]:
        """Rows as LeRobot stores them; and as numbers for the statistics, unless they are pictures or text."""
        if self.kind == IMAGE:
            return pa.array([{"bytes": file} for file in _picture_files(column, start, stop)], _IMAGE_TYPE), None
        rows = np.asarray(column.read(start, stop))
        return nested_lists(rows), None if self.type.dtype == TEXT else rows


def nested_lists(rows: Array) -> pa.Array:
    """A scalar, or a vector of one, is stored as a scalar."""
    array = pa.array(rows.reshape(-1))
    if rows.ndim == 2:
        return array if rows.shape[1] == 1 else pa.FixedSizeListArray.from_arrays(array, rows.shape[1])
    for size in rows.shape[:0:-1]:
        array = pa.ListArray.from_arrays(pa.array(np.arange(0, len(array) + 1, size, dtype=np.int32)), array)
    return array


def _picture_files(column: Column, start: int, stop: int) -> list[bytes]:
    if isinstance(column, EncodedColumn) and column.codec.name == "jpeg" and not column.codec.bgr:
        return list(map(bytes, column.chunks(start, stop)))
    frames = np.ascontiguousarray(column.read(start, stop))
    if column.type.dtype in _DEPTH_UNITS:
        return [bytes(imagecodecs.tiff_encode(frame[..., 0], compression="deflate")) for frame in frames]
    return [bytes(imagecodecs.png_encode(frame, level=1)) for frame in frames]


def choose_features(
    contents: Contents, images: dict[str, Codec], notes: Notes, *, has_depth: bool
) -> dict[str, Feature]:
    """Each column's feature by its key. What came from LeRobot gets its old key and names back."""
    declared = contents.metadata.get("features") if contents.formats == {"lerobot"} else None
    old = {feature.get("column"): (key, feature) for key, feature in (declared or {}).items() if key not in COUNTERS}
    features, keys = {}, {}
    for name, type in contents.arrays(notes, text=True).items():
        shape = type.shape or ()
        if len(shape) > (0 if type.dtype == TEXT else _MOST_AXES) or 0 in shape:
            notes.left_out[name] = f"the format has no place for {type}"
        elif name != TASK_COLUMN or type.dtype != TEXT:
            key, before = old.get(name) or (_key(name, type), {})
            names = before.get("names") if list(before.get("shape") or ()) == list(shape or (1,)) else None
            features[name] = _feature(name, type, contents.columns[name], rule_for(name, images), has_depth, names)
            keys[name] = key
            if shape == (1,):
                notes.changed[name] = "a vector of one is stored as a scalar"
            elif type.is_picture and features[name].kind not in (IMAGE, VIDEO):
                why = f"LeRobot's cameras are uint8 with 3 channels, and it is {type}"
                notes.changed[name] = f"a plain array: {why}{cast_hint(name, type)}"
    return {key: features[name] for name, key in unique_names(keys, taken=COUNTERS).items()}


def _key(name: str, type: ColumnType) -> str:
    if name == "observation":
        return "observation.image" if type.is_picture else "observation.state"
    if name == TIME_COLUMN:
        return "recorded_timestamp"
    return (
        _KEYS.get(name)
        or "".join(
            c if c.isalnum() or c in "._-" else "_" for c in name.removeprefix("info/").replace("/", ".")
        ).lstrip(".")
        or "_"
    )


def _feature(
    name: str, type: ColumnType, facts: ColumnFacts, asked: Codec | None, has_depth: bool, names: Any
) -> Feature:
    if asked and asked.name not in (LOSSLESS, VIDEO):
        raise UsageError(f"LeRobot takes --images lossless or video[:CODEC[:CRF]]; found {asked}.")
    shape = type.shape or ()
    is_colour = (
        type.dtype == "uint8" and len(shape) == 3 and shape[2] == 3 and (type.is_picture or facts.is_encoded_as(VIDEO))
    )
    is_depth = (
        has_depth and type.dtype in _DEPTH_UNITS and type.is_picture and shape[2:] == (1,) and must_stay_exact(name)
    )
    if not (is_colour or is_depth):
        return Feature(name, type, "string" if type.dtype == TEXT else type.dtype, names=names)
    stored = {(storage.codec.variant if storage.codec else None, storage.depth) for storage in facts.storages}
    variant, depth = next(iter(stored))
    if facts.is_encoded_as(VIDEO) and len(stored) == 1 and variant != "ffv1" and is_depth == bool(depth):
        codec = Codec(VIDEO, None, variant)
        if asked is None or (asked.name == VIDEO and (is_depth or codec.satisfies(asked))):
            return Feature(name, type, VIDEO, codec, depth)
    if asked and asked.name == VIDEO and can_be_lossy(type) and not must_stay_exact(name):
        if asked.variant == "ffv1" or shape[0] % 2 or shape[1] % 2:
            raise UsageError(f"LeRobot's video is yuv420p of an even size; {name!r} is {type}, asked as {asked}.")
        return Feature(name, type, VIDEO, asked.with_defaults())
    return Feature(name, type, IMAGE)


def must_encode(feature: Feature, column: Column) -> bool:
    return not (isinstance(column, VideoColumn) and feature.codec and column.codec.satisfies(feature.codec))
