"""Tables as people save them: CSV from a script or a spreadsheet, JSON, JSON Lines and Parquet."""

from __future__ import annotations

import csv
import io
import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..errors import SourceError, bad_content, bad_source
from ..storage import Location
from .documents import read_json, read_text
from .parquet.arrow import open_parquet, reading

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".pq")
# What people write for an episode's success, in lower case.
SUCCESS_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "t", "1", "1.0", "success"), True),
    **dict.fromkeys(("false", "no", "n", "f", "0", "0.0", "failure", "fail"), False),
}

_Line: TypeAlias = tuple[int, list[str]]  # Its number in the file, and its cells.
_Rows: TypeAlias = tuple[Sequence[int], list[list[pa.Array]]]  # Each one's line, and each column's blocks.

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_DELIMITERS = "\t;,|"  # Of two that fit equally well the first wins, since a comma may be a decimal one.
_LINES_TO_JUDGE_BY = 50
_LINES_AT_ONCE = 10_000
_NUMBER = r"(?i)^[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
_MEANT_AS_NUMBER = r"(?i)^([-+−(]?[\d.,'’ \x{a0}\x{202f}]*\d[.,]?(e[-+]?\d+)?\)?|[-+]?(nan|inf))$"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_MOMENT = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d"
_TRUE, _FALSE = ("true", "yes"), ("false", "no")


def suffix_of(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def read_records(file: Location) -> list[tuple[str, dict[str, Any]]]:
    """Each row of a table of any kind, after its place for messages, such as "line 7".

    The cells of a CSV file are text as it was typed, and None where they are empty.
    """
    suffix = suffix_of(file.name)
    if suffix in PARQUET_SUFFIXES:
        parquet = open_parquet(file)
        try:
            with reading(file):
                rows = parquet.read().to_pylist()
        finally:
            parquet.close(force=True)
    elif suffix in JSON_SUFFIXES:
        rows = _json_rows(file)
    else:
        table = CsvTable.read(file)
        places = (f"line {line}" for line in table.lines)
        return list(zip(places, pa.table(table.cells).to_pylist(), strict=True))
    return [(f"record {number}", row) for number, row in enumerate(rows, 1)]


def _json_rows(file: Location) -> list[dict[str, Any]]:
    document = read_json(file)
    if isinstance(document, dict):
        members = list(document.values())
        if len(members) == 1 and isinstance(members[0], list):  # As in {"rows": [...]}.
            document = members[0]
        else:
            document = [document]
    if not isinstance(document, list) or not all(isinstance(row, dict) for row in document):
        raise bad_source(file, f"should hold a list of objects, one a row; found {document!r:.60}", "Correct it.")
    return document


@dataclass(frozen=True)
class CsvTable:
    """Delimited text. Lines above the header, empty rows and the space around a cell are left out.

    The columns of a file without a header are named 0, 1, and so on.
    """

    file: Location
    cells: dict[str, pa.Array]  # Text, which is null where a cell is empty.
    lines: Sequence[int]  # Each row's line in the file.
    delimiter: str

    @classmethod
    def read(cls, file: Location) -> CsvTable:
        if suffix_of(file.name) in _WORKBOOK_SUFFIXES:
            raise bad_source(file, "is a spreadsheet's own kind of file", "Save it as CSV.")
        text = read_text(file, "text")
        delimiters = _DELIMITERS
        if suffix_of(file.name) == ".txt":  # As NumPy's `savetxt` writes it.
            delimiters += " "
        delimiter = max(delimiters, key=lambda each: _fit(text, each))
        lines = _lines(file, text, delimiter)
        top = list(itertools.islice(lines, _LINES_TO_JUDGE_BY))
        if not top:
            raise bad_source(file, "is empty", "Save it again.")
        names, first_row = _header(file, top)
        found = None
        if len(top) == _LINES_TO_JUDGE_BY > first_row:
            found = _regular_rows(text, delimiter, top[first_row][0], len(names))
        numbers, blocks = found or _any_rows(file, itertools.chain(top[first_row:], lines), len(names))
        columns = {}
        for place, (name, block) in enumerate(zip(names, blocks, strict=True)):
            column = pa.chunked_array(block, pa.string()).combine_chunks()
            if name or column.null_count < len(column):
                if not name and str(place) in names:
                    name = f"unnamed_{place}"
                columns[name or str(place)] = column
        return cls(file, columns, numbers, delimiter)

    def typed(self, name: str) -> pa.Array:
        """A column as what it spells: numbers, true and false, dates with times, or else text.

        Whole numbers are int64. One cell that is no number among many that are is an error, not a column of text.
        """
        cells = self.cells[name]
        present = cells.drop_null()
        words = pc.utf8_lower(cells)
        if len(present) and _all(pc.is_in(words.drop_null(), pa.array(_TRUE + _FALSE))):
            return pc.if_else(cells.is_valid(), pc.is_in(words, pa.array(_TRUE)), None)
        if 2 * pc.match_substring_regex(present, _MEANT_AS_NUMBER).true_count >= len(present):
            return self._numbers(name)
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                return cells.cast(pa.timestamp("ns", zone))
        return cells

    def _numbers(self, name: str) -> pa.Array:
        cells = pc.replace_substring(self.cells[name], "−", "-")
        is_number = pc.match_substring_regex(cells, _NUMBER)
        if not _all(is_number):
            advice = "Write numbers plainly, with no unit or thousands separator, and leave a missing one empty."
            raise self._refusal(name, pc.invert(is_number), "is no number, unlike most in its column", advice)
        for mark in {",", "."} - self._decimal_marks:
            has_mark = pc.match_substring(cells, mark)
            if has_mark.true_count:
                advice = "Save the file with one decimal mark, and no thousands separators."
                raise self._refusal(name, has_mark, f"has a {mark!r} that may mark decimals or thousands", advice)
        cells = pc.utf8_ltrim(pc.replace_substring(cells, ",", "."), "+")
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.int64())
        return cells.cast(pa.float64())

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The marks that some number shows to be decimal. Without such a number, the delimiter tells."""
        marks = set()
        for cells in self.cells.values():
            is_clear = pc.and_not(pc.match_substring_regex(cells, _NUMBER), pc.match_substring_regex(cells, _THOUSANDS))
            marks |= {mark for mark in ",." if pc.match_substring(cells.filter(is_clear), mark).true_count}
        if marks:
            return marks
        if self.delimiter == ";":
            return {","}
        return {"."}

    def _refusal(self, name: str, is_wrong: pa.Array, fault: str, advice: str) -> SourceError:
        row = pc.index(is_wrong, True).as_py()
        cell = self.cells[name][row].as_py()
        return bad_content(self.file, f"line {self.lines[row]}, column {name!r}: {cell!r:.60} {fault}", advice)


def _all(flags: pa.Array) -> bool:
    return not flags.false_count


def _trimmed(cells: pa.Array) -> pa.Array:
    text = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.equal(text, ""), None, text)


def _lines(file: Location, text: str, delimiter: str) -> Iterator[_Line]:
    """The lines that hold anything."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise bad_content(file, f"line {start} is not valid CSV ({error})", "Check its quotes.") from None


def _any_rows(file: Location, rows: Iterator[_Line], width: int) -> _Rows:
    numbers: list[int] = []
    blocks: list[list[pa.Array]] = [[] for _ in range(width)]
    while batch := list(itertools.islice(rows, _LINES_AT_ONCE)):
        numbers += [number for number, _ in batch]
        even = [_as_wide_as(file, line, width) for line in batch]
        for block, cells in zip(blocks, zip(*even, strict=True), strict=True):
            block.append(_trimmed(pa.array(cells, pa.string())))
    return numbers, blocks


def _regular_rows(text: str, delimiter: str, first_line: int, width: int) -> _Rows | None:
    """The same by Arrow's reader, if each row is one line of that many cells and has no stray quote. Else None."""
    body = text.replace("\r\n", "\n").split("\n", first_line - 1)[-1].rstrip("\n")
    if delimiter == " " or text.count("\r") != text.count("\r\n"):
        return None
    if '"' in body:
        cell = rf'([^"\n{delimiter}]*|"([^"\n]|"")*")'
        if not pc.match_substring_regex(pa.scalar(body), rf"^{cell}([\n{delimiter}]{cell})*$").as_py():
            return None
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(body.encode()),
            pyarrow.csv.ReadOptions(use_threads=False, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    columns = [_trimmed(column.combine_chunks()) for column in table.columns]
    if reduce(pc.and_, map(pc.is_null, columns)).true_count:
        return None
    return range(first_line, first_line + len(table)), [[column] for column in columns]


def _fit(text: str, delimiter: str) -> int:
    """How many of the first lines a delimiter cuts into one number of cells, other than one."""
    lines = (cells for cells in csv.reader(io.StringIO(text[: 2**17], newline=""), delimiter=delimiter) if cells)
    widths = Counter(map(len, itertools.islice(lines, _LINES_TO_JUDGE_BY)))
    single = widths.pop(1, 0)
    most = max(widths.values(), default=0)
    name, *below = text[: 2**12].splitlines()[:_LINES_TO_JUDGE_BY] or [""]
    if name.isidentifier() and all(re.match(_NUMBER, line) for line in below if line):  # As in "grip", then "0,5".
        return 0
    if single > 2 * most + 2:  # A file of one column, with a delimiter in a few of its cells.
        return 0
    return most


def _header(file: Location, top: list[_Line]) -> tuple[list[str], int]:
    """The columns' names, and the place of the first row. A title fills fewer cells than the rows do."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in top]
    # Pandas leaves the name of its index empty, so a header may be one short.
    least = min(max(filled), max(2, max(filled) - 1))
    widths = Counter(len(cells) for _, cells in top)
    width = max(widths, key=lambda each: (widths[each], each))
    fitting = [place for place, (_, cells) in enumerate(top) if filled[place] >= least and len(cells) >= width - 1]
    place = min(fitting, default=0)
    if width == len(top[0][1]) == 2 and not top[0][1][0]:
        place = 0
    fuller = [later for later in fitting if filled[later] > filled[place]]
    for later in fuller[:1]:  # Titles such as "Exported,today" fill two cells of three.
        if top[place][1][0].strip() and not _has_numbers([top[later]]) and _has_numbers(top[later + 1 :]):
            place = later
    number, cells = top[place]
    if _is_data(cells):
        return [str(column) for column in range(len(cells))], place
    names = [cell.strip() for cell in cells]
    names[0] = names[0].removeprefix("# ")
    for name, count in Counter(filter(None, names)).most_common(1):
        if count > 1:
            raise bad_content(file, f"line {number} names {count} columns {name!r}", "Give each a name of its own.")
    return names, place + 1


def _is_data(cells: list[str]) -> bool:
    """Whether a first line holds values. Pandas names columns 0, 1, 2 and so on, after an empty cell for its index."""
    words = [cell.strip() for cell in cells if cell.strip()]
    if (len(words) > 1 or not cells[0]) and words == [str(number) for number in range(len(words))]:
        return False
    return all(re.match(_NUMBER, word) or re.match(_MOMENT, word) for word in words)


def _has_numbers(lines: list[_Line]) -> bool:
    return any(re.match(_NUMBER, cell.strip()) for _, cells in lines for cell in cells)


def _as_wide_as(file: Location, line: _Line, width: int) -> list[str]:
    """Spreadsheets add empty cells at the end of a row, or leave them out."""
    number, cells = line
    if len(cells) == width:
        return cells
    if "".join(cells[width:]).strip():
        raise bad_content(
            file,
            f"line {number} has {len(cells)} cells, and the header has {width}",
            "Put quotes around a cell that holds the delimiter.",
        )
    return cells[:width] + [""] * (width - len(cells))
