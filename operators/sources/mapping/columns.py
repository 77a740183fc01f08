"""What a mapping does to rows, wherever they come from: joining fields, the grid, and each column's type."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...containers.account import Account
from ...errors import EpisodeError
from ...model.columns import Array, Column, ColumnLike, LazyColumn, as_column, slice_rows
from ...model.episode import count_steps, is_per_step
from ...model.schema import ColumnType
from ...model.vectors import side_by_side
from ...transforms.rows import map_rows
from .grid import SampleStream, StepGrid
from .schema import HOLD, EpisodeMapping, MappedColumn

_FLAGS = ("terminated", "truncated")


@dataclass(frozen=True)
class ColumnRows:
    """The rows that a source found for a column, or for some of its elements."""

    column: str
    rule: MappedColumn
    origin: str  # The field, for messages.
    values: ColumnLike
    times: Array | None = None  # In nanoseconds. Without them, rows pair by number.


def assemble(
    found: Sequence[ColumnRows], mapping: EpisodeMapping, account: Account, within: tuple[int, int] | None = None
) -> tuple[dict[str, ColumnLike], int]:
    """An episode's columns and its number of steps. `within` keeps the grid between two times."""
    untimed = [each for each in found if each.times is None]
    for each in untimed:
        if each.rule.sample != HOLD:
            raise EpisodeError(f"{each.column!r} has `sample: {each.rule.sample}`, which needs a `time`. Add it.")
    steps = _paired_steps(untimed, mapping.uneven, account)
    parts: dict[str, list[ColumnRows]] = defaultdict(list)
    for each in found:
        parts[each.column].append(each)
    streams = {
        id(each): SampleStream(_stream_name(each, parts), each.times, each.values, each.rule.sample, each.rule.max_age)
        for each in found
        if each.times is not None
    }
    if streams:
        assert mapping.fps
        grid = StepGrid.over(list(streams.values()), mapping.fps, within)
        if not within:
            _check_scale(grid, [len(stream.times) for stream in streams.values()], account)
        if not (within or mapping.cut or mapping.gap):  # Those mean to leave out much of a stream.
            _check_coverage(list(streams.values()), account)
        if untimed:
            grid = _beside_untimed(grid, untimed[0], steps, mapping.uneven, account)
        steps = grid.steps
    columns: dict[str, ColumnLike] = {}
    for name, own in parts.items():
        values = []
        for each in own:
            if id(each) in streams:
                stream = streams[id(each)]
                extra = grid.columns(stream, account)
                values.append(extra.pop(stream.name))
                columns |= extra
            elif len(each.values) > steps and (mapping.uneven == "trim" or len(own) > 1):
                values.append(slice_rows(each.values, 0, steps))
            else:
                values.append(each.values)
        columns[name] = _typed(name, joined(name, values, account), own[0].rule.dtype)
    return columns, steps


def _check_scale(grid: StepGrid, samples: Sequence[int], account: Account) -> None:
    """Times in another unit than is stated make an episode a thousand times too long or too short."""
    if grid.steps > 20 * max(samples):
        account.warn("Every sample is held for 20 steps or more. Check `time_unit` and `fps`.")
    elif min(samples) > 500 * grid.steps or (grid.steps == 1 and min(samples) > 10):
        account.warn("Hardly any samples become steps. Check `time_unit` and `fps`, and that the clocks agree.")


def _check_coverage(streams: Sequence[SampleStream], account: Account) -> None:
    """A sensor that died, or speaks only when its value changes, takes the rest of the episode with it."""
    spans = {stream.name: (int(stream.sorted_times[0]), int(stream.sorted_times[-1])) for stream in streams}
    lengths = {name: end - start for name, (start, end) in spans.items()}
    shared = min(end for _, end in spans.values()) - max(start for start, _ in spans.values())
    longest, shortest = max(lengths, key=lengths.__getitem__), min(lengths, key=lengths.__getitem__)
    if 2 * shared < lengths[longest]:
        account.warn(
            f"In some episodes, under half of the time of {longest!r} becomes steps. They last only while every "
            f"column has samples, and {shortest!r} is the shortest."
        )


def _stream_name(samples: ColumnRows, parts: Mapping[str, Sequence[ColumnRows]]) -> str:
    if len(parts[samples.column]) > 1:
        return f"{samples.column} ({samples.origin})"
    return samples.column


def _paired_steps(untimed: Sequence[ColumnRows], uneven: str, account: Account) -> int:
    """The steps of rows that pair by number. An observation may have one row more."""
    counts = {each.origin: len(each.values) for each in untimed}
    steps = count_steps({each.column: each.values for each in untimed})
    figures = ", ".join(f"{origin} has {count:,}" for origin, count in counts.items())
    if uneven == "trim":
        shortest = min(counts.values(), default=0)
        if len(set(counts.values())) > 1:
            extra = max(counts.values()) - shortest
            origin = min(counts, key=counts.__getitem__)
            account.warn(f"Rows are left out where {origin!r} ends first: the last {extra:,} of an episode.")
        return shortest
    for each in untimed:
        spare = len(each.values) - steps
        if spare and (spare != 1 or is_per_step(each.column)):
            raise EpisodeError(
                f"The numbers of rows disagree: {figures}. Expected {steps:,} of each, or one more of an observation. "
                "Give each its `time`, or cut all to the shortest with `uneven: trim`."
            )
    return steps


def _beside_untimed(grid: StepGrid, untimed: ColumnRows, steps: int, uneven: str, account: Account) -> StepGrid:
    """Rows without times are steps already, so the grid must come out as long as they are, give or take one."""
    account.guess("Columns without a `time` are taken to have a row for each step, from the grid's first on.")
    if uneven == "trim":
        if grid.steps != steps:
            account.warn("Rows are left out where the columns with a `time` and those without differ in length.")
        return replace(grid, steps=min(steps, grid.steps))
    if abs(grid.steps - steps) > 1:
        raise EpisodeError(
            f"The numbers of rows disagree: {untimed.origin} has {len(untimed.values):,}, and the columns with a "
            f"`time` share {grid.steps:,} steps at {grid.fps:g} a second. Check `fps`, give each column its `time`, or "
            "cut all to the shortest with `uneven: trim`."
        )
    return replace(grid, steps=max(1, steps))


def joined(name: str, parts: Sequence[ColumnLike], account: Account) -> ColumnLike:
    """Columns of one length side by side, as one vector a row. A row that lacks only some elements has NaN there."""
    if len(parts) == 1:
        return parts[0]
    columns = [as_column(part) for part in parts]
    for column in columns:
        if not column.type.is_numeric or column.type.is_picture:
            raise EpisodeError(f"{name!r} joins fields into a vector of numbers, and one of them is {column.type}.")
    vectors = side_by_side(columns)

    def read(start: int, stop: int) -> Array:
        rows = np.asanyarray(vectors.read(start, stop))
        if not vectors.gaps:
            return rows
        absent = np.ma.getmaskarray(rows)
        in_part = absent & ~absent.all(axis=1, keepdims=True)
        if in_part.any():
            if rows.dtype.kind != "f":
                raise EpisodeError(f"Row {start + in_part.any(axis=1).argmax()} of {name!r} lacks some of its fields.")
            account.warn(f"Some rows of {name!r} lack some of their fields, which are NaN.")
            rows[in_part] = np.nan
        return rows

    if any(isinstance(part, Column) for part in parts):
        return LazyColumn(vectors.type, len(vectors), read, gaps=vectors.gaps)
    return read(0, len(parts[0]))


def mapped(name: str, values: ColumnLike, function: Callable[[Array], Array]) -> ColumnLike:
    """`function` of the rows: at once for an array, and else as they are read."""
    if isinstance(values, np.ndarray) and not np.ma.isMaskedArray(values):
        return function(values)
    column = as_column(values)
    sample = function(np.empty((0, *(column.type.shape or ())), column.type.numpy_dtype))
    shape = None
    if column.type.shape is not None:
        shape = sample.shape[1:]
    return map_rows(name, column, ColumnType.of(sample.dtype, shape), function)


def _typed(name: str, values: ColumnLike, dtype: str | None) -> ColumnLike:
    """Flags are bool, and they and the reward have no axis of one."""
    if dtype is None and not is_per_step(name):
        return values
    type = as_column(values).type
    if name in ("reward", *_FLAGS) or dtype:
        if not type.holds_numbers:
            raise EpisodeError(f"{name!r} is {type}; expected numbers. Check its field, and how the file writes them.")
        if name in ("reward", *_FLAGS) and type.shape == (1,):
            values = mapped(name, values, lambda rows: rows[:, 0])
    if name in _FLAGS:
        return mapped(name, values, lambda rows: rows != 0)
    if dtype is None or dtype == type.dtype:
        return values

    def cast(rows: Array) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):
            result = rows.astype(dtype)
        lost = result != rows
        if result.dtype.kind == "f":
            lost = np.isinf(result) & ~np.isinf(rows)
        if lost.any():
            raise EpisodeError(f"{name!r} holds {rows[lost][0]}, which {dtype} cannot. Choose another `dtype`.")
        return result

    return mapped(name, values, cast)
