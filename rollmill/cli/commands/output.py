"""Printing reports, for people or as JSON."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO

from ...operators.strict_json import to_strict_json
from ...operators.units import printable

_NUMERIC = re.compile(r"-?[\d,.]+(e[-+]\d+)?( ?(%|[kMGT]?B))?")


def print_lines(lines: Iterable[str], file: TextIO | None = None) -> None:
    file = file or sys.stdout
    for line in lines:
        print(printable(line).encode(file.encoding, "backslashreplace").decode(file.encoding), file=file)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_lines([self.format(record)], sys.stderr)


@contextlib.contextmanager
def logging_to_stderr(is_wanted: bool) -> Iterator[None]:
    """Show rollmill's log, a line for each record."""
    logger, handler = logging.getLogger("rollmill"), _LogLines()
    level = logger.level
    if is_wanted:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def print_json(report: Mapping[str, Any]) -> None:
    print(to_strict_json(report))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], indent: str = "") -> Iterator[str]:
    """Aligned lines. Columns of numbers go to the right."""
    cells = [[f"{cell:,}" if type(cell) is int else printable(str(cell)) for cell in row] for row in rows]
    columns = list(zip(header, *cells, strict=True))
    widths = [max(map(len, column)) for column in columns]
    numeric = [all(_NUMERIC.fullmatch(cell) for cell in column[1:] if cell) for column in columns]
    for row in (header, *cells) if cells else ():
        aligned = (c.rjust(w) if right else c.ljust(w) for c, w, right in zip(row, widths, numeric, strict=True))
        yield indent + "  ".join(aligned).rstrip()


def type_text(column: Mapping[str, Any]) -> str:
    shape = column["shape"]
    return str(column["dtype"]) + ("[varies]" if shape is None else str(shape) if shape else "")
