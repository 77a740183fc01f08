"""Rows made relative to the window's first row of a column, and absolute again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..errors import UsageError
from ..model.columns import Array
from ..model.schema import ColumnType
from ..transforms import rotations
from .elements import Elements
from .options import Part

_POSITION = 3


@dataclass(frozen=True)
class Subtraction:
    """`values` are the target's elements as (…, rows, width), and `origin` the base's as (…, 1, width)."""

    target: Elements
    base: Elements

    def relative(self, values: Array, origin: Array) -> Array:
        difference: Array = values - origin
        return difference

    def absolute(self, values: Array, origin: Array) -> Array:
        total: Array = values + origin
        return total


@dataclass(frozen=True)
class Composition(Subtraction):
    """Poses as seen from the base pose. Each is a position, and then a rotation in the given form."""

    target_form: str
    base_form: str

    def relative(self, values: Array, origin: Array) -> Array:
        back = _matrices(origin, self.base_form).swapaxes(-1, -2)
        moves = values[..., :_POSITION] - origin[..., :_POSITION]
        return self._poses((back @ moves[..., None])[..., 0], back @ _matrices(values, self.target_form))

    def absolute(self, values: Array, origin: Array) -> Array:
        turn = _matrices(origin, self.base_form)
        positions = (turn @ values[..., :_POSITION, None])[..., 0] + origin[..., :_POSITION]
        return self._poses(positions, turn @ _matrices(values, self.target_form))

    def _poses(self, positions: Array, matrices: Array) -> Array:
        return np.concatenate([positions, rotations.convert(matrices, "matrix", self.target_form, at=0)], axis=-1)


def _matrices(poses: Array, form: str) -> Array:
    flat = rotations.convert(poses[..., _POSITION:].astype(np.float64), form, "matrix", at=0)
    return flat.reshape(*flat.shape[:-1], 3, 3)


def relations_of(part: Part, vectors: Mapping[str, ColumnType]) -> list[Subtraction]:
    """What a part's `relative` and `poses` ask for."""
    found = []
    for target, base in (part.relative or {}).items():
        each = Subtraction(Elements.among(target, vectors, "relative"), Elements.among(base, vectors, "relative"))
        if each.target.width != each.base.width:
            raise UsageError(
                f"relative= subtracts {base!r}, of {each.base.width} numbers, from {target!r}, of {each.target.width}. "
                "Take as many of each, as in {'action[:6]': 'state[:6]'}."
            )
        found.append(each)
    for target, base in (part.poses or {}).items():
        ends = Elements.among(target, vectors, "poses"), Elements.among(base, vectors, "poses")
        found.append(Composition(*ends, _form(part, ends[0]), _form(part, ends[1])))
    taken = [(each.target.column, place) for each in found for place in each.target.places.tolist()]
    for column, place in taken:
        if taken.count((column, place)) > 1:
            raise UsageError(f"{column}[{place}] is made relative twice. Name it once in relative= or poses=.")
    return found


def _form(part: Part, pose: Elements) -> str:
    form: object = part.rotation
    if isinstance(form, Mapping):
        form = form.get(pose.column)
    if not isinstance(form, str):
        raise UsageError(f"poses= needs the form of the rotation in {pose.column!r}, as in rotation='axis-angle'.")
    width = _POSITION + rotations.form_named(form).width
    if pose.width != width:
        raise UsageError(
            f"With {form}, a pose is {width} numbers, and poses= takes {pose.width} of {pose.column!r}. "
            f"Name just the position and the rotation, as in '{pose.column}[:{width}]'."
        )
    return form
