"""A query's rows as CSV, JSON or Parquet, written as they come."""

import csv
import re
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from ..strict_json import to_strict_json

# What a spreadsheet would run: one of these first, even after blanks. A number may have a sign.
_FORMULA = re.compile(r"[\t\r\n]|[\s\0]*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NUMBER = re.compile(r"[-+]((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|inf|nan)", re.ASCII)
# Besides the comma, a spreadsheet may start a new row or cell at any of these.
_SEPARATORS = "\r\n;\t"


def write_rows(file: IO[bytes], format: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    """For CSV, every column must be text."""
    if format == "parquet":
        with pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for batch in batches:
                writer.write_batch(batch)
    elif format == "csv":
        file.write(_csv([schema.names]))
        for batch in batches:
            columns = [column.to_pylist() for column in batch.columns]
            file.write(_csv(zip(*columns, strict=True)))
    elif format == "jsonl":
        for line in _json_rows(batches):
            file.write(line + b"\n")
    else:
        file.write(b"[")
        separator = b"\n"
        for line in _json_rows(batches):
            file.write(separator + line)
            separator = b",\n"
        file.write(b"\n]\n")


def _json_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    for batch in batches:
        for row in batch.to_pylist():
            yield to_strict_json(row).encode()


def _csv(rows: Iterable[Iterable[str | None]]) -> bytes:
    lines: list[str] = []
    # The writer quotes each cell that holds a character of its line ending.
    writer = csv.writer(SimpleNamespace(write=lines.append), lineterminator=_SEPARATORS)
    writer.writerows(map(_inert, row) for row in rows)
    return "".join(line.removesuffix(_SEPARATORS) + "\n" for line in lines).encode()


def _inert(cell: str | None) -> str | None:
    """An apostrophe makes a spreadsheet show a cell as text."""
    if cell and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return "'" + cell
    return cell
