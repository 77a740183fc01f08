"""The parts of reports that operators fill in. The text beside a field's type is its meaning, for docs/reports.md."""

from typing import Annotated, Any, Literal, TypeAlias, TypedDict

Fate: TypeAlias = Literal["kept", "renamed", "transformed", "dropped"]
# A number, or lists of numbers in the shape of a row.
Figures: TypeAlias = float | list[Any]


class StoredAs(TypedDict):
    """A column's type, and how it is stored."""

    dtype: Annotated[str, "The type of its values."]
    shape: Annotated[list[int] | None, "The shape of a row. Null if it varies."]
    codec: Annotated[str, "Its codec or compressor, or `parquet`."]
    lossy: Annotated[bool, "Whether that codec loses detail."]
    chunk: Annotated[list[int] | None, "The shape of a chunk, time first. Null if it has no chunks."]


class TriedStorage(StoredAs):
    """One way to store a column, as a sample of it fared."""

    bytes: Annotated[int, "The size of the whole column."]
    windows_per_second: Annotated[int | None, "Random reads of two rows, on one core. Null without a sample."]


class MeasuredColumn(TypedDict):
    """A column or array for which `auto` tried layouts."""

    column: Annotated[str, "Its name."]
    goal: Annotated[str, "`size`, `balanced`, or `batches` for a wide column that is too large to keep decoded."]
    candidates: Annotated[list[TriedStorage], "What was tried. The first is how it was stored."]
    chosen: Annotated[int, "Which of them was taken, counted from 0."]


class Quality(TypedDict):
    """What encoding cost a sample of a column's frames."""

    psnr: Annotated[float | None, "The PSNR in dB. Null if nothing was lost."]
    frames: Annotated[int, "How many frames were compared."]


class StreamFigures(TypedDict):
    """How a sensor's samples lay on the grid of steps, over the episodes that were read. Times are in seconds."""

    rate: Annotated[float | None, "Samples a second. Null if there was only one."]
    offset: Annotated[float, "The most by which its first sample came after an episode's first of any stream."]
    gaps: Annotated[int, "Intervals between its samples that are over 2.5 times the episode's usual one."]
    longest_interval: Annotated[float, "The longest time between two of its samples."]
    oldest_held: Annotated[float, "The greatest age that its latest sample had at a step."]


class ScannedField(TypedDict):
    """A field of a source's first episode, or a topic of a log."""

    name: Annotated[str, "As a mapping names it."]
    type: Annotated[str, "Of a row, or of a message."]
    count: Annotated[int | None, "Its rows or messages. Null for a single value."]
    rate: Annotated[float | None, "Rows a second. Null if it has no times."]


class ColumnFigures(TypedDict):
    """A column's statistics. Each figure has the shape of a row, or one value a channel for pictures."""

    count: Annotated[int, "Rows."]
    missing: Annotated[Figures, "Values that were left out: gaps, NaN and infinities."]
    min: Annotated[Figures, "The least value."]
    max: Annotated[Figures, "The greatest value."]
    mean: Annotated[Figures, "The mean."]
    std: Annotated[Figures, "The standard deviation, with divisor N."]
    quantiles: Annotated[dict[str, Figures], "By fraction, such as `0.99`."]
    quantile_error: Annotated[float, "The most by which a quantile's rank is off, as a fraction. 0 if they are exact."]
