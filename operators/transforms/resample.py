"""Resizing blocks of frames, which are shaped (frames, height, width, channels)."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ..model.columns import Array

_VALUES_AT_ONCE = 2**18  # So that the sums stay in the processor's cache.


def nearest(frames: Array, height: int, width: int) -> Array:
    """The pixel under each new pixel's centre. No value appears that was not there."""
    for axis, size in ((1, height), (2, width)):
        frames = frames.take((2 * np.arange(size) + 1) * frames.shape[axis] // (2 * size), axis)
    return frames


def blend(frames: Array, height: int, width: int) -> Array:
    """The mean of the area that a new pixel covers along an axis that shrinks, and linear along one that grows."""
    count, old_height, old_width, channels = frames.shape
    down, across = _taps(old_height, height, 1), _taps(old_width, width, channels)
    resized = np.empty((count, height, width * channels), frames.dtype)
    step = max(1, _VALUES_AT_ONCE // (max(height, old_height) * max(width, old_width) * channels))
    for start in range(0, count, step):
        part = frames[start : start + step].reshape(-1, old_height, old_width * channels)
        part = _weigh(_weigh(part, *down, axis=1), *across, axis=2)
        if frames.dtype.kind != "f":
            np.rint(part, out=part)
        resized[start : start + step] = part
    return resized.reshape(count, height, width, channels)


def with_padding(frames: Array, height: int, width: int, method: Callable[[Array, int, int], Array] = blend) -> Array:
    """The whole picture in its own proportions, as large as fits, in the middle of a frame of zeros."""
    count, old_height, old_width, channels = frames.shape
    inner_height = max(1, min(height, old_height * width // old_width))
    inner_width = max(1, min(width, old_width * height // old_height))
    if (inner_height, inner_width) != (old_height, old_width):
        frames = method(frames, inner_height, inner_width)
    top, left = (height - inner_height) // 2, (width - inner_width) // 2
    padded = np.zeros((count, height, width, channels), frames.dtype)
    padded[:, top : top + inner_height, left : left + inner_width] = frames
    return padded


def _weigh(values: Array, places: Array, weights: Array, axis: int) -> Array:
    weights = weights.astype(np.result_type(values.dtype, np.float32))
    if axis == 1:
        weights = weights[..., np.newaxis]
    terms = (values.take(place, axis) * weight for place, weight in zip(places, weights, strict=True))
    total: Array = next(terms)
    for term in terms:
        total += term
    return total


@lru_cache(32)
def _taps(old: int, new: int, channels: int) -> tuple[Array, Array]:
    """The old places that each new one draws on, and their weights: both are shaped (taps, new × channels)."""
    # Both rules are the overlap of old pixels with a window around the new centre, at least one pixel wide.
    centres = (np.arange(new) + 0.5) * old / new
    reach = max(old / new, 1) / 2
    places = np.floor(centres - reach).astype(np.intp) + np.arange(int(np.ceil(2 * reach)) + 1)[:, np.newaxis]
    weights = np.minimum(places + 1, centres + reach) - np.maximum(places, centres - reach)
    unused = weights < 1e-9
    places = np.where(unused, centres.astype(np.intp), places).clip(0, old - 1)  # Else 0 × NaN would spread a NaN.
    weights[unused] = 0
    used = ~unused.all(axis=1)
    places, weights = places[used], weights[used] / weights.sum(axis=0)
    places = places[..., np.newaxis] * channels + np.arange(channels)
    return places.reshape(len(places), -1), weights.repeat(channels, 1)
