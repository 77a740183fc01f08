"""The rules that only show across episodes."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from ..model.columns import Array
from ..model.rows import groups
from ..model.schema import ColumnType
from ..units import counted
from .finding import Finding
from .scan import EpisodeScan

_FEWEST_STEPS = 20  # Before a column counts as constant or copied.
_FEWEST_EPISODES = 5
_CALIBRATION = re.compile("intrinsic|extrinsic|calib", re.IGNORECASE)  # Meant to stay, and to be shared.
_LENGTH_RATIO = 8
_FENCE = 3  # Interquartile ranges of the logarithm.


@dataclass
class _ColumnTally:
    """One column of one dataset, over some of its episodes."""

    steps: int = 0
    digest: int = 0  # A sum, so that episodes may come in any order.
    values: set[int | None] = field(default_factory=set)  # At most two, which prove that it varies.

    def merge(self, other: _ColumnTally) -> None:
        self.steps += other.steps
        self.digest = (self.digest + other.digest) % 2**64
        if len(self.values) < 2:
            self.values |= other.values

    @property
    def is_constant(self) -> bool:
        return len(self.values) == 1 and None not in self.values


class Census:
    """What is known of the episodes scanned so far. It keeps 24 bytes for each."""

    def __init__(self) -> None:
        self.episodes: Counter[str] = Counter()  # By dataset.
        self._columns: dict[tuple[str, str], _ColumnTally] = defaultdict(_ColumnTally)
        self._types: dict[tuple[str, str], ColumnType] = {}
        self._digests = bytearray()  # Each followed by its episode's place.

    def add(self, place: int, dataset: str, steps: int, scan: EpisodeScan) -> None:
        self.episodes[dataset] += 1
        for name, column in scan.columns.items():
            self._types[dataset, name] = column.type
            # The place is mixed in, so that two columns match only if they do so episode by episode.
            self._columns[dataset, name].merge(_ColumnTally(steps, column.digest * (2 * place + 1), {column.constant}))
        if scan.digest:
            self._digests += scan.digest + place.to_bytes(8, "little")

    def merge(self, other: Census) -> None:
        for key, tally in other._columns.items():
            self._columns[key].merge(tally)
        self.episodes += other.episodes
        self._types |= other._types
        self._digests += other._digests

    def column_findings(self) -> Iterator[Finding]:
        originals: dict[tuple[str, tuple[int, ...] | None, int], str] = {}
        for (dataset, name), tally in sorted(self._columns.items()):
            if tally.steps < _FEWEST_STEPS or _CALIBRATION.search(name):
                continue
            everywhere = f"on all {counted(tally.steps, 'step')}"
            if tally.is_constant:
                yield Finding("constant-column", f"{name} has one value {everywhere}", dataset, column=name)
                continue
            first = originals.setdefault((dataset, self._types[dataset, name].shape, tally.digest), name)
            if first != name:
                yield Finding("duplicate-column", f"{name} equals {first} {everywhere}", dataset, column=name)

    def duplicate_episodes(self, episodes: pa.Table) -> Iterator[Finding]:
        """Names the later copies only, so that deleting them keeps one."""
        records = np.frombuffer(self._digests, "<u8").reshape(-1, 3)
        records = records[np.argsort(records[:, 2])]
        _, firsts, groups = np.unique(records[:, :2], axis=0, return_index=True, return_inverse=True)
        places, originals = records[:, 2], records[firsts[groups.ravel()], 2]
        for place, original in np.stack([places, originals], 1)[places != originals].tolist():
            id = episodes["id"][original].as_py()
            message = f"has the same observations and actions as {id}"
            yield replace(_about(episodes, place, "duplicate-episode", message), original=id)


def extreme_lengths(episodes: pa.Table) -> Iterator[Finding]:
    if not len(episodes):
        return
    lengths = episodes["num_steps"].to_numpy()
    datasets = episodes["dataset"].combine_chunks().dictionary_encode().indices.to_numpy()
    for _, places in groups(datasets):
        median = np.median(lengths[places])
        for place in places[_is_extreme(lengths[places])].tolist():
            message = f"has {counted(int(lengths[place]), 'step')}, where the median is {median:,.0f}"
            yield _about(episodes, place, "extreme-length", message)


def _is_extreme(lengths: Array) -> Array:
    """Far from the median, and also far outside the spread, which is wide in some environments."""
    if len(lengths) < _FEWEST_EPISODES:
        return np.asarray(lengths == 0)
    logs = np.log(np.maximum(lengths, 1))
    low, median, high = np.percentile(logs, [25, 50, 75])
    is_outside = (logs < low - _FENCE * (high - low)) | (logs > high + _FENCE * (high - low))
    return np.asarray((lengths == 0) | (is_outside & (abs(logs - median) >= np.log(_LENGTH_RATIO))))


def _about(episodes: pa.Table, place: int, rule: str, message: str) -> Finding:
    return Finding(rule, message, episodes["dataset"][place].as_py(), episodes["id"][place].as_py())
