"""A table gives the same values however it was saved, or an error that names the line."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollmill.errors import SourceError
from rollmill.operators.containers.tables import CsvTable, read_records
from rollmill.operators.storage import Location

CLEAN = {"t": [0.5, 1.25], "j": [1.125, -2.0], "task": ["pick, place", "café"]}


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Location.parse(tmp_path / name)


def typed(file):
    table = CsvTable.read(file)
    return {name: table.typed(name).to_pylist() for name in table.cells}


@pytest.mark.parametrize(
    "content",
    [
        't,j,task\n0.5,1.125,"pick, place"\n1.25,-2,café\n',
        "\ufeffRun 7;;\r\n;;\r\nt;j;task\r\n0,5;1,125;pick, place\r\n;;\r\n1,25;-2;café\r\n;;\r\n",
        "sep=;\nt;j;task;\n0,5;1,125;pick, place;\n1,25;−2;café;\n",
        'Exported,today\nt, j, task\n"0,5", "1,125", "pick, place"\n"1,25", -2, café',
        "t\tj\ttask\n.5\t1.125\tpick, place\n1.25\t-2e0\tcafé\n".encode("utf-16"),
    ],
)
def test_a_spreadsheet_gives_the_values_of_a_clean_file(tmp_path, content):
    assert typed(saved(tmp_path, "a.csv", content)) == CLEAN


def test_columns_without_a_header_go_by_number_and_large_whole_numbers_stay_exact(tmp_path):
    file = saved(tmp_path, "a.txt", "1700000000000000001 2.5\n1700000000000000002 3.5\n")
    assert typed(file) == {"0": [1700000000000000001, 1700000000000000002], "1": [2.5, 3.5]}


@pytest.mark.parametrize(
    ("content", "column", "values"),
    [
        ("0,1,2.5\n1,2,3.5\n", "2", [2.5, 3.5]),
        ("0,1,2\n4,5,6\n", "2", [6]),
        (",x\n0,5.5\n1,7.5\n", "x", [5.5, 7.5]),
        (",0,1\n0,5.5,6.5\n1,7.5,8.5\n", "0", [5.5, 7.5]),
        (",0\n0,5.5\n1,7.5\n", "0", [5.5, 7.5]),
        ("2024-01-01T00:00:00,1.5\n2024-01-01T00:00:01,2.5\n", "1", [1.5, 2.5]),
        ("Operator;Ann;\nRobot;5;\n;;\nt;x;y\n0;1,5;2\n", "x", [1.5]),
        ("grip\n0,5\n0,75\n1\n", "grip", [0.5, 0.75, 1]),
    ],
)
def test_a_header_is_told_from_a_first_row(tmp_path, content, column, values):
    assert typed(saved(tmp_path, "a.csv", content))[column] == values


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n0,5;1.234\n0,25;2\n", "line 2, column 'b': '1.234' has a '.' that may mark decimals or thousands"),
        ('a,b\n0.5,2\n1,"1,234"\n', "line 3, column 'b': '1,234' has a ','"),
        ("a,b\n1,2\n\n3,4\nTotal,6\n", "line 5, column 'a': 'Total' is no number"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "line 4 has 3 cells, and the header has 2"),
        ("a,a\n1,2\n", "line 1 names 2 columns 'a'"),
        ('a,b\n1,"2\n3,4\n', "line 2 is not valid CSV"),
        ("a,b\n1,café\n".encode("cp1252"), "Line 2 of .* not UTF-8"),
    ],
)
def test_what_could_be_misread_is_refused_by_line(tmp_path, content, message):
    with pytest.raises(SourceError, match=message):
        typed(saved(tmp_path, "a.csv", content))


def test_records_come_from_a_table_of_any_kind(tmp_path):
    rows = [{"id": "007", "note": "x"}, {"id": "8", "note": None}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    files = [
        Location.parse(tmp_path / "a.parquet"),
        saved(tmp_path, "a.json", '\ufeff[{"id": "007", "note": "x"}, {"id": "8", "note": null}]'),
        saved(tmp_path, "a.jsonl", '{"id": "007", "note": "x"}\n\n{"id": "8", "note": null}\n'),
        saved(tmp_path, "a.csv", "id,note\n007,x\n\n8,\n"),
    ]
    for file in files:
        assert [row for _, row in read_records(file)] == rows
    assert [place for place, _ in read_records(files[-1])] == ["line 2", "line 4"]
