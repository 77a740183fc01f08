"""The options of the jobs that look at a corpus."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import IO, Annotated

from ...operators.options import Argument, ColumnPatterns, Flag, Place
from .shared import ConditionOrView, CorpusAccess, Overwrite, RunOptions, SnapshotUrl, SourceAccess

FILE_FORMATS = ("csv", "json", "jsonl", "parquet")
REPORT_FORMATS = ("table", "markdown", "json")
TABLE_ROWS = 50


class ScanOptions(SourceAccess):
    """Show the fields or topics of a source, and draft the mapping that converts it."""

    source: Annotated[Place, Argument("SOURCE", "A file, folder or bucket prefix.")]
    _: KW_ONLY
    output: Annotated[Place | None, Flag("FILE", "Write the draft here, for `convert --mapping`.", "--output -o")] = (
        None
    )
    overwrite: Overwrite = False


class InfoOptions(CorpusAccess):
    """Show the datasets of a corpus, with their columns, sizes and codecs."""

    url: SnapshotUrl


class StatusOptions(CorpusAccess):
    """Show each collection run's progress, rate, mean return and success rate."""

    url: SnapshotUrl


class ReportOptions(CorpusAccess):
    """Show success and return with 95% intervals, by task, setting or metadata. Filtered episodes count."""

    url: SnapshotUrl
    by: Annotated[
        str | Sequence[str],
        Flag("FIELD,…", "Such as task,checkpoint or policy_kwargs.noise. By default, dataset.", repeated=True),
    ] = "dataset"
    _: KW_ONLY
    where: ConditionOrView = None
    format: Annotated[
        str | None,
        Flag(
            "|".join(REPORT_FORMATS),
            "By default a table, or what the name of the output file says.",
            choices=lambda: list(REPORT_FORMATS),
        ),
    ] = None
    output: Annotated[Place | None, Flag("FILE", "Write here: a name that ends in .md or .json.", "--output -o")] = None
    overwrite: Overwrite = False


class QueryOptions(CorpusAccess):
    """Run SQL over the episodes and steps of a corpus. "DESCRIBE steps" lists the columns."""

    url: SnapshotUrl
    sql: Annotated[str, Argument("SQL", "A DuckDB query over the tables episodes and steps.")]
    _: KW_ONLY
    format: Annotated[
        str | None,
        Flag(
            "|".join(("table", *FILE_FORMATS)),
            "By default a table, or what the name of the output file says.",
            choices=lambda: ["table", *FILE_FORMATS],
        ),
    ] = None
    output: Annotated[Place | IO[bytes] | None, Flag("FILE", "Write here: a path or URL.", "--output -o")] = None
    limit: Annotated[int | None, Flag("N", f"The most rows to give; a table has {TABLE_ROWS} by default.", least=1)] = (
        None
    )
    overwrite: Overwrite = False


class StatsOptions(CorpusAccess, RunOptions):
    """Show the count, range, mean, standard deviation and quantiles of columns."""

    url: SnapshotUrl
    columns: Annotated[
        ColumnPatterns,
        Flag("PATTERN", "A column, group or glob. By default, all that are shared.", "--column", repeated=True),
    ] = None
    _: KW_ONLY
    where: ConditionOrView = None
    quantiles: Annotated[
        Sequence[float] | None,
        Flag("Q", "From 0 to 1. By default 0.01, 0.1, 0.5, 0.9 and 0.99.", "--quantile", repeated=True),
    ] = None
