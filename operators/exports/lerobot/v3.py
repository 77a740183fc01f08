"""v3.0: many episodes to a file. A file is numbered by its first episode, so that workers need not agree on numbers."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from ...codecs.video import Mp4Writer, VideoColumn
from ...model.episode import EpisodeData
from ...sources.lerobot.texts import TextTable
from ...training.statistics import Summary
from ..contents import Notes
from ..target import Written
from .common import FILES_PER_FOLDER, LeRobotTarget, merge_summaries


def _place(first_episode: int) -> dict[str, int]:
    chunk, file = divmod(first_episode, FILES_PER_FOLDER)
    return {"chunk_index": chunk, "file_index": file}


def _prefixed(prefix: str, fields: Mapping[str, object]) -> dict[str, object]:
    return {f"{prefix}/{name}": value for name, value in fields.items()}


class LeRobotV3Target(LeRobotTarget):
    version = "v3.0"
    paths: ClassVar = {
        "data": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }

    def write(self, piece: range) -> Written:
        written, place = Written(len(piece)), _place(piece.start)
        notes = written.notes
        entries: list[dict[str, object]] = []
        filmed: list[EpisodeData] = []  # Only their cameras, which are lazy.
        summaries: dict[str, Summary] = {}
        with self.data_file(self.paths["data"].format(**place), piece, written) as file:
            for number, episode in self.contents.episodes(piece, notes):
                record = self.write_rows(file, number, episode, notes)
                merge_summaries(summaries, record.summaries)
                first = int(self.starts[number])
                entry = record.fields | {"dataset_from_index": first, "dataset_to_index": first + episode.num_steps}
                entries.append(entry | _prefixed("data", place) | _prefixed("meta/episodes", _place(0)))
                cameras = {feature.column: episode.columns[feature.column] for feature in self.cameras.values()}
                filmed.append(EpisodeData(episode.key, cameras, episode.num_steps))
        for key, feature in self.cameras.items():
            part = self.part(piece, piece.start, key, feature, self.fps)
            spans = self.keep(part, written)
            if spans is None:
                with ExitStack() as resources:
                    camera = _Camera(self, key, resources)
                    videos = zip(piece, self.videos(feature, filmed, notes), strict=True)
                    spans = [list(camera.add(number, video).items()) for number, video in videos]
                    camera.publish()
                written.add_part(part, camera.files, spans)
            for entry, span in zip(entries, spans, strict=True):
                entry |= _prefixed(f"videos/{key}", dict(span))
        written.details = pa.Table.from_pylist(entries), summaries
        return written

    def finish(self, written: Sequence[Written], notes: Notes) -> None:
        self._write_table("episodes/chunk-000/file-000", pa.concat_tables(each.details[0] for each in written))
        for table, numbers in self.texts.tables.items():
            self._write_table(table.name, _indexed_by_text(table, numbers))
        self.write_statistics(written)
        self.write_info(data_files_size_in_mb=100, video_files_size_in_mb=200)

    def _write_table(self, name: str, table: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink)
        (self.destination / f"meta/{name}.parquet").write(bytes(sink.getvalue()))


def _indexed_by_text(table: TextTable, numbers: dict[str, int]) -> pa.Table:
    """A table of texts for LeRobot, which reads it with pandas and takes the index for the text."""
    columns = [(table.number_field, "int64", "int64"), (table.text_field, "unicode", "object")]
    described = [
        {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}
        for name, pandas_type, numpy_type in columns
    ]
    pandas = {"index_columns": [table.text_field], "column_indexes": [], "columns": described}
    fields = {table.number_field: pa.int64(), table.text_field: pa.string()}
    return pa.table([list(numbers.values()), list(numbers)], schema=pa.schema(fields, {"pandas": json.dumps(pandas)}))


class _Camera:
    """A camera's files for one piece. A new one starts where packets would not decode after those before."""

    def __init__(self, target: LeRobotV3Target, key: str, resources: ExitStack) -> None:
        self._target, self._key = target, key
        self.files: list[str] = []
        self._file = resources.enter_context(ExitStack())
        self._open: tuple[Mp4Writer, dict[str, int]] | None = None

    def add(self, number: int, video: VideoColumn) -> dict[str, float]:
        """Copy an episode's frames, and return where they are."""
        target = self._target
        (clip,) = video.clips
        if self._open is None or not self._open[0].appends(clip):
            self.publish()
            self.files.append(target.paths["video"].format(video_key=self._key, **_place(number)))
            location = target.destination / self.files[-1]
            self._open = Mp4Writer(self._file.enter_context(location.writing()), target.fps), _place(number)
        writer, place = self._open
        first = writer.add(clip).frame
        return {**place, "from_timestamp": first / target.fps, "to_timestamp": (first + len(video)) / target.fps}

    def publish(self) -> None:
        if self._open:
            self._open[0].close()
            self._file.close()
