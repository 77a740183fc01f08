"""A Parquet file of which only the wanted bytes are fetched, and only a few MB are decoded at a time."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import bad_content, bad_source
from ...model.columns import Array
from ...model.schema import MAX_NESTING, MAX_ROW_BYTES
from ...storage import FileInfo, Location
from ...storage.location import in_parallel
from ...storage.ranges import ByteSpan, SeekableFile, merge
from .arrow import is_binary, open_parquet, reading
from .pages import has_large_pages, stream_values

Path: TypeAlias = tuple[str, ...]  # Of a field, through nested structs.
Unit: TypeAlias = tuple[Path, ...]  # Fields that are decoded together.

GROUP_BYTES = 16 * 2**20  # What one unit of one row group may keep in memory.
_MAX_FOOTER_BYTES = 128 * 2**20
_MAX_ROWS = 500_000_000
_TAIL_BYTES = 2048
_GAP_BYTES = 512  # Between column chunks that share a request.
_WIDEST_SMALL_ROW = 256  # Values.
_LARGEST_BINARY_BATCH = 16  # Rows. A dictionary hides how large they are.


class ParquetFile:
    """Reads fields of a Parquet file by row group. Given the whole file as `content`, it makes no request."""

    def __init__(self, location: Location, info: FileInfo, content: bytes | None = None) -> None:
        self.location = location
        self._size = info.size
        self._content = content
        try:
            self._metadata = pq.read_metadata(pa.BufferReader(content or self._footer()))
            self.schema = self._metadata.schema.to_arrow_schema()
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            open_parquet(location, info).close(force=True)  # Raises with the reason.
            raise bad_source(location, f"has a damaged footer ({error})", "Restore it.") from error
        counts = [self._metadata.row_group(group).num_rows for group in range(self._metadata.num_row_groups)]
        if min(counts, default=0) < 0 or sum(counts) > _MAX_ROWS:
            raise bad_source(location, f"declares {sum(counts):,} rows; the limit is {_MAX_ROWS:,}", "Split it.")
        self.starts: Array = np.cumsum([0, *counts])  # Of each row group, and then the end.
        self.rows = sum(counts)
        self.types: dict[Path, pa.DataType] = {}
        self._columns: dict[Path, range] = {}
        for field in self.schema:
            self._add_field((field.name,), field.type)

    @property
    def nbytes(self) -> int:
        return len(self._content or b"") + 8 * int(self._metadata.serialized_size)

    def _footer(self) -> bytes:
        """The file's end, from its footer on. Arrow would fetch 64 kB, which for a small file is all of it."""
        tail = self.location.read(max(0, self._size - _TAIL_BYTES), self._size)
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if tail.endswith(b"PAR1") and len(tail) < length <= min(self._size, _MAX_FOOTER_BYTES):
            return self.location.read(self._size - length, self._size - len(tail)) + tail
        return tail

    def _add_field(self, path: Path, type: pa.DataType) -> None:
        if len(path) > MAX_NESTING:
            raise bad_content(self.location, f"{path[0]!r} is nested over {MAX_NESTING} deep", "Flatten it.")
        type = getattr(type, "storage_type", type)
        if pa.types.is_struct(type):
            for member in type:
                self._add_field((*path, member.name), member.type)
            return
        if path in self.types:
            raise bad_source(self.location, f"has two columns named {'.'.join(path)!r}", "Rename one.")
        first = next(reversed(self._columns.values()), range(0)).stop
        self.types[path], self._columns[path] = type, range(first, first + _count_columns(type))

    def _chunks(self, group: int, unit: Unit) -> list[pq.ColumnChunkMetaData]:
        row_group = self._metadata.row_group(group)
        return [row_group.column(column) for path in unit for column in self._columns[path]]

    @cached_property
    def small(self) -> Unit:
        """The fields other than files and wide arrays."""
        counts = np.diff(self.starts)
        if not self.rows:
            return tuple(self.types)
        group = int(counts.argmax())
        return tuple(
            path
            for path, type in self.types.items()
            if not is_binary(type)
            and sum(chunk.num_values for chunk in self._chunks(group, (path,))) <= _WIDEST_SMALL_ROW * counts[group]
        )

    def stored_bytes(self, group: int) -> int:
        return sum(chunk.total_compressed_size for chunk in self._chunks(group, tuple(self.types)))

    def bounds(self, group: int, path: Path) -> tuple[object, object] | None:
        """A field's least and greatest value in a row group, if the footer has them."""
        statistics = self._chunks(group, (path,))[0].statistics
        if statistics and statistics.has_min_max:
            return statistics.min, statistics.max
        return None

    def read(self, unit: Unit, groups: Sequence[int] | None = None) -> dict[Path, pa.Array]:
        """Narrow fields of whole row groups, at once."""
        if groups is None:
            groups = range(len(self.starts) - 1)
        with reading(self.location):
            table = self._reader(groups, unit).read_row_groups(list(groups), self._numbers(unit), use_threads=False)
            return self._fields(table, unit, int(np.diff(self.starts)[list(groups)].sum()))

    def batches(self, group: int, unit: Unit, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        """A row group's fields as small tables. `fields_of` takes them apart."""
        rows = int(self.starts[group + 1] - self.starts[group])
        size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in self._chunks(group, unit))
        if size > 8 * MAX_ROW_BYTES * rows:
            raise bad_source(self.location, f"declares {size // rows:,} bytes a row, which is absurd", "Restore it.")
        step = max(1, min(rows, batch_bytes * rows // max(1, size)))
        if any(is_binary(self.types[path]) for path in unit):
            step = min(step, _LARGEST_BINARY_BATCH)
        with reading(self.location):
            chunk, *others = self._chunks(group, unit)
            if not others and is_binary(self.types[unit[0]]) and has_large_pages(self.location, _span(chunk), chunk):
                depth = self._metadata.schema.column(self._columns[unit[0]][0]).max_definition_level
                values = stream_values(self.location, _span(chunk), chunk.compression, depth)
                for first in values:
                    some = [first, *itertools.islice(values, step - 1)]
                    yield _batch_of(unit[0], pa.array(some, self.types[unit[0]]))
            else:
                yield from self._reader([group], unit).iter_batches(
                    step, [group], self._numbers(unit), use_threads=False
                )

    def _numbers(self, unit: Unit) -> list[int]:
        return [column for path in unit for column in self._columns[path]]

    def _fields(self, table: pa.Table, unit: Unit, rows: int) -> dict[Path, pa.Array]:
        if table.num_rows != rows:
            raise bad_source(self.location, f"declares {rows:,} rows and holds {table.num_rows:,}", "Restore it.")
        return fields_of(table, unit)

    def _reader(self, groups: Sequence[int], unit: Unit) -> pq.ParquetReader:
        if self._content:
            source, buffer_size = pa.BufferReader(self._content), 0
        else:
            spans = [_span(chunk) for group in groups for chunk in self._chunks(group, unit)]
            source, buffer_size = _prefetched(self.location, self._size, spans), 2**20
        options = {"buffer_size": buffer_size, "page_checksum_verification": True}
        return pq.ParquetFile(source, metadata=self._metadata, pre_buffer=False, **options).reader


def fields_of(table: pa.Table | pa.RecordBatch, unit: Unit) -> dict[Path, pa.Array]:
    """Each field as one array. Where a struct is null, so are its members."""
    fields = {}
    for path in unit:
        array = table.column(path[0])
        if isinstance(array, pa.ChunkedArray):
            array = array.combine_chunks()
        for name in path[1:]:
            array = getattr(array, "storage", array)
            member = array.field(name)
            if array.null_count:
                member = array.flatten()[array.type.get_field_index(name)]
            array = member
        fields[path] = array
    return fields


def _batch_of(path: Path, array: pa.Array) -> pa.RecordBatch:
    for name in reversed(path):
        array = pa.StructArray.from_arrays([array], [name])
    return pa.RecordBatch.from_struct_array(array)


def _count_columns(type: pa.DataType) -> int:
    type = getattr(type, "storage_type", type)
    return sum(_count_columns(type.field(number).type) for number in range(type.num_fields)) or 1


def _span(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    """Where a column chunk's bytes start and stop."""
    offsets = [offset for offset in (chunk.data_page_offset, chunk.dictionary_page_offset) if offset]
    if not offsets:
        return 0, 0
    return min(offsets), min(offsets) + chunk.total_compressed_size


def _prefetched(location: Location, size: int, spans: list[ByteSpan]) -> SeekableFile:
    """The file, with these spans fetched side by side if they are small. Any other read is one request for that."""
    if location.is_local or sum(stop - start for start, stop in spans) > GROUP_BYTES:
        return SeekableFile(location.read, size)
    merged = merge([(start, stop) for start, stop in spans if 0 < start < min(stop, size)], _GAP_BYTES)
    firsts = [first for first, _ in merged]
    blocks = in_parallel(lambda span: location.read(*span), merged)

    def read(start: int, stop: int) -> bytes:
        place = bisect.bisect_right(firsts, start) - 1
        if place >= 0 and stop - firsts[place] <= len(blocks[place]):
            return blocks[place][start - firsts[place] : stop - firsts[place]]
        return location.read(start, stop)

    return SeekableFile(read, size)
