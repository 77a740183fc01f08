"""Observations that stack the latest frames."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import zarr

import rollmill
from rollmill.errors import RecordingWarning

collect = partial(rollmill.collect, workers=0, progress=False)


class Noise(gym.Env):
    """No frame compresses, or resembles another, so only the repeats can be saved."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, shape):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def stacked(shape=(40, 40)):
    return gym.wrappers.FrameStackObservation(Noise(shape), 4)


def stored(url):
    [column] = [each for each in rollmill.info(url)["datasets"][0]["columns"] if each["name"] == "observation"]
    return column


@pytest.mark.parametrize("shape", [(40, 40), (40, 40, 3)])
def test_stacks_cost_about_their_frames_and_open_in_zarr(tmp_path, shape):
    collect(stacked, tmp_path / "stacks", 1, env_kwargs={"shape": shape}, max_steps=70)
    collect(Noise, tmp_path / "frames", 1, env_kwargs={"shape": shape}, max_steps=70)
    assert stored(tmp_path / "stacks")["bytes"] < 1.12 * stored(tmp_path / "frames")["bytes"]
    frames = rollmill.open(tmp_path / "frames")[0]["observation"]
    expected = frames[np.maximum(0, np.arange(71)[:, None] + np.arange(-3, 1))]
    np.testing.assert_array_equal(rollmill.open(tmp_path / "stacks")[0]["observation"], expected)
    [array] = (tmp_path / "stacks").glob("shards/*/arrays.zarr/observation")
    np.testing.assert_array_equal(zarr.open_array(array, mode="r")[:71], expected)


def test_a_vector_of_stacks_is_stored_alike_and_says_that_it_stays_lossless(url):
    envs = gym.vector.SyncVectorEnv([stacked] * 2)
    told = pytest.warns(RecordingWarning, match="'observation' is not stored as jpeg.*single frames")
    with told, rollmill.VectorRecorder(envs, url, images="jpeg") as envs:
        seen = [envs.reset(seed=0)[0], *(envs.step(np.zeros(2, int))[0] for _ in range(63))]
    for episode in rollmill.open(url):
        np.testing.assert_array_equal(episode["observation"], np.array(seen)[:, episode.seed])
    assert stored(url)["bytes"] < 1.12 * 2 * 64 * 40 * 40


def test_collect_says_that_stacks_stay_lossless(url):
    [warning] = collect(stacked, url, 2, max_steps=3, images="video")["warnings"]
    assert "'observation' is not stored as video" in warning
