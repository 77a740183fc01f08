"""What a column takes from each message of its topic."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import EpisodeError
from ...model.columns import Array, ColumnLike
from . import pictures
from .decoding import decode_typed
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
        self.picture: str | None = None
        self.lead = 0  # Frames at the start that only serve to decode the others.
        self.kept = KeptMessages()
        self._like: Any = None  # The field in the first message, with its declared types.
        self._first: Array | None = None
        self._numbers = bytearray()
        self._texts: list[str] = []
        self._shown = array("q")
        self._parameters = b""  # Of H.264, where they come in a message before the first key frame.

    def add(self, message: LogMessage, decoded: Any) -> None:
        try:
            value = self.field.of(decoded)
        except IndexError:
            self.ignored["have too short a list"] += 1
            return
        if self._like is None:
            self._like = self.field.of(decode_typed(message))
            self.picture = pictures.kind_of(value)
        if self.picture:
            is_taken = self._add_picture(message, value)
        else:
            is_taken = self._add_row(message, decoded, value)
        if is_taken and self._by_log_time:
            self.times.append(message.logged)
        elif is_taken:
            self.times.append(time_of(decoded, message.logged))

    def _add_picture(self, message: LogMessage, value: Any) -> bool:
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
        if self.joints and row.ndim and not isinstance(self._like, dict):
            names = joint_names(decoded) or []
            if names != self.joints or len(row) != len(names):
                if len(row) != len(names) or not set(names).issuperset(self.joints):
                    self.ignored["lack some of the joints"] += 1
                    return False
                row = row[[names.index(name) for name in self.joints]]
        if self._first is None:
            self._first = row.copy()
        if row.shape != self._first.shape:
            raise EpisodeError(
                f"{self.field} has the shape {row.shape} at {message.logged / 1e9:.3f} s, and {self._first.shape} at "
                "first. Choose a field of one size, or one element of it."
            )
        if row.nbytes > _LARGEST_HELD_ROW and not self.joints:
            self.kept.add(message)
        else:
            self._numbers += row.tobytes()
        return True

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
            return pictures.still_column(name, count, self._value)
        if first is None:
            return np.array(self._texts)
        if len(self.kept):
            return pictures.rows_column(name, count, lambda row: as_row(self._value(row), self._like, first.dtype))
        return np.frombuffer(self._numbers, first.dtype).reshape(count, *first.shape)

    def _value(self, number: int) -> Any:
        return self.field.of(self.kept.decoded(number))

    def _packet(self, number: int) -> Any:
        if number == 0:
            return {"data": self._parameters + pictures.payload(self._value(0))}
        return self._value(number)
