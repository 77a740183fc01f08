"""Three uses of `.npz` files: flat arrays with the usual names, OGBench, and Dreamer's file for each episode."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from ...containers.account import Account
from ...containers.candidate import Candidate
from ...containers.fields.file import FieldFile
from ...containers.fields.npz import NumpyFields, look_inside
from ...errors import SourceError
from ...model.columns import ColumnLike, read_all
from ...model.episode import EpisodeData
from ...storage import FileInfo, Location
from ..mapping import usual_names as usual
from ..mapping.files import MatchFiles
from ..mapping.schema import EpisodeMapping
from ..mapping.source import BuiltInLayout, EpisodePlace

_OGBENCH_STATES = ("qpos", "qvel", "button_states")
_DREAMER_FLAGS = ("is_first", "is_last", "is_terminal")
_CUTTING = {"starts": usual.STARTS, "ids": usual.IDS, "offsets": usual.OFFSETS, "lengths": usual.LENGTHS}
_FILES_TO_JUDGE_BY = 3


class _NpzFolder(BuiltInLayout):
    """A layout in which the `.npz` files of a folder may be one dataset."""

    own_folders = ()

    @classmethod
    def fits(cls, file: FieldFile, *, in_folder: bool) -> bool:
        raise NotImplementedError

    @classmethod
    def parts(cls, children: Sequence[FileInfo]) -> list[FileInfo]:
        return [child for child in children if child.name.endswith(".npz") and not child.name.startswith(".")]

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        file = look_inside(candidate)
        if file and cls.fits(file, in_folder=False):
            return candidate.location
        verdicts = []
        for info in cls.parts(list(candidate.children.values()))[:_FILES_TO_JUDGE_BY]:
            with suppress(SourceError):  # A damaged file fails as an episode.
                file = NumpyFields(candidate.location / info.name, info, Account())
                with file.resources:
                    verdicts.append(cls.fits(file, in_folder=True))
        if verdicts and all(verdicts):
            return candidate.location
        return None

    @cached_property
    def mapping(self) -> EpisodeMapping:
        return EpisodeMapping.load({"episodes": "*.npz", "columns": {"info": ":"}})


class NpzEpisodesSource(_NpzFolder):
    """Dreamer's and ExORL's replay files. Row 0 is the reset, and row t holds the action that led to observation t."""

    format = "npz-episodes"

    @classmethod
    def fits(cls, file: FieldFile, *, in_folder: bool) -> bool:
        names = set(file.names())
        if not {"action", "reward"} <= names or not names & {"is_first", "discount"} or not file.count("action"):
            return False
        if "is_first" in names:
            return not file.whole("is_first")[1:].any()
        return not names & {*usual.ENDS, *usual.STARTS} and len(set(map(file.count, names))) == 1

    def mapping_for(self, files: MatchFiles, group: str) -> EpisodeMapping:
        names = files.open("").names()
        columns: dict[str, Any] = {name: {"from": f":{name}", "skip": 1} for name in ("action", "reward")}
        for name in names:
            if name == "observation":
                columns[name] = f":{name}"
            elif name not in ("action", "reward", *_DREAMER_FLAGS):
                parent = "observation"
                if "observation" in names or name in ("discount", "logprob") or name.startswith("log_"):
                    parent = "info"
                columns[f"{parent}/{name}"] = f":{name}"
        if "is_terminal" in names:
            columns["terminated"] = {"from": ":is_terminal", "skip": 1}
        if "is_last" in names:
            columns["truncated"] = {"from": ":is_last", "skip": 1}
        return EpisodeMapping.load({"columns": columns})

    def complete(self, episode: EpisodeData, files: MatchFiles, place: EpisodePlace) -> None:
        file, columns = files.open(""), episode.columns
        if "terminated" not in columns and file.names("discount"):
            columns["terminated"] = file.whole("discount")[1:].reshape(-1) == 0
            self.account.map("discount == 0", "terminated", "from row 1 on")
        if "truncated" in columns and "terminated" in columns:
            _clear_where(columns, "truncated", "terminated")
            self.account.map("is_last", "truncated", "from row 1 on, where the episode has not terminated")
        if file.names("is_first"):
            self.account.drop("is_first", "it marks row 0")
        if np.asarray(read_all(file.rows("action", range(1)))).any():
            self.account.warn("Row 0 of `action` is not zero, and is left out all the same. Use a mapping to keep it.")
        if file.names("physics"):
            self.account.guess("ExORL makes rewards from `physics` for each task. The stored ones may be another's.")


class FlatNpzSource(_NpzFolder):
    """Arrays with the usual names: a file with all episodes end to end, or a folder with a file for each."""

    format = "npz"

    @classmethod
    def fits(cls, file: FieldFile, *, in_folder: bool) -> bool:
        names = file.names()
        if not usual.first_named(names, usual.ACTIONS) or not any(map(_is_observation, names)):
            return False
        return not (in_folder and (_cut(file) or file.location.name.endswith("-val.npz")))

    @cached_property
    def mapping(self) -> EpisodeMapping:
        if self.is_folder:
            return super().mapping
        return self.mapping_for(self.files_of(self.matches()[0]), "")

    def mapping_for(self, files: MatchFiles, group: str) -> EpisodeMapping:
        file = files.open("")
        names = file.names()
        mapping = _cut(file)
        if self.is_folder and mapping:
            raise SourceError("It holds several episodes, unlike the files before it. Give it as a source of its own.")
        observation, action = usual.first_named(names, usual.OBSERVATIONS), usual.first_named(names, usual.ACTIONS)
        following = observation and usual.first_named(names, usual.NEXT_OBSERVATIONS)
        if not action:
            raise SourceError(f"{file.location} has no actions, unlike the files before it.", file=file.location)
        rows = file.count(action)
        columns: dict[str, Any] = {}
        metadata = {}
        for name in names:
            reference = f":{name}"
            try:
                count = file.count(name)
            except SourceError as error:
                if name in (observation, action):
                    raise
                self.account.warn(f"Left out: {error}")
                continue
            if name == observation:
                columns["observation"] = {"from": reference, "final": following and f":{following}"}
            elif name == following or reference in (mapping.get(key) for key in ("starts", "offsets", "lengths")):
                continue
            elif count == rows or _is_core(name) or (rows and count == rows + 1 and not mapping):
                columns[self._column_for(name, names, observation, action)] = reference
            else:
                metadata[name] = reference
        instruction = usual.first_named(metadata, usual.INSTRUCTIONS)
        if instruction and file.whole(instruction).dtype.kind == "U":
            mapping["instruction"] = metadata.pop(instruction)
        success = usual.first_named(metadata, usual.SUCCESSES)
        if success:
            mapping["success"] = metadata.pop(success)
        return EpisodeMapping.load(mapping | {"columns": columns, "metadata": metadata})

    def _column_for(self, name: str, names: list[str], observation: str | None, action: str | None) -> str:
        if name == action:
            return "action"
        for column, kin in usual.PER_STEP.items():
            if name == usual.first_named(names, kin):
                return column
        if name == usual.first_named(names, usual.DONE) and not usual.first_named(names, usual.TERMINATED):
            self.account.guess(f"{name!r} is taken as `terminated`, though it may mark time limits too.")
            return "terminated"
        if not observation and _is_observation(name):
            return usual.column_for(name)
        return f"info/{name.removeprefix('infos/')}"

    def complete(self, episode: EpisodeData, files: MatchFiles, place: EpisodePlace) -> None:
        columns = episode.columns
        is_from_done = not usual.first_named(files.open("").names(), usual.TERMINATED)
        if is_from_done and {"terminated", "truncated"} <= columns.keys():
            _clear_where(columns, "terminated", "truncated")


def _clear_where(columns: dict[str, ColumnLike], flag: str, other: str) -> None:
    """A flag that marks any end keeps only those that the other does not."""
    columns[flag] = np.asarray(read_all(columns[flag])) & ~np.asarray(read_all(columns[other]))


def _is_observation(name: str) -> bool:
    return name.partition("/")[0].lower() in usual.OBSERVATIONS


def _is_core(name: str) -> bool:
    """Whether a field has a row for each step, so that another number of rows is a fault."""
    return _is_observation(name) or name.lower() in (*usual.ACTIONS, *usual.REWARDS, *usual.ENDS)


def _cut(file: FieldFile) -> dict[str, Any]:
    """The mapping's line that cuts a file. Empty if the file is one episode."""
    names = [name for name in file.names() if "/" not in name]
    for key, kin in _CUTTING.items():
        name = usual.first_named(names, kin)
        if name and (file.count(name) or 0) > 1:
            values = file.whole(name)
            if key == "starts" and values.dtype.kind in "iu" and values.max() > 1:  # Row numbers, not flags.
                return {"offsets": f":{name}"}
            is_one_episode = {"starts": key == "starts" and not values[1:].any(), "ids": (values == values[0]).all()}
            if not is_one_episode.get(key):
                return {key: f":{name}"}
    ends = [name for name in names if name.lower() in usual.ENDS and file.count(name)]
    if any(file.whole(name)[:-1].any() for name in ends):
        return {"ends": [f":{name}" for name in ends]}
    return {}


class OgbenchSource(BuiltInLayout):
    """A file of episodes end to end, and its `-val` file. Only time limits end them, and there is no reward."""

    format = "ogbench"

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        file = look_inside(candidate)
        if not file or set(file.names()) - set(_OGBENCH_STATES) != {"observations", "actions", "terminals"}:
            return None
        training = candidate.location.parent / candidate.location.name.replace("-val.npz", ".npz")
        if training.exists():
            return training
        return candidate.location

    @cached_property
    def mapping(self) -> EpisodeMapping:
        columns = {"observation": ":observations", "action": ":actions", "truncated": ":terminals", "info": ":"}
        return EpisodeMapping.load({"ends": ":terminals", "columns": columns})

    def matches(self) -> list[FileInfo]:
        self.account.guess("As in OGBench, `terminals` is taken to mark time limits, and becomes `truncated`.")
        return [*super().matches(), *self.tree.glob(glob.escape(self.location.name[:-4]) + "-val.npz")]

    def key(self, match: FileInfo, *inner: str) -> str:
        return "/".join(filter(None, [_split(match), *inner]))

    def complete(self, episode: EpisodeData, files: MatchFiles, place: EpisodePlace) -> None:
        episode.splits = (_split(place.match),)


def _split(match: FileInfo) -> str:
    if match.name.endswith("-val.npz"):
        return "val"
    return "train"
