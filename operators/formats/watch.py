"""Telling whether a source still is what was planned, without a clock."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from .blame import is_source_fault
from .source import Plan, Source


@dataclass
class Watch:
    """The version of each episode of a source, as of the last look."""

    files: Mapping[str, str] = field(default_factory=dict)  # Their versions, from before the episodes were listed.
    versions: dict[str, str] = field(default_factory=dict)

    def plan(self, source: Source) -> Plan:
        self.files = source.file_versions()
        plan = source.plan()
        self.versions = {entry.key: entry.version for entry in plan.entries}
        return plan

    def look_again(self, open: Callable[[], Source]) -> None:
        """Plan again, if any file has changed. A source that cannot be read now vouches for no episode."""
        try:
            with open() as source:
                if source.file_versions() != self.files:
                    self.plan(source)
        except Exception as error:
            if not is_source_fault(error):
                raise
            self.files, self.versions = {}, {}
