"""Channel order, crop, resize and flip."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from ..codecs.encoded import EncodedColumn
from ..errors import EpisodeError, UsageError
from ..model.columns import Array, Column
from ..model.roles import COLOUR
from ..model.schema import ColumnType
from . import resample
from .edit import Chosen, ColumnTransform, Subject
from .rows import map_rows

_CHANNEL_COUNTS = (1, 3, 4)
_LENGTH = r"([1-9]\d{0,4})"
_SIZE = rf"{_LENGTH}(?:[x×,]{_LENGTH})?"


def _text(value: object) -> str:
    if isinstance(value, tuple | list):
        value = "x".join(map(str, value))
    return str(value).strip().lower()


def _size_in(match: re.Match[str]) -> tuple[int, int]:
    """The height and width that `_SIZE` found. One length is a square."""
    return int(match[1]), int(match[2] or match[1])


def _has_channels_first(type: ColumnType) -> bool:
    shape = type.shape or ()
    return len(shape) == 3 and shape[0] in _CHANNEL_COUNTS and shape[2] not in _CHANNEL_COUNTS


def _dimensions(type: ColumnType) -> tuple[int, int, int]:
    """Height, width and channels."""
    first, second, third = (*(type.shape or ()), 1)[:3]
    if _has_channels_first(type):
        return second, third, first
    return first, second, third


def _map_frames(name: str, column: Column, size: tuple[int, int], function: Callable[[Array], Array]) -> Column:
    """`function` sees (frames, height, width, channels), whatever the column's own arrangement."""
    old = column.type.shape or ()
    if _has_channels_first(column.type):
        type = replace(column.type, shape=(old[0], *size))
        return map_rows(name, column, type, lambda rows: np.moveaxis(function(np.moveaxis(rows, 1, 3)), 3, 1))
    shape = (*size, *old[2:])
    type = replace(column.type, shape=shape)
    return map_rows(
        name, column, type, lambda rows: function(rows.reshape(len(rows), *old[:2], -1)).reshape(-1, *shape)
    )


class _PictureEdit(ColumnTransform):
    """Applies to what looks like a picture, and to any numbers with two or three axes that are named."""

    def suits(self, subject: Subject, column: Column, chosen: Chosen) -> bool:
        shape = column.type.shape or ()
        could_be = column.type.holds_numbers and len(shape) in (2, 3) and all(shape)
        return could_be and (chosen is Chosen.BY_NAME or subject.is_picture)


@dataclass(frozen=True)
class Crop(_PictureEdit):
    size: tuple[int, int]
    corner: tuple[int, int] | None  # Top and left. None centres it.

    @classmethod
    def parse(cls, value: object) -> Self:
        match = re.fullmatch(rf"{_SIZE}(?:\+(\d{{1,5}})\+(\d{{1,5}}))?", _text(value))
        if not match:
            raise UsageError(
                f"Expected a crop as HEIGHTxWIDTH or HEIGHTxWIDTH+TOP+LEFT, such as 76x76; found {value!r}."
            )
        corner = None
        if match[3]:
            corner = int(match[3]), int(match[4])
        return cls(_size_in(match), corner)

    def __str__(self) -> str:
        if self.corner:
            return "{}x{}+{}+{}".format(*self.size, *self.corner)
        return "{}x{}".format(*self.size)

    def apply(self, subject: Subject, column: Column) -> tuple[Column, str]:
        old_height, old_width, _ = _dimensions(column.type)
        height, width = self.size
        top, left = self.corner or ((old_height - height) // 2, (old_width - width) // 2)
        if min(top, left) < 0 or top + height > old_height or left + width > old_width:
            raise EpisodeError(
                f"The crop {self} does not fit in {subject.name!r}, which is {old_height} high and {old_width} wide. "
                "Give a smaller one, or a pattern that leaves this column out."
            )
        if self.size == (old_height, old_width):
            return column, ""
        window = np.s_[:, top : top + height, left : left + width]
        cropped = _map_frames(subject.name, column, self.size, lambda frames: frames[window].copy())
        return cropped, f"cropped to {height}x{width} from row {top} and column {left}"


@dataclass(frozen=True)
class Resize(_PictureEdit):
    size: tuple[int, int]
    nearest: bool
    pads: bool

    @classmethod
    def parse(cls, value: object) -> Self:
        match = re.fullmatch(rf"{_SIZE}((?::nearest|:pad){{0,2}})", _text(value))
        if not match:
            raise UsageError(f"Expected a size as HEIGHTxWIDTH[:nearest][:pad], such as 84x84; found {value!r}.")
        return cls(_size_in(match), "nearest" in match[3], "pad" in match[3])

    def __str__(self) -> str:
        return "{}x{}".format(*self.size) + ":nearest" * self.nearest + ":pad" * self.pads

    def apply(self, subject: Subject, column: Column) -> tuple[Column, str]:
        *size, channels = _dimensions(column.type)
        if tuple(size) == self.size:
            return column, ""
        # Wide integers are ids or depths, and so is a single channel of floats, unless they are said to be colour.
        is_light = subject.type.dtype == "uint8" or (subject.type.numpy_dtype.kind == "f" and channels > 1)
        is_light = is_light or (subject.role == COLOUR and subject.type.dtype != "bool")
        how = "resized to {}x{}".format(*self.size)
        method: Callable[[Array, int, int], Array] = resample.blend
        if self.nearest or subject.must_stay_exact or not is_light:
            method = resample.nearest
            how += " by nearest neighbour"
        if self.pads:
            method = partial(resample.with_padding, method=method)
            how += ", with padding"
        return _map_frames(subject.name, column, self.size, lambda frames: method(frames, *self.size)), how


@dataclass(frozen=True)
class Flip(_PictureEdit):
    direction: str

    @classmethod
    def parse(cls, value: object) -> Self:
        if _text(value) not in _FLIPS:
            raise UsageError(f"Expected to flip vertical, horizontal or both; found {value!r}.")
        return cls(_text(value))

    def __str__(self) -> str:
        return self.direction

    def apply(self, subject: Subject, column: Column) -> tuple[Column, str]:
        axes, how = _FLIPS[self.direction]
        return _map_frames(subject.name, column, _dimensions(column.type)[:2], lambda f: np.flip(f, axes)), how


_FLIPS = {
    "vertical": ((1,), "flipped top to bottom"),
    "horizontal": ((2,), "flipped left to right"),
    "both": ((1, 2), "turned by 180°"),
}


@dataclass(frozen=True)
class Channels(_PictureEdit):
    """Exchanges red and blue, moves the channel axis, or both."""

    exchange: bool  # Red and blue.
    order: str | None  # Where the channels end up: `hwc` or `chw`.

    @classmethod
    def parse(cls, value: object) -> Self:
        parts = set(_text(value).split(","))
        colours, orders = parts & {"bgr:rgb", "rgb:bgr"}, parts & {"chw:hwc", "hwc:chw"}
        if parts != colours | orders or len(colours) > 1 or len(orders) > 1:
            raise UsageError(
                f"Expected channels as bgr:rgb, rgb:bgr, chw:hwc or hwc:chw, or two such as chw:hwc,bgr:rgb; "
                f"found {value!r}."
            )
        order = None
        if orders:
            order = orders.pop().partition(":")[2]
        return cls(bool(colours), order)

    def __str__(self) -> str:
        parts = {"hwc": ["chw:hwc"], "chw": ["hwc:chw"], None: []}[self.order]
        if self.exchange:
            parts.append("bgr:rgb")
        return ",".join(parts)

    def suits(self, subject: Subject, column: Column, chosen: Chosen) -> bool:
        if not super().suits(subject, column, chosen) or len(column.type.shape or ()) != 3:
            return False
        return bool(self.order) or self._has_colours(subject, column)

    def _has_colours(self, subject: Subject, column: Column) -> bool:
        return _dimensions(column.type)[2] in (3, 4) and not subject.must_stay_exact

    def apply(self, subject: Subject, column: Column) -> tuple[Column, str]:
        height, width, channels = _dimensions(column.type)
        notes = []
        if self.exchange and self._has_colours(subject, column):
            notes.append("red and blue exchanged")
            column = _exchange_red_and_blue(subject.name, column)
        if self.order == "chw" and not _has_channels_first(column.type):
            notes.append("channels moved first")
            type = replace(column.type, shape=(channels, height, width))
            column = map_rows(subject.name, column, type, lambda rows: np.moveaxis(rows, 3, 1))
        elif self.order == "hwc" and _has_channels_first(column.type):
            notes.append("channels moved last")
            type = replace(column.type, shape=(height, width, channels))
            column = map_rows(subject.name, column, type, lambda rows: np.moveaxis(rows, 1, 3))
        return column, ", ".join(notes)


def _exchange_red_and_blue(name: str, column: Column) -> Column:
    """JPEG files stay as they are, and their decoder does it."""
    if isinstance(column, EncodedColumn) and column.codec.name == "jpeg":
        return EncodedColumn(column.type, len(column), replace(column.codec, bgr=not column.codec.bgr), column.fetch)
    height, width, channels = _dimensions(column.type)
    order = [2, 1, 0, 3][:channels]
    return _map_frames(name, column, (height, width), lambda frames: frames[..., order])
