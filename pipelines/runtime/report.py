"""How a job ended, by one rule for all jobs."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

# Plain text rather than an enum, so that a report stays plain data for any serialiser.
Status: TypeAlias = Literal["failed", "interrupted", "fault", "partial", "stopped", "done"]

_WORST_FIRST: tuple[Status, ...] = ("failed", "interrupted", "fault", "partial", "stopped", "done")


def worst(statuses: Iterable[str]) -> Status:
    """The status of a whole, from those of its parts."""
    present = set(statuses)
    return next((status for status in _WORST_FIRST if status in present), "done")


def status_of(*, faults: object = 0, skipped: object = 0, remaining: object = 0) -> Status:
    """The status of a job that ran to its end or its time limit. Each argument counts if it is true, or not empty.

    Args:
        faults: What it found wrong, or could not deliver.
        skipped: Input that it set aside.
        remaining: Work that the time limit left for the next run.
    """
    evidence = {"fault": faults, "partial": skipped, "stopped": remaining}
    return worst(status for status, found in evidence.items() if found)
