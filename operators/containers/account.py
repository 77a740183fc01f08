"""What became of each field of a source."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from ..records import Fate


@dataclass(frozen=True)
class FieldFate:
    fate: Fate
    target: str | None  # A column, or `metadata`, `instruction` and the like.
    why: str = ""


@dataclass
class Account:
    """What became of each field of a source, and what the user should know. It ends up in the receipt."""

    MAX_MESSAGES: ClassVar[int] = 100

    fields: dict[str, FieldFate] = field(default_factory=dict)
    guesses: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def map(self, source_field: str, target: str, transformed: str = "") -> None:
        """Note where a field went. `transformed` says how its values changed, if they did."""
        fate: Fate = "renamed"
        if transformed:
            fate = "transformed"
        elif source_field == target:
            fate = "kept"
        self.fields[source_field] = FieldFate(fate, target, transformed)

    def drop(self, source_field: str, why: str) -> None:
        self.fields[source_field] = FieldFate("dropped", None, why)

    def guess(self, message: str) -> None:
        self._add(self.guesses, message)

    def warn(self, message: str) -> None:
        self._add(self.warnings, message)

    def merge(self, other: Account) -> None:
        self.fields |= other.fields
        for message in other.guesses:
            self.guess(message)
        for message in other.warnings:
            self.warn(message)

    def _add(self, messages: list[str], message: str) -> None:
        if message in messages:
            return
        if len(messages) < self.MAX_MESSAGES:
            messages.append(message)
        elif len(messages) == self.MAX_MESSAGES:
            messages.append("Further messages are not listed.")
