"""Stable-Baselines3's `VecEnv` as a Gymnasium vector environment. That package is used only if the caller has it."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from .gym_internals import copy_final_steps

_MODULE = "stable_baselines3.common.vec_env.base_vec_env"
_FINAL, _TRUNCATED = "terminal_observation", "TimeLimit.truncated"


def is_vec_env(env: object) -> bool:
    return _MODULE in sys.modules and isinstance(env, sys.modules[_MODULE].VecEnv)


def vec_env_wrapper_class() -> Any:
    return sys.modules[_MODULE].VecEnvWrapper


class VecEnvAdapter(VectorEnv):
    """`result` is what the `VecEnv` itself returned last."""

    def __init__(self, venv: Any) -> None:
        self.venv, self._base = venv, venv.unwrapped
        self.result: Any = None
        self.num_envs, self.render_mode = venv.num_envs, venv.render_mode
        self.single_observation_space, self.single_action_space = venv.observation_space, venv.action_space
        self.observation_space = batch_space(venv.observation_space, self.num_envs)
        self.action_space = batch_space(venv.action_space, self.num_envs)
        self.metadata = dict(venv.metadata) | {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.spec = None
        if not hasattr(venv, "has_attr") or venv.has_attr("spec"):
            self.spec = venv.get_attr("spec", [0])[0]
        for env in getattr(self._base, "envs", ()):
            copy_final_steps(env)

    @property
    def next_seeds(self) -> list[int | None] | None:
        """Those that `seed` has set for the next reset."""
        return getattr(self._base, "_seeds", None)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        if isinstance(seed, int):
            self.venv.seed(seed)
        if options:
            self.venv.set_options(options)
        self.result = self.venv.reset()
        return self.result, list(self._base.reset_infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        observations, rewards, done, infos = self.result = self.venv.step(actions)
        infos = list(map(dict, infos))  # The trainer keeps its own.
        were_cut = [info.pop(_TRUNCATED, False) for info in infos]
        truncated = np.zeros(self.num_envs, bool)
        for slot in np.nonzero(done)[0].tolist():
            truncated[slot] = were_cut[slot]
            last = infos[slot]
            infos[slot] = self._base.reset_infos[slot] | {"final_obs": last.pop(_FINAL, None), "final_info": last}
        return observations, rewards, done ^ truncated, truncated, infos

    def render(self) -> Any:
        return self.venv.get_images()

    def close_extras(self, **_: Any) -> None:
        self.venv.close()
