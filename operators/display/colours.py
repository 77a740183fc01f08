"""Any column of frames as 8-bit colour, for people to look at."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..model.columns import Array, Column
from ..model.roles import COLOUR, DEPTH, MASK, Roles

GREY, LABELS = "grey", "labels"  # With COLOUR and DEPTH, the kinds of display.
# From near to far.
DEPTH_COLOURS = ((190, 30, 20), (250, 140, 35), (225, 225, 60), (70, 215, 130), (45, 160, 235), (60, 50, 160))

_SAMPLED_FRAMES = 5
_DEPTH_STOPS = np.linspace(0, len(DEPTH_COLOURS) - 1, 256)
_DEPTH_TABLE = np.stack(
    [np.interp(_DEPTH_STOPS, range(len(channel)), channel) for channel in np.transpose(DEPTH_COLOURS)], 1
).astype(np.uint8)
_LABEL_TABLE = (np.arange(256)[:, None] * (97, 157, 211) % 256).astype(np.uint8)


@dataclass(frozen=True)
class Display:
    """How a column's values become colours. It is the same for every frame, so that nothing flickers."""

    kind: str
    height: int
    width: int
    channels_first: bool
    low: float = 0
    high: float = 255

    @classmethod
    def of(cls, name: str, column: Column, roles: Roles) -> Display:
        shape, dtype = column.type.shape or (), column.type.numpy_dtype
        channels_first = not column.type.is_picture
        if channels_first:
            channels, height, width = shape
        else:
            height, width, channels = (*shape, 1)[:3]
        kind = _kind(roles.of(name, column.type), dtype, channels)
        if kind == LABELS or (kind != DEPTH and dtype == np.uint8):
            return cls(kind, height, width, channels_first)
        return cls(kind, height, width, channels_first, *_value_range(column, kind))

    def to_rgb(self, rows: Array) -> Array:
        """Frames in 8-bit colour. Gaps, NaN, and depth that is zero or infinite are black."""
        frames = np.ma.filled(rows, 0)
        if self.channels_first:
            frames = np.moveaxis(frames, 1, -1)
        frames = frames.reshape(len(frames), self.height, self.width, -1)[..., :3]
        if self.kind == LABELS:
            return _LABEL_TABLE[frames[..., 0].astype(np.uint8)]
        levels = frames
        if self.kind == DEPTH or frames.dtype != np.uint8:
            scaled = (frames.astype(np.float32) - self.low) * (255 / (self.high - self.low or 1))
            levels = np.rint(np.nan_to_num(scaled).clip(0, 255)).astype(np.uint8)
        if self.kind == DEPTH:
            return np.asarray(_DEPTH_TABLE[levels[..., 0]] * (np.isfinite(frames) & (frames != 0)))
        return np.ascontiguousarray(np.broadcast_to(levels, (*levels.shape[:3], 3)))


def spread_rows(column: Column, most: int) -> list[int]:
    """Some rows, evenly spaced from the first to the last."""
    rows: list[int] = np.unique(np.linspace(0, len(column) - 1, min(len(column), most)).astype(int)).tolist()
    return rows


def _kind(role: str | None, dtype: np.dtype[np.generic], channels: int) -> str:
    if channels > 1:
        return COLOUR
    if role == DEPTH or (role is None and dtype == np.uint16):
        return DEPTH
    if role == MASK and dtype.kind != "f":
        return LABELS
    return GREY


def _value_range(column: Column, kind: str) -> tuple[float, float]:
    """The values that become the two ends of the scale, going by a few frames."""
    frames = [np.asanyarray(column.read(row, row + 1)) for row in spread_rows(column, _SAMPLED_FRAMES)]
    sample = np.ravel([np.ma.filled(frame, 0) for frame in frames]).astype(float)
    sample = sample[np.isfinite(sample)]
    if kind == DEPTH:
        sample = sample[sample != 0]
    if not len(sample):
        return 0.0, 1.0
    if kind == DEPTH:
        near, far = np.percentile(sample, (1, 99))
        return float(near), float(far)
    low, high = float(sample.min()), float(sample.max())
    if low < 0 or high > 255:
        return low, high
    # Floats come from 0 to 1, or from 0 to 255.
    if high <= 1:
        return 0.0, 1.0
    if kind == COLOUR:
        return 0.0, 255.0
    return 0.0, high
