"""What a column takes from each message of its topic."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...codecs.chunk import Bytes
from ...errors import EpisodeError
from ...model.columns import Array, ColumnLike
from ...storage.ranges import ByteSpan
from . import pictures
from .decoding import MessagePattern, decode_typed, span_of
from .fields import TopicField, as_row, joint_names, members, time_of
from .kept import KeptMessages
from .parts import LogMessage

_LARGEST_HELD_ROW = 1024  # Bytes. Larger rows are decoded again when they are written.


class FieldSamples:
    """The times and values of one field. `joints` are the names to take from each message, in order."""

    def __init__(self, field: TopicField, joints: Sequence[str] | None, *, by_log_time: bool) -> None:
        self.field, self.joints, self._by_log_time = field, joints, by_log_time
        self.times = array("q")
        self.ignored: Counter[str] = Counter()  # Messages, by the reason.
        self.joints_seen: set[str] = set()
        self.picture: str | None = None
        self.lead = 0  # Frames at the start that only serve to decode the others.
        self.kept = KeptMessages()
        self._like: Any = None  # The field in the first message, with its declared types.
        self._first: Array | None = None
        self._numbers = bytearray()
        self._texts: list[str] = []
        self._shown = array("q")
        self._parameters = b""  # Of H.264, where they come in a message before the first key frame.
        self._pattern: MessagePattern | None = None  # Of a message that was taken.
        self._row_spans: list[ByteSpan] = []  # Where the row's bytes lie in a message of that pattern.
        self._decoded = 0

    def add_undecoded(self, message: LogMessage) -> bool:
        """Take a message that is laid out as an earlier one. False means that it is one for `add`."""
        if self._pattern is None or not self._pattern.matches(message):
            return False
        if self.picture:
            self.kept.add(message, self._pattern.payload(message))
        for start, stop in self._row_spans:
            self._numbers += message.data[start:stop]
        if self._by_log_time:
            self.times.append(message.logged)
        else:
            self.times.append(self._pattern.time_of(message))
        return True

    def add(self, message: LogMessage, decoded: Any) -> None:
        if self.joints:
            self.joints_seen.update(joint_names(decoded) or ())
        try:
            value = self.field.of(decoded)
        except IndexError:
            self.ignored["have too short a list"] += 1
            return
        if self._like is None:
            self._like = self.field.of(decode_typed(message))
            self.picture = pictures.kind_of(value)
        if self.picture:
            is_taken = self._add_picture(message, decoded, value)
        else:
            is_taken = self._add_row(message, decoded, value)
        if is_taken and self._by_log_time:
            self.times.append(message.logged)
        elif is_taken:
            self.times.append(time_of(decoded, message.logged))

    def _is_time_for_a_pattern(self) -> bool:
        """Ever more rarely, as the messages of some topics never share one."""
        self._decoded += 1
        return self._decoded.bit_count() == 1

    def _add_picture(self, message: LogMessage, decoded: Any, value: Any) -> bool:
        if self.picture == pictures.H264:
            if pictures.first_slice(pictures.payload(value)) is None:
                if not self.times:
                    self._parameters += pictures.payload(value)
                self.ignored["hold no frame"] += 1
                return False
            if not self.times and not pictures.is_key_frame(value):
                self.ignored["come before the first key frame"] += 1
                return False
            self._shown.append(int(members(value).get("pts", 0)))
        elif self.picture == pictures.FILE and self._is_time_for_a_pattern():
            payload = span_of(members(value).get("data"), message)
            if payload:
                self._pattern = MessagePattern(message, decoded, payload)
        self.kept.add(message)
        return True

    def _add_row(self, message: LogMessage, decoded: Any, value: Any) -> bool:
        if isinstance(self._like, str):
            self._texts.append(str(value))
            return True
        if self._first is None:
            self._like = self.field.of(decode_typed(message))
            dtype = as_row(self._like, self._like).dtype
            if dtype.kind not in "biuf":
                raise EpisodeError(f"{self.field} holds neither numbers nor one text. Choose a field that does.")
        else:
            dtype = self._first.dtype
        row = as_row(value, self._like, dtype)
        if row.ndim and not row.size:
            self.ignored["have no values"] += 1
            return False
        whole, order = row, None
        if self.joints and row.ndim and not isinstance(self._like, dict):
            names = joint_names(decoded) or []
            if names != self.joints or len(row) != len(names):
                if len(row) != len(names) or not set(names).issuperset(self.joints):
                    self.ignored["lack some of the joints"] += 1
                    return False
                order = [names.index(name) for name in self.joints]
                row = row[order]
        elif self.joints and joint_names(decoded) != self.joints:  # As for `position.0`, which would be another joint.
            self.ignored["list other joints, or in another order"] += 1
            return False
        if self._first is None:
            self._first = row.copy()
        if row.shape != self._first.shape:
            raise EpisodeError(
                f"{self.field} has the shape {row.shape} at {message.logged / 1e9:.3f} s, and {self._first.shape} at "
                "first. Choose a field of one size, or one element of it."
            )
        if row.nbytes > _LARGEST_HELD_ROW and not self.joints:
            self.kept.add(message)
            return True
        self._numbers += row.tobytes()
        if self._is_time_for_a_pattern():
            self._note_row_pattern(message, decoded, whole, order)
        return True

    def _note_row_pattern(self, message: LogMessage, decoded: Any, whole: Array, order: list[int] | None) -> None:
        """The row is the items of `whole` in this order, or else all of it."""
        span = span_of(whole, message)
        if span is None:
            return
        self._pattern, self._row_spans = MessagePattern(message, decoded), [span]
        if order:
            starts = [span[0] + place * whole.itemsize for place in order]
            self._row_spans = [(start, start + whole.itemsize) for start in starts]

    def values(self) -> ColumnLike:
        name, count, first = str(self.field), len(self.times), self._first
        if not count:
            reasons = "".join(f" {number:,} {why}." for why, number in self.ignored.items())
            if self.joints:
                reasons += f" The joints are {', '.join(self.joints)}; `joints` names others."
            raise EpisodeError(f"{name} has no message to use.{reasons} Leave it out, or make it `optional`.")
        if self.picture == pictures.H264:
            return pictures.video_column(count, self._packet, self._shown, self.kept.scratch.path)
        if self.picture:
            return pictures.still_column(name, count, self._value, self._payload)
        if first is None:
            return np.array(self._texts)
        if len(self.kept):
            return pictures.rows_column(name, count, lambda row: as_row(self._value(row), self._like, first.dtype))
        return np.frombuffer(self._numbers, first.dtype).reshape(count, *first.shape)

    def _value(self, number: int) -> Any:
        return self.field.of(self.kept.decoded(number))

    def _payload(self, number: int) -> Bytes:
        return self.kept.payload(number) or pictures.payload(self._value(number))

    def _packet(self, number: int) -> Any:
        if number == 0:
            return {"data": self._parameters + pictures.payload(self._value(0))}
        return self._value(number)
