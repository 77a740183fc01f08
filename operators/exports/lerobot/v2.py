"""v2.1: files of its own for each episode."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from typing import ClassVar

import pyarrow as pa

from ...codecs.video import write_mp4
from ...training.statistics import Summary
from ..contents import Notes
from ..target import Written
from .common import FILES_PER_FOLDER, LeRobotTarget, merge_summaries


class LeRobotV2Target(LeRobotTarget):
    version = "v2.1"
    paths: ClassVar = {
        "data": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    }

    def write(self, piece: range) -> Written:
        written, entries = Written(len(piece)), []
        notes = written.notes
        summaries: dict[str, Summary] = {}
        for number, episode in self.contents.episodes(piece, notes):
            place = {"episode_index": number, "episode_chunk": number // FILES_PER_FOLDER}
            alone = range(number, number + 1)
            with self.data_file(self.paths["data"].format(**place), alone, written) as file:
                record = self.write_rows(file, number, episode, notes)
            for key, feature in self.cameras.items():
                name = self.paths["video"].format(video_key=key, **place)
                part = self.part(alone, feature, self.fps)
                if self.keep(part, written, [name]) is None:
                    (video,) = self.videos(feature, [episode], notes)
                    with (self.destination / name).writing() as path:
                        write_mp4(video, path, self.fps)
                    written.add_part(part, [name])
            statistics = {"episode_index": number, "stats": self.statistics(record.summaries)}
            entries.append({"episodes": json.dumps(record.fields), "episodes_stats": json.dumps(statistics)})
            if self.modality:
                merge_summaries(summaries, record.summaries)
        written.details = pa.Table.from_pylist(entries), summaries
        return written

    def finish(self, written: Sequence[Written], notes: Notes) -> None:
        lines = pa.concat_tables(each.details[0] for each in written)
        for name in lines.column_names:
            self._write_lines(name, lines[name].to_pylist())
        for table, numbers in self.texts.tables.items():
            rows = ({table.number_field: number, table.text_field: text} for text, number in numbers.items())
            self._write_lines(table.name, map(json.dumps, rows))
        if self.modality:  # GR00T needs those of the whole dataset.
            self.write_statistics(written)
        chunks = math.ceil(len(lines) / FILES_PER_FOLDER)
        self.write_info(total_videos=len(lines) * len(self.cameras), total_chunks=chunks)

    def _write_lines(self, name: str, lines: Iterable[str]) -> None:
        (self.destination / f"meta/{name}.jsonl").write("".join(f"{line}\n" for line in lines).encode())
