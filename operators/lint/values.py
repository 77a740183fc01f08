"""Rules over a block of numbers. Each gives one flag per row.

A block is two-dimensional, a row of it is flat, and a gap is masked.
"""

from __future__ import annotations

import math
import re

import numpy as np

from ..model.columns import Array

_CLOCK = re.compile(r"(^|[/_.])(time_?stamps?|stamps?)(_[mun]?s(ec)?)?($|/)|(^|/)(sim_|wall_)?time$", re.IGNORECASE)
# Contact changes these at once, and commands and goals may change at any time.
_MAY_JUMP = re.compile(
    r"vel|speed|twist|acc|gyro|imu|force|torque|effort|wrench|current|contact|touch|tactile|(?<![a-z])(dq|tau)(?![a-z])"
    r"|goal|target|command|action|gripper|embedding|cloud|lidar|scan|audio",
    re.IGNORECASE,
)
_FEWEST_STEPS = 10  # To know what is usual.
_GAP_PERIODS = 1.75  # One lost frame makes 2.
_GAP_DEVIATIONS = 8
_SCHEDULER_SECONDS = 0.015  # A simulator that runs flat out is stamped with pauses this long.
_LONE_JUMP, _JOINT_JUMP = 30, 8  # Times a value's largest usual change.
_TURNS = np.array([2 * math.pi, 360])


def is_clock(name: str) -> bool:
    return bool(_CLOCK.search(name))


def should_be_smooth(name: str) -> bool:
    return not (_MAY_JUMP.search(name) or is_clock(name))


def non_finite(block: Array) -> Array:
    return np.asarray(~np.isfinite(np.ma.filled(block, 0)).all(axis=1))


def outside(block: Array, low: Array, high: Array) -> Array:
    """Rows with a value beyond its bounds. Rounding to another float type may pass one by a hair."""
    slack: Array | int = 0
    if block.dtype.kind == "f":
        slack = 1e-5 * np.nan_to_num(np.maximum(abs(low), abs(high)), posinf=1)
    return np.asarray(np.ma.filled((block < low - slack) | (block > high + slack), False).any(axis=1))


def changes(block: Array) -> Array:
    """Each row minus the row before, as floats. The first row, and whatever borders a gap or NaN, is zero."""
    values = np.ma.filled(block.astype(np.float64), np.nan)
    differences = np.zeros(values.shape)
    np.subtract(values[1:], values[:-1], out=differences[1:])
    differences[~np.isfinite(differences)] = 0
    return differences


def clock_faults(block: Array) -> Array:
    """Rows that come before the row above, or later than the clock's own jitter explains."""
    periods = changes(block)[:, 0]
    if len(periods) < 4:
        return periods < 0
    usual = np.median(periods[1:])
    jitter = np.median(abs(periods[1:] - usual))
    is_late = periods > max(_GAP_PERIODS * usual, usual + _GAP_DEVIATIONS * jitter, _SCHEDULER_SECONDS)
    return np.asarray((periods < 0) | (is_late & (usual > 0)))


def jumps(block: Array, moves: Array) -> Array:
    """Rows where one value changes vastly more than it ever does otherwise, or most values change far more."""
    flags = np.zeros(len(block), bool)
    if len(block) <= _FEWEST_STEPS:
        return flags
    sizes = abs(moves)
    ordered = np.sort(sizes, axis=0)
    usual = ordered[-3 - len(block) // 50]  # Leaves out a few jumps, and a spike counts twice.
    is_moving = ordered[len(block) // 2] > usual / 100  # Not a switch, nor an object at rest.
    if not (is_moving & (ordered[-1] > _JOINT_JUMP * usual)).any():
        return flags
    values = np.ma.filled(block.astype(np.float64), np.nan)
    is_moving &= usual > 1e-5 * np.fmax.reduce(abs(values), axis=0)  # Nor rounding noise.
    before = values - moves
    wraps = (abs(sizes[..., None] - _TURNS) <= 2 * usual[:, None] + 0.01 * _TURNS).any(axis=-1)
    flips = (abs(values + before) <= 2 * usual) & (abs(values) <= math.pi + 1e-3)  # As q and -q are one rotation.
    around = np.pad(sizes, ((2, 2), (0, 0)))  # A quick movement is also quick two steps earlier or later.
    expected = np.maximum(usual, np.maximum(around[:-4], around[4:]))
    ratios = np.where(is_moving & ~wraps & ~flips, sizes / np.where(is_moving, expected, 1), 0)
    together = (ratios > _JOINT_JUMP).sum(axis=1) >= max(2, is_moving.sum() / 2)
    flags[2:] = (together | (ratios > _LONE_JUMP).any(axis=1))[2:]  # A simulator settles after a reset.
    return flags
