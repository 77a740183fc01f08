"""What the transforms that change one column at a time have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from ..model.columns import Column
from ..model.roles import DEPTH, MASK
from ..model.schema import ColumnType


class Chosen(Enum):
    """How an option picked a column."""

    BY_DEFAULT = auto()  # It has no pattern.
    BY_PATTERN = auto()
    BY_NAME = auto()


@dataclass(frozen=True)
class Subject:
    """A column as it arrived, before any edit."""

    name: str
    new_name: str
    type: ColumnType
    role: str | None

    @property
    def is_picture(self) -> bool:
        """With its channels last or first."""
        shape = self.type.shape or ()
        return self.type.is_picture or ColumnType(self.type.dtype, shape[1:] + shape[:1]).is_picture

    @property
    def must_stay_exact(self) -> bool:
        return self.role in (DEPTH, MASK)


class ColumnTransform(ABC):
    """One option's value. `str` gives the text that `parse` reads, the same for values that mean the same."""

    @classmethod
    @abstractmethod
    def parse(cls, value: object) -> Self: ...

    @abstractmethod
    def suits(self, subject: Subject, column: Column, chosen: Chosen) -> bool:
        """Whether it can apply. For a column chosen by name, False is an error."""

    @abstractmethod
    def apply(self, subject: Subject, column: Column) -> tuple[Column, str]:
        """The new column and a phrase for the receipt; or the same column, if there is nothing to do."""
