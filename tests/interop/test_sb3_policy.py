"""Checkpoints of the real Stable-Baselines3 as policies of `collect`."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import rollmill
from rollmill.errors import UsageError, UserCodeError

collect = partial(rollmill.collect, policy="stable_baselines3:PPO", max_steps=10, workers=0, progress=False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    env = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    model = PPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1, seed=0).learn(32)
    model.save(folder / "ppo")
    env.save(folder / "vecnormalize.pkl")
    return folder, model, env


@pytest.mark.parametrize("is_normalized", [False, True])
def test_the_stored_actions_are_the_models(tmp_path, trained, is_normalized):
    folder, model, env = trained
    checkpoint = folder if is_normalized else folder / "ppo.zip"
    assert collect("Pendulum-v1", tmp_path, 4, checkpoint=checkpoint, envs_per_worker=3)["collected"] == 4
    for episode in rollmill.open(tmp_path):
        seen = episode["observation"][:-1]
        expected, _ = model.predict(env.normalize_obs(seen) if is_normalized else seen, deterministic=True)
        np.testing.assert_allclose(episode["action"], expected, atol=1e-6)


def test_sampled_episodes_do_not_depend_on_the_batch(tmp_path, trained):
    options = {"checkpoint": trained[0], "policy_kwargs": {"deterministic": False}}
    for slots in (1, 3):
        collect("Pendulum-v1", tmp_path / str(slots), 4, envs_per_worker=slots, **options)
    assert rollmill.diff(tmp_path / "1", tmp_path / "3", workers=0)["equal"]
    assert rollmill.open(tmp_path / "1")[0]["action"].std() > 0.2


def test_a_missing_or_foreign_checkpoint_is_refused(tmp_path, trained):
    with pytest.raises(UsageError, match="Add --checkpoint"):
        collect("Pendulum-v1", tmp_path, 1)
    with pytest.raises(UserCodeError, match="the model acts in Box"):
        collect("CartPole-v1", tmp_path, 1, checkpoint=trained[0] / "ppo.zip")
