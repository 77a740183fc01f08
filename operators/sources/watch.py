"""Telling whether a source still is what was planned, without a clock."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from ..containers.listing import fingerprint
from .blame import is_source_fault
from .source import Plan, Source


@dataclass
class Watch:
    """The version of each episode of a source, as of the last look."""

    files: str | None = None  # A fingerprint of their versions, from before the episodes were listed.
    versions: dict[str, str] = field(default_factory=dict)

    def plan(self, source: Source, *, expects_work: bool) -> Plan:
        """A run that may find nothing to do lists no files. If it does find work, its first look plans again."""
        if expects_work:
            self.files = _files_of(source)
        return self._plan(source)

    def _plan(self, source: Source) -> Plan:
        plan = source.plan()
        self.versions = {entry.key: entry.version for entry in plan.entries}
        return plan

    def look_again(self, open: Callable[[], Source]) -> None:
        """Plan again, if any file has changed. A source that cannot be read now vouches for no episode."""
        try:
            with open() as source:
                files = _files_of(source)
                if files != self.files:
                    self.files = files
                    self._plan(source)
        except Exception as error:
            if not is_source_fault(error):
                raise
            self.files, self.versions = None, {}


def _files_of(source: Source) -> str:
    return fingerprint(sorted(source.file_versions().items()))
