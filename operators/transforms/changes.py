"""What transforms did, for the receipt."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field


class Dropped(Exception):
    """A transform left the episode out. It counts as filtered, with this reason."""


@dataclass
class ColumnChange:
    """What became of one column."""

    name: str | None  # None once it is dropped.
    notes: list[str] = field(default_factory=list)
    has_new_values: bool = False


@dataclass
class Changes:
    columns: dict[str, ColumnChange] = field(default_factory=dict)  # By the name that the importer gave.
    added: dict[str, str] = field(default_factory=dict)  # New columns, with what made them.
    matched: set[str] = field(default_factory=set)  # Options that met a column, such as `--drop info`.
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def none(cls, names: Iterable[str]) -> Changes:
        return cls({name: ColumnChange(name) for name in names})

    def note(self, name: str, how: str) -> None:
        """The column that is now called `name` has other values."""
        if change := self._called(name):
            change.notes.append(how)
            change.has_new_values = True

    def drop(self, name: str, why: str) -> None:
        self.added.pop(name, None)
        if change := self._called(name):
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
        for flag, pattern in options if self.columns else ():
            if f"{flag} {pattern}" not in self.matched:
                near = [] if pattern in self.columns else difflib.get_close_matches(pattern, self.columns, 1, 0.4)
                subject = flag if pattern == "*" else f"The {flag} pattern {pattern!r}"
                yield f"{subject} matches no column that it applies to." + "".join(
                    f" Did you mean {n!r}?" for n in near
                )

    def _called(self, name: str) -> ColumnChange | None:
        return next((change for change in self.columns.values() if change.name == name), None)
