"""Fields of decoded messages, which are objects for ROS and dicts for protobuf and JSON."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import EpisodeError
from ..mapping.files import suggestion


class TopicField(NamedTuple):
    topic: str
    path: tuple[str, ...]

    @classmethod
    def find(cls, text: str, topics: Iterable[str]) -> TopicField | None:
        """The longest topic that starts the text. A leading slash may be added or left out."""
        for topic in sorted(topics, key=lambda topic: (-len(topic.lstrip("/")), not text.startswith(topic))):
            name, wanted = topic.lstrip("/"), text.lstrip("/")
            if f"{wanted}.".startswith(f"{name}."):
                return cls(topic, tuple(wanted[len(name) :].split(".")[1:]))
        return None

    def __str__(self) -> str:
        return ".".join([self.topic, *self.path])

    def of(self, message: Any) -> Any:
        """Raises IndexError where a list is too short, as an empty trajectory is."""
        value = message
        for name in self.path:
            if name.isdecimal() and isinstance(value, list | np.ndarray):
                value = value[int(name)]
                continue
            fields = members(value)
            if name not in fields:
                advice = suggestion(name, list(fields))
                if isinstance(value, list | np.ndarray):
                    advice = "A list comes before it: give a number, as in points.0.positions."
                elif "[" in name:
                    advice = "Choose joints with `joints`, or one element by its number, as in data.0."
                raise EpisodeError(f"In {self}, there is no field {name!r}. {advice}")
            value = fields[name]
        return value


def no_topic(text: str, topics: Iterable[str]) -> EpisodeError:
    name = text.partition(".")[0]
    return EpisodeError(f"The log has no topic {name!r}. {suggestion(name, sorted(topics))}")


def members(value: Any) -> Mapping[str, Any]:
    if isinstance(value, dict):
        return value
    return getattr(value, "__dict__", {})


def time_of(message: Any, logged: int) -> int:
    """The message's stamp, unless it has none or that is zero."""
    fields = members(message)
    stamp = members(members(fields.get("header")).get("stamp") or fields.get("timestamp"))
    for seconds, rest in (("sec", "nanosec"), ("seconds", "nanos"), ("sec", "nsec")):
        if rest in stamp and seconds in stamp:
            return int(stamp[seconds]) * 10**9 + int(stamp[rest]) or logged
    return logged


def joint_names(message: Any) -> Sequence[str] | None:
    fields = members(message)
    if "position" in fields and isinstance(fields.get("name"), list):
        return list(fields["name"])
    if isinstance(fields.get("joint_names"), list):
        return list(fields["joint_names"])
    return None


def leaves(value: Any, like: Any) -> Iterator[Any]:
    """The numbers and arrays in a value, in definition order. `like` gives the order of keys, which JSON may vary."""
    if isinstance(like, dict):
        fields = members(value)
        for name, item in like.items():
            if isinstance(item, str | bytes) or item is None:
                continue
            if name not in fields:
                raise EpisodeError(f"A message lacks the field {name!r}, which the first one has. Choose other fields.")
            yield from leaves(fields[name], item)
    elif isinstance(value, list) and value and members(value[0]) and like:
        for item in value:
            yield from leaves(item, like[0])
    elif not (isinstance(value, list) and value and isinstance(value[0], str)):
        yield value


def as_row(value: Any, like: Any, dtype: np.dtype[Any] | None = None) -> Any:
    """A field as an array. A message gives its numbers as one vector."""
    if isinstance(like, dict) or (isinstance(like, list) and like and isinstance(like[0], dict)):
        found = [np.ravel(np.asarray(leaf, dtype)) for leaf in leaves(value, like)]
        return np.concatenate(found or [np.empty(0)])
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    return np.asarray(value, dtype)
