"""robomimic's HDF5 layout, which MimicGen, LIBERO, RoboCasa and Isaac Lab write too."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from h5py import Dataset, Group

from ..containers.bands import text_if_possible
from ..containers.candidate import Candidate
from ..containers.documents import as_seed, first_of, lookup, natural_order, stated_rate
from ..containers.hdf5 import groups
from ..containers.hdf5 import values as hdf5_values
from ..containers.hdf5.file import Hdf5File, is_dataset, is_group, look_inside
from ..errors import SourceError, bad_source
from ..model.columns import ColumnLike, read_all
from ..model.episode import EpisodeData
from ..storage import FileInfo, Location
from ..storage.ranges import ByteSpan
from ..storage.read_ahead import LookAhead
from .final_row import with_final_row
from .source import Entry, Plan, Source

_DEMO = re.compile(r"demo_[0-9]+")
_RENAMED = {"actions": "action", "rewards": "reward", "dones": "terminated"}
_NEVER_PER_STEP = ("initial_state", "src_demo_inds")


class _Demo(NamedTuple):
    file: FileInfo
    span: ByteSpan
    splits: tuple[str, ...] | None
    instruction: str | None  # The file's, which the demo's own overrides.


class RobomimicSource(Source[_Demo]):
    """The groups `data/demo_<n>` of one file."""

    format = "robomimic"

    _info: FileInfo | None = None

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        file = look_inside(candidate)
        if file is None or not file.has("data"):
            return None
        data = file.get("data")
        if not is_group(data):
            return None
        # Listing thousands of demos is slow in a bucket, and the first ones are usually there.
        if any(map(data.id.links.exists, (b"demo_0", b"demo_1"))) or any(map(_DEMO.fullmatch, file.links(data))):
            return candidate.location
        if not len(data) and any(name in data.attrs for name in ("env_args", "env_info", "total")):
            return candidate.location  # Its recorder saved no demo, which `plan` says.
        return None

    @cached_property
    def _file(self) -> Hdf5File:
        return self.resources.enter_context(Hdf5File(self.location, self._info))

    @cached_property
    def _ahead(self) -> LookAhead[ByteSpan]:
        return groups.fetching_ahead(self._file, [entry.locator.span for entry in self.expected])

    def plan(self) -> Plan[_Demo]:
        file = self._file
        data = file.get("data")
        if not is_group(data):
            raise bad_source(self.location, "has no group 'data', where robomimic keeps its demos", "Check --format.")
        links = file.links(data)
        names = sorted(filter(_DEMO.fullmatch, links), key=natural_order)
        if not names:
            raise bad_source(self.location, "is whole, but its recorder saved no demo in it", "Move it away.")
        for name in links.keys() - set(names):
            self.account.drop(f"data/{name}", "it is not named demo_<n>")
            self.account.warn(f"'data/{name}' is left out: only groups named demo_<n> are episodes.")
        spans = groups.extents(file, links)
        sizes = groups.estimate_sizes(file, "data", {name: spans[name] for name in names})
        metadata = self._dataset_metadata(data)
        splits = self._filter_keys(names)
        instruction = lookup(metadata, "problem_info", "language_instruction")
        if isinstance(instruction, list):  # LIBERO's own loader joins these.
            instruction = "".join(map(str, instruction))
        entries = [
            Entry(name, file.info.version, sizes[name], _Demo(file.info, spans[name], splits.get(name), instruction))
            for name in names
        ]
        return Plan(entries, metadata)

    def _dataset_metadata(self, data: Group) -> dict[str, Any]:
        file = self._file
        metadata = hdf5_values.attributes(file, file.root) | hdf5_values.attributes(file, data)
        for name in metadata:
            self.account.map(f"data@{name}", "dataset metadata")
        others = file.datasets(file.root, skip=("data", "mask"))
        metadata |= hdf5_values.metadata(file, others, self.account, "dataset metadata")
        if metadata.get("macros_image_convention") == "opengl":
            self.account.warn("The pictures are upside down (opengl convention) unless --flip vertical is given.")
        if "bddl_file_name" in metadata:
            self.account.warn("LIBERO records each observation after its action. Only --shift-actions 1 realigns them.")
        return stated_rate(metadata) | metadata

    def _filter_keys(self, demos: Collection[str]) -> dict[str, tuple[str, ...]]:
        """The filter keys that list each demo. Empty if the file has none."""
        masks = self._file.get("mask")
        if not is_group(masks):
            return {}
        splits: dict[str, tuple[str, ...]] = dict.fromkeys(demos, ())
        for key, dataset in self._file.datasets(masks).items():
            self.account.map(f"mask/{key}", "splits")
            if not dataset.size:
                continue
            listed = np.asarray(read_all(hdf5_values.column(self._file, dataset)))
            names = set(map(str, text_if_possible(listed).flat))
            for name in names & splits.keys():
                splits[name] += (key,)
            stale = sorted(names - splits.keys(), key=natural_order)
            if stale:
                self.account.warn(f"The filter key {key!r} lists {len(stale)} absent demos, such as {stale[0]!r}.")
        return splits

    def read(self, entry: Entry[_Demo]) -> EpisodeData:
        self._info, span, splits, instruction = entry.locator
        file = self._file
        self._ahead.reach(span)
        demo = file.get(f"data/{entry.key}")
        members = file.members(demo) if is_group(demo) else {}
        steps = hdf5_values.required_rows(members, "actions")
        if steps is None:
            raise SourceError(
                "Expected a dataset 'actions' with a row per step, found none. Remove the demo, or skip it."
            )
        columns, others = self._columns({path: node for path, node in members.items() if is_dataset(node)}, steps)
        metadata = hdf5_values.member_attributes(file, {"": demo} | members, self.account, "episode metadata")
        metadata |= hdf5_values.metadata(file, others, self.account, "episode metadata")
        self.absent_parts = list(hdf5_values.unwritten_parts(file, members, self.account))
        success = None
        if isinstance(metadata.get("success"), int):
            success = bool(metadata["success"])
        return EpisodeData(
            entry.key,
            columns,
            steps,
            seed=as_seed(metadata.get("seed")),
            instruction=first_of(str, lookup(metadata, "ep_meta", "lang"), instruction),
            metadata={"name": entry.key} | metadata,
            success=success,
            splits=splits,
        )

    def _columns(self, datasets: dict[str, Dataset], steps: int) -> tuple[dict[str, ColumnLike], dict[str, Dataset]]:
        """The demo's columns, and the datasets that are none."""
        columns, others = {}, {}
        for path, dataset in datasets.items():
            top = path.partition("/")[0]
            if top == "next_obs" and f"obs{path.removeprefix(top)}" in datasets:
                continue
            is_per_step = hdf5_values.row_count(dataset) in (steps, steps + 1) and top not in _NEVER_PER_STEP
            if path not in _RENAMED and top != "obs" and not (is_per_step and dataset.size):
                others[path] = dataset
                continue
            name = _RENAMED.get(path, f"info/{path}")
            if top == "obs":
                name = f"observation{path.removeprefix(top)}"
            values, how = hdf5_values.column(self._file, dataset), ""
            if path == "dones" and dataset.dtype != bool:
                values, how = np.asarray(read_all(values)) != 0, "true where not zero"
            elif top == "obs" and f"next_{path}" in datasets:
                after = hdf5_values.column(self._file, datasets[f"next_{path}"])
                values = with_final_row(values, after, (path, f"next_{path}"), self.account)
                self.account.map(f"next_{path}", name, "its last row is appended; the others repeat obs")
            columns[name] = values
            self.account.map(path, name, how)
        return columns, others
