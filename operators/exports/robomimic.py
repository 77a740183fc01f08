"""robomimic's HDF5 file."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..columns import Column, as_column
from ..episode import EpisodeData
from ..errors import UsageError
from ..formats.documents import lookup
from ..schema import is_under
from ..storage import Location
from .contents import Notes, dense, side_by_side, unique_names
from .hdf5 import Hdf5Target, as_array, free_paths, is_plain_path, set_attributes, write_column
from .target import Written

_GYM = 2  # robomimic's number for that kind of environment.
_RESERVED = ("actions", "rewards", "dones", "obs", "next_obs")


class RobomimicTarget(Hdf5Target):
    @property
    def file_location(self) -> Location:
        return self.destination

    def prepare(self, notes: Notes) -> None:
        contents = self.contents
        self._native = contents.formats == {"robomimic"}  # Then it goes back as it came, with nothing filled.
        self._types = contents.arrays(notes, shared=False)
        self._actions = [name for name in contents.under("action") if name in self._types]
        if not self._actions:
            raise UsageError("robomimic needs numeric actions, and these episodes have none. Choose another format.")
        if len(self._actions) > 1 or len(self._types[self._actions[0]].shape or ()) != 1:
            notes.changed["actions"] = f"one vector of {', '.join(self._actions)}"
        observed = (name for name in self._types if is_under(name, "observation"))
        self._keys = unique_names(
            {name: name.partition("/")[2].replace("/", "_").strip(".") or "flat" for name in observed}
        )
        others = {name: _other_path(name) for name in self._types if name not in (*self._keys, "action")}
        ours = {name: path for name, path in others.items() if name in ("reward", "terminated")}
        taken = ["actions", "rewards", "dones", "obs", *(f"next_obs/{key}" for key in self._keys.values())]
        taken += [] if any(name.startswith("info/next_obs/") for name in others) else ["next_obs"]
        self._others = ours | free_paths({n: path for n, path in others.items() if n not in ours}, taken, notes)
        self._splits: dict[str, list[str]] = defaultdict(list)

    def write_episode(self, number: int, episode: EpisodeData, notes: Notes) -> None:
        demo, steps = self.file.create_group(f"data/demo_{number}"), episode.num_steps
        actions = [dense(episode, name, notes, self._types[name]) for name in self._actions]
        write_column(demo, "actions", actions[0] if self._native else side_by_side(actions))
        demo.create_group("obs")
        for name, key in self._keys.items():
            column = self._observation(episode, name, notes)
            write_column(demo, f"obs/{key}", column.slice(0, steps))
            if len(column) == steps and self.contents.columns[name].has_final_row:
                notes.left_out[f"next_obs/{key}"] = "in the episodes that lack their final observation"
            elif len(column) > steps:
                write_column(demo, f"next_obs/{key}", column.slice(1, steps + 1))
        for name, path in self._others.items():
            if name in episode.columns and is_plain_path(path):
                column = dense(episode, name, notes)
                is_flag = path == "dones" and column.type.dtype == "bool"
                write_column(demo, path, as_column(np.asarray(column.read(0, steps), "int64")) if is_flag else column)
            elif name in episode.columns:
                notes.left_out[name] = "HDF5 cannot hold its name"
        for path, dtype in () if self._native else (("rewards", "float64"), ("dones", "int64")):
            if path not in demo:
                demo[path], notes.filled[path] = np.zeros(steps, dtype), "zeros"
        self._describe(demo, episode)
        for split in episode.splits or ():
            self._splits[split].append(f"demo_{number}")

    def _observation(self, episode: EpisodeData, name: str, notes: Notes) -> Column:
        column = dense(episode, name, notes, self._types[name])
        if column.type.shape or self._native:
            return column
        notes.changed[name] = "a vector of one, as robomimic's models need"
        return side_by_side([column])

    def _describe(self, demo: Any, episode: EpisodeData) -> None:
        attributes = {key: value for key, value in episode.metadata.items() if key != "name" or not self._native}
        for key in [key for key in attributes if "/" in key or key == "src_demo_inds"] if self._native else ():
            if "@" not in key and is_plain_path(key) and (array := as_array(attributes[key])) is not None:
                demo[key] = array  # It was a dataset, such as `initial_state/…`.
                del attributes[key]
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
        counts = {"num_demos": len(self.contents)} if "num_demos" in metadata else {}
        set_attributes(self.file["data"], metadata | counts | {"total": int(self.contents.num_steps.sum())})
        for split, demos in self._splits.items():
            if is_plain_path(split) and "/" not in split:
                self.file[f"mask/{split}"] = np.array(demos, "S")
            else:
                notes.left_out[f"split {split!r}"] = "HDF5 cannot hold its name"
        self.publish()


def _other_path(name: str) -> str:
    if renamed := {"reward": "rewards", "terminated": "dones"}.get(name):
        return renamed
    if is_under(name, "action"):
        return f"action_dict{name.removeprefix('action')}"
    path = name.removeprefix("info/")
    return name if path.partition("/")[0] in (*_RESERVED, "truncated") and not path.startswith("next_obs/") else path


def _as_dict(value: Any) -> dict[str, Any]:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
