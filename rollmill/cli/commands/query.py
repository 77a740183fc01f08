"""The `query` command."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import IO, Any, cast

import rollmill

from ...operators.errors import UsageError
from ...operators.units import counted
from ...pipelines.options.looking import TABLE_ROWS, QueryOptions
from ...pipelines.reports.looking import QueryReport
from .declaration import add_command
from .output import print_lines, table

_CELL_WIDTH = 60


def render(report: QueryReport) -> Iterator[str]:
    if "output" in report:
        yield f"Wrote {counted(report['count'], 'row')} to {report['output']}."
    elif "rows" in report:
        rows = [[_shortened(value, len(row)) for value in row.values()] for row in report["rows"]]
        yield from table(report["columns"], rows)
        if not rows:
            yield "No rows."
        if report["truncated"]:
            yield f"These are the first {report['count']:,} rows. Raise --limit, or use --format csv for all."


def _shortened(value: object, columns: int) -> str:
    """A cell's text. The command asks for text, but a step of a job file has the values themselves."""
    if value is None:
        return ""
    text = str(value)
    if columns > 1 and len(text) > _CELL_WIDTH:
        return text[: _CELL_WIDTH - 1] + "…"
    return text


def _query(as_json: bool, format: str | None = None, **keywords: Any) -> QueryReport:
    """Without a file to write, the rows go to the standard output."""
    if keywords.get("output"):
        return rollmill.query(format=format, **keywords)
    keywords.pop("output", None)
    if as_json:
        if format not in (None, "json"):
            raise UsageError(f"--json and --format {format} would both print the rows. Drop one, or add --output.")
        return rollmill.query(**keywords)
    if format is None or format == "table":
        keywords.setdefault("limit", TABLE_ROWS)
        return rollmill.query(format="table", **keywords)
    with contextlib.suppress(BrokenPipeError), _standard_output(format) as stream:
        return rollmill.query(output=stream, format=format, **keywords)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # The reader, such as `head`, has had enough.
    sys.exit(0)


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
    """Prints what is written to it, line by line and without control characters."""

    _unfinished = b""

    def write(self, data: Any) -> int:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        print_lines(map(bytes.decode, lines), sys.__stdout__)
        return len(data)


_EXAMPLE = 'query my-corpus "SELECT dataset, count(*), avg(total_reward) FROM episodes GROUP BY ALL"'
add_command("query", QueryOptions, render, _EXAMPLE, _query)
