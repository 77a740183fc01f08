"""The report of an edit."""

from typing import Annotated, NotRequired, TypedDict

from .shared import IsDryRun, JobReport, RuntimeUsage, VersionAfter


class EditCounts(TypedDict):
    deleted: Annotated[int, "Episodes that were deleted, or cut."]
    evicted: Annotated[int, "Episodes that did not fit the capacity."]
    pairs_dropped: Annotated[int, "Preference pairs that went with their episodes."]
    relabelled: NotRequired[Annotated[int, "Episodes that were relabelled."]]
    assigned: NotRequired[Annotated[int, "Episodes in which steps were set."]]
    trimmed: NotRequired[Annotated[int, "Episodes that lost steps and kept their id."]]
    split: NotRequired[Annotated[int, "Episodes that were split into pieces."]]
    steps_removed: NotRequired[Annotated[int, "Steps that were cut out."]]
    pieces: NotRequired[Annotated[int, "The episodes that splits and cuts made."]]
    columns_dropped: NotRequired[Annotated[int, "Columns that were dropped."]]
    removed: NotRequired[Annotated[int, "Episodes that went with their dataset."]]
    pairs_added: NotRequired[Annotated[int, "Preference pairs that were added."]]
    pairs_updated: NotRequired[Annotated[int, "Pairs whose votes or priors were replaced."]]
    pairs_moved: NotRequired[Annotated[int, "Pairs that followed their steps through a trim or a split."]]
    redated: NotRequired[Annotated[int, "Episodes whose time of adding lay in the future, and was set back."]]


class EditReport(EditCounts, JobReport):
    """`Edit.commit` gives this too. A count that may be absent is there only if the edit made that kind of change."""

    version: VersionAfter
    dry_run: IsDryRun
    changed: Annotated[bool, "Whether the edit changes anything."]
    episodes: Annotated[int, "The episodes in that version."]


class RelabelReport(EditReport):
    """The fields of a table of labels are there only with `--from`."""

    missing: NotRequired[Annotated[int, "Ids in the table that the corpus lacks."]]
    missing_ids: NotRequired[Annotated[list[str], "The first of them."]]
    ignored_columns: NotRequired[Annotated[list[str], "Columns of the table that name what cannot be set."]]


class TrimmedEpisode(TypedDict):
    """What a trim leaves of one episode."""

    id: Annotated[str, "The episode."]
    steps: Annotated[int, "How many it had."]
    kept: Annotated[list[list[int]], "The start and stop of each span that stays."]


class TrimReport(RuntimeUsage, EditReport):
    examined: Annotated[int, "The episodes that were chosen."]
    trims: Annotated[list[TrimmedEpisode], "The first 100 that lose steps."]
    all_idle: Annotated[int, "Episodes of which the rule would leave no step. They stay as they are."]
    all_idle_ids: Annotated[list[str], "The first of them."]
