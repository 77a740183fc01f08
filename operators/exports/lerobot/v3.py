"""v3.0: many episodes to a file. A file is numbered by its first episode, so that workers need not agree on numbers."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from ...codecs.video import Mp4Writer, VideoColumn
from ...training.statistics import QUANTILES, Summary
from ..contents import Notes
from ..target import Written
from .common import FILES_PER_FOLDER, LeRobotTarget


def _place(first_episode: int) -> dict[str, int]:
    return dict(zip(("chunk_index", "file_index"), divmod(first_episode, FILES_PER_FOLDER), strict=True))


def _prefixed(prefix: str, fields: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in fields.items()}


class LeRobotV3Target(LeRobotTarget):
    version = "v3.0"
    paths: ClassVar = {
        "data": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }

    def write(self, piece: range) -> Written:
        notes, place, records = Notes(), _place(piece.start), []
        summaries: dict[str, Summary] = {}
        with self.data_file(self.paths["data"].format(**place)) as file, ExitStack() as resources:
            cameras = {key: _Camera(self, key, resources) for key in self.cameras}
            for number, episode in self.contents.episodes(piece):
                record = self.write_rows(file, number, episode, notes)
                _merge(summaries, record.summaries)
                first = int(self.starts[number])
                fields = {"dataset_from_index": first, "dataset_to_index": first + episode.num_steps}
                fields |= _prefixed("data", place) | _prefixed("meta/episodes", _place(0))
                for key, camera in cameras.items():
                    fields |= _prefixed(
                        f"videos/{key}", camera.add(number, self.video(self.cameras[key], episode, notes))
                    )
                records.append(record.fields | fields)
            for camera in cameras.values():
                camera.publish()
        return Written(len(piece), notes, (pa.Table.from_pylist(records), summaries))

    def condense(self, written: Sequence[Written]) -> None:
        """A piece's sketches are about as large as its rows, so the first piece's take in all others."""
        if len(written) > 1:
            _merge(written[0].details[1], written[-1].details[1])
            written[-1].details[1].clear()

    def pause(self, details: list[Any]) -> list[Any]:
        return [
            (episodes.to_pylist(), {key: summary.state() for key, summary in summaries.items()})
            for episodes, summaries in details
        ]

    def resume(self, saved: list[Any]) -> list[Any]:
        return [
            (pa.Table.from_pylist(episodes), {key: Summary.from_state(state) for key, state in states.items()})
            for episodes, states in saved
        ]

    def finish(self, written: Sequence[Written], notes: Notes) -> None:
        summaries = written[0].details[1]
        self._write_table("episodes/chunk-000/file-000", pa.concat_tables(each.details[0] for each in written))
        tasks = pa.table({"task_index": list(self.tasks.values()), "task": list(self.tasks)})
        # LeRobot reads it with pandas, and takes the index for the text.
        columns = [("task_index", "int64", "int64"), ("task", "unicode", "object")]
        described = [
            {"name": n, "field_name": n, "pandas_type": p, "numpy_type": t, "metadata": None} for n, p, t in columns
        ]
        pandas = {"index_columns": ["task"], "column_indexes": [], "columns": described}
        self._write_table("tasks", tasks.replace_schema_metadata({"pandas": json.dumps(pandas)}))
        (self.destination / "meta/stats.json").write(json.dumps(self.statistics(summaries, QUANTILES)).encode())
        self.write_info(data_files_size_in_mb=100, video_files_size_in_mb=200)

    def _write_table(self, name: str, table: pa.Table) -> None:
        pq.write_table(table, sink := pa.BufferOutputStream())
        (self.destination / f"meta/{name}.parquet").write(bytes(sink.getvalue()))


def _merge(totals: dict[str, Summary], more: dict[str, Summary]) -> None:
    for key, summary in more.items():
        if totals.setdefault(key, summary) is not summary:
            totals[key].merge(summary)


class _Camera:
    """A camera's files for one piece. A new one starts where packets would not decode after those before."""

    def __init__(self, target: LeRobotV3Target, key: str, resources: ExitStack) -> None:
        self._target, self._key = target, key
        self._file = resources.enter_context(ExitStack())
        self._open: tuple[Mp4Writer, dict[str, int]] | None = None

    def add(self, number: int, video: VideoColumn) -> dict[str, Any]:
        target, (clip,) = self._target, video.clips
        if self._open is None or not self._open[0].accepts(clip):
            self.publish()
            location = target.destination / target.paths["video"].format(video_key=self._key, **_place(number))
            self._open = Mp4Writer(self._file.enter_context(location.writing()), target.fps), _place(number)
        writer, place = self._open
        first = writer.add(clip).frame
        return {**place, "from_timestamp": first / target.fps, "to_timestamp": (first + len(video)) / target.fps}

    def publish(self) -> None:
        if self._open:
            self._open[0].close()
            self._file.close()
