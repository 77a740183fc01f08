"""The search behind `--auto`: which lossless layouts to try on a sample, and which of them to take.

`optimize` and `rechunk` each say how a candidate is tried. All that decides is here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from ...codecs.chunk import DELTA, EXACT_JPEG_XL, VIDEO, Codec, can_be_lossy
from ...codecs.stacks import Stacking
from ...codecs.video import can_encode
from ...errors import UsageError
from ...model.schema import ColumnType
from ...records import MeasuredColumn, TriedStorage
from ...units import format_size
from .description import ARRAY, STACK, TABLE, ColumnStorage
from .encodings import encodings_for

SIZE, BALANCED = "size", "balanced"
BATCHES = "batches"  # What `balanced` means for a wide column that readers cannot keep decoded.

_FRAMES_PER_CHUNK = (1, 4, 16, 64)
_CHUNK_BYTES = (2**15, 2**18, 2**21)
_BATCH_CHUNK_BYTES = (2**10, 2**12, 2**14)
_LARGEST_CHUNK_BYTES = 16 * 2**20
_FFV1 = Codec(VIDEO, variant="ffv1")
_HIGHER_LEVEL, _HIGHEST_LEVEL = 9, 19
_REPETITIVE = 20  # The ratio from which the highest level writes tens of MB a second, and not two.
_MOST_READ_COST = 2.0
_WORTH_A_REWRITE = 0.95
_WORTH_TELLING = 1.25


class OutOfTime(Exception):
    """The job must stop. Nothing is chosen from a part of the candidates, since a choice is for good."""


class Trial(NamedTuple):
    """How a sample fared in one layout."""

    storage: ColumnStorage
    ratio: float  # Its decoded size to its stored size.
    seconds: float  # To read a random window.
    can_be_taken: bool = True


class Verdict(NamedTuple):
    trials: list[Trial]  # The first is the present layout.
    chosen: Trial
    smallest: Trial  # What would be chosen if all could be taken.

    def forgone(self, present_bytes: int) -> str | None:
        """What a candidate that could not be taken would give, if that is much better."""
        if self.smallest.ratio <= _WORTH_TELLING * self.chosen.ratio:
            return None
        smallest, chosen = (format_size(self.size_of(trial, present_bytes)) for trial in (self.smallest, self.chosen))
        return f"could take {smallest} and not {chosen}"

    def size_of(self, trial: Trial, present_bytes: int) -> int:
        return round(present_bytes * self.trials[0].ratio / trial.ratio)

    def describe(self, name: str, goal: str, present_bytes: int) -> MeasuredColumn:
        candidates: list[TriedStorage] = [
            {
                **trial.storage.describe(),
                "bytes": self.size_of(trial, present_bytes),
                "windows_per_second": round(1 / trial.seconds),
            }
            for trial in self.trials
        ]
        return {"column": name, "goal": goal, "candidates": candidates, "chosen": self.trials.index(self.chosen)}


def check_goal(goal: str | None) -> None:
    if goal not in (None, SIZE, BALANCED):
        raise UsageError(f"Expected --auto {SIZE} or --auto {BALANCED}; found {goal!r}.")


def chunk_lengths(type: ColumnType, goal: str) -> list[int]:
    """The rows to try in a chunk, ascending. Each is a power of two, so the last is a multiple of all."""
    if type.is_frame or type.is_frame_stack:
        return [rows for rows in _FRAMES_PER_CHUNK if rows == 1 or rows * type.row_bytes <= _LARGEST_CHUNK_BYTES]
    sizes = _CHUNK_BYTES
    if goal == BATCHES:
        sizes = _BATCH_CHUNK_BYTES
    return sorted({2 ** (max(1, size // type.row_bytes).bit_length() - 1) for size in sizes})


def compressed_arrays(type: ColumnType, lengths: Iterable[int]) -> list[ColumnStorage]:
    """Plain zstd, a shuffle of bytes and differences, as far as each suits the type."""
    codecs = [Codec("zstd")]
    if type.numpy_dtype.itemsize > 1:
        codecs.append(Codec("blosc"))
    if type.numpy_dtype.kind in "iu":
        codecs.append(Codec(DELTA))
    shape = type.shape or ()
    return [ColumnStorage(type, ARRAY, codec.with_defaults(), (rows, *shape)) for rows in lengths for codec in codecs]


def corpus_candidates(present: ColumnStorage, goal: str) -> list[ColumnStorage]:
    """A small column stays in Parquet, where queries and bulk writers are quick, unless batches need it out."""
    type = present.type
    if present.kind == TABLE and goal != BATCHES:
        return [ColumnStorage(type, TABLE, encoding=encoding) for encoding in (None, *encodings_for(type))]
    candidates = compressed_arrays(type, chunk_lengths(type, goal))
    if can_be_lossy(type):
        candidates.append(ColumnStorage(type, ARRAY, EXACT_JPEG_XL, (1, *(type.shape or ()))))
    if can_encode(_FFV1, type):
        candidates.append(ColumnStorage(type, VIDEO, _FFV1))
    elif Stacking.of(type):
        candidates.append(ColumnStorage(type, STACK, _FFV1))
    return candidates


def search(
    goal: str,
    present: Trial,
    candidates: Iterable[ColumnStorage],
    try_out: Callable[[ColumnStorage], Trial],
    must_stop: Callable[[], bool],
    usual: ColumnStorage | None = None,
) -> Verdict:
    """Try the candidates, then higher levels on the best of each compressor, and choose.

    If the `usual` layout reads faster than the present one, `balanced` goes by that, so that it undoes `size`.
    """
    trials = {present.storage: present}

    def tried(storage: ColumnStorage) -> Trial:
        if storage not in trials:
            if must_stop():
                raise OutOfTime
            trials[storage] = try_out(storage)
        return trials[storage]

    first_round = list(map(tried, candidates))
    most_seconds = float("inf")
    if goal == BALANCED:
        most_seconds = _MOST_READ_COST * min(present.seconds, tried(usual or present.storage).seconds)
    elif goal == BATCHES:
        most_seconds = _MOST_READ_COST * min(trial.seconds for trial in trials.values() if trial.can_be_taken)

    def quick_enough(some: Iterable[Trial]) -> list[Trial]:
        return [trial for trial in some if trial.seconds <= most_seconds]

    for name in ("zstd", DELTA):
        alike = [
            trial for trial in quick_enough(first_round) if trial.storage.codec and trial.storage.codec.name == name
        ]
        if alike:
            best = _smallest(alike)
            tried(replace(best.storage, codec=Codec(name, _HIGHER_LEVEL)))
            if best.ratio >= _REPETITIVE:
                tried(replace(best.storage, codec=Codec(name, _HIGHEST_LEVEL)))
    allowed = quick_enough(trials.values())
    chosen = _smallest([trial for trial in allowed if trial.can_be_taken])
    if present in allowed and present.ratio >= _WORTH_A_REWRITE * chosen.ratio:
        chosen = present
    return Verdict(list(trials.values()), chosen, _smallest(allowed))


def _smallest(trials: list[Trial]) -> Trial:
    return max(trials, key=lambda trial: trial.ratio)
