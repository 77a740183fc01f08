"""Choosing episodes by their steps, by a view, and by a table of labels."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.commands import invoke
from support.episodes import ids, write_corpus

import rollmill
from rollmill.errors import ConflictError, NotFoundError, SourceError, UsageError

HERE = {"workers": 0, "progress": False}


def labels(url):
    return [(episode.instruction, episode.success, episode.metadata) for episode in rollmill.open(url)]


@pytest.mark.slow
def test_a_condition_can_ask_about_the_steps(url):
    corpus = write_corpus(url)
    assert ids(corpus.select("seed < 3 AND id IN (SELECT episode FROM steps WHERE reward > 1)")) == ["demo/e2"]
    assert ids(corpus[::-1].select("(SELECT max(reward) FROM steps WHERE episode = id) < 2")) == ["demo/e1", "demo/e0"]
    assert rollmill.delete(url, 'id IN (SELECT episode FROM steps WHERE "observation/state"[1] > 2999)')["deleted"] == 1
    with pytest.raises(UsageError, match="rewards"):
        corpus.select("id IN (SELECT episode FROM steps WHERE rewards > 1)")
    with pytest.raises(UsageError, match="SELECT episode FROM steps"):
        rollmill.delete(url, "id IN (SELECT id FROM steps WHERE reward > 1)")


@pytest.mark.slow
def test_jobs_take_a_view_as_their_corpus_or_their_condition(url, tmp_path):
    view = write_corpus(url)[[3, 1]]
    assert rollmill.stats(view, **HERE)["episodes"] == rollmill.lint(url, where=view, **HERE)["episodes"] == 2
    assert (
        rollmill.export(view, tmp_path / "out.zarr", format="replay-buffer", where="seed = 3", **HERE)["episodes"] == 1
    )
    rollmill.convert(view, tmp_path / "copy", **HERE)
    assert ids(rollmill.open(tmp_path / "copy")) == ["demo/e1", "demo/e3"]
    assert rollmill.trim(view, stop=2, **HERE)["trimmed"] == 2
    with pytest.raises(ConflictError, match="'e3' was changed"):
        rollmill.delete(view)
    rollmill.delete(url, rollmill.open(url).select("num_steps = 2"))
    assert ids(rollmill.open(url)) == ["demo/e0", "demo/e2"]
    with pytest.raises(UsageError, match="The view is of"):
        rollmill.delete(url, write_corpus(tmp_path / "other"))


ROWS = [
    {"id": "demo/e2", "instruction": 'lift, "gently"', "success": True, "score": 0.5, "badge": "007"},
    {"id": "demo/e0", "instruction": None, "success": False, "score": 2.0, "badge": None},
]
FILES = {
    "plain.csv": b'id,instruction,success,score,badge\ndemo/e2,"lift, ""gently""",true,0.5,007\ndemo/e0,,0,2,\n',
    "excel.csv": '\ufeffID;Instruction;Success;score;badge\r\ne2;"lift, ""gently""";YES;0,5;007\r\n'
    "e0;;No;2;\r\n;;;;\r\n".encode(),
    "keys.txt": 'dataset\tkey\tinstruction\tsuccess\tscore\tbadge\ndemo\te2\t"lift, ""gently"""\t1\t.5\t007\n'
    "demo\te0\t\tFALSE\t2\t\n".encode("utf-16"),
    "rows.json": json.dumps(ROWS).encode(),
    "rows.jsonl": "\n".join(map(json.dumps, ROWS)).encode(),
    "by_id.json": json.dumps({row["id"]: row for row in ROWS}).encode(),
    "rows.parquet": None,
}


@pytest.mark.parametrize("name", FILES)
def test_labels_come_from_a_table_as_it_was_saved(url, tmp_path, name):
    write_corpus(url, range(3))
    rollmill.relabel(url, "true", instruction="old", metadata={"take": 1})
    rollmill.relabel(url, ids="demo/e0", metadata={"score": 9})
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / name)
    if FILES[name]:
        (tmp_path / name).write_bytes(FILES[name])

    assert rollmill.relabel(url, labels=tmp_path / name)["relabelled"] == 2

    assert labels(url) == [
        ("old", False, {"take": 1, "score": 2}),
        ("old", None, {"take": 1}),
        ('lift, "gently"', True, {"take": 1, "score": 0.5, "badge": "007"}),
    ]
    assert not rollmill.relabel(url, labels=tmp_path / name)["changed"]


def test_no_column_of_a_table_is_lost_and_empty_text_changes_nothing(url, tmp_path):
    write_corpus(url, [0])
    rollmill.relabel(url, "true", instruction="old", success=True)
    row = {"id": "demo/e0", "instruction": "", "success": "", "metadata": float("nan"), "Note": 1, "note": 2, "x": ""}
    rollmill.relabel(url, labels=[row])
    assert labels(url) == [("old", True, {"Note": 1, "note": 2})]
    with pytest.raises(SourceError, match="Save it as CSV"):
        rollmill.relabel(url, labels=tmp_path / "labels.xlsx")


def test_a_query_can_be_edited_and_brought_back_and_its_labels_outlive_an_overwrite(url, tmp_path):
    write_corpus(tmp_path / "source", range(2))
    rollmill.convert(tmp_path / "source", url, **HERE)
    rollmill.relabel(url, "seed = 0", instruction="-1 cm", metadata={"take": 1})
    table = tmp_path / "episodes.csv"
    rollmill.query(url, "SELECT * FROM episodes", output=table)
    table.write_text(table.read_text().replace(",1,,", ",1,new,"))

    shown = invoke("relabel", url, "--from", table).stdout
    rollmill.convert(tmp_path / "source", url, overwrite=True, **HERE)

    assert "Relabelled 1 episode" in shown
    assert "ignored: num_steps, seed" in shown
    assert labels(url) == [("-1 cm", None, {"take": 1}), ("new", None, {})]


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("id,success\na/e0,1\na/e7,1\nb/e9,0", NotFoundError, "2 ids that .* lacks: 'a/e7', 'b/e9'"),
        ("id,success\na/e0,1\na/e1,maybe", UsageError, "line 3: expected 'success'.*'maybe'"),
        ("id,success\na/e0,1\na/e1,1\na/e0,0", UsageError, "line 2 and line 4 give 'a/e0' different"),
        ("id,success\na/e0,1\n,1", UsageError, "line 3: expected 'id'"),
        ("id,score\na/e0,1\na/e1,about 2\nb/e0,3", SourceError, "line 3, column 'score'"),
        ("name,success\na/e0,1", UsageError, "needs a column `id`"),
        ("id,seed\na/e0,1", UsageError, "nothing to set"),
        ("id,Success,success\na/e0,1,0", UsageError, "both 'Success' and 'success'"),
        ("id,metadata\na/e0,{oops", UsageError, "line 2.*JSON object"),
        ("id,success\ne0,1", ConflictError, "could mean 2 episodes"),
    ],
)
def test_a_wrong_table_is_refused_whole(two_datasets, tmp_path, text, error, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(error, match=message):
        rollmill.relabel(two_datasets.url, labels=tmp_path / "labels.csv")
    assert rollmill.open(two_datasets.url).version == two_datasets.version


@pytest.fixture(scope="module")
def two_datasets(tmp_path_factory):
    url = tmp_path_factory.mktemp("labels") / "corpus"
    write_corpus(url, range(2), name="a")
    return write_corpus(url, range(1), name="b")


@pytest.mark.parametrize("odd", ["", 'demo/e60, "a, b"\r\n', "\r\n", 'demo/e60,"a,\nb"\r\n'])
def test_a_long_table_reads_the_same_whether_its_rows_are_regular_or_not(untouched, tmp_path, odd):
    rows = "".join(f'demo/e{number},"say ""{number}"", NA"\r\n' for number in range(60))
    (tmp_path / "labels.csv").write_bytes(f"id,instruction\r\n{rows}{odd}demo/e0,NA\r\n".encode())
    with pytest.raises(UsageError, match=f"line 2 and line {62 + odd.count(chr(10))} give"):
        rollmill.relabel(untouched, labels=tmp_path / "labels.csv")
    (tmp_path / "labels.csv").write_bytes(f"id,instruction\r\n{rows}{odd}".encode())
    url = shutil.copytree(untouched, tmp_path / "corpus")
    rollmill.relabel(url, labels=tmp_path / "labels.csv")
    assert [label[0] for label in labels(url)[:60]] == [f'say "{number}", NA' for number in range(60)]


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("long") / "corpus", range(61)).url


def test_unknown_ids_can_be_skipped_and_are_named(url):
    write_corpus(url, range(1))
    rows = [{"id": "demo/e0", "success": True}, {"id": "demo/e5", "success": True}]
    report = rollmill.relabel(url, labels=rows, skip_missing=True)
    assert (report["status"], report["relabelled"], report["missing_ids"]) == ("partial", 1, ["demo/e5"])
