"""`info`, `log`, `diff`, `verify` and `delete`, and what all commands share."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from support.cli import run_json
from support.commands import invoke, invoke_json
from support.episodes import ids, make_episode, write_corpus

import rollmill


def test_info_counts_what_is_live_and_what_is_stored(url):
    write_corpus(url, range(3), picture=16)
    write_corpus(url, range(2), name="other", steps=2)
    rollmill.delete(url, "id = 'demo/e1'")

    info = invoke_json("info", url)

    on_disk = sum(path.stat().st_size for path in Path(url, "shards").rglob("*") if path.is_file())
    assert [info[name] for name in ("version", "episodes", "steps", "shards", "bytes")] == [3, 4, 14, 2, on_disk]
    assert info["datasets"][0]["not_live"] == {"deleted": 1}
    (image,) = (column for column in info["datasets"][0]["columns"] if column["name"] == "observation/image")
    assert (image["dtype"], image["shape"], image["codec"], image["lossy"]) == ("uint8", [16, 16, 3], "zstd:3", False)


@pytest.mark.slow
def test_delete_is_one_commit_and_a_dry_run_or_no_match_is_none(url):
    write_corpus(url)
    assert rollmill.delete(url, "seed < 2", dry_run=True)["deleted"] == 2
    assert rollmill.delete(url, "seed > 99")["deleted"] == 0
    assert "Deleted 2 episodes" in invoke("delete", url, "--where", "seed < 2").stdout

    assert ids(rollmill.open(url)) == ["demo/e2", "demo/e3"]
    log = [(c["version"], c["operation"], c["summary"], c["episodes"]) for c in rollmill.log(url)["commits"]]
    assert log == [(2, "delete", {"deleted": 2}, 2), (1, "write", {"added": 4}, 4), (0, "create", {}, 0)]
    with pytest.raises(KeyError, match="it is deleted"):
        rollmill.open(url)["demo/e0"]


@pytest.mark.slow
def test_diff_ignores_layout(tmp_path):
    write_corpus(tmp_path / "a", picture=16)
    write_corpus(tmp_path / "b", picture=16, shard_size=1, row_group_size=2)

    assert "No differences in 4 episodes" in invoke("diff", tmp_path / "a", tmp_path / "b").stdout


@pytest.mark.parametrize(
    ("change", "fields", "difference"),
    [
        ({"reward": np.array([np.nan, 1, 1, 2, 1])}, {}, "reward: first differs in row 3"),
        ({"reward": np.array([np.nan, 1, 1, 1, 1], "float32")}, {}, "reward: float64 and float32"),
        ({"reward": [np.nan, 1, None, 1, 1]}, {}, "reward: first differs in row 2"),
        ({"info/x": np.ones(5)}, {}, "info/x: only in the second"),
        ({}, {"instruction": "lift"}, 'instruction: null and "lift"'),
        ({}, {"metadata": {"a": 1}}, 'metadata: {} and {"a":1}'),
    ],
)
def test_diff_names_what_differs(tmp_path, change, fields, difference):
    columns = make_episode(1) | {"reward": np.array([np.nan, 1, 1, 1, 1])}
    with rollmill.Writer(tmp_path / "a") as a, rollmill.Writer(tmp_path / "b") as b:
        a.add(columns, key="x")
        b.add(columns | change, key="x", **fields)

    report = rollmill.diff(tmp_path / "a", tmp_path / "b")
    assert not report["equal"]
    assert report["differences"] == [{"id": "default/x", "differences": [difference]}]


def test_diff_sees_pixels_order_and_missing_episodes(tmp_path):
    write_corpus(tmp_path / "a", [0, 1, 2], picture=16)
    write_corpus(tmp_path / "b", [1, 0, 3], picture=16, images="jpeg")

    report = invoke_json("diff", tmp_path / "a", tmp_path / "b", status=1)

    assert [report[name] for name in ("same", "changed", "only_in_a", "only_in_b", "same_order")] == [0, 2, 1, 1, False]


def test_verify_exits_1_and_names_the_file(url):
    write_corpus(url)
    (steps,) = Path(url).glob("shards/*/steps.parquet")
    steps.write_bytes(steps.read_bytes() + b"more")

    output = invoke("verify", url, status=1).stdout

    assert str(steps) in output
    assert "4 episodes" in output


def test_verify_checks_counts_against_the_index(url):
    from rollmill.operators.corpus.commits import chain
    from rollmill.operators.corpus.index import history, schemas

    def miscount(draft):
        draft.put(schemas.EPISODES, schemas.with_values(draft.table(schemas.EPISODES).read()[:1], num_steps=4))

    write_corpus(url)
    chain.Chain(history.store_for_writing(url, None)).commit("a faulty writer", miscount)

    (problem,) = rollmill.verify(url)["problems"]
    assert "num_steps" in problem["message"]


@pytest.mark.slow
def test_errors_are_one_message_with_the_right_status(url):
    assert invoke("info", url, status=1).stderr.startswith("error[not-found]: There is no corpus")
    assert "Traceback" in invoke("info", url, "--debug", status=1).stderr
    assert run_json("info", url, "--nope", status=2)["error"]["code"] == "usage"
    write_corpus(url)
    assert invoke_json("delete", url, "--where", "nope", status=2)["error"]["code"] == "usage"


def test_text_from_data_cannot_steer_the_terminal(url):
    write_corpus(url, name="\x1b[2J[bold]x\n")
    assert "\\x1b[2J[bold]x\\n: 4 episodes" in invoke("info", url).stdout


@pytest.mark.parametrize("name", rollmill.errors.__all__)
def test_errors_survive_pickling(name):
    error = getattr(rollmill.errors, name)("what happened")
    error.report = {"converted": 1}
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.report) == (type(error), "what happened", {"converted": 1})
