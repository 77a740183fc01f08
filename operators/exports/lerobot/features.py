"""From columns to LeRobot's features."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import imagecodecs
import numpy as np
import pyarrow as pa

from ...codecs.chunk import VIDEO, Codec, can_be_lossy
from ...codecs.pictures import picture_files
from ...codecs.video import DepthScale
from ...corpus.shards.layout import LOSSLESS
from ...errors import UsageError
from ...model.columns import Array, Column
from ...model.patterns import rule_for
from ...model.schema import TEXT, ColumnType
from ...sources.lerobot.texts import TASK_COLUMN
from ..contents import Contents, Notes, cast_hint, unique_names
from .language import LANGUAGE, messages

# What LeRobot adds to every row.
COUNTERS = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}
TIME_COLUMN = "info/timestamp"
IMAGE = "image"

_KEYS = {
    "observation": "observation.state",
    TIME_COLUMN: "recorded_timestamp",
    "reward": "next.reward",
    "terminated": "next.done",
    "truncated": "next.truncated",
}
_DEPTH_UNITS = {"uint16": "mm", "float32": "m"}
_MOST_AXES = 5
_WIDEST_NUMBER_BYTES = 8
_IMAGE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


@dataclass(frozen=True)
class ExportedFeature:
    """How one column is exported."""

    column: str
    type: ColumnType
    kind: str  # IMAGE, VIDEO, LANGUAGE, or a dtype.
    codec: Codec | None = None  # For video. Packets that have it are copied.
    depth: DepthScale | None = None
    names: object = None
    parts: tuple[str, ...] | None = None  # For a vector that the export makes, the columns that it joins.

    @property
    def is_depth(self) -> bool:
        return self.kind in (IMAGE, VIDEO) and self.type.dtype in _DEPTH_UNITS

    def describe(self, fps: int, pixel_format: str = "yuv420p") -> dict[str, object]:
        """Its entry in `info.json`."""
        shape = list(self.type.shape or (1,))
        if self.kind not in (IMAGE, VIDEO):
            return {"dtype": self.kind, "shape": shape, "names": self.names}
        info: dict[str, object] = {}
        if self.is_depth:
            info = {"is_depth_map": True, "depth_unit": _DEPTH_UNITS[self.type.dtype]}
        if self.codec:
            info |= {"video.height": shape[0], "video.width": shape[1], "video.channels": shape[2]}
            info |= {"video.codec": self.codec.variant, "video.pix_fmt": pixel_format, "video.fps": fps}
            info |= {"video.is_depth_map": self.is_depth, "has_audio": False}
        if self.depth:
            info |= {"video.pix_fmt": "gray12le", "video.depth_min": self.depth.near, "video.depth_max": self.depth.far}
            info |= {"video.shift": self.depth.shift, "video.use_log": self.depth.log}
        described: dict[str, object] = {"dtype": self.kind, "shape": shape, "names": ["height", "width", "channels"]}
        if info:
            described["info"] = info
        return described

    def to_arrow(self, key: str, column: Column, start: int, stop: int) -> tuple[pa.Array, Array | None]:
        """Rows as LeRobot stores them; and as numbers for the statistics, unless they are pictures or text."""
        if self.kind == IMAGE:
            return pa.array([{"bytes": file} for file in _picture_files(column, start, stop)], _IMAGE_TYPE), None
        rows = np.asarray(column.read(start, stop))
        if self.kind == LANGUAGE:
            return messages(key, rows), None
        if self.type.dtype == TEXT:
            return pa.array(rows.tolist(), pa.string()), None  # From NumPy, Arrow would end a text at its first NUL.
        return nested_lists(rows), rows


@dataclass(frozen=True)
class SourceFeature:
    """What a LeRobot source declared about a column."""

    key: str
    declared: Mapping[str, Any]

    def describes(self, type: ColumnType) -> bool:
        """Whether each entry of a row still means what it did, so that names and slices hold."""
        return not self.declared.get("rewritten") and self.declared.get("shape") == list(type.shape or (1,))


def source_features(metadata: Mapping[str, Any]) -> dict[str, SourceFeature]:
    """By their columns' present names. It is empty for a dataset that did not come from LeRobot."""
    features = metadata.get("features")
    if "codebase_version" not in metadata or not isinstance(features, dict):
        return {}
    found = {}
    for key, declared in features.items():
        if key not in COUNTERS and isinstance(declared, dict):
            column = declared.get("renamed_to", declared.get("column"))
            if column:
                found[column] = SourceFeature(key, declared)
    return found


def nested_lists(rows: Array) -> pa.Array:
    """Rows of numbers for Parquet. A scalar, or a vector of one, is stored as a scalar."""
    array = pa.array(rows.reshape(-1))
    if rows.shape[1:] == (1,):
        return array
    if rows.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(array, rows.shape[1])
    for size in reversed(rows.shape[1:]):
        array = pa.ListArray.from_arrays(pa.array(np.arange(0, len(array) + 1, size, dtype=np.int32)), array)
    return array


def _picture_files(column: Column, start: int, stop: int) -> list[bytes]:
    if column.type.dtype in _DEPTH_UNITS:
        frames = np.ascontiguousarray(column.read(start, stop))
        return [bytes(imagecodecs.tiff_encode(frame[..., 0], compression="deflate")) for frame in frames]
    return picture_files(column, start, stop)


def choose_features(
    contents: Contents, images: dict[str, Codec], notes: Notes, *, has_depth: bool
) -> dict[str, ExportedFeature]:
    """Each column's feature by its key. What came from LeRobot gets its old key and names back."""
    datasets = [source_features(record.metadata) for record in contents.records.values()]
    features, keys = {}, {}
    for name, type in contents.arrays(notes, text=True).items():
        if name == TASK_COLUMN and type == ColumnType(TEXT, ()):
            continue
        if not _has_place_for(type):
            notes.left_out[name] = f"the format has no place for {type}"
            continue
        keys[name], names = _key_and_names(name, type, [dataset.get(name) for dataset in datasets])
        features[name] = _feature(contents, name, type, rule_for(name, images), has_depth, names)
        if type.shape == (1,):
            notes.changed[name] = "a vector of one is stored as a scalar"
        elif type.is_picture and features[name].kind not in (IMAGE, VIDEO):
            why = f"LeRobot's cameras are uint8 with 3 channels, and it is {type}"
            notes.changed[name] = f"a plain array: {why}{cast_hint(name, type)}"
    tasks = contents.columns.get(TASK_COLUMN)
    if tasks and tasks.type == ColumnType(TEXT, ()):
        notes.left_out.pop(TASK_COLUMN, None)  # Episodes without it have their instruction.
    return {key: features[name] for name, key in unique_names(keys, taken=COUNTERS).items()}


def _has_place_for(type: ColumnType) -> bool:
    shape = type.shape or ()
    if type.dtype == TEXT:
        return not shape
    is_plain_number = type.holds_numbers and type.numpy_dtype.itemsize <= _WIDEST_NUMBER_BYTES
    return is_plain_number and len(shape) <= _MOST_AXES and 0 not in shape


def _key_and_names(name: str, type: ColumnType, origins: list[SourceFeature | None]) -> tuple[str, object]:
    """Those that the column had in its sources, as far as all of them agree and they still hold."""
    key, names = _key(name, type), None
    known = [origin for origin in origins if origin]
    if len(known) == len(origins):
        first = known[0]
        if all(origin.key == first.key and "renamed_to" not in origin.declared for origin in known):
            key = first.key
        names = first.declared.get("names")
        if not all(origin.describes(type) and origin.declared.get("names") == names for origin in known):
            names = None
    return key, names


def _key(name: str, type: ColumnType) -> str:
    if name == "observation" and type.is_picture:
        return "observation.image"
    if name in _KEYS:
        return _KEYS[name]
    dotted = name.removeprefix("info/").replace("/", ".")
    return re.sub(r"[^\w.-]", "_", dotted).lstrip(".") or "_"


def _feature(
    contents: Contents, name: str, type: ColumnType, asked: Codec | None, has_depth: bool, names: object
) -> ExportedFeature:
    if asked and asked.name not in (LOSSLESS, VIDEO):
        raise UsageError(f"LeRobot takes --images lossless or video[:CODEC[:CRF]]; found {asked}.")
    shape, facts = type.shape or (), contents.columns[name]
    is_colour = (
        type.dtype == "uint8" and len(shape) == 3 and shape[2] == 3 and (type.is_picture or facts.is_encoded_as(VIDEO))
    )
    is_depth = (
        has_depth
        and type.dtype in _DEPTH_UNITS
        and type.is_picture
        and shape[2:] == (1,)
        and contents.is_depth(name, type)
    )
    if type.dtype == TEXT:
        return ExportedFeature(name, type, "string", names=names)
    if not (is_colour or is_depth):
        return ExportedFeature(name, type, type.dtype, names=names)
    stored = {(storage.codec.variant, storage.depth) for storage in facts.storages if storage.codec}
    if facts.is_encoded_as(VIDEO) and len(stored) == 1:
        variant, depth = stored.pop()
        codec = Codec(VIDEO, None, variant)
        is_wanted = asked is None or (asked.name == VIDEO and (is_depth or codec.satisfies(asked)))
        if is_wanted and variant != "ffv1" and is_depth == bool(depth):
            return ExportedFeature(name, type, VIDEO, codec, depth)
    if asked and asked.name == VIDEO and can_be_lossy(type) and not contents.must_stay_exact(name, type):
        if asked.variant == "ffv1" or shape[0] % 2 or shape[1] % 2:
            raise UsageError(f"LeRobot's video is yuv420p of an even size; {name!r} is {type}, asked as {asked}.")
        return ExportedFeature(name, type, VIDEO, asked.with_defaults())
    return ExportedFeature(name, type, IMAGE)
