"""The Parquet encodings that a column of `steps.parquet` may have in place of the plain one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...model.schema import TEXT, ColumnType

_DICTIONARY = "dictionary"
_PARQUET_NAMES = {"plain": "PLAIN", "split": "BYTE_STREAM_SPLIT", "delta": "DELTA_BINARY_PACKED"}
_LEVEL = 9  # Of zstd, for a column whose encoding was chosen.


def encodings_for(type: ColumnType) -> tuple[str, ...]:
    """Only those that DuckDB reads too."""
    if type.shape is None:
        return ()
    if type.dtype in ("float32", "float64"):
        return "plain", _DICTIONARY, "split"
    if type.numpy_dtype.kind in "iu":
        return "plain", _DICTIONARY, "delta"
    return ()


def writer_options(types: Mapping[str, ColumnType], encodings: Mapping[str, str]) -> dict[str, Any]:
    """For a `ParquetWriter`. It knows columns by dotted paths, so one whose path is another's name stays plain."""
    by_path = {}
    for name, encoding in encodings.items():
        path = name
        if types[name].shape:
            path += ".list.element"
        if not any(other != name and (path == other or path.startswith(f"{other}.")) for other in types):
            by_path[path] = encoding
    texts = [name for name, type in types.items() if type.dtype == TEXT]
    return {
        "compression": "zstd",
        "compression_level": dict.fromkeys(by_path, _LEVEL) or None,
        "use_dictionary": texts + [path for path, encoding in by_path.items() if encoding == _DICTIONARY],
        "column_encoding": {path: _PARQUET_NAMES[each] for path, each in by_path.items() if each != _DICTIONARY},
    }
