"""How far a lossy codec took pictures from their originals."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...model.columns import Array
from ...records import Quality


@dataclass(frozen=True)
class Distortion:
    """The error of some 8-bit frames, as sums that add up across samples."""

    frames: int = 0
    squared_error: float = 0.0
    values: int = 0

    @classmethod
    def between(cls, original: Array, stored: Array) -> Distortion:
        error = np.subtract(original, stored, dtype=np.float32)
        return cls(len(original), float(np.square(error).sum(dtype=np.float64)), error.size)

    def __add__(self, other: Distortion) -> Distortion:
        return Distortion(
            self.frames + other.frames, self.squared_error + other.squared_error, self.values + other.values
        )

    @property
    def psnr(self) -> float | None:
        """In dB, and None where nothing was lost."""
        if not self.squared_error:
            return None
        return round(10 * math.log10(255**2 * self.values / self.squared_error), 2)

    def to_plain(self) -> Quality:
        return {"psnr": self.psnr, "frames": self.frames}
