"""AgiBot World as it is published: each episode has a folder below `proprio_stats` and one below `observations`."""

from __future__ import annotations

import posixpath
from functools import cached_property
from typing import Any

from ...containers.candidate import Candidate
from ...containers.documents import first_of, lookup, read_json
from ...model.episode import EpisodeData
from ...storage import Location
from ..mapping.files import MatchFiles
from ..mapping.schema import EpisodeMapping
from ..mapping.source import BuiltInLayout, EpisodePlace

_STATES = "proprio_stats.h5"
_VIDEOS = "/observations/{parent}/{name}/videos"
_DEPTH = "/observations/{parent}/{name}/depth/head_depth*"
_TASK = "/task_info/task_{parent}.json"


class AgibotSource(BuiltInLayout):
    format = "agibot"

    _task: tuple[str, dict[str, Any]] = ("", {})  # The task last read, and its episodes' descriptions.

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        if "proprio_stats" in candidate.children and candidate.children.keys() & {"observations", "task_info"}:
            return candidate.location
        return None

    @cached_property
    def mapping(self) -> EpisodeMapping:
        return EpisodeMapping.load({"episodes": "proprio_stats/*/*", "fps": 30, "columns": {"info": _STATES}})

    def file_patterns(self) -> list[str]:
        return [_STATES, f"{_VIDEOS}/*.mp4", _DEPTH, _TASK]

    def mapping_for(self, files: MatchFiles, group: str) -> EpisodeMapping:
        file = files.open(_STATES)
        columns: dict[str, Any] = {}
        for name in file.names():
            head, _, rest = name.partition("/")
            if not file.count(name):
                self.account.drop(f"{_STATES}:{name}", "it is empty, as this robot has no such part")
            elif head == "action" and name.endswith("/index"):
                self.account.drop(f"{_STATES}:{name}", "it lists the rows at which a controller was active")
            else:
                columns[{"state": f"observation/{rest}", "action": name}.get(head, f"info/{name}")] = (
                    f"{_STATES}:{name}"
                )
        for video in files.find(f"{_VIDEOS}/*.mp4"):
            name = posixpath.basename(video.name)
            columns[f"observation/{name.removesuffix('.mp4').removesuffix('_color')}"] = f"{_VIDEOS}/{name}"
        columns["observation/head_depth"] = {"from": _DEPTH, "optional": True}
        return EpisodeMapping.load({"columns": columns})

    def complete(self, episode: EpisodeData, files: MatchFiles, place: EpisodePlace) -> None:
        _, task, number = place.match.name.split("/")
        if self._task[0] != task:
            listed = [each for file in files.find(_TASK) for each in read_json(self.tree.root / file.name)]
            self._task = task, {str(lookup(each, "episode_id")): each for each in listed}
        episode.metadata = dict(self._task[1].get(number, {}))
        episode.instruction = first_of(str, episode.metadata.get("task_name"))
        self.account.map("task_info: task_name", "instruction")
        self.account.drop("parameters", "the cameras' calibration is not read")
        if not files.find(f"{_VIDEOS}/*.mp4"):
            self.absent_parts = [*self.absent_parts, "videos"]
            self.account.warn(f"Episode {episode.key} has no videos below observations/. Unpack them, and run again.")
