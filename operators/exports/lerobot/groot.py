"""v2.1 as GR00T reads it: two float32 vectors, cameras as video, `modality.json` and whole statistics."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...codecs.chunk import VIDEO, Codec
from ...corpus.shards.layout import LOSSLESS
from ...errors import UsageError
from ...model.columns import Array, Column, LazyColumn, as_column
from ...model.episode import EpisodeData
from ...model.patterns import rule_for
from ...model.schema import ColumnType, is_under
from ...model.vectors import side_by_side
from ..contents import Notes, dense, unique_names
from ..target import Written
from .features import IMAGE, ExportedFeature
from .modality import MODALITY_FILE
from .v2 import LeRobotV2Target

_STATE, _ACTION = "observation.state", "action"
_STATISTICS = ("mean", "std", "min", "max", "q01", "q99")
_WIDEST_PART = 1024  # A wider array is a cloud or an embedding, and no part of a robot's state.


class GrootTarget(LeRobotV2Target):
    card_tags = ("LeRobot", "GR00T")

    def prepare(self, notes: Notes) -> None:
        super().prepare(notes)
        self._film_cameras(notes)
        made = {
            "state": self._make_vector(_STATE, "observation", notes),
            "action": self._make_vector(_ACTION, "action", notes),
            "video": {name: {"original_key": key} for key, name in _group_names(self.cameras).items()},
            "annotation": {"human.task_description": {"original_key": "task_index"}},
        }
        own = self.modality or {}
        self.modality = made | own
        missing = [section for section in made if section not in own]
        if missing:
            notes.filled[MODALITY_FILE] = f"{', '.join(missing)}: an entry for each column"
        if MODALITY_FILE in notes.left_out:
            notes.left_out[f"the source's {MODALITY_FILE}"] = notes.left_out.pop(MODALITY_FILE)

    def _film_cameras(self, notes: Notes) -> None:
        for key, feature in self.features.items():
            if feature.kind != IMAGE or self.contents.must_stay_exact(feature.column, feature.type):
                continue
            asked = rule_for(feature.column, self.options.layout.images)
            if asked and asked.name == LOSSLESS:
                raise UsageError(
                    f"GR00T reads cameras only as video, so {feature.column!r} cannot be lossless. "
                    "For the least loss, use --images video:h264:0."
                )
            height, width, channels = feature.type.shape or ()
            type = ColumnType("uint8", (height + height % 2, width + width % 2, channels))
            if type != feature.type:
                notes.filled[feature.column] = "its last row or column of pixels again, as video needs an even size"
            self.features[key] = replace(feature, type=type, kind=VIDEO, codec=Codec(VIDEO).with_defaults())
            self.cameras[key] = self.features[key]
            notes.changed[feature.column] = f"encoded as {self.features[key].codec}, which is lossy"

    def _make_vector(self, key: str, top: str, notes: Notes) -> dict[str, Any]:
        """Give the export one of GR00T's vectors, and return its section of `modality.json`."""
        parts = {name: feature for name, feature in self.features.items() if _is_part(feature, top)}
        whole = [name for name, feature in parts.items() if feature.column in (top, "observation/state")]
        chosen = {name: parts[name] for name in whole} or parts
        if top == "action" and not chosen:
            raise UsageError(
                f"GR00T needs an action of 1 to {_WIDEST_PART:,} numbers, and these episodes have none. "
                "Choose another format."
            )
        columns = tuple(feature.column for feature in chosen.values())
        section: dict[str, Any] = {}
        width = 0
        for name, group in _group_names(parts).items():
            size = math.prod(parts[name].type.shape or ())
            if name in chosen:
                section[group] = {"start": width, "end": width + size}
                width += size
            elif parts[name].type.shape == (size,) and parts[name].type.numpy_dtype.kind == "f":
                section[group] = {"start": 0, "end": size, "original_key": name}
        vector = ExportedFeature(key, ColumnType("float32", (max(1, width),)), "float32", parts=columns)
        if key in whole:
            feature = self.features.pop(key)
            vector = replace(vector, names=feature.names)
            if feature.type != vector.type:
                notes.changed[feature.column] = f"it is {vector.type}, as GR00T needs, and was {feature.type}"
        elif columns:
            notes.filled[key] = f"{', '.join(columns)}, side by side as float32"
        else:
            notes.filled[key] = "one zero, as GR00T needs a state and the observations hold no vector"
            section["state"] = {"start": 0, "end": 1}
        if key in self.features:
            self._rename_feature(key, "a vector of numbers", notes)
        self.features[key] = vector
        return section

    def column(self, episode: EpisodeData, feature: ExportedFeature, notes: Notes) -> Column:
        steps = episode.num_steps
        if feature.parts is not None:
            parts = [dense(episode, name, notes).slice(0, steps) for name in feature.parts]
            joined = side_by_side(parts or [as_column(np.zeros(steps))])
            return LazyColumn(feature.type, steps, lambda a, b: np.asarray(joined.read(a, b), np.float32))
        stored = self.contents.columns[feature.column].type
        if stored is None or stored.shape == feature.type.shape:
            return super().column(episode, feature, notes)
        pictures = dense(episode, feature.column, notes, stored)
        padding = [(0, 0), *((0, size % 2) for size in (stored.shape or ())[:2]), (0, 0)]

        def padded(start: int, stop: int) -> Array:
            return np.pad(np.asarray(pictures.read(start, stop)), padding, "edge")

        return LazyColumn(feature.type, steps, padded)

    def whole_statistics(self, written: Sequence[Written]) -> dict[str, dict[str, object]]:
        """GR00T slices every figure of a vector, so a count must not be among them."""
        found = super().whole_statistics(written)
        return {key: {name: figures[name] for name in _STATISTICS} for key, figures in found.items()}


def _is_part(feature: ExportedFeature, top: str) -> bool:
    type = feature.type
    is_small = not type.is_picture and math.prod(type.shape or ()) <= _WIDEST_PART
    return is_under(feature.column, top) and feature.kind == type.dtype and type.holds_numbers and is_small


def _group_names(features: dict[str, ExportedFeature]) -> dict[str, str]:
    """By key. GR00T writes `state.NAME`, so a name has no dots."""
    names = {}
    for key in features:
        name = re.sub(r"^(observation\.images|observation|action)\.", "", key)
        names[key] = name.replace(".", "_")
    return unique_names(names)
