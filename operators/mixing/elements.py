"""Some numbers of a column's rows, written as `action[:6]` or `action[:6,7:13]`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ..errors import UsageError
from ..model.columns import Array
from ..model.schema import ColumnType

_NUMBER = r"\s*(-?\d{1,9})?\s*"


@dataclass(frozen=True, eq=False)
class Elements:
    """A column, and places in its flattened rows. Without places, it stands for whole rows."""

    column: str
    type: ColumnType  # Of the whole column.
    chosen: Array | None = None

    @classmethod
    def parse(cls, text: object, type_of: Callable[[str], ColumnType]) -> Elements:
        if not isinstance(text, str):
            raise UsageError(f"Expected a column, or a part of one such as 'action[:6]'; found {text!r:.80}.")
        match = re.fullmatch(r"(.+)\[([-\d\s:,]*)\]", text)
        if not match:
            return cls(text, type_of(text))
        whole = cls(match[1], type_of(match[1]))
        pieces = [_places(piece, text, whole.width) for piece in match[2].split(",")]
        return cls(whole.column, whole.type, np.concatenate(pieces))

    @classmethod
    def among(cls, text: object, vectors: Mapping[str, ColumnType], option: str) -> Elements:
        """Those that an option names of a part's output columns."""

        def type_of(name: str) -> ColumnType:
            if name not in vectors:
                raise UsageError(f"{option}= names {name!r}. Expected one of the output vectors: {', '.join(vectors)}.")
            return vectors[name]

        return cls.parse(text, type_of)

    @property
    def width(self) -> int:
        if self.chosen is None:
            return width_of(self.type)
        return len(self.chosen)

    @property
    def places(self) -> Array:
        if self.chosen is None:
            return np.arange(self.width)
        return self.chosen

    def take(self, rows: Array) -> Array:
        """From rows with any leading axes, as a last axis of `width` numbers."""
        flat = rows.reshape(*rows.shape[: rows.ndim - len(self.type.shape or ())], width_of(self.type))
        if self.chosen is None:
            return flat
        return flat.take(self.chosen, axis=-1)


def width_of(type: ColumnType) -> int:
    return math.prod(type.shape or ())


def _places(piece: str, text: str, width: int) -> Array:
    """Unlike Python's slices, these may not reach past the row: that would be a wrong idea of the robot."""
    match = re.fullmatch(f"{_NUMBER}(:{_NUMBER})?", piece)
    places = range(0)
    if match and match[2]:
        start, stop = int(match[1] or 0), int(match[3] or width)
        if max(abs(start), abs(stop)) <= width:
            places = range(width)[start:stop]
    elif match and match[1] and -width <= int(match[1]) < width:
        places = range(width)[int(match[1]) :][:1]
    if not places:
        raise UsageError(f"Expected places or ranges within {width} numbers, as in [0] or [:3,4:7]; found {text!r}.")
    return np.array(places)
