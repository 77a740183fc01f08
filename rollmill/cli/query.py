"""The `query` command."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import IO, Annotated, Any, Literal, cast

from typer import Argument, Context, Option

import rollmill

from ..operators.errors import UsageError
from ..operators.units import counted
from . import options as opt
from .app import Report, command
from .output import print_lines, table

_TABLE_ROWS = 50
_CELL_WIDTH = 60


def render(report: Report) -> Iterator[str]:
    if "output" in report:
        yield f"Wrote {counted(report['count'], 'row')} to {report['output']}."
    elif "rows" in report:
        rows = [[_shortened(value, len(row)) for value in row.values()] for row in report["rows"]]
        yield from table(report["columns"], rows) if rows else ["No rows."]
        if report["truncated"]:
            yield f"These are the first {report['count']:,} rows. Raise --limit, or use --format csv for all."


def _shortened(text: str | None, columns: int) -> str:
    return text[: _CELL_WIDTH - 1] + "…" if text and columns > 1 and len(text) > _CELL_WIDTH else text or ""


@command(render, 'query my-corpus "SELECT dataset, count(*), avg(total_reward) FROM episodes GROUP BY ALL"')
def query(
    context: Context,
    corpus: opt.Snapshot,
    sql: Annotated[str, Argument(metavar="SQL", help="A DuckDB query over the tables episodes and steps.")],
    format: Annotated[
        Literal["table", "csv", "json", "jsonl", "parquet"] | None,
        Option(help="By default a table, or what the name of the output file says."),
    ] = None,
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="Write here: a path or URL.")] = None,
    limit: Annotated[
        int | None, Option(metavar="N", min=1, help=f"The most rows to give; a table has {_TABLE_ROWS} by default.")
    ] = None,
    overwrite: opt.Overwrite = False,
    storage_option: opt.StorageOption = None,
) -> Report:
    """Run SQL over the episodes and steps of a corpus. "DESCRIBE steps" lists the columns."""
    options: dict[str, Any] = {"limit": limit, "storage_options": opt.key_values(storage_option)}
    if output:
        return rollmill.query(corpus, sql, output=output, format=format, overwrite=overwrite, **options)
    if context.params["as_json"]:
        if format not in (None, "json"):
            raise UsageError(f"--json and --format {format} would both print the rows. Drop one, or add --output.")
        return rollmill.query(corpus, sql, **options)
    if format in (None, "table"):
        options["limit"] = limit or _TABLE_ROWS
        return rollmill.query(corpus, sql, format="table", **options)
    with contextlib.suppress(BrokenPipeError), _standard_output(format) as stream:
        return rollmill.query(corpus, sql, output=stream, format=format, **options)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # The reader, such as `head`, has had enough.
    return {}


@contextlib.contextmanager
def _standard_output(format: str) -> Iterator[IO[bytes]]:
    """A pipe gets the exact bytes. A terminal gets text that cannot steer it."""
    stdout = sys.__stdout__
    assert stdout is not None
    if not stdout.isatty():
        yield cast(IO[bytes], stdout.buffer)
        stdout.flush()
    elif format == "parquet":
        raise UsageError("Parquet is not text. Name a file with --output, or redirect the output.")
    else:
        yield _Terminal()


class _Terminal(io.BytesIO):
    _unfinished = b""

    def write(self, data: Any) -> int:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        print_lines(map(bytes.decode, lines), sys.__stdout__)
        return len(data)
