"""What both versions of the format share: rows, tasks, statistics and `info.json`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...codecs.chunk import VIDEO
from ...codecs.video import VideoColumn, encode_video, exact_clips
from ...codecs.video.decoder import stored_pixel_format
from ...errors import UsageError
from ...model.columns import BLOCK_BYTES, Array, Column
from ...model.episode import EpisodeData
from ...model.schema import ColumnType
from ...sources.lerobot.texts import TASKS
from ...training.splits import split_places
from ...training.statistics import QUANTILES, Summary
from ..contents import Contents, Notes, dense, unique_names
from ..target import Target, Written
from . import language
from .features import COUNTERS, IMAGE, TIME_COLUMN, ExportedFeature, choose_features
from .modality import MODALITY_FILE, describe_modality
from .texts import Texts, tasks_of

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

    fields: dict[str, object]
    summaries: dict[str, Summary] = field(default_factory=dict)

    def count(self, key: str, type: ColumnType, rows: Array) -> None:
        if key not in self.summaries:
            self.summaries[key] = Summary(type)
        self.summaries[key].add(rows)


class LeRobotTarget(Target):
    """An export to either version. A piece's details are a table of its episodes, and its statistics."""

    takes = ("images", "fps")
    entries = ("data", "meta", "videos")
    last_file = "meta/info.json"
    record_file = "meta/made-from.json"
    version: ClassVar[str]
    paths: ClassVar[dict[str, str]]
    card_tags: ClassVar[tuple[str, ...]] = ("LeRobot",)

    @classmethod
    def hub_tag(cls) -> str:
        return cls.version

    def prepare(self, notes: Notes) -> None:
        contents = self.contents
        fps = self.options.fps
        if fps is None:
            fps = contents.metadata.get("fps")
        self.fps = _whole_fps(fps, notes)
        self.features = choose_features(contents, self.options.layout.images, notes, has_depth=self.version == "v3.0")
        self.cameras = {key: feature for key, feature in self.features.items() if feature.kind == VIDEO}
        self.starts = np.cumsum(contents.num_steps) - contents.num_steps
        self.texts = Texts(contents, self.features)
        self._survey(notes)
        self.modality = describe_modality(contents, self.features, notes)
        self._splits = _split_ranges(contents, notes)
        contents.note_final_rows(notes, (feature.column for feature in self.features.values()))
        contents.note_left_out(notes, "seed", "success")
        if contents.formats != {"lerobot"}:
            contents.note_left_out(notes, "metadata")

    def _survey(self, notes: Notes) -> None:
        """Settle what depends on the values of all episodes: the texts, the times and the language columns."""
        time_key = next((key for key, feature in self.features.items() if feature.column == TIME_COLUMN), None)
        times_match = time_key is not None
        language_keys = [key for key in language.KEYS if key in self.features and self.version == "v3.0"]
        if time_key or language_keys or self.texts.needs_episodes:
            for _, episode in self.contents.episodes(range(len(self.contents)), notes):
                times_match = times_match and self._has_our_times(episode)
                self.texts.see(episode, notes)
                language_keys = [
                    key for key in language_keys if language.holds_messages(key, episode, self.features[key].column)
                ]
        self.texts.settle(self.features, notes)
        if time_key is None:
            notes.filled["timestamp"] = f"the step's number / {self.fps}"
        elif times_match:
            del self.features[time_key]
        else:
            notes.filled["timestamp"] = f"the step's number / {self.fps}; {TIME_COLUMN} is {time_key}"
        for key in language.KEYS:
            if key in language_keys:
                self.features[key] = replace(self.features[key], kind=language.LANGUAGE, names=None)
            elif key in self.features:
                self._rename_feature(key, "lists of messages", notes)
        self._must_retime = language.PERSISTENT in language_keys and time_key in self.features

    def _rename_feature(self, key: str, taken_for: str, notes: Notes) -> None:
        free_key = unique_names({key: key}, taken=self.features)[key]
        self.features[free_key] = feature = self.features.pop(key)
        notes.changed[feature.column] = f"it is named {free_key}, as LeRobot takes {key} for {taken_for}"

    def _has_our_times(self, episode: EpisodeData) -> bool:
        times = _recorded_times(episode)
        ours = np.arange(episode.num_steps) / self.fps
        return times.dtype == np.float32 and times.shape == ours.shape and np.allclose(times, ours, 0, _TIME_TOLERANCE)

    def pieces(self) -> Sequence[range]:
        cost = 0
        for feature in self.features.values():
            if feature.codec and not feature.codec.level:  # Its packets are copied.
                cost += feature.type.row_bytes // _VIDEO_SHRINKAGE
            else:
                cost += feature.type.row_bytes
        self.bytes = cost * int(self.contents.num_steps.sum())
        if self.cameras:
            return self.contents.cut(max(cost, _PIECE_BYTES / (_LONGEST_VIDEO_SECONDS * self.fps)), _PIECE_BYTES)
        return self.contents.cut(cost, _PIECE_BYTES)

    def condense(self, written: Sequence[Written]) -> None:
        """Fold all statistics into the first piece's, as a piece's sketches are about as large as its rows."""
        if len(written) > 1:
            merge_summaries(written[0].details[1], written[-1].details[1])
            written[-1].details[1].clear()

    def pause(self, details: list[tuple[pa.Table, dict[str, Summary]]]) -> list[Any]:
        return [
            (entries.to_pylist(), {key: summary.state() for key, summary in summaries.items()})
            for entries, summaries in details
        ]

    def resume(self, saved: list[Any]) -> list[tuple[pa.Table, dict[str, Summary]]]:
        return [
            (pa.Table.from_pylist(entries), {key: Summary.from_state(state) for key, state in states.items()})
            for entries, states in saved
        ]

    @contextmanager
    def data_file(self, path: str, places: range, written: Written) -> Iterator[DataFile | None]:
        """The file for these episodes' rows. None if an update keeps it."""
        numbers = places.start, int(self.starts[places.start]), self.texts.numbers_in(places)
        part = self.part(places, self.features, self.fps, self._must_retime, numbers)
        if self.keep(part, written) is not None:
            yield None
            return
        with (self.destination / path).writing() as local_path, closing(DataFile(local_path, self.features)) as file:
            yield file
        written.add_part(part, [path])

    def column(self, episode: EpisodeData, feature: ExportedFeature, notes: Notes) -> Column:
        return dense(episode, feature.column, notes, feature.type).slice(0, episode.num_steps)

    def write_rows(self, file: DataFile | None, number: int, episode: EpisodeData, notes: Notes) -> EpisodeRecord:
        """Without a file, it only takes the statistics."""
        steps, tasks = episode.num_steps, tasks_of(episode, notes)
        record = EpisodeRecord({"episode_index": number, "tasks": list(dict.fromkeys(tasks)), "length": steps})
        counters = self._counters(number, steps, tasks)
        self.texts.renumber(episode, notes)
        if self._must_retime:
            self._retime_messages(episode, notes)
        columns = {key: self.column(episode, feature, notes) for key, feature in self.features.items()}
        stored = {key: feature for key, feature in self.features.items() if feature.kind != VIDEO}
        if file is None:
            stored = {key: feature for key, feature in stored.items() if feature.kind != IMAGE}
        row_bytes = sum(feature.type.row_bytes for feature in self.features.values() if feature.kind != VIDEO)
        step = max(1, 4 * BLOCK_BYTES // (1 + row_bytes))
        for start in range(0, steps, step):
            stop, arrays = min(start + step, steps), {}
            for key, feature in stored.items():
                arrays[key], rows = feature.to_arrow(key, columns[key], start, stop)
                if rows is not None:
                    record.count(key, feature.type, rows)
            if file:
                file.write(pa.table(arrays | {key: values[start:stop] for key, values in counters.items()}))
        for key, rows in counters.items():
            record.count(key, ColumnType(COUNTERS[key], ()), rows)
        for key, feature in self.features.items():
            if feature.kind in (IMAGE, VIDEO):
                for row in np.unique(np.linspace(0, steps - 1, _FRAMES_FOR_STATISTICS, dtype=int)).tolist():
                    frame = np.asarray(columns[key].read(row, row + 1))
                    pixels = frame.reshape(-1, frame.shape[-1])
                    record.count(key, ColumnType(feature.type.dtype, pixels.shape[1:]), pixels)
        return record

    def _counters(self, number: int, steps: int, tasks: list[str]) -> dict[str, Array]:
        rows = np.arange(steps)
        values = {
            "timestamp": rows / self.fps,
            "frame_index": rows,
            "episode_index": np.array(number),
            "index": self.starts[number] + rows,
            "task_index": np.array([self.texts.tables[TASKS][task] for task in tasks]),
        }
        return {key: np.broadcast_to(values[key], steps).astype(dtype) for key, dtype in COUNTERS.items()}

    def _retime_messages(self, episode: EpisodeData, notes: Notes) -> None:
        name, times = self.features[language.PERSISTENT].column, _recorded_times(episode)
        if times.ndim == 1 and times.dtype.kind in "iuf":
            texts = np.asarray(dense(episode, name, notes).read(0, episode.num_steps))
            episode.columns[name] = language.retimed(texts, times.astype(np.float32), self.fps)
            notes.changed[name] = "its messages' times are those of their rows in the export"

    def videos(self, feature: ExportedFeature, episodes: Iterable[EpisodeData], notes: Notes) -> Iterator[VideoColumn]:
        """Each episode's frames as one clip. Written in this order, they bring no other frame into a file."""
        columns = (self._video(feature, episode, notes) for episode in episodes)
        for video, is_encoded in exact_clips(columns, self.fps):
            if is_encoded:
                notes.changed[feature.column] = (
                    f"encoded again as lossless {video.codec.variant}, which is larger, in the episodes whose packets "
                    "need frames that are no rows. For smaller files, use --images video:CODEC:CRF"
                )
            yield video

    def _video(self, feature: ExportedFeature, episode: EpisodeData, notes: Notes) -> VideoColumn:
        assert feature.codec is not None
        column = self.column(episode, feature, notes)
        if isinstance(column, VideoColumn) and column.codec.satisfies(feature.codec):
            return column
        notes.changed[feature.column] = f"encoded as {feature.codec}, which is lossy"
        return encode_video(column, feature.codec, self.fps)

    def statistics(
        self, summaries: dict[str, Summary], quantiles: Sequence[float] = ()
    ) -> dict[str, dict[str, object]]:
        found: dict[str, dict[str, object]] = {}
        for key, summary in summaries.items():
            result, feature = summary.result(quantiles), self.features.get(key)
            values = {name: getattr(result, name) for name in ("min", "max", "mean", "std")}
            values |= {f"q{round(100 * fraction):02d}": value for fraction, value in result.quantiles.items()}
            count = result.count
            if feature and feature.kind in (IMAGE, VIDEO):
                values = {name: value.reshape(-1, 1, 1) for name, value in values.items()}
                if not feature.is_depth:
                    values = {name: value / 255 for name, value in values.items()}
                count //= int(np.prod((feature.type.shape or ())[:2]))
            elif "image" in key and (self.version == "v3.0" or not quantiles):  # v2.1 reads only the episodes'.
                continue  # LeRobot takes any such key for a camera, and refuses statistics of another shape.
            found[key] = {name: np.atleast_1d(value).tolist() for name, value in values.items()} | {"count": [count]}
        return found

    def whole_statistics(self, written: Sequence[Written]) -> dict[str, dict[str, object]]:
        return self.statistics(written[0].details[1], QUANTILES)

    def write_statistics(self, written: Sequence[Written]) -> None:
        (self.destination / "meta/stats.json").write(json.dumps(self.whole_statistics(written)).encode())

    def _describe(self, feature: ExportedFeature) -> dict[str, object]:
        """Its entry in `info.json`. Copied video has the pixel format of its first episode."""
        if feature.codec:
            ((_, episode),) = self.contents.episodes(range(1))
            column = episode.columns[feature.column]
            if isinstance(column, VideoColumn) and column.codec.satisfies(feature.codec):
                clip = column.clips[0]
                return feature.describe(self.fps, stored_pixel_format(clip.file, clip.first_frame))
        return feature.describe(self.fps)

    def write_info(self, **fields: int) -> None:
        features = {key: self._describe(feature) for key, feature in self.features.items()}
        features |= {key: {"dtype": dtype, "shape": [1], "names": None} for key, dtype in COUNTERS.items()}
        if self.modality:
            (self.destination / MODALITY_FILE).write(json.dumps(self.modality, indent=4).encode())
        info = {
            "codebase_version": self.version,
            "robot_type": self.contents.metadata.get("robot_type"),
            "total_episodes": len(self.contents),
            "total_frames": int(self.contents.num_steps.sum()),
            "total_tasks": len(self.texts.tables[TASKS]),
            **fields,
            "chunks_size": FILES_PER_FOLDER,
            "fps": self.fps,
            "splits": self._splits,
            "data_path": self.paths["data"],
            "video_path": None,
            "features": features,
        }
        if self.cameras:
            info["video_path"] = self.paths["video"]
        if "tools" in self.contents.metadata and any(f.kind == language.LANGUAGE for f in self.features.values()):
            info["tools"] = self.contents.metadata["tools"]  # What the messages' tool calls refer to.
        (self.destination / self.last_file).write(json.dumps(info, indent=4).encode())


class DataFile:
    """A Parquet file of rows, which takes its schema from the first that it is given."""

    def __init__(self, path: Path, features: dict[str, ExportedFeature]) -> None:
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


def merge_summaries(totals: dict[str, Summary], more: dict[str, Summary]) -> None:
    for key, summary in more.items():
        if key in totals:
            totals[key].merge(summary)
        else:
            totals[key] = summary


def _recorded_times(episode: EpisodeData) -> Array:
    return np.asarray(dense(episode, TIME_COLUMN, Notes()).read(0, episode.num_steps))


def _whole_fps(fps: object, notes: Notes) -> int:
    if fps is None:
        notes.filled["fps"] = f"{_DEFAULT_FPS}, as the episodes state no common rate. Give the real one with --fps"
        return _DEFAULT_FPS
    if not isinstance(fps, int | float) or not 1 <= fps <= 10_000:
        raise UsageError(f"Expected 1 to 10,000 steps a second, found {fps!r}. Give the rate with --fps.")
    if fps != round(fps):
        notes.changed["fps"] = f"{fps} is rounded, as LeRobot takes a whole number"
    return round(fps)


def _split_ranges(contents: Contents, notes: Notes) -> dict[str, str]:
    members = split_places(contents.selection)
    if all(numbers[-1] - numbers[0] + 1 == len(numbers) for numbers in members.values()) and members:
        return {name: f"{numbers[0]}:{numbers[-1] + 1}" for name, numbers in members.items()}
    if members:
        notes.left_out["episode splits"] = "LeRobot's splits are runs of adjacent episodes"
    return {"train": f"0:{len(contents)}"}
