import functools
import sys

import numpy as np
import pytest
from support.episodes import make_episode, write_corpus

import rollmill
from rollmill.errors import UserCodeError
from rollmill.operators.user_code import loading


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    yield tmp_path
    sys.modules.pop("lab", None)


@pytest.mark.slow
def test_a_function_may_change_add_and_remove_anything(converted):
    def tidy(episode):
        episode["action"][:, 0] = 0
        episode["info"] = {"success": episode["observation"]["image"][1:].any(axis=(1, 2, 3))}
        episode.map("observation/state", lambda rows: rows[:, :1] > 1003)
        del episode["truncated"]
        episode.instruction, episode.metadata["by"] = "push", "tidy"
        return episode

    corpus, receipt = converted(make_episode(1, picture=16), source_images="jpeg", transform=tidy)
    episode = corpus[0]
    assert episode["action"].tolist() == (make_episode(1, picture=16)["action"] * [0, 1]).tolist()
    assert episode["observation/state"].ravel().tolist() == [False, False, True, True, True, True]
    assert (episode.instruction, episode.metadata, episode.success) == ("push", {"by": "tidy"}, True)
    assert receipt["columns"]["observation/image"]["codec"] == "jpeg:90"  # It was only looked at.
    fates = {name: field["fate"] for name, field in receipt["fields"].items() if field["fate"] != "kept"}
    changed = dict.fromkeys(["action", "observation/state", "(new) info/success"], "transformed")
    assert fates == changed | {"truncated": "dropped"}


@pytest.mark.slow
def test_a_function_may_return_a_shorter_episode_as_a_dict(converted):
    corpus, _ = converted(make_episode(1), transform=lambda episode: {name: episode[name][2:] for name in episode})
    assert (corpus[0].num_steps, len(corpus[0]["observation/state"]), corpus[0].total_reward) == (3, 4, 3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda episode: 1 / 0, r"episode e0: The transform .* raised ZeroDivisionError.*test_user_code.py, line \d+"),
        (lambda episode: episode["acton"], "There is no column 'acton'. The episode has"),
        (lambda episode: True, "returned a bool"),
        (lambda episode: {**episode, "reward": np.ones(2)}, "'reward' has 2 rows"),
        (lambda episode: episode.map("action", lambda rows: rows[:1]) or episode, "expected as many rows"),
    ],
)
def test_a_functions_mistake_names_the_episode(converted, function, message):
    with pytest.raises(UserCodeError, match=message):
        converted(make_episode(0), transform=function)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lab", "module:attribute"),
        ("absent:f", "No module named 'absent'"),
        ("lab:g", "has no 'g'.*It defines f"),
        ("lab:number", "callable"),
        ("broken:f", "Importing 'broken' raised ModuleNotFoundError.*'not_there'"),
    ],
)
def test_code_that_does_not_load_stops_the_job_before_it_starts(folder, name, message):
    (folder / "lab.py").write_text("number = 1\ndef f(episode): ...\n")
    (folder / "broken.py").write_text("import not_there\n")
    with pytest.raises(UserCodeError, match=message):
        rollmill.convert("source", "corpus", transform=name)
    assert not (folder / "corpus").exists()


def test_the_current_folder_shadows_nothing_that_is_installed(folder):
    (folder / "colorsys.py").write_text("raise RuntimeError\n")
    sys.modules.pop("colorsys", None)
    assert loading.load("colorsys:rgb_to_hsv", "transform")(0, 0, 0) == (0, 0, 0)


def test_a_callable_is_named_the_same_in_every_process():
    named = loading.name_of(functools.partial(make_episode, steps=3, picture=object()))
    assert named == "support.episodes:make_episode(picture=<object>, steps=3)"


def test_named_and_given_functions_run_on_ray_and_may_drop_episodes(folder, shared_ray):
    (folder / "lab.py").write_text("def even(episode):\n    return None if episode.seed % 2 else episode\n")
    write_corpus("source")
    transforms = ["lab:even", lambda episode: {**episode, "reward": episode["reward"] + 1}]
    report = rollmill.convert("source", "corpus", transform=transforms, workers=2, task_size=1)
    assert (report["workers"], report["converted"], report["filtered"]) == (2, 2, 2)
    assert [episode.total_reward for episode in rollmill.open("corpus")] == [5, 15]
    assert rollmill.verify("corpus", against_sources=True, transform=transforms, workers=2)["sources"]["compared"] == 2
