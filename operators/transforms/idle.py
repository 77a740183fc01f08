"""Finding the steps at which a robot rests. Trimming and idle flags share these rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash

from ..errors import EpisodeError, UsageError
from ..model.columns import Array, ColumnLike, as_column, read_all
from ..model.schema import is_under
from ..model.step_runs import StepRuns
from ..options import whole_number

_STATES = ("observation/state", "observation/qpos", "observation")
_BRISK_QUANTILE, _SHARE_OF_BRISK = 0.95, 0.05  # A rest is slower than this share of an episode's brisk steps.

Columns = Mapping[str, ColumnLike]


@dataclass(frozen=True)
class IdleRule:
    """Which steps of an episode go."""

    preset: str
    column: str | None  # What is watched, in place of the preset's choice.
    threshold: float | None
    min_steps: int  # A shorter rest stays.
    throughout: bool  # Or only at the start and the end.
    margin: int  # Steps of each rest that stay, next to the motion.

    @classmethod
    def parse(
        cls,
        preset: str = "still",
        *,
        column: str | None = None,
        threshold: float | None = None,
        min_steps: int | None = None,
        throughout: bool | None = None,
        margin: int = 0,
    ) -> Self:
        """A preset, with the settings that are given in place of its own."""
        if preset not in PRESETS:
            raise UsageError(f"Expected one of the idle rules {', '.join(PRESETS)}; found {preset!r:.80}.")
        own = PRESETS[preset]
        if threshold is None:
            threshold = own.threshold
        elif not (isinstance(threshold, Real) and 0 < float(threshold) < math.inf):
            raise UsageError(f"Expected a threshold above zero, in the column's own units; found {threshold!r:.80}.")
        else:
            threshold = float(threshold)
        if min_steps is None:
            min_steps = own.min_steps
        if throughout is None:
            throughout = own.throughout
        min_steps, margin = whole_number("min_steps", min_steps, 1), whole_number("margin", margin)
        return cls(preset, column, threshold, min_steps, bool(throughout), margin)

    @property
    def digest(self) -> str:
        """A short text that is the same for rules that are."""
        return xxhash.xxh32_hexdigest(ascii(list(vars(self).values())).encode())

    def idle(self, columns: Columns, num_steps: int) -> Array:
        """For each step, whether the rule takes it out. Only the columns that it watches are read."""
        if not num_steps:
            return np.zeros(0, bool)
        preset = PRESETS[self.preset]
        with np.errstate(invalid="ignore", over="ignore"):
            resting = preset.resting(self, columns, num_steps)
        idle = np.zeros(num_steps, bool)
        for start, stop in StepRuns.of_mask(resting).spans:
            if stop - start >= self.min_steps and (self.throughout or start == 0 or stop == num_steps):
                first = start + self.margin * (start > 0)
                idle[first : max(first, stop - self.margin * (stop < num_steps))] = True
        for start, stop in StepRuns.of_mask(~idle).spans:
            if stop - start < preset.min_motion:
                idle[start:stop] = True
            else:
                idle[stop - preset.lost_at_end : stop] = True
        return idle


def _rows(columns: Columns, name: str) -> Array:
    """A column or a group as one matrix of floats. A gap is NaN, and so is never at rest."""
    names = [column for column in columns if is_under(column, name)]
    if not names:
        raise EpisodeError(
            f"There is no column {name!r} to find rests in; the episode has {', '.join(columns) or 'none'}. "
            "Name one with --column."
        )
    parts = []
    for each in names:
        type = as_column(columns[each]).type
        if not type.is_numeric or type.is_picture:
            raise EpisodeError(f"{each!r} is {type}; expected a vector to find rests in. Name one with --column.")
        values: Any = read_all(columns[each])
        parts.append(np.ma.filled(values.astype(np.float64), np.nan).reshape(len(values), -1))
    rows = min(map(len, parts))
    return np.hstack([part[:rows] for part in parts])


def _without_gripper(actions: Array) -> Array:
    return actions[:, : max(1, actions.shape[1] - 1)]


def _is_small(vectors: Array, threshold: float | None, beside: Array | None = None) -> Array:
    """Whether each row is under the threshold; or without one, small beside the larger of these rows or of others."""
    sizes: Array = np.abs(vectors).max(axis=1, initial=0)
    if threshold is not None:
        return sizes < threshold
    usual = sizes
    if beside is not None:
        usual = np.abs(beside).max(axis=1, initial=0)
    finite = usual[np.isfinite(usual)]
    if not len(finite):
        return np.zeros(len(sizes), bool)
    return np.asarray(sizes <= _SHARE_OF_BRISK * np.quantile(finite, _BRISK_QUANTILE))


def _still(rule: IdleRule, columns: Columns, num_steps: int) -> Array:
    """The command does not change, and is either zero or leaves the robot's state as it is."""
    actions = _rows(columns, rule.column or "action")[:num_steps]
    if num_steps == 1:
        return np.zeros(1, bool)
    changes = np.diff(actions, axis=0)
    held = _is_small(changes, rule.threshold)
    held = np.append(held[0], held)
    if rule.column:
        return held
    at_rest = held & ~_state_moves(columns, num_steps)
    if not _is_continuous(columns):
        return np.asarray(at_rest)
    speeds = _without_gripper(actions)
    is_slow: Array = _is_small(speeds, rule.threshold)
    is_zero = np.asarray(~speeds.any(axis=1))
    # Positions can pass near zero too. Speeds are known by starting and ending there.
    if is_slow[0] and is_slow[-1]:
        is_zero, at_rest = is_slow, np.zeros(num_steps, bool)
    grips = np.append(False, ~_is_small(changes[:, speeds.shape[1] :], rule.threshold, changes))
    # A last value that comes to zero along with the others is no gripper.
    stops = np.append(False, ~is_zero[:-1]) & _is_small(actions, rule.threshold)
    return np.asarray(at_rest | (is_zero & (~grips | stops)))


def _is_continuous(columns: Columns) -> bool:
    """A discrete action of zero is a move like any other."""
    types = [as_column(columns[name]).type for name in columns if is_under(name, "action")]
    return any(type.numpy_dtype.kind == "f" for type in types)


def _state_moves(columns: Columns, num_steps: int) -> Array:
    moves = np.zeros(num_steps, bool)
    for name in _STATES:
        if name not in columns:
            continue
        type = as_column(columns[name]).type
        if type.is_numeric and not type.is_picture:
            changes = ~_is_small(np.diff(_rows(columns, name), axis=0), None)
            moves[:] = changes[np.minimum(np.arange(num_steps), len(changes) - 1)]
            break
    return moves


def _openpi(rule: IdleRule, columns: Columns, num_steps: int) -> Array:
    """No commanded joint velocity differs from the step before. The gripper is ignored."""
    name = rule.column or next((n for n in columns if "action" in n and n.endswith("joint_velocity")), "action")
    speeds = _rows(columns, name)[:num_steps]
    if name == "action":
        speeds = _without_gripper(speeds)
    return np.append(False, _is_small(np.diff(speeds, axis=0), rule.threshold))


def _openvla(rule: IdleRule, columns: Columns, num_steps: int) -> Array:
    """The action is next to zero, and its last value, the gripper's, is that of the last action that stays."""
    actions = _rows(columns, rule.column or "action")[:num_steps]
    is_zero = np.linalg.norm(_without_gripper(actions), axis=1) < (rule.threshold or 0)
    grip_held = np.append(True, actions[1:, -1] == actions[:-1, -1])
    return np.asarray(np.logical_and.accumulate(is_zero) | (is_zero & grip_held))


class _IdlePreset(NamedTuple):
    resting: Callable[[IdleRule, Columns, int], Array]
    threshold: float | None
    min_steps: int
    throughout: bool
    min_motion: int = 0  # A shorter stretch between rests goes too.
    lost_at_end: int = 0  # Of each stretch that stays.


PRESETS = {
    "still": _IdlePreset(_still, None, min_steps=3, throughout=False),
    "openpi": _IdlePreset(_openpi, 1e-3, min_steps=7, throughout=True, min_motion=16, lost_at_end=10),
    "openvla": _IdlePreset(_openvla, 1e-4, min_steps=1, throughout=True),
}
