"""Small tables as whole Parquet files in memory."""

from __future__ import annotations

from collections.abc import Container

import pyarrow as pa
import pyarrow.parquet as pq


def to_parquet(rows: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(rows, sink, compression="zstd", write_statistics=False, store_schema=False, use_dictionary=False)
    return bytes(sink.getvalue())


def from_parquet(data: bytes, columns: Container[str] | None = None) -> pa.Table:
    """The whole table, or those of `columns` that it has."""
    file = pq.ParquetFile(pa.BufferReader(data))
    if columns is None:
        return file.read(use_threads=False).combine_chunks()
    return file.read([name for name in file.schema_arrow.names if name in columns], use_threads=False).combine_chunks()
