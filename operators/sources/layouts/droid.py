"""DROID as its robots record it: a folder for each episode, with `trajectory.h5`, a JSON file and videos."""

from __future__ import annotations

import re
from functools import cached_property
from typing import Any

from ...containers.candidate import Candidate
from ...containers.documents import first_of, lookup, read_object
from ...model.episode import EpisodeData
from ...storage import FileInfo, Location
from ..mapping.files import MatchFiles
from ..mapping.schema import EpisodeMapping
from ..mapping.source import BuiltInLayout, EpisodePlace
from ..mapping.tree import FileTree

_TRAJECTORY, _DESCRIPTION, _VIDEOS = "trajectory.h5", "metadata_*.json", "recordings/MP4"
_ANNOTATIONS = "aggregated-annotations*.json"
_OUTCOMES = {"success", "failure"}
_ROLES = ("wrist", "ext1", "ext2")


class DroidSource(BuiltInLayout):
    """The folder of all labs, of one lab, or of one episode. Cameras go by their roles, as serial numbers differ."""

    format = "droid"

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        children = candidate.children
        if _TRAJECTORY in children and any(name == "recordings" or name.startswith("metadata_") for name in children):
            return candidate.location
        labs = [name for name, child in children.items() if child.is_folder and name.isupper()]
        if not labs and not children.keys() & _OUTCOMES:
            return None
        tree = FileTree(candidate.location)
        for folder in [*_OUTCOMES, *(f"{lab}/{outcome}" for lab in labs[:3] for outcome in _OUTCOMES)]:
            days = [day.name for day in tree.glob("????-??-??", folder)]
            takes = [take.name for day in days[:1] for take in tree.glob("*", day) if take.is_folder]
            if any(tree.glob(_TRAJECTORY, take) for take in takes[:5]):
                return candidate.location
        return None

    @cached_property
    def mapping(self) -> EpisodeMapping:
        return EpisodeMapping.load({"fps": 15, "columns": {"info": _TRAJECTORY}})

    def matches(self) -> list[FileInfo]:
        children = self.tree.children("")
        if _TRAJECTORY in children:
            return [FileInfo("", True)]
        depth = "*/*/*/*"
        if children.keys() & _OUTCOMES:
            depth = "*/*/*"
        return [each for each in self.tree.glob(depth) if each.is_folder and _OUTCOMES & set(each.name.split("/"))]

    def file_patterns(self) -> list[str]:
        return [_TRAJECTORY, _DESCRIPTION, f"{_VIDEOS}/*[0-9].mp4", f"/{_ANNOTATIONS}"]

    def _described(self, files: MatchFiles) -> dict[str, Any]:
        found = files.find(_DESCRIPTION)
        if not found:
            return {}
        return read_object(self.tree.root / found[0].name)

    def _roles(self, files: MatchFiles) -> dict[str, str]:
        """By serial number. Without the JSON file, type 0 is the wrist's camera, and the others go in order."""
        described = self._described(files)
        roles = {str(described[f"{role}_cam_serial"]): role for role in _ROLES if described.get(f"{role}_cam_serial")}
        if roles:
            return roles
        file = files.open(_TRAJECTORY)
        types = {name.rpartition("/")[2]: file.whole(name)[0] for name in file.names("observation/camera_type")}
        outside = sorted(serial for serial, type in types.items() if type != 0)
        self.account.guess("Where the JSON file is missing, ext1 and ext2 go by the order of their serial numbers.")
        wrists = {serial: "wrist" for serial, type in types.items() if type == 0}
        return wrists | {serial: f"ext{number}" for number, serial in enumerate(outside, 1)}

    def mapping_for(self, files: MatchFiles, group: str) -> EpisodeMapping:
        roles, file = self._roles(files), files.open(_TRAJECTORY)
        columns: dict[str, Any] = {}
        for name in file.names():
            if file.count(name) is not None:
                renamed = re.sub(r"\d{5,}", lambda serial: roles.get(serial[0], serial[0]), name)
                columns[_column_for(renamed)] = f"{_TRAJECTORY}:{name}"
        for serial, role in roles.items():
            columns[f"observation/{role}"] = {"from": f"{_VIDEOS}/{serial}.mp4", "optional": True}
        return EpisodeMapping.load({"uneven": "trim", "columns": columns})

    @cached_property
    def _annotations(self) -> dict[str, Any]:
        found = self.tree.glob(_ANNOTATIONS)
        return {uuid: texts for file in found for uuid, texts in read_object(self.tree.root / file.name).items()}

    def complete(self, episode: EpisodeData, files: MatchFiles, place: EpisodePlace) -> None:
        file = files.open(_TRAJECTORY)
        for name in file.names():
            if file.count(name) is None:
                episode.metadata[name.removeprefix("@")] = file.plain(name)
                self.account.map(f"{_TRAJECTORY}:{name}", "episode metadata")
        metadata = episode.metadata
        metadata |= self._described(files)
        metadata |= first_of(dict, self._annotations.get(str(metadata.get("uuid")))) or {}
        texts = (lookup(metadata, key) or None for key in ("language_instruction1", "current_task"))
        episode.instruction = first_of(str, *texts)
        episode.success = first_of(bool, metadata.get("success"))
        self.absent_cameras = [part for part in self.absent_parts if part.removeprefix("observation/") in _ROLES]
        if self.absent_cameras:
            self.account.warn(f"Episode {episode.key} has no video for {', '.join(self.absent_cameras)}.")


def _column_for(path: str) -> str:
    if path.startswith("observation/robot_state/"):
        return path
    if path.startswith("action/") and not path.startswith("action/robot_state/"):
        return path
    return f"info/{path.removeprefix('observation/')}"
