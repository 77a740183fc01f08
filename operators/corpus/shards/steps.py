"""`steps.parquet`: a shard's small columns, one row per observation."""

from __future__ import annotations

import bisect
import io
import itertools
import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import EpisodeError, describe
from ...model.arrow_rows import DecodedRows, arrow_type, to_arrow
from ...model.columns import BLOCK_BYTES, Array, ColumnLike, Values, as_column, join
from ...model.episode_table import EpisodeTable
from ...model.rows import equal_runs, joined_ranges
from ...model.schema import TEXT, ColumnType, is_storable_text
from ...storage.ranges import SeekableFile
from ..files.file_ref import checksum
from ..files.store import ByteRanges, CorpusFiles
from .description import STEPS_FILE, TABLE, Shard
from .encodings import writer_options
from .layout import Layout
from .padding import RowPadding

_ROW_GROUP_BYTES = 2 * 2**20
_LARGEST_ROW_GROUP_BYTES = 32 * 2**20
_ROW_GROUP_ROWS = 65_536
_TABLES_IN_MEMORY_BYTES = 64 * 2**20  # Enough for a shard that short episodes fill by their number.
_READ_WHOLE_BYTES = 2**20
_KEY_FIELDS = (("_episode", pa.int32()), ("_step", pa.int64()))


class _StepRows(NamedTuple):
    slot: int
    first_step: int
    rows: int
    columns: Mapping[str, Values]


class StepsWriter:
    """Spools row groups, because the file's columns are only known when its last episode is in."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self.rows = 0
        self.bytes = 0  # Decoded.
        self.with_gaps: set[str] = set()  # Complete after `finish`.
        self._folder = folder
        self._group_rows = layout.row_group_size or _ROW_GROUP_ROWS
        self._group_bytes = _ROW_GROUP_BYTES
        if layout.row_group_size:
            self._group_bytes = _LARGEST_ROW_GROUP_BYTES
        self._types: dict[str, ColumnType] = {}
        self._blocks: list[_StepRows] = []
        self._spooled_at = (0, 0)  # `rows` and `bytes` at the last spooling.
        self._spool: IO[bytes] | None = None
        self._spooled: list[tuple[int, int] | pa.Table] = []  # A row group, or its place in the spool.

    def add(self, slot: int, columns: Mapping[str, ColumnLike], types: Mapping[str, ColumnType], rows: int) -> None:
        """Add an episode's rows, or none of them if reading fails."""
        self._types.update(types)
        size = rows * sum([type.row_bytes for type in types.values()])
        if size <= BLOCK_BYTES:
            self._append(_StepRows(slot, 0, rows, self._read(columns, 0, rows)), size)
            return
        self._spool_blocks()
        sizes_before = self.rows, self.bytes
        groups_before = len(self._spooled)
        step = max(1, rows * self._group_bytes // size)
        try:
            for start in range(0, rows, step):
                count = min(step, rows - start)
                self._append(
                    _StepRows(slot, start, count, self._read(columns, start, start + count)), size * count // rows
                )
        except BaseException:
            self.rows, self.bytes = self._spooled_at = sizes_before
            self._blocks.clear()
            del self._spooled[groups_before:]
            raise

    def add_table(self, first_slot: int, table: EpisodeTable, types: Mapping[str, ColumnType]) -> None:
        """Add the rows of episodes whose columns all lie end to end."""
        self._spool_blocks()
        self._types.update(types)
        total, row_bytes = int(table.rows.sum()), max(1, sum(type.row_bytes for type in types.values()))
        slots = np.repeat(np.arange(first_slot, first_slot + len(table), dtype=np.int32), table.rows)
        steps = joined_ranges(np.zeros(len(table), np.int64), table.rows)
        columns = {"_episode": pa.array(slots), "_step": pa.array(steps)}
        paddings: dict[bytes, RowPadding] = {}  # Most columns have the same lengths.
        for name, values in table.arrays.items():
            if not types[name].is_fixed_size:
                self.bytes += _variable_bytes(name, types[name], values)
            if np.ma.is_masked(values):
                self.with_gaps.add(name)
            lengths = table.lengths[name]
            if lengths.tobytes() not in paddings:
                paddings[lengths.tobytes()] = RowPadding(lengths, table.rows)
            columns[name] = paddings[lengths.tobytes()].apply(types[name], values)
        groups = math.ceil(total / max(1, min(self._group_rows, self._group_bytes // row_bytes)))
        count = math.ceil(total / groups)
        whole = pa.table(columns)
        for start in range(0, total, count):
            group = whole[start : start + count]
            self.rows += len(group)
            self.bytes += len(group) * row_bytes
            if self.bytes <= _TABLES_IN_MEMORY_BYTES:
                self._spooled.append(group)
            else:
                self._spool_table(group)
        self._spooled_at = self.rows, self.bytes

    def _read(self, columns: Mapping[str, ColumnLike], start: int, stop: int) -> dict[str, Values]:
        block: dict[str, Values] = {}
        for name, column in columns.items():
            if isinstance(column, np.ndarray):
                values: Values = column
                if start or len(column) > stop:
                    values = column[start:stop]
            else:
                values = read_checked(name, column, min(start, len(column)), min(stop, len(column)))
            if not self._types[name].is_fixed_size:
                self.bytes += _variable_bytes(name, self._types[name], values)
            block[name] = values
        return block

    def _append(self, block: _StepRows, size: int) -> None:
        self._blocks.append(block)
        self.rows += block.rows
        self.bytes += size
        if self.rows - self._spooled_at[0] >= self._group_rows or self.bytes - self._spooled_at[1] >= self._group_bytes:
            self._spool_blocks()

    def _spool_blocks(self) -> None:
        if self._blocks:
            self._spool_table(self._take_blocks())

    def _spool_table(self, table: pa.Table) -> None:
        if self._spool is None:
            self._spool = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        start = self._spool.seek(0, io.SEEK_END)
        with pa.ipc.new_stream(self._spool, table.schema) as stream:
            stream.write_table(table)
        self._spooled.append((start, self._spool.tell() - start))
        self._blocks, self._spooled_at = [], (self.rows, self.bytes)

    def _take_blocks(self) -> pa.Table:
        blocks = self._blocks
        sizes = np.array([block.rows for block in blocks], np.int64)
        starts, total = np.cumsum(sizes) - sizes, int(sizes.sum())
        arrays = {
            "_episode": np.repeat(np.array([block.slot for block in blocks], np.int32), sizes),
            "_step": np.arange(total) + np.repeat([block.first_step for block in blocks] - starts, sizes),
        }
        for name, type in self._types.items():
            pieces = [block.columns.get(name, ()) for block in blocks]
            lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
            count = int(lengths.sum())
            if count:
                places = np.arange(count) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
                values = join([piece for piece in pieces if len(piece)])  # type: ignore[misc]
                arrays[name] = to_arrow(type, values, places, total)
                if arrays[name].null_count > total - count or np.ma.is_masked(values):
                    self.with_gaps.add(name)
        return pa.table(arrays)

    def _groups(self) -> Iterator[pa.Table]:
        for group in self._spooled:
            if isinstance(group, pa.Table):
                yield group
                continue
            assert self._spool is not None
            start, size = group
            self._spool.seek(start)
            yield pa.ipc.open_stream(self._spool.read(size)).read_all()
        if self._blocks:
            yield self._take_blocks()

    def finish(
        self, types: Mapping[str, ColumnType], encodings: Mapping[str, str]
    ) -> tuple[dict[str, int], tuple[int, str]]:
        """Write the file with these columns. Returns the stored size of each, and the footer's size and checksum."""
        schema = pa.schema([*_KEY_FIELDS, *((name, arrow_type(type)) for name, type in types.items())])
        path = self._folder / STEPS_FILE
        options = writer_options(types, encodings)
        options["column_encoding"] |= {name: "DELTA_BINARY_PACKED" for name, _ in _KEY_FIELDS}
        with pq.ParquetWriter(
            path,
            schema,
            write_statistics=["_episode"],
            write_page_checksum=True,
            store_schema=False,
            **options,
        ) as writer:
            for group in self._groups():
                present = set(group.column_names)
                arrays = [group[f.name] if f.name in present else pa.nulls(len(group), f.type) for f in schema]
                if len(group):
                    writer.write_table(pa.Table.from_arrays(arrays, schema=schema), row_group_size=self._group_rows)
        self.close()
        with path.open("rb") as file:
            file.seek(-8, io.SEEK_END)
            file.seek(-8 - int.from_bytes(file.read(4), "little"), io.SEEK_END)
            footer = file.read()
        groups = _row_groups(pq.read_metadata(pa.BufferReader(footer)))
        sizes = {
            name: sum(group.column(leaf).total_compressed_size for group in groups for leaf in leaves)
            for name, leaves in _leaves(types).items()
        }
        return sizes, (len(footer), checksum(footer))

    def close(self) -> None:
        self._spooled = []
        if self._spool is not None:
            self._spool.close()


def read_checked(name: str, column: ColumnLike, start: int, stop: int) -> Values:
    """Rows from a source, which may not hold what it declared."""
    column = as_column(column)
    values = column.read(start, stop)
    shape = None
    if not isinstance(values, list):
        shape = values.shape[1:]
    if len(values) != stop - start or shape != column.type.shape:
        raise EpisodeError(
            f"Rows {start} to {stop} of {name!r} should be {stop - start} of shape {column.type.shape}; "
            f"found {len(values)} of shape {shape}."
        )
    return values


def _variable_bytes(name: str, type: ColumnType, values: Values) -> int:
    """Also refuses now what Arrow would refuse later, along with other episodes."""
    if isinstance(values, list):
        arrays = [row for row in values if row is not None]
    else:
        arrays = [values]
    if type.numpy_dtype.kind not in "UO":
        return sum(array.nbytes for array in arrays)
    items = [item for array in arrays for item in array.reshape(-1).tolist() if item is not None]
    if type.dtype == TEXT:
        is_storable = is_storable_text("".join(items))
    else:
        is_storable = all(isinstance(item, bytes) for item in items)
    if not is_storable:
        raise EpisodeError(f"{name!r} holds values that are neither valid Unicode text nor bytes. Convert them.")
    return sum(map(len, items))


def _row_groups(metadata: pq.FileMetaData) -> list[pq.RowGroupMetaData]:
    return [metadata.row_group(number) for number in range(metadata.num_row_groups)]


def _leaves(types: Mapping[str, ColumnType]) -> dict[str, list[int]]:
    """Each column's Parquet leaves. Asking by name would take a dot in it for nesting."""
    numbers = itertools.count(len(_KEY_FIELDS))
    return {name: [next(numbers) for _ in range(2 if type.shape is None else 1)] for name, type in types.items()}


def whole_steps_file(shard: Shard) -> ByteRanges | None:
    """All of the file, if it is small enough to be read in one piece."""
    file = shard.files[STEPS_FILE]
    if file.size > _READ_WHOLE_BYTES:
        return None
    return ByteRanges(file, np.array([0]), np.array([file.size]))


class StepsReader:
    """Reads a shard's small columns by row group, and caches what it decodes."""

    def __init__(self, store: CorpusFiles, shard: Shard) -> None:
        self._store = store
        self._file = file = shard.files[STEPS_FILE]
        self._types = {name: c.storage.type for name, c in shard.columns.items() if c.storage.kind == TABLE}
        self._leaves = _leaves(self._types)
        size, expected = shard.footer
        self._whole = b""
        if whole_steps_file(shard):
            self._whole = store.read(file)
            footer = self._whole[-size:]
        else:
            footer = self._read_bytes(file.size - size, file.size)
        if checksum(footer) != expected:
            raise store.damaged(file, "its footer does not match its checksum")
        self._metadata = pq.read_metadata(pa.BufferReader(footer))
        self.group_starts = [0, *itertools.accumulate(group.num_rows for group in _row_groups(self._metadata))]
        self.nbytes = len(self._whole) + 8 * size

    @classmethod
    def of(cls, store: CorpusFiles, shard: Shard) -> StepsReader:
        return store.cached(("steps", shard.id), lambda: cls(store, shard), lambda reader: reader.nbytes)

    def take(self, name: str, rows: Array) -> Iterator[tuple[slice, Values]]:
        """Any rows of the file, in runs that share a row group: which of `rows` each is, and its values."""
        numbers = np.searchsorted(self.group_starts, rows, "right") - 1
        for start, stop in equal_runs(numbers):
            group = int(numbers[start])
            yield slice(start, stop), self._decoded(name, group).take(rows[start:stop] - self.group_starts[group])

    def read(self, name: str, start: int, stop: int) -> Values:
        """Rows `start:stop` of the file, at least one."""
        blocks = []
        group = bisect.bisect_right(self.group_starts, start) - 1
        while start < stop:
            first, end = self.group_starts[group : group + 2]
            blocks.append(self._decoded(name, group).read(start - first, min(stop, end) - first))
            start, group = end, group + 1
        return join(blocks)

    def byte_ranges(self, name: str, starts: Array, stops: Array) -> ByteRanges:
        """Where the column chunks lie that hold rows `starts:stops`."""
        firsts = np.searchsorted(self.group_starts, starts, "right") - 1
        spans = set(zip(firsts.tolist(), np.searchsorted(self.group_starts, stops).tolist(), strict=True))
        groups = {group for span in spans for group in range(*span)}
        chunks = [self._metadata.row_group(group).column(leaf) for group in groups for leaf in self._leaves[name]]
        offsets = np.array([chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks])
        return ByteRanges(self._file, offsets, offsets + [chunk.total_compressed_size for chunk in chunks])

    def _read_bytes(self, start: int, stop: int) -> bytes:
        return bytes(self._store.read_ranges(self._file, [(start, stop)])[0])

    def _decoded(self, name: str, group: int) -> DecodedRows:
        return self._store.cached((self._file.path, name, group), lambda: self._decode(name, group), lambda d: d.nbytes)

    def _decode(self, name: str, group: int) -> DecodedRows:
        return DecodedRows(self._types[name], self.arrow(name, group))

    def arrow(self, name: str, group: int) -> pa.Array:
        """One column of one row group as it is stored, uncached."""
        if self._whole:
            source = pa.BufferReader(self._whole)
        else:
            source = SeekableFile(self._read_bytes, self._file.size)  # Parquet fetches exactly the column chunk.
        try:
            file = pq.ParquetFile(source, metadata=self._metadata, pre_buffer=False, page_checksum_verification=True)
            table = file.reader.read_row_group(group, column_indices=self._leaves[name], use_threads=False)
            if len(table) != self.group_starts[group + 1] - self.group_starts[group]:
                raise ValueError("rows are missing")
            column = table.column(0)
            if column.num_chunks == 1:  # Combining would copy it.
                return column.chunk(0)
            return column.combine_chunks()
        except (pa.ArrowException, OSError, ValueError) as error:
            raise self._store.damaged(self._file, f"{name!r} does not decode ({describe(error)})") from error
