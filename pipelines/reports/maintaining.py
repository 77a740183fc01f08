"""The reports of the jobs that keep a corpus in shape, and of those for its history."""

from typing import Annotated, Any, TypedDict

from ...operators.records import MeasuredColumn, Quality, TriedStorage
from .shared import CorpusPlace, IsDryRun, JobReport, RuntimeReport, VersionAfter, VersionRead, Warnings


class CorpusSize(TypedDict):
    """How much a corpus holds."""

    episodes: Annotated[int, "Stored episodes."]
    shards: Annotated[int, "Shards."]
    bytes: Annotated[int, "Their size."]


class PlannedRewrite(TypedDict):
    """The shards that were out of line when `optimize` began."""

    tasks: Annotated[int, "The pieces that the work was cut into."]
    shards: Annotated[int, "Shards to rewrite."]
    episodes: Annotated[int, "Their stored episodes."]
    bytes: Annotated[int, "The size of those episodes."]
    reasons: Annotated[dict[str, int], "The shards, by reason: `small`, `large`, `deleted`, `layout` or `overlays`."]


class ExpectedColumn(TypedDict):
    """A column whose storage would change."""

    column: Annotated[str, "Its name."]
    before: Annotated[TriedStorage, "As it is."]
    after: Annotated[TriedStorage, "As it would be."]
    psnr: Annotated[float | None, "The sample's PSNR in dB. Null if nothing is lost."]


class ExpectedLayout(TypedDict):
    """What `optimize` would make of a corpus."""

    bytes: Annotated[int, "The size of all shards afterwards."]
    columns: Annotated[list[ExpectedColumn], "The columns that would change."]


class RewriteResults(TypedDict, total=False):
    moved: Annotated[int, "Episodes that went to new shards."]
    re_encoded: Annotated[int, "Of those, the ones whose pictures lost detail."]
    shards_dropped: Annotated[int, "Shards that the corpus no longer uses."]
    shards_written: Annotated[int, "New shards."]
    bytes_written: Annotated[int, "Their size."]
    evicted: Annotated[int, "Episodes that no longer fitted the capacity."]
    pairs_dropped: Annotated[int, "Preference pairs that went with them."]
    quality: Annotated[dict[str, Quality], "By column, for the pictures that were encoded."]
    failures: Annotated[list[str], "Why shards had to be left alone."]
    after: Annotated[CorpusSize, "The corpus at the end."]
    expected: Annotated[ExpectedLayout, "An estimate, from a sample."]


class OptimizeReport(RewriteResults, RuntimeReport):
    """A dry run has `expected`. Any other has all the other fields that may be absent."""

    corpus: CorpusPlace
    version: VersionAfter
    dry_run: IsDryRun
    layout: Annotated[dict[str, int | list[str]], "The options that the corpus remembers."]
    warnings: Warnings
    measured: Annotated[list[MeasuredColumn], "The columns for which `auto` chose in this run."]
    planned: Annotated[PlannedRewrite, "The work that was found."]
    before: Annotated[CorpusSize, "The corpus at the start."]


class GcReport(JobReport):
    corpus: CorpusPlace
    version: VersionAfter
    dry_run: IsDryRun
    expired_versions: Annotated[int, "Versions that no longer open."]
    removed_files: Annotated[int, "Files that were deleted."]
    removed_bytes: Annotated[int, "Their size."]
    foreign_files: Annotated[int, "Files that are not rollmill's, and were left alone."]
    foreign: Annotated[list[str], "The first 20 of them."]
    warnings: Warnings


class LoggedCommit(TypedDict):
    """One version of a corpus."""

    version: Annotated[int, "Its number."]
    time: Annotated[str, "When it was committed, in ISO 8601 and UTC."]
    operation: Annotated[str, "What made it, such as `convert` or `delete`."]
    summary: Annotated[dict[str, Any], "The counts and details of what it changed."]
    episodes: Annotated[int, "The episodes in it."]
    tags: Annotated[list[str], "The tags that name it now."]
    expired: Annotated[bool, "Whether `gc` has given it up."]


class LogReport(JobReport):
    version: VersionRead
    tags: Annotated[dict[str, int], "Every tag of the corpus, with its version."]
    commits: Annotated[list[LoggedCommit], "Newest first, up to `limit`."]


class TagReport(JobReport):
    version: VersionAfter
    tag: Annotated[str, "The tag."]
    tagged: Annotated[int, "The version that it names, or named."]
    deleted: Annotated[bool, "Whether the tag was removed."]
    removed: Annotated[list[str], "The earlier tags that went because of `keep`."]


class Restoration(TypedDict):
    restored: Annotated[int, "The version whose contents are back."]
    episodes_before: Annotated[int, "The episodes before the rollback."]
    episodes: Annotated[int, "The episodes after it."]


class RollbackReport(Restoration, JobReport):
    version: VersionAfter
    dry_run: IsDryRun
