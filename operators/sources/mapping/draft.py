"""Drafting a mapping for files in an unknown layout, from the first episode's fields."""

from __future__ import annotations

import posixpath
import re
from collections import Counter, defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...containers.account import Account
from ...containers.documents import stated_rate
from ...containers.fields.media import PictureSeries, VideoFields
from ...containers.fields.tabular import CsvFields
from ...errors import EpisodeError, SourceError, UsageError
from ...model.columns import Array, as_column, read_all
from ...model.schema import TEXT, ColumnType, is_under
from ...records import ScannedField
from ...storage import FileInfo, Location
from ..source import NoSteps
from . import usual_names as usual
from .draft_layout import common_pattern, guess_groups, guess_layout
from .episode import as_pictures
from .files import BoundField, MatchFiles, in_joining_order, label
from .grid import to_nanoseconds
from .scan import Scan
from .source import MappedSource
from .tree import FileTree

_ROWS_TO_JUDGE_BY = 1_000_000
_SECONDS_BY_2001 = 10**9  # A smaller number in a file's name is rather a counter than a time.
_WORDS_FOR_ANY_FILE = ("", "frame", "img", "image", "step", "ep", "episode", "demo", "traj", "take", "run")
_ELEMENT = re.compile(r"(.*?)(?:[_.\[ ]?\d+\]?|[_. ](?:q?[xyzw]|r[xyz]|roll|pitch|yaw))$", re.IGNORECASE)


@dataclass(eq=False)
class _Seen:
    """A field of the first episode."""

    field: BoundField
    pattern: str
    path: str  # In the file or group. For a file that holds one thing, that file's name.
    reference: str
    type: ColumnType
    count: int | None

    def values(self) -> Array:
        rows = self.field.file.rows(self.field.name, range(min(self.count or 0, _ROWS_TO_JUDGE_BY)))
        return np.ma.compressed(np.asanyarray(read_all(rows)))

    @property
    def is_number_a_row(self) -> bool:
        return bool(self.count) and self.type.shape in ((), (1,)) and self.type.numpy_dtype.kind in "biufM"


@dataclass(frozen=True)
class _FileClock:
    reference: str
    unit: str
    rate: float


def scan_files(source: Location, info: FileInfo) -> Scan:
    layout = guess_layout(source, info)
    root = source
    if not info.is_folder:
        root = source.parent
    scan = Scan([], notes=[f"{path} is a pickle, which is never loaded." for path in layout.pickles[:1]])
    with closing(MatchFiles(FileTree(root), layout.match, Account())) as files:
        episodes, patterns, group = layout.episodes, layout.patterns, ""
        if len(patterns) == 1 and patterns[0] and len(files.find(patterns[0])) == 1:  # The file may as well match.
            (files.match,) = files.find(patterns[0])
            files.location = root / files.match.name
            episodes, patterns = posixpath.join(episodes, patterns[0]), [""]
        if not patterns[0]:
            groups = guess_groups(files.open(""))
            if groups:
                episodes, group = f"{episodes}:{common_pattern(groups)}", groups[0]
        seen = [each for pattern in patterns for each in _look(files, pattern, group, episodes, scan.notes)]
        clocks = {pattern: _clock([each for each in seen if each.pattern == pattern]) for pattern in patterns}
        scan.fields = [_described(each, clocks[each.pattern]) for each in seen]
        mapping = _draft(seen, clocks, scan.notes)
    if episodes:
        mapping = {"episodes": episodes} | mapping
    if not mapping["columns"]:
        return scan
    fault = _try_out(source, mapping, scan)
    if fault and _try_out(source, {"uneven": "trim"} | mapping, scan) is None:
        scan.notes.append(f"`uneven: trim` gets past a fault, and may pair the wrong rows. {fault}")
    elif fault:
        scan.mapping = mapping
        scan.notes.append(f"The draft needs an edit. {fault}")
    return scan


def _look(files: MatchFiles, pattern: str, group: str, episodes: str, notes: list[str]) -> list[_Seen]:
    if pattern:
        group = ""
    try:
        file = files.open(pattern)
        names = file.names(group)
    except (SourceError, EpisodeError) as error:
        if not pattern:
            raise
        notes.append(f"Left out: {error}")
        return []
    seen = []
    for name in names:
        inner = label("", group, name) if name else ""
        try:
            count = file.count(name)
            if count:
                type = as_column(as_pictures(file.rows(name, range(min(count, 100))))).type
            else:
                value = np.asarray(file.plain(name))
                type = ColumnType.of(value.dtype, value.shape)
        except (SourceError, EpisodeError) as error:
            notes.append(f"Left out: {error}")
            continue
        reference = f"{pattern}:{inner}" if inner or not pattern else pattern
        path = inner or _stem(pattern or episodes or files.match.name)
        seen.append(_Seen(BoundField(file, name, reference), pattern, path, reference, type, count))
    return seen


def _stem(pattern: str) -> str:
    """A name for what a file or a series holds: the last word of its path that says something."""
    words = [re.sub(r"\{name\}|[*\[\]]", "", part).strip("_-. ") for part in posixpath.splitext(pattern)[0].split("/")]
    telling = [word for word in words if word not in _WORDS_FOR_ANY_FILE]
    return (telling or [word for word in words if word] or ["camera"])[-1]


def _clock(own: list[_Seen]) -> _FileClock | None:
    """A file's times, in the unit that makes their rate that of a sensor."""
    for each in own:
        times = _times(each)
        if times is not None:
            if times.dtype.kind == "M":
                times = to_nanoseconds(times) / 1e9
            intervals = np.diff(times.astype(np.float64))
            if not (intervals > 0).any():
                continue
            interval = float(np.median(intervals[intervals > 0]))
            named = usual.last_part(each.path).rpartition("_")[2]
            for unit, per_second in {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}.items():
                if unit == named or (named not in ("ms", "us", "ns") and interval / per_second < 1.5):
                    return _FileClock(each.reference, unit, per_second / interval)
    return None


def _times(each: _Seen) -> Array | None:
    """The values of a field that is named like a time, or the times since 1970 that pictures are named by."""
    if each.is_number_a_row and usual.is_time(each.path):
        return each.values()
    if isinstance(each.field.file, PictureSeries):
        with suppress(SourceError, OverflowError):
            times = each.field.file.times("")
            if times.min() > _SECONDS_BY_2001:
                return times
    return None


def _rate(each: _Seen, clock: _FileClock | None) -> float | None:
    if clock and each.count:
        return clock.rate
    file = each.field.file
    if isinstance(file, VideoFields) and (each.count or 0) > 1:
        return float(1 / np.median(np.diff(file.times(""))))
    return None


def _described(each: _Seen, clock: _FileClock | None) -> ScannedField:
    return {"name": each.reference, "type": str(each.type), "count": each.count, "rate": _rate(each, clock)}


def _draft(seen: list[_Seen], clocks: dict[str, _FileClock | None], notes: list[str]) -> dict[str, Any]:
    with_rows = [each for each in seen if each.count]
    if not with_rows:
        return {"columns": {}}
    actions = [each for each in with_rows if usual.is_action(each.path)]
    steps = Counter(each.count or 0 for each in actions or with_rows).most_common(1)[0][0]
    per_step = [each for each in with_rows if each.count == steps]
    mapping = _cut(with_rows, per_step)
    paired = [each for each in with_rows if each.count == steps or (each.count == steps + 1 and not mapping)]
    timed = [each for each in with_rows if each not in paired and clocks[each.pattern] and (each.count or 0) > 1]
    timed = [each for each in timed if _has_its_times(each, seen, clocks) and not mapping]
    rates = [_rate(each, clocks[each.pattern]) for each in [*actions, *paired]]
    singles = [each for each in seen if not each.count and each.type.shape == ()]
    stated = stated_rate({usual.last_part(each.path): each.field.file.plain(each.field.name) for each in singles})
    fps = next(filter(None, [stated.get("fps"), *rates]), None)
    if timed and not fps:  # The steps last as long as the sensor's samples do.
        fps = (_rate(timed[0], clocks[timed[0].pattern]) or 0) * steps / (timed[0].count or 1)
    if fps:
        mapping["fps"] = float(f"{fps:.3g}")
    else:
        notes.append("Nothing tells the rate of steps. Add `fps`, which exports need.")
    if timed:  # All that has times goes onto the grid.
        timed += [each for each in paired if _has_its_times(each, seen, clocks)]
    labels = _labels(seen, mapping)
    columns = _columns([each for each in seen if each in paired or each in timed], timed, clocks, labels)
    rest = [each for each in seen if each not in paired and each not in timed and each.reference not in labels]
    small = [each for each in rest if not each.count or ((each.count or 0) <= 100 and each.type.row_bytes <= 256)]
    metadata = {each.path.replace("@", "/").strip("/"): each.reference for each in small}
    for each in rest:
        if each not in small and each.reference not in mapping.values():
            notes.append(f"Left out: {each.reference} has {each.count:,} rows and no times, for {steps:,} steps.")
    if not any(is_under(name, "action") for name in columns):
        notes.append("No field looks like the action. Name its column `action`.")
    if metadata:
        mapping["metadata"] = metadata
    return mapping | {"columns": columns}


def _has_its_times(each: _Seen, seen: list[_Seen], clocks: dict[str, _FileClock | None]) -> bool:
    clock = clocks[each.pattern]
    return any(clock and other.reference == clock.reference and other.count == each.count for other in seen)


def _cut(with_rows: list[_Seen], per_step: list[_Seen]) -> dict[str, Any]:
    """What cuts the rows, if anything marks more than one episode in them."""
    numbers = {each.path: each for each in with_rows if each.is_number_a_row}
    by_step = {each.path: each for each in per_step if each.type.shape in ((), (1,))}
    for key, names in (("offsets", usual.OFFSETS), ("lengths", usual.LENGTHS)):
        path = usual.first_named(numbers.keys() - by_step.keys(), names)
        if path:
            return {key: numbers[path].reference}
    path = usual.first_named(by_step, usual.IDS)
    if path and len(np.unique(by_step[path].values())) > 1:
        return {"ids": by_step[path].reference}
    flags = {path: each for path, each in by_step.items() if path in numbers}
    path = usual.first_named(flags, usual.STARTS)
    if path and flags[path].values()[1:].any():
        return {"starts": flags[path].reference}
    ends = [each for path, each in flags.items() if usual.last_part(path) in usual.ENDS]
    if any((each.values()[:-1] != 0)[each.values()[1:] == 0].any() for each in ends):
        return {"ends": [each.reference for each in ends]}
    return {}


def _labels(seen: list[_Seen], mapping: dict[str, Any]) -> list[str]:
    """Add the instruction and success to a mapping, and give their references."""
    texts = {each.path: each for each in seen if each.type.dtype == TEXT}
    flags = {each.path: each for each in seen if each.type.dtype != TEXT and each.type.shape == ()}
    references = []
    for key, found, names in (("instruction", texts, usual.INSTRUCTIONS), ("success", flags, usual.SUCCESSES)):
        path = usual.first_named(found, names)
        if path:
            mapping[key] = found[path].reference
            references.append(mapping[key])
    return references


def _columns(
    chosen: list[_Seen], timed: list[_Seen], clocks: dict[str, _FileClock | None], labels: list[str]
) -> dict[str, Any]:
    vectors: dict[tuple[str, str], list[_Seen]] = defaultdict(list)
    for each in chosen:
        clock = clocks[each.pattern]
        is_clock = each in timed and each.is_number_a_row and clock and each.reference == clock.reference
        if each.reference in labels or is_clock:
            continue
        element = _ELEMENT.fullmatch(each.path)
        if element and each.is_number_a_row and not usual.is_time(each.path):
            vectors[each.pattern, element[1] or _stem(each.pattern)].append(each)
        else:
            vectors[each.pattern, each.path].append(each)
    named: dict[str, Any] = {}
    for (pattern, path), members in vectors.items():
        if len(members) == 1:
            path = members[0].path
        else:
            by_path = {each.path: each for each in members}
            members = [by_path[name] for name in in_joining_order(list(by_path))]
        name = usual.column_for(path)
        if isinstance(members[0].field.file, CsvFields) and name.startswith("observation"):
            if usual.is_action(_stem(pattern)):
                name = f"action/{path}"
            elif len(path) == 1 and pattern:
                name = f"observation/{_stem(pattern)}"
        while name in named:
            name = f"{name}_{_stem(pattern)}"
        named[name] = members[0].reference + "".join(f",{each.path}" for each in members[1:])
        clock = clocks[pattern]
        if clock and members[0] in timed:
            named[name] = {"from": named[name], "time": clock.reference}
            if clock.unit != "s":
                named[name]["time_unit"] = clock.unit
    return {_final_name(name, list(named)): source for name, source in named.items()}


def _final_name(name: str, names: list[str]) -> str:
    """The only action is `action`, and a name that is also a group's moves into it."""
    if [each for each in names if is_under(each, "action")] == [name]:
        return "action"
    if any(each.startswith(f"{name}/") for each in names):
        return f"{name}/{'state' if name == 'observation' else 'value'}"
    return name


def _try_out(source: Location, mapping: dict[str, Any], scan: Scan) -> Exception | None:
    """Read the first episode through a draft, and give what went wrong."""
    scan.mapping = mapping
    try:
        with MappedSource(source, {"mapping": mapping}) as mapped:
            entries = mapped.plan().entries
            scan.episodes = len(entries)
            with suppress(NoSteps):
                mapped.read(entries[0]).check_rows()
            scan.notes += [*mapped.account.guesses, *mapped.account.warnings]
    except (SourceError, EpisodeError, UsageError, IndexError) as error:
        return error
    return None
