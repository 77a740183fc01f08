"""What the exports to one HDF5 file share. One process writes it, as HDF5 has no parallel writers."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ..model.columns import Array, Column, LazyColumn
from ..model.episode import EpisodeData
from ..model.json_values import to_plain
from ..model.schema import TEXT, ColumnType, is_storable_text
from ..storage import Location
from .contents import Notes
from .hdf5_file import CheckedHdf5
from .target import Target, Written

_LARGEST_ATTRIBUTE = 60_000  # HDF5 keeps an array attribute in the 64 kB header of its group.
_MOST_AXES = 31  # Of a row.


class Hdf5Target(Target):
    parallel = False
    _is_resumed = False

    @property
    @abstractmethod
    def file_location(self) -> Location: ...

    @abstractmethod
    def write_episode(self, number: int, episode: EpisodeData, notes: Notes) -> None: ...

    def array_types(self, notes: Notes, *, text: bool = False) -> dict[str, ColumnType]:
        """The columns that fit in HDF5, where each episode may have others."""
        return self.contents.arrays(notes, text=text, shared=False, long_floats=True, most_axes=_MOST_AXES)

    def begin(self, resources: ExitStack) -> None:
        self._publishing = resources.enter_context(ExitStack())
        self._local_file = Location.parse(self._publishing.enter_context(self.file_location.writing()))
        if self._is_resumed:
            self._paused_file.move(self._local_file)
        self._checked = CheckedHdf5(Path(self._local_file.path))
        self._publishing.callback(self._checked.close)
        self.file = self._checked.root

    def write(self, piece: range) -> Written:
        written = Written(len(piece))
        for number, episode in self.contents.episodes(piece, written.notes):
            self.write_episode(number, episode, written.notes)
            self.check_writes()
        return written

    def write_column(self, group: h5py.Group, path: str, column: Column) -> None:
        """Pictures get one frame a chunk and LZF, which every h5py reads."""
        type = column.type
        shape = (len(column), *(type.shape or ()))
        if type.dtype == TEXT:
            dataset = group.create_dataset(path, shape, h5py.string_dtype())
        elif type.is_picture and len(column):
            dataset = group.create_dataset(path, shape, type.dtype, chunks=(1, *shape[1:]), compression="lzf")
        else:
            dataset = group.create_dataset(path, shape, type.dtype)
        for start, stop in column.spans():
            rows = np.asarray(column.read(start, stop))
            if type.dtype == TEXT:
                rows = rows.astype(object)
            dataset[start:stop] = rows
            self.check_writes()

    def check_writes(self) -> None:
        """Raise if a write has failed. Until then, what follows such a write is held in memory."""
        self._checked.check()

    def publish(self) -> None:
        self._checked.close()
        self.check_writes()
        self._publishing.close()

    @property
    def _paused_file(self) -> Location:
        return self.places.scratch / "paused.hdf5"

    def pause(self, details: list[Any]) -> list[Any] | None:
        if not self.destination.is_local:  # The file lies below TMPDIR, and the next run may be on another machine.
            return None
        self._checked.close()
        self.check_writes()
        self._local_file.move(self._paused_file)
        self.places.scratch.sync_files([self._paused_file.name])
        return details

    def resume(self, saved: list[Any]) -> list[Any]:
        self._is_resumed = True
        return saved


def without_nul(column: Column, name: str, notes: Notes) -> Column:
    """HDF5 ends a text at its first NUL, so these become U+FFFD."""
    if column.type.dtype != TEXT:
        return column

    def read(start: int, stop: int) -> Array:
        rows = np.asarray(column.read(start, stop))
        texts = rows.ravel().tolist()
        if not any("\0" in text for text in texts):
            return rows
        notes.changed[name] = "HDF5 cannot hold NUL in text, so each is U+FFFD"
        return np.array([text.replace("\0", "\ufffd") for text in texts]).reshape(rows.shape)

    return LazyColumn(column.type, len(column), read)


def is_plain_path(path: str) -> bool:
    """Whether HDF5 takes it for a new member, rather than for the group itself or the root."""
    return all(part not in ("", ".") for part in path.split("/")) and "\0" not in path and is_storable_text(path)


def free_paths(paths: Mapping[str, str], taken: Iterable[str], notes: Notes) -> dict[str, str]:
    """Each column's path, with `_` added where it would meet another: a member is one dataset or one group."""
    datasets, groups, free = set(taken), set[str](), {}
    for name, path in paths.items():
        parts = path.split("/")
        for depth in range(1, len(parts)):
            while "/".join(parts[:depth]) in datasets:
                parts[depth - 1] += "_"
            groups.add("/".join(parts[:depth]))
        while "/".join(parts) in datasets or "/".join(parts) in groups:
            parts[-1] += "_"
        datasets.add("/".join(parts))
        free[name] = "/".join(parts)
        if free[name] != path:
            notes.changed[name] = f"it is named {free[name]}, as {path} is taken"
    return free


def as_array(value: object) -> Array | None:
    """A number or a rectangular list of numbers as an array, else None."""
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if array.dtype.kind not in "biuf":
        return None
    return array


def set_attributes(node: h5py.Group, values: Mapping[str, object]) -> None:
    """What HDF5 has no type for becomes JSON text."""
    for name, value in to_plain(values).items():
        array = as_array(value)
        if array is not None and array.nbytes <= _LARGEST_ATTRIBUTE:
            value = array[()]
        elif not isinstance(value, str) or "\0" in value or not is_storable_text(value):
            value = json.dumps(value)
        node.attrs[name.encode(errors="replace").replace(b"\0", b"") or b"_"] = value
