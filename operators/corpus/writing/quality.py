"""Measuring what a lossy codec did, by reading back what was stored."""

from __future__ import annotations

import numpy as np

from ...model.columns import Array, Column, as_column
from ...model.episode import EpisodeData
from ..comparing.distortion import Distortion
from ..files.store import CorpusFiles
from ..shards.reader import ShardReader
from .batch import Batch
from .shard_writer import StoragePlan

_SAMPLED_FRAMES = 3


class QualityMeter:
    """Samples each column's first episode in a batch. With `check`, it also decodes every frame that was encoded."""

    def __init__(self, *, check: bool) -> None:
        self._check = check
        self._samples: dict[str, tuple[str, dict[int, Array]]] = {}
        self._to_check: dict[str, list[str]] = {}

    def watch(self, episode: EpisodeData, plan: StoragePlan) -> None:
        for name in plan.others:
            column, codec = as_column(episode.columns[name]), plan.columns[name].codec
            if codec is None or codec == column.codec or not len(column):
                continue
            if self._check:
                self._to_check.setdefault(episode.key, []).append(name)
            if codec.is_lossy and name not in self._samples:
                rows = {(2 * n + 1) * len(column) // (2 * _SAMPLED_FRAMES) for n in range(_SAMPLED_FRAMES)}
                self._samples[name] = episode.key, {row: np.array(column.read(row, row + 1)) for row in sorted(rows)}

    def measure(self, store: CorpusFiles, batch: Batch) -> tuple[dict[str, Distortion], int]:
        """Each lossy column's distortion, and the number of frames checked."""
        if not self._samples and not self._to_check:
            return {}, 0
        shards = {shard.id: shard for shard in batch.shards}
        places = {row["key"]: row for row in batch.rows.select(["key", "shard", "slot"]).to_pylist()}

        def stored(key: str, name: str) -> Column:
            return ShardReader.of(store, shards[places[key]["shard"]]).column(places[key]["slot"], name)

        distortions = {}
        for name, (key, frames) in self._samples.items():
            column = stored(key, name)
            distortions[name] = Distortion()
            for row, frame in frames.items():
                distortions[name] += Distortion.between(frame, np.asarray(column.read(row, row + 1)))
        checked = 0
        for key, names in self._to_check.items():
            for name in names:
                checked += sum(map(len, stored(key, name).blocks()))
        return distortions, checked
