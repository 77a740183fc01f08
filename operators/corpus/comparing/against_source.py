"""Whether a stored episode is true to what was written, allowing for a lossy codec."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...codecs.chunk import encode
from ...codecs.encoded import EncodedColumn
from ...model.columns import Array, Column, as_column
from ...model.episode import EpisodeData
from .distortion import Distortion
from .exact import episode_differences


def compare_with_original(
    original: EpisodeData, stored: EpisodeData, min_psnr: float
) -> tuple[list[str], dict[str, float]]:
    """A phrase for each difference, and the lowest PSNR of a frame in each column that was encoded lossily."""
    lossy = {
        name: (as_column(original.columns[name]), column)
        for name, column in stored.columns.items()
        if name in original.columns
        and isinstance(column, Column)
        and _was_reencoded(as_column(original.columns[name]), column)
    }
    exact = (replace(e, columns={n: c for n, c in e.columns.items() if n not in lossy}) for e in (original, stored))
    differences = episode_differences(*exact)
    lowest: dict[str, float] = {}
    for name, (before, after) in lossy.items():
        worst, fault = math.inf, None
        for start, stop in before.spans():
            frames = zip(np.asarray(before.read(start, stop)), after.read(start, stop), strict=True)
            for row, (frame, kept) in enumerate(frames, start):
                psnr = Distortion.between(frame, np.asarray(kept)).to_plain()["psnr"]
                psnr = math.inf if psnr is None else psnr
                worst = min(worst, psnr)
                if psnr < min_psnr and not fault and not _encodes_to(frame, after, row):
                    fault = f"{name}: row {row} has a PSNR of {psnr:.1f} dB, and --min-psnr is {min_psnr:g}"
        differences += [fault] if fault else []
        lowest |= {name: worst} if worst < math.inf else {}
    return differences, lowest


def _was_reencoded(before: Column, after: Column) -> bool:
    codec = getattr(after, "codec", None)
    is_alike = (before.type, len(before)) == (after.type, len(after))
    return is_alike and codec is not None and codec.is_lossy and codec != getattr(before, "codec", None)


def _encodes_to(frame: Array, stored: Column, row: int) -> bool:
    """A noisy frame, or a low quality, gives a low PSNR and is right all the same."""
    if not isinstance(stored, EncodedColumn) or stored.codec.level is None:
        return False
    return encode(stored.codec, frame) == bytes(stored.chunks(row, row + 1)[0])
