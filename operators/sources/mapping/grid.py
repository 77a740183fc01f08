"""Putting sensors that have times of their own onto one grid of steps. Times are whole nanoseconds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...containers.account import Account, StreamTiming
from ...errors import EpisodeError
from ...model.columns import Array, ColumnLike, LazyColumn, Values, as_column, take_rows
from ...model.schema import ColumnType
from .schema import ALL_SAMPLES, HOLD, INTERPOLATE, NANOSECONDS

_MOST_STEPS = 10_000_000
_MOST_STEPS_PER_SAMPLE = 200  # Beyond this, the times are surely in another unit.
_GAP_PERIODS = 2.5


def to_nanoseconds(times: Array, unit: str = "s") -> Array:
    """Numbers in a unit, or dates. A float gives only the digits that it can hold: 0.1 is 100,000,000."""
    if times.dtype.kind in "Mm":
        return times.astype(f"{times.dtype.kind}8[ns]").astype(np.int64)
    scale = NANOSECONDS[unit]
    largest = float(np.abs(times).max(initial=0)) * scale
    if not largest < 2**63:
        raise EpisodeError(f"{largest / scale:g} is no time in {unit}. Check `time`, and set `time_unit`.")
    if times.dtype.kind != "f":
        return times.astype(np.int64) * scale
    if times.dtype.itemsize < 8:
        times = times.astype(str).astype(np.float64)
    fractions, wholes = np.modf(times)
    finest = 1
    if largest > 2**52 and scale > 1000:  # Seconds since 1970 are exact to about a quarter of a microsecond.
        finest = 1000
    return np.asarray(wholes.astype(np.int64) * scale + np.rint(fractions * (scale / finest)).astype(np.int64) * finest)


@dataclass(frozen=True)
class SampleStream:
    """A sensor's samples: row i of `values` was taken at `times[i]`, in whole nanoseconds and in any order.

    `sample` says what a step takes: the latest sample ("hold"), a blend of those around it ("interpolate"), or "all"
    since the step before. A step whose latest sample is older than `max_age` seconds fails the episode.
    """

    name: str
    times: Array
    values: ColumnLike
    sample: str = HOLD
    max_age: float | None = None

    @cached_property
    def order(self) -> Array:
        """The rows by time. Of equal times the later row comes last, and so is the one that is held."""
        return np.argsort(self.times, kind="stable")

    @cached_property
    def sorted_times(self) -> Array:
        return np.asarray(self.times, np.int64)[self.order]


@dataclass(frozen=True)
class StepGrid:
    """Steps at a fixed rate. Each takes what was known at its time, so nothing comes from the future."""

    start: int
    fps: float
    steps: int
    earliest: int  # The first sample of any stream.

    @classmethod
    def over(cls, streams: Sequence[SampleStream], fps: float, within: tuple[int, int] | None = None) -> StepGrid:
        """The steps from the latest first sample to the earliest last one, and `within` two times if they are given."""
        for stream in streams:
            if not len(stream.times) or len(stream.times) != len(stream.values):
                raise EpisodeError(
                    f"{stream.name!r} has {len(stream.values):,} samples and {len(stream.times):,} times. "
                    "Expected one or more samples, each with a time."
                )
        last_to_start = max(streams, key=lambda stream: stream.sorted_times[0])
        first_to_end = min(streams, key=lambda stream: stream.sorted_times[-1])
        start, end = int(last_to_start.sorted_times[0]), int(first_to_end.sorted_times[-1])
        if end < start:
            raise EpisodeError(
                f"The clocks do not overlap: {_extent(first_to_end)}, and {_extent(last_to_start)}, "
                f"{(start - end) / 1e9:,.3f} s later. Give them times of one clock, in the right `time_unit`."
            )
        if within:
            if min(end, within[1]) < max(start, within[0]):
                raise EpisodeError(
                    f"All streams have samples only from {start / 1e9:,.3f} s to {end / 1e9:,.3f} s, and the episode "
                    f"lasts from {within[0] / 1e9:,.3f} s to {within[1] / 1e9:,.3f} s."
                )
            start, end = max(start, within[0]), min(end, within[1])
        last = int((end - start) * fps / 1e9) + 1
        while round(last * 1e9 / fps) > end - start:
            last -= 1
        samples = max(len(stream.times) for stream in streams)
        if last > min(_MOST_STEPS, _MOST_STEPS_PER_SAMPLE * samples):
            raise EpisodeError(
                f"{samples:,} samples span {(end - start) / 1e9:,.3f} s, which is {last + 1:,} steps at {fps:g} a "
                "second. Check `time_unit` and `fps`."
            )
        return cls(start, fps, last + 1, min(int(stream.sorted_times[0]) for stream in streams))

    @cached_property
    def times(self) -> Array:
        return np.asarray(self.start + np.rint(np.arange(self.steps) * 1e9 / self.fps).astype(np.int64))

    def columns(self, stream: SampleStream, account: Account) -> dict[str, ColumnLike]:
        """A stream with a row for each step, under its name. With "all", `info/times/<name>` is beside it."""
        latest = np.searchsorted(stream.sorted_times, self.times, "right") - 1
        ages = self.times - stream.sorted_times[latest]
        oldest = int(ages.max()) / 1e9
        account.time(stream.name, self._timing(stream, oldest))
        if stream.max_age is not None and oldest > stream.max_age:
            step = int(ages.argmax())
            raise EpisodeError(
                f"At step {step:,} ({step / self.fps:,.3f} s), the latest sample of {stream.name!r} is {oldest:.3f} s "
                f"old, and `max_age` is {stream.max_age:g} s. Raise it, or skip the episode."
            )
        if stream.sample == INTERPOLATE:
            return {stream.name: self._interpolated(stream, latest)}
        if stream.sample == ALL_SAMPLES:
            seconds = (stream.sorted_times - self.start) / 1e9
            first = np.searchsorted(stream.sorted_times, self.start - round(1e9 / self.fps), "right")
            bounds = np.concatenate([[first], latest + 1])
            return {
                stream.name: _runs(take_rows(stream.values, stream.order), bounds),
                f"info/times/{stream.name}": _runs(seconds, bounds),
            }
        return {stream.name: take_rows(stream.values, stream.order[latest])}

    def _timing(self, stream: SampleStream, oldest_held: float) -> StreamTiming:
        """The stream's figures, over the intervals that reach into the grid."""
        times = stream.sorted_times
        first = max(0, int(np.searchsorted(times, self.start, "right")) - 1)
        intervals = np.diff(times[first : int(np.searchsorted(times, self.times[-1])) + 1]) / 1e9
        apart = intervals[intervals > 0]
        gaps = 0
        if len(apart):
            gaps = int(np.count_nonzero(apart > _GAP_PERIODS * np.median(apart)))
        offset = (int(times[0]) - self.earliest) / 1e9
        return StreamTiming(len(intervals), float(apart.sum()), offset, gaps, float(apart.max(initial=0)), oldest_held)

    def _interpolated(self, stream: SampleStream, latest: Array) -> ColumnLike:
        type = as_column(stream.values).type
        if not type.is_fixed_size or type.is_picture or type.numpy_dtype.kind not in "iuf":
            raise EpisodeError(f"{stream.name!r} is {type}, which cannot be interpolated. Leave out `sample`.")
        if type.numpy_dtype.kind != "f":
            type = ColumnType("float64", type.shape)
        times = stream.sorted_times
        following = np.minimum(latest + 1, len(times) - 1)
        following = np.searchsorted(times, times[following], "right") - 1
        shares = (self.times - times[latest]) / np.maximum(1, times[following] - times[latest])
        shares = shares.reshape(-1, *[1] * len(type.shape or ()))
        before, after = (as_column(take_rows(stream.values, stream.order[rows])) for rows in (latest, following))

        def read(start: int, stop: int) -> Array:
            first, second = (np.asarray(side.read(start, stop), np.float64) for side in (before, after))
            share = shares[start:stop]
            return np.where(share > 0, first + (second - first) * share, first).astype(type.numpy_dtype)

        return LazyColumn(type, self.steps, read)


def _extent(stream: SampleStream) -> str:
    first, last = stream.sorted_times[[0, -1]] / 1e9
    return f"{stream.name!r} lasts from {first:,.3f} s to {last:,.3f} s"


def _runs(values: ColumnLike, bounds: Array) -> ColumnLike:
    """A column whose row k holds the rows from `bounds[k]` to `bounds[k + 1]`."""
    column = as_column(values)
    if column.type.shape is None or column.type.is_picture:
        raise EpisodeError(f"`sample: all` takes numbers of one shape, found {column.type}. Raise `fps` instead.")

    def read(start: int, stop: int) -> Values:
        block = np.asarray(column.read(int(bounds[start]), int(bounds[stop])))
        return list(np.split(block, bounds[start + 1 : stop] - bounds[start]))

    return LazyColumn(ColumnType(column.type.dtype, None), len(bounds) - 1, read)
