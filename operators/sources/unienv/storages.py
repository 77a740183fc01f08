"""The ways that UniEnv keeps leaves on disk. Everything there is numbered by slot."""

from __future__ import annotations

import io
import math
import re
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...codecs.pictures import picture_column
from ...codecs.video import VideoColumn, VideoFile, open_video
from ...containers.bands import SMALL_BYTES, BandedColumn, text_if_possible
from ...containers.documents import natural_order, read_object
from ...containers.hdf5 import values as hdf5_values
from ...containers.hdf5.file import Hdf5File, is_dataset
from ...containers.listing import fingerprint
from ...containers.parquet.arrow import to_numpy
from ...containers.parquet.file import ParquetFile, Path
from ...containers.parquet.rows import ParquetCache, ParquetRows
from ...errors import SourceError, bad_content, bad_source, describe
from ...model.columns import BLOCK_BYTES, Array, Column, ColumnLike, LazyColumn, Values, as_column, join
from ...model.schema import MAX_ROW_BYTES, TEXT, ColumnType
from ...storage import FileInfo, Location
from ...storage.lfs import refuse_lfs_pointer
from ...storage.location import in_parallel
from .spool import SpooledColumn

_SKIP_BYTES = 4096  # Reading over this much costs less than a second read.
_VIDEO_ROWS = {"rgb24": "uint8", "rgba": "uint8", "gray": "uint8", "gray16le": "uint16"}


class StoragePart(NamedTuple):
    """What one storage holds of one episode."""

    version: str
    size: int
    files: tuple[tuple[FileInfo, int], ...] = ()  # Each with its first slot, where `read` needs them.
    fault: str = ""  # Why it cannot be read, where planning has found that out.


@dataclass
class Storage(ABC):
    """A file or folder that holds some of a buffer's leaves."""

    location: Location
    leaves: dict[Path, ColumnType]
    names: dict[Path, str]  # Inside the storage.
    capacity: int | None
    resources: ExitStack
    parquet: ParquetCache
    wanted: range | None = None  # The slots of the present task.
    is_interleaved: bool = False  # Whether its episodes have others' rows between their own.

    @abstractmethod
    def part_for(self, slots: Array) -> StoragePart:
        """What it holds of an episode, for planning. Never raises for what only some episodes lack."""

    @abstractmethod
    def read(self, slots: Array, part: StoragePart) -> dict[Path, ColumnLike]: ...

    def scan(self, path: Path, slots: Array) -> ColumnLike:
        """One narrow leaf, for planning."""
        return self.read(slots, self.part_for(slots))[path]

    def shared_bytes(self, rows: int) -> int:
        """What two tasks both fetch, besides whole files, if their episodes interleave over so many rows."""
        return 0

    @cached_property
    def children(self) -> dict[str, FileInfo]:
        return {child.name: child for child in self.location.children()}

    @property
    def row_bytes(self) -> int:
        return sum(type.row_bytes for type in self.leaves.values())

    @property
    def only_leaf(self) -> Path:
        if len(self.leaves) != 1:
            raise bad_source(self.location, f"holds one picture a row, but {len(self.leaves)} leaves are put there")
        return next(iter(self.leaves))


def _runs(values: Array, breaks: Array) -> list[Array]:
    return np.split(values, np.flatnonzero(breaks) + 1)


def _small_or_lazy(type: ColumnType, rows: int, read: Callable[[int, int], Values]) -> ColumnLike:
    """An array if it is small, else read on demand. Text is read at once, as only its bytes tell whether it is text."""
    if type.dtype == TEXT:
        return text_if_possible(np.asarray(read(0, rows)))
    if rows * type.row_bytes <= SMALL_BYTES:
        return np.asarray(read(0, rows))
    return LazyColumn(type, rows, read)


class Hdf5Storage(Storage):
    @cached_property
    def _file(self) -> Hdf5File:
        return self.resources.enter_context(Hdf5File(self.location))

    def _open(self, paths: Sequence[Path], wanted: range | None) -> dict[Path, Column]:
        datasets = {self.names[path]: self._file.get(self.names[path]) for path in paths}
        for name, dataset in datasets.items():
            if not is_dataset(dataset):
                raise bad_source(self.location, f"has no dataset {name!r}, which the space declares", "Restore it.")
        columns = hdf5_values.shared_columns(self._file, datasets, wanted)
        return {path: as_column(columns[self.names[path]]) for path in paths}

    @cached_property
    def _columns(self) -> dict[Path, Column]:
        if not self.is_interleaved:
            return self._open(list(self.leaves), self.wanted)
        # Large rows are fetched one by one: what was fetched ahead for another episode would be gone by its turn.
        columns = self._open(list(self.leaves), range(0))
        for path, column in self._open(self._banded, self.wanted).items():
            assert isinstance(column, BandedColumn)
            columns[path] = self.resources.enter_context(closing(SpooledColumn(column)))
        return columns

    @cached_property
    def _banded(self) -> list[Path]:
        """The leaves of a remote file that are fetched several rows at a time."""
        if self.location.is_local:
            return []
        columns = self._open(list(self.leaves), range(0))
        return [
            path
            for path, column in columns.items()
            if isinstance(column, BandedColumn) and column.band_rows > 1 and column.type.numpy_dtype.kind in "biufc"
        ]

    def shared_bytes(self, rows: int) -> int:
        if not rows:
            return 0
        return rows * sum(self.leaves[path].row_bytes for path in self._banded)

    @cached_property
    def _unwritten(self) -> dict[str, Array]:
        """The start and stop of each run of slots that was never written, in one sorted row for each dataset."""
        edges = {}
        for name in self.names.values():
            dataset = self._file.get(name)
            if is_dataset(dataset):
                bands = hdf5_values.unwritten_rows(self._file, dataset)
                edges[name] = np.array([(rows.start, rows.stop) for rows in bands]).reshape(-1)
        return edges

    def part_for(self, slots: Array) -> StoragePart:
        part = StoragePart(self._file.info.version, len(slots) * self.row_bytes)
        for name, edges in self._unwritten.items():
            lost = slots[np.searchsorted(edges, slots, "right") % 2 == 1]
            if len(lost):
                fault = f"In {self.location}, slot {lost[0]:,} of {name!r} is in use, but was never written."
                return part._replace(fault=f"{fault} Restore the file, or skip the episode.")
        return part

    def read(self, slots: Array, part: StoragePart) -> dict[Path, ColumnLike]:
        if part.fault:
            raise SourceError(part.fault)
        return {path: self._gather(path, column, slots) for path, column in self._columns.items()}

    def scan(self, path: Path, slots: Array) -> ColumnLike:
        return self._gather(path, self._open([path], None)[path], slots)

    def _gather(self, path: Path, column: Column, slots: Array) -> ColumnLike:
        if slots.max() >= len(column):
            raise bad_content(
                self.location,
                f"{self.names[path]!r} has {len(column):,} rows, but slot {slots.max():,} is in use",
                "Restore the file.",
            )

        def read(start: int, stop: int) -> Values:
            if isinstance(column, SpooledColumn):
                passed = slots[max(0, start - 1) : stop]
                for run in _runs(passed, np.diff(passed) < 0):
                    column.fetch(run[0], run[-1] + 1)
            steps = np.diff(slots[start:stop])
            runs = _runs(slots[start:stop], (steps < 0) | ((steps - 1) * column.type.row_bytes > _SKIP_BYTES))
            blocks = []
            for run in runs:
                block = np.asarray(column.read(run[0], run[-1] + 1))
                if len(block) != len(run):
                    block = block[run - run[0]]
                blocks.append(block)
            return join(blocks)

        if self.leaves[path].dtype == TEXT:
            return _small_or_lazy(self.leaves[path], len(slots), read)
        return _small_or_lazy(column.type, len(slots), read)


class ParquetStorage(Storage):
    @cached_property
    def _pieces(self) -> list[tuple[FileInfo, ParquetFile]]:
        names = sorted((name for name in self.children if re.fullmatch(r"part-\d+\.parquet", name)), key=natural_order)
        for number, name in enumerate(names):
            if int(name[5:-8]) != number:
                raise bad_source(self.location, f"lacks part-{number:06d}.parquet, so later rows have no slot")
        return in_parallel(lambda n: (self.children[n], ParquetFile(self.location / n, self.children[n])), names)

    @cached_property
    def _starts(self) -> Array:
        return np.cumsum([0, *(file.rows for _, file in self._pieces)])

    def part_for(self, slots: Array) -> StoragePart:
        numbers = []
        if self._pieces:
            numbers = np.unique(np.searchsorted(self._starts[:-1], slots, "right") - 1).tolist()
        files = tuple((self._pieces[number][0], int(self._starts[number])) for number in numbers)
        return StoragePart(fingerprint([file.version for file, _ in files]), len(slots) * self.row_bytes, files)

    def read(self, slots: Array, part: StoragePart) -> dict[Path, ColumnLike]:
        if not part.files:
            raise bad_source(self.location, "has no Parquet file", "Restore it.")
        files = self.parquet.files([(self.location / file.name, file) for file, _ in part.files])
        starts = np.array([start for _, start in part.files])
        owners = np.searchsorted(starts, slots, "right") - 1
        rows = ParquetRows(self.parquet, files, owners, slots - starts[owners])
        return {path: rows.column(self._field(path, files), type.shape) for path, type in self.leaves.items()}

    def scan(self, path: Path, slots: Array) -> ColumnLike:
        if slots.max() >= self._starts[-1]:
            raise bad_source(self.location, f"has {self._starts[-1]:,} rows, but slot {slots.max():,} is in use")
        files = [file for _, file in self._pieces]
        field = self._field(path, files)
        values: Array = np.concatenate(
            in_parallel(lambda file: np.asarray(to_numpy(file.read((field,))[field])), files)
        )
        return values[slots]

    def _field(self, path: Path, files: Sequence[ParquetFile]) -> Path:
        for file in files:
            if (self.names[path],) not in file.types:
                raise bad_source(file.location, f"has no column {self.names[path]!r}, which the space declares")
        return (self.names[path],)


class _FilePerSlot(Storage):
    @property
    @abstractmethod
    def suffix(self) -> str: ...

    def part_for(self, slots: Array) -> StoragePart:
        files = [self.children.get(f"{slot}.{self.suffix}") for slot in slots.tolist()]
        size = len(slots) * self.row_bytes
        if self.suffix == "jpeg":  # These are copied, not decoded.
            size = sum(file.size for file in files if file)
        return StoragePart(fingerprint([file and file.version for file in files]), size)

    def fetch(self, slots: Array) -> list[bytes]:
        """Each slot's file. A missing one raises, though UniEnv itself reads it as zeros."""

        def read(slot: int) -> bytes:
            file = self.location / f"{slot}.{self.suffix}"
            content = file.read()
            refuse_lfs_pointer(file, content)
            return content

        if self.location.is_local:
            return list(map(read, slots.tolist()))
        return in_parallel(read, slots.tolist())


class ImageStorage(_FilePerSlot):
    @cached_property
    def suffix(self) -> str:
        return str(read_object(self.location / "image_metadata.json").get("format")).lower()

    def read(self, slots: Array, part: StoragePart) -> dict[Path, ColumnLike]:
        has_channels = len(self.leaves[self.only_leaf].shape or ()) == 3
        first = self.fetch(slots[:1])

        def fetch(start: int, stop: int) -> list[bytes]:
            if start == 0:
                return first + self.fetch(slots[1:stop])
            return self.fetch(slots[start:stop])

        return {self.only_leaf: picture_column(len(slots), fetch, channel_axis=has_channels)}


class NpzStorage(_FilePerSlot):
    suffix = "npz"

    def read(self, slots: Array, part: StoragePart) -> dict[Path, ColumnLike]:
        # Several leaves share each file, so a small episode's files are fetched only once.
        kept = []
        if len(slots) * self.row_bytes <= 4 * BLOCK_BYTES:
            kept = self.fetch(slots)

        def column(path: Path) -> ColumnLike:
            def read(start: int, stop: int) -> Array:
                files = kept[start:stop] or self.fetch(slots[start:stop])
                return np.stack([self._load(path, *pair) for pair in zip(slots[start:stop], files, strict=True)])

            first = read(0, 1)
            type = ColumnType.of(first.dtype, first.shape[1:])
            return _small_or_lazy(type, len(slots), read)

        return {path: column(path) for path in self.leaves}

    def _load(self, path: Path, slot: int, content: bytes) -> Array:
        """One leaf of one file. Not by `np.load`, which takes the memory that a header asks for."""
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive, archive.open(f"{self.names[path]}.npy") as member:
                if np.lib.format.read_magic(member)[0] == 1:
                    shape, by_column, dtype = np.lib.format.read_array_header_1_0(member)
                else:
                    shape, by_column, dtype = np.lib.format.read_array_header_2_0(member)
                size = math.prod(shape) * dtype.itemsize
                if shape != self.leaves[path].shape or dtype.kind in "OV" or size > MAX_ROW_BYTES:
                    raise ValueError(f"it holds {dtype}{list(shape)}; expected {self.leaves[path]}")
                values: Array = np.frombuffer(member.read(size + 1), dtype).reshape(
                    shape, order="F" if by_column else "C"
                )
        except (ValueError, KeyError, EOFError, RuntimeError, OSError, zipfile.BadZipFile, zlib.error) as error:
            raise bad_source(
                self.location / f"{slot}.npz", f"cannot be read ({describe(error)})", "Restore it."
            ) from error
        return values


class VideoStorage(Storage):
    """A file `<first>_<last>` for each write, which may run over the end of the ring."""

    @cached_property
    def settings(self) -> dict[str, Any]:
        file = self.location / "video_metadata.json"
        if not file.exists():
            file = self.location / "image_metadata.json"
        return read_object(file)

    @cached_property
    def files(self) -> list[tuple[FileInfo, int]]:
        """By first slot."""
        found = [(file, self._ends(file)) for file in self.children.values()]
        return sorted(((file, ends[0]) for file, ends in found if ends), key=lambda item: item[1])

    def _ends(self, file: FileInfo) -> tuple[int, int] | None:
        match = re.fullmatch(r"(\d{1,18})_(\d{1,18})\.(\w+)", file.name)
        if match and match[3] == self.settings.get("file_ext", match[3]):
            return int(match[1]), int(match[2])
        return None

    def _frame(self, slot: Any, first: int) -> Any:
        """The place of a slot, or of an array of them, in the file that starts at `first`."""
        if self.capacity:
            return (slot - first) % self.capacity
        return slot - first

    @cached_property
    def _firsts(self) -> Array:
        return np.array([first for _, first in self.files], np.int64)

    def _length(self, file: FileInfo) -> int:
        first, last = self._ends(file) or (0, 0)
        return int(self._frame(last, first)) + 1

    def part_for(self, slots: Array) -> StoragePart:
        # A slot before every file's first is in the last file, if that runs over the end.
        numbers, counts = np.unique(np.searchsorted(self._firsts, slots, "right") - 1, return_counts=True)
        shares = [(self.files[number], count) for number, count in zip(numbers, counts, strict=True) if self.files]
        files = tuple(sorted({item for item, _ in shares}, key=lambda item: item[1]))
        size = sum(file.size * int(count) // max(1, self._length(file)) for (file, _), count in shares)
        return StoragePart(fingerprint([(file.name, file.version) for file, _ in files]), size, files)

    _last: tuple[FileInfo, VideoFile] | None = None

    def _open(self, info: FileInfo) -> VideoFile:
        if self._last is None or self._last[0] != info:
            self._last = info, open_video(self.location / info.name, info.size)
        video = self._last[1]
        found = int((video.table.times >= 0).sum())
        if found != self._length(info):
            raise SourceError(
                f"The video {video.name} has {found:,} frames for its {self._length(info):,} rows. "
                "Restore it, or skip the episode."
            )
        return video

    def read(self, slots: Array, part: StoragePart) -> dict[Path, ColumnLike]:
        type, pixels = self.leaves[self.only_leaf], str(self.settings.get("buffer_pixel_format") or "rgb24")
        if _VIDEO_ROWS.get(pixels) != type.dtype:
            raise bad_source(self.location, f"holds {type} as {pixels}; expected {', '.join(_VIDEO_ROWS)}")
        if not part.files:
            raise self._no_file(slots[0])
        owners = np.searchsorted([first for _, first in part.files], slots, "right") - 1
        parts = []
        for rows in _runs(np.arange(len(slots)), np.diff(owners) != 0):
            info, first = part.files[owners[rows[0]]]
            frames = self._frame(slots[rows], first)
            lost = slots[rows][(frames < 0) | (frames >= self._length(info))]
            if len(lost):
                raise self._no_file(lost[0])
            video = self._open(info)
            parts.append((video, frames + len(video.table) - self._length(info)))
        return {self.only_leaf: VideoColumn.of(parts, type.dtype, (type.shape or ())[2:])}

    def _no_file(self, slot: int) -> SourceError:
        return bad_source(self.location, f"has no video file for slot {slot}", "Restore it, or skip the episode.")


STORAGES: dict[str, Callable[..., Storage]] = {
    "HDF5Storage": Hdf5Storage,
    "ParquetStorage": ParquetStorage,
    "NPZStorage": NpzStorage,
    "ImageStorage": ImageStorage,
    "VideoStorage": VideoStorage,
}
