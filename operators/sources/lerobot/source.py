"""Planning and reading a LeRobot dataset."""

from __future__ import annotations

import math
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from ...codecs.video import VideoColumn, open_video
from ...containers.candidate import Candidate
from ...containers.documents import read_object
from ...containers.listing import fingerprint
from ...containers.parquet.rows import ParquetCache, ParquetRows
from ...errors import SourceError, bad_source
from ...long_lists import LazyList
from ...model.columns import Array, ColumnLike
from ...model.episode import EpisodeData
from ...model.json_values import to_plain
from ...storage import FileInfo, Location
from ..source import Entry, NoSteps, Plan, Source, each_spaced
from . import features, meta
from .data import STALE_FILE, STALE_LENGTH, RowFinder, check_one_recording
from .episodes import EpisodeFinder, PlannedEpisode
from .frames import Footage, FrameMatcher, VideoSpan
from .paths import PathTemplate
from .texts import INDEX_TEXTS, SOURCE_INSTRUCTION, SourceTexts

_PLACEMENT = ("data/", "videos/", "meta/", "dataset_from_index", "dataset_to_index", "length", "tasks")
_TOTALS = ("total_", "data_", "video_", "chunks_size")
_WALL_CLOCK_SECONDS = 1e8  # A larger timestamp is a date.


class _LeRobotLocator(NamedTuple):
    episode: PlannedEpisode
    tasks: dict[int, str]  # Those that its entry in the list names.
    has_task_column: bool
    splits: tuple[str, ...] | None


class _Overview(NamedTuple):
    """What an episode's entry needs to know of all the others."""

    has_task_column: bool
    splits: dict[str, range]
    listed_splits: dict[str, range]  # Those that fit the listed episodes alone.
    rows_in: Counter[str]  # By the file's name.


class LeRobotSource(Source[_LeRobotLocator | str]):
    """A folder with `meta/info.json`. A locator that is text says why its entry cannot be read."""

    format = "lerobot"
    own_folders = ("data", "meta", "meta_data", "videos", "images")
    later_metadata = (INDEX_TEXTS, SOURCE_INSTRUCTION)
    known_options: ClassVar = {
        "episode_list": "check (default) also reads episodes that the list lacks, and refuses those listed with "
        "the same frames; follow does neither"
    }

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        for folder in {"meta", "meta_data"} & candidate.children.keys():
            file = candidate.location / f"{folder}/info.json"
            if not candidate.children[folder].is_folder:
                continue
            info = file.info()
            if info and not info.is_folder:
                head = file.read(0, 2**20)
                is_damaged = "data" in candidate.children and not head.rstrip().endswith(b"}")  # Ours to explain.
                if is_damaged or b'"codebase_version"' in head:
                    return candidate.location
        return None

    @cached_property
    def _info(self) -> meta.Info:
        return meta.Info.read(self.location)

    @cached_property
    def _tasks(self) -> dict[int, str]:
        return meta.read_tasks(self.location, self._info)

    @cached_property
    def _meta_files(self) -> list[FileInfo]:
        return (self.location / "meta").children()

    @cached_property
    def _source_texts(self) -> SourceTexts:
        return SourceTexts(self.location, self._info, self._meta_files, self.account)

    @cached_property
    def _parquet(self) -> ParquetCache:
        files = ParquetCache()
        self.resources.callback(files.close)
        return files

    @cached_property
    def _data_files(self) -> PathTemplate:
        return PathTemplate(self.location, self._info, "data_path")

    @cached_property
    def _row_finder(self) -> RowFinder:
        return RowFinder(self.location, self._parquet, cache(self._data_files.present))

    @cached_property
    def _matchers(self) -> dict[str, tuple[FileInfo, FrameMatcher]]:
        """For each camera's current file. Clips of one `VideoFile` share their packets in a shard."""
        return {}

    @cached_property
    def _follows_list(self) -> bool:
        return self.choice("episode_list", ("check", "follow")) == "follow"

    def plan(self) -> Plan[_LeRobotLocator | str]:
        info = self._info
        records, faults = meta.read_episodes(self.location, info, self.account)
        # An episode whose entry cannot be read is not unlisted: it would lose what the entry says.
        add_unlisted = not self._follows_list and not faults
        finder = EpisodeFinder(self.location, info, self._data_files, self.account, add_unlisted=add_unlisted)
        episodes = finder.find(records)
        total = info.document.get("total_episodes")
        if not episodes and not faults:
            if total or finder.is_partial:
                raise SourceError(
                    "It lists no episodes, and no data file holds one. The recorder may not have finished."
                )
            raise NoSteps("no episode has been recorded in it")
        if total not in (None, len(records), len(episodes)) and not faults:
            self.account.warn(
                f"meta/info.json counts {total!r} episodes, but the episode list has {len(records):,}. "
                "Check that the dataset is whole."
            )
        entries = self._entries(episodes, self._overview(episodes))
        unreadable: list[Entry] = [Entry(name, fingerprint(fault), 0, fault) for name, fault in faults.items()]
        is_partial = bool(faults) or finder.is_partial
        return Plan(LazyList.joining([entries, unreadable]), self._metadata(), is_partial=is_partial)

    def _overview(self, episodes: Iterable[PlannedEpisode]) -> _Overview:
        known, unknown, has_task_column = set(self._tasks.values()), set(), False
        indices, listed = array("q"), array("q")
        rows_in: Counter[str] = Counter()
        for episode in episodes:
            tasks = _listed_tasks(episode.record)
            has_task_column |= len(tasks) > 1
            unknown |= set(tasks) - known
            indices.append(episode.index)
            if episode.is_listed:
                listed.append(episode.index)
            for name in {file.name for file in episode.files}:
                rows_in[name] += episode.length or 1
        if unknown:
            self.account.warn(
                f"The episode list names the task {min(unknown)!r}, which the list of tasks lacks. "
                "Instructions come from the list of tasks, so edit them there."
            )
        splits, listed_splits = (meta.declared_splits(self._info, each) for each in (indices, listed))
        if not (splits or listed_splits) and indices and self._info.document.get("splits"):
            self.account.warn("The declared splits do not fit the episodes, so they are kept only as dataset metadata.")
        return _Overview(has_task_column, splits, listed_splits, rows_in)

    def _entries(self, episodes: Sequence[PlannedEpisode], overview: _Overview) -> Sequence[Entry]:
        numbers: dict[str, list[int]] = {}
        for number, text in self._tasks.items():
            numbers.setdefault(text, []).append(number)
        decoded = sum(_declared_bytes(f) for f in self._info.features.values() if f.get("dtype") == "image")
        dataset = fingerprint(self._info.fps, self._info.features, *self._source_texts.versions())
        all_tasks = fingerprint(self._tasks)

        def make() -> Iterator[tuple[Entry, int]]:
            previous_data: tuple[FileInfo, ...] = ()
            for episode in episodes:
                tasks = {number: text for text in _listed_tasks(episode.record) for number in numbers.get(text, ())}
                splits = meta.splits_of(episode.index, overview.splits)
                # Corpora store versions, so a listed episode's must not depend on whether unlisted ones were found.
                if episode.is_listed:
                    listed_splits = meta.splits_of(episode.index, overview.listed_splits)
                    splits = splits or listed_splits
                    version = _version(dataset, episode, tasks, overview.has_task_column, listed_splits)
                else:
                    version = _version(dataset, episode, all_tasks, overview.has_task_column, splits)
                length = episode.length or 1
                size = sum(file.size * length // overview.rows_in[file.name] for file in episode.files)
                locator = _LeRobotLocator(episode, tasks, overview.has_task_column, splits)
                entry = Entry(f"episode_{episode.index:06d}", version, max(1, size + decoded * length), locator)
                # One row group may hold all of a file's episodes, and is decoded from its start.
                yield entry, sum(file.size for file in episode.data if file in previous_data)
                previous_data = episode.data

        return LazyList(len(episodes), lambda: each_spaced(make()))

    def _metadata(self) -> meta.MetaRow:
        info = self._info
        metadata = {name: value for name, value in info.document.items() if not name.startswith(_TOTALS)}
        for name in info.document:
            if name in metadata:
                self.account.map(f"meta/info.json:{name}", "dataset metadata")
            else:
                self.account.drop(f"meta/info.json:{name}", "it describes the source's own files")
        names = self._column_names(info.features)
        metadata["features"] = {key: {**feature, "column": names.get(key)} for key, feature in info.features.items()}
        for file in self._meta_files:
            if file.name == "modality.json":
                metadata["modality"] = read_object(self.location / "meta/modality.json")
                self.account.map("meta/modality.json", "dataset metadata")
            elif file.name in self._source_texts.files:
                continue
            elif "stats" in file.name:
                self.account.drop(f"meta/{file.name}", "statistics are computed from the corpus")
            elif file.name.partition(".")[0] not in ("", "info", "episodes", "tasks"):
                self.account.drop(f"meta/{file.name}", "it is no part of the format")
        return metadata

    def _column_names(self, keys: Collection[str]) -> dict[str, str]:
        return features.column_names(keys, self._pictures, actions_as_info=self._keeps_actions_as_info)

    @cached_property
    def _keeps_actions_as_info(self) -> bool:
        if not features.has_actions_as_info(self.stored_metadata.get("features")):
            return False
        self.account.warn("The dataset has 'actions.*' under info/, so it stays so. --overwrite makes it the action.")
        return True

    @cached_property
    def _pictures(self) -> set[str]:
        return {key for key, feature in self._info.features.items() if feature.get("dtype") in ("image", "video")}

    def read(self, entry: Entry[_LeRobotLocator | str]) -> EpisodeData:
        locator = entry.locator
        if isinstance(locator, str):
            raise SourceError(locator)
        episode = locator.episode
        rows = self._rows(episode)
        if episode.fault:
            raise SourceError(episode.fault)
        self._check_length(episode, rows)
        stored = dict.fromkeys(path[0] for path in rows.types)
        names = self._column_names(self._info.features | stored)
        columns = self._stored_columns(rows, names)
        for key in self._info.features.keys() - stored.keys() - {*self._info.cameras, *features.INDICES}:
            self.account.drop(key, "it is declared, but the data has no such column")
            self.account.warn(f"The feature {key!r} is declared, but the data has no such column.")
        for camera, footage in episode.footage.items():
            video = columns[names[camera]] = self._video(camera, footage, episode.index, rows)
            if video.depth:
                self.account.map(camera, names[camera], "its packets are kept, and read as depth")
            else:
                self.account.map(camera, names[camera])
        self._note_absent_parts(episode, len(rows))
        tasks = self._texts(rows, locator)
        if locator.has_task_column and tasks:
            columns.setdefault("info/task", np.array(tasks, str))
        extras = {name: value for name, value in episode.record.items() if not name.startswith(_PLACEMENT)}
        for name in extras:
            self.account.map(f"meta/episodes:{name}", "episode metadata")
        instruction = next(iter(tasks or locator.tasks.values()), None) or None
        return EpisodeData(
            entry.key,
            columns,
            len(rows),
            instruction=instruction,
            metadata=to_plain(extras) | self._source_texts.metadata(columns, names, instruction),
            success=features.any_true(columns.get("info/next/success")),
            splits=locator.splits,
        )

    def _rows(self, episode: PlannedEpisode) -> ParquetRows:
        """An episode's rows. One that is listed as empty, and is, needs no other file."""
        if episode.length == 0 and not any(file.size for file in episode.data):
            raise NoSteps("it has no rows")
        if episode.fault and episode.length != 0:
            raise SourceError(episode.fault)
        if self._info.is_v3:
            counts = self._row_finder.find(episode.index, episode.data, episode.length)
            if sum(counts.values()) < (meta.as_whole_number(episode.record.get("length")) or 0):
                self._row_finder.refuse_unnumbered(episode.index, list(counts))
            if counts:
                if tuple(counts) != episode.data:
                    self.account.warn(STALE_FILE)
                return self._row_finder.rows(episode.index, counts)
            problem = "No data file has"
        else:
            (self.location / episode.data[0].name).expect_whole()
            (file,) = self._parquet.files([(self.location / info.name, info) for info in episode.data])
            if file.rows:
                return ParquetRows.of(self._parquet, [(file, range(file.rows))])
            problem = f"{file.location} has none of the"
        if not episode.length:
            raise NoSteps("it has no rows")
        raise SourceError(
            f"{problem} rows of episode {episode.index}, whose listed length is {episode.length:,}. "
            "Restore them, or skip the episode."
        )

    def _check_length(self, episode: PlannedEpisode, rows: ParquetRows) -> None:
        length = episode.record.get("length")
        if length != len(rows):
            check_one_recording(rows, episode.index, length)
            if episode.is_listed:
                self.account.warn(STALE_LENGTH)

    def _note_absent_parts(self, episode: PlannedEpisode, steps: int) -> None:
        self.absent_cameras = [f"the video of {name}" for name in self._info.cameras if name not in episode.footage]
        parts = list(self.absent_cameras)
        if not episode.is_listed:
            parts.append("its entry in the episode list")
        elif steps < (meta.as_whole_number(episode.record.get("length")) or 0):
            parts.append("rows that the episode list counts")
        self.absent_parts = parts

    def _stored_columns(self, rows: ParquetRows, names: dict[str, str]) -> dict[str, ColumnLike]:
        columns: dict[str, ColumnLike] = {}
        for path in rows.types:
            key = path[0]
            if key in features.INDICES:
                if key != "task_index":
                    self.account.drop(key, "it only numbers rows or episodes")
            elif (key, "bytes") in rows.types and {p[1:] for p in rows.types if p[0] == key} <= {("bytes",), ("path",)}:
                if path[1] == "bytes":
                    columns[names[key]] = features.image_column(rows, key, self.location)
                    self.account.map(key, names[key])
            else:
                name = "/".join([names[key], *path[1:]])
                columns[name], how = features.plain_column(rows, path, self._info.features.get(key, {}))
                self.account.map(".".join(path), name, how)
        return columns

    def _texts(self, rows: ParquetRows, locator: _LeRobotLocator) -> list[str]:
        """The task of each row, or only of the first where there is no column for them."""
        if ("task_index",) not in rows.types:
            return []
        numbers = np.ravel(np.asanyarray(rows.values(("task_index",)))).tolist()
        used = set(numbers)
        tasks = locator.tasks
        if not used <= tasks.keys():
            tasks = self._tasks
        unknown = used - tasks.keys()
        if unknown:
            raise bad_source(rows.where(), f"has the task_index {unknown.pop()}, which is not among the tasks")
        if locator.has_task_column:
            self.account.map("task_index", "instruction and info/task", "replaced by the task's text")
            return [tasks[number] for number in numbers]
        if len(used) > 1:
            self.account.warn("The task changes within an episode that lists only one. Its first row's is kept.")
        self.account.map("task_index", "instruction", "replaced by the task's text")
        return [tasks[numbers[0]]]

    def _video(self, camera: str, footage: Footage, episode: int, rows: ParquetRows) -> VideoColumn:
        info, matcher = self._matchers.get(camera, (None, None))
        if matcher is None or info != footage.file:
            if not self._info.is_v3:  # The file is this episode's alone.
                (self.location / footage.file.name).expect_whole()
            file = open_video(self.location / footage.file.name, footage.file.size)
            matcher = FrameMatcher(
                camera, file, footage.spans, self._info.fps, self.account, may_overlap=self._follows_list
            )
            self._matchers[camera] = footage.file, matcher
        frames = matcher.frames(episode, len(rows), self._count_rows, lambda: self._seconds(rows))
        return features.video_column(matcher.file, frames, camera, self._info.settings(camera))

    def _count_rows(self, span: VideoSpan) -> int:
        """How many rows an episode has. Where they cannot be read, its frames are still there: as many as listed."""
        try:
            return sum(self._row_finder.find(span.episode, span.data, span.length).values()) or span.length
        except SourceError:
            return span.length

    def _seconds(self, rows: ParquetRows) -> Array:
        """Each row's time since its episode began."""
        for field, per_second in (("timestamp", 1.0), ("frame_index", self._info.fps)):
            if (field,) not in rows.types:
                continue
            values = np.ravel(np.asanyarray(rows.values((field,))))
            if len(values) == len(rows) and values.dtype.kind in "iuf":
                seconds: Array = np.ma.filled(values.astype(np.float64), np.nan) / per_second
                advances = len(rows) == 1 or seconds[-1] > seconds[0]
                if advances and (abs(seconds) < _WALL_CLOCK_SECONDS).all():
                    return seconds
            self.account.guess(f"{field!r} does not count from each episode's start, so it chooses no frames.")
        return np.arange(len(rows)) / self._info.fps


def _version(dataset: str, episode: PlannedEpisode, *others: object) -> str:
    record = {key: value for key, value in episode.record.items() if not key.startswith(("meta/", "dataset_"))}
    if record.get("length") == 0:
        record["length"] = "unknown"  # Corpora that took its word, and filtered the episode, look again.
    return fingerprint(dataset, record, [file.version for file in episode.files], *others)


def _listed_tasks(record: meta.MetaRow) -> list[str]:
    if isinstance(record.get("tasks"), list):
        return [str(task) for task in record["tasks"]]
    return []


def _declared_bytes(feature: meta.MetaRow) -> int:
    shape = feature.get("shape")
    if isinstance(shape, list) and len(shape) <= 3 and all(type(n) is int and 0 < n < 2**14 for n in shape):
        return int(math.prod(shape))
    return 0
