"""Finding episodes that are nearly the same, from a short sketch of each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from ..corpus.reading.episode import Episode, episode_data
from ..model.columns import Array, Column, as_column
from ..model.patterns import matches

DEFAULT_COLUMNS = ("action", "observation")
_MOMENTS = 32  # At which a column is sampled, from its first row to its last.
_WIDTH = 64  # Of a column's sketch.
_EPISODES_AT_ONCE = 1024

SketchKind: TypeAlias = tuple[tuple[str, tuple[int, ...] | None], ...]  # Only episodes of one kind are compared.


@dataclass(frozen=True)
class EpisodeSketch:
    kind: SketchKind
    points: Array  # Columns × `_WIDTH`. Distances between these are about those between the sampled rows.
    motion: Array  # For each column, the squared distance of those rows from their own mean.


def sketch(episode: Episode, patterns: Sequence[str]) -> EpisodeSketch | None:
    """Of the numeric columns that match, pictures aside. None if there are no such rows."""
    columns = {}
    for name, values in sorted(episode_data(episode).columns.items()):
        column = as_column(values)
        is_usable = len(column) and column.type.row_bytes and column.type.is_numeric and not column.type.is_frame
        if is_usable and any(matches(name, pattern) for pattern in patterns):
            columns[name] = column
    if not columns:
        return None
    samples = [_sampled(column) for column in columns.values()]
    return EpisodeSketch(
        tuple((name, column.type.shape) for name, column in columns.items()),
        np.stack([rows.ravel() @ _projection(rows.size) for rows in samples]).astype(np.float32),
        np.array([np.square(rows - rows.mean(axis=0)).sum() for rows in samples]),
    )


def _sampled(column: Column) -> Array:
    """Rows at evenly spaced moments, interpolated, so that the rate of an episode does not matter."""
    moments = np.linspace(0, len(column) - 1, _MOMENTS)
    before = moments.astype(int)
    wanted = np.concatenate([before, np.minimum(before + 1, len(column) - 1)])
    rows = np.zeros((len(wanted), math.prod(column.type.shape or ())))
    for start, stop in column.spans():
        inside = (start <= wanted) & (wanted < stop)
        if inside.any():
            block = np.ma.filled(np.asanyarray(column.read(start, stop)), 0)
            rows[inside] = block.reshape(stop - start, -1)[wanted[inside] - start]
    rows = np.nan_to_num(rows, nan=0, posinf=0, neginf=0)
    weights = (moments - before)[:, None]
    return np.asarray((1 - weights) * rows[:_MOMENTS] + weights * rows[_MOMENTS:])


@lru_cache(16)
def _projection(size: int) -> Array:
    if size <= _WIDTH:
        return np.eye(size, _WIDTH)
    return np.random.default_rng(0).standard_normal((size, _WIDTH)) / math.sqrt(_WIDTH)


def find_originals(sketches: Iterable[EpisodeSketch | None], tolerance: float) -> dict[int, int]:
    """For each episode that has an earlier one within `tolerance`, the number of the earliest.

    The distance is the root mean square over the columns, each in units of how much it moves within an episode.
    """
    kinds: dict[SketchKind, dict[int, EpisodeSketch]] = defaultdict(dict)
    for number, each in enumerate(sketches):
        if each is not None:
            kinds[each.kind][number] = each
    originals = {}
    for kind, members in kinds.items():
        numbers = list(members)
        motion = np.mean([each.motion for each in members.values()], axis=0)
        scale = np.sqrt(np.where(motion > 0, motion, 1) * len(kind)).astype(np.float32)
        points = (np.stack([each.points for each in members.values()]) / scale[:, None]).reshape(len(numbers), -1)
        for place, earliest in enumerate(_earliest_within(points, tolerance).tolist()):
            if earliest < place:
                originals[numbers[place]] = numbers[earliest]
    return originals


def _earliest_within(points: Array, radius: float) -> Array:
    """For each point, the first within `radius`. Only those that are as near along the widest axis are compared."""
    points = points - points.mean(axis=0)
    sample = points[:: max(1, len(points) // _EPISODES_AT_ONCE)]
    along = points @ np.linalg.svd(sample, full_matrices=False)[2][0]
    order = np.argsort(along)
    along = along[order]
    earliest = np.arange(len(points))
    for start in range(0, len(points), _EPISODES_AT_ONCE):
        ours = order[start : start + _EPISODES_AT_ONCE]
        low = along.searchsorted(along[start] - radius)
        high = along.searchsorted(along[start + len(ours) - 1] + radius, "right")
        for first in range(low, high, _EPISODES_AT_ONCE):
            theirs = order[first : min(first + _EPISODES_AT_ONCE, high)]
            a, b = points[ours].astype(np.float64), points[theirs].astype(np.float64)
            squares = np.square(a).sum(axis=1)[:, None] + np.square(b).sum(axis=1) - 2 * a @ b.T
            nearest = np.where(squares <= radius**2, theirs, len(points)).min(axis=1)
            earliest[ours] = np.minimum(earliest[ours], nearest)
    return earliest


def mark_duplicate(episode: Episode, originals: Mapping[str, str]) -> dict[str, Any]:
    return {"metadata": {"duplicate_of": originals.get(episode.id)}}
