"""CSV, JSON, Parquet and plain text as fields.

Text does not tell 1 from 1.0, and a spreadsheet turns one into the other. So its numbers are float64 in every file,
unless they are whole and too large for that, as times in nanoseconds are.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import EpisodeError, bad_content
from ...model.columns import Array, ColumnLike, Values, as_column, slice_rows
from ...model.schema import MAX_NESTING
from ...storage import FileInfo, Location
from ..account import Account
from ..documents import read_json, read_text
from ..parquet.arrow import to_numpy
from ..parquet.rows import ParquetCache, ParquetRows
from ..tables import CsvTable
from .file import FieldFile, below

_NOTHING = object()


def _from_text(array: pa.Array) -> ColumnLike:
    values: Values = to_numpy(array)
    if isinstance(values, list):
        return as_column([row if row is None else _as_float(row) for row in values])
    return _as_float(values)


def _as_float(values: Array) -> Array:
    if values.dtype.kind == "i" and np.abs(np.ma.getdata(values)).max(initial=0) <= 2**53:
        return values.astype(np.float64)
    return values


class CsvFields(FieldFile):
    def __init__(self, location: Location, info: FileInfo, account: Account) -> None:
        super().__init__(location, info, account)
        self._table = CsvTable.read(location)
        self._columns: dict[str, ColumnLike] = {}

    def names(self, path: str = "") -> list[str]:
        return below(self._table.cells, path)

    def count(self, name: str) -> int:
        return len(self._table.lines)

    def rows(self, name: str, span: range) -> ColumnLike:
        if name not in self._columns:
            self._columns[name] = _from_text(self._table.typed(name))
        return slice_rows(self._columns[name], span.start, span.stop)


class JsonFields(FieldFile):
    """A list has rows. In a list of objects, a key names a field of them all, and a number one of the objects."""

    def __init__(self, location: Location, info: FileInfo, account: Account) -> None:
        super().__init__(location, info, account)
        self._nodes: dict[str, Any] = {"": read_json(location)}
        self._columns: dict[str, ColumnLike] = {}

    def _node(self, path: str) -> Any:
        """It is kept, since a field of a list's objects costs a pass over them all."""
        if path not in self._nodes:
            parent, _, key = path.rpartition("/")
            self._nodes[path] = _member(self._node(parent), key)
        return self._nodes[path]

    def names(self, path: str = "") -> list[str]:
        return list(self._leaves(path, self._node(path)))

    def _leaves(self, path: str, node: Any) -> Iterator[str]:
        if path.count("/") > MAX_NESTING:
            raise bad_content(self.location, f"{path[:80]!r} is nested over {MAX_NESTING} deep", "Flatten it.")
        keys = [key for key in _keys(node) if key and "/" not in key]
        for key in keys:
            yield from self._leaves(f"{path}/{key}".lstrip("/"), _member(node, key))
        if not keys and node is not _NOTHING:
            yield path

    def groups(self, path: str) -> list[str]:
        node = self._node(path)
        members: dict[Any, Any] = {}
        if isinstance(node, dict):
            members = node
        elif isinstance(node, list):
            members = dict(enumerate(node))
        return [str(key) for key, member in members.items() if _keys(member)]

    def count(self, name: str) -> int | None:
        node = self._node(name)
        if isinstance(node, list):
            return len(node)
        return None

    def rows(self, name: str, span: range) -> ColumnLike:
        column = self._columns.get(name)
        if column is None:
            try:
                column = _from_text(pa.array(self._node(name)))
            except (pa.ArrowException, OverflowError, EpisodeError) as error:
                raise bad_content(self.location, f"the rows of {name!r} are not alike ({error})") from error
        if len(span) < len(column):  # Other episodes lie in it too.
            self._columns[name] = column
        return slice_rows(column, span.start, span.stop)

    def value(self, name: str) -> object:
        return self._node(name)

    def plain(self, name: str) -> object:
        return self._node(name)

    def whole(self, name: str) -> Array:
        return _as_float(super().whole(name))


def _keys(node: Any) -> list[str]:
    """Of an object, or of the objects in a list."""
    if isinstance(node, dict):
        return list(node)
    if isinstance(node, list) and isinstance(next((row for row in node if row is not None), None), dict):
        return list(dict.fromkeys(key for row in node if isinstance(row, dict) for key in row))
    return []


def _member(node: Any, key: str) -> Any:
    if isinstance(node, dict):
        return node.get(key, _NOTHING)
    if not isinstance(node, list):
        return _NOTHING
    if any(isinstance(row, dict) and key in row for row in node[:1]) or (not key.isdecimal() and key in _keys(node)):
        return [row.get(key) if isinstance(row, dict) else None for row in node]
    if key.isdecimal() and int(key) < len(node):
        return node[int(key)]
    return _NOTHING


class ParquetFields(FieldFile):
    def __init__(self, location: Location, info: FileInfo, account: Account) -> None:
        super().__init__(location, info, account)
        self._cache = ParquetCache()
        self.resources.callback(self._cache.close)
        (self._file,) = self._cache.files([(location, info)])
        self._paths = {"/".join(path): path for path in self._file.types}
        self._last: tuple[range, ParquetRows] | None = None

    def names(self, path: str = "") -> list[str]:
        return below(self._paths, path)

    def count(self, name: str) -> int:
        return self._file.rows

    def rows(self, name: str, span: range) -> ColumnLike:
        if self._last is None or self._last[0] != span:
            self._last = span, ParquetRows.of(self._cache, [(self._file, span)])
        return self._last[1].column(self._paths[name])


class TextFields(FieldFile):
    """A `.txt` file. Its text is the field "", and it is a table only where a column of it is asked for."""

    def __init__(self, location: Location, info: FileInfo, account: Account) -> None:
        super().__init__(location, info, account)
        self._table: CsvFields | None = None

    def _columns(self) -> CsvFields:
        self._table = self._table or CsvFields(self.location, self.info, self.account)
        return self._table

    def names(self, path: str = "") -> list[str]:
        if not path:
            return [""]
        return self.choices(path)

    def choices(self, path: str) -> list[str]:
        return self._columns().names(path)

    def count(self, name: str) -> int | None:
        if not name:
            return None
        return self._columns().count(name)

    def rows(self, name: str, span: range) -> ColumnLike:
        return self._columns().rows(name, span)

    def value(self, name: str) -> object:
        return read_text(self.location, "text").strip()
