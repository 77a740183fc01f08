"""`query`: SQL over the episodes and steps of a snapshot."""

import base64
import csv
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..operators.corpus.reading.selection import Selection
from ..operators.errors import ConflictError, UsageError
from ..operators.query import Database
from ..operators.storage import Location
from ..operators.training.samples import whole_number
from .options.looking import FILE_FORMATS, QueryOptions
from .runtime.job import job

# What a spreadsheet would run: one of these first, even after blanks. A number may have a sign.
_FORMULA = re.compile(r"[\t\r\n]|[\s\0]*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NUMBER = re.compile(r"[-+]((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|inf|nan)", re.ASCII)


def run_sql(selection: Selection, sql: str) -> pa.Table:
    with Database(selection) as database:
        schema, batches = database.run(sql)
        return pa.Table.from_batches(batches, schema)


@job(QueryOptions)
def query(options: QueryOptions) -> dict[str, Any]:
    """Run SQL over `episodes` and `steps`. The rows stream to `output`, or else come back in the report.

    `format` is csv, json, jsonl or parquet, by default after the name of `output`. Without `output` it may be `table`,
    which gives each value as text. `limit` is the most rows to give; `truncated` says whether there were more.
    """
    output, format, target = options.output, options.format, None
    if isinstance(output, str | os.PathLike):
        target = Location.parse(output, options.storage_options)
        format = format or PurePosixPath(target.name).suffix[1:].lower()
    allowed: tuple[str | None, ...] = FILE_FORMATS
    if output is None:
        allowed = (None, "table")
    if format not in allowed:
        expected = ", ".join(FILE_FORMATS)
        raise UsageError(f"Expected an output in one of {expected}, found {format!r}. Choose with --format.")
    if options.limit is not None:
        whole_number("limit", options.limit)
    if target and not options.overwrite and target.exists():
        raise ConflictError(f"{target} exists. Choose another name, or replace it with --overwrite.")

    selection = Selection.open(options.url, options=options.storage_options)
    report: dict[str, Any] = {"version": selection.index.snapshot.version, "count": 0, "truncated": False}
    with Database(selection) as database:
        schema, batches = database.run(options.sql, as_text=format in ("table", "csv"))
        batches = _limited(batches, options.limit, report)
        report["columns"] = schema.names
        if output is None:
            report["rows"] = [_plain(row) for batch in batches for row in batch.to_pylist()]
        elif isinstance(output, str | os.PathLike):
            assert target is not None
            target.remove_attempts()
            with target.writing() as path, path.open("wb") as file:
                _write(file, str(format), schema, batches)
            report["output"] = str(target)
        else:
            _write(output, str(format), schema, batches)
    return report


def _limited(batches: Iterator[pa.RecordBatch], limit: int | None, report: dict[str, Any]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        kept = batch if limit is None else batch[: limit - report["count"]]
        report["count"] += len(kept)
        yield kept
        if len(kept) < len(batch):
            report["truncated"] = True
            return


def _write(file: IO[bytes], format: str, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
    if format == "parquet":
        with pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for batch in batches:
                writer.write_batch(batch)
    elif format == "csv":
        file.write(_csv([schema.names]))
        for batch in batches:
            file.write(_csv(zip(*(column.to_pylist() for column in batch.columns), strict=True)))
    else:
        lines = (json.dumps(_plain(row)).encode() for batch in batches for row in batch.to_pylist())
        if format == "jsonl":
            for line in lines:
                file.write(line + b"\n")
        else:
            file.write(b"[")
            for number, line in enumerate(lines):
                file.write((b",\n" if number else b"\n") + line)
            file.write(b"\n]\n")


def _csv(rows: Any) -> bytes:
    lines: list[str] = []
    # With its own line ending, the writer also quotes a lone carriage return, which would start a new row.
    csv.writer(SimpleNamespace(write=lines.append)).writerows(map(_inert, row) for row in rows)
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines).encode()


def _inert(cell: str | None) -> str | None:
    """An apostrophe makes a spreadsheet show a cell as text."""
    if cell and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return "'" + cell
    return cell


def _plain(value: Any) -> Any:
    """As strict JSON, which has no NaN or infinity."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if hasattr(value, "as_integer_ratio"):  # DuckDB sums integers as decimals.
        return int(value) if value == int(value) else float(value)
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
