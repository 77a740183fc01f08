"""Rows of a column as an Arrow array, and back, exactly."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from .columns import Array, Values
from .rows import with_gaps
from .schema import BYTES, TEXT, ColumnType

_ARRAY_OVERHEAD = 200  # Bytes that a NumPy array takes beside its values.


def _leaf_type(type: ColumnType) -> pa.DataType:
    if type.dtype == TEXT:
        return pa.string()
    if type.dtype == BYTES:
        return pa.binary()
    dtype = type.numpy_dtype
    if dtype.kind in "biuf" and dtype.itemsize <= 8:
        return pa.from_numpy_dtype(dtype)
    return pa.binary(dtype.itemsize)


def arrow_type(type: ColumnType) -> pa.DataType:
    leaf = _leaf_type(type)
    if type.shape is None:
        return pa.struct([("shape", pa.list_(pa.int64())), ("values", pa.list_(leaf))])
    if type.shape:
        return pa.list_(leaf)
    return leaf


def to_arrow(type: ColumnType, values: Values, places: Array, total: int) -> pa.Array:
    """An array of `total` rows that has `values` at `places`, and null at gaps and everywhere else."""
    if isinstance(values, list):
        present = np.array([row is not None for row in values], bool)
        dense = _varying_rows(type, [row for row in values if row is not None])
        places = places[present]
    else:
        width = math.prod(type.shape or ())
        if np.ma.isMaskedArray(values) and width:
            present = ~np.asarray(np.ma.getmaskarray(values).reshape(-1, width).all(axis=1))
            values, places = values[present], places[present]
        flat = values.reshape(-1)
        if type.shape:
            dense = _lists(type, flat, np.arange(len(values) + 1) * width)
        else:
            dense = _leaves(type, flat)
    if len(dense) == total:
        return dense
    sources = np.full(total, -1)
    sources[places] = np.arange(len(places))
    return dense.take(pa.array(sources, mask=sources < 0))


def _varying_rows(type: ColumnType, rows: list[Array]) -> pa.Array:
    flat = np.empty(0, type.numpy_dtype)
    if rows:
        flat = np.concatenate([row.reshape(-1) for row in rows])
    shapes = pa.array([row.shape for row in rows], pa.list_(pa.int64()))
    lists = _lists(type, flat, np.cumsum([0, *(row.size for row in rows)]))
    return pa.StructArray.from_arrays([shapes, lists], ["shape", "values"])


def _lists(type: ColumnType, flat: Array, offsets: Array) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), _leaves(type, flat))


def _leaves(type: ColumnType, flat: Array) -> pa.Array:
    leaf = _leaf_type(type)
    mask = np.ma.getmaskarray(flat) if np.ma.isMaskedArray(flat) else None
    data: Any = np.ma.getdata(flat)
    if type.dtype in (TEXT, BYTES):
        return pa.array(flat.tolist(), leaf)  # Masked items list as None.
    data = np.ascontiguousarray(data, type.numpy_dtype)
    if pa.types.is_fixed_size_binary(leaf):
        data = data.view(f"V{leaf.byte_width}").tolist()
    return pa.array(data, leaf, mask=mask)


class DecodedRows:
    """One column of one row group, ready to be sliced."""

    def __init__(self, type: ColumnType, array: pa.Array) -> None:
        self._present = array.is_valid().to_numpy(zero_copy_only=False)
        self._before = np.concatenate([[0], np.cumsum(self._present)])
        self._dense = _from_dense(type, array, int(self._before[-1]))
        self.nbytes: int = self._before.nbytes
        if isinstance(self._dense, list):
            self.nbytes += _ARRAY_OVERHEAD * len(array) + array.nbytes
        else:
            self.nbytes += self._dense.nbytes
        if type.dtype == BYTES:
            self.nbytes += array.nbytes

    def read(self, start: int, stop: int) -> Values:
        dense = self._dense[self._before[start] : self._before[stop]]
        if isinstance(dense, list):
            rows = iter(dense)
            return [np.array(next(rows)) if present else None for present in self._present[start:stop]]
        if len(dense) < stop - start:
            return with_gaps(dense, self._present[start:stop])
        if np.ma.is_masked(dense):
            return dense.copy()
        return np.array(np.ma.getdata(dense))

    def take(self, rows: Array) -> Values:
        """Any rows, in the form that `read` gives them."""
        present, places = self._present[rows], self._before[rows]
        if isinstance(self._dense, list):
            dense = self._dense
            return [
                np.array(dense[place]) if is_there else None for place, is_there in zip(places, present, strict=True)
            ]
        if present.all():
            return self._dense.take(places, axis=0)
        return with_gaps(self._dense.take(places[present], axis=0), present)


def _from_dense(type: ColumnType, array: pa.Array, count: int) -> Values:
    """The `count` rows that are not null."""
    if type.shape:
        return _from_leaves(type, array.flatten()).reshape(count, *type.shape)
    array = array.drop_null()
    if type.shape is not None:
        return _from_leaves(type, array)
    flat = _from_leaves(type, array.field("values").flatten())
    rows: list[Array | None] = []
    start = 0
    for shape in array.field("shape").to_pylist():
        stop = start + math.prod(shape)
        rows.append(flat[start:stop].reshape(shape))
        start = stop
    return rows


def _from_leaves(type: ColumnType, leaves: pa.Array) -> Array:
    if leaves.null_count:
        return with_gaps(_from_leaves(type, leaves.drop_null()), leaves.is_valid().to_numpy(zero_copy_only=False))
    if pa.types.is_fixed_size_binary(leaves.type):
        return np.frombuffer(b"".join(leaves.to_pylist()), type.numpy_dtype)
    values: Array = leaves.to_numpy(zero_copy_only=False)
    if type.dtype == TEXT:
        return values.astype(str)
    return values
