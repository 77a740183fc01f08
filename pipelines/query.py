"""`query`: SQL over the episodes and steps of a snapshot."""

import os
from collections.abc import Iterator
from pathlib import PurePosixPath

import pyarrow as pa

from ..operators.corpus.reading.selection import Selection
from ..operators.errors import ConflictError, UsageError
from ..operators.options import whole_number
from ..operators.query.database import Database
from ..operators.query.files import write_rows
from ..operators.storage import Location
from ..operators.strict_json import strict_value
from .options.looking import FILE_FORMATS, QueryOptions
from .reports.looking import QueryReport
from .runtime.job import job


def run_sql(selection: Selection, sql: str) -> pa.Table:
    with Database(selection) as database:
        schema, batches = database.run(sql)
        return pa.Table.from_batches(batches, schema)


@job(QueryOptions)
def query(options: QueryOptions) -> QueryReport:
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
    with Database(selection) as database:
        schema, batches = database.run(options.sql, as_text=format in ("table", "csv"))
        report: QueryReport = {
            "status": "done",
            "version": selection.index.snapshot.version,
            "count": 0,
            "truncated": False,
            "columns": schema.names,
        }
        batches = _limited(batches, options.limit, report)
        if output is None:
            report["rows"] = [strict_value(row) for batch in batches for row in batch.to_pylist()]
        elif isinstance(output, str | os.PathLike):
            assert target is not None
            target.remove_attempts()
            with target.writing() as path, path.open("wb") as file:
                write_rows(file, str(format), schema, batches)
            report["output"] = str(target)
        else:
            write_rows(output, str(format), schema, batches)
    return report


def _limited(batches: Iterator[pa.RecordBatch], limit: int | None, report: QueryReport) -> Iterator[pa.RecordBatch]:
    """The first `limit` rows, which are counted in the report as they pass."""
    for batch in batches:
        kept = batch
        if limit is not None:
            kept = batch[: limit - report["count"]]
        report["count"] += len(kept)
        yield kept
        if len(kept) < len(batch):
            report["truncated"] = True
            return
