"""HDF5 datasets as columns, and attributes and small datasets as metadata."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np
from h5py import Dataset, h5d, h5s

from ...errors import bad_content
from ...model.columns import BLOCK_BYTES, Array, ColumnLike, LazyColumn
from ...model.json_values import to_plain
from ...model.schema import MAX_ROW_BYTES, ColumnType
from ...storage.read_ahead import WINDOW_BYTES
from ...units import format_size
from ..account import Account
from ..bands import SMALL_BYTES, BandedColumn, fit_metadata, text_if_possible
from .file import Hdf5File, Node, is_dataset
from .stream import RowFetcher

_LARGEST_CHUNK_BYTES = 2 * MAX_ROW_BYTES
_MOST_UNWRITTEN_BYTES = 64 * 2**20
_SHARED_BAND_BYTES = 256 * 2**10


def row_count(dataset: Dataset) -> int | None:
    """None for a scalar, or a dataset with no shape at all."""
    if not dataset.shape:
        return None
    return int(dataset.shape[0])


def required_rows(members: Mapping[str, Node], path: str) -> int | None:
    """The rows of the member that tells an episode's steps. None if it is absent, or no dataset with rows."""
    if not is_dataset(members.get(path)):
        return None
    return row_count(members[path])


def decoded_bytes(dataset: Dataset) -> int:
    if dataset.shape is None:
        return 0
    return int(math.prod(dataset.shape) * dataset.id.dtype.itemsize)


def band_bytes(dataset: Dataset) -> int:
    """The decoded size of the chunks that hold one row."""
    return decoded_bytes(dataset) // max(1, len(dataset)) * min(len(dataset), int((dataset.chunks or (1,))[0]))


def column(file: Hdf5File, dataset: Dataset) -> ColumnLike:
    """A dataset that belongs to one episode: an array if it is small, else read on demand."""
    shape, dtype = dataset.shape, dataset.id.dtype
    if shape and dtype.kind in "biufc" and math.prod(shape) * dtype.itemsize <= SMALL_BYTES:
        if not dtype.isnative:
            dtype = dtype.newbyteorder("=")
        # Zeros, because HDF5 may leave the parts that were never written untouched.
        values = np.zeros(shape, dtype)
        _check_chunks(file, dataset)
        with file.reading(dataset):
            dataset.id.read(h5s.ALL, h5s.ALL, values)
        return values
    return _column(file, dataset, 1, None, WINDOW_BYTES)


def shared_columns(file: Hdf5File, datasets: Mapping[str, Node], wanted: range | None = None) -> dict[str, ColumnLike]:
    """Datasets that hold many episodes, to cut with `bands.take`. Only the `wanted` rows are fetched ahead."""
    total = max(1, sum(map(decoded_bytes, datasets.values())))
    return {
        name: _column(file, dataset, _SHARED_BAND_BYTES, wanted, WINDOW_BYTES * decoded_bytes(dataset) // total)
        for name, dataset in datasets.items()
    }


def _column(file: Hdf5File, dataset: Dataset, smallest_band: int, wanted: range | None, window: int) -> ColumnLike:
    if not dataset.shape:
        raise bad_content(file.location, f"{dataset.name!r} is one value; expected a row per step")
    check_size(file, dataset)
    dtype, rows = dataset.dtype, dataset.shape[0]
    if h5py.check_string_dtype(dtype) and decoded_bytes(dataset) <= BLOCK_BYTES:
        with file.reading(dataset):
            return text_if_possible(dataset[()])
    item = h5py.check_vlen_dtype(dtype)
    is_text_or_list = item is not None and (item in (str, bytes) or dataset.ndim == 1)
    if dtype.kind == "V" or (dtype.kind == "O" and not is_text_or_list):
        raise bad_content(
            file.location,
            f"{dataset.name!r} holds records, references or nested lists ({dtype}); expected numbers or text",
            "Store each field as a dataset of its own.",
        )
    ahead: RowFetcher | None = None
    is_one_piece = dtype.kind in "biufc" and not dataset.chunks and dataset.id.get_offset() is not None

    def read(start: int, stop: int) -> Array:
        with file.reading(dataset):
            if ahead:
                ahead.reach(start, stop)
            if is_one_piece:
                values = _stored_rows(dataset, start, stop)
            else:
                values = dataset[start:stop]
        if values.dtype.kind == "S":
            return values.astype(object)
        if not values.dtype.isnative:
            return values.astype(values.dtype.newbyteorder("="))
        return values

    if isinstance(item, np.dtype):
        return LazyColumn(ColumnType.of(item, None), rows, lambda a, b: list(read(a, b)))
    type = ColumnType.of(dtype, dataset.shape[1:])
    chunk_rows = dataset.chunks[0] if dataset.chunks else 1
    band_rows = chunk_rows * max(1, smallest_band // max(1, chunk_rows * type.row_bytes))
    if file.stream and type.is_fixed_size:
        ahead = RowFetcher(file.stream, dataset, range(rows) if wanted is None else wanted, window)
    if band_rows == 1 and wanted is None:  # No two reads share a chunk.
        return LazyColumn(type, rows, read)
    return BandedColumn(type, rows, read, band_rows)


def _stored_rows(dataset: Dataset, start: int, stop: int) -> Array:
    """Rows that are all stored. Slicing would first fill them with zeros."""
    values = np.empty((stop - start, *dataset.shape[1:]), dataset.dtype)
    if values.size:
        selection = dataset.id.get_space()
        selection.select_hyperslab((start, *[0] * (values.ndim - 1)), values.shape)
        dataset.id.read(h5s.create_simple(values.shape), selection, values)
    return values


def check_size(file: Hdf5File, dataset: Dataset) -> None:
    """Refuse a dataset that declares far more than the file holds, before any memory is taken for it."""
    _check_chunks(file, dataset)
    declared = decoded_bytes(dataset)
    if declared <= _MOST_UNWRITTEN_BYTES:
        return
    with file.reading(dataset):
        if dataset.chunks:
            written = dataset.id.get_num_chunks() * math.prod(dataset.chunks) * dataset.dtype.itemsize
        else:
            written = min(dataset.id.get_storage_size(), file.info.size)
    if declared - written > _MOST_UNWRITTEN_BYTES:
        raise bad_content(
            file.location,
            f"{dataset.name!r} declares the shape {dataset.shape} ({format_size(declared)}), but only "
            f"{format_size(written)} of it was ever written",
            "Resize it to the rows that were recorded.",
        )


def unwritten_rows(file: Hdf5File, dataset: Dataset) -> list[range]:
    """The rows of each band of chunks that was not written in full. HDF5 reads them as the fill value."""
    with file.reading(dataset):
        if dataset.id.get_space_status() == h5d.SPACE_STATUS_ALLOCATED or not decoded_bytes(dataset):
            return []
        rows = row_count(dataset) or 1
        if not dataset.chunks:
            return [range(rows)]
        written: Counter[int] = Counter()
        dataset.id.chunk_iter(lambda chunk: written.update(chunk.chunk_offset[:1]))
    step, *across = dataset.chunks
    per_band = math.prod(-(-size // length) for size, length in zip(dataset.shape[1:], across, strict=True))
    return [range(start, min(start + step, rows)) for start in range(0, rows, step) if written[start] < per_band]


def unwritten_parts(file: Hdf5File, members: Mapping[str, Node], account: Account) -> dict[str, range]:
    """The rows that were never written, by their names for `Source.absent_parts`. Each such dataset is a warning."""
    parts: dict[str, range] = {}
    for path, member in members.items():
        if not is_dataset(member):
            continue
        bands = unwritten_rows(file, member)
        if bands:
            account.warn(f"Some rows of {path!r} were never written, and read as its fill value.")
        parts |= {f"{path}[{rows.start}:{rows.stop}]": rows for rows in bands}
    return parts


def _check_chunks(file: Hdf5File, dataset: Dataset) -> None:
    if not dataset.chunks:
        return
    size = math.prod(dataset.chunks) * dataset.id.dtype.itemsize
    if size > _LARGEST_CHUNK_BYTES:
        raise bad_content(
            file.location,
            f"{dataset.name!r} has chunks of {format_size(size)}, and the limit is {format_size(_LARGEST_CHUNK_BYTES)}",
            "Give it smaller ones with h5repack.",
        )


def attributes(file: Hdf5File, node: Node) -> dict[str, Any]:
    """A group's or dataset's attributes as plain values."""
    if not h5py.h5a.get_num_attrs(node.id):
        return {}
    with file.reading(node):
        return {_plain(name): _plain(value) for name, value in node.attrs.items()}


def metadata(file: Hdf5File, datasets: Mapping[str, Dataset], account: Account, target: str) -> dict[str, Any]:
    """Datasets that are no columns as plain values by path, each one accounted for."""
    values = {}
    for dataset in datasets.values():
        check_size(file, dataset)
    for path in fit_metadata({path: decoded_bytes(dataset) for path, dataset in datasets.items()}, account, target):
        with file.reading(datasets[path]):
            values[path] = _plain(datasets[path][()])
    return values


def member_attributes(file: Hdf5File, members: Mapping[str, Node], account: Account, target: str) -> dict[str, Any]:
    """The attributes of members by path, under `<path>@<name>`. Those of the path "" go by their names alone."""
    found = {}
    for path, node in members.items():
        for name, value in attributes(file, node).items():
            field = f"{path}@{name}"
            account.map(field, target)
            if path:
                found[field] = value
            else:
                found[name] = value
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, h5py.Empty):
        return None
    if isinstance(value, h5py.Reference):
        return str(value)
    if isinstance(value, str):  # h5py escapes bytes that are not UTF-8.
        return to_plain(value.encode(errors="surrogateescape"))
    if isinstance(value, np.ndarray | np.void) and value.dtype.hasobject:
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return to_plain(value)
