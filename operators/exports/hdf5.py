"""What the exports to one HDF5 file share. One process writes it, as HDF5 has no parallel writers."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import h5py
import numpy as np

from ..columns import Column
from ..episode import EpisodeData
from ..plain import to_plain
from ..schema import TEXT, is_storable_text
from ..storage import Location
from .contents import Notes
from .destination import WholeFile, writing
from .target import Target, Written

_PIECE_BYTES = 32 * 2**20
_LARGEST_ATTRIBUTE = 60_000  # HDF5 keeps an array attribute in the 64 kB header of its group.


class Hdf5Target(Target):
    parallel = False

    @property
    @abstractmethod
    def file_location(self) -> Location: ...

    @abstractmethod
    def write_episode(self, number: int, episode: EpisodeData, notes: Notes) -> None: ...

    def pieces(self) -> Sequence[range]:
        row_bytes = sum(facts.type.row_bytes for facts in self.contents.columns.values() if facts.type)
        self.bytes = row_bytes * int(self.contents.num_steps.sum())
        return self.contents.cut(row_bytes, _PIECE_BYTES)

    def begin(self, resources: ExitStack) -> None:
        self._whole = resources.enter_context(WholeFile(self.file_location))
        with writing(self.file_location):
            self.file = h5py.File(self._whole.path, "w", locking=False)
        resources.callback(self._abandon)

    def _abandon(self) -> None:
        try:
            self.file.close()
        except (OSError, RuntimeError):  # A full disk, which has been reported already.
            return

    def write(self, piece: range) -> Written:
        written = Written(len(piece))
        with writing(self.file_location):
            for number, episode in self.contents.episodes(piece):
                self.write_episode(number, episode, written.notes)
        return written

    def publish(self) -> None:
        with writing(self.file_location):
            self.file.close()
        self._whole.publish()


def write_column(group: Any, path: str, column: Column) -> None:
    """Pictures get one frame a chunk and LZF, which every h5py reads."""
    type = column.type
    shape = (len(column), *(type.shape or ()))
    packing = {"chunks": (1, *shape[1:]), "compression": "lzf"} if type.is_picture and len(column) else {}
    dataset = group.create_dataset(path, shape, h5py.string_dtype() if type.dtype == TEXT else type.dtype, **packing)
    for start, stop in column.spans():
        rows = np.asarray(column.read(start, stop))
        dataset[start:stop] = np.char.replace(rows, "\0", "").astype(object) if type.dtype == TEXT else rows


def is_plain_path(path: str) -> bool:
    """Whether HDF5 takes it for a new member, rather than for the group itself or the root."""
    return all(part not in ("", ".") for part in path.split("/")) and "\0" not in path and is_storable_text(path)


def free_paths(paths: Mapping[str, str], taken: Iterable[str], notes: Notes) -> dict[str, str]:
    """Each column's path, with `_` added where it would meet another: a member is one dataset or one group."""
    datasets, groups, free = set(taken), set[str](), {}
    for name, path in paths.items():
        parts = path.split("/")
        for depth in range(1, len(parts) + 1):
            while (at := "/".join(parts[:depth])) in datasets or (depth == len(parts) and at in groups):
                parts[depth - 1] += "_"
            (datasets if depth == len(parts) else groups).add(at)
        free[name] = "/".join(parts)
        if free[name] != path:
            notes.changed[name] = f"it is named {free[name]}, as {path} is taken"
    return free


def as_array(value: Any) -> Any:
    """A number or a rectangular list of numbers as an array, else None."""
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


def set_attributes(node: Any, values: Mapping[str, Any]) -> None:
    """What HDF5 has no type for becomes JSON text."""
    for name, value in to_plain(values).items():
        array = as_array(value)
        if array is not None and array.nbytes <= _LARGEST_ATTRIBUTE:
            value = array[()]
        elif not isinstance(value, str) or "\0" in value or not is_storable_text(value):
            value = json.dumps(value)
        node.attrs[name.encode(errors="replace").replace(b"\0", b"") or b"_"] = value
