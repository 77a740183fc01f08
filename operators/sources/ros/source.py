"""Robot logs as a source. All the logs below a folder are one dataset."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import xxhash

from ...containers.account import Account
from ...containers.candidate import Candidate
from ...containers.documents import natural_order
from ...errors import UsageError, bad_source
from ...extras import require
from ...model.episode import EpisodeData
from ...storage import FileInfo, Location
from ..blame import is_source_fault
from ..mapping.scan import Scan
from ..mapping.schema import EpisodeMapping
from ..source import Entry, NoSteps, Plan, Source, spaced
from . import bag_file, mcap_file
from .cutting import cut_log
from .decoding import decode
from .draft import scan_log
from .episode import LOG_TIME, LogEpisode, LogEpisodeReader, messages_of
from .fields import joint_names, time_of
from .log import LOG_NAME, LogFiles, RobotLog, find_logs
from .parts import ALL_TIME

_OTHER_DATA = re.compile(r"\.(hdf5|h5|parquet|arrow|zarr|zarray|tfrecord[-\w]*)$", re.IGNORECASE)
_LEVELS_SEARCHED = 3
_OUTPUT_FOLDERS = ("manifest", "meta")  # Of a corpus and of a LeRobot dataset, which users make beside their logs.
_OUTPUTS_PASSED = 2
_LOGS_FOR_JOINTS = 20  # A misspelt topic is in none, and must not open them all.
_PREVIEWED_BYTES = 2**20  # Smaller episodes are read whole.
_PREVIEWED_SECONDS = (2, 16)  # The second is for sensors that start late.
_LATEST_ARRIVAL = 10**9  # How long after a topic's first message an earlier one may still be logged.


def _holds_logs(folder: Location, children: list[FileInfo], levels: int) -> bool:
    """Whether logs lie here, or below both the first and the last folder with no other data on the way."""
    children = [child for child in children if not child.name.startswith(".")]
    if any(LOG_NAME.search(child.name) and not child.is_folder for child in children):
        return True
    if any(_OTHER_DATA.search(child.name) for child in children):
        return False
    names = sorted((child.name for child in children if child.is_folder), key=natural_order)
    if not levels or not names:
        return False
    if not _first_holds_logs(folder, names, levels - 1):
        return False
    return len(names) == 1 or _first_holds_logs(folder, names[::-1], levels - 1)


def _first_holds_logs(folder: Location, names: list[str], levels: int) -> bool:
    for name in names[: _OUTPUTS_PASSED + 1]:
        children = (folder / name).children()
        if children and not any(child.is_folder and child.name in _OUTPUT_FOLDERS for child in children):
            return _holds_logs(folder / name, children, levels)
    return False


class RosSource(Source[LogEpisode]):
    format = "ros"
    known_options = {"mapping": "what --mapping gives"}  # noqa: RUF012

    def __init__(self, location: Location, options: Mapping[str, Any] | None = None) -> None:
        require("rosbags", "mcap", "apsw", "lz4", "zstandard", extra="ros", purpose="Reading robot logs")
        super().__init__(location, options)
        self._log: RobotLog | None = None
        self._episode = self.resources.enter_context(ExitStack())
        self.resources.callback(self._close_log)

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        if candidate.info.is_folder:
            is_log = _holds_logs(candidate.location, list(candidate.children.values()), _LEVELS_SEARCHED)
        else:
            is_log = bool(LOG_NAME.search(candidate.location.name))
            is_log = is_log or candidate.head.startswith((bag_file.MAGIC, mcap_file.MAGIC))
        if is_log:
            return candidate.location
        return None

    @classmethod
    def own_files(cls, root: Location, files: Sequence[FileInfo]) -> set[str]:
        return {file.name for log in find_logs(files, root.name) for file in log.files}

    @cached_property
    def mapping(self) -> EpisodeMapping:
        if "mapping" not in self.options:
            advice = "Draft one with `rollmill scan SOURCE --output FILE`, and give it as --mapping."
            raise bad_source(self.location, "holds robot logs, which need a mapping from topics to columns", advice)
        mapping = EpisodeMapping.load(self.options["mapping"])
        if not mapping.fps:
            raise UsageError(
                "The topics of a log are put on a grid of steps, which needs `fps` in the mapping. Add it."
            )
        if mapping.cut or mapping.episodes:
            key = mapping.cut or "episodes"
            raise UsageError(f"`{key}` is for files. Cut a log into episodes with `marker`, `gap` or `ranges`.")
        for name, column in mapping.columns.items():
            if column.skip or column.final or any(part.time not in (None, "stamp", LOG_TIME) for part in column.parts):
                raise UsageError(f"In {name!r}: a log's columns take no `skip` or `final`, and `time` is stamp or log.")
        return mapping

    @cached_property
    def _logs(self) -> list[LogFiles]:
        if not self._location_info.is_folder:
            name = self.location.name
            files = [FileInfo(name, False, self._location_info.size, self._location_info.version)]
            if name.endswith(".db3"):
                journal = (self.location.parent / f"{name}-wal").info()
                if journal and journal.size:
                    files.append(FileInfo(f"{name}-wal", False, journal.size, journal.version))
            return [LogFiles(name, tuple(files))]
        logs = find_logs(self.location.files(), self.location.name)
        if not logs:
            raise bad_source(self.location, "holds no logs", "Check the path.")
        return logs

    def _open(self, files: LogFiles) -> RobotLog:
        if self._log is None or self._log.files != files:
            self._close_log()
            self._log = RobotLog(self._root, files, self.account)
        return self._log

    @property
    def _root(self) -> Location:
        if self._location_info.is_folder:
            return self.location
        return self.location.parent

    def _close_log(self) -> None:
        if self._log:
            self._log.close()
        self._log = None

    def file_versions(self) -> Mapping[str, str]:
        return {file.name: file.version for log in self._logs for file in log.files}

    def scan(self) -> Scan:
        return scan_log(self._open(self._logs[0]), len(self._logs))

    def plan(self) -> Plan[LogEpisode]:
        mapping, joints = self.mapping, self._joint_order()
        entries: list[Entry[LogEpisode]] = []
        failures = []
        for files in self._logs:
            version = xxhash.xxh3_64_hexdigest(repr([(file.name, file.version) for file in files.files]).encode())
            size = sum(file.size for file in files.files)
            whole = Entry(files.name or self.location.name, version, size, LogEpisode(files, joints))
            try:
                entries += self._entries(whole)
            except Exception as error:
                if not is_source_fault(error):
                    raise
                failures.append(error)
                entries.append(whole)
        if len(failures) == len(self._logs):
            raise failures[0]
        metadata: dict[str, Any] = {"fps": mapping.fps}
        if joints:
            metadata["joint_order"] = joints
        return Plan(entries, metadata, positional_keys=bool(mapping.log_cut), is_partial=bool(failures))

    def _entries(self, whole: Entry[LogEpisode]) -> list[Entry[LogEpisode]]:
        if not self.mapping.log_cut:
            return [whole]
        log = self._open(whole.locator.log)
        places, (first, end) = list(cut_log(log, self.mapping, whole.locator)), log.span()
        entries = [
            Entry(f"{whole.key}/{number}", whole.version, whole.size * (at.span[1] - at.span[0]) // (end - first), at)
            for number, at in enumerate(places)
        ]
        return spaced(entries, [log.opening_bytes] * len(entries))

    def _joint_order(self) -> dict[str, list[str]]:
        """Of each topic's earliest message in the first log that has one. A dataset keeps the order that it has."""
        order = dict(self.stored_metadata.get("joint_order") or {})
        for column in self.mapping.columns.values():
            if column.joints or column.frames:
                continue
            for part in column.parts:
                if "." in part.source and not any(part.source.startswith(f"{topic}.") for topic in order):
                    order |= self._first_joints(part.source)
        return order

    def _first_joints(self, source: str) -> dict[str, list[str]]:
        for files in self._logs[:_LOGS_FOR_JOINTS]:
            found: list[tuple[int, str, list[str]]] = []
            try:
                log, end = self._open(files), ALL_TIME[1]
                for message in messages_of(log, self.mapping, [source]):
                    decoded = decode(message)
                    names = joint_names(decoded)
                    if names is None:
                        return {}
                    if message.logged > end:
                        break
                    if names:
                        end = min(end, message.logged + _LATEST_ARRIVAL)
                        found.append((time_of(decoded, message.logged), message.topic.name, list(names)))
            except Exception as error:  # The log fails when it is read.
                if not is_source_fault(error):
                    raise
            if found:
                _, topic, first = min(found, key=lambda each: each[0])
                return {topic: first}
        return {}

    def preview(self, entry: Entry[LogEpisode]) -> EpisodeData | None:
        place = entry.locator
        is_whole_log = place.span == ALL_TIME
        if entry.size < _PREVIEWED_BYTES or (self.mapping.log_cut and is_whole_log):
            return None
        log = self._open(place.log)
        for seconds in _PREVIEWED_SECONDS:
            self._episode.close()
            account, start = Account(), place.span[0]  # Its warnings would be of the first seconds alone.
            try:
                with ExitStack() as limits:
                    if is_whole_log:
                        limits.enter_context(log.first_part_only())
                        start = log.span()[0]
                    head = place._replace(span=(place.span[0], min(place.span[1], start + seconds * 10**9)))
                    episode = LogEpisodeReader(log, self.mapping, head, self._episode, account).read(entry.key)
            except Exception as error:
                if not isinstance(error, NoSteps) and not is_source_fault(error):
                    raise
                continue
            if self.mapping.columns.keys() <= episode.columns.keys():
                self.account.fields |= account.fields
                return episode
        return None

    def read(self, entry: Entry[LogEpisode]) -> EpisodeData:
        self._episode.close()
        place = entry.locator
        log = self._open(place.log)
        log.spans |= place.part_spans
        if self.mapping.log_cut and place.span == ALL_TIME:
            list(cut_log(log, self.mapping, place))  # It could not be cut, and this says why.
            raise bad_source(self._root / place.log.name, "could not be cut into episodes", "Run again.")
        try:
            return LogEpisodeReader(log, self.mapping, place, self._episode, self.account).read(entry.key)
        finally:
            reached = [name for name in sorted(log.torn) if place.span[1] >= (log.spans[name] or (0, 0))[1]]
            self.absent_parts = [f"the end of {name}" for name in reached]
