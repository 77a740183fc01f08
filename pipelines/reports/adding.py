"""The reports of the jobs that add data."""

from typing import Annotated, Literal, NotRequired, TypedDict

from ...operators.records import Fate, Quality, StoredAs, StreamFigures
from .shared import CorpusPlace, IsDryRun, JobReport, RuntimeReport, Status, Warnings


class FailedEpisode(TypedDict):
    """An episode that could not be played."""

    episode: Annotated[int, "Its number in the run."]
    seed: Annotated[int | None, "The seed of its reset."]
    reason: Annotated[str, "What went wrong."]
    task: NotRequired[Annotated[str, "Its task, in the report of a suite."]]


class Averages(TypedDict):
    mean_steps: Annotated[float | None, "The mean length of the kept and filtered episodes. Null without any."]
    mean_return: Annotated[float | None, "Their mean return. Null without rewards."]
    labelled: Annotated[int, "How many of them are marked as a success or a failure."]
    success_rate: Annotated[float | None, "The share of successes among those that have a label. Null without any."]


class DatasetTally(Averages):
    """What has become of a dataset's episodes, over all runs."""

    kept: Annotated[int, "Episodes that are stored."]
    filtered: Annotated[int, "Episodes that did not meet `where`."]
    failed: Annotated[int, "Episodes that failed, which the next run tries again."]
    deleted: Annotated[int, "Episodes that were deleted or evicted."]
    steps: Annotated[int, "The steps of the stored episodes."]


class Prediction(Averages):
    """What the missing episodes would cost, going by a few."""

    tried: Annotated[int, "Episodes that were played to find out."]
    seconds: Annotated[float, "How long the run would take."]
    workers: Annotated[int, "On how many workers."]
    bytes: Annotated[int, "What it would store."]
    memory_per_worker: Annotated[int, "The bytes of memory that a worker would need."]
    kept: Annotated[int, "Episodes that it would keep."]
    steps: Annotated[int, "Their steps."]


class CollectProgress(JobReport):
    already_there: Annotated[int, "Episodes that other runs had settled."]
    collected: Annotated[int, "Episodes that this run stored."]
    filtered: Annotated[int, "Episodes that this run played, and that did not meet `where`."]
    failed: Annotated[int, "Episodes that failed in this run."]
    remaining: Annotated[int, "Episodes that are still to play."]
    warnings: Warnings
    prediction: NotRequired[Annotated[Prediction, "Only in a dry run that had something to play."]]


class CollectReport(CollectProgress, RuntimeReport):
    """`episodes` is the sum of `already_there`, `collected`, `filtered`, `failed` and `remaining`."""

    corpus: CorpusPlace
    version: Annotated[int | None, "The newest version. Null if the corpus does not exist yet."]
    name: Annotated[str, "The dataset. With tasks, each has the dataset NAME/TASK."]
    dry_run: IsDryRun
    episodes: Annotated[int, "How many were asked for, over all tasks. An estimate until `steps` or `keep` is reached."]
    failures: Annotated[list[FailedEpisode], "The first 100 of the dataset's failed episodes."]
    dataset: Annotated[DatasetTally, "The episodes that were asked for, as they stand now."]


class CurationLost(TypedDict):
    """Work done by hand that a conversion could not keep."""

    deletions: Annotated[int, "Deleted episodes that may come back."]
    labels: Annotated[int, "Relabellings."]
    pairs: Annotated[int, "Preference pairs."]
    edits: Annotated[int, "Episodes whose steps were edited."]


class ConvertCounts(TypedDict):
    found: Annotated[int, "Episodes in the source. It is the sum of the next five."]
    converted: Annotated[int, "Episodes that this run stored."]
    already_there: Annotated[int, "Episodes that needed no work."]
    filtered: Annotated[int, "Episodes that `where`, `limit` or a transform left out."]
    failed: Annotated[int, "Episodes that could not be converted."]
    remaining: Annotated[int, "Episodes that were not reached, or that a dry run would convert."]
    replaced: Annotated[int, "Of `converted`, those that had changed in the source."]
    deleted: Annotated[int, "Episodes that were deleted from the corpus, and so are not added again."]
    removed: Annotated[int, "Stored episodes that were removed because the source no longer has them."]
    kept: Annotated[int, "Stored episodes that stay although the source differs."]
    overwritten: Annotated[int, "Of `converted`, those that an overwrite replaced."]
    dropped: Annotated[int, "Stored episodes that an overwrite dropped."]
    outdated: Annotated[int, "Stored episodes that an overwrite has yet to replace."]
    pairs_brought: Annotated[int, "Preference pairs that were added or updated."]
    pairs_disputed: Annotated[int, "Pairs that keep the corpus's votes although the source has others."]
    curation_lost: Annotated[CurationLost, "What could not be kept."]
    bytes: Annotated[int, "The size of what was to be read."]
    tasks: Annotated[int, "The pieces that the reading was cut into."]


class SourceField(TypedDict):
    """What became of a field of the source."""

    fate: Annotated[Fate, "Whether it is stored, and as it was."]
    target: Annotated[str | None, "Its column, or `metadata`, `instruction` and the like. Null if it was dropped."]
    why: Annotated[str, "The reason, or empty."]


class EpisodeReason(TypedDict):
    """Why an episode of a source is not stored as it is there."""

    key: Annotated[str, "Its key in the dataset."]
    reason: Annotated[str, "The reason."]


class DatasetReceipt(ConvertCounts):
    """The account of one dataset's conversion."""

    job: Annotated[Literal["convert"], "The job that wrote it."]
    name: Annotated[str, "The dataset."]
    source: Annotated[str, "Where it came from."]
    revision: Annotated[str | None, "The commit that was read, for a source on the Hub."]
    licence: Annotated[str | None, "What the source's data card states."]
    format: Annotated[str, "The source's format."]
    columns: Annotated[dict[str, StoredAs], "By name."]
    fields: Annotated[dict[str, SourceField], "By their names in the source."]
    streams: Annotated[dict[str, StreamFigures], "By column, for those that were put on a grid of steps."]
    guesses: Annotated[list[str], "What the source did not say, and was assumed."]
    warnings: Warnings
    failures: Annotated[list[EpisodeReason], "The first 100 of `failed`."]
    kept_episodes: Annotated[list[EpisodeReason], "The first 100 of `kept`."]
    quality: Annotated[dict[str, Quality], "By column, for the pictures that were encoded."]
    frames_checked: Annotated[int, "Frames that were decoded as a check."]


class UnreadableSource(TypedDict):
    """A dataset that could not be opened."""

    source: Annotated[str, "Where it is."]
    reason: Annotated[str, "What is wrong."]


class ConvertReport(ConvertCounts, RuntimeReport):
    """The counts are the sums of those of the datasets."""

    corpus: CorpusPlace
    version: Annotated[int | None, "The newest version. Null if the corpus does not exist yet."]
    dry_run: IsDryRun
    datasets: Annotated[list[DatasetReceipt], "One for each dataset that was found."]
    unreadable: Annotated[list[UnreadableSource], "What was set aside whole."]
    ignored_files: Annotated[int, "Files that are part of no dataset."]
    ignored: Annotated[list[str], "The first 20 of them."]


class StepReport(TypedDict):
    """A step of a job file. One that got far enough also has every field of its job's report.

    A matrix has `cells` instead, with a report of `collect` for each. `call` has `function` and `result`.
    """

    step: Annotated[str, "The job's name."]
    status: Annotated[Status | Literal["not run"], "How it ended."]


class JobFileReport(TypedDict):
    """A detached job has only just begun, so it has no `dry_run` or `seconds`, and no steps."""

    status: Annotated[Status | Literal["submitted"], "The worst of the steps', or `submitted` with `detach`."]
    dry_run: NotRequired[IsDryRun]
    seconds: NotRequired[Annotated[float, "How long all steps took."]]
    steps: Annotated[list[StepReport], "In the file's order."]
    advice: NotRequired[Annotated[str | None, "The step at fault, and what to do. Null if the job is done."]]
    submission_id: NotRequired[Annotated[str, "Only with `submit`: Ray's name for the job."]]
    dashboard: NotRequired[Annotated[str, "Only with `submit`: where it was sent."]]
