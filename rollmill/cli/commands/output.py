"""Printing reports, for people or as JSON."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TextIO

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


def print_json(report: Mapping[str, object]) -> None:
    print(to_strict_json(report))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> Iterator[str]:
    """Aligned lines, or none without rows. Columns of numbers go to the right."""
    cells = [[_cell_text(cell) for cell in row] for row in rows]
    if not cells:
        return
    columns = [_aligned(column) for column in zip(header, *cells, strict=True)]
    for row in zip(*columns, strict=True):
        yield indent + "  ".join(row).rstrip()


def _cell_text(cell: object) -> str:
    if type(cell) is int:
        return f"{cell:,}"
    return printable(str(cell))


def _aligned(column: Sequence[str]) -> list[str]:
    """A heading and its cells, padded to one width."""
    width = max(map(len, column))
    if all(_NUMERIC.fullmatch(cell) for cell in column[1:] if cell):
        return [cell.rjust(width) for cell in column]
    return [cell.ljust(width) for cell in column]
