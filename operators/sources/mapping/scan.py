"""What `scan` finds in a source."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from ...records import ScannedField


@dataclass
class Scan:
    """A source's fields or topics, and a mapping that converts it as it is."""

    fields: list[ScannedField]
    episodes: int | None = None
    mapping: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)  # What the draft guesses or leaves out.


@runtime_checkable
class SupportsScan(Protocol):
    """A `Source` that is detected, and yet needs a mapping."""

    def scan(self) -> Scan: ...
