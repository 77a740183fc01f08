"""Environments of PettingZoo and dm_env whose every value tells its step."""

import dm_env
import numpy as np
from dm_env import specs
from gymnasium import spaces
from pettingzoo import ParallelEnv

LIVES = {"first": (0, 3), "whole": (0, 6), "late": (2, 5)}  # The observations with which each joins and leaves.


class Relay(ParallelEnv):
    """An agent sees the step, earns that plus a tenth of its action, and may only play the step modulo 3."""

    possible_agents = (*LIVES, "never")

    def __init__(self, flags_its_end=True):
        self.metadata, self.flags_its_end = {"name": "relay"}, flags_its_end

    def observation_space(self, agent):
        return spaces.Dict(step=spaces.Box(0, 9, (1,)), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def _seen(self):
        there = [agent for agent, (joins, leaves) in LIVES.items() if joins <= self.t <= leaves]
        self.agents = [agent for agent in there if self.t < LIVES[agent][1]]
        observation = {"step": np.float32([self.t]), "action_mask": np.int8(np.arange(3) == self.t % 3)}
        return dict.fromkeys(there, observation), {agent: {"t": self.t} for agent in there}

    def reset(self, seed=None, options=None):
        self.t = (options or {}).get("start", 0)
        return self._seen()

    def step(self, actions):
        assert actions == dict.fromkeys(self.agents, self.t % 3), actions
        self.t += 1
        observations, infos = self._seen()
        rewards = {agent: self.t + actions.get(agent, 0) / 10 for agent in observations}
        terminated = {agent: agent != "whole" and agent not in self.agents for agent in observations}
        truncated = dict.fromkeys(observations, self.flags_its_end and not self.agents)
        return observations, rewards, terminated, truncated, infos


class ForEveryone:
    """A batched policy that answers for every possible agent."""

    def __init__(self, observation_space, action_space):
        self.agents = list(action_space)

    def act(self, observations, slots):
        return dict.fromkeys(self.agents, observations["whole"]["action_mask"].argmax(axis=1))


class Countdown(dm_env.Environment):
    def __init__(self, discount=0.0):
        self.discount = discount

    def observation_spec(self):
        return {"t": specs.Array((1,), np.int32)}

    def action_spec(self):
        return specs.DiscreteArray(2)

    def reset(self):
        self.t = 0
        return dm_env.restart({"t": np.int32([0])})

    def step(self, action):
        self.t += 1
        if self.t == 3:
            return dm_env.TimeStep(dm_env.StepType.LAST, 3.0, self.discount, {"t": np.int32([3])})
        return dm_env.transition(float(self.t), {"t": np.int32([self.t])})
