import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal
from support.episodes import ids

from rollmill.errors import UserCodeError
from rollmill.pipelines import ray_data, stats

pytestmark = pytest.mark.usefixtures("shared_ray")


@pytest.mark.parametrize("workers", [0, 2])
def test_map_gives_each_episodes_result_in_order(corpus, workers):
    view = corpus[::-1]

    found = view.map(lambda episode: (episode.id, len(episode["action"]), os.getpid()), workers=workers)

    assert [each[:2] for each in found] == [(episode.id, episode.num_steps) for episode in view]
    assert (os.getpid() in {each[2] for each in found}) == (workers == 0)


def test_map_names_the_episode_that_the_function_failed_on(corpus):
    with pytest.raises(UserCodeError, match="episode 'demo/e3': ZeroDivisionError"):
        corpus.map(lambda episode: 1 / episode.num_steps)


def test_statistics_do_not_depend_on_the_workers(corpus, monkeypatch):
    monkeypatch.setattr(stats, "_PIECE_BYTES", 5000)

    alone, on_ray = ({name: vars(each) for name, each in corpus.stats(workers=n).items()} for n in (0, 2))

    assert_equal(on_ray, alone)


def test_ray_data_has_a_row_for_each_step(corpus, monkeypatch):
    monkeypatch.setattr(ray_data, "_BLOCK_BYTES", 15_000)

    rows = sorted(corpus.to_ray().take_all(), key=lambda row: (row["_episode"], row["_step"]))

    assert [row["_episode"] for row in rows] == np.repeat(ids(corpus), corpus.episodes["num_steps"]).tolist()
    for name in ("observation/image", "action", "terminated"):
        assert_array_equal(np.array([row[name] for row in rows]), corpus.steps.read(name), strict=True)


def test_ray_data_keeps_gaps_text_and_varying_shapes_from_a_bucket(write, bucket):
    info = {"hit": [None, 5], "say": ["a", "bb"], "points": [[1], [2, 3]]}
    corpus = write([{"action": [1, 2], "info": info}], url=bucket + "/corpus")

    rows = corpus.to_ray().take_all()

    assert {key: [np.array(row[f"info/{key}"]).tolist() for row in rows] for key in info} == info
    assert corpus[:0].to_ray().count() == 0
