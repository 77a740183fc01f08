"""Planning and reading a LeRobot dataset."""

from __future__ import annotations

import math
from collections import Counter
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...codecs.video import VideoColumn, VideoFile, open_video
from ...columns import Array, ColumnLike
from ...episode import EpisodeData
from ...errors import SourceError
from ...plain import to_plain
from ...storage import FileInfo, Location
from ..arrow import to_numpy
from ..candidate import Candidate
from ..documents import read_object
from ..listing import find_files, fingerprint
from ..parquet_file import ParquetFile
from ..parquet_rows import MAX_EPISODE_ROWS, ParquetCache, RowNumbers, Rows, spaced
from ..source import Entry, NoSteps, Plan, Source
from . import features, meta
from .texts import SourceTexts

_PLACEMENT = ("data/", "videos/", "meta/", "dataset_from_index", "dataset_to_index", "length", "tasks")
_TOTALS = ("total_", "data_", "video_", "chunks_size")


class _Episode(NamedTuple):
    record: dict[str, Any]
    files: dict[str | None, FileInfo | str]  # By camera, with None for the rows. Text says why it cannot be read.
    tasks: dict[int, str]  # Those that the record names.
    has_task_column: bool
    splits: tuple[str, ...] | None


class LeRobotSource(Source):
    format = "lerobot"
    own_folders = ("data", "meta", "meta_data", "videos", "images")

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        for folder in {"meta", "meta_data"} & candidate.children.keys():
            file = candidate.location / f"{folder}/info.json"
            if candidate.children[folder].is_folder and (info := file.info()) and not info.is_folder:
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
    def _source_texts(self) -> SourceTexts:
        return SourceTexts(self.location, self._info, self.account)

    @cached_property
    def _parquet(self) -> ParquetCache:
        self.resources.callback((cache := ParquetCache()).close)
        return cache

    @cached_property
    def _videos(self) -> dict[str, tuple[str, VideoFile]]:
        """Each camera's current file. Clips of one `VideoFile` share their packets in a shard."""
        return {}

    def plan(self) -> Plan:
        info = self._info
        records, faults = meta.read_episodes(self.location, info)
        files = self._find_files(records)
        numbers: dict[str, list[int]] = {}
        for number, text in self._tasks.items():
            numbers.setdefault(text, []).append(number)
        listed: list[list[Any]] = [
            record["tasks"] if isinstance(record.get("tasks"), list) else [] for record in records
        ]
        has_task_column = any(len(tasks) > 1 for tasks in listed)
        if unknown := {str(task) for tasks in listed for task in tasks} - numbers.keys():
            self.account.warn(
                f"The episode list names the task {min(unknown)!r}, which the list of tasks lacks. "
                "Instructions come from the list of tasks, so edit them there."
            )
        if (total := info.document.get("total_episodes")) not in (None, len(records)) and not faults:
            self.account.warn(
                f"meta/info.json counts {total!r} episodes, but the episode list has {len(records):,}, and only those "
                "are read. Check that the list is whole."
            )
        splits = meta.splits_of(info, [record["episode_index"] for record in records])
        if splits is None and records and info.document.get("splits"):
            self.account.warn("The declared splits do not fit the episodes, so they are kept only as dataset metadata.")
        episodes = [
            _Episode(
                record,
                own,
                {number: text for text in map(str, tasks) for number in numbers.get(text, ())},
                has_task_column,
                splits[record["episode_index"]] if splits else None,
            )
            for record, own, tasks in zip(records, files, listed, strict=True)
        ]
        damaged = [Entry(name, fingerprint(fault), 0, fault) for name, fault in faults.items()]
        return Plan(self._entries(episodes) + damaged, self._metadata(), is_partial=bool(damaged))

    def _find_files(self, records: list[dict[str, Any]]) -> list[dict[str | None, FileInfo | str]]:
        files: list[dict[str | None, FileInfo | str]] = [{} for _ in records]
        for camera in (None, *self._info.cameras):
            is_declared = (
                camera is None or not self._info.is_v3 or any(f"videos/{camera}/file_index" in r for r in records)
            )
            paths = [self._info.path(record, camera) for record in records] if is_declared else []
            found = find_files(self.location, paths)
            if camera is not None and records and not any(found):
                self.account.drop(camera, "it is declared, but has no video file")
                self.account.warn(f"The camera {camera!r} is left out: no episode has a video file for it.")
                continue
            for own, path, file in zip(files, paths, found, strict=True):
                own[camera] = file or f"{self.location / path} is missing. Restore it, or skip the episode."
        return files

    def _entries(self, episodes: list[_Episode]) -> list[Entry]:
        lengths = [length if type(length := e.record.get("length")) is int and length > 0 else 1 for e in episodes]
        present = [[file for file in e.files.values() if isinstance(file, FileInfo)] for e in episodes]
        rows_in: Counter[str] = Counter()
        for files, length in zip(present, lengths, strict=True):
            rows_in.update({file.name: length for file in files})
        decoded = sum(_declared_bytes(f) for f in self._info.features.values() if f.get("dtype") == "image")
        dataset = fingerprint(self._info.fps, self._info.features, *self._source_texts.versions())
        entries, shared, before = [], [], None
        for episode, files, length in zip(episodes, present, lengths, strict=True):
            record = {
                name: value for name, value in episode.record.items() if not name.startswith(("meta/", "dataset_"))
            }
            version = fingerprint(dataset, record, [file.version for file in files], *episode[2:])
            size = sum(file.size * length // rows_in[file.name] for file in files) + decoded * length
            entries.append(Entry(f"episode_{record['episode_index']:06d}", version, max(1, size), episode))
            data = episode.files[None]
            # One row group may hold all of a file's episodes, and is decoded from its start.
            shared.append(data.size if isinstance(data, FileInfo) and data == before else 0)
            before = data
        return spaced(entries, shared)

    def _metadata(self) -> dict[str, Any]:
        info = self._info
        metadata = {name: value for name, value in info.document.items() if not name.startswith(_TOTALS)}
        for name in info.document:
            if name in metadata:
                self.account.map(f"meta/info.json:{name}", "dataset metadata")
            else:
                self.account.drop(f"meta/info.json:{name}", "it describes the source's own files")
        names = features.column_names(info.features, self._pictures)
        metadata["features"] = {key: {**feature, "column": names.get(key)} for key, feature in info.features.items()}
        for file in (self.location / "meta").children():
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

    @cached_property
    def _pictures(self) -> set[str]:
        return {key for key, feature in self._info.features.items() if feature.get("dtype") in ("image", "video")}

    def read(self, entry: Entry) -> EpisodeData:
        episode: _Episode | str = entry.locator
        if isinstance(episode, str):
            raise SourceError(episode)
        record = episode.record
        if not (steps := meta.whole_number(record, "length")):
            raise NoSteps("it has no rows")
        files = {}
        for camera, file in episode.files.items():
            if isinstance(file, str):
                raise SourceError(file)
            files[camera] = file
        rows = self._rows(files.pop(None), record["episode_index"], steps)
        stored = dict.fromkeys(path[0] for path in rows.types)
        names = features.column_names(self._info.features | stored, self._pictures)
        columns = self._stored_columns(rows, names)
        for key in self._info.features.keys() - stored.keys() - {*self._info.cameras, *features.INDICES}:
            self.account.drop(key, "it is declared, but the data has no such column")
            self.account.warn(f"The feature {key!r} is declared, but the data has no such column.")
        for camera, file in files.items():
            name = names[str(camera)]
            columns[name] = video = self._video(str(camera), file, record, columns.get("info/timestamp"))
            self.account.map(str(camera), name, "its packets are kept, and read as depth" if video.depth else "")
        tasks = self._texts(rows, episode)
        if episode.has_task_column and tasks:
            columns.setdefault("info/task", np.array(tasks, str))
        extras = {name: value for name, value in record.items() if not name.startswith(_PLACEMENT)}
        for name in extras:
            self.account.map(f"meta/episodes:{name}", "episode metadata")
        instruction = next(iter(tasks or episode.tasks.values()), None) or None
        return EpisodeData(
            entry.key,
            columns,
            steps,
            instruction=instruction,
            metadata=to_plain(extras) | self._source_texts.metadata(columns, names, instruction),
            success=features.any_true(columns.get("info/next/success")),
            splits=episode.splits,
        )

    def _rows(self, info: FileInfo, index: int, steps: int) -> Rows:
        (file,) = self._parquet.files([(self.location / info.name, info)])
        numbers = self._rows_of_episode(file, index) if self._info.is_v3 else range(file.rows)
        if len(numbers) != steps:
            raise SourceError(
                f"{file.location} has {len(numbers):,} rows of episode {index}, whose listed length is {steps:,}. "
                "Restore the file, or skip the episode."
            )
        return Rows.of(self._parquet, [(file, numbers)])

    _indexed: tuple[ParquetFile, Array] | None = None

    def _rows_of_episode(self, file: ParquetFile, index: int) -> RowNumbers:
        if self._indexed is None or self._indexed[0] is not file:
            self._indexed = file, _episode_of_each_row(file)
        return np.flatnonzero(self._indexed[1] == index)

    def _stored_columns(self, rows: Rows, names: dict[str, str]) -> dict[str, ColumnLike]:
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

    def _texts(self, rows: Rows, episode: _Episode) -> list[str]:
        """The task of each row, or only of the first where there is no column for them."""
        if ("task_index",) not in rows.types:
            return []
        numbers = np.ravel(np.asanyarray(rows.values(("task_index",)))).tolist()
        used = set(numbers)
        tasks = episode.tasks if used <= episode.tasks.keys() else self._tasks
        if unknown := used - tasks.keys():
            raise SourceError(f"{rows.where()} has the task_index {unknown.pop()}, which is not among the tasks.")
        if len(used) > 1 and not episode.has_task_column:
            self.account.warn("The task changes within an episode that lists only one. Its first row's is kept.")
        target = "instruction and info/task" if episode.has_task_column else "instruction"
        self.account.map("task_index", target, "replaced by the task's text")
        return [tasks[number] for number in (numbers if episode.has_task_column else numbers[:1])]

    def _video(self, camera: str, info: FileInfo, record: dict[str, Any], stamps: ColumnLike | None) -> VideoColumn:
        if self._videos.get(camera, ("",))[0] != info.name:
            self._videos[camera] = info.name, open_video(self.location / info.name, info.size)
        file, fps, steps = self._videos[camera][1], self._info.fps, int(record["length"])
        start = record.get(f"videos/{camera}/from_timestamp", 0.0)
        stop = record.get(f"videos/{camera}/to_timestamp")
        if not isinstance(start, int | float) or not math.isfinite(start):
            raise SourceError(f"Expected seconds for the from_timestamp of {camera!r}, found {start!r}.")
        # A neighbour's frames never stand in for missing ones, nor do those that a player hides.
        limits = [max(start - 0.5 / fps, -1e-6), stop - 0.25 / fps if isinstance(stop, float) else math.inf]
        span = range(*np.searchsorted(file.table.times, limits).tolist())
        is_timed = isinstance(stamps, np.ndarray) and stamps.ndim == 1 and stamps.dtype.kind in "iuf"
        offsets = np.asarray(stamps, np.float64) if is_timed else np.arange(steps) / fps
        frames, by_time = features.matching_frames(file, span, offsets, start, fps)
        if by_time:
            self.account.guess(f"{camera!r} does not have one frame a row everywhere, so rows take the nearest frame.")
        elif len(span) > steps:
            self.account.warn(f"{camera!r} has frames after the last row of an episode, which are left out.")
        return features.video_column(file, frames, camera, self._info.settings(camera))


def _declared_bytes(feature: dict[str, Any]) -> int:
    shape = feature.get("shape")
    is_shape = isinstance(shape, list) and len(shape) <= 3 and all(type(n) is int and 0 < n < 2**14 for n in shape)
    return math.prod(shape or ()) if is_shape else 0


def _episode_of_each_row(file: ParquetFile) -> Array:
    """Only row groups of several episodes are read: for the others, the footer tells."""
    path = ("episode_index",)
    if path not in file.types:
        raise SourceError(f"{file.location} has no column 'episode_index'. Restore it.")
    counts = np.diff(file.starts)
    if file.rows > 5 * MAX_EPISODE_ROWS:
        raise SourceError(f"{file.location} has {file.rows:,} rows; the limit is {5 * MAX_EPISODE_ROWS:,}. Split it.")
    bounds = [file.bounds(group, path) for group in range(len(counts))]
    known = np.array([ends[0] if ends and ends[0] == ends[1] and type(ends[0]) is int else -1 for ends in bounds], int)
    episodes = np.repeat(known, counts)
    if mixed := np.flatnonzero(known < 0).tolist():
        values = np.ma.filled(np.asanyarray(to_numpy(file.read((path,), mixed)[path])), -1)
        if values.size != (episodes < 0).sum() or values.dtype.kind not in "iuf":
            raise SourceError(f"In {file.location}, 'episode_index' should hold one number a row. Restore it.")
        episodes[episodes < 0] = values.ravel()
    return episodes
