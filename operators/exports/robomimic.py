"""robomimic's HDF5 file."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from ..containers.documents import lookup
from ..model.columns import Column, as_column
from ..model.episode import EpisodeData
from ..model.rows import has_final_row
from ..model.schema import is_under
from ..model.vectors import side_by_side
from ..storage import Location
from ..training.splits import split_places
from .contents import Notes, dense, joined, unique_names
from .hdf5 import Hdf5Target, as_array, free_paths, is_plain_path, set_attributes
from .target import Written

_GYM = 2  # robomimic's number for that kind of environment.
_RENAMED = {"reward": "rewards", "terminated": "dones"}
_RESERVED = ("actions", "rewards", "dones", "obs", "next_obs")


class RobomimicTarget(Hdf5Target):
    @property
    def file_location(self) -> Location:
        return self.destination

    def prepare(self, notes: Notes) -> None:
        contents = self.contents
        self._native = contents.formats == {"robomimic"}  # Then it goes back as it came, with nothing filled.
        self._types = self.array_types(notes)
        self._actions = [name for name in contents.under("action") if name in self._types]
        if not self._actions:
            raise contents.lacking("action", "robomimic", notes)
        if len(self._actions) > 1 or len(self._types[self._actions[0]].shape or ()) != 1:
            notes.changed["actions"] = f"one vector of {', '.join(self._actions)}"
        observed = (name for name in self._types if is_under(name, "observation"))
        self._keys = unique_names({name: _observation_key(name) for name in observed})
        others = {name: _other_path(name) for name in self._types if name not in (*self._keys, "action")}
        ours = {name: path for name, path in others.items() if name in _RENAMED}
        taken = ["actions", "rewards", "dones", "obs", *(f"next_obs/{key}" for key in self._keys.values())]
        if not any(name.startswith("info/next_obs/") for name in others):
            taken.append("next_obs")
        self._others = ours | free_paths({n: path for n, path in others.items() if n not in ours}, taken, notes)

    def write_episode(self, number: int, episode: EpisodeData, notes: Notes) -> None:
        demo, steps = self.file.create_group(f"data/demo_{number}"), episode.num_steps
        actions = [dense(episode, name, notes, self._types[name]) for name in self._actions]
        if self._native:
            self.write_column(demo, "actions", joined(actions))
        else:
            self.write_column(demo, "actions", side_by_side(actions))
        demo.create_group("obs")
        for name, key in self._keys.items():
            column = self._observation(episode, name, notes)
            self.write_column(demo, f"obs/{key}", column.slice(0, steps))
            if has_final_row(column, steps):
                self.write_column(demo, f"next_obs/{key}", column.slice(1, steps + 1))
            elif self.contents.columns[name].has_final_row:
                notes.left_out[f"next_obs/{key}"] = "in the episodes that lack their final observation"
        for name, path in self._others.items():
            if name in episode.columns and is_plain_path(path):
                column = dense(episode, name, notes)
                if path == "dones" and column.type.dtype == "bool":
                    column = as_column(np.asarray(column.read(0, steps), "int64"))
                self.write_column(demo, path, column)
            elif name in episode.columns:
                notes.left_out[name] = "HDF5 cannot hold its name"
        for path, dtype in (("rewards", "float64"), ("dones", "int64")):
            if path not in demo and not self._native:
                demo[path], notes.filled[path] = np.zeros(steps, dtype), "zeros"
        self._describe(demo, episode)

    def _observation(self, episode: EpisodeData, name: str, notes: Notes) -> Column:
        column = dense(episode, name, notes, self._types[name])
        if column.type.shape or self._native:
            return column
        notes.changed[name] = "a vector of one, as robomimic's models need"
        return side_by_side([column])

    def _describe(self, demo: h5py.Group, episode: EpisodeData) -> None:
        attributes = dict(episode.metadata)
        if self._native:
            attributes.pop("name", None)
            _restore_datasets(demo, attributes)
        stated = lookup(attributes, "ep_meta", "lang") or lookup(
            self.contents.metadata, "problem_info", "language_instruction"
        )
        if episode.instruction not in (None, stated):
            attributes["ep_meta"] = {**_as_dict(attributes.get("ep_meta")), "lang": episode.instruction}
        known = {"seed": episode.seed, "success": episode.success}
        attributes |= {name: value for name, value in known.items() if value is not None}
        set_attributes(demo, attributes | {"num_samples": episode.num_steps})

    def finish(self, written: Sequence[Written], notes: Notes) -> None:
        metadata = dict(self.contents.metadata)
        if "env_args" not in metadata:
            spec = _as_dict(metadata.get("env_spec"))
            metadata["env_args"] = {
                "env_name": spec.get("id", "unknown"),
                "type": _GYM,
                "env_kwargs": spec.get("kwargs", {}),
            }
            notes.filled["env_args"] = f"a Gym environment named {metadata['env_args']['env_name']!r}"
        if "num_demos" in metadata:
            metadata["num_demos"] = len(self.contents)
        set_attributes(self.file["data"], metadata | {"total": int(self.contents.num_steps.sum())})
        for split, places in split_places(self.contents.selection).items():
            if is_plain_path(split) and "/" not in split:
                self.file[f"mask/{split}"] = np.array([f"demo_{place}" for place in places], "S")
            else:
                notes.left_out[f"split {split!r}"] = "HDF5 cannot hold its name"
        self.publish()


def _restore_datasets(demo: h5py.Group, attributes: dict[str, Any]) -> None:
    """Take out of an episode's metadata what was a dataset in its source, such as `initial_state/…`."""
    for key in list(attributes):
        if ("/" in key or key == "src_demo_inds") and "@" not in key and is_plain_path(key):
            array = as_array(attributes[key])
            if array is not None:
                demo[key] = array
                del attributes[key]


def _observation_key(name: str) -> str:
    return name.partition("/")[2].replace("/", "_").replace("\0", "_").strip(".") or "flat"


def _other_path(name: str) -> str:
    if name in _RENAMED:
        return _RENAMED[name]
    if is_under(name, "action"):
        return f"action_dict{name.removeprefix('action')}"
    path = name.removeprefix("info/")
    if path.partition("/")[0] in (*_RESERVED, "truncated") and not path.startswith("next_obs/"):
        return name
    return path


def _as_dict(value: object) -> dict[str, Any]:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        return value
    return {}
