"""Minari's Arrow and Parquet layouts: a folder per episode, holding one table."""

from __future__ import annotations

import math
import mmap
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...containers.documents import parse_object
from ...containers.parquet import arrow
from ...errors import SourceError
from ...model.columns import BLOCK_BYTES, ColumnLike, LazyColumn, Values, as_column
from ...model.schema import MAX_NESTING, ColumnType
from ...storage import FileInfo, Location, ScratchFolder, open_file
from ...storage.lfs import refuse_lfs_pointer
from ...storage.read_ahead import WINDOW_BYTES, FileFetcher, LookAhead
from ..source import Source
from .layout import METADATA_FILE, PER_ACTION, MinariLayout, MinariLocator, SpaceLeaf, column_name

_FILE = re.compile(r"(0|[1-9][0-9]{0,17})/(metadata\.json|part-[0-9]+\.(?:arrow|parquet))")
_LARGEST_IN_MEMORY = 128 * 2**20


class _ArrowPlace(NamedTuple):
    folder: Location
    files: tuple[FileInfo, ...]

    def small_files(self) -> list[Location]:
        return [self.folder / file.name for file in self.files if file.size <= WINDOW_BYTES]


class ArrowLayout(MinariLayout):
    def __init__(self, source: Source[MinariLocator]) -> None:
        super().__init__(source)
        fetcher = FileFetcher()
        self._fetcher = fetcher
        self._ahead: LookAhead[_ArrowPlace] = LookAhead(
            {place: sum(file.size for file in place.files) for place in self.expected},
            lambda places: fetcher.start(file for place in places for file in place.small_files()),
        )
        self._mapped: mmap.mmap | None = None
        self.resources.callback(fetcher.close)

    def plan(self, data: Location) -> tuple[dict[int, tuple[str, int, object]], dict[str, Any]]:
        found: dict[int, list[FileInfo]] = defaultdict(list)
        for file in data.files():
            match = _FILE.fullmatch(file.name)
            if match:
                found[int(match[1])].append(file)
        episodes: dict[int, tuple[str, int, object]] = {}
        for number, files in found.items():
            version = ",".join(file.version for file in files)
            episodes[number] = version, sum(file.size for file in files), _ArrowPlace(data, tuple(files))
        return episodes, {}

    def read(self, place: _ArrowPlace, leaves: Mapping[str, SpaceLeaf]) -> tuple[dict[str, ColumnLike], dict[str, Any]]:
        self._ahead.reach(place)
        described = [place.folder / file.name for file in place.files if file.name.endswith(METADATA_FILE)]
        parts = [file for file in place.files if not file.name.endswith(METADATA_FILE)]
        if len(described) != 1 or len(parts) != 1:
            raise SourceError(
                f"Expected {METADATA_FILE} and one table in the episode's folder, found only or also "
                f"{', '.join(file.name for file in place.files)}. Copy the dataset again."
            )
        metadata = parse_object(self._fetcher.take(described[0]), described[0])
        self._account_for(metadata)
        location = place.folder / parts[0].name
        fields = {}
        with arrow.reading(location):
            table = self._table(location, parts[0])
            for path, field, array in _members("", table.schema, table.columns):
                how = ""
                if path.partition("/")[0] in PER_ACTION:
                    array, how = array[:-1], "the last row, which is padding, is left out"
                fields[path] = self._field(array, leaves.get(path), field.metadata or {})
                self.account.map(path, column_name(path), how)
        if "rewards" not in fields:
            raise SourceError(
                f"Expected a column 'rewards' in {location}, found {', '.join(table.column_names)}.", file=location
            )
        return fields, metadata

    def _table(self, location: Location, info: FileInfo) -> pa.Table:
        """The table in memory if it is small, else mapped from an Arrow file on disk."""
        self._mapped = None
        content = None
        if info.size <= WINDOW_BYTES:
            content = self._fetcher.take(location)
            refuse_lfs_pointer(location, content)
        if location.name.endswith(".parquet"):
            table = self._parquet(location, info, content)
        elif content is not None:
            table = pa.ipc.open_file(content).read_all()
        elif location.is_local:
            table = self._map(location.path)
        else:
            scratch = ScratchFolder()
            with open_file(location, BLOCK_BYTES, info) as remote, open(scratch.path / "table", "wb") as copy:
                shutil.copyfileobj(remote, copy, BLOCK_BYTES)
            table = self._map(str(scratch.path / "table"))
        table.validate(full=True)
        return table

    def _parquet(self, location: Location, info: FileInfo, content: bytes | None) -> pa.Table:
        import pyarrow.parquet as pq

        if content is None:
            stream = open_file(location, 2**20, info)
        else:
            stream = pa.BufferReader(content)
        with stream:
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
            chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
            size = sum(8 * chunk.num_values + chunk.total_uncompressed_size for chunk in chunks)
            if size <= _LARGEST_IN_MEMORY:
                return file.read(use_threads=False)
            scratch = ScratchFolder()
            with pa.ipc.new_file(str(scratch.path / "table"), file.schema_arrow) as writer:
                rows = max(1, file.metadata.num_rows * WINDOW_BYTES // size)
                for batch in file.iter_batches(rows, use_threads=False):
                    writer.write_batch(batch)
        return self._map(str(scratch.path / "table"))

    def _map(self, path: str) -> pa.Table:
        """The mapping outlives a scratch file's name."""
        with open(path, "rb") as file:
            self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return pa.ipc.open_file(pa.py_buffer(self._mapped)).read_all()

    def _field(self, array: arrow.ArrowArray, leaf: SpaceLeaf | None, notes: Mapping[bytes, bytes]) -> ColumnLike:
        mapped = self._mapped

        def rows(start: int, stop: int) -> arrow.ArrowArray:
            if mapped is not None:
                mapped.madvise(mmap.MADV_DONTNEED)  # Pages that were read would count as our memory.
            return array[start:stop]

        def files(start: int, stop: int) -> list[bytes]:
            return [file or b"" for file in rows(start, stop).to_pylist()]

        def read(start: int, stop: int) -> Values:
            values = arrow.to_numpy(rows(start, stop))
            if shape is None or isinstance(values, list) or not arrow.is_list(array.type) or values.ndim == 1:
                return values
            if math.prod(values.shape[1:]) != math.prod(shape):
                raise SourceError(f"Expected rows of the shape {shape}, found {values.shape[1:]}. Check the spaces.")
            return values.reshape(len(values), *shape)

        if leaf and leaf.may_be_jpeg and arrow.is_binary(array.type):
            return leaf.pictures(len(array), files)
        shape = leaf.shape if leaf else None
        if b"shape" in notes:
            shape = tuple(int(size) for size in notes[b"shape"].split(b",") if size)
        if array.nbytes > BLOCK_BYTES and pa.types.is_fixed_size_list(array.type) and not array.null_count:
            first = np.asarray(read(0, 1))
            return LazyColumn(ColumnType.of(first.dtype, first.shape[1:]), len(array), read)
        values = read(0, len(array))
        if isinstance(values, list):
            return as_column(values)
        return values


def _members(prefix: str, fields: Sequence[pa.Field], arrays: Sequence[Any]) -> Iterator[tuple[str, pa.Field, Any]]:
    """The path, field and values of each member of nested structs."""
    if prefix.count("/") > MAX_NESTING:
        raise SourceError(f"{prefix[:100]!r} is nested more than {MAX_NESTING} levels deep. Flatten it.")
    for field, array in zip(fields, arrays, strict=True):
        if pa.types.is_struct(field.type):
            yield from _members(f"{prefix}{field.name}/", list(field.type), array.flatten())
        else:
            yield prefix + field.name, field, array
