"""Casts and rotations, as edits of a column."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np

from ..errors import EpisodeError, UsageError
from ..model.columns import Array, Column
from ..model.schema import ColumnType
from . import rotations
from .edit import Chosen, ColumnTransform, Subject
from .rows import map_rows

_INTEGERS = tuple(f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64))
_DTYPES = ("bool", *_INTEGERS, "float16", "float32", "float64")


def _read_fraction(text: str) -> float:
    """A number such as `255` or `1/255`, or NaN if it is none."""
    numerator, _, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        return math.nan


@dataclass(frozen=True)
class Cast(ColumnTransform):
    """Gives a column another dtype, and refuses a loss that was not asked for."""

    dtype: str
    scale: float | None = None
    round: bool = False

    @classmethod
    def parse(cls, value: Any) -> Self:
        text = value
        if not isinstance(value, str):
            text = np.dtype(value).name
        dtype, _, setting = text.strip().lower().partition(":")
        scale = None
        if setting not in ("", "round"):
            scale = _read_fraction(setting)
        if dtype not in _DTYPES or (scale is not None and not (math.isfinite(scale) and scale)):
            raise UsageError(
                f"Expected a cast as DTYPE, DTYPE:round or DTYPE:SCALE, such as uint8:255, with one of "
                f"{', '.join(_DTYPES)}; found {value!r}."
            )
        return cls(dtype, scale, bool(setting))

    def __str__(self) -> str:
        if self.scale:
            return f"{self.dtype}:{self.scale!r}"
        if self.round:
            return f"{self.dtype}:round"
        return self.dtype

    def suits(self, subject: Subject, column: Column, chosen: Chosen) -> bool:
        if chosen is not Chosen.BY_DEFAULT:
            return column.type.holds_numbers
        if self.dtype.startswith("float") and not self.scale:
            return column.type.numpy_dtype.kind == "f" and not (subject.is_picture and subject.must_stay_exact)
        return column.type.holds_numbers and subject.is_picture and not subject.must_stay_exact

    def apply(self, subject: Subject, column: Column) -> tuple[Column, str]:
        if column.type.dtype == self.dtype and not self.scale:
            return column, ""
        notes = []
        if self.scale:
            notes.append(f"multiplied by {self.scale:g}")
        if self.round and not self.dtype.startswith("float"):
            notes.append("rounded")
        notes.append(f"cast from {column.type.dtype} to {self.dtype}")
        return map_rows(subject.name, column, replace(column.type, dtype=self.dtype), self._cast), ", ".join(notes)

    def _cast(self, values: Array) -> Array:
        dtype = np.dtype(self.dtype)
        with np.errstate(all="ignore"):
            if self.scale:
                values = np.multiply(values, self.scale, dtype=np.float64)
            if self.round and dtype.kind != "f" and values.dtype.kind == "f":
                values = np.rint(values)
            cast = values.astype(dtype)
            if dtype.kind == "f":
                overflows = np.isinf(cast) & ~np.isinf(values)
                if overflows.any():
                    self._refuse(values[overflows][0], "Choose a wider type.")
                if values.dtype.kind == "f" or self.round:
                    return cast
            elif values.size:
                self._check_range(values)
            inexact = cast.astype(values.dtype) != values
            if inexact.any():
                self._refuse(
                    values[inexact][0], f"Allow rounding with {dtype}:round, or multiply first, as in {dtype}:255."
                )
        return cast

    def _check_range(self, values: Array) -> None:
        low, high = 0, 1
        if self.dtype != "bool":
            low, high = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        for extreme in (values.min().item(), values.max().item()):  # Python compares ints and floats exactly.
            if not low <= extreme <= high:
                self._refuse(extreme, "Choose a wider type, or a scale that makes it fit.")

    def _refuse(self, value: object, advice: str) -> NoReturn:
        raise EpisodeError(f"the value {value!s} cannot be cast to {self.dtype} without loss. {advice}")


@dataclass(frozen=True)
class Rotate(ColumnTransform):
    """Writes the rotations in each row in another form."""

    source: str
    target: str
    at: tuple[int, ...] | None

    @classmethod
    def parse(cls, value: object) -> Self:
        forms, has_places, places = str(value).strip().partition("@")
        source, _, target = forms.partition(":")
        if not target or (has_places and not all(place.isdecimal() for place in places.split(","))):
            raise UsageError(f"Expected a rotation as FROM:TO[@START,…], such as axis-angle:6d; found {value!r}.")
        at = None
        if places:
            at = tuple(sorted(map(int, places.split(","))))
        return cls(rotations.form_named(source).name, rotations.form_named(target).name, at)

    def __str__(self) -> str:
        if self.at:
            return f"{self.source}:{self.target}@{','.join(map(str, self.at))}"
        return f"{self.source}:{self.target}"

    def suits(self, subject: Subject, column: Column, chosen: Chosen) -> bool:
        is_meant = chosen is not Chosen.BY_DEFAULT or subject.new_name == "action"
        return is_meant and column.type.holds_numbers and bool(column.type.shape)

    def apply(self, subject: Subject, column: Column) -> tuple[Column, str]:
        def convert(rows: Array) -> Array:
            try:
                return rotations.convert(rows, self.source, self.target, at=self.at)
            except UsageError as error:
                raise EpisodeError(str(error)) from error

        shape = column.type.shape or ()
        try:
            sample = convert(np.empty((0, *shape), column.type.dtype))
        except EpisodeError as error:
            raise EpisodeError(f"{subject.name!r} is {column.type}. {error}") from error
        if self.at:
            places = self.at
        elif shape[-2:] == (3, 3):
            places = (0,)
        else:
            places = rotations.usual_places(shape[-1], self.source)
        converted = map_rows(subject.name, column, ColumnType.of(sample.dtype, sample.shape[1:]), convert)
        return converted, f"{self.source} at {' and '.join(map(str, places))} turned into {self.target}"
