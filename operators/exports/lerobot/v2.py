"""v2.1: files of its own for each episode."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from ...codecs.video import write_mp4
from ..contents import Notes
from ..target import Written
from .common import FILES_PER_FOLDER, LeRobotTarget


class LeRobotV2Target(LeRobotTarget):
    version = "v2.1"
    paths: ClassVar = {
        "data": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    }

    def write(self, piece: range) -> Written:
        written = Written(len(piece), details=[])
        for number, episode in self.contents.episodes(piece):
            place = {"episode_index": number, "episode_chunk": number // FILES_PER_FOLDER}
            with self.data_file(self.paths["data"].format(**place)) as file:
                record = self.write_rows(file, number, episode, written.notes)
            for key, feature in self.cameras.items():
                location = self.destination / self.paths["video"].format(video_key=key, **place)
                with location.writing() as path:
                    write_mp4(self.video(feature, episode, written.notes), path, self.fps)
            statistics = {"episode_index": number, "stats": self.statistics(record.summaries)}
            written.details.append((record.fields, json.dumps(statistics)))
        return written

    def pause(self, details: list[Any]) -> list[Any]:
        return details

    def finish(self, written: Sequence[Written], notes: Notes) -> None:
        records = [record for each in written for record in each.details]
        self._write_lines("episodes", (json.dumps(fields) for fields, _ in records))
        self._write_lines("episodes_stats", (statistics for _, statistics in records))
        self._write_lines("tasks", (json.dumps({"task_index": n, "task": text}) for text, n in self.tasks.items()))
        self.write_info(
            total_videos=len(records) * len(self.cameras), total_chunks=-(-len(records) // FILES_PER_FOLDER)
        )

    def _write_lines(self, name: str, lines: Iterable[str]) -> None:
        (self.destination / f"meta/{name}.jsonl").write("".join(f"{line}\n" for line in lines).encode())
