"""Rules over a camera's frames. A block has one flat row per frame."""

import numpy as np

from ..columns import Array
from ..schema import ColumnType
from .finding import Span, spans_of

_DARKEST = 8  # Of 255: sensor noise, and what a lossy codec makes of black.
_SMALLEST_PHOTO = 32 * 32 * 3  # Anything smaller may hold codes, where low numbers are usual.
_CODEC_NOISE = 2.0  # Grey levels, in the mean of a patch.
_PATCH = 8
_FEWEST_FROZEN = 10
_FEWEST_IF_ALL = 5


def black(block: Array) -> Array:
    if block.dtype == np.uint8:
        return np.asarray(block.max(axis=1) <= (_DARKEST if block.shape[1] >= _SMALLEST_PHOTO else 0))
    return np.asarray(~block.any(axis=1))


def repeats(block: Array) -> Array:
    """Frames that equal the one before."""
    return np.concatenate([[False], (block[1:] == block[:-1]).all(axis=1)])


class VideoRepeats:
    """Lossy video gives one picture back a little differently each time, so patches are compared, within a margin.

    Each frame is held against the first of its run, or slow motion would pass for none.
    """

    def __init__(self, type: ColumnType) -> None:
        self._height, self._width = (type.shape or ())[:2]
        self._first: Array | None = None

    def __call__(self, block: Array) -> Array:
        frames = block.reshape(len(block), self._height, self._width, -1)
        rows, columns = self._height // _PATCH, self._width // _PATCH
        grey = frames[:, : rows * _PATCH, : columns * _PATCH, frames.shape[3] // 2]
        bands = grey.reshape(len(block), rows, _PATCH, -1).sum(axis=2, dtype=np.float32)
        flags = np.zeros(len(block), bool)
        for row, patches in enumerate(bands.reshape(len(block), rows, columns, _PATCH).sum(axis=3) / _PATCH**2):
            flags[row] = self._first is not None and abs(patches - self._first).max() <= _CODEC_NOISE
            if not flags[row]:
                self._first = patches
        return flags


def frozen(repeated: Array, motions: list[Array]) -> list[Span]:
    """Runs of one frame that a still scene does not explain. `motions` has each state's change per step."""
    runs = [(start - 1, stop) for start, stop in spans_of(repeated)]
    if runs == [(0, len(repeated))] and len(repeated) >= _FEWEST_IF_ALL:
        return runs
    return [run for run in runs if run[1] - run[0] >= _FEWEST_FROZEN and _should_move(run, len(repeated), motions)]


def _should_move(run: Span, frames: int, motions: list[Array]) -> bool:
    start, stop = run
    paces = [motion[start + 1 : stop].mean() / motion.mean() for motion in motions if motion.any()]
    return bool(np.median(paces) >= 0.5) if paces else stop - start >= frames / 2
