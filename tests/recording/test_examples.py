import subprocess
import sys
from pathlib import Path

import pytest

import rollmill

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(example, url):
    subprocess.run([sys.executable, EXAMPLES / example, url], check=True)
    return rollmill.open(url)


def test_the_teleoperation_example_keeps_the_good_takes(url):
    corpus = run("teleoperate.py", url)
    assert [(e.seed, e.instruction[12:], e.success) for e in corpus] == [
        (0, "left", 1),
        (1, "right", 1),
        (3, "right", 1),
    ]
    assert set(corpus[0]["observation/depth"].flat) == {600, 900}


def test_the_collection_example_keeps_balanced_episodes(url):
    corpus = run("balance.py", url)
    assert len(corpus) > 50
    assert set(corpus.episodes["num_steps"].to_pylist()) == {200}
    assert (corpus[0]["info/policy/log_prob"] < 0).all()


def test_the_batched_example_stores_each_arrival_with_its_own_episode(url):
    corpus = run("swarm.py", url)
    assert sum(corpus.episodes["num_steps"].to_pylist()) >= 300_000
    for number in range(0, len(corpus), 997):
        episode = corpus[number]
        assert episode.success == ((episode["observation"][-1] ** 2).sum() < 0.05**2)
