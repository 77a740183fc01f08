"""Rotations in their usual forms. Every conversion passes through unit quaternions (w, x, y, z) in float64."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from ..errors import UsageError
from ..model.columns import Array

_POSITION, _GRIPPER = 3, 1
_MATRIX_TOLERANCE = 0.02  # Loose enough for a matrix that was printed to three digits.


@dataclass(frozen=True)
class RotationForm:
    """One way to write a rotation, as `width` numbers."""

    name: str
    width: int
    to_quaternion: Callable[[Array], Array]
    from_quaternion: Callable[[Array], Array]


def convert(values: ArrayLike, source: str, target: str, *, at: int | Sequence[int] | None = None) -> Array:
    """Rewrite the rotations along the last axis, and keep the numbers around them.

    Args:
        values: Rotations alone; or poses (position, rotation); or one or two arms (position, rotation, gripper).
        source: `axis-angle`, `6d`, `matrix`, `quaternion-wxyz`, `quaternion-xyzw`, or `euler-` and three axes:
            lower case for fixed axes (`euler-xyz`), upper case for moving ones (`euler-XYZ`). Angles are in radians.
        target: Another of those.
        at: For any other layout, where each rotation starts in `values`.
    """
    old, new = form_named(source), form_named(target)
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise UsageError(f"Expected rotations as an array of numbers, found {array.dtype} of shape {array.shape}.")
    if old.name == "matrix" and array.shape[-2:] == (3, 3):
        array = array.reshape(*array.shape[:-2], 9)
    width = array.shape[-1]
    if at is None:
        starts = list(usual_places(width, source))
    else:
        starts = sorted(np.atleast_1d(at).tolist())
    parts, done = [], 0
    for start in starts:
        if not done <= start <= width - old.width:
            raise UsageError(f"Rotations of {old.width} numbers at {at} overlap, or do not fit in rows of {width}.")
        rotation = new.from_quaternion(old.to_quaternion(array[..., start : start + old.width].astype(np.float64)))
        parts += [array[..., done:start], rotation]
        done = start + old.width
    dtype: np.dtype[np.generic] = np.dtype(np.float64)
    if array.dtype.kind == "f":
        dtype = array.dtype.newbyteorder("=")
    return np.concatenate([*parts, array[..., done:]], axis=-1, dtype=dtype)


def usual_places(width: int, form: str) -> tuple[int, ...]:
    """Where the rotations start in a row of this width."""
    size = form_named(form).width
    arm = _POSITION + size + _GRIPPER
    layouts = {size: (0,), arm - _GRIPPER: (_POSITION,), arm: (_POSITION,), 2 * arm: (_POSITION, arm + _POSITION)}
    if width not in layouts:
        raise UsageError(
            f"With {form}, expected rows of {size} numbers (a rotation), {arm - _GRIPPER} (a pose), {arm} (one arm) "
            f"or {2 * arm} (two arms); found {width}. Say where each rotation starts, as in @3,10 or at=[3, 10]."
        )
    return layouts[width]


def form_named(name: str) -> RotationForm:
    spelt = name.replace("_", "-")
    match = re.fullmatch(r"euler-(?!.*(.)\1)([xyz]{3}|[XYZ]{3})", spelt)  # No axis twice in a row.
    if match:
        return RotationForm(spelt, 3, partial(_from_euler, match[2]), partial(_to_euler, match[2]))
    if spelt.lower() in _FORMS:
        return _FORMS[spelt.lower()]
    raise UsageError(
        f"Expected a rotation as {', '.join(_FORMS)}, or euler- and its axes, such as euler-xyz (fixed axes) or "
        f"euler-ZYX (moving axes); found {name!r}. Tools disagree on the order, so the name has to state it."
    )


def _unit(vectors: Array, what: str) -> Array:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    if (lengths < 1e-12).any():
        raise UsageError(f"Found {what}, which is no rotation. Check the form and where it starts.")
    unit: Array = vectors / lengths
    return unit


def _positive(quaternions: Array) -> Array:
    return np.where(quaternions[..., :1] < 0, -quaternions, quaternions)


def _from_axis_angle(vectors: Array) -> Array:
    half = np.linalg.norm(vectors, axis=-1, keepdims=True) / 2
    return np.concatenate([np.cos(half), vectors * np.sinc(half / np.pi) / 2], axis=-1)


def _to_axis_angle(quaternions: Array) -> Array:
    quaternions = _positive(quaternions)
    half = np.arctan2(np.linalg.norm(quaternions[..., 1:], axis=-1, keepdims=True), quaternions[..., :1])
    vectors: Array = 2 * quaternions[..., 1:] / np.sinc(half / np.pi)
    return vectors


def _to_matrix(quaternions: Array) -> Array:
    w, x, y, z = np.moveaxis(quaternions, -1, 0)
    rows = (
        (1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)),
        (2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)),
        (2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)),
    )
    return np.stack([entry for row in rows for entry in row], axis=-1)


def _from_matrix(matrices: Array) -> Array:
    a, b, c, d, e, f, g, h, i = np.moveaxis(matrices, -1, 0)
    # This is 4 q qᵀ, so every row is a multiple of q. The one with the largest diagonal entry is the most precise.
    outer = np.array(
        [
            [1 + a + e + i, h - f, c - g, d - b],
            [h - f, 1 + a - e - i, b + d, c + g],
            [c - g, b + d, 1 - a + e - i, f + h],
            [d - b, c + g, f + h, 1 - a - e + i],
        ]
    )
    best = np.take_along_axis(outer, outer.diagonal().argmax(axis=-1)[np.newaxis, np.newaxis], axis=0)[0]
    quaternions = _unit(np.moveaxis(best, 0, -1), "a singular matrix")
    if (np.abs(_to_matrix(quaternions) - matrices) > _MATRIX_TOLERANCE).any():
        raise UsageError("Found a matrix that stretches or mirrors, which is no rotation. Check where it starts.")
    return quaternions


def _from_6d(rows: Array) -> Array:
    """A network's output is only roughly orthonormal, so it is made so."""
    first = _unit(rows[..., :3], "a 6-D row of zeros")
    second = _unit(rows[..., 3:] - first * (first * rows[..., 3:]).sum(-1, keepdims=True), "parallel 6-D rows")
    return _from_matrix(np.concatenate([first, second, np.cross(first, second)], axis=-1))


def _from_euler(axes: str, angles: Array) -> Array:
    if axes.islower():  # Turns about fixed axes are turns about moving ones in the opposite order.
        return _from_euler(axes[::-1].upper(), angles[..., ::-1])
    first, second, third = (
        _to_matrix(_from_axis_angle(angles[..., [n]] * np.eye(3)["XYZ".index(axis)])).reshape(*angles.shape, 3)
        for n, axis in enumerate(axes)
    )
    return _from_matrix((first @ second @ third).reshape(*angles.shape[:-1], 9))


def _to_euler(axes: str, quaternions: Array) -> Array:
    """From the half sum and half difference of the outer angles, which stays exact at gimbal lock."""
    if axes.isupper():
        return _to_euler(axes[::-1].lower(), quaternions)[..., ::-1]
    i, j = "xyz".index(axes[0]), "xyz".index(axes[1])
    k = 3 - i - j
    sign = 1 if (j - i) % 3 == 1 else -1
    a, b, c, d = quaternions[..., 0], quaternions[..., 1 + i], quaternions[..., 1 + j], sign * quaternions[..., 1 + k]
    repeats = axes[0] == axes[2]
    if not repeats:  # A quarter turn about the middle axis makes it a sequence that repeats.
        a, b, c, d = a - c, b + d, c + a, d - b
    middle = 2 * np.arctan2(np.hypot(c, d), np.hypot(a, b))
    half_sum, half_difference = np.arctan2(b, a), np.arctan2(d, c)
    first, last = half_sum - half_difference, half_sum + half_difference
    if not repeats:
        middle = middle - np.pi / 2
        last = sign * last
    return np.stack([_within_half_turn(first), middle, _within_half_turn(last)], axis=-1)


def _within_half_turn(angles: Array) -> Array:
    return (angles + np.pi) % (2 * np.pi) - np.pi


def _from_quaternion(shift: int, quaternions: Array) -> Array:
    return _unit(np.roll(quaternions, shift, axis=-1), "a quaternion of zeros")


_FORMS = {
    form.name: form
    for form in (
        RotationForm("axis-angle", 3, _from_axis_angle, _to_axis_angle),
        RotationForm("6d", 6, _from_6d, lambda quaternions: _to_matrix(quaternions)[..., :6]),
        RotationForm("matrix", 9, _from_matrix, _to_matrix),
        RotationForm("quaternion-wxyz", 4, partial(_from_quaternion, 0), _positive),
        RotationForm("quaternion-xyzw", 4, partial(_from_quaternion, 1), lambda q: np.roll(_positive(q), -1, axis=-1)),
    )
}
