"""Transforms along time. Observation t stays what was seen before action t, and the episode keeps its end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ..errors import EpisodeError, UsageError
from ..model.columns import Array, ColumnLike, as_column, read_all, slice_rows, take_rows
from ..model.episode import EpisodeData
from ..model.patterns import matches
from ..model.rows import has_final_row, rows_for
from ..model.subscripts import Subscript
from ..units import counted
from .changes import Changes, Dropped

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


def parse_rates(value: object) -> tuple[float | None, float]:
    """The source's rate, if it is stated, and the new one."""
    try:
        rates = [float(part) for part in str(value).split(":")]
    except ValueError:
        rates = []
    if len(rates) not in (1, 2) or not all(0 < rate < math.inf for rate in rates):
        raise UsageError(f"Expected to resample to steps a second, as in 10, or 30:10 from 30; found {value!r:.80}.")
    if len(rates) == 1:
        return None, rates[0]
    return rates[0], rates[1]


def resample(episode: EpisodeData, every: Fraction, relative: Sequence[Subscript], changes: Changes) -> None:
    """Make a step of each `every`, and of the fewer that may remain. Below one, steps are repeated.

    `relative` names the columns, or entries of their rows, that hold changes rather than positions.
    """
    steps = episode.num_steps
    firsts = np.arange(math.ceil(steps / every)) * every.numerator // every.denominator
    is_last = np.diff(firsts, append=steps) > 0  # False where the next step repeats this one.
    each = f"each {float(every):.4g} steps"
    for name, column in episode.columns.items():
        group = name.partition("/")[0]
        entries = [part for part in relative if matches(name, part.name)]
        changes.matched.update(f"--relative {part}" for part in entries)
        if group == "reward":
            episode.columns[name] = _on_last(_combine(name, column, firsts, np.add), is_last)
            changes.note(name, f"summed over {each}")
        elif group in _END_FLAGS or (name in _SUCCESS and not has_final_row(column, steps)):
            episode.columns[name] = _on_last(_combine(name, column, firsts, np.maximum), is_last)
            changes.note(name, f"any of {each}")
        elif entries:
            episode.columns[name] = _add_up(name, column, steps, firsts, entries)
            changes.note(name, f"{', '.join(map(str, entries))} summed over {each}")
        else:
            kept = firsts
            if has_final_row(column, steps):
                kept = np.append(firsts, steps)
            episode.columns[name] = take_rows(column, rows_for(column, kept))
            changes.note(name, f"one row in {float(every):.4g}")
    episode.num_steps = len(firsts)


def _on_last(values: Array, is_last: Array) -> Array:
    """What a repeated step earned or ended counts once, with its last repeat."""
    np.ma.getdata(values)[~is_last] = 0
    return values


def _add_up(name: str, column: ColumnLike, steps: int, firsts: Array, entries: Sequence[Subscript]) -> Array:
    """Relative entries are summed over merged steps, and shared out among repeats. Others are the first step's."""
    type = as_column(column).type
    if not type.is_fixed_size or type.numpy_dtype.kind != "f" or has_final_row(column, steps):
        raise EpisodeError(f"--relative needs floats with a row for each action, and {name!r} is {type}.")
    values = np.asanyarray(read_all(column))
    repeats = np.bincount(firsts)[firsts].reshape(-1, *[1] * (values.ndim - 1))
    sums, result = _combine(name, values, firsts, np.add) / repeats, values[firsts]
    for part in entries:
        if not part.ranges:
            result[:] = sums
        elif values.ndim > 1 and part.fits(values.shape[-1]):
            places = part.places(values.shape[-1])
            result[..., places] = sums[..., places]
        else:
            raise EpisodeError(f"--relative {part} names entries that {name!r} lacks: it is {type}.")
    return np.asanyarray(result)


def _combine(name: str, column: ColumnLike, firsts: Array, operation: np.ufunc) -> Array:
    type = as_column(column).type
    if not type.is_numeric:
        raise EpisodeError(f"{name!r} is {type}, which cannot be combined over steps. Drop or rename it.")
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
