"""Rows of a column as an Arrow array, and back, exactly."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from .columns import Array, Values
from .schema import BYTES, TEXT, ColumnType


def _leaf_type(type: ColumnType) -> pa.DataType:
    if type.dtype in (TEXT, BYTES):
        return pa.string() if type.dtype == TEXT else pa.binary()
    dtype = type.numpy_dtype
    return pa.from_numpy_dtype(dtype) if dtype.kind in "biuf" and dtype.itemsize <= 8 else pa.binary(dtype.itemsize)


def arrow_type(type: ColumnType) -> pa.DataType:
    leaf = _leaf_type(type)
    if type.shape is None:
        return pa.struct([("shape", pa.list_(pa.int64())), ("values", pa.list_(leaf))])
    return pa.list_(leaf) if type.shape else leaf


def to_arrow(type: ColumnType, values: Values, places: Array, total: int) -> pa.Array:
    """An array of `total` rows that has `values` at `places`, and null at gaps and everywhere else."""
    if isinstance(values, list):
        present = np.array([row is not None for row in values], bool)
        rows = [row for row in values if row is not None]
        flat = np.concatenate([row.reshape(-1) for row in rows]) if rows else np.empty(0, type.numpy_dtype)
        shapes = pa.array([row.shape for row in rows], pa.list_(pa.int64()))
        lists = _lists(type, flat, np.cumsum([0, *(row.size for row in rows)]))
        dense, places = pa.StructArray.from_arrays([shapes, lists], ["shape", "values"]), places[present]
    else:
        width = math.prod(type.shape or ())
        if np.ma.isMaskedArray(values) and width:
            present = ~np.asarray(np.ma.getmaskarray(values).reshape(-1, width).all(axis=1))
            values, places = values[present], places[present]
        flat = values.reshape(-1)
        dense = _lists(type, flat, np.arange(len(values) + 1) * width) if type.shape else _leaves(type, flat)
    if len(dense) == total:
        return dense
    sources = np.full(total, -1)
    sources[places] = np.arange(len(places))
    return dense.take(pa.array(sources, mask=sources < 0))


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
        self._dense = _from_dense(type, array.drop_null())
        decoded = 200 * len(array) + array.nbytes if isinstance(self._dense, list) else self._dense.nbytes
        self.nbytes: int = decoded + self._before.nbytes + (array.nbytes if type.dtype == BYTES else 0)

    def read(self, start: int, stop: int) -> Values:
        dense = self._dense[self._before[start] : self._before[stop]]
        if isinstance(dense, list):
            rows = iter(dense)
            return [np.array(next(rows)) if present else None for present in self._present[start:stop]]
        if len(dense) == stop - start:
            return dense.copy() if np.ma.is_masked(dense) else np.array(np.ma.getdata(dense))
        padded = np.ma.masked_array(np.zeros((stop - start, *dense.shape[1:]), dense.dtype), mask=True)
        padded[self._present[start:stop]] = dense
        return padded


def _from_dense(type: ColumnType, array: pa.Array) -> Values:
    if type.shape is not None:
        return _from_leaves(type, array.flatten() if type.shape else array).reshape(len(array), *type.shape)
    flat, rows, start = _from_leaves(type, array.field("values").flatten()), [], 0
    for shape in array.field("shape").to_pylist():
        rows.append(flat[start : (start := start + math.prod(shape))].reshape(shape))
    return list(rows)


def _from_leaves(type: ColumnType, leaves: pa.Array) -> Array:
    if leaves.null_count:
        present = leaves.is_valid().to_numpy(zero_copy_only=False)
        dense = _from_leaves(type, leaves.drop_null())
        padded = np.ma.masked_array(np.zeros(len(leaves), dense.dtype), mask=True)
        padded[present] = dense
        return padded
    if pa.types.is_fixed_size_binary(leaves.type):
        return np.frombuffer(b"".join(leaves.to_pylist()), type.numpy_dtype)
    values: Array = leaves.to_numpy(zero_copy_only=False)
    return values.astype(str) if type.dtype == TEXT else values
