"""Stable-Baselines3's algorithms as policies. The user names the class, so nothing of it is imported before then."""

from __future__ import annotations

import importlib
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ...errors import UsageError
from ...model.spaces import AnySpace
from ..seeds import seed_global_generators


def is_algorithm(factory: object) -> bool:
    """Whether this is a class such as `PPO`, or one that sb3-contrib or the user derives from those."""
    return any(kind.__module__ == "stable_baselines3.common.base_class" for kind in getattr(factory, "__mro__", ()))


class Sb3Policy:
    """A saved model. `checkpoint` is its zip file, or a folder with that and the statistics of its `VecNormalize`."""

    def __init__(
        self,
        algorithm: Any,
        observation_space: AnySpace,
        action_space: AnySpace,
        checkpoint: str,
        deterministic: bool = True,
        **load_options: Any,
    ) -> None:
        path, self._normalizer = Path(checkpoint), None
        if path.is_dir():
            statistics = _at_most_one(path.rglob("*.pkl"), "normalize")
            if statistics:
                self._normalizer = _load_normalizer(statistics, observation_space, action_space)
            path = _at_most_one(path.glob("*.zip"), "") or path / "model.zip"
        self._model, self._is_deterministic = algorithm.load(path, **load_options), deterministic
        self._generators: dict[int, random.Random] = {}
        self._states: dict[int, Any] = {}  # Of a recurrent model.
        trained_for = self._model.action_space
        if (type(trained_for), trained_for.shape) != (type(action_space), action_space.shape):
            raise ValueError(f"the model acts in {trained_for}, and the environment in {action_space}")
        self._predict(observation_space.sample(), None)  # It refuses observations of another shape.

    def reset(self, slots: list[int], seeds: list[int]) -> None:
        for slot, seed in zip(slots, seeds, strict=True):
            self._generators[slot], self._states[slot] = random.Random(seed), None

    def act(self, observations: Any, slots: list[int]) -> Any:
        if self._is_deterministic and not hasattr(self._model.policy, "lstm_actor"):
            return self._predict(observations, None)[0]
        # It samples from the global generators, so only row by row does an episode ignore its neighbours.
        actions = []
        for row, slot in enumerate(slots):
            seed_global_generators(self._generators[slot].getrandbits(31))
            action, self._states[slot] = self._predict(_only_row(observations, row), self._states[slot])
            actions.append(action[0])
        return np.array(actions)

    def _predict(self, observations: Any, state: Any) -> Any:
        if self._normalizer:
            observations = self._normalizer.normalize_obs(observations)
        return self._model.predict(observations, state=state, deterministic=self._is_deterministic)


def _only_row(observations: Any, row: int) -> Any:
    if isinstance(observations, dict):
        return {key: values[row : row + 1] for key, values in observations.items()}
    return observations[row : row + 1]


def _at_most_one(files: Iterable[Path], word: str) -> Path | None:
    found = sorted(file for file in files if word in file.name.lower())
    if len(found) > 1:
        names = ", ".join(file.name for file in found[:5])
        raise UsageError(f"the checkpoint's folder holds {names}. Copy one model and its statistics to a folder")
    return next(iter(found), None)


def _load_normalizer(file: Path, observation_space: AnySpace, action_space: AnySpace) -> Any:
    """`VecNormalize` loads only around an environment, of which it reads the spaces."""
    vec_env = importlib.import_module("stable_baselines3.common.vec_env")
    env: gym.Env[Any, Any] = gym.Env()
    env.observation_space, env.action_space = observation_space, action_space
    return vec_env.VecNormalize.load(str(file), vec_env.DummyVecEnv([lambda: env]))
