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
