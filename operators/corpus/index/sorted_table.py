"""A sorted table kept as immutable Parquet parts whose key ranges do not overlap.

Each key has one row in one part, so reading needs no merge. A change rewrites the parts that it falls in.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...model.columns import Array
from ..files.file_ref import FileRef, unique_name
from ..files.parquet import from_parquet, to_parquet
from ..files.store import CorpusFiles
from .snapshot import TablePart

MAX_PART_BYTES = 6 * 2**20  # Decoded.
_TINY_PART_BYTES = 16 * 2**10  # Costs about as much to rewrite as the Parquet framing of a new part.
_TIER_RATIO = 2


@dataclass(frozen=True)
class TableKind:
    """One of the index's tables: its columns, its order, and what a snapshot notes about each part."""

    name: str
    schema: pa.Schema
    order: tuple[str, ...]  # The sort key, which is unique.
    stats: Callable[[pa.Table], dict[str, Any]] = lambda rows: {}
    optional: tuple[str, ...] = ()  # The last columns, which version 1 lacks. A file has one only if it holds a value.
    keys: tuple[str, ...] = ()  # The columns that hold keys of episodes, by which rows are looked up.

    @cached_property
    def empty(self) -> pa.Table:
        return self.schema.empty_table()

    def to_bytes(self, rows: pa.Table) -> bytes:
        return to_parquet(rows.drop_columns([name for name in self.optional if rows[name].null_count == len(rows)]))

    def from_bytes(self, data: bytes, columns: Sequence[str] | None = None) -> pa.Table:
        """All columns, or only some, of which one at least is not optional."""
        rows, schema = from_parquet(data, columns), self.schema
        for name in self.optional:
            if name not in rows.column_names:
                rows = rows.append_column(name, pa.nulls(len(rows), schema.field(name).type))
        if columns is not None:
            rows, schema = rows.select(columns), pa.schema(map(schema.field, columns))
        return rows.cast(schema)

    def rows(self, records: Sequence[dict[str, Any]]) -> pa.Table:
        return pa.Table.from_pylist(list(records), self.schema)

    def key_at(self, rows: pa.Table, number: int) -> tuple[Any, ...]:
        return tuple(rows[name][number].as_py() for name in self.order)

    def without(self, rows: pa.Table, others: pa.Table) -> pa.Table:
        """The rows that are not among the others, with all their values. Both tables are in order."""
        if not len(rows) or not len(others):
            return rows
        ours, theirs = (self._sort_keys(each) for each in (rows, others))
        places = pc.index_in(ours, theirs.combine_chunks())
        is_same = np.array(places.is_valid())
        candidates = np.flatnonzero(is_same)
        first, second = rows.take(candidates), others.take(places.drop_null())
        for name in self.schema.names:
            is_same[candidates] &= _equal(first[name], second[name])
        return rows.filter(~is_same)

    def _sort_keys(self, rows: pa.Table) -> pa.ChunkedArray:
        return pc.binary_join_element_wise(*(rows[name].cast(pa.string()) for name in self.order), "/")


@dataclass(frozen=True)
class SortedTable:
    """The rows of one table at one version. A change gives another `SortedTable`."""

    store: CorpusFiles
    kind: TableKind
    parts: tuple[TablePart, ...]
    unsaved: dict[str, pa.Table] = field(default_factory=dict)  # The rows of parts that have no file yet, by path.

    def load(self, part: TablePart) -> pa.Table:
        if part.file.path in self.unsaved:
            return self.unsaved[part.file.path]
        return self.store.cached(part.file.path, lambda: self.kind.from_bytes(self.store.read(part.file)), _size)

    def column(self, part: TablePart, name: str) -> pa.ChunkedArray:
        """One column of a part, without decoding or caching the others."""
        if part.file.path in self.unsaved:
            return self.unsaved[part.file.path][name]
        return self.kind.from_bytes(self.store.read(part.file), [name])[name]

    def scan(self) -> Iterator[pa.Table]:
        return map(self.load, self.parts)

    def read(self) -> pa.Table:
        return self.concat(list(self.scan()))

    def concat(self, tables: Sequence[pa.Table]) -> pa.Table:
        if not tables:
            return self.kind.empty
        return pa.concat_tables(tables)

    def parts_with(self, leading: int | str) -> list[TablePart]:
        """The parts that may hold rows whose first key column is `leading`."""
        start = bisect.bisect_left(self.parts, leading, key=lambda part: part.last[0])
        stop = bisect.bisect_right(self.parts, leading, lo=start, key=lambda part: part.first[0])
        return list(self.parts[start:stop])

    def scan_with(self, leading: int | str) -> Iterator[pa.Table]:
        for rows in map(self.load, self.parts_with(leading)):
            yield rows.filter(pc.equal(rows[self.kind.order[0]], leading))

    def get(self, leading: int | str) -> dict[str, Any] | None:
        """The row with this key, in a table sorted by one column."""
        return next((row for rows in self.scan_with(leading) for row in rows.to_pylist()), None)

    def get_many(self, leading: pa.Array) -> pa.Table:
        """The rows with these keys, in a table sorted by one column."""
        ordered, found = leading.sort().to_pylist(), []
        for part in self.parts:
            start, stop = bisect.bisect_left(ordered, part.first[0]), bisect.bisect_right(ordered, part.last[0])
            if start < stop:
                rows = self.load(part)
                found.append(rows.filter(pc.is_in(rows[self.kind.order[0]], pa.array(ordered[start:stop]))))
        return self.concat(found)

    def changed(self, put: pa.Table | None = None, remove: pa.Table | None = None) -> SortedTable:
        """The table without the keys of `remove`, then with the rows of `put`. New parts wait for `saved`."""
        marked = [_mark(rows, keep) for rows, keep in ((remove, False), (put, True)) if rows is not None and len(rows)]
        if not marked:
            return self
        changes = self._latest_per_key(marked)

        def key_at(number: int) -> tuple[Any, ...]:
            return self.kind.key_at(changes, number)

        result = _Parts(self)
        numbers = range(len(changes))
        done, next_key = 0, key_at(0)
        for part in self.parts:
            if done == len(changes) or part.last < next_key:
                result.reuse(part)
                continue
            start = bisect.bisect_left(numbers, part.first, lo=done, key=key_at)
            stop = bisect.bisect_right(numbers, part.last, lo=start, key=key_at)
            if start > done:
                result.add(_kept(changes[done:start]))
            if stop > start:
                result.add(_kept(self._latest_per_key([_mark(self.load(part), True), changes[start:stop]])))
                result.cut_after_group(key_at(stop - 1)[0])
            else:
                result.reuse(part)
            done, next_key = stop, key_at(min(stop, len(changes) - 1))
        result.add(_kept(changes[done:]))
        return result.finish()

    def split_after(self, key: tuple[Any, ...]) -> SortedTable:
        """The same rows, with parts of doubling sizes after `key`. Changes that advance from there then cost little."""
        result = _Parts(self)
        for part in self.parts:
            if not part.first <= key < part.last:
                result.reuse(part)
                continue
            rows = self.load(part)
            start = bisect.bisect_right(range(len(rows)), key, key=partial(self.kind.key_at, rows))
            result.add_part(rows[:start])
            count = max(1, len(rows) * _TINY_PART_BYTES // _size(rows))
            while start < len(rows):
                result.add_part(rows[start : start + count])
                start, count = start + count, _TIER_RATIO * count
        return result.finish()

    def saved(self) -> SortedTable:
        """The same table with every part in a file."""

        def save(part: TablePart) -> TablePart:
            rows = self.unsaved.get(part.file.path)
            if rows is None:
                return part
            file = self.store.write(part.file.path, self.kind.to_bytes(rows))
            self.store.cached(file.path, lambda: rows, lambda rows: int(rows.get_total_buffer_size()))
            return replace(part, file=file)

        return SortedTable(self.store, self.kind, tuple(map(save, self.parts)))

    def _latest_per_key(self, tables: list[pa.Table]) -> pa.Table:
        rows = pa.concat_tables(tables)
        order = pc.sort_indices(rows, [(name, "ascending") for name in self.kind.order]).to_numpy()  # A stable sort.
        keys = rows.select(self.kind.order).take(order)
        is_last = np.zeros(len(rows), bool)
        is_last[-1] = True
        for name in self.kind.order:
            is_last[:-1] |= pc.not_equal(keys[name][:-1], keys[name][1:]).to_numpy()
        chosen = order[is_last].astype(np.int64)
        if (np.diff(chosen) == 1).all():  # As when rows are added in order, which then are not copied.
            return rows.slice(chosen[0], len(chosen))
        return rows.take(chosen)


def _equal(first: pa.ChunkedArray, second: pa.ChunkedArray) -> Array:
    """Row by row, with null equal to null and NaN to NaN."""
    if first.equals(second):
        return np.ones(len(first), bool)
    if pa.types.is_nested(first.type):
        return np.array([a == b for a, b in zip(first.to_pylist(), second.to_pylist(), strict=True)], bool)
    both_absent = pc.and_(first.is_null(nan_is_null=True), second.is_null(nan_is_null=True))
    return np.asarray(pc.or_(pc.equal(first, second).fill_null(False), both_absent))


def _mark(rows: pa.Table, keep: bool) -> pa.Table:
    return rows.append_column("_keep", pa.repeat(keep, len(rows)))


def _kept(rows: pa.Table) -> pa.Table:
    if not pc.all(rows["_keep"], min_count=0).as_py():
        rows = rows.filter(rows["_keep"])
    return rows.drop_columns("_keep")


def _size(rows: pa.Table) -> int:
    return int(rows.nbytes)


class _Parts:
    """Builds the new list of parts from left to right.

    New rows absorb the part before them while it is not much larger. So sizes form tiers, and a row is rewritten a
    logarithmic number of times.
    """

    def __init__(self, table: SortedTable) -> None:
        self._table = replace(table, unsaved=dict(table.unsaved))
        self._parts: list[TablePart] = []
        self._open = table.concat([])
        self._absorbs = True

    def add(self, rows: pa.Table) -> None:
        if _size(self._open) + _size(rows) > MAX_PART_BYTES:
            self._close()
        self._open = pa.concat_tables([self._open, rows])

    def cut_after_group(self, leading: int | str) -> None:
        """End a part where the changed group (a dataset, say) ends, so that its next rows fall between parts."""
        if len(self._table.kind.order) == 1:
            return
        inside = pc.sum(pc.less_equal(self._open[self._table.kind.order[0]], leading)).as_py() or 0
        rest = self._open[inside:]
        if _size(rest) > _TINY_PART_BYTES:
            self._open = self._open[:inside]
            self._close()
            self._open, self._absorbs = rest, False

    def reuse(self, part: TablePart) -> None:
        self._close()
        self._parts.append(part)

    def finish(self) -> SortedTable:
        self._close()
        paths = {part.file.path for part in self._parts}
        unsaved = {path: rows for path, rows in self._table.unsaved.items() if path in paths}
        return replace(self._table, parts=tuple(self._parts), unsaved=unsaved)

    def _close(self) -> None:
        rows, absorbs = self._open, self._absorbs
        self._open, self._absorbs = self._table.concat([]), True
        if not len(rows):
            return
        while absorbs and self._parts:
            before, size = self._parts[-1].stats["decoded_bytes"], _size(rows)
            if before > max(_TINY_PART_BYTES, _TIER_RATIO * size) or before + size > MAX_PART_BYTES:
                break
            rows = pa.concat_tables([self._table.load(self._parts.pop()), rows])
        self.add_part(rows)

    def add_part(self, rows: pa.Table) -> None:
        if _size(rows) > MAX_PART_BYTES and len(rows) > 1:
            self.add_part(rows[: len(rows) // 2])
            self.add_part(rows[len(rows) // 2 :])
            return
        kind = self._table.kind
        file = FileRef(f"index/{kind.name}/{unique_name()}.parquet", 0, "")
        rows = self._table.unsaved[file.path] = rows.combine_chunks()
        stats = {"decoded_bytes": _size(rows), **kind.stats(rows)}
        self._parts.append(TablePart(file, len(rows), kind.key_at(rows, 0), kind.key_at(rows, len(rows) - 1), stats))
