"""The report of `annotate`."""

from typing import Annotated

from .shared import CorpusPlace, IsDryRun, RuntimeReport, VersionAfter


class AnnotateReport(RuntimeReport):
    corpus: CorpusPlace
    version: VersionAfter
    dry_run: IsDryRun
    name: Annotated[str, "What the work is remembered as."]
    annotated: Annotated[int, "Episodes that this run did."]
    already_done: Annotated[int, "Selected episodes that another run had done, under this name and version."]
    stale: Annotated[int, "Those of them whose steps were trimmed or changed after the function gave its columns."]
    skipped: Annotated[int, "Episodes that lack a column of `reads`."]
    gone: Annotated[int, "Episodes that left the corpus while the function ran."]
    changed: Annotated[int, "Episodes that were edited or replaced while it ran. Their results were not stored."]
    remaining: Annotated[int, "Episodes that it did not reach. In a dry run, all that it would do."]
    columns: Annotated[list[str], "The columns that the function returned."]
    bytes_written: Annotated[int, "The size of the new shards."]
