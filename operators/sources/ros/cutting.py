"""Cutting a long log into episodes. Cuts are in log time, so each episode is as if it had been recorded alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import EpisodeError
from ..mapping.schema import EpisodeMapping
from .decoding import decode
from .episode import LogEpisode, described_by, messages_of, static_topics
from .fields import TopicField, no_topic
from .log import RobotLog
from .parts import LogMessage

_ENDING_WORDS = ("", "stop", "end", "idle")


def cut_log(log: RobotLog, mapping: EpisodeMapping, whole: LogEpisode) -> Iterator[LogEpisode]:
    if mapping.marker:
        spans = _by_marker(log, mapping, mapping.marker)
    elif mapping.gap:
        spans = _by_gap(log, mapping, round(mapping.gap * 1e9))
    else:
        spans = _by_ranges(log, mapping)
    static = static_topics(mapping)
    sources = [part.source for column in mapping.columns.values() for part in column.parts]
    latched = messages_of(log, mapping, static + described_by(mapping))
    latest: dict[object, LogMessage] = {}
    message = next(latched, None)
    for span in spans:
        while message and message.logged < span[0]:
            name, data = message.topic.name, bytes(message.data)
            if any(TopicField.find(text, [name]) for text in static):
                latest[data] = message._replace(data=data, place=None)
            elif not any(TopicField.find(text, [name]) for text in sources):
                latest[name] = message._replace(data=data, place=None)
            message = next(latched, None)
        yield whole._replace(span=span, part_spans=log.spans, earlier=tuple(latest.values()))


def _by_marker(log: RobotLog, mapping: EpisodeMapping, marker: str) -> list[tuple[int, int]]:
    marks: list[tuple[int, bool]] = []
    last: Any = None
    for message in messages_of(log, mapping, [marker]):
        field = TopicField.find(marker, [message.topic.name])
        assert field
        if not field.path:
            marks.append((message.logged, True))
            continue
        value = field.of(decode(message))
        if not isinstance(value, str | int | float | np.generic):
            raise EpisodeError(f"The marker {marker} is no flag, number or text. Name a field that is, or the topic.")
        if value != last:
            is_off = not value or str(value).strip().lower() in _ENDING_WORDS
            marks.append((message.logged, not is_off))
        last = value
    if not TopicField.find(marker, log.topics):
        raise no_topic(marker, log.topics)
    marks = [*sorted(marks, key=lambda mark: mark[0]), (log.span()[1], False)]
    spans = [(start, marks[number + 1][0]) for number, (start, is_on) in enumerate(marks) if is_on]
    if not spans:
        raise EpisodeError(f"The marker {marker} never starts an episode. Check it, or leave it out.")
    return spans


def _by_gap(log: RobotLog, mapping: EpisodeMapping, gap: int) -> list[tuple[int, int]]:
    """A gap is a silence of any of the columns' topics, as when only the commands pause."""
    sources = [part.source for column in mapping.columns.values() if not column.optional for part in column.parts]
    runs: dict[str, list[list[int]]] = {}
    for message in messages_of(log, mapping, sources):
        own = runs.setdefault(message.topic.name, [])
        if not own or message.logged - own[-1][1] > gap:
            own.append([message.logged, message.logged + 1])
        own[-1][1] = max(own[-1][1], message.logged + 1)
    for source in sources:
        if not TopicField.find(source, log.topics):
            raise no_topic(source, log.topics)
    # Each span reaches out a little, so that it has the samples that are held at its ends.
    reach = min(gap // 2, 10**9)
    edges = sorted(
        (time, step) for own in runs.values() for run in own for time, step in zip(run, (1, -1), strict=True)
    )
    spans, active = [], 0
    for number, (time, step) in enumerate(edges):
        active += step
        if active == len(runs):
            spans.append((max(0, time - reach), edges[number + 1][0] + reach))
    if not spans:
        raise EpisodeError(f"With `gap: {gap / 1e9:g}`, the columns' topics never speak at one time. Raise it.")
    return spans


def _by_ranges(log: RobotLog, mapping: EpisodeMapping) -> list[tuple[int, int]]:
    first, end = log.span()
    for start, stop in mapping.ranges:
        if first + start * 1e9 >= end:
            raise EpisodeError(
                f"The range from {start:g} s to {stop:g} s is after the log, which lasts {(end - first) / 1e9:.3f} s. "
                "Count seconds from its first message."
            )
    return [(first + round(start * 1e9), min(end, first + round(stop * 1e9))) for start, stop in mapping.ranges]
