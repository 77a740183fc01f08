"""Choosing each column's scale and offset from its statistics."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from ..corpus.reading.placements import Placements
from ..errors import UsageError
from ..model.columns import Array
from ..model.patterns import rule_for
from ..model.schema import ColumnType
from .normalizer import Normalizer, Scaling
from .statistics import Statistics, numeric_types

Modes: TypeAlias = str | Mapping[str, str]
Fit: TypeAlias = tuple[Array, Array]  # Scale and offset.
StatisticsOf: TypeAlias = Callable[[dict[str, ColumnType], tuple[float, ...]], Mapping[str, Statistics]]

CONSTANT_BELOW = 1e-7
_LOW, _HIGH = 0.01, 0.99
_ARM_WIDTHS = (10, 7, 8)  # Position, gripper, and a rotation as two matrix rows, an axis-angle or a quaternion.
_POSITION_WIDTH = 3


def _onto_unit_range(low: Array, high: Array, constant_below: float) -> Fit:
    varies = (high - low >= constant_below) & (high > low)
    scale = 2 / np.where(varies, high - low, 2)
    return scale, np.where(varies, -1 - scale * low, -low)


def _range(stats: Statistics, constant_below: float) -> Fit:
    return _onto_unit_range(stats.min, stats.max, constant_below)


def _max_abs(stats: Statistics, constant_below: float) -> Fit:
    """One scale for the whole column, which keeps its proportions."""
    largest = np.fmax.reduce(np.abs([stats.min, stats.max]), axis=None, initial=0)
    scale = 1 / largest if largest > constant_below else 1
    return np.full_like(stats.min, scale), np.zeros_like(stats.min)


def _gaussian(stats: Statistics, constant_below: float) -> Fit:
    scale = 1 / np.where(stats.std > constant_below, stats.std, 1)
    return scale, -stats.mean * scale


def _quantile(stats: Statistics, constant_below: float) -> Fit:
    """The middle 98% onto −1 … 1. An element that hardly ever moves, such as a gripper, goes by its full range."""
    low, high = stats.quantile(_LOW), stats.quantile(_HIGH)
    varies = high - low > constant_below
    return _onto_unit_range(np.where(varies, low, stats.min), np.where(varies, high, stats.max), constant_below)


def _absolute_action(stats: Statistics, constant_below: float) -> Fit:
    """Only positions are scaled: a rotation's entries belong together, and lie near −1 … 1 already."""
    arm = next(width for width in _ARM_WIDTHS if stats.min.size % width == 0)
    is_position = np.arange(stats.min.size) % arm < _POSITION_WIDTH
    scale, offset = _range(stats, constant_below)
    return np.where(is_position, scale, 1), np.where(is_position, offset, 0)


_FITTED: dict[str, Callable[[Statistics, float], Fit]] = {
    "range": _range,
    "max_abs": _max_abs,
    "gaussian": _gaussian,
    "quantile": _quantile,
    "absolute_action": _absolute_action,
}
_FIXED = {"identity": (1, 0), "image": (2 / 255, -1)}


def fit(placements: Placements, modes: Modes, constant_below: float, statistics: StatisticsOf) -> Normalizer:
    """A normalizer for the stored columns that `modes` names."""
    rules = _rules(placements, modes)
    if not len(placements):
        raise UsageError("Cannot fit a normalizer: the selection has no steps. Select other episodes.")
    types = numeric_types(placements, list(rules))
    chosen = {name: _mode(placements, name, type, rule_for(name, rules)) for name, type in types.items()}
    return fit_columns(types, chosen, constant_below, statistics)


def fit_columns(
    types: Mapping[str, ColumnType], chosen: Mapping[str, str], constant_below: float, statistics: StatisticsOf
) -> Normalizer:
    """A normalizer with the chosen mode for each column. `statistics` is asked only for those that need it."""
    for name, mode in chosen.items():
        _check_arms(name, types[name], mode)
    found = statistics({name: types[name] for name, mode in chosen.items() if mode in _FITTED}, (_LOW, _HIGH))

    def scaling(name: str, mode: str) -> Scaling:
        if mode in _FIXED:
            return Scaling(mode, *map(np.array, _FIXED[mode]))
        scale, offset = _FITTED[mode](found[name], constant_below)
        return Scaling(mode, scale, np.nan_to_num(offset))  # An element that never had a value is left as it is.

    return Normalizer({name: scaling(name, mode) for name, mode in chosen.items()})


def _rules(placements: Placements, modes: Modes) -> dict[str, str]:
    """A mode for each pattern. One mode alone is for the observations and actions."""
    if isinstance(modes, str):
        check_mode(modes)
        return {name: modes for name in placements.numeric() if name.partition("/")[0] in ("observation", "action")}
    if not isinstance(modes, Mapping):
        raise UsageError(f"Expected a mode, or modes by column as in {{'action': 'range'}}; found {modes!r:.80}.")
    for mode in modes.values():
        check_mode(mode)
    return dict(modes)


def check_mode(mode: str) -> None:
    known = [*_FIXED, *_FITTED]
    if mode not in known:
        raise UsageError(f"Unknown normalizer {mode!r}. Expected one of {', '.join(known)}.")


def _check_arms(name: str, type: ColumnType, mode: str) -> None:
    shape = type.shape or ()
    if mode == "absolute_action" and (len(shape) != 1 or all(shape[0] % width for width in _ARM_WIDTHS)):
        raise UsageError(
            f"{name!r} is {type}, and absolute_action needs arms of 7, 8 or 10 values side by side, each with its "
            "position first. Use range."
        )


def _mode(placements: Placements, name: str, type: ColumnType, mode: str | None) -> str:
    assert mode is not None
    if mode == "range" and placements.holds_brightness(name, type):
        return "image"  # The range of 8-bit pictures is known without reading them.
    return mode
