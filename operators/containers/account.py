"""What became of each field of a source."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from ..model.columns import Array
from ..records import Fate, StreamFigures


@dataclass(frozen=True)
class FieldFate:
    fate: Fate
    target: str | None  # A column, or `metadata`, `instruction` and the like.
    why: str = ""


@dataclass(frozen=True)
class StreamTiming:
    """How a sensor's samples lay in time, over one or more episodes. Times are in seconds."""

    intervals: int  # Between its samples.
    seconds: float  # That those add up to.
    offset: float  # Of its first sample, after the first of any stream.
    gaps: int
    longest_interval: float
    oldest_held: float

    def __add__(self, other: StreamTiming) -> StreamTiming:
        return StreamTiming(
            self.intervals + other.intervals,
            self.seconds + other.seconds,
            max(self.offset, other.offset, key=abs),
            self.gaps + other.gaps,
            max(self.longest_interval, other.longest_interval),
            max(self.oldest_held, other.oldest_held),
        )

    def to_plain(self) -> StreamFigures:
        rate = None
        if self.seconds:
            rate = self.intervals / self.seconds
        return {
            "rate": rate,
            "offset": self.offset,
            "gaps": self.gaps,
            "longest_interval": self.longest_interval,
            "oldest_held": self.oldest_held,
        }


@dataclass
class Account:
    """What became of each field of a source, and what the user should know. It ends up in the receipt."""

    MAX_MESSAGES: ClassVar[int] = 100

    fields: dict[str, FieldFate] = field(default_factory=dict)
    guesses: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    streams: dict[str, StreamTiming] = field(default_factory=dict)
    joins: dict[str, list[str]] = field(default_factory=dict)  # A column's fields, in the first episode that had it.

    def map(self, source_field: str, target: str, transformed: str = "") -> None:
        """Note where a field went. `transformed` says how its values changed, if they did."""
        fate: Fate = "renamed"
        if transformed:
            fate = "transformed"
        elif source_field == target:
            fate = "kept"
        self.fields[source_field] = FieldFate(fate, target, transformed)

    def drop(self, source_field: str, why: str) -> None:
        self.fields[source_field] = FieldFate("dropped", None, why)

    def guess(self, message: str) -> None:
        self._add(self.guesses, message)

    def warn(self, message: str) -> None:
        self._add(self.warnings, message)

    def time(self, stream: str, timing: StreamTiming) -> None:
        """Add an episode's figures of a stream that was put on a grid."""
        if stream in self.streams:
            timing += self.streams[stream]
        self.streams[stream] = timing

    def join(self, column: str, fields: list[str]) -> None:
        """Note the fields of an episode's column. A pattern may find others in each file, or another order."""
        first = self.joins.setdefault(column, fields)
        if fields != first:
            self.warn(
                f"{column!r} joins {', '.join(first):.200} in some episodes, and {', '.join(fields):.200} in others, "
                "so its elements do not mean the same in all. Name the fields one by one."
            )

    def merge(self, other: Account) -> None:
        self.fields |= other.fields
        for column, fields in other.joins.items():
            self.join(column, fields)
        for stream, timing in other.streams.items():
            self.time(stream, timing)
        for message in other.guesses:
            self.guess(message)
        for message in other.warnings:
            self.warn(message)

    def _add(self, messages: list[str], message: str) -> None:
        if message in messages:
            return
        if len(messages) < self.MAX_MESSAGES:
            messages.append(message)
        elif len(messages) == self.MAX_MESSAGES:
            messages.append("Further messages are not listed.")


def warn_of_single_steps(bounds: Array, advice: str, account: Account) -> None:
    """Where most episodes have one step, the cuts are probably not what was meant."""
    count, single = len(bounds) - 1, np.count_nonzero(np.diff(bounds) == 1)
    if single > max(2, count / 2):
        account.warn(f"{single:,} of {count:,} episodes have one step. {advice}")
