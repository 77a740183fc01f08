"""Working with rows: which of them belong to a step, their gaps, their differences, and runs of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Sized
from itertools import pairwise

import numpy as np

from .columns import Array, Values


def rows_for(column: Sized, steps: Array) -> Array:
    """The row of a column for each of an episode's steps.

    Step T is the moment after the last action. A column that has no final row holds its last one until then.
    """
    return np.asarray(np.minimum(steps, len(column) - 1))


def has_final_row(column: Sized, num_steps: int) -> bool:
    """Whether a column has a row of its own for the moment after the last action."""
    return len(column) > num_steps


def stack_rows(rows: list[Array | None]) -> Values:
    """Rows as one array, with a gap for each None. Rows that differ in shape stay a list."""
    present = [row for row in rows if row is not None]
    if len({row.shape for row in present}) > 1:
        return rows
    stacked = np.stack(present) if present else np.empty(0)
    if len(present) == len(rows):
        return stacked
    return with_gaps(stacked, [row is not None for row in rows])


def with_gaps(values: Array, present: Array | Sequence[bool]) -> Array:
    """`values` spread over the rows that are `present`. The other rows are masked."""
    places = np.asarray(present, bool)
    data = np.zeros((len(places), *values.shape[1:]), values.dtype)
    mask = np.ones(data.shape, bool)
    data[places] = values
    mask[places] = np.ma.getmask(values)
    return np.ma.MaskedArray(data, mask)


def unequal(first: Array, second: Array) -> Array:
    """Where two arrays of one shape differ. NaN equals NaN, and a gap equals a gap."""
    ours, theirs = np.ma.getdata(first), np.ma.getdata(second)
    differs = np.asarray(ours != theirs)
    if ours.dtype.kind in "fcmM" and differs.any():
        differs = differs & ~(np.isnan(ours) & np.isnan(theirs))
    if np.ma.is_masked(first) or np.ma.is_masked(second):
        gaps = np.ma.getmaskarray(first)
        differs = (differs & ~gaps) | (gaps != np.ma.getmaskarray(second))
    return differs


def runs(is_break: Array) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of one or more items, given whether each item is unlike the next."""
    return pairwise([0, *(is_break.nonzero()[0] + 1).tolist(), len(is_break) + 1])


def equal_runs(keys: Array) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of equal keys."""
    if not len(keys):
        return iter(())
    return runs(keys[1:] != keys[:-1])


def groups(keys: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct key, in ascending order, with the positions that hold it."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    for start, stop in equal_runs(ordered):
        yield int(ordered[start]), order[start:stop]


def places_among(values: Array, ordered: Array) -> Array:
    """For each value, its place in the sorted array, or -1."""
    if not len(ordered):
        return np.full(len(values), -1)
    places = ordered.searchsorted(values)
    places[ordered.take(places, mode="clip") != values] = -1
    return places


def among(values: Array, ordered: Array) -> Array:
    """For each value, whether the sorted array has it."""
    return places_among(values, ordered) >= 0


def joined_ranges(starts: Array, counts: Array, step: int = 1) -> Array:
    """The numbers of several ranges, end to end."""
    numbers = np.repeat(starts - (np.cumsum(counts) - counts) * step, counts)
    numbers += np.arange(0, len(numbers) * step, step)
    return numbers
