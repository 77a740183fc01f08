"""Which frame of a video belongs to which row. Counting comes first, then the listed times and the rows' timestamps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ...codecs.video import VideoFile
from ...containers.account import Account
from ...errors import SourceError
from ...model.columns import Array
from ...storage import FileInfo

_SLACK = 1e-3  # Of a frame period, for times that were summed or stored as float32.
_FIRST_SHOWN = -1e-6  # Seconds. Players hide earlier frames.


class VideoSpan(NamedTuple):
    """An episode's part of a video file, as the episode list has it. Times that it lacks are NaN."""

    episode: int
    length: int
    data: tuple[FileInfo, ...]  # Where its rows are. Empty if it is known to have none.
    start: float = math.nan
    stop: float = math.nan


class Footage(NamedTuple):
    """A video file, with all the episodes that share it."""

    file: FileInfo
    spans: tuple[VideoSpan, ...]


def shown_frames(file: VideoFile) -> range:
    return range(int(np.searchsorted(file.table.times, _FIRST_SHOWN)), len(file.table))


def overlaps(spans: Sequence[VideoSpan], period: float) -> list[tuple[VideoSpan, VideoSpan]]:
    """The spans that start inside an earlier one, each after that one."""
    timed = [span for span in spans if span.data and span.start < span.stop]
    pairs = []
    longest = None
    for span in sorted(timed, key=lambda span: span.start):
        if longest and longest.stop - span.start > period / 2:
            pairs.append((longest, span))
        if longest is None or span.stop > longest.stop:
            longest = span
    return pairs


def end_to_end(spans: Sequence[VideoSpan], period: float) -> list[VideoSpan] | None:
    """The spans in the order of their times, if they follow one another from zero without a gap."""
    ordered = sorted(spans, key=lambda span: span.start)
    time = 0.0
    for span in ordered:
        if not (abs(span.start - time) < period / 2 and span.start < span.stop):
            return None
        time = span.stop
    return ordered


class FrameMatcher:
    """Gives each row of the episodes in one video file its frame."""

    def __init__(
        self,
        camera: str,
        file: VideoFile,
        spans: Sequence[VideoSpan],
        fps: float,
        account: Account,
        *,
        may_overlap: bool,
    ) -> None:
        self.file = file
        self._camera, self._fps, self._account = camera, fps, account
        self._may_overlap = may_overlap
        self._spans = {span.episode: span for span in spans}
        self._shown = shown_frames(file)
        self._period = 1 / max(fps, float(file.table.fps))
        self._chain = end_to_end(spans, self._period)
        self._reaches_end = False
        if self._chain and self._shown:
            end = file.table.times[-1] + 1 / float(file.table.fps)
            self._reaches_end = abs(self._chain[-1].stop - end) < self._period / 2
        self._by_listed_lengths = self._count({span.episode: span.length for span in spans})
        self._by_real_lengths: Mapping[int, range | None] | None = None

    def frames(
        self, episode: int, steps: int, count_rows: Callable[[VideoSpan], int], offsets: Callable[[], Array]
    ) -> Array:
        """The frame of each of an episode's `steps` rows.

        Only where the list is in doubt are the other episodes' rows counted, and only where there is not one frame a
        row is `offsets` asked for the rows' seconds since the episode's start.
        """
        span = self._spans[episode]
        counted = self._by_listed_lengths
        if steps != span.length or (not counted and self._chain and not self._reaches_end):
            if self._by_real_lengths is None:
                lengths = {each.episode: count_rows(each) for each in self._spans.values() if each is not span}
                self._by_real_lengths = self._count(lengths | {episode: steps})
            counted = self._by_real_lengths
        if episode not in counted:
            return self._within_span(span, steps, offsets)
        frames = counted[episode]
        if frames is None:
            raise SourceError(
                f"The video {self.file.name} has one frame for each row of its episodes, but the listed from_timestamp "
                f"({span.start:.3f} s) starts this one at another frame than their rows do. Correct the times in "
                "meta/episodes, or skip the episode."
            )
        drift = abs(self._fps / float(self.file.table.fps) - 1) * (steps - 1)
        if frames != self._listed_frames(span) or drift > 1:
            self._account.warn(
                f"The clock or the listed times of {self._camera!r} do not fit its rows everywhere. "
                "It has one frame a row, so they are paired by number."
            )
        return np.arange(frames.start, frames.stop)

    def _count(self, lengths: dict[int, int]) -> Mapping[int, range | None]:
        """The frames of the episodes that counting decides. None where the list, as believable, says otherwise."""
        spans = self._chain or list(self._spans.values())
        if sum(lengths.values()) != len(self._shown) or _are_shuffled(spans):
            return {}
        if any(rival in self._rivals for rival in self._rivals.values()):
            return {}  # One of them may belong in another file, and the sum agree by chance.
        edges = accumulate((lengths[span.episode] for span in spans), initial=self._shown.start)
        counted = {span.episode: range(*edge) for span, edge in zip(spans, pairwise(edges), strict=True)}
        if not self._reaches_end or all(self._fits(span, span.length, lengths[span.episode]) for span in spans):
            return counted
        # The list cuts the whole file in another way, so one episode may have a frame too many and another too few.
        # Each recording starts with a keyframe, which may tell.
        listed = {span.episode: self._listed_frames(span) for span in spans}
        keyframes = set(self.file.table.frame_of[self.file.table.keys].tolist())
        list_fits = all(frames.start in keyframes for frames in listed.values())
        count_fits = all(frames.start in keyframes for frames in counted.values())
        if count_fits and not list_fits:
            return counted
        if list_fits and not count_fits:
            return {}
        return {episode: None for episode in counted if counted[episode].start != listed[episode].start}

    def _fits(self, span: VideoSpan, *lengths: int) -> bool:
        """Whether a span is as long as one of `lengths`, by the dataset's clock or the video's."""
        by_dataset = (span.stop - span.start) * self._fps
        return len(self._listed_frames(span)) in lengths or any(abs(by_dataset - length) < 0.5 for length in lengths)

    @cached_property
    def _choosing_times(self) -> Array:
        """Each frame's time for the rows to choose by.

        Where the listed times add up to exactly the file's frames but its clock ends elsewhere, the clock is wrong.
        By it, episodes would take their neighbours' frames.
        """
        if self._chain and not self._reaches_end and round(self._chain[-1].stop * self._fps) == len(self._shown):
            self._account.warn(
                f"The clock of {self._camera!r} does not fit the listed times, but its number of frames does. "
                "So they are timed by the dataset's fps."
            )
            return (np.arange(len(self.file.table)) - self._shown.start) / self._fps
        return self.file.table.times

    def _listed_frames(self, span: VideoSpan, times: Array | None = None) -> range:
        if times is None:
            times = self.file.table.times
        if math.isnan(span.start):
            return range(0)
        stop = span.stop
        if math.isnan(stop):
            stop = min((other.start for other in self._spans.values() if other.start > span.start), default=math.inf)
        limits = [max(span.start - self._period / 2, _FIRST_SHOWN), stop - self._period / 4]
        return range(*np.searchsorted(times, limits).tolist())

    @cached_property
    def _rivals(self) -> dict[int, int]:
        """For each episode whose listed start cannot be believed, another that claims the same frames."""
        rivals = {}
        for earlier, later in overlaps(list(self._spans.values()), self._period):
            earlier_fits, later_fits = self._fits(earlier, earlier.length), self._fits(later, later.length)
            if earlier_fits or not later_fits:
                rivals[later.episode] = earlier.episode
            if earlier_fits == later_fits:
                rivals[earlier.episode] = later.episode
        return rivals

    def _within_span(self, span: VideoSpan, steps: int, offsets: Callable[[], Array]) -> Array:
        if math.isnan(span.start):
            raise SourceError(
                f"The episode list gives no from_timestamp for {self._camera!r}, and the frames of {self.file.name} do "
                "not add up to its episodes' rows. Correct meta/episodes, or skip the episode."
            )
        if span.episode in self._rivals and not self._may_overlap:
            raise SourceError(
                f"By its from_timestamp and to_timestamp, it shares frames of {self.file.name} with episode "
                f"{self._rivals[span.episode]}. Correct meta/episodes, or skip the episode. If they do share them, "
                "use --format-option episode_list=follow."
            )
        frames = self._listed_frames(span, self._choosing_times)
        if len(frames) == steps:
            return np.arange(frames.start, frames.stop)
        nearest = self._nearest(frames, span.start + offsets())
        if (nearest == frames.start + np.arange(steps)).all():
            self._account.warn(f"{self._camera!r} has frames after the last row of an episode, which are left out.")
        else:
            self._account.guess(
                f"{self._camera!r} does not have one frame a row everywhere, so rows take the nearest frame."
            )
        return nearest

    def _nearest(self, frames: range, wanted: Array) -> Array:
        """The frames nearest to the wanted times. A neighbour's never stand in for missing ones."""
        times = self._choosing_times[frames.start : frames.stop]
        row = 0
        if len(times):
            period = 1 / self._fps
            nearest = np.searchsorted((times[1:] + times[:-1]) / 2, wanted)
            last_lasts = period
            if len(times) > 1:
                last_lasts = max(period, np.diff(times).min())
            # A video that ends one frame early is short: its last frame must not stand in for the missing one.
            end = times[-1] + 0.9 * last_lasts
            found = (abs(times[nearest] - wanted) <= period * (1 + _SLACK)) & (wanted < end)
            if found.all():
                return frames.start + nearest
            row = int(found.argmin())
        raise SourceError(
            f"The video {self.file.name} has {len(frames):,} frames for the episode's {len(wanted):,} rows, and none "
            f"near row {row:,} (at {wanted[row]:.3f} s). It is shorter than its rows or has a hole, or the episode's "
            "timestamps are wrong: restore it, or skip the episode."
        )


def _are_shuffled(spans: Sequence[VideoSpan]) -> bool:
    """Whether both the starts and the stops say that the file holds its episodes in another order."""
    starts_fall = any(first.start > second.start for first, second in pairwise(spans))
    stops_fall = any(first.stop > second.stop for first, second in pairwise(spans))
    return starts_fall and stops_fall and any(span.start > 0 for span in spans)
