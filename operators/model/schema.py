"""The type of a column, and the names that columns may have."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ..errors import EpisodeError

TEXT = "str"
BYTES = "bytes"
MAX_NESTING = 32
MAX_ROW_BYTES = 256 * 2**20
RESERVED_NAMES = ("_episode", "_step")

_SMALLEST_PICTURE = 16  # Below this, arrays such as MiniGrid's 7×7×3 are codes rather than pixels.
_TYPICAL_VARIABLE_ROW = 64


@dataclass(frozen=True)
class ColumnType:
    """What one row of a column holds."""

    dtype: str  # A NumPy name, TEXT or BYTES.
    shape: tuple[int, ...] | None  # None where it varies from row to row.

    @classmethod
    def of(cls, dtype: DTypeLike, shape: Iterable[int] | None) -> ColumnType:
        """The type for a NumPy dtype, in native byte order. Object arrays hold bytes."""
        dtype = np.dtype(dtype)
        if dtype.kind == "V":
            raise EpisodeError(f"Expected numbers, text or bytes, found records ({dtype}). Give each field a column.")
        name = dtype.name
        if dtype.kind in "UT":
            name = TEXT
        elif dtype.kind in "SO":
            name = BYTES
        if shape is None:
            return cls(name, None)
        return cls(name, tuple(map(int, shape)))

    @cached_property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(object if self.dtype == BYTES else self.dtype)

    @cached_property
    def is_fixed_size(self) -> bool:
        return self.shape is not None and self.dtype not in (TEXT, BYTES)

    @cached_property
    def row_bytes(self) -> int:
        """Decoded size of a row; a nominal figure where that varies."""
        if not self.is_fixed_size:
            return _TYPICAL_VARIABLE_ROW
        return self.numpy_dtype.itemsize * math.prod(self.shape or ())

    @cached_property
    def holds_numbers(self) -> bool:
        """Real ones, or flags."""
        return self.numpy_dtype.kind in "biuf"

    @property
    def is_numeric(self) -> bool:
        """Real numbers or flags, of one shape."""
        return self.is_fixed_size and self.holds_numbers

    @property
    def is_numeric_tensor(self) -> bool:
        """Numbers of one shape, which is not empty. Complex ones count."""
        return self.is_fixed_size and self.row_bytes > 0 and self.numpy_dtype.kind in "biufc"

    @property
    def is_picture(self) -> bool:
        """Height × width, or that with 1, 3 or 4 channels last, of any number type."""
        shape = self.shape or ()
        flat_or_coloured = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))
        return self.is_fixed_size and flat_or_coloured and min(shape[:2]) >= _SMALLEST_PICTURE

    @property
    def is_frame(self) -> bool:
        """A picture, with its channels last or first."""
        shape = self.shape or ()
        return self.is_picture or ColumnType(self.dtype, shape[1:] + shape[:1]).is_picture

    @property
    def is_frame_stack(self) -> bool:
        """Several 8-bit pictures along the first axis. Three grey ones count as one with its channels first."""
        shape = self.shape or ()
        if self.dtype != "uint8" or self.is_picture or not ColumnType(self.dtype, shape[1:]).is_picture:
            return False
        return shape[0] > 1 and (len(shape), shape[0]) != (3, 3)

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype}[varies]"
        if not self.shape:
            return self.dtype
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def common_type(types: Collection[ColumnType]) -> ColumnType | None:
    """The type that holds rows of all these types, or None. Numbers promote, and a shape that varies takes any."""
    dtypes = {type.dtype for type in types}
    shapes = {type.shape for type in types}
    if None in shapes:
        shapes = {None}
    if len(shapes) > 1:
        return None
    if len(dtypes) == 1:
        return ColumnType(dtypes.pop(), shapes.pop())
    if dtypes & {TEXT, BYTES}:
        return None
    try:
        return ColumnType(np.result_type(*dtypes).name, shapes.pop())
    except TypeError:
        return None


def is_under(name: str, prefix: str) -> bool:
    """Whether a column is `prefix` itself or nested in it."""
    return name == prefix or name.startswith(prefix + "/")


def check_names(names: Iterable[str]) -> None:
    """Refuse column names that could not be read back as one nested value."""
    names = set(names)
    for name in names:
        parts = name.split("/")
        if not all(parts) or name in RESERVED_NAMES or len(parts) > MAX_NESTING or not is_storable_text(name):
            raise EpisodeError(
                f"{name!r} cannot name a column. Expected 1 to {MAX_NESTING} non-empty parts joined by '/', "
                f"other than {' and '.join(RESERVED_NAMES)}. Rename it."
            )
        for depth in range(1, len(parts)):
            group = "/".join(parts[:depth])
            if group in names:
                raise EpisodeError(f"{group!r} is both a column and the group of {name!r}. Rename one of them.")


def refuse_trailing_nul(items: Iterable[object], what: str = "A column") -> None:
    """NumPy's text type drops NULs at the end, so such text could not be read back."""
    for item in items:
        if isinstance(item, str) and item.endswith("\0"):
            raise EpisodeError(
                f"{what} holds text that ends in a NUL character, {item[-40:]!r}, which an array of text cannot keep. "
                "Strip it, or give the values as bytes."
            )


def is_storable_text(text: str) -> bool:
    """False for text with lone surrogates, as from a file name that is not UTF-8."""
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


Shapes: TypeAlias = dict[str, list[int] | None]


def is_held_to_shape(name: str) -> bool:
    return name.partition("/")[0] in ("observation", "action")


def shapes_of(types: Mapping[str, ColumnType]) -> Shapes:
    """The shapes that a dataset holds its episodes to: those of observations and actions."""
    return {
        name: None if type.shape is None else list(type.shape) for name, type in types.items() if is_held_to_shape(name)
    }


def merge_shapes(
    known: Shapes, seen: Shapes, advice: str = "Episodes of another shape need a dataset of their own."
) -> Shapes:
    """All shapes of a dataset. A column whose shape varies by step (None) is held to none."""
    merged = seen | known
    for name, shape in seen.items():
        if shape is None:
            merged[name] = None
        elif merged[name] not in (None, shape):
            raise EpisodeError(f"{name!r} has rows of shape {shape}, but this dataset's have {merged[name]}. {advice}")
    return merged
