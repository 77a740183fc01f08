"""`scan` for logs: the topics, and a mapping that has been tried on each topic's first messages."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from statistics import median_high
from typing import Any

import numpy as np

from ...errors import EpisodeError
from ...model.columns import as_column
from ...records import ScannedField
from ..mapping.scan import Scan
from . import pictures
from .decoding import decode, decode_typed
from .episode import LOG_TIME
from .fields import TopicField, as_row, joint_names, time_of
from .log import RobotLog
from .parts import LogMessage
from .samples import FieldSamples

_SAMPLED, _SAMPLED_BYTES = 300, 4 * 2**20  # Of each topic.
_LONGEST_VECTOR = 256
_ACTION = re.compile("cmd|command|action|teleop|target|leader")
_COMMAND = "info/"  # Where commands go, but for the one that is the action.
_INSTRUCTION = re.compile("task|instruction|prompt|language")
_NO_DATA = re.compile(r"(^|/)(rosout\w*|tf_static|clock|camera_info|diagnostics\w*|parameter_events)$")
_BOOKKEEPING = ("header", "timestamp", "layout", "covariance", "time_from_start")


@dataclass
class _TopicSample:
    messages: list[LogMessage] = field(default_factory=list)
    times: list[int] = field(default_factory=list)
    size: int = 0

    @property
    def rate(self) -> float | None:
        if len(set(self.times)) < 2:
            return None
        return (len(self.times) - 1) * 1e9 / (max(self.times) - min(self.times))


def scan_log(log: RobotLog, logs: int) -> Scan:
    counts, (start, end) = log.counts(), log.span()
    samples = {name: _TopicSample() for name in sorted(log.topics)}
    wanted = {name for name in samples if counts[name]}
    for message in log.messages(wanted):
        sample = samples[message.topic.name]
        sample.times.append(message.logged)
        if sample.size < _SAMPLED_BYTES:
            sample.messages.append(message._replace(data=bytes(message.data)))
            sample.size += len(message.data)
        if len(sample.times) >= min(_SAMPLED, counts[message.topic.name]):
            wanted.discard(message.topic.name)
    fields: list[ScannedField] = [
        {"name": name, "type": log.topics[name].type, "count": counts[name], "rate": sample.rate}
        for name, sample in samples.items()
    ]
    mapping: dict[str, Any] = {}
    columns: dict[str, Any] = {}
    commands: dict[str, int] = {}  # The width of each column that may be the action.
    notes, cameras, rates, lags = list(log.account.warnings), [], [], []
    for name, sample in samples.items():
        if not sample.messages or _NO_DATA.search(name):
            continue
        try:
            first = decode_typed(sample.messages[0])
            if isinstance(first, dict) and isinstance(first.get("data"), str) and _INSTRUCTION.search(name):
                mapping.setdefault("instruction", f"{name}.data")
                continue
            if isinstance(first, dict) and "transforms" in first:
                raise EpisodeError(f"for a pose, add a column such as {{from: {name}, frames: [base, tool]}}.")
            if not sample.rate or counts[name] / sample.rate < (end - start) / 4e9:
                raise EpisodeError("it speaks during too little of the log.")
            found = dict(_columns(name, sample.messages, first))
        except EpisodeError as error:
            notes.append(f"{name} is left out: {error}")
            continue
        for path, column in found.items():
            key = _column_name(name, path, first, columns)
            columns[key] = column
            if key.startswith(_COMMAND):
                value = TopicField(name, path).of(first)
                commands[key] = as_row(value, value).size
        rates.append(sample.rate)
        lags.append(sample.times[0] - time_of(decode(sample.messages[0]), sample.times[0]))
        if pictures.kind_of(first):
            cameras.append(sample.rate)
    if logs > 1:
        notes.append(f"The topics are those of {log.files.name}, the first of {logs:,} logs.")
    if not columns:
        return Scan(fields, logs, None, [*notes, "No topic gives a column."])
    if commands:
        renamed = {max(commands, key=lambda key: commands[key]): "action"}
        columns = {renamed.get(key, key): column for key, column in columns.items()}
    else:
        notes.append("No topic is named like a command. Call the column that is one `action`.")
    if max(lags) - min(lags) > 10**9:
        mapping["time"] = LOG_TIME
        notes.append(f"The topics' clocks are {(max(lags) - min(lags)) / 1e9:,.1f} s apart, so log time is used.")
    fps = max(1, round(median_high(cameras or [min(*rates, 50)])))
    return Scan(fields, logs, {"fps": fps, **mapping, "columns": columns}, notes)


def _paths(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The fields that make columns. A message of only single numbers, as a pose is, makes one."""
    if isinstance(value, dict) and not _is_vector(value):
        for name, item in value.items():
            if name not in _BOOKKEEPING and "." not in name:
                yield from _paths(item, (*path, name))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        if path[-1:] == ("points",):
            yield from _paths(value[0], (*path, "0"))
    elif _is_vector(value) or (isinstance(value, list | np.ndarray) and 0 < len(value) <= _LONGEST_VECTOR):
        yield path


def _is_vector(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(name not in _BOOKKEEPING and _is_vector(item) for name, item in value.items())
    return isinstance(value, np.number | np.bool_)


def _columns(topic: str, messages: list[LogMessage], first: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    decoded = [decode(message) for message in messages]
    groups = [joint_names(each) or [] for each in decoded]
    joints = list(dict.fromkeys(name for group in groups for name in group))
    is_shared = any(len(group) not in (0, len(joints)) for group in groups)
    paths = list(_paths(first))
    if pictures.kind_of(first):
        paths = [()]
    failure, is_usable = EpisodeError("it holds no numbers or pictures."), False
    for path in paths:
        source = TopicField(topic, path)
        orders = [joints]
        if is_shared:
            orders = [[joint] for joint in joints]
        try:
            for order in orders:
                samples = FieldSamples(source, order, by_log_time=True)
                with closing(samples.kept):
                    for message, value in zip(messages, decoded, strict=True):
                        samples.add(message, value)
                    if samples.picture != pictures.H264:  # Its first key frame may come later.
                        as_column(samples.values()).read(0, 1)
        except EpisodeError as error:
            failure = error
            continue
        is_usable = True
        if is_shared:
            yield path, {"from": str(source), "joints": list(joints)}
        else:
            yield path, str(source)
    if not is_usable:
        raise failure


def _column_name(topic: str, path: tuple[str, ...], first: Any, taken: dict[str, Any]) -> str:
    words = [word for word in re.findall(r"[A-Za-z0-9]+", " ".join([topic, *path])) if word != "data"]
    name = "observation/" + "_".join(words)
    if pictures.kind_of(first):
        name = "observation/" + "_".join(word for word in words if word not in ("image", "raw", "compressed"))
    elif _ACTION.search(topic):
        name = _COMMAND + "_".join(words)
    elif path == ("position",) and joint_names(first) and "observation/state" not in taken:
        name = "observation/state"
    if name.endswith("/"):
        name += "image"
    while name in taken:
        name += "_2"
    return name
