"""What all reports share, and the one rule for how a job ended.

The text beside a field's type is its meaning, from which `scripts/report_reference.py` writes docs/reports.md.
"""

from collections.abc import Iterable
from typing import Annotated, Literal, TypeAlias, TypedDict

# Plain text rather than an enum, so that a report stays plain data for any serialiser.
Status: TypeAlias = Literal["failed", "interrupted", "fault", "partial", "stopped", "done"]

_WORST_FIRST: tuple[Status, ...] = ("failed", "interrupted", "fault", "partial", "stopped", "done")

CorpusPlace: TypeAlias = Annotated[str, "The corpus's path or URL."]
VersionRead: TypeAlias = Annotated[int, "The version that was read."]
VersionAfter: TypeAlias = Annotated[int, "The newest version at the end."]
IsDryRun: TypeAlias = Annotated[bool, "Whether this only tells what would happen."]
Warnings: TypeAlias = Annotated[list[str], "What deserves a look."]


class JobReport(TypedDict):
    status: Annotated[Status, "How the job ended."]


class RuntimeUsage(TypedDict):
    seconds: Annotated[float, "How long the job took."]
    workers: Annotated[int, "The most Ray workers that it had at once. 0 if it ran in its own process."]
    retries: Annotated[int, "How often a piece of work was tried again."]


class RuntimeReport(RuntimeUsage, JobReport):
    """What every job that can use workers reports."""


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
