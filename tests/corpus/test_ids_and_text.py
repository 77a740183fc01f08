"""No two episodes share an id, and text comes back as it was given."""

import csv

import numpy as np
import pytest
from support.commands import invoke
from support.episodes import ids, write_corpus

import rollmill
from rollmill.errors import ConflictError, EpisodeError

QUIET = {"workers": 0, "progress": False}


def add(url, name, key, reward=1.0):
    with rollmill.Writer(url, name=name) as writer:
        writer.add({"reward": [reward] * 3}, key=key)


@pytest.mark.parametrize("order", [1, -1])
def test_a_second_episode_with_an_id_is_refused_and_others_in_the_same_datasets_are_not(url, order):
    first, second = [("a/b", "c/d"), ("a", "b/c/d")][::order]
    add(url, *first)
    with pytest.raises(ConflictError, match="'a/b/c/d'"):
        add(url, *second)
    add(url, second[0], "b/e")
    rollmill.delete(url, ids=["a/b/c/d"])
    add(url, *second)
    assert len(set(ids(rollmill.open(url)))) == 2


def test_a_writer_goes_on_after_an_id_is_refused(url):
    add(url, "a/b", "c")
    with rollmill.Writer(url, name="a") as writer:
        writer.add({"reward": [1]}, key="b/before")
        with pytest.raises(ConflictError, match="was not added"):
            writer.add({"reward": [1]}, key="b/c")
    assert ids(rollmill.open(url)) == ["a/b/c", "a/b/before"]


def test_collect_and_convert_share_no_id(url, tmp_path):
    write_corpus(tmp_path / "source", [0])
    add(url, "a", "b/0")
    add(url, "a", "c/e0")
    with pytest.raises(ConflictError, match="'a/b/0'"):
        rollmill.collect("CartPole-v1", url, 1, name="a/b", **QUIET)
    with pytest.raises(ConflictError, match="'a/c/e0'"):
        rollmill.convert(tmp_path / "source", url, name="a/c", **QUIET)
    assert ids(rollmill.open(url)) == ["a/b/0", "a/c/e0"]


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("change", [lambda e: e.rename_dataset("x", "a/x"), lambda e: e.remove_steps(1, 3)])
def test_an_edit_shares_no_id(url, change, dry_run):
    for name, key in (("a/b", "c"), ("a", "b/c[0:1]"), ("a", "x/y"), ("x", "y")):
        add(url, name, key)
    with pytest.raises(ConflictError, match="Two episodes"), rollmill.edit(url, dry_run=dry_run) as edit:
        change(edit)


def test_a_corpus_that_has_a_shared_id_works_but_never_guesses(url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rollmill.operators.corpus.commits.ids.refuse_shared", lambda draft: None)
        patch.setattr("rollmill.operators.recording.writer.refuse_taken", lambda *_: None)
        add(url, "a/b", "c", 1.0)
        add(url, "a", "b/c", 2.0)
    add(url, "a", "other")
    rollmill.optimize(url, **QUIET)
    corpus = rollmill.open(url)

    for use in (
        lambda: corpus["a/b/c"],
        lambda: corpus[["a/b/c", "a/other"]],
        lambda: rollmill.delete(url, ids=["a/b/c"]),
        lambda: rollmill.delete(url, ids=["a/b/c", "a/other"]),
    ):
        with pytest.raises(ConflictError, match="Rename one"):
            use()
    assert "a/b/c" in corpus
    assert rollmill.diff(url, url, **QUIET)["equal"]
    assert corpus[1:]["a/b/c"].total_reward == 6
    with rollmill.edit(url) as edit:
        edit.rename_dataset("a/b", "b")
    assert ids(rollmill.open(url)) == ["b/c", "a/b/c", "a/other"]


@pytest.mark.parametrize(
    "rows", [["a\0", "b"], [["a", "\0"], ["b", "c"]], [None, "a\0"], np.array(["a\0", ""], object)]
)
def test_text_that_ends_in_nul_is_refused(url, rows):
    with rollmill.Writer(url) as writer, pytest.raises(EpisodeError, match=r"'info/serial'.*NUL"):
        writer.add({"reward": [0, 0], "info/serial": rows})


@pytest.mark.parametrize("rows", [["a\0b", "\0c"], [b"a\0", b"\0"], [[b"a\0", b"b"], [b"\0", b""]]])
def test_other_nuls_are_kept(url, rows):
    with rollmill.Writer(url) as writer:
        writer.add({"reward": [0, 0], "info/serial": rows}, key="k\0", instruction="i\0")
    (episode,) = rollmill.open(url)
    assert (episode["info/serial"].tolist(), episode.key, episode.instruction) == (rows, "k\0", "i\0")


def test_an_edit_or_a_look_up_drops_no_nul(url):
    with rollmill.Writer(url) as writer:
        for key in ("k", "k\0"):
            writer.add({"reward": [0], "text": ["a"], "raw": [b"a"]}, key=key)
    with rollmill.edit(url) as edit:
        edit.set_steps(0, {"raw": b"b\0"})
        with pytest.raises(EpisodeError, match="NUL"):
            edit.set_steps(0, {"text": "b\0"})
    assert rollmill.open(url)[0]["raw"].tolist() == [b"b\0"]
    assert ids(rollmill.open(url)[["default/k\0"]]) == ["default/k\0"]


def test_a_traceback_cannot_steer_the_terminal(tmp_path):
    shown = invoke("info", tmp_path / "\x1b[2J", "--debug", status=1).stderr
    assert "Traceback" in shown
    assert "\x1b" not in shown


def test_csv_holds_no_formula_and_numbers_stay_numbers(url):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "-1\n=2"]
    plain = ["a=b", "x\r=1", "-5", "'quoted"]
    with rollmill.Writer(url) as writer:
        for text in formulas + plain:
            writer.add({"reward": [-1.5e-30]}, instruction=text)

    rollmill.query(url, 'SELECT instruction "=A1", total_reward, -num_steps n FROM episodes', output=f"{url}.csv")

    with open(f"{url}.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=A1", "total_reward", "n"]
    assert [row[0] for row in rows] == ["'" + text for text in formulas] + plain
    assert {tuple(row[1:]) for row in rows} == {("-1.5e-30", "-1")}
