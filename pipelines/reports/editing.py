"""The report of an edit."""

from typing import Annotated, NotRequired, TypedDict

from .shared import IsDryRun, JobReport, VersionAfter


class EditCounts(TypedDict):
    deleted: Annotated[int, "Episodes that were deleted, or cut."]
    evicted: Annotated[int, "Episodes that did not fit the capacity."]
    pairs_dropped: Annotated[int, "Preference pairs that went with their episodes."]
    relabelled: NotRequired[Annotated[int, "Episodes that were relabelled."]]
    assigned: NotRequired[Annotated[int, "Episodes in which steps were set."]]
    steps_removed: NotRequired[Annotated[int, "Steps that were cut out."]]
    pieces: NotRequired[Annotated[int, "The episodes that a cut made of what it left."]]
    removed: NotRequired[Annotated[int, "Episodes that went with their dataset."]]
    pairs_added: NotRequired[Annotated[int, "Preference pairs that were added."]]
    pairs_updated: NotRequired[Annotated[int, "Pairs whose votes or priors were replaced."]]
    redated: NotRequired[Annotated[int, "Episodes whose time of adding lay in the future, and was set back."]]


class EditReport(EditCounts, JobReport):
    """`Edit.commit` gives this too. A count that may be absent is there only if the edit made that kind of change."""

    version: VersionAfter
    dry_run: IsDryRun
    changed: Annotated[bool, "Whether the edit changes anything."]
    episodes: Annotated[int, "The episodes in that version."]
