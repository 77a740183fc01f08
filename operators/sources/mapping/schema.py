"""A mapping as typed values. Files and robot logs share it, and differ only in how they name a field."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

import numpy as np

from ...errors import EpisodeError, StorageError, UsageError
from ...model.json_values import to_plain
from ...model.schema import check_names
from ...options import Place, StorageOptions, document, is_whole_number, listed
from ...options.document import Value
from ...storage import Location

NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
HOLD, INTERPOLATE, ALL_SAMPLES = "hold", "interpolate", "all"
CUTS = ("ends", "starts", "ids", "offsets", "lengths")
LOG_CUTS = ("marker", "gap", "ranges")


@dataclass(frozen=True)
class ColumnPart:
    """A field that gives a column, or some elements of one."""

    source: str
    time: str | None = None
    time_unit: str = "s"


@dataclass(frozen=True)
class MappedColumn:
    """Where a column comes from. Several parts are joined into one vector."""

    parts: tuple[ColumnPart, ...]
    sample: str = HOLD
    max_age: float | None = None  # Seconds.
    dtype: str | None = None
    skip: int = 0  # Rows at the start that belong to no step.
    final: str | None = None  # A field whose last row is what was seen after the last action.
    optional: bool = False
    joints: tuple[str, ...] = ()  # In a log: the joints to take, each held by itself.
    frames: tuple[str, ...] = ()  # In a log: the column is the pose of the second in the first.


@dataclass(frozen=True)
class EpisodeMapping:
    """Where a source's episodes are, and what becomes of their fields."""

    columns: dict[str, MappedColumn]
    episodes: str | None = None
    ends: tuple[str, ...] = ()
    starts: tuple[str, ...] = ()
    ids: str | None = None
    offsets: str | None = None
    lengths: str | None = None
    fps: float | None = None
    uneven: str = "fail"
    instruction: str | None = None
    success: str | None = None
    seed: str | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    marker: str | None = None
    gap: float | None = None  # Seconds.
    ranges: tuple[tuple[float, float], ...] = ()  # Seconds from a log's first message.
    definitions: dict[str, str] = field(default_factory=dict)  # `.msg` text, for logs that only name their types.

    @classmethod
    def load(cls, given: Place | Mapping[str, Any], options: StorageOptions | None = None) -> EpisodeMapping:
        """From a dict, or from a YAML or JSON file in any store."""
        if isinstance(given, Mapping):
            return _mapping(Value.of(given, "The mapping"))
        if not isinstance(given, str | os.PathLike):
            raise UsageError(f"Expected the mapping as a path or a dict, found {given!r:.80}.")
        file = Location.parse(given, options)
        try:
            data = file.read(0, document.LARGEST_BYTES + 1)
        except StorageError as error:
            raise UsageError(f"{error} `rollmill scan SOURCE --output FILE` drafts a mapping.") from error
        return _mapping(document.parse(data, file, "mapping", "It needs at least `columns`."))

    def to_plain(self) -> dict[str, Any]:
        """What `load` takes. Mappings that differ only in spelling give the same, so a dataset stores this."""
        columns = {name: _plain_column(column) for name, column in self.columns.items()}
        return dict(to_plain(_stated(self) | {"columns": columns}))

    @property
    def cut(self) -> str | None:
        """The key that cuts flat arrays into episodes."""
        return next((key for key in CUTS if getattr(self, key)), None)

    @property
    def log_cut(self) -> str | None:
        """The key that cuts a log into episodes."""
        return next((key for key in LOG_CUTS if getattr(self, key)), None)

    @property
    def cut_references(self) -> list[str]:
        return [reference for key in CUTS for reference in listed(getattr(self, key))]


def _stated(record: Any) -> dict[str, Any]:
    """A record's fields, less those at their defaults."""
    stated = {}
    for each in fields(record):
        value = getattr(record, each.name)
        if each.default is MISSING and not value:
            continue
        if value != each.default:
            stated[each.name] = value
    return stated


def _plain_column(column: MappedColumn) -> Any:
    parts = [_stated(part) for part in column.parts]
    for part in parts:
        part["from"] = part.pop("source")
    own = _stated(column)
    del own["parts"]
    if len(parts) > 1:
        return {"from": parts} | own
    if own or len(parts[0]) > 1:
        return parts[0] | own
    return parts[0]["from"]


def _text(value: Value) -> str:
    text = value.plain(as_typed=True)
    if not isinstance(text, str) or not text.strip() or value.content is None:
        raise value.error(f"expected text, found {value.plain()!r:.80}. Put quotes around text with a colon.")
    return text.strip()


def _texts(value: Value) -> tuple[str, ...]:
    return tuple(map(_text, value.items()))


def _one_of(*words: str) -> Callable[[Value], str]:
    def parse(value: Value) -> str:
        if _text(value).lower() not in words:
            raise value.error(f"expected one of {', '.join(words)}; found {_text(value)!r:.80}.")
        return _text(value).lower()

    return parse


def _positive(what: str) -> Callable[[Value], float]:
    def parse(value: Value) -> float:
        number = value.content
        if isinstance(number, bool) or not isinstance(number, int | float | np.number) or not 0 < number < 1e9:
            raise value.error(f"expected {what} as a number above zero, found {value.plain()!r:.80}.")
        if number == int(number):
            return int(number)
        return float(number)

    return parse


def _count(value: Value) -> int:
    if not is_whole_number(value.content):
        raise value.error(f"expected a whole number of rows, found {value.plain()!r:.80}.")
    return int(value.plain())


def _switch(value: Value) -> bool:
    if not isinstance(value.content, bool):
        raise value.error(f"expected true or false, found {value.plain()!r:.80}.")
    return value.content


def _metadata(value: Value) -> dict[str, str]:
    """By name. A reference that has only stars for a name gives all that it holds, under their own names."""
    if isinstance(value.content, dict):
        return {str(name): _text(item) for name, item in value.content.items()}
    return {"*" * number: text for number, text in enumerate(_texts(value), 1)}


def _frames(value: Value) -> tuple[str, ...]:
    if len(value.items()) != 2:
        raise value.error(f"expected two frames, as in [base_link, tool0]; found {value.plain()!r:.80}.")
    return _texts(value)


def _ranges(value: Value) -> tuple[tuple[float, float], ...]:
    ranges: list[tuple[float, float]] = []
    for item in value.items():
        ends: list[Any] = [end.content for end in item.items()]
        are_numbers = all(isinstance(end, int | float) and not isinstance(end, bool) for end in ends)
        if len(ends) != 2 or not are_numbers or not 0 <= ends[0] < ends[1] < 1e9:
            raise item.error(f"expected ranges of seconds, as in [[0, 12.5], [20, 31]]; found {item.plain()!r:.80}.")
        ranges.append((float(ends[0]), float(ends[1])))
    return tuple(sorted(ranges))


def _definitions(value: Value) -> dict[str, str]:
    if not isinstance(value.content, dict):
        raise value.error('expected types with their .msg text, as in my_msgs/Grip: "float32 width".')
    return {str(name): _text(item) for name, item in value.content.items()}


_DTYPES = ("bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)))
# The check of each key. A new option is a field above and a line here.
_PART_KEYS: dict[str, Callable[[Value], Any]] = {"time": _text, "time_unit": _one_of(*NANOSECONDS)}
_COLUMN_KEYS: dict[str, Callable[[Value], Any]] = {
    "sample": _one_of(HOLD, INTERPOLATE, ALL_SAMPLES),
    "max_age": _positive("seconds"),
    "dtype": _one_of(*_DTYPES, "float16", "float32", "float64"),
    "skip": _count,
    "final": _text,
    "optional": _switch,
    "joints": _texts,
    "frames": _frames,
}
_MAPPING_KEYS: dict[str, Callable[[Value], Any]] = {
    "episodes": _text,
    "ends": _texts,
    "starts": _texts,
    "ids": _text,
    "offsets": _text,
    "lengths": _text,
    "fps": _positive("steps a second"),
    "uneven": _one_of("fail", "trim"),
    "instruction": _text,
    "success": _text,
    "seed": _text,
    "metadata": _metadata,
    "marker": _text,
    "gap": _positive("seconds"),
    "ranges": _ranges,
    "definitions": _definitions,
}
_FOR_EVERY_COLUMN = ("time", "time_unit", "max_age")  # At the top, these are the columns' defaults.


def _checked(entries: Mapping[str, Value], checks: Mapping[str, Callable[[Value], Any]]) -> dict[str, Any]:
    return {key: checks[key](item) for key, item in entries.items() if key in checks and item.content is not None}


def _mapping(root: Value) -> EpisodeMapping:
    entries = root.entries("a mapping", ["columns", *_MAPPING_KEYS, *_FOR_EVERY_COLUMN], {}, ignoring="x-")
    given = entries.get("columns", root)
    if "columns" not in entries or not isinstance(given.content, dict) or not given.content:
        raise given.error('expected `columns`, and below it lines such as action: "data.npz:actions".')
    defaults = {key: entries[key] for key in _FOR_EVERY_COLUMN if key in entries}
    columns = {str(name): _column(item, defaults) for name, item in given.content.items()}
    try:
        for name in columns:  # One by one, since a name may stand for a group that another name adds to.
            check_names([name])
    except EpisodeError as error:
        raise given.error(str(error)) from None
    stated = _checked(entries, _MAPPING_KEYS)
    cuts = [key for key in (*CUTS, *LOG_CUTS) if stated.get(key)]
    if len(cuts) > 1:
        raise entries[cuts[1]].error(f"`{cuts[0]}` and `{cuts[1]}` both cut the rows into episodes. Keep one.")
    if "fps" not in stated and any(part.time for column in columns.values() for part in column.parts):
        raise root.error("columns with a `time` are put on a grid of steps, which needs `fps`. Add it.")
    return EpisodeMapping(columns, **stated)


def _column(value: Value, defaults: Mapping[str, Value]) -> MappedColumn:
    entries = {**defaults, **_with_source(value, "a column", [*_PART_KEYS, *_COLUMN_KEYS])}
    parts = []
    for item in entries["from"].items():
        own = entries | _with_source(item, "a part of a column", list(_PART_KEYS))
        parts.append(ColumnPart(_text(own["from"]), **_checked(own, _PART_KEYS)))
    if not parts:
        raise value.error("expected at least one field.")
    column = MappedColumn(tuple(parts), **_checked(entries, _COLUMN_KEYS))
    if column.sample == ALL_SAMPLES and len({part.time for part in parts}) > 1:
        raise value.error("`sample: all` keeps samples with their times, so its fields need the same `time`.")
    if column.sample == INTERPOLATE and column.frames:
        raise value.error("a pose holds a quaternion, which cannot be interpolated. Leave out `sample`.")
    return column


def _with_source(value: Value, what: str, keys: list[str]) -> dict[str, Value]:
    """A field alone is short for `{from: field}`."""
    if not isinstance(value.content, dict):
        return {"from": value}
    entries = value.entries(what, ["from", *keys], {"source": "from", "field": "from", "topic": "from"})
    if "from" not in entries:
        raise value.error(f"{what} needs `from`. Add it.")
    return entries
