"""The reports of the jobs that look at a corpus."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from ...operators.records import ColumnFigures, ScannedField, StoredAs
from .adding import DatasetTally, FailedEpisode
from .shared import CorpusPlace, JobReport, RuntimeReport, Status, VersionRead, Warnings


class Totals(TypedDict):
    episodes: Annotated[int, "Stored episodes."]
    steps: Annotated[int, "Their steps."]
    shards: Annotated[int, "The shards that hold them."]
    bytes: Annotated[int, "The size of those shards."]


class ColumnInfo(StoredAs):
    """A column of a dataset. One that is stored in several ways is listed once for each."""

    name: Annotated[str, "The column."]
    bytes: Annotated[int, "Its stored size."]


class DatasetInfo(Totals):
    """What a dataset holds."""

    name: Annotated[str, "The dataset."]
    source: Annotated[str | None, "Where it was converted from, if it was."]
    not_live: Annotated[dict[str, int], "Episodes that are known but not stored, by state, such as `deleted`."]
    outdated: Annotated[int, "Episodes that an overwrite has yet to replace."]
    columns: Annotated[list[ColumnInfo], "Its columns."]


class InfoReport(Totals, JobReport):
    corpus: CorpusPlace
    version: VersionRead
    format_version: Annotated[int, "The version of the corpus format."]
    pairs: Annotated[int, "Preference pairs."]
    layout: Annotated[dict[str, int | list[str]], "The options that `optimize` has left for later writers."]
    capacity: Annotated[dict[str, int], "The most `episodes`, `steps` and `bytes`, where there is a limit."]
    datasets: Annotated[list[DatasetInfo], "In the order in which they were added."]


class RunPace(TypedDict):
    state: Annotated[
        Status | Literal["running", "silent"] | None, "How the last run stands. A `silent` one is presumed dead."
    ]
    episodes: Annotated[int | None, "How many it was asked for."]
    rate: Annotated[float | None, "Episodes a second."]
    seconds_left: Annotated[float | None, "How long it has to go, while it runs."]
    seconds_since_update: Annotated[float | None, "The age of its last commit."]
    host: Annotated[str | None, "The machine of its driver."]


class DatasetProgress(RunPace, DatasetTally):
    """How far a dataset has come. What describes a run is null if `collect` did not make the dataset."""

    name: Annotated[str, "The dataset."]
    done: Annotated[int, "The sum of `kept`, `filtered`, `failed` and `deleted`."]
    failures: Annotated[list[FailedEpisode], "The first 100 of `failed`."]


class StatusReport(JobReport):
    corpus: CorpusPlace
    version: VersionRead
    runs: Annotated[list[DatasetProgress], "One for each dataset."]


class Scores(TypedDict):
    """How well some episodes went."""

    episodes: Annotated[int, "Kept and filtered episodes."]
    filtered: Annotated[int, "Those of them that did not meet the `where` of `collect`."]
    failed: Annotated[int, "Others, which could not be played or read, and count in no figure."]
    labelled: Annotated[int, "Episodes that are marked as a success or a failure."]
    successes: Annotated[int, "Those that are marked as a success."]
    success_rate: Annotated[float | None, "`successes` over `labelled`. Null without labels."]
    success_interval: Annotated[list[float] | None, "Its lower and upper bound: Wilson, 95%."]
    mean_return: Annotated[float | None, "The mean of the finite returns. Null without any."]
    return_interval: Annotated[list[float] | None, "Its lower and upper bound: Student, 95%. Null with under two."]


class EvaluationReport(JobReport):
    corpus: CorpusPlace
    version: VersionRead
    by: Annotated[list[str], "The fields that make the groups."]
    rows: Annotated[list[dict[str, Any]], "For each group, its value of each field, and the figures that `total` has."]
    total: Annotated[Scores, "Of all the episodes, pooled."]
    warnings: Warnings
    text: Annotated[str | None, "The Markdown or JSON, if `format` or `output` asks for it."]
    output: Annotated[str | None, "Where that was written."]


class QueryReport(JobReport):
    version: VersionRead
    count: Annotated[int, "The rows that were given."]
    truncated: Annotated[bool, "Whether there were more than `limit`."]
    columns: Annotated[list[str], "The names of the result's columns."]
    rows: NotRequired[Annotated[list[dict[str, Any]], "Only without `output`: the rows, by column."]]
    output: NotRequired[Annotated[str, "Only if the rows went to a path or URL: that place."]]


class StatsReport(RuntimeReport):
    version: VersionRead
    episodes: Annotated[int, "The episodes that the figures cover."]
    steps: Annotated[int, "Their steps."]
    columns: Annotated[dict[str, ColumnFigures], "By name."]
    left_out: Annotated[dict[str, str], "Columns that have no figures, each with the reason."]


class ScanReport(JobReport):
    """What a source holds. Where it has several datasets, the figures are the first one's."""

    source: Annotated[str, "Where it is."]
    format: Annotated[str | None, "The format that `convert` finds. Null if it finds none."]
    datasets: Annotated[int, "How many datasets `convert` finds without a mapping."]
    episodes: Annotated[int | None, "How many the draft or the format gives. Null if that is unknown."]
    fields: Annotated[list[ScannedField], "Of the first episode."]
    mapping: Annotated[dict[str, Any] | None, "The draft, as `convert` takes it. Null if none is needed or found."]
    draft: Annotated[str | None, "The same as YAML, with the notes as comments."]
    notes: Annotated[list[str], "What the draft guesses or leaves out."]
    output: Annotated[str | None, "Where the draft was written."]
