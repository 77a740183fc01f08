"""What both versions of the format share: rows, tasks, statistics and `info.json`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...codecs.chunk import VIDEO
from ...codecs.video import VideoColumn, encode_video, one_clip
from ...columns import BLOCK_BYTES, Array, Column
from ...episode import EpisodeData
from ...errors import UsageError
from ...schema import TEXT, ColumnType
from ...training.statistics import Summary
from ..contents import Notes, dense
from ..target import Target
from .features import COUNTERS, IMAGE, TASK_COLUMN, TIME_COLUMN, Feature, choose_features, must_encode

FILES_PER_FOLDER = 1000
_DEFAULT_FPS = 30
_PIECE_BYTES = 200 * 2**20
_VIDEO_SHRINKAGE = 50
# LeRobot finds frames by float32 times within 0.1 ms, which holds for about the first 800 seconds of a file.
_LONGEST_VIDEO_SECONDS = 600
_FRAMES_FOR_STATISTICS = 8
_TIME_TOLERANCE = 1e-4


@dataclass
class EpisodeRecord:
    """An episode's entry in `meta/`."""

    fields: dict[str, Any]
    summaries: dict[str, Summary] = field(default_factory=dict)


class LeRobotTarget(Target):
    takes = ("images", "fps")
    entries = ("data", "meta", "videos")
    last_file = "meta/info.json"
    version: ClassVar[str]
    paths: ClassVar[dict[str, str]]

    def prepare(self, notes: Notes) -> None:
        contents = self.contents
        self.fps = _whole_fps(contents.metadata.get("fps") if self.options.fps is None else self.options.fps, notes)
        self.features = choose_features(contents, self.options.layout.images, notes, has_depth=self.version == "v3.0")
        self.cameras = {key: feature for key, feature in self.features.items() if feature.kind == VIDEO}
        self.starts = np.cumsum(contents.num_steps) - contents.num_steps
        recorded = [key for key, feature in self.features.items() if feature.column == TIME_COLUMN]
        facts = contents.columns.get(TASK_COLUMN)
        self._has_tasks = bool(facts and facts.is_everywhere and facts.type == ColumnType(TEXT, ()))
        if self._has_tasks:
            notes.changed[TASK_COLUMN] = "each step's task_index"
        texts: dict[str, None] = {}
        times_match = bool(recorded)
        for _, episode in contents.episodes(range(len(contents))) if recorded or self._has_tasks else ():
            times_match = times_match and self._has_our_times(episode)
            texts |= dict.fromkeys(self._tasks_of(episode, notes))
        if not texts:
            texts = dict.fromkeys(text or "" for text in contents.selection.rows()["instruction"].unique().to_pylist())
        self.tasks = {text: number for number, text in enumerate(texts)}
        if times_match:
            del self.features[recorded[0]]
        else:
            notes.filled["timestamp"] = (
                f"the step's number / {self.fps}" + f"; {TIME_COLUMN} is {''.join(recorded)}" * bool(recorded)
            )
        self._splits = _split_ranges(contents.selection.rows()["splits"].to_pylist(), notes)
        contents.note_final_rows(notes, (feature.column for feature in self.features.values()))
        contents.note_left_out(notes, "seed", "success", *(() if contents.formats == {"lerobot"} else ("metadata",)))

    def _has_our_times(self, episode: EpisodeData) -> bool:
        times = np.asarray(dense(episode, TIME_COLUMN, Notes()).read(0, episode.num_steps))
        ours = np.arange(episode.num_steps) / self.fps
        return times.dtype == np.float32 and times.shape == ours.shape and np.allclose(times, ours, 0, _TIME_TOLERANCE)

    def _tasks_of(self, episode: EpisodeData, notes: Notes) -> list[str]:
        """One for each step, or one for all."""
        if self._has_tasks:
            return list(map(str, dense(episode, TASK_COLUMN, notes).read(0, episode.num_steps)))
        if episode.instruction is None:
            notes.filled["task"] = "empty text, for episodes without an instruction"
        return [episode.instruction or ""]

    def pieces(self) -> Sequence[range]:
        cost = sum(
            f.type.row_bytes // (_VIDEO_SHRINKAGE if f.codec and not f.codec.level else 1)
            for f in self.features.values()
        )
        self.bytes = cost * int(self.contents.num_steps.sum())
        least = _PIECE_BYTES / (_LONGEST_VIDEO_SECONDS * self.fps) if self.cameras else 0
        return self.contents.cut(max(cost, least), _PIECE_BYTES)

    @contextmanager
    def data_file(self, path: str) -> Iterator[DataFile]:
        with (self.destination / path).writing() as local_path, closing(DataFile(local_path, self.features)) as file:
            yield file

    def write_rows(self, file: DataFile, number: int, episode: EpisodeData, notes: Notes) -> EpisodeRecord:
        steps, tasks = episode.num_steps, self._tasks_of(episode, notes)
        record = EpisodeRecord({"episode_index": number, "tasks": list(dict.fromkeys(tasks)), "length": steps})
        numbers = np.arange(steps)
        values: tuple[Any, ...] = (
            numbers / self.fps,
            numbers,
            number,
            self.starts[number] + numbers,
            [self.tasks[t] for t in tasks],
        )
        counters = {k: np.broadcast_to(v, steps).astype(COUNTERS[k]) for k, v in zip(COUNTERS, values, strict=True)}
        columns = {key: dense(episode, f.column, notes, f.type).slice(0, steps) for key, f in self.features.items()}
        stored = {key: feature for key, feature in self.features.items() if feature.kind != VIDEO}

        def count(key: str, type: ColumnType, rows: Array) -> None:
            if key not in record.summaries:
                record.summaries[key] = Summary(type)
            record.summaries[key].add(rows)

        step = max(1, 4 * BLOCK_BYTES // (1 + sum(feature.type.row_bytes for feature in stored.values())))
        for start in range(0, steps, step):
            stop, arrays = min(start + step, steps), {}
            for key, feature in stored.items():
                arrays[key], rows = feature.to_arrow(columns[key], start, stop)
                if rows is not None:
                    count(key, feature.type, rows)
            file.write(pa.table(arrays | {key: values[start:stop] for key, values in counters.items()}))
        for key, rows in counters.items():
            count(key, ColumnType(COUNTERS[key], ()), rows)
        for key, feature in self.features.items():
            for row in np.unique(np.linspace(0, steps - 1, _FRAMES_FOR_STATISTICS, dtype=int)).tolist():
                if feature.kind in (IMAGE, VIDEO):
                    pixels = np.asarray(columns[key].read(row, row + 1))
                    count(key, ColumnType(feature.type.dtype, pixels.shape[-1:]), pixels.reshape(-1, pixels.shape[-1]))
        return record

    def video(self, feature: Feature, episode: EpisodeData, notes: Notes) -> VideoColumn:
        """An episode's frames as one clip."""
        assert feature.codec is not None
        column: Column = dense(episode, feature.column, notes, feature.type).slice(0, episode.num_steps)
        if must_encode(feature, column):
            notes.changed[feature.column] = f"encoded as {feature.codec}, which is lossy"
            return encode_video(column, feature.codec, self.fps)
        video = one_clip(column, self.fps, feature.codec.with_defaults())
        if video.codec != getattr(column, "codec", None):
            notes.changed[feature.column] = "encoded again where an episode's packets could not be joined"
        return video

    def statistics(self, summaries: dict[str, Summary], quantiles: Sequence[float] = ()) -> dict[str, Any]:
        found = {}
        for key, summary in summaries.items():
            result, feature = summary.result(quantiles), self.features.get(key)
            values = {name: getattr(result, name) for name in ("min", "max", "mean", "std")}
            values |= {f"q{round(100 * fraction):02d}": value for fraction, value in result.quantiles.items()}
            count = result.count
            if feature and feature.kind in (IMAGE, VIDEO):
                values = {n: v.reshape(-1, 1, 1) / (1 if feature.is_depth else 255) for n, v in values.items()}
                count //= int(np.prod((feature.type.shape or ())[:2]))
            elif "image" in key:
                continue  # LeRobot takes any such key for a camera, and refuses statistics of another shape.
            found[key] = {name: np.atleast_1d(value).tolist() for name, value in values.items()} | {"count": [count]}
        return found

    def write_info(self, **fields: Any) -> None:
        features = {key: feature.describe(self.fps) for key, feature in self.features.items()}
        features |= {key: {"dtype": dtype, "shape": [1], "names": None} for key, dtype in COUNTERS.items()}
        if isinstance(modality := self.contents.metadata.get("modality"), dict):
            (self.destination / "meta/modality.json").write(json.dumps(modality, indent=4).encode())
        info = {
            "codebase_version": self.version,
            "robot_type": self.contents.metadata.get("robot_type"),
            "total_episodes": len(self.contents),
            "total_frames": int(self.contents.num_steps.sum()),
            "total_tasks": len(self.tasks),
            **fields,
            "chunks_size": FILES_PER_FOLDER,
            "fps": self.fps,
            "splits": self._splits,
            "data_path": self.paths["data"],
            "video_path": self.paths["video"] if self.cameras else None,
            "features": features,
        }
        (self.destination / self.last_file).write(json.dumps(info, indent=4).encode())


class DataFile:
    def __init__(self, path: Path, features: dict[str, Feature]) -> None:
        self._path = path
        self._writer: pq.ParquetWriter | None = None
        # The reader of v2.1 learns from this which columns are pictures.
        pictures = {key: {"_type": "Image"} for key, feature in features.items() if feature.kind == IMAGE}
        self._metadata = {"huggingface": json.dumps({"info": {"features": pictures}})}

    def write(self, rows: pa.Table) -> None:
        self._writer = self._writer or pq.ParquetWriter(self._path, rows.schema.with_metadata(self._metadata))
        self._writer.write_table(rows)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _whole_fps(fps: Any, notes: Notes) -> int:
    if fps is None:
        notes.filled["fps"] = f"{_DEFAULT_FPS}, as the episodes state no common rate. Give the real one with --fps"
        return _DEFAULT_FPS
    if not isinstance(fps, int | float) or not 1 <= fps <= 10_000:
        raise UsageError(f"Expected 1 to 10,000 steps a second, found {fps!r}. Give the rate with --fps.")
    if fps != round(fps):
        notes.changed["fps"] = f"{fps} is rounded, as LeRobot takes a whole number"
    return round(fps)


def _split_ranges(splits: list[list[str] | None], notes: Notes) -> dict[str, str]:
    members: dict[str, list[int]] = {}
    for number, names in enumerate(splits):
        for name in names or ():
            members.setdefault(name, []).append(number)
    if all(numbers[-1] - numbers[0] + 1 == len(numbers) for numbers in members.values()) and members:
        return {name: f"{numbers[0]}:{numbers[-1] + 1}" for name, numbers in members.items()}
    if members:
        notes.left_out["episode splits"] = "LeRobot's splits are runs of adjacent episodes"
    return {"train": f"0:{len(splits)}"}
