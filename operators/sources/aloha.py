"""ALOHA and ACT recordings: one HDF5 file per episode."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from typing import NamedTuple

import h5py
import numpy as np

from ..codecs.pictures import picture_column, picture_kind
from ..containers.candidate import Candidate
from ..containers.documents import natural_order, stated_rate
from ..containers.hdf5 import values as hdf5_values
from ..containers.hdf5.file import Hdf5File, is_dataset, is_group, look_inside
from ..errors import SourceError
from ..model.columns import Column, ColumnLike, as_column
from ..model.episode import EpisodeData
from ..model.schema import BYTES
from ..storage import FileInfo, Location
from ..storage.read_ahead import WINDOW_BYTES, FileFetcher, LookAhead
from .source import Entry, NoSteps, Plan, Source

_SUFFIXES = (".hdf5", ".h5")
_EPISODE_FILE = re.compile(r"episode_?[0-9]+\.", re.IGNORECASE)
_FILES_TO_TRY = 3
_IMAGES = "observations/images/"


class _AlohaLocator(NamedTuple):
    file: FileInfo
    in_folder: bool  # Else the source is the file itself.


class AlohaSource(Source[_AlohaLocator]):
    """A folder of `episode_<n>.hdf5`, or one such file."""

    format = "aloha"
    own_folders = ()

    @classmethod
    def parts(cls, children: Sequence[FileInfo]) -> Sequence[FileInfo]:
        return _episode_files(children)

    @classmethod
    def detect(cls, candidate: Candidate) -> Location | None:
        if not candidate.info.is_folder:
            file = look_inside(candidate)
            if file and _is_episode(file):
                return candidate.location
            return None
        files = _episode_files(candidate.children.values())
        # Files that are named otherwise are one dataset only if they differ by a number alone.
        if len({re.sub("[0-9]+", "", file.name) for file in files}) > 1:
            files = [file for file in files if _EPISODE_FILE.search(file.name)]
        for info in files[:_FILES_TO_TRY]:
            try:
                with Hdf5File(candidate.location / info.name, info) as file:
                    return candidate.location if _is_episode(file) else None
            except SourceError:
                continue  # It fails as an episode, if the others show that this is a dataset.
        return None

    def plan(self) -> Plan[_AlohaLocator]:
        info = self.location.info()
        if info and not info.is_folder:
            folder, files = self.location.parent, [info]
        else:
            folder, files = self.location, _episode_files(self.location.children())
        if not files:
            raise SourceError(
                f"Expected files such as episode_0.hdf5 in {self.location}, found none. Check the path.",
                file=self.location,
            )
        entries = []
        for file in files:
            key = re.sub(r"(?i)\.hdf5$", "", file.name)
            entries.append(Entry(key, file.version, file.size, _AlohaLocator(file, folder == self.location)))
        return Plan(entries, {"task": folder.name} | self._rate(folder, files))

    def _rate(self, folder: Location, files: Sequence[FileInfo]) -> dict[str, float]:
        """As the first readable file states it. ALOHA's own recorder states none, but many of its forks do."""
        for info in files[:_FILES_TO_TRY]:
            with suppress(SourceError), Hdf5File(folder / info.name, info) as file:
                return stated_rate(hdf5_values.attributes(file, file.root))
        return {}

    def _file_of(self, locator: _AlohaLocator) -> Location:
        if locator.in_folder:
            return self.location / locator.file.name
        return self.location

    @cached_property
    def _fetcher(self) -> FileFetcher:
        return self.resources.enter_context(closing(FileFetcher()))

    @cached_property
    def _ahead(self) -> LookAhead[Location]:
        """Small remote files are fetched whole. The columns of large ones fetch their own rows."""
        small = {self._file_of(entry.locator): entry.size for entry in self.expected if entry.size <= WINDOW_BYTES}
        return LookAhead(small, self._fetcher.start)

    @cached_property
    def _current(self) -> ExitStack:
        return self.resources.enter_context(ExitStack())

    def read(self, entry: Entry[_AlohaLocator]) -> EpisodeData:
        location, info = self._file_of(entry.locator), entry.locator.file
        self._current.close()
        content = None
        if not location.is_local and info.size <= WINDOW_BYTES:
            self._ahead.reach(location)
            content = self._fetcher.take(location)
        file = self._current.enter_context(Hdf5File(location, info, content))
        members = file.members(file.root)
        steps = hdf5_values.required_rows(members, "action")
        if steps is None:
            raise SourceError(
                f"Expected a dataset 'action' in {location}, found none. Move the file away, or skip it.", file=location
            )
        if not steps:
            raise NoSteps("it has no steps")
        columns, others = {}, {}
        for path, dataset in members.items():
            if not is_dataset(dataset):
                continue
            is_observation = path.startswith("observations/")
            fits = hdf5_values.row_count(dataset) in (steps, steps + is_observation)
            if path == "compress_len":
                self.account.drop(path, "the JPEG files tell their own lengths")
            elif fits or path.startswith((_IMAGES, "observations/qpos")):
                name = _column_name(path)
                columns[name] = self._column(file, path, name, dataset)
            else:
                others[path] = dataset
        metadata = hdf5_values.member_attributes(file, {"": file.root} | members, self.account, "episode metadata")
        metadata |= hdf5_values.metadata(file, others, self.account, "episode metadata")
        self.absent_parts = list(hdf5_values.unwritten_parts(file, members, self.account))
        return EpisodeData(entry.key, columns, steps, metadata={"file": location.name} | metadata)

    def _column(self, file: Hdf5File, path: str, name: str, dataset: h5py.Dataset) -> ColumnLike:
        values = hdf5_values.column(file, dataset)
        are_pictures = _holds_picture_files(path, values)
        if are_pictures and name in self.stored_shapes and len(self.stored_shapes[name] or ()) < 2:
            self.account.warn(
                f"The dataset has {path!r} as bytes, so it stays so. With --overwrite it becomes pictures."
            )
            are_pictures = False
        if not are_pictures:
            self.account.map(path, name)
            return values
        self.account.map(path, name, "JPEG files without their padding, marked as having red and blue exchanged")
        self.account.guess("Red and blue are taken to be exchanged in the JPEG files, as ALOHA's recorder leaves them.")
        return picture_column(len(values), partial(_files, as_column(values)), bgr=True)


def _holds_picture_files(path: str, values: ColumnLike) -> bool:
    """Whether each row is a file: as bytes padded to one length, as bytes of its own length, or as a string."""
    if not path.startswith("observations/") or not len(values):
        return False
    column = as_column(values)
    dtype, shape = column.type.dtype, column.type.shape
    is_padded = dtype == "uint8" and shape is not None and len(shape) == 1
    if is_padded and path.startswith(_IMAGES):
        return True
    if is_padded or (dtype, shape) in (("uint8", None), (BYTES, ())):
        # The signatures of the other kinds are short enough to occur by chance.
        return picture_kind(_files(column, 0, 1)[0]) in ("jpeg", "png")
    return False


def _files(column: Column, start: int, stop: int) -> list[bytes]:
    files = []
    for row in column.read(start, stop):
        files.append(np.asarray(row).tobytes().rstrip(b"\0"))
    return files


def _column_name(path: str) -> str:
    if path.startswith("observations/"):
        return f"observation/{path.removeprefix('observations/')}"
    if path == "action":
        return path
    return f"info/{path}"


def _episode_files(children: Iterable[FileInfo]) -> list[FileInfo]:
    files = [f for f in children if f.name.lower().endswith(_SUFFIXES) and not (f.is_folder or f.name[0] == ".")]
    return sorted(files, key=lambda file: natural_order(file.name))


def _is_episode(file: Hdf5File) -> bool:
    return file.has("action") and file.has("observations") and is_group(file.get("observations"))
