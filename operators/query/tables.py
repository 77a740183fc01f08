"""The tables `episodes` and `steps`, in blocks of rows whose columns are read on demand."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..corpus.index.index import Index
from ..corpus.index.schemas import EPISODES
from ..corpus.reading.flat_index import FlatIndex
from ..corpus.reading.locator import Locator
from ..corpus.reading.selection import Selection
from ..corpus.reading.where import index_columns
from ..corpus.shards.description import TABLE, Shard
from ..corpus.shards.reader import ShardReader
from ..model.arrow_rows import arrow_type, to_arrow
from ..model.columns import BLOCK_BYTES, Array
from ..model.rows import runs
from ..model.schema import BYTES, TEXT, ColumnType

ColumnGetter: TypeAlias = Callable[[str], pa.Array]  # Gives one column of some rows.

_KEYS = pa.schema([("episode", pa.string()), ("dataset", pa.string()), ("step", pa.int64())])
_BLOCK_ROWS = 65_536


def _dataset_names(index: Index) -> dict[int, str]:
    return {id: entry.name for id, entry in index.datasets.items()}


class EpisodesTable:
    """One row per episode, from the index."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self.schema: pa.Schema = index_columns(EPISODES.rows([]), "").schema

    def blocks(self, names: list[str]) -> Iterator[ColumnGetter]:
        datasets = _dataset_names(self._selection.index)
        for rows in self._selection.row_blocks():
            yield index_columns(rows, datasets).column


class StepsTable:
    """One row per action, with every column but pictures. A column that an episode lacks is NULL there."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._stored_names: dict[str, str] = {}
        self._row_bytes: dict[str, int] = {}
        fields, taken = list(_KEYS), set(_KEYS.names)
        for stored, types in _stored_types(selection).items():
            name = stored
            while name.lower() in taken:  # SQL ignores case.
                name += "_"
            taken.add(name.lower())
            self._stored_names[name] = stored
            self._row_bytes[name] = max(type.row_bytes for type in types)
            fields.append(pa.field(name, _common_type(types)))
        self.schema: pa.Schema = pa.schema(fields)

    def blocks(self, names: list[str]) -> Iterator[ColumnGetter]:
        row_bytes = sum(self._row_bytes.get(name, 0) for name in names)
        size = max(1, min(_BLOCK_ROWS, BLOCK_BYTES // max(1, row_bytes)))
        index = self._selection.index
        datasets = _dataset_names(index)
        for rows in self._selection.row_blocks():
            described = index_columns(rows, datasets)
            locator = Locator(index, rows)
            for first, end in _runs(*(slots.shard_of for slots in locator.all_slots)):
                run = _ShardRun(index, rows[first:end], described[first:end])
                for start in range(0, len(run.flat), size):
                    yield self._block(run, *run.flat.places_and_offsets(run.flat.numbers(slice(start, start + size))))

    def _block(self, run: _ShardRun, places: Array, steps: Array) -> ColumnGetter:
        def read(name: str) -> pa.Array:
            if name == "step":
                return pa.array(steps, pa.int64())
            if name == "episode":
                return run.described["id"].take(places)
            if name == "dataset":
                return run.described["dataset"].take(places)
            return run.read(self._stored_names[name], places, steps, self.schema.field(name).type)

        return read


def _stored_types(selection: Selection) -> dict[str, set[ColumnType]]:
    """The types that each column but the pictures has in the selected datasets."""
    datasets = set(selection.index.datasets)
    if not selection.is_whole:
        datasets = set(selection.rows()["dataset"].unique().to_pylist())
    found: dict[str, set[ColumnType]] = defaultdict(set)
    for row in selection.index.shard_rows():
        if row["dataset"] not in datasets:
            continue
        for name, column in Shard.from_row(row).columns.items():
            if not column.storage.type.is_frame:
                found[name].add(column.storage.type)
    return found


class _ShardRun:
    """Episodes that follow each other in the selection and share a shard."""

    def __init__(self, index: Index, rows: pa.Table, described: pa.Table) -> None:
        self.described = described
        self.flat = FlatIndex(rows["num_steps"].to_numpy())
        self._store = index.store
        self._locator = Locator(index, rows)

    def read(self, name: str, places: Array, steps: Array, type: pa.DataType) -> pa.Array:
        slots = self._locator.locate(name)
        column = slots.shards[0].columns.get(name)
        if column is None or column.storage.type.is_frame:
            return pa.nulls(len(steps), type)
        read = self._from_table if column.storage.kind == TABLE else self._from_array
        return _cast(pa.concat_arrays(list(read(slots.reader(0), name, slots.slot_of[places], steps))), type)

    def _from_table(self, reader: ShardReader, name: str, slots: Array, steps: Array) -> Iterator[pa.Array]:
        file = reader.steps
        rows = np.asarray(reader.placements(name))[slots] + steps
        groups = np.searchsorted(file.group_starts, rows, "right") - 1
        for start, stop in _runs(groups):
            group = int(groups[start])
            key, load = ("arrow", reader.shard.id, name, group), partial(file.arrow, name, group)
            values = self._store.cached(key, load, lambda array: array.nbytes)
            yield values.take(rows[start:stop] - file.group_starts[group])

    def _from_array(self, reader: ShardReader, name: str, slots: Array, steps: Array) -> Iterator[pa.Array]:
        type = reader.shard.columns[name].storage.type
        for start, stop in _runs(slots, steps - np.arange(len(steps))):
            slot, first, count = int(slots[start]), int(steps[start]), stop - start
            if name in reader.lengths(slot):
                yield to_arrow(type, reader.column(slot, name).read(first, first + count), np.arange(count), count)
            else:
                yield pa.nulls(count, arrow_type(type))


def _runs(*labels: Array) -> Iterator[tuple[int, int]]:
    """The ranges in which no label changes."""
    return runs(np.asarray(np.diff(labels).any(axis=0)))


def _common_type(types: set[ColumnType]) -> pa.DataType:
    """Numbers promote, and mixed with text they become text. If any rows are arrays, all become flat lists."""
    leaves = {arrow_type(ColumnType(type.dtype, ())) for type in types}
    if any(pa.types.is_fixed_size_binary(leaf) for leaf in leaves) or any(type.dtype == BYTES for type in types):
        leaf = pa.binary()
    elif any(type.dtype == TEXT for type in types):
        leaf = pa.string()
    else:
        dtype = np.result_type(*(type.numpy_dtype for type in types))
        leaf = pa.float32() if dtype == np.float16 else pa.from_numpy_dtype(dtype)
    if all(type.shape == () for type in types):
        return leaf
    return pa.list_(leaf)


def _cast(values: pa.Array, type: pa.DataType) -> pa.Array:
    if pa.types.is_struct(values.type):
        values = pc.struct_field(values, "values")
    if pa.types.is_list(type):
        if not pa.types.is_list(values.type):
            offsets = pa.array(np.arange(len(values) + 1), pa.int32())
            return pa.ListArray.from_arrays(offsets, _cast(values, type.value_type), mask=values.is_null())
        if values.type == type:
            return values
        return pa.ListArray.from_arrays(values.offsets, _cast(values.values, type.value_type), mask=values.is_null())
    if type == pa.binary() and pa.types.is_primitive(values.type):
        values = values.cast(pa.string())
    return values.cast(type, safe=False)
