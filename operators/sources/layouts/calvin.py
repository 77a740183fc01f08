"""CALVIN: a file for each step, and a list of the episodes' first and last numbers."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property

from ...containers.candidate import Candidate
from ...containers.fields.kinds import open_fields, open_series
from ...errors import bad_content
from ...model.episode import EpisodeData
from ...storage import FileInfo, Location
from ..mapping.tree import FileTree
from ..source import Entry, Plan, Source

_BOUNDS = "ep_start_end_ids.npy"
_SPLITS = {"training": "train", "validation": "val"}
_ACTIONS = {"actions": "action/absolute", "rel_actions": "action/relative"}
_BYTES_PER_STEP = 400_000
_MOST_STEPS = 10_000_000


class CalvinSource(Source[tuple[str, int, int]]):
    """The folder that holds the splits, or one split. Its millions of files are named from the list, never listed."""

    format = "calvin"

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        splits = candidate.children.keys() & _SPLITS
        if _BOUNDS in candidate.children or any((candidate.location / name / _BOUNDS).exists() for name in splits):
            return candidate.location
        return None

    @cached_property
    def _lists(self) -> dict[str, FileInfo]:
        tree = FileTree(self.location)
        return {folder: info for folder in ("", *_SPLITS) for info in tree.glob(_BOUNDS, folder)}

    def file_versions(self) -> Mapping[str, str]:
        return {info.name: info.version for info in self._lists.values()}

    def plan(self) -> Plan[tuple[str, int, int]]:
        entries = []
        for folder, info in self._lists.items():
            file = open_fields(self.location / info.name, info, self.account)
            with file.resources:
                bounds = file.whole("")
            is_valid = bounds.ndim == 2 and bounds.shape[1] == 2 and bounds.dtype.kind in "iu"
            if not is_valid or not all(0 <= last - first < _MOST_STEPS for first, last in bounds.tolist()):
                reason = f"expected pairs of a first and a last step, found {bounds.reshape(-1)[:6].tolist()}"
                raise bad_content(file.location, reason, "Restore it.")
            for first, last in sorted(bounds.tolist()):
                key = f"{folder}/episode_{first:07d}".lstrip("/")
                size = (last + 1 - first) * _BYTES_PER_STEP
                entries.append(Entry(key, f"{last}:{info.version}", size, (folder, first, last)))
        self.account.drop("lang_annotations", "it is a pickle, which is never loaded")
        self.account.warn(
            "The instructions are in a pickle, lang_annotations/auto_lang_ann.npy, which is never loaded. If you trust "
            "it, load it yourself and cut its windows out with `edit.split`: `first_frame` is in the metadata."
        )
        return Plan(entries, {"fps": 30})

    @cached_property
    def _episode_files(self) -> ExitStack:
        return self.resources.enter_context(ExitStack())

    def read(self, entry: Entry[tuple[str, int, int]]) -> EpisodeData:
        folder, first, last = entry.locator
        self._episode_files.close()
        files = [FileInfo(f"episode_{number:07d}.npz", False) for number in range(first, last + 1)]
        series = open_series(self.location / folder, files, self.account)
        self._episode_files.enter_context(series.resources)
        columns = {}
        for name in series.names():
            column = _ACTIONS.get(name, f"observation/{name}")
            self.account.map(name, column)
            columns[column] = series.rows(name, range(len(files)))
        episode = EpisodeData(entry.key, columns, len(files), metadata={"first_frame": first})
        split = _SPLITS.get(folder or self.location.name)
        if split:
            episode.splits = (split,)
        return episode
