"""An episode's rows of one or more Parquet files, in any order, field by field."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Sequence
from typing import IO, TypeAlias

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from ...errors import EpisodeError, SourceError, bad_content, bad_source
from ...model.columns import Array, ColumnLike, LazyColumn, Values, as_column
from ...storage import FileInfo, Location
from ...storage.location import in_parallel
from .arrow import to_numpy
from .file import GROUP_BYTES, ParquetFile, Path, Unit
from .row_group import RowGroup

_SMALL_FILE_BYTES = 2 * 2**20
RowNumbers: TypeAlias = range | Array

MAX_EPISODE_ROWS = 10_000_000
_WHOLE_FILES_BYTES = 32 * 2**20
_FILE_CACHE_BYTES = 64 * 2**20
_GROUP_CACHE_BYTES = 8 * GROUP_BYTES


def compact(rows: Array) -> RowNumbers:
    """Row numbers as a range where they are one, so that a plan stays small."""
    step = 1
    if len(rows) > 1:
        step = int(rows[1] - rows[0])
    if len(rows) and step > 0 and (np.diff(rows) == step).all():
        return range(int(rows[0]), int(rows[-1]) + 1, step)
    return rows


def _check_count(rows: int) -> None:
    if rows > MAX_EPISODE_ROWS:
        raise SourceError(f"The episode has {rows:,} rows, and the limit is {MAX_EPISODE_ROWS:,}. Split it.")


def expand(rows: RowNumbers) -> Array:
    _check_count(len(rows))
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step)
    return rows


class ParquetCache:
    """What a source keeps between episodes: footers, small files and decoded row groups."""

    def __init__(self) -> None:
        self._files: LRUCache[Location, ParquetFile] = LRUCache(
            _FILE_CACHE_BYTES, lambda file: min(file.nbytes, _FILE_CACHE_BYTES)
        )
        self._groups: LRUCache[tuple[Location, int, Unit], RowGroup] = LRUCache(
            _GROUP_CACHE_BYTES, lambda group: group.nbytes
        )
        self._spool: IO[bytes] | None = None

    def files(self, files: Sequence[tuple[Location, FileInfo]]) -> list[ParquetFile]:
        """Open the files of one episode. Small ones are fetched whole."""
        are_few = sum(info.size for _, info in files) <= _WHOLE_FILES_BYTES

        def open(file: tuple[Location, FileInfo]) -> ParquetFile:
            location, info = file
            if are_few and info.size <= _SMALL_FILE_BYTES:
                return ParquetFile(location, info, location.read())
            return ParquetFile(location, info)

        found = {location: self._files[location] for location, _ in files if location in self._files}
        missing = [file for file in files if file[0] not in found]
        if all(location.is_local for location, _ in missing):
            opened = [open(file) for file in missing]
        else:
            opened = in_parallel(open, missing)
        for file in opened:
            found[file.location] = self._files[file.location] = file
        return [found[location] for location, _ in files]

    def take(self, file: ParquetFile, number: int, path: Path, rows: Array, is_scattered: bool) -> list[pa.Array]:
        """A field's values in ascending `rows` of the row group `number`."""
        unit: Unit = (path,)
        if path in file.small:
            unit = file.small
        key = (file.location, number, unit)
        group = self._groups.pop(key, None)  # One that raises is not put back.
        if group is None and is_scattered and path not in file.small:
            self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115  Closed with the cache.
            group = RowGroup(file, number, unit, self._spool)
        elif group is None:
            group = RowGroup(file, number, unit)
        arrays = group.take(path, rows)
        self._groups[key] = group
        return arrays

    def keep_open(self, wanted: set[tuple[Location, int]]) -> None:
        """Let go of temporary files and decoders, other than those of the wanted row groups."""
        for key, group in list(self._groups.items()):
            if group.is_open and key[:2] not in wanted:
                self._groups.pop(key).close()

    def close(self) -> None:
        self.keep_open(set())
        self._groups.clear()
        if self._spool:
            self._spool.close()


class ParquetRows:
    """An episode's rows, to be read field by field. Row i is row `numbers[i]` of `files[owners[i]]`.

    Making them releases what only the episode before needed.
    """

    def __init__(self, cache: ParquetCache, files: Sequence[ParquetFile], owners: Array, numbers: Array) -> None:
        self._cache, self._files, self._owners, self._numbers = cache, files, owners, numbers
        self._groups = np.zeros(len(numbers), np.int64)
        for owner, file in enumerate(files):
            own = owners == owner
            if numbers[own].max(initial=-1) >= file.rows:
                raise bad_source(file.location, f"has only {file.rows:,} rows", "It may have changed: run again.")
            self._groups[own] = np.searchsorted(file.starts, numbers[own], "right") - 1
        self._whole = self._partition(0, len(numbers))
        self._is_scattered = any(rows[-1] - rows[0] >= len(rows) for _, _, rows in self._whole[0])
        self.types: dict[Path, pa.DataType] = {}
        for file in files:
            self.types |= {path: type for path, type in file.types.items() if not self._is_typed(path)}
        cache.keep_open({(file.location, group) for file, group, _ in self._whole[0]})

    @classmethod
    def of(cls, cache: ParquetCache, pieces: Sequence[tuple[ParquetFile, RowNumbers]]) -> ParquetRows:
        counts = [len(rows) for _, rows in pieces]
        _check_count(sum(counts))
        owners = np.repeat(np.arange(len(pieces)), counts)
        numbers = np.concatenate([expand(rows) for _, rows in pieces], dtype=np.int64)
        return cls(cache, [file for file, _ in pieces], owners, numbers)

    def _is_typed(self, path: Path) -> bool:
        return path in self.types and not pa.types.is_null(self.types[path])

    def __len__(self) -> int:
        return len(self._numbers)

    def reordered(self, order: Array) -> ParquetRows:
        return ParquetRows(self._cache, self._files, self._owners[order], self._numbers[order])

    def is_small(self, path: Path) -> bool:
        return all(path in file.small or path not in file.types for file in self._files)

    def where(self, row: int = 0) -> Location:
        if not len(self):
            return self._files[0].location
        return self._files[int(self._owners[row])].location

    def _partition(self, start: int, stop: int) -> tuple[list[tuple[ParquetFile, int, Array]], Array | None]:
        """The ascending rows of each row group, and the order that puts them back, unless they are in it."""
        numbers, groups, owners = self._numbers[start:stop], self._groups[start:stop], self._owners[start:stop]
        if not len(numbers):
            return [], None
        labels = owners.astype(np.int64) << 32 | groups
        _, firsts, inverse = np.unique(labels, return_index=True, return_inverse=True)
        order = np.lexsort((numbers, firsts[inverse]))
        parts = []
        for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            file, group = self._files[owners[rows[0]]], int(groups[rows[0]])
            parts.append((file, group, numbers[rows] - file.starts[group]))
        if (np.diff(order) < 0).any():
            return parts, np.argsort(order)
        return parts, None

    def arrow(self, path: Path, start: int = 0, stop: int | None = None) -> pa.Array:
        """Rows `start:stop` of a field. It is null in the rows of a file that lacks it."""
        if stop is None:
            stop = len(self)
        parts, order = self._whole
        if stop - start != len(self):
            parts, order = self._partition(start, stop)
        arrays = []
        for file, group, rows in parts:
            if path in file.types:
                arrays += self._cache.take(file, group, path, rows, self._is_scattered)
            else:
                arrays.append(pa.nulls(len(rows)))
        if len(arrays) == 1 and order is None:
            return arrays[0]
        if len({array.type for array in arrays}) > 1:
            tables = [pa.table([array], [""]) for array in arrays]
            try:
                arrays = pa.concat_tables(tables, promote_options="permissive").column(0).chunks
            except pa.ArrowException as error:
                raise SourceError(
                    f"{'.'.join(path)!r} changes its type within the episode, which starts in {self.where()} "
                    f"({error}).",
                    file=self.where(),
                ) from error
        if not arrays:
            return pa.array([], self.types[path])
        if order is None:
            return pa.concat_arrays(arrays)
        return pa.concat_arrays(arrays).take(order)

    def values(self, path: Path, start: int = 0, stop: int | None = None) -> Values:
        try:
            return to_numpy(self.arrow(path, start, stop))
        except EpisodeError as error:
            raise SourceError(f"In {self.where(start)}, {'.'.join(path)!r}: {error}", file=self.where(start)) from error

    def column(self, path: Path, shape: Sequence[int] | None = None) -> ColumnLike:
        """A field, which is read later unless it is narrow. Rows take `shape` if it is given."""

        def read(start: int, stop: int) -> Values:
            values = self.values(path, start, stop)
            if shape is None:
                return values
            if not isinstance(values, list):
                with contextlib.suppress(ValueError):
                    return values.reshape(len(values), *shape)
            raise bad_content(
                self.where(start),
                f"the rows of {'.'.join(path)!r} do not fit their declared shape {tuple(shape)}",
                "Restore the file, or skip the episode.",
            )

        if self.is_small(path) or not len(self):
            values = read(0, len(self))
            if isinstance(values, list):
                return as_column(values)
            return values
        type = as_column(read(0, 1)).type

        def read_alike(start: int, stop: int) -> Values:
            values = read(start, stop)
            found = as_column(values)
            if (
                found.gaps
                or found.type.shape != type.shape
                or not np.can_cast(found.type.numpy_dtype, type.numpy_dtype)
            ):
                raise bad_content(
                    self.where(start),
                    f"{'.'.join(path)!r} has a null or a row of {found.type} between rows {start} and {stop}; "
                    f"expected {type}, as in the first",
                    "Drop the column, or skip the episode.",
                )
            return np.asarray(values, type.numpy_dtype)

        return LazyColumn(type, len(self), read_alike)
