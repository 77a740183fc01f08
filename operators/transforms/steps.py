"""Transforms along time. Observation t stays what was seen before action t, and the episode keeps its end."""

from __future__ import annotations

import numpy as np

from ..codecs.taking import take_rows
from ..errors import EpisodeError
from ..model.columns import Array, ColumnLike, as_column, read_all, slice_rows
from ..model.episode import EpisodeData
from ..model.rows import has_final_row, rows_for
from ..units import counted
from .changes import Changes, Dropped
from .edit import holds_numbers

_END_FLAGS = ("terminated", "truncated")
_SUCCESS = ("info/success", "info/is_success")


def shift_actions(episode: EpisodeData, shift: int, changes: Changes) -> None:
    """Pair observation t with action t + `shift`. Steps that are left without a partner go."""
    lost = abs(shift)
    steps = episode.num_steps - lost
    if steps <= 0:
        raise Dropped(f"--shift-actions {shift} leaves none of its {counted(episode.num_steps, 'step')}")
    for name, column in episode.columns.items():
        group = name.partition("/")[0]
        if group == "action":
            start, rows = max(shift, 0), steps
        elif group in ("reward", *_END_FLAGS):
            start, rows = lost, steps
        else:
            start, rows = max(-shift, 0), steps + 1
        episode.columns[name] = slice_rows(column, start, start + rows)
        gone = len(column) - len(episode.columns[name])
        if gone:
            end = "first" if start else "last"
            changes.note(name, f"{end} {counted(gone, 'row')} left out by the shift")
    episode.num_steps = steps


def subsample(episode: EpisodeData, every: int, changes: Changes) -> None:
    """Make one step of each `every`, and of the fewer that may remain."""
    steps = episode.num_steps
    firsts = np.arange(0, steps, every)
    for name, column in episode.columns.items():
        group = name.partition("/")[0]
        if group == "reward":
            episode.columns[name] = _combine(name, column, firsts, np.add)
            changes.note(name, f"summed over each {every} steps")
        elif group in _END_FLAGS or (name in _SUCCESS and not has_final_row(column, steps)):
            episode.columns[name] = _combine(name, column, firsts, np.maximum)
            changes.note(name, f"any of each {every} steps")
        else:
            kept = firsts
            if has_final_row(column, steps):
                kept = np.append(firsts, steps)
            episode.columns[name] = take_rows(column, rows_for(column, kept))
            changes.note(name, f"one row in {every}")
    episode.num_steps = len(firsts)


def _combine(name: str, column: ColumnLike, firsts: Array, operation: np.ufunc) -> ColumnLike:
    type = as_column(column).type
    if not type.is_fixed_size or not holds_numbers(type):
        raise EpisodeError(f"{name!r} is {type}, which --subsample cannot combine over steps. Drop or rename it.")
    values = np.asanyarray(read_all(column))
    dtype = wide = type.numpy_dtype
    if operation is np.add and dtype.kind == "f":  # A narrow sum could overflow.
        dtype, wide = np.promote_types(dtype, np.float32), np.dtype(np.float64)
    elif operation is np.add:
        dtype = wide = np.dtype(np.int64)
    combined: Array = operation.reduceat(np.ma.filled(values, 0), firsts, dtype=wide).astype(dtype)
    if np.ma.is_masked(values):
        return np.ma.masked_array(combined, np.logical_and.reduceat(np.ma.getmaskarray(values), firsts))
    return combined
