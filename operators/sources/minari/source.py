"""Minari datasets, 0.4 and 0.5: what their three storage layouts share."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ...containers.candidate import Candidate
from ...containers.documents import as_seed, first_of, parse_object, read_object, stated_rate
from ...errors import SourceError, bad_source
from ...model.columns import ColumnLike, as_column
from ...model.episode import EpisodeData
from ...model.schema import MAX_NESTING
from ...storage import Location
from ..source import Entry, Plan, Source
from .hdf5 import Hdf5Layout
from .layout import MAIN_FILE, METADATA_FILE, MinariLayout, MinariLocator, SpaceLeaf, column_name

_SPACES = {"observation_space": "observations", "action_space": "actions"}
_JSON_KEYS = (*_SPACES, "env_spec", "eval_env_spec")
_LONGEST_BOUND = 1000
_MOST_MISSING = 10_000


class MinariSource(Source[MinariLocator]):
    """A folder with `data/` in it."""

    format = "minari"

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        location = candidate.location
        if not candidate.info.is_folder and location.name == MAIN_FILE:
            return _dataset_of(location.parent)
        if _holds_data(location, set(candidate.children)):
            return _dataset_of(location)
        if "data" in candidate.children and candidate.children["data"].is_folder:
            data = location / "data"
            if _holds_data(data, {child.name for child in data.children()}):
                return location
        return None

    @cached_property
    def _hdf5(self) -> MinariLayout:
        return Hdf5Layout(self)

    @cached_property
    def _arrow(self) -> MinariLayout:
        from .arrow import ArrowLayout

        return ArrowLayout(self)

    def _layout(self, is_hdf5: bool) -> MinariLayout:
        if is_hdf5:
            return self._hdf5
        return self._arrow

    def _data_folder(self) -> Location:
        folder = self.location
        if folder.name == MAIN_FILE:
            folder = folder.parent
        if (folder / "data").exists():
            return folder / "data"
        return folder

    def plan(self) -> Plan[MinariLocator]:
        data = self._data_folder()
        metadata = {}
        if (data / METADATA_FILE).exists():
            metadata = read_object(data / METADATA_FILE)
        kind = metadata.get("data_format", "hdf5")
        if kind not in ("hdf5", "arrow", "parquet"):
            raise bad_source(data / METADATA_FILE, f"has the data_format {kind!r}; expected hdf5, arrow or parquet")
        found, attributes = self._layout(kind == "hdf5").plan(data)
        metadata = attributes | metadata
        for key in metadata:
            self.account.map(f"@{key}", "dataset metadata")
            if key in _JSON_KEYS and isinstance(metadata[key], str) and metadata[key] not in ("None", "null", ""):
                metadata[key] = parse_object(metadata[key], data, f"{key} in")
            if key in _SPACES and _shorten_bounds(metadata[key]):
                self.account.map(f"@{key}", "dataset metadata", "a long, uniform bound becomes one number")
        for key, top in _SPACES.items():
            if not isinstance(metadata.get(key), dict) and (kind != "hdf5" or metadata.get("jpeg_encoding")):
                self.account.warn(f"It has no {key}, so its {top} stay as stored, which may be flat or JPEG bytes.")
        leaves = {path: leaf for key, top in _SPACES.items() for path, leaf in _leaves(top, metadata.get(key))}
        entries = []
        for number in self._numbers(set(found), metadata.get("total_episodes"), data):
            version, size, place = found.get(number, ("missing", 1, None))
            entries.append(Entry(f"episode_{number}", version, size, MinariLocator(place, kind == "hdf5", leaves)))
        return Plan(entries, stated_rate(metadata) | metadata)

    def _numbers(self, found: set[int], total: object, data: Location) -> list[int]:
        """The episodes that are there, and those that should be."""
        if not isinstance(total, int):
            return sorted(found)
        if total > len(found) + _MOST_MISSING:
            raise bad_source(data, f"declares {total:,} episodes, but holds {len(found):,}", "Copy it again.")
        if len(found) > total:
            self.account.warn(f"total_episodes is {total}, but there are {len(found)}. All are read.")
        if len(found) < total:
            return sorted(found.union(range(total)))
        return sorted(found)

    def read(self, entry: Entry[MinariLocator]) -> EpisodeData:
        place, is_hdf5, leaves = entry.locator
        if place is None:
            raise SourceError("total_episodes counts this episode, but it is not there. Copy the dataset again.")
        layout = self._layout(is_hdf5)
        fields, metadata = layout.read(place, leaves)
        self.absent_parts = layout.absent_parts
        columns: dict[str, ColumnLike] = {}
        for path, values in fields.items():
            name = column_name(path)
            if name in columns:
                raise SourceError(f"{path!r} and another field would both become {name!r}. Rename one of them.")
            columns[name] = values
        seed = metadata.get("seed")
        if isinstance(seed, str) and seed.isdecimal() and len(seed) <= 20:
            seed = int(seed)
        return EpisodeData(
            entry.key,
            columns,
            len(fields["rewards"]),
            seed=as_seed(seed),
            instruction=_mission(columns.get("observation/mission")) or first_of(str, metadata.get("instruction")),
            metadata=metadata,
            success=first_of(bool, metadata.get("success")),
        )


def _holds_data(folder: Location, names: set[str]) -> bool:
    if MAIN_FILE in names:
        return True
    if METADATA_FILE not in names:
        return False
    if "0" in names and any((folder / f"0/part-0.{kind}").exists() for kind in ("arrow", "parquet")):
        return True
    text = (folder / METADATA_FILE).read(0, 2**24)
    return b'"data_format"' in text or b'"minari_version"' in text


def _dataset_of(data: Location) -> Location:
    if data.name == "data":
        return data.parent
    return data


def _subspaces(space: dict[str, Any]) -> dict[Any, Any]:
    """The members of a Dict space by name, or of a Tuple space by place."""
    members = space.get("subspaces")
    if isinstance(members, dict):
        return members
    if isinstance(members, list):
        return dict(enumerate(members))
    return {}


def _leaves(path: str, space: object, depth: int = 0) -> Iterator[tuple[str, SpaceLeaf]]:
    """The row shape of each array in a space, and whether it may be stored as JPEG."""
    if not isinstance(space, dict):
        return
    if depth > MAX_NESTING:
        raise SourceError(f"The space of {path[:100]!r} is nested more than {MAX_NESTING} levels deep. Flatten it.")
    for key, member in _subspaces(space).items():
        yield from _leaves(f"{path}/{key}", member, depth + 1)
    kind = space.get("type")
    if kind == "Box":
        shape = tuple(space["shape"])
        yield path, SpaceLeaf(shape, space.get("dtype") == "uint8" and len(shape) in (2, 3))
    elif kind == "MultiDiscrete":
        yield path, SpaceLeaf(np.shape(space["nvec"]), False)
    elif kind == "MultiBinary":
        yield path, SpaceLeaf(tuple(np.atleast_1d(space["n"]).tolist()), False)


def _shorten_bounds(space: object) -> bool:
    """Minari lists a bound for every pixel, which would take megabytes of metadata. Says whether any was shortened."""
    shortened = False
    spaces = [space]
    for each in spaces:
        if isinstance(each, dict):
            spaces.extend(_subspaces(each).values())
            for side in ("low", "high"):
                bound = np.asarray(each.get(side))
                if bound.size > _LONGEST_BOUND and (bound == bound.flat[0]).all():
                    each[side] = bound.flat[0].item()
                    shortened = True
    return shortened


def _mission(values: ColumnLike | None) -> str | None:
    if values is None or not len(values):
        return None
    first = as_column(values).read(0, 1)[0]
    if isinstance(first, str):
        return str(first)
    return None
