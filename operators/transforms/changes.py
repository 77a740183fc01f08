"""What transforms did, for the receipt."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..model.patterns import ALL


class Dropped(Exception):
    """A transform left the episode out. It counts as filtered, with this reason."""


@dataclass
class ColumnChange:
    """What became of one column."""

    name: str | None  # None once it is dropped.
    notes: list[str] = field(default_factory=list)
    has_new_values: bool = False
    is_by_user_code: bool = False


@dataclass
class Changes:
    """What the transforms did to the columns of one episode, or of several merged."""

    columns: dict[str, ColumnChange] = field(default_factory=dict)  # By the name that the importer gave.
    added: dict[str, str] = field(default_factory=dict)  # New columns, with what made them.
    matched: set[str] = field(default_factory=set)  # Options that met a column, such as `--drop info`.
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def none(cls, names: Iterable[str]) -> Changes:
        return cls({name: ColumnChange(name) for name in names})

    def note(self, name: str, how: str, *, is_by_user_code: bool = False) -> None:
        """The column that is now called `name` has other values."""
        change = self._called(name)
        if change:
            change.notes.append(how)
            change.has_new_values = True
            change.is_by_user_code |= is_by_user_code

    def drop(self, name: str, why: str) -> None:
        self.added.pop(name, None)
        change = self._called(name)
        if change:
            change.name, change.notes = None, [why]

    def merge(self, other: Changes) -> None:
        for name, change in other.columns.items():
            if name not in self.columns or len(change.notes) > len(self.columns[name].notes):
                self.columns[name] = change
        self.added |= other.added
        self.matched |= other.matched
        self.warnings += [message for message in other.warnings if message not in self.warnings]

    def unmatched(self, options: Iterable[tuple[str, str]]) -> Iterator[str]:
        """A warning for each flag and pattern that changed nothing in any episode seen."""
        if not self.columns:
            return
        for flag, pattern in options:
            if f"{flag} {pattern}" not in self.matched:
                yield self._no_match(flag, pattern)

    def _no_match(self, flag: str, pattern: str) -> str:
        subject = f"The {flag} pattern {pattern!r}"
        if pattern == ALL:
            subject = flag
        message = f"{subject} matches no column that it applies to."
        near = difflib.get_close_matches(pattern, self.columns, n=1, cutoff=0.4)
        if near and pattern not in self.columns:
            message += f" Did you mean {near[0]!r}?"
        return message

    def _called(self, name: str) -> ColumnChange | None:
        return next((change for change in self.columns.values() if change.name == name), None)
