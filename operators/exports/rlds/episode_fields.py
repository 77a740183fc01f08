"""What a record holds beside its steps: the episode's metadata, id, seed and success."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...model.columns import Array
from ...model.schema import TEXT, ColumnType
from ..contents import Contents, Notes
from .features import NUMBERS, RAW, STEPS, RldsFeature, fits_float32

_GROUP = "episode_metadata"
_PLACE_IN_SOURCE = ("split", "shard", "record")
_ROW_COLUMNS = ("dataset", "key", "metadata", "seed", "success")


class EpisodeFields:
    """The fields that every episode has, with one type. Those that came from RLDS keep their keys."""

    def __init__(self, contents: Contents, notes: Notes) -> None:
        self._contents = contents
        self._is_from_rlds = contents.formats == {"rlds"}
        self._names = {id: contents.selection.index.datasets[id].name for id in contents.records}
        counts: Counter[str] = Counter()
        types: dict[str, set[ColumnType | None]] = {}
        large: set[str] = set()
        for rows in contents.selection.row_blocks():
            large.update(rows["shard_metadata"].combine_chunks().flatten().unique().to_pylist())
            for row in rows.select(_ROW_COLUMNS).to_pylist():
                for key, value in self._values(row).items():
                    counts[key] += 1
                    types.setdefault(key, set()).add(self._type(value))
        groups = {STEPS} | {key[:at] for key in types for at, letter in enumerate(key) if letter == "/"}
        self.features: dict[str, RldsFeature] = {}
        for key, found in sorted(types.items()):
            feature = _common_feature(found)
            if feature and counts[key] == len(contents) and key not in groups and key.partition("/")[0] != STEPS:
                self.features[key] = feature
        lost = sorted(large | (types.keys() - self.features.keys()))
        if lost:
            notes.left_out["episode metadata"] = (
                f"{', '.join(lost)}: a field must be a short text or a number of the same kind in every episode"
            )

    def of(self, places: range) -> list[dict[str, Array]]:
        """Each episode's fields, as columns of one row."""
        rows = self._contents.selection.take(slice(places.start, places.stop)).rows().select(_ROW_COLUMNS)
        return [
            {key: np.array([values[key]], feature.type.numpy_dtype) for key, feature in self.features.items()}
            for values in map(self._values, rows.to_pylist())
        ]

    def _values(self, row: Mapping[str, Any]) -> dict[str, Any]:
        metadata = json.loads(row["metadata"] or "{}")
        if self._is_from_rlds:
            values = {key: value for key, value in metadata.items() if key not in _PLACE_IN_SOURCE}
        else:
            values = {f"{_GROUP}/{key.replace('/', '_') or '_'}": value for key, value in metadata.items()}
            values.setdefault(f"{_GROUP}/episode_id", f"{self._names[row['dataset']]}/{row['key']}")
        if row["seed"] is not None:
            values[f"{_GROUP}/seed"] = np.uint64(row["seed"])
        if row["success"] is not None and "success" in values:
            values["success"] = row["success"]
        elif row["success"] is not None:
            values[f"{_GROUP}/success"] = row["success"]
        return values

    def _type(self, value: object) -> ColumnType | None:
        """Trainers repeat an episode's fields for each step, which works only for scalars."""
        if isinstance(value, str):
            return ColumnType(TEXT, ())
        if isinstance(value, list) and not self._is_from_rlds:
            return None
        try:
            array = np.asarray(value)
        except ValueError:  # Its lists differ in length.
            return None
        if array.dtype.kind not in "biuf" or not array.size:
            return None
        if array.dtype.kind == "f" and fits_float32(array):
            return ColumnType("float32", array.shape)
        return ColumnType.of(array.dtype, array.shape)


def _common_feature(found: set[ColumnType | None]) -> RldsFeature | None:
    types = {type for type in found if type}
    dtypes = {type.dtype for type in types}
    if types != found or len({type.shape for type in types}) > 1:
        return None
    type = types.pop()
    if dtypes == {type.dtype} and type.dtype != "float64":
        return RldsFeature(type, NUMBERS)
    if dtypes <= {"float32", "float64", "int64"}:
        return RldsFeature(ColumnType("float64", type.shape), RAW)
    return None
