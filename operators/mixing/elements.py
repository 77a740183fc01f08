"""The numbers of a column's rows that a mix takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ..errors import UsageError
from ..model.columns import Array
from ..model.schema import ColumnType
from ..model.subscripts import Subscript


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
        subscript = Subscript.parse(text)
        whole = cls(subscript.name, type_of(subscript.name))
        if not subscript.ranges:
            return whole
        if not subscript.fits(whole.width):
            raise UsageError(
                f"Expected places or ranges within {whole.width} numbers, as in [0] or [:3,4:7]; found {text!r}."
            )
        return cls(whole.column, whole.type, subscript.places(whole.width))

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
