"""How far a lossy codec took pictures from their originals."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...model.columns import Array
from ...records import Quality


@dataclass(frozen=True)
class Distortion:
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

    def to_plain(self) -> Quality:
        """The PSNR in dB, which is None where nothing was lost."""
        psnr = round(10 * math.log10(255**2 * self.values / self.squared_error), 2) if self.squared_error else None
        return {"psnr": psnr, "frames": self.frames}
