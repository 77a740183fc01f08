"""Whether a stored episode is true to what was written, allowing for a lossy codec."""

from __future__ import annotations

import math

import numpy as np

from ...codecs.chunk import encode
from ...codecs.encoded import EncodedColumn
from ...codecs.stacks import StackColumn
from ...model.columns import Array, Column, as_column
from ...model.episode import EpisodeData
from .distortion import Distortion
from .exact import episode_differences


def compare_with_original(
    original: EpisodeData, stored: EpisodeData, min_psnr: float
) -> tuple[list[str], dict[str, float]]:
    """A phrase for each difference, and the lowest PSNR of a frame in each column that was encoded lossily."""
    lossy = [
        name
        for name, column in stored.columns.items()
        if name in original.columns and _was_reencoded(as_column(original.columns[name]), as_column(column))
    ]
    differences = episode_differences(original.without(lossy), stored.without(lossy))
    lowest: dict[str, float] = {}
    for name in lossy:
        worst, fault = _compare_frames(as_column(original.columns[name]), as_column(stored.columns[name]), min_psnr)
        if fault:
            differences.append(f"{name}: {fault}")
        if worst < math.inf:
            lowest[name] = worst
    return differences, lowest


def _compare_frames(before: Column, after: Column, min_psnr: float) -> tuple[float, str | None]:
    """The lowest PSNR of a frame, and a phrase for the first frame that is too far off."""
    worst = math.inf
    fault = None
    for start, stop in before.spans():
        frames = zip(np.asarray(before.read(start, stop)), after.read(start, stop), strict=True)
        for row, (frame, kept) in enumerate(frames, start):
            psnr = Distortion.between(frame, np.asarray(kept)).psnr
            if psnr is None:
                continue
            worst = min(worst, psnr)
            if psnr < min_psnr and not fault and not _encodes_to(frame, after, row):
                fault = f"row {row} has a PSNR of {psnr:.1f} dB, and --min-psnr is {min_psnr:g}"
    return worst, fault


def _was_reencoded(before: Column, after: Column) -> bool:
    is_alike = (before.type, len(before)) == (after.type, len(after))
    return is_alike and after.codec is not None and after.codec.is_lossy and after.codec != before.codec


def _encodes_to(frame: Array, stored: Column, row: int) -> bool:
    """A noisy frame, or a low quality, gives a low PSNR and is right all the same."""
    if isinstance(stored, StackColumn):
        frames = enumerate(stored.stacking.frames_of(frame[np.newaxis])[0], int(stored.firsts[row]))
        return all(_encodes_to(each, stored.frames, number) for number, each in frames)
    if not isinstance(stored, EncodedColumn) or stored.codec.level is None:
        return False
    return encode(stored.codec, frame) == bytes(stored.chunks(row, row + 1)[0])
