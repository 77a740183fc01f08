import numpy as np
import pytest
from support.annotating import QUIET

import rollmill
from rollmill.errors import UsageError


def write(url, name="demo", **episodes):
    with rollmill.Writer(url, name=name) as writer:
        for key, columns in episodes.items():
            writer.add(columns, key=key)


def test_return_to_go(url):
    write(url, a={"reward": np.array([1, 0, 4], np.float32)}, b={"reward": [None, 2.0]}, c={"reward": np.empty(0)})
    rollmill.annotate(url, "return_to_go", function_kwargs={"gamma": 0.5}, **QUIET)
    corpus = rollmill.open(url)
    assert [episode["return_to_go"].tolist() for episode in corpus] == [[2, 2, 4], [1, 2], []]
    assert corpus[0]["return_to_go"].dtype == np.float32


def test_return_to_go_follows_edits_and_other_functions_count_them(url):
    def again():
        own = rollmill.annotate(url, lambda episode: {"value": episode["reward"]}, name="value", **QUIET)
        return own["annotated"], own["stale"], rollmill.annotate(url, "return_to_go", **QUIET)["annotated"]

    write(url, **{key: {"reward": np.ones(3)} for key in "abcde"})
    assert again() == (5, 0, 5)
    with rollmill.edit(url) as edit:
        edit.set_steps(0, {"reward": 5})
        edit.set_steps(3, {"return_to_go": 9})
        edit.trim("demo/c", 0, 2)
        edit.split("demo/d", [(0, 1), (1, 3)])
    rollmill.annotate(url, lambda _: {"reward": np.zeros(3)}, name="r", where="id = 'demo/e'", overwrite=True, **QUIET)
    assert again() == (0, 6, 5)
    returns = [episode["return_to_go"].tolist() for episode in rollmill.open(url)]
    assert returns == [[7, 2, 1], [9, 2, 1], [2, 1], [1], [2, 1], [0, 0, 0]]
    assert again() == (0, 6, 0)


def test_idle_flags_mark_rests_anywhere(url):
    actions = np.random.default_rng(0).normal(size=(30, 4))
    resting = np.isin(np.arange(30), [0, 1, 2, 12, 13, 14, 15])
    actions[resting] = 0
    actions[:, -1] = 1
    write(url, a={"action": actions})
    rollmill.annotate(url, "idle", function_kwargs={"rule": "openvla"}, **QUIET)
    assert rollmill.open(url)[0]["idle"].tolist() == resting.tolist()


def wave(seed, steps=60, noise=0.0):
    speeds, phases = np.random.default_rng(seed).uniform(1, 6, (2, 7))
    path = np.sin(np.linspace(0, 1, steps)[:, None] * speeds + phases)
    path += np.random.default_rng(99).normal(0, noise, path.shape)
    return {"action": path, "observation/state": 1000 * path[:, :3]}


def duplicates(url):
    report = rollmill.annotate(url, "near_duplicates", **QUIET)
    return report["annotated"], {e.id: e.metadata["duplicate_of"] for e in rollmill.open(url) if e.metadata}


def test_near_duplicates_name_the_episode_that_came_first(url):
    write(url, **{f"e{seed}": wave(seed) for seed in range(30)}, noisy=wave(3, noise=0.01), rough=wave(4, noise=0.3))
    write(url, "more", slower=wave(5, steps=120), new=wave(40))
    write(url, "other-robot", a={"action": np.ones((4, 2))})
    found = {"demo/noisy": "demo/e3", "more/slower": "demo/e5"}
    assert duplicates(url) == (35, found)
    write(url, late=wave(40))
    assert duplicates(url) == (1, found | {"demo/late": "more/new"})
    rollmill.delete(url, ids="more/new")  # Its copy is now the only one.
    assert rollmill.delete(url, "(metadata->>'duplicate_of') IN (SELECT id FROM episodes)")["deleted"] == 2


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("returns", {}, "one of return_to_go, idle, near_duplicates"),
        ("return_to_go", {"function_kwargs": {"gamma": 2}}, "gamma from 0 to 1"),
        ("return_to_go", {"function_kwargs": {"discount": 1}}, "It takes gamma"),
        ("idle", {"block_steps": 8}, "whole episodes"),
        ("near_duplicates", {"function_kwargs": {"tolerance": 0}}, "above 0"),
    ],
)
def test_wrong_arguments_are_refused(url, function, options, message):
    with pytest.raises(UsageError, match=message):
        rollmill.annotate(url, function, **options)
