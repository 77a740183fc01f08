"""The reports of the jobs that write files for other tools."""

from typing import Annotated, Literal, TypeAlias, TypedDict

from ...operators.records import MeasuredColumn
from .shared import IsDryRun, JobReport, RuntimeReport, VersionRead

ArrayOutcome: TypeAlias = Literal["rewritten", "remaining", "in_shape", "left", "skipped"]


class ExportReport(RuntimeReport):
    """An export that its time limit stops does not open, so its status is `fault`."""

    dry_run: IsDryRun
    finished: Annotated[bool, "Whether the export is whole and in its place."]
    resumable: Annotated[bool, "Whether the next run goes on from here, if it is not."]
    up_to_date: Annotated[bool, "Whether `--update` found nothing to write."]
    kept_files: Annotated[int, "The earlier export's files that `--update` did not write again."]
    replaces: Annotated[bool, "Whether the destination held an earlier export."]
    destination: Annotated[str, "Where it goes."]
    revision: Annotated[str | None, "On the Hub, the commit that holds it."]
    format: Annotated[str, "Its format."]
    version: VersionRead
    episodes: Annotated[int, "The episodes in it."]
    steps: Annotated[int, "Their steps."]
    left_out: Annotated[dict[str, str], "What the format cannot hold, each with the reason."]
    filled: Annotated[dict[str, str], "What the format needs and the corpus lacks, each with what was written."]
    changed: Annotated[dict[str, str], "What the format holds in another form, each with how."]


class CardReport(JobReport):
    version: VersionRead
    episodes: Annotated[int, "The episodes that the card describes."]
    steps: Annotated[int, "Their steps."]
    licences: Annotated[dict[str, str | None], "By dataset. Null where its source states none."]
    output: Annotated[str | None, "The file that was written."]
    markdown: Annotated[str, "The card."]


class ArrayChunking(TypedDict):
    """How a Zarr array is stored."""

    chunks: Annotated[list[int], "The shape of a chunk."]
    shards: Annotated[list[int] | None, "The shape of a Zarr shard, if it has them."]
    compression: Annotated[str, "Its compressor."]
    bytes: Annotated[int | None, "The size of its chunks. Null until they are written."]


class RechunkedArray(TypedDict):
    """What became of an array. What describes it is null if its metadata could not be read."""

    path: Annotated[str, "Its path in the store."]
    outcome: Annotated[ArrayOutcome, "The count of the report that it is part of."]
    why: Annotated[str, "The reason for that, or empty."]
    shape: Annotated[list[int] | None, "Its shape."]
    dtype: Annotated[str | None, "The type of its values."]
    absent_files: Annotated[int | None, "Chunks or shards that have no file, and read as the fill value."]
    before: Annotated[ArrayChunking | None, "As it was."]
    after: Annotated[ArrayChunking | None, "As it is to be. Null if it stays as it was."]


class RechunkReport(RuntimeReport):
    dry_run: IsDryRun
    source: Annotated[str, "The store that was read."]
    destination: Annotated[str | None, "The new store. Null in place."]
    rewritten: Annotated[int, "Arrays that got new chunks."]
    in_shape: Annotated[int, "Arrays that were already as asked."]
    left: Annotated[int, "Arrays that were not chosen."]
    skipped: Annotated[int, "Arrays that cannot be read."]
    remaining: Annotated[int, "Arrays that are still to rewrite."]
    recovered: Annotated[list[str], "Arrays whose interrupted swap was finished first."]
    measured: Annotated[list[MeasuredColumn], "The arrays for which `auto` chose in this run."]
    arrays: Annotated[list[RechunkedArray], "Every array of the store."]
