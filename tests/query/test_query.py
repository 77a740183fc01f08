import csv
import io
import json
import os
import pty
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import cli
from support.episodes import make_episode, write_corpus

import rollmill
from rollmill.errors import ConflictError, CorpusError, UsageError


def rows(corpus, sql):
    return [tuple(row.values()) for row in corpus.sql(sql).to_pylist()]


def write(url, name, *episodes, **options):
    with rollmill.Writer(url, name=name, **options) as writer:
        for number, columns in enumerate(episodes):
            writer.add(columns, key=str(number))
    return rollmill.open(url)


def test_steps_has_one_row_per_action_with_the_stored_values(any_url):
    corpus = write_corpus(any_url, picture=16, row_group_size=4)
    steps = corpus.sql("SELECT * FROM steps")
    assert isinstance(steps, pa.Table)
    assert set(steps.column_names) == {
        *("episode", "dataset", "step", "observation/state", "action", "reward", "terminated", "truncated")
    }
    assert steps["episode"].to_pylist() == [episode.id for episode in corpus for _ in range(5)]
    assert steps["step"].to_pylist() == list(range(5)) * 4
    for name in ("observation/state", "action", "reward", "terminated"):
        assert steps[name].to_pylist() == np.concatenate([episode[name][:5] for episode in corpus]).tolist()


@pytest.mark.slow
def test_only_live_episodes_of_the_snapshot_and_the_view_are_seen(url):
    before = write_corpus(url)
    rollmill.delete(url, "seed = 1")
    totals = "SELECT seed, sum(reward) FROM episodes JOIN steps ON episode = id GROUP BY seed ORDER BY seed"
    assert rows(before, totals) == [(0, 0), (1, 5), (2, 10), (3, 15)]
    assert rows(rollmill.open(url), totals) == [(0, 0), (2, 10), (3, 15)]
    assert rows(before[[3, 1]], "SELECT episode FROM steps WHERE step = 0") == [("demo/e3",), ("demo/e1",)]
    assert rows(before[:0], "SELECT count(*) FROM steps") == [(0,)]


def test_datasets_with_other_columns_and_types_share_one_table(url):
    write(url, "a", {"action": np.array([1, 2]), "info/x": [None, 7], "step": np.float16([1, 2])}, {"action": []})
    corpus = write(url, "b", {"action": [[0.5, 1.5]], "info/x": ["hi"], "info/cloud": [np.ones((2, 1))]})
    assert rows(corpus, 'SELECT action, "info/x", "info/cloud", step_, step FROM steps') == [
        ([1.0], None, None, 1.0, 0),
        ([2.0], "7", None, 2.0, 1),
        ([0.5, 1.5], "hi", [1.0, 1.0], None, 0),
    ]


def test_large_tensors_and_rows_that_vary_are_flat_lists(url):
    tensor = np.arange(3 * 2000.0).reshape(3, 2000)
    corpus = write(url, "a", {"action": [0, 1, 2], "info/big": tensor, "info/hits": [[1], None, [2, 3]]})
    found = rows(corpus, 'SELECT "info/big"[2000], "info/hits" FROM steps')
    assert found == [(1999, [1]), (3999, None), (5999, [2, 3])]


@pytest.mark.slow
def test_conditions_agree_with_duckdb_on_a_plain_table(url):
    corpus = write(url, "a", {"reward": [np.nan, 1, 3], "info/a.b": ["x", None, "y"], "action": [4, 5, 6]})
    for condition in ("reward > 2", "\"info/a.b\" = 'y'", '"info/a.b" IS NULL', "action IN (4, 6) AND step > 0"):
        plain = f"WITH t AS MATERIALIZED (SELECT * FROM steps LIMIT 99) SELECT step FROM t WHERE {condition}"
        assert rows(corpus, f"SELECT step FROM steps WHERE {condition}") == rows(corpus, plain) != []


@pytest.mark.slow
def test_a_query_reads_only_the_columns_and_episodes_that_it_uses(url, tmp_path):
    write(url, "whole", {"reward": [1.0, 2.0], "info/big": np.zeros((2, 2000))})
    for file in tmp_path.glob("corpus/shards/*/arrays.zarr/**/c.*"):
        file.unlink()
    kept = set(tmp_path.glob("corpus/shards/*/steps.parquet"))
    write(url, "gone", {"reward": [5.0]})
    (gone,) = set(tmp_path.glob("corpus/shards/*/steps.parquet")) - kept
    gone.unlink()

    corpus = rollmill.open(url)
    assert rows(corpus, "SELECT sum(reward) FROM steps WHERE episode = 'whole/0'") == [(3,)]
    assert rows(corpus, "SELECT count(*) FROM steps") == [(3,)]
    for sql in ("SELECT sum(reward) FROM steps", "SELECT \"info/big\" FROM steps WHERE dataset = 'whole'"):
        with pytest.raises(CorpusError, match="is missing"):
            corpus.sql(sql)


@pytest.mark.slow
def test_steps_stream_in_bounded_memory(url, monkeypatch):
    from rollmill.operators.query import tables

    corpus = write(url, "long", {"info/big": np.zeros((12_000, 1000))})  # 96 MB
    cast, held, before = tables._cast, [], pa.total_allocated_bytes()
    monkeypatch.setattr(tables, "_cast", lambda *a: (held.append(pa.total_allocated_bytes() - before), cast(*a))[1])
    assert rows(corpus, 'SELECT sum(len("info/big")) FROM steps') == [(12_000_000,)]
    assert len(held) > 10
    assert max(held) < 48e6


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM read_text('{file}')",
        "COPY episodes TO '{file}'",
        "SET enable_external_access = true",
        "SELECT rewrd FROM steps",
        "SELECT CAST(episode AS INT) FROM steps",
        " ",
    ],
)
def test_bad_queries_and_file_access_are_refused(url, tmp_path, sql):
    (file := tmp_path / "note.csv").write_text("mine")
    with pytest.raises(UsageError, match="query"):
        write_corpus(url).sql(sql.format(file=file))
    assert file.read_text() == "mine"


@pytest.mark.slow
def test_each_file_format_holds_the_rows(url, tmp_path):
    write(url, "a", {"action": [[0.5, 2.0]], "info/text": ['é, "x"\ny'], "reward": [np.nan]})
    sql = 'SELECT action, "info/text" AS t, reward, sum(step) OVER () AS t FROM steps'
    for suffix in ("csv", "json", "jsonl", "parquet"):
        assert rollmill.query(url, sql, output=tmp_path / f"out.{suffix}")["count"] == 1
    row = {"action": [0.5, 2.0], "t": 'é, "x"\ny', "reward": None, "t_1": 0}
    assert json.loads((tmp_path / "out.json").read_text()) == [row]
    assert json.loads((tmp_path / "out.jsonl").read_text()) == row
    assert pq.read_table(tmp_path / "out.parquet")["action"].to_pylist() == [[0.5, 2.0]]
    text = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text())))
    assert text == [row | {"action": "[0.5, 2.0]", "reward": "nan", "t_1": "0"}]
    with pytest.raises(ConflictError, match="--overwrite"):
        rollmill.query(url, sql, output=tmp_path / "out.csv")


@pytest.mark.slow
def test_the_command_prints_a_table_csv_or_json(url):
    with rollmill.Writer(url, name="demo") as writer:
        writer.add(make_episode(1, steps=60), key="e", instruction="red\x1b[31m")
    sql = "SELECT step, instruction FROM steps, episodes WHERE id = episode ORDER BY step"

    table = cli.run("query", url, sql).stdout.splitlines()
    assert table[1].split() == ["0", r"red\x1b[31m"]
    assert "first 50 rows" in table[-1]
    assert cli.run("query", url, sql, "--format", "csv").stdout.splitlines()[60] == "59,red\x1b[31m"
    assert cli.run_json("query", url, sql)["rows"][59] == {"step": 59, "instruction": "red\x1b[31m"}

    screen, terminal = pty.openpty()
    subprocess.run([*cli.COMMAND, "query", url, sql, "--format", "csv", "--limit", "1"], stdout=terminal, check=True)
    assert os.read(screen, 1000).splitlines() == [b"step,instruction", rb"0,red\x1b[31m"]
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize("separator", ";\t")
def test_a_spreadsheet_that_splits_at_other_separators_finds_no_formula(url, tmp_path, separator):
    write(url, "a", {"action": [0], "info/text": [f"lift{separator}=1+1"]})

    rollmill.query(url, 'SELECT "info/text" FROM steps', output=tmp_path / "out.csv")

    with (tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file, delimiter=separator)) == [["info/text"], [f"lift{separator}=1+1"]]
