"""Arrow and Parquet, as several formats use them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ...errors import EpisodeError, bad_source, describe
from ...model.columns import Array, Values
from ...model.rows import with_gaps
from ...model.schema import MAX_NESTING, refuse_trailing_nul
from ...storage import FileInfo, Location, open_file
from ...storage.lfs import refuse_lfs_pointer

ArrowArray: TypeAlias = pa.Array | pa.ChunkedArray
_BLOCK_BYTES = 16 * 2**10  # Parquet asks for whole column chunks, so larger blocks would only fetch what is not used.


def open_parquet(location: Location, info: FileInfo | None = None) -> Any:
    """A `pyarrow.parquet.ParquetFile`, which the caller closes with `close(force=True)`."""
    import pyarrow.parquet as pq

    file = open_file(location, _BLOCK_BYTES, info)
    try:
        return pq.ParquetFile(file, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        with file:
            file.seek(0)
            head = file.read(64)
        refuse_lfs_pointer(location, head)
        if b"PAR1".startswith(head[:4]):
            raise bad_source(
                location,
                "is a Parquet file without a readable footer: it is cut short, or its writer was stopped before it "
                "closed the file",
                "Restore the file, or skip its episodes.",
            ) from error
        raise bad_source(location, f"is not a Parquet file: it starts with {head[:8]!r}", "Restore it.") from error


@contextmanager
def reading(location: Location) -> Iterator[None]:
    """Name the file in whatever Arrow raises."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise bad_source(location, f"is damaged ({describe(error)})", "Restore the file.") from error


def leaves(name: str, array: ArrowArray, separator: str = "/", depth: int = 0) -> Iterator[tuple[str, pa.Array]]:
    """The members of nested structs, by path. Where a struct is null, so are its members."""
    if depth > MAX_NESTING:
        raise EpisodeError(f"{name!r} is nested more than {MAX_NESTING} levels deep. Flatten it.")
    array = _plain(array)
    if not pa.types.is_struct(array.type):
        yield name, array
        return
    for field, member in zip(array.type, array.flatten(), strict=True):
        yield from leaves(f"{name}{separator}{field.name}", member, separator, depth + 1)


def to_numpy(array: ArrowArray) -> Values:
    """Rows of numbers, text or bytes, or of lists of them. Null rows are gaps; lists of unequal length give a list."""
    array = _plain(array)
    present = array.drop_null() if array.null_count else array
    stacked = _stack(present)
    if stacked is None:
        return [_one_row(array.slice(row, 1)) if array[row].is_valid else None for row in range(len(array))]
    if present is array:
        return stacked
    return with_gaps(stacked, array.is_valid().to_numpy(zero_copy_only=False))


def binary_rows(array: ArrowArray) -> Sequence[memoryview | None]:
    """The values of a binary array, without copying them."""
    return [memoryview(item.as_buffer()).cast("B") if item.is_valid else None for item in _plain(array)]


def is_list(type: pa.DataType) -> bool:
    return bool(pa.types.is_list(type) or pa.types.is_large_list(type) or pa.types.is_fixed_size_list(type))


def is_binary(type: pa.DataType) -> bool:
    return type in (pa.binary(), pa.large_binary(), pa.binary_view()) or bool(pa.types.is_fixed_size_binary(type))


def _plain(array: ArrowArray) -> pa.Array:
    """One array, without extension types or a dictionary."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _one_row(array: pa.Array) -> Array:
    if (stacked := _stack(array)) is None:
        raise EpisodeError("A row holds lists of unequal length. Pad them, or drop the column.")
    row: Array = stacked[0]
    return row


def _stack(array: pa.Array) -> Array | None:
    """An array without null rows as one block, or None if its lists are of unequal length."""
    shape = [len(array)]
    while is_list(array.type):
        if pa.types.is_fixed_size_list(array.type):
            shape.append(array.type.list_size)
        else:
            lengths = np.diff(array.offsets.to_numpy())
            if (lengths != lengths[:1]).any():
                return None
            shape.append(int(lengths[0]) if len(lengths) else 0)
        array = _plain(array.flatten())
        if array.null_count:
            raise EpisodeError("A list holds a null, which an array cannot. Fill it, or drop the column.")
    return _scalars(array).reshape(shape)


def _scalars(array: pa.Array) -> Array:
    type = array.type
    if type in (pa.string(), pa.large_string(), pa.string_view()):
        texts = array.to_pylist()
        refuse_trailing_nul(texts)
        return np.array(texts, dtype=str)
    if is_binary(type):
        return np.array(array.to_pylist(), dtype=object)
    if pa.types.is_null(type):
        return np.empty(0)
    if pa.types.is_nested(type) or pa.types.is_decimal(type) or pa.types.is_time(type):
        raise EpisodeError(f"Expected numbers, text, bytes or lists of them, found {type}. Drop the column.")
    values: Array = array.to_numpy(zero_copy_only=False)
    return values
