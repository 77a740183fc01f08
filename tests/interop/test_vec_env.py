"""Stable-Baselines3's own vector environments, recorded while it trains, and collected from."""

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from support import simulators
from support.envs import Counter, assert_paired

import rollmill


def test_a_vec_env_is_recorded_in_step(url):
    envs = rollmill.VectorRecorder(DummyVecEnv([lambda n=n: Counter(n) for n in (2, 3, 5)]), url)
    envs.seed(10)
    envs.reset()
    for actions in np.random.default_rng(0).random((10, 3, 1), np.float32):
        _, _, done, infos = envs.step(actions)
        assert ["terminal_observation" in info for info in infos] == done.tolist()
    envs.close()
    episodes = rollmill.open(url).select("complete")
    assert sorted(episode.num_steps for episode in episodes) == [2] * 5 + [3] * 3 + [5] * 2
    assert [(episode.seed, episode.num_steps) for episode in episodes if episode.seed] == [(10, 2), (11, 3), (12, 5)]
    for episode in episodes:
        assert_paired(episode)


def test_ppo_trains_through_the_recorder(url):
    with rollmill.VectorRecorder(make_vec_env("CartPole-v1", 4, env_kwargs={"max_episode_steps": 20}), url) as envs:
        PPO("MlpPolicy", VecNormalize(envs), n_steps=64, n_epochs=1, seed=0, device="cpu").learn(256)
    corpus = rollmill.open(url)
    assert sum(episode.num_steps for episode in corpus) == 256
    episodes = corpus.select("complete AND dataset = 'CartPole-v1'")
    assert len(episodes) >= 12
    for episode in episodes:
        assert ((np.diff(episode["observation"][:, 1]) > 0) == episode["action"]).all()
        assert episode["info/episode/l"][-1] == episode.num_steps
        assert episode["terminated"][-1] != episode["truncated"][-1]
    assert rollmill.replay(url, where="seed IS NOT NULL")["identical"] == 4


def test_a_vec_env_is_collected_from(url):
    def make(num_envs):
        return DummyVecEnv([Counter] * num_envs)

    rollmill.collect(make, url, 30, vectorized=True, envs_per_worker=3, workers=0, progress=False)
    assert len(rollmill.open(url)) == 30
    for episode in rollmill.open(url):
        assert_paired(episode)


@pytest.mark.parametrize("make", [simulators.ManiSkillCounters, simulators.IsaacLabCounters])
def test_a_simulator_of_torch_tensors_is_given_torch_tensors(url, make, monkeypatch):
    given = set()
    monkeypatch.setattr(simulators, "DeviceTensor", torch.from_numpy)
    monkeypatch.setattr(
        simulators, "host", lambda values: given.add(type(values)) or getattr(values, "numpy", lambda: values)()
    )
    rollmill.collect(make, url, 30, vectorized=True, envs_per_worker=3, workers=0, progress=False)
    simulators.assert_aligned(rollmill.open(url))
    assert given == {slice, torch.Tensor} or given == {torch.Tensor}
