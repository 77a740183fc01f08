"""A Minari dataset, in the HDF5 layout of 0.5."""

from __future__ import annotations

import json
import os
import re
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import h5py
import numpy as np
from gymnasium import spaces

from ..codecs.encoded import EncodedColumn
from ..errors import CorpusError
from ..model.columns import Array, Column, concatenate
from ..model.episode import EpisodeData, nest
from ..model.rows import has_final_row
from ..model.schema import TEXT, ColumnType, is_under
from ..model.spaces import AnySpace, space_from_plain, space_to_plain
from ..storage import Location
from .contents import Notes, dense
from .hdf5 import Hdf5Target, free_paths, is_plain_path, set_attributes, without_nul
from .target import Written

T = TypeVar("T")

_TREES = {"observation": "observations", "action": "actions"}
_PER_STEP = {"reward": "rewards", "terminated": "terminations", "truncated": "truncations"}
_JSON_TEXT = ("env_spec", "eval_env_spec")
_SMALLEST_JPEG = 32
_LONGEST_TEXT = 2**14


class MinariTarget(Hdf5Target):
    entries = ("data",)
    last_file = "data/metadata.json"
    record_file = "data/made-from.json"

    @property
    def file_location(self) -> Location:
        return self.destination / "data/main_data.hdf5"

    def prepare(self, notes: Notes) -> None:
        contents = self.contents
        self._types = self.array_types(notes, text=True)
        for name in [name for name in self._types if not is_plain_path(name)]:
            notes.left_out[name] = "HDF5 cannot hold its name"
            del self._types[name]
        self._paths: dict[str, str] = {}
        self._images: list[str] = []
        self._spaces = {}
        for top, path in _TREES.items():
            leaves = {name: name for name in contents.under(top) if name in self._types}
            if not leaves:
                raise contents.lacking(top, "Minari", notes)
            self._spaces[top] = self._space(nest(leaves)[top], _stored_space(contents.metadata, top), path, notes)
        others = sorted(self._types.keys() - self._paths.keys(), key=lambda name: (not is_under(name, "info"), name))
        paths = {name: _PER_STEP.get(name) or f"infos/{name.removeprefix('info/')}" for name in others}
        self._paths |= free_paths(paths, (), notes)
        # Minari takes all its images for JPEG files, or none.
        self._jpeg = bool(self._images) and all(
            contents.columns[name].is_encoded_as("jpeg") and (self._types[name].shape or ())[2:] in ((), (3,))
            for name in self._images
        )
        contents.note_left_out(notes, "splits")
        self._id = _dataset_id(self.places.final, contents.metadata.get("dataset_id"))
        if not re.search(r"-v\d+$", self._id):
            self._id += "-v0"
            notes.filled["dataset_id"] = f"{self._id!r}. `minari.load_dataset` needs a folder of that name"

    def _space(self, tree: Any, stored: AnySpace | None, path: str, notes: Notes) -> AnySpace:
        """The space of a tree of column names: the dataset's own wherever that fits."""
        if isinstance(tree, str):
            self._paths[tree], type = path, self._types[tree]
            if stored is None or not _fits(stored, type):
                stored = _widest_space(type)
                notes.filled[f"the space of {tree}"] = f"the widest for {type}"
            if _is_image(stored):
                self._images.append(tree)
            return stored
        members = {str(key): space for key, space in _items(getattr(stored, "spaces", ()))}
        if isinstance(tree, tuple) and not isinstance(stored, spaces.Dict):
            return spaces.Tuple(
                self._space(child, members.get(key), f"{path}/_index_{key}", notes) for key, child in _items(tree)
            )
        return spaces.Dict(
            [(key, self._space(child, members.get(key), f"{path}/{key}", notes)) for key, child in _items(tree)]
        )

    def write_episode(self, number: int, episode: EpisodeData, notes: Notes) -> None:
        group, steps = self.file.create_group(f"episode_{number}"), episode.num_steps
        for name, path in self._paths.items():
            if name not in episode.columns:
                continue
            column = without_nul(dense(episode, name, notes), name, notes)
            parts = [column]
            if path.startswith("observations") and not has_final_row(column, steps):
                parts.append(column.slice(steps - 1, steps))
                notes.filled["the final observation"] = "a copy of the one before it"
            if self._jpeg and name in self._images:
                self._write_jpeg(group, path, parts)
            else:
                self.write_column(group, path, concatenate(parts))
        _fill_steps(group, steps, notes)
        known: dict[str, object] = {"seed": episode.seed, "success": episode.success}
        if "observation/mission" not in self._paths:
            known["instruction"] = episode.instruction
        attributes = {key: value for key, value in _flattened(episode.metadata) if key != "seed"}
        attributes |= {name: value for name, value in known.items() if value is not None}
        set_attributes(group, attributes | {"id": number, "total_steps": steps})

    def _write_jpeg(self, group: h5py.Group, path: str, parts: Sequence[Column]) -> None:
        dataset, row = group.create_dataset(path, (sum(map(len, parts)),), h5py.vlen_dtype(np.uint8)), 0
        for part in parts:
            assert isinstance(part, EncodedColumn)
            for span in part.spans():
                for file in part.chunks(*span):
                    dataset[row] = np.frombuffer(file, np.uint8)
                    row += 1
                self.check_writes()

    def finish(self, written: Sequence[Written], notes: Notes) -> None:
        self.publish()
        stored = self.contents.metadata
        metadata = {key: value for key, value in stored.items() if key not in (*_JSON_TEXT, "dataset_size")}
        metadata |= {key: json.dumps(stored[key]) for key in _JSON_TEXT if _is_spec(stored.get(key))}
        metadata |= {key: [stored[key]] for key in ("author", "author_email") if isinstance(stored.get(key), str)}
        for top, space in self._spaces.items():
            metadata[f"{top}_space"] = json.dumps(space_to_plain(space, compact=False), default=float)  # Long floats.
        metadata |= {
            "dataset_id": self._id,
            "total_episodes": len(self.contents),
            "total_steps": int(self.contents.num_steps.sum()),
            "data_format": "hdf5",
            "jpeg_encoding": self._jpeg,
            "minari_version": "0.5.0",
        }
        if self._jpeg:
            metadata["minari_version"] = "0.5.3"
        (self.destination / self.last_file).write(json.dumps(metadata).encode())


def _items(tree: Mapping[str, T] | Sequence[T]) -> Iterable[tuple[str, T]]:
    """The members of a dict by key, or of a tuple by number."""
    if isinstance(tree, Mapping):
        return tree.items()
    return [(str(number), child) for number, child in enumerate(tree)]


def _dataset_id(folder: Location, stored_id: object) -> str:
    """Minari lists a dataset only if its id is its path below the root, so the namespace comes from where it lies."""
    path = Path(folder.path)
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    if folder.is_local:
        for inner, outer in ((path, root.absolute()), (path.parent.resolve() / path.name, root.resolve())):
            if outer in inner.parents:
                return inner.relative_to(outer).as_posix()
    if isinstance(stored_id, str) and folder.path.endswith(f"/{stored_id}"):
        return stored_id
    parts = [folder.name]
    if folder.is_local:
        for parent in path.parents:
            if not os.path.exists(parent / "namespace_metadata.json"):
                break
            parts.insert(0, parent.name)
    return "/".join(parts)


def _stored_space(metadata: Mapping[str, Any], top: str) -> AnySpace | None:
    try:
        return space_from_plain(metadata[f"{top}_space"])
    except (KeyError, CorpusError):
        return None


def _is_spec(spec: object) -> bool:
    """Minari refuses to open a dataset whose spec Gymnasium cannot parse."""
    return isinstance(spec, dict) and "id" in spec and isinstance(spec.get("additional_wrappers"), list)


def _fits(space: AnySpace, type: ColumnType) -> bool:
    if type.dtype == TEXT:
        return isinstance(space, spaces.Text)
    return space.shape == type.shape and (not _is_image(space) or type.dtype == "uint8")


def _widest_space(type: ColumnType) -> AnySpace:
    if type.dtype == TEXT:
        return spaces.Text(_LONGEST_TEXT, min_length=0, charset=string.printable)
    dtype = type.numpy_dtype
    low, high = -np.inf, np.inf
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind == "b":
        low, high = 0, 1
    shape = type.shape or ()
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype.type)


def _is_image(space: AnySpace) -> bool:
    """By Minari's rule."""
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or len(space.shape) not in (2, 3):
        return False
    return min(space.shape[:2]) >= _SMALLEST_JPEG and bool((space.low == 0).all() and (space.high == 255).all())


def _fill_steps(group: h5py.Group, steps: int, notes: Notes) -> None:
    def fill(path: str, values: Array, how: str) -> None:
        if path not in group:
            group[path], notes.filled[path] = values, how

    fill("rewards", np.zeros(steps), "zeros")
    fill("terminations", np.zeros(steps, bool), "false")
    is_last = np.arange(steps) == steps - 1
    fill("truncations", is_last & ~np.any(group["terminations"][-1]), "true on a last step that is no termination")


def _flattened(metadata: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Minari nests attributes by `/` in their names."""
    for key, value in metadata.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value
