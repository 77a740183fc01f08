"""PettingZoo's parallel environments. That package is used only if the caller has it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ...capture.agents import AgentFlags, ends_episode


def is_parallel(env: object) -> bool:
    return "pettingzoo" in sys.modules and isinstance(env, sys.modules["pettingzoo"].ParallelEnv)


def parallel_wrapper_class() -> Any:
    return sys.modules["pettingzoo.utils"].BaseParallelWrapper


def factory_name(factory: Any) -> str | None:
    """`module:parallel_env` for such a function. All of them are one closure, around classes that share a name."""
    if getattr(factory, "__module__", None) != "pettingzoo.utils.conversions":
        return None
    inner = factory
    while inspect.isfunction(inner) and len(inner.__closure__ or ()) == 1:
        [inner] = inspect.getclosurevars(inner).nonlocals.values()
    module = getattr(inner, "__module__", "__main__")
    if module == "__main__" or getattr(sys.modules.get(module), "parallel_env", None) is not factory:
        return None
    return f"{module}:parallel_env"


class AgentActions(spaces.Dict):
    """The action space of each possible agent."""

    def sample_for(self, observations: Mapping[Any, Any]) -> dict[Any, Any]:
        """A random action for each agent that is there, among those that its `action_mask` allows."""
        actions = {}
        for agent, observation in observations.items():
            if agent in self.spaces:
                actions[agent] = _sample(self.spaces[agent], observation)
        return actions


def _sample(space: spaces.Space[Any], observation: object) -> Any:
    if not isinstance(observation, Mapping) or "action_mask" not in observation:
        return space.sample()
    mask = observation["action_mask"]
    if isinstance(space, spaces.Discrete):
        return space.sample(np.asarray(mask, np.int8))
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
        masks = np.split(np.hstack(list(mask)).astype(np.int8), np.cumsum(space.nvec)[:-1])
        return space.sample(tuple(masks))
    return space.sample()


class ParallelAdapter(gym.Env[Any, Any]):
    """All agents as one environment, whose every value is a dict by agent. `result` is what `agents_env` last returned.

    Actions for agents that are not in play are held back, unless `passes_all`.
    """

    def __init__(self, agents_env: Any, *, passes_all: bool = False) -> None:
        self.agents_env, self._passes_all = agents_env, passes_all
        self.result: Any = None
        agents = getattr(agents_env, "possible_agents", ())
        self.observation_space = spaces.Dict([(agent, agents_env.observation_space(agent)) for agent in agents])
        self.action_space = AgentActions([(agent, agents_env.action_space(agent)) for agent in agents])
        self.metadata = dict(getattr(agents_env, "metadata", {}))
        self.render_mode = getattr(agents_env, "render_mode", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.result = self.agents_env.reset(seed=seed, options=options)
        return self.result

    def step(self, action: Any) -> Any:
        in_play = set(self.agents_env.agents)
        if not self._passes_all:
            action = {agent: each for agent, each in action.items() if agent in in_play}
        observations, rewards, terminated, truncated, infos = self.result = self.agents_env.step(action)
        terminated, truncated = AgentFlags(terminated, in_play), dict(truncated)
        if not self.agents_env.agents and not ends_episode(terminated, truncated):
            truncated |= {agent: True for agent in [*in_play, *terminated, *truncated] if not terminated.get(agent)}
        return observations, rewards, terminated, truncated, infos

    def render(self) -> Any:
        return self.agents_env.render()

    def close(self) -> None:
        self.agents_env.close()
