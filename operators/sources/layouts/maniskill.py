"""ManiSkill's trajectories: a group `traj_<n>` for each, and a JSON file of the same stem."""

from __future__ import annotations

import posixpath
from functools import cached_property
from typing import Any

from ...containers.candidate import Candidate
from ...containers.documents import as_seed, lookup, read_object, stated_rate
from ...containers.hdf5.file import look_inside
from ...model.columns import as_column
from ...model.episode import EpisodeData
from ...storage import Location
from ..mapping.files import MatchFiles
from ..mapping.schema import EpisodeMapping
from ..mapping.source import BuiltInLayout, EpisodePlace

_COLUMNS = {"obs": "observation", "actions": "action", "rewards": "reward"} | {
    flag: flag for flag in ("terminated", "truncated")
}


class ManiSkillSource(BuiltInLayout):
    """One file is one dataset: its neighbours are often the same demonstrations, replayed in other modes."""

    format = "maniskill"

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        file = look_inside(candidate)
        if file is None:
            return None
        first = "traj_0"
        if not file.has(first):  # Failed ones may have been left out.
            first = file.any_name()
            if not (first.startswith("traj_") and _description(candidate.location).exists()):
                return None
        if all(file.get(f"{first}/{name}") is not None for name in ("actions", "terminated")):
            return candidate.location
        return None

    @cached_property
    def mapping(self) -> EpisodeMapping:
        return EpisodeMapping.load({"episodes": ":traj_*", "columns": {"info": ":"}})

    def mapping_for(self, files: MatchFiles, group: str) -> EpisodeMapping:
        present = {name.removeprefix(f"{group}/").partition("/")[0] for name in files.open("").names(group)}
        if "obs" not in present:
            self.account.warn("It was recorded without observations. ManiSkill's replay_trajectory can render them.")
        columns = {column: f":{name}" for name, column in _COLUMNS.items() if name in present or name == "actions"}
        return EpisodeMapping.load({"columns": columns | {"info": ":"}})

    def file_patterns(self) -> list[str]:
        return ["", "{name}.json"]

    @cached_property
    def _described(self) -> dict[str, Any]:
        file = _description(self.location)
        if not file.exists():
            self.account.warn(f"{file.name} is not beside it, so seeds and the environment are unknown.")
            return {}
        return read_object(file)

    @cached_property
    def _by_group(self) -> dict[str, dict[str, Any]]:
        return {f"traj_{lookup(each, 'episode_id')}": each for each in self._described.get("episodes") or ()}

    def dataset_metadata(self) -> dict[str, Any]:
        metadata = {key: value for key, value in self._described.items() if key != "episodes"}
        return stated_rate(lookup(metadata, "env_info", "env_kwargs", "sim_config") or {}) | metadata

    def complete(self, episode: EpisodeData, files: MatchFiles, place: EpisodePlace) -> None:
        episode.metadata = dict(self._by_group.get(place.group, {}))
        episode.seed = as_seed(episode.metadata.get("episode_seed"))
        if episode.seed is not None:
            del episode.metadata["episode_seed"]
        if isinstance(episode.metadata.get("success"), bool):
            episode.success = episode.metadata["success"]
        if not self._described:
            self.absent_parts = [*self.absent_parts, "the JSON file"]
        if any(name.startswith("action/") and not as_column(rows).type.shape for name, rows in episode.columns.items()):
            self.account.warn("An agent's action is one number a step. ManiSkill 3.0.1 records them so by mistake.")


def _description(file: Location) -> Location:
    return file.parent / f"{posixpath.splitext(file.name)[0]}.json"
