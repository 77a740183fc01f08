"""Rules over a camera's frames. A block has one flat row per frame."""

import numpy as np

from ..model.columns import Array
from ..model.schema import ColumnType
from .finding import StepSpan, spans_of

_DARKEST = 8  # Of 255: sensor noise, and what a lossy codec makes of black.
_SMALLEST_PHOTO = 32 * 32 * 3  # Anything smaller may hold codes, where low numbers are usual.
_CODEC_NOISE = 4.0  # Grey levels, in the mean of a patch.
_SMALLEST_LEAP = 12.0  # A frozen camera comes back with a leap, and slow motion with none.
_SMALLEST_PATCH, _PATCHES_ACROSS = 8, 15
_FEWEST_FROZEN = 10
_FEWEST_IF_ALL = 5


def black(block: Array) -> Array:
    if block.dtype == np.uint8:
        darkest = _DARKEST if block.shape[1] >= _SMALLEST_PHOTO else 0
        return np.asarray(block.max(axis=1) <= darkest)
    return np.asarray(~block.any(axis=1))


def novelty(block: Array) -> Array:
    """Zero for a frame that equals the one before, and else infinite."""
    return np.where([False, *(block[1:] == block[:-1]).all(axis=1)], 0, np.inf)


class VideoNovelty:
    """How far each frame of a lossy video is from the first of its run.

    Such video gives one picture back a little differently each time, so patches are compared, within a margin.
    Against the frame before, slow motion would pass for none.
    """

    def __init__(self, type: ColumnType) -> None:
        self._height, self._width = (type.shape or ())[:2]
        self._first: Array | None = None

    def __call__(self, block: Array) -> Array:
        frames = block.reshape(len(block), self._height, self._width, -1)
        side = max(_SMALLEST_PATCH, min(self._height, self._width) // _PATCHES_ACROSS)
        rows, columns = self._height // side, self._width // side
        grey = frames[:, : rows * side, : columns * side, frames.shape[3] // 2]
        bands = grey.reshape(len(block), rows, side, -1).sum(axis=2, dtype=np.float32)
        distances = np.full(len(block), np.inf)
        for row, patches in enumerate(bands.reshape(len(block), rows, columns, side).sum(axis=3) / side**2):
            if self._first is not None:
                distances[row] = abs(patches - self._first).max()
            if distances[row] > _CODEC_NOISE:
                self._first = patches
        return distances


def frozen(novelties: Array, motions: list[Array]) -> list[StepSpan]:
    """Runs of one frame that a still scene does not explain. `motions` has each state's change per step."""
    frames = len(novelties)
    ends = np.append(novelties, np.inf)
    runs = [(start - 1, stop) for start, stop in spans_of(novelties <= _CODEC_NOISE) if ends[stop] > _SMALLEST_LEAP]
    if runs == [(0, frames)] and frames >= _FEWEST_IF_ALL:
        return runs
    return [run for run in runs if run[1] - run[0] >= _FEWEST_FROZEN and _should_move(run, frames, motions)]


def _should_move(run: StepSpan, frames: int, motions: list[Array]) -> bool:
    start, stop = run
    paces = [motion[start + 1 : stop].mean() / motion.mean() for motion in motions if motion.any()]
    if not paces:
        return stop - start >= frames / 2
    return bool(np.median(paces) >= 0.5)
