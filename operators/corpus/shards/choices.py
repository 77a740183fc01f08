"""The layouts that `optimize --auto` chose, and how a snapshot keeps them."""

from __future__ import annotations

import json
from dataclasses import dataclass

from ...model.schema import ColumnType
from .description import ColumnStorage

# The first release refuses new names in a snapshot's layout. So a choice is a rule whose pattern matches no column.
KEPT_UNDER = "raw_images"
_START, _END = "//auto ", "=lossless"


@dataclass(frozen=True)
class LayoutChoice:
    """For the lossless columns of one name and type."""

    column: str
    goal: str
    storage: ColumnStorage
    is_change: bool  # False if the column was best as it came, and writers go on as before.

    @property
    def key(self) -> tuple[str, ColumnType]:
        return self.column, self.storage.type

    def to_rule(self) -> str:
        plain = {"column": self.column, "goal": self.goal, "change": self.is_change} | self.storage.to_plain()
        return _START + json.dumps(plain, separators=(",", ":")) + _END

    @classmethod
    def from_rule(cls, rule: str) -> LayoutChoice:
        plain = json.loads(rule.removeprefix(_START).removesuffix(_END))
        return cls(plain["column"], plain["goal"], ColumnStorage.from_plain(plain), plain["change"])

    def __str__(self) -> str:
        stored = self.storage.describe()
        text = f"{self.column}={stored['codec']}"
        if stored["chunk"]:
            text += " " + "×".join(map(str, stored["chunk"]))
        return f"{text} ({self.goal})"


def is_choice(rule: str) -> bool:
    return rule.startswith(_START)
