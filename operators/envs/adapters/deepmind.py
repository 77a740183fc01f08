"""Environments of DeepMind's `dm_env` interface. That package is used only if the caller has it."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ...model.spaces import AnySpace


def is_dm_env(env: object) -> bool:
    return "dm_env" in sys.modules and isinstance(env, sys.modules["dm_env"].Environment)


class DmEnvAdapter(gym.Env[Any, Any]):
    """A last step terminates if its discount is zero, and else truncates. The discount is kept as an info."""

    def __init__(self, dm_env: Any) -> None:
        self.dm_env = dm_env
        self.observation_space = _space_of(dm_env.observation_spec())
        self.action_space = _space_of(dm_env.action_spec())
        if hasattr(dm_env, "control_timestep"):
            self.metadata = {"render_modes": [], "render_fps": 1 / dm_env.control_timestep()}
        # The interface has no seeds. dm_control keeps its generator in one of these two places.
        self._generator = getattr(dm_env, "random_state", getattr(getattr(dm_env, "task", None), "random", None))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None and isinstance(self._generator, np.random.RandomState):
            self._generator.seed(seed)
        return self.dm_env.reset(**(options or {})).observation, {}

    def step(self, action: Any) -> Any:
        step = self.dm_env.step(action)
        is_last = bool(step.last())
        terminated = is_last and not np.any(step.discount)
        return step.observation, step.reward, terminated, is_last and not terminated, {"discount": step.discount}

    def close(self) -> None:
        self.dm_env.close()


def _space_of(spec: Any) -> AnySpace:
    if hasattr(spec, "_asdict"):
        spec = spec._asdict()
    if isinstance(spec, Mapping):
        return spaces.Dict([(key, _space_of(member)) for key, member in spec.items()])
    if isinstance(spec, list | tuple):
        return spaces.Tuple(list(map(_space_of, spec)))
    if hasattr(spec, "num_values"):
        return spaces.Discrete(spec.num_values)
    dtype = np.dtype(spec.dtype)
    low: Any
    high: Any
    if dtype.kind == "f":
        low, high = -np.inf, np.inf
    elif dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind == "b":
        low, high = False, True
    else:
        return spaces.Space()
    low, high = getattr(spec, "minimum", low), getattr(spec, "maximum", high)
    return spaces.Box(np.full(spec.shape, low, dtype), np.full(spec.shape, high, dtype), spec.shape, dtype.type)
