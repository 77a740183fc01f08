"""Any column of frames as 8-bit colour, for people to look at."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..model.columns import Array, Column
from ..model.schema import is_depth, must_stay_exact

COLOUR, GREY, DEPTH, LABELS = "colour", "grey", "depth", "labels"
# From near to far.
DEPTH_COLOURS = ((190, 30, 20), (250, 140, 35), (225, 225, 60), (70, 215, 130), (45, 160, 235), (60, 50, 160))

_SAMPLED_FRAMES = 5
_DEPTH_TABLE = np.stack(
    [np.interp(np.linspace(0, len(DEPTH_COLOURS) - 1, 256), range(len(c)), c) for c in np.transpose(DEPTH_COLOURS)], 1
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
    def of(cls, name: str, column: Column) -> Display:
        shape, dtype, first = column.type.shape or (), column.type.numpy_dtype, not column.type.is_picture
        height, width, channels = (*shape[1:], shape[0]) if first else (*shape, 1)[:3]
        kind = COLOUR if channels > 1 else GREY
        if kind == GREY and (is_depth(name) or (dtype == np.uint16 and not must_stay_exact(name))):
            kind = DEPTH
        elif kind == GREY and must_stay_exact(name) and dtype.kind != "f":
            kind = LABELS
        if kind == LABELS or (kind != DEPTH and dtype == np.uint8):
            return cls(kind, height, width, first)
        rows = np.unique(np.linspace(0, len(column) - 1, min(len(column), _SAMPLED_FRAMES)).astype(int)).tolist()
        sample = np.ravel([np.ma.filled(np.asanyarray(column.read(row, row + 1)), 0) for row in rows]).astype(float)
        sample = sample[np.isfinite(sample) & ((sample != 0) | (kind != DEPTH))]
        low, high = np.percentile(sample, (1, 99) if kind == DEPTH else (0, 100)) if len(sample) else (0, 1)
        if kind != DEPTH and low >= 0 and high <= 255:  # Floats come from 0 to 1, or from 0 to 255.
            low, high = 0, 1 if high <= 1 else 255 if kind == COLOUR else high
        return cls(kind, height, width, first, float(low), float(high))

    def to_rgb(self, rows: Array) -> Array:
        """Gaps, NaN, and depth that is zero or infinite are black."""
        frames = np.ma.filled(rows, 0)
        frames = np.moveaxis(frames, 1, -1) if self.channels_first else frames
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
