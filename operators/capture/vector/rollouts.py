"""Which episode and row each value of a rollout belongs to: arrays of T steps by N slots, with end flags."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ...errors import EpisodeError
from ...model.columns import Array
from ...model.episode import leaves_by_name
from ...model.schema import check_names, is_under
from .batches import host_array, is_mapping
from .block import INSTRUCTION, METADATA, NO_ROW, BatchEntry, Endings, Leaves, VectorBlock, first_episodes
from .log import SEGMENT_BYTES
from .slots import cut_short

_FLAGS = ("terminated", "truncated")
_NEXT = "next_observation"


def rollout_arrays(columns: Any) -> dict[str, Array]:
    """Flat columns, checked to be T × N. Observations may have a row more. They may share the caller's memory."""
    arrays: dict[str, Array] = {}
    if is_mapping(columns):
        leaves = leaves_by_name(columns, lambda _, node: node if is_mapping(node) else None)
        arrays = {name: _rectangular(name, values) for name, values in leaves.items()}
    flags = [arrays[name] for name in _FLAGS if name in arrays]
    if not flags or any(each.ndim != 2 or each.dtype.kind not in "biuf" for each in flags):
        raise EpisodeError("Expected a dict with 'terminated' or 'truncated' as flags of shape [steps, environments].")
    check_names(arrays)
    steps, slots = flags[0].shape
    for name, values in arrays.items():
        allowed = [(steps, slots)]
        if is_under(name, "observation"):
            allowed.append((steps + 1, slots))
        if values.shape[:2] not in allowed:
            expected = " or ".join(str(list(shape)) for shape in allowed)
            raise EpisodeError(
                f"{name!r} has the shape {list(values.shape)}, but the end flags need it to begin with {expected}. "
                "Put time first, and the environments second."
            )
        if is_under(name, _NEXT):
            before = arrays.get(name.removeprefix("next_"))
            if before is None or before.shape[2:] != values.shape[2:]:
                raise EpisodeError(f"{name!r} needs {name.removeprefix('next_')!r} beside it, of the same shape.")
    return arrays


def _rectangular(name: str, values: Any) -> Array:
    try:
        array = host_array(values)
    except ValueError:
        raise EpisodeError(f"{name!r} is not rectangular. Pad it, or add its episodes one by one.") from None
    if np.ma.is_masked(values) or array.dtype.kind not in "biufcmMU":
        raise EpisodeError(f"Expected {name!r} to be numbers or text without gaps. Add such episodes one by one.")
    return array


class RolloutTracker:
    """Follows N slots through consecutive rollouts."""

    def __init__(self, slots: int, mode: AutoresetMode) -> None:
        self.slots, self.mode = slots, mode
        self._episodes = first_episodes(slots)
        self._rows = np.zeros(slots, np.int64)  # Of the observation that the next rollout begins with.
        self._was_done = np.zeros(slots, bool)  # In NEXT_STEP mode, where that observation is an episode's last.
        self._labels = np.full((slots, 3), None, object)
        self._last_seen: Leaves = {}  # That observation, if the last rollout had it.

    def blocks(self, arrays: Mapping[str, Array], instruction: str | None) -> Iterator[VectorBlock]:
        """Copies of a rollout, a few megabytes at a time. Bad input is refused before the first."""
        done = np.logical_or.reduce([arrays[name] != 0 for name in _FLAGS if name in arrays])
        if self.mode is AutoresetMode.NEXT_STEP and (done & np.vstack([self._was_done, done])[:-1]).any():
            raise EpisodeError(
                "An end flag follows another, which cannot be where the step after an end is only a reset. "
                "If every step is real, give autoreset_mode='SameStep'."
            )
        step = max(1, len(done) * SEGMENT_BYTES // max(1, sum(values.nbytes for values in arrays.values())))
        for start in range(0, len(done), step):
            stop = min(start + step, len(done))
            yield self._block(
                {name: values[start:stop] for name, values in arrays.items()}, done[start:stop], instruction
            )
        if len(done):
            self._last_seen = {}
            for name, values in arrays.items():
                if is_under(name, _NEXT) or len(values) > len(done):
                    self._last_seen[name.removeprefix("next_")] = values[-1].copy()

    def _block(self, arrays: Mapping[str, Array], done: Array, instruction: str | None) -> VectorBlock:
        is_next_step = self.mode is AutoresetMode.NEXT_STEP
        is_last = done  # Whether the row's observation is the last that its episode has in `observation`.
        if is_next_step:
            is_last, self._was_done = np.vstack([self._was_done, done[:-1]]), done[-1].copy()
        times = np.arange(len(done) + 1)[:, np.newaxis]
        begins = np.vstack([np.zeros(self.slots, bool), is_last])
        episodes = self._episodes + np.cumsum(begins, axis=0)
        rows = times - np.maximum.accumulate(np.where(begins, times, -self._rows), axis=0)
        now, after = (episodes[:-1], rows[:-1]), (episodes[:-1], rows[:-1] + 1)
        acted, steps = now, after[1]
        if is_next_step:
            acted, after, steps = (now[0], np.where(is_last, NO_ROW, now[1])), (episodes[1:], rows[1:]), now[1]

        def entry(places: tuple[Array, Array], names: list[str], has_final_row: bool) -> BatchEntry:
            leaves: Leaves = {name: _end_to_end(name, arrays[name]) for name in names}
            return BatchEntry(places[0].reshape(-1), places[1].reshape(-1), leaves, has_final_row)

        seen, infos, finals = (
            [name for name in arrays if is_under(name, root)] for root in ("observation", "info", _NEXT)
        )
        others = [name for name in arrays if name not in seen + infos + finals]
        block = VectorBlock([entry(now, seen, True), entry(acted, others, False), entry(after, infos, True)])
        if not is_next_step:
            last: Leaves = {name.removeprefix("next_"): arrays[name][done] for name in finals}
            block.entries.append(BatchEntry(after[0][done], after[1][done], last, True))
        block.bytes = sum(values.nbytes for values in arrays.values())

        self._labels[self._rows == 0, INSTRUCTION] = instruction
        ended, slots = episodes[:-1][is_last], is_last.nonzero()[1]
        labels = self._labels[slots]
        labels[ended != self._episodes[slots], INSTRUCTION] = instruction
        self._labels[is_last.any(axis=0), INSTRUCTION] = instruction
        block.endings.append(Endings(ended, steps[is_last], np.ones(len(ended), bool), labels))
        self._episodes, self._rows = episodes[-1], rows[-1]
        return block

    def close(self, *, keep_unfinished: bool) -> VectorBlock:
        """End the episodes that are still in play."""
        labels, steps = self._labels.copy(), self._rows.copy()
        unfinished = ~self._was_done
        labels[unfinished, METADATA] = cut_short(labels[unfinished, METADATA], "close")
        if not keep_unfinished:
            steps[unfinished] = 0
        entry = BatchEntry(self._episodes, self._rows, self._last_seen, True)
        return VectorBlock([entry], [Endings(self._episodes, steps, self._was_done, labels)])


def _end_to_end(name: str, values: Array) -> Array:
    dtype = values.dtype
    if name in _FLAGS:
        dtype = np.dtype(bool)
    return np.array(values, dtype, order="C").reshape(len(values) * values.shape[1], *values.shape[2:])
