"""A run resumes with the same code and values, and with no other."""

import functools
import json
import random
import re
import subprocess
import sys
import threading
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from support.episodes import write_corpus

import rollmill
from rollmill.errors import ConflictError, UserCodeError

QUIET = {"workers": 0, "progress": False}


def scaled(factor, episode):
    return {**episode, "reward": episode["reward"] * factor}


class Scale:
    def __init__(self, factor):
        self.factor, self.calls, self.lock = factor, [], threading.Lock()

    def __call__(self, episode):
        self.calls.append(episode.key)
        return scaled(self.factor, episode)

    def apply(self, episode):
        return self(episode)


def script(source, **variables):
    namespace = {"__name__": "__main__", "scaled": scaled, **variables}
    exec(source, namespace)
    return namespace["f"]


def closure(factor):
    return lambda episode: scaled(np.max(factor), episode)


def passing_on_arguments(factor):
    arguments = types.SimpleNamespace(is_on=True, factor=factor)

    def apply(settings, episode):
        return scaled(settings.factor, episode)

    return lambda episode: arguments.is_on and apply(arguments, episode)


MAKERS = {
    "arguments that are passed on": passing_on_arguments,
    "closure": closure,
    "large array": lambda n: closure(np.r_[np.zeros(5000), n, np.zeros(5000)]),
    "default": lambda n: lambda episode, factor=n: scaled(factor, episode),
    "keyword default": lambda n: lambda episode, *, factor=n: scaled(factor, episode),
    "partial": lambda n: functools.partial(lambda by, episode: by(episode), Scale(n)),
    "object": Scale,
    "method": lambda n: Scale(n).apply,
    "constant": lambda n: script(f"f = lambda e: scaled({n}, e)"),
    "global": lambda n: script("f = lambda e: scaled(N, e)", N=n),
    "helper": lambda n: script(f"def g(): return {n}\ndef f(e): return scaled(g(), e)"),
    "class": lambda n: script(f"class C:\n  N = {n}\n  def __call__(self, e): return scaled(self.N, e)\nf = C()"),
    "arguments": lambda n: script("f = lambda e: scaled(a.n, e)", a=types.SimpleNamespace(n=n, other=np.random.rand())),
    "pattern": lambda n: script("f = lambda e: scaled(int(p.pattern), e)", p=re.compile(str(n))),
    "shared generator": lambda n: script(f"f = lambda e: scaled(choice([{n}]), e)", choice=random.choice),
    "filter": lambda n: lambda episode: scaled(2, episode) if episode.seed < 5 + n else None,
}


@pytest.fixture
def convert(url, tmp_path):
    write_corpus(tmp_path / "source", [1, 2])
    return functools.partial(rollmill.convert, tmp_path / "source", url, **QUIET)


@pytest.mark.slow
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_transform_resumes_only_with_its_own_code_and_values(convert, url, make):
    convert(transform=make(2), limit=1)
    with pytest.raises(ConflictError, match="another transform"):
        convert(transform=make(3))
    convert(transform=make(2))
    assert [episode.total_reward for episode in rollmill.open(url)] == [10, 20]


@pytest.mark.slow
def test_what_a_run_did_to_its_code_does_not_stop_it_and_other_state_has_a_way_on(convert):
    transform = Scale(2)
    convert(transform=transform, limit=1)
    assert transform.calls
    convert(transform=transform.__class__(2), limit=1)
    convert(transform=transform, limit=1)

    transform.calls.append("elsewhere")
    with pytest.raises(ConflictError, match="rollmill_fingerprint") as refusal:
        convert(transform=transform)
    transform.rollmill_fingerprint = str(refusal.value).split("'")[-2]
    assert convert(transform=transform)["converted"] == 1


def test_verify_tells_transforms_of_one_name_apart(convert, url):
    convert(transform=[closure(2), closure(3)])
    assert rollmill.verify(url, against_sources=True, transform=[closure(3), closure(2)], **QUIET)["ok"]


def test_secrets_are_neither_stored_nor_compared(convert, url):
    def transform(password, token):
        return functools.partial(lambda api_key, episode: token and episode, password)

    convert(transform=transform("hunter2", "a"), limit=1)
    assert convert(transform=transform("renewed", "b"))["converted"] == 1
    assert not any(b"hunter2" in path.read_bytes() for path in Path(url).rglob("*.json"))


@pytest.mark.parametrize("role", ["policy", "env", "wrappers", "policy_kwargs"])
def test_collect_resumes_only_with_its_own_code_and_values(url, role):
    def collect(episodes, n):
        options = {
            "env": {"env": lambda: gym.make("CartPole-v1", max_episode_steps=3 + n)},
            "policy": {"policy": lambda *_: lambda observation: n},
            "wrappers": {"wrappers": [lambda env: gym.wrappers.TimeLimit(env, 3 + n)]},
            "policy_kwargs": {"policy": lambda *_, act: act, "policy_kwargs": {"act": lambda observation: n}},
        }
        return rollmill.collect(url=url, episodes=episodes, **{"env": "CartPole-v1", **options[role]}, **QUIET)

    collect(1, 0)
    with pytest.raises(ConflictError, match="fingerprint"):
        collect(2, 1)
    assert collect(2, 0)["collected"] == 1


@pytest.mark.slow
def test_a_module_may_be_mended_after_it_failed_but_not_changed_otherwise(convert, url, monkeypatch):
    def run(source, **options):
        monkeypatch.setitem(sys.modules, "lab", types.SimpleNamespace(f=script(source)))
        return convert(transform="lab:f", **options)

    run("f = lambda e: scaled(1 // (2 - e.seed), e)", limit=1)
    with pytest.raises(ConflictError):
        run("f = lambda e: e")
    with pytest.raises(UserCodeError):
        run("f = lambda e: scaled(1 // (2 - e.seed), e)")

    assert run("f = lambda e: e")["converted"] == 1
    assert any("code_changed" in commit["summary"] for commit in rollmill.log(url)["commits"])
    with pytest.raises(ConflictError):
        run("f = lambda e: scaled(2, e)")


@pytest.mark.slow
def test_a_run_from_before_fingerprints_resumes_and_then_has_them(convert, url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rollmill.pipelines.convert.recipe.setting_for", lambda *_, **__: {})
        convert(transform=closure(2), limit=1)
    assert convert(transform=closure(2))["converted"] == 1
    with pytest.raises(ConflictError):
        convert(transform=closure(3))


@pytest.mark.slow
def test_the_same_code_resumes_in_another_process(convert, url, tmp_path):
    source = """
import dataclasses, enum, logging, pathlib, re, sys, threading, numpy as np, rollmill
class Side(enum.Enum): LEFT = 1
@dataclasses.dataclass
class Tidy:
    names: set
    things: tuple = (Side.LEFT, pathlib.Path("a"), re.compile("b"), object(), threading.Lock(), logging.getLogger("c"))
    def __call__(self, episode):
        return episode if episode.key not in {"x", "y", "z"} else rng
rng = np.random.default_rng(0)
transform = Tidy(set("abcdefg"))
transform.itself = transform
report = rollmill.convert(*sys.argv[2:], transform=transform, limit=int(sys.argv[1]), workers=0)
print(report["converted"])
"""
    for limit in (1, 2):
        command = [sys.executable, "-c", "\n" * limit + source, str(limit), tmp_path / "source", url]
        assert json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) == 1
