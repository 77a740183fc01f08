"""Environments and policies whose right episodes can be worked out by hand."""

import ctypes
import os
import random
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rollmill

from .cli import committed

# Workers and commands that run in this folder find this module as `support.envs`.
FOLDER = Path(__file__).parents[1]


class Counter(gym.Env):
    """Observation t is (t, the action before it, the episode's length). It reuses its arrays, and spoils actions."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, length=None, render_mode=None):
        self.observation_space = spaces.Dict(state=spaces.Box(-1e9, 1e9, (3,), np.float64))
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        self.render_mode = render_mode
        self.fixed_length = length
        self.state, self.seen = np.zeros(3), np.zeros(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        length = (options or {}).get("length") or self.fixed_length or self.np_random.integers(2, 7)
        self.state[:] = 0, 0, length
        return self._observe()

    def _observe(self):
        self.seen[0] = self.state[0]
        return {"state": self.state}, {"seen": self.seen}

    def step(self, action):
        self.state[:2] = self.state[0] + 1, action[0]
        action[0] = 99
        observation, info = self._observe()
        return observation, float(self.state[0]), bool(self.state[0] == self.state[2]), False, info

    def render(self):
        return np.full((16, 16, 3), self.state[0] % 256, np.uint8)


def assert_paired(episode, first=0):
    """Observation t is what was seen before action t."""
    state, steps = episode["observation/state"], episode.num_steps
    counted = np.arange(first, first + steps + 1)
    np.testing.assert_array_equal(state[:, 0], counted)
    np.testing.assert_array_equal(state[1:, 1], episode["action"][:, 0])
    np.testing.assert_array_equal(episode["info/seen"][:, 0], counted)
    np.testing.assert_array_equal(episode["reward"], counted[1:])
    np.testing.assert_array_equal(episode["terminated"], counted[1:] == state[0, 2])


def contents(url, dataset=None):
    return [
        (episode.key, episode.seed, {name: episode[name].tolist() for name in episode})
        for episode in rollmill.open(url)
        if dataset in (None, episode.dataset)
    ]


class Scripted(gym.Env):
    """Gives `observe(t)` and `inform(t)` for `length` steps."""

    def __init__(self, space, observe, length=3, inform=lambda t: {}, action_space=None):
        self.observation_space, self.action_space = space, action_space or spaces.Discrete(2)
        self.observe, self.inform, self.length = observe, inform, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(0), self.inform(0)

    def step(self, action):
        self.t += 1
        return self.observe(self.t), 0, self.t == self.length, False, self.inform(self.t)


def play(env, steps=None, **reset):
    """One episode, or its first steps."""
    env.reset(**reset)
    while steps != 0 and not any(env.step(env.action_space.sample())[2:4]):
        steps = steps and steps - 1


class Faulty(Counter):
    """Goes wrong in episodes with one of `seeds`. With `once`, only until that file exists."""

    def __init__(self, fault, seeds=(), once=None):
        super().__init__()
        self.fault, self.seeds, self.once = fault, seeds, once

    def reset(self, *, seed=None, options=None):
        self.is_doomed = seed in self.seeds
        return super().reset(seed=seed)

    def step(self, action):
        if self.is_doomed and not (self.once and os.path.exists(self.once)):
            if self.once:
                Path(self.once).touch()
            FAULTS[self.fault]()
        return super().step(action)


def _hang_in_native_code():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    ctypes.PyDLL(None).sleep(600)  # It keeps the interpreter lock.


FAULTS = {
    "raise": lambda: 1 / 0,
    "exit": lambda: sys.exit(0),
    "hang": lambda: time.sleep(600),
    "freeze": _hang_in_native_code,
    "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


class Slow(Counter):
    """With `tell`, the info of a reset names the process."""

    def __init__(self, seconds=0.01, tell=False):
        super().__init__()
        self.seconds, self.tell = seconds, tell

    def reset(self, *, seed=None, options=None):
        time.sleep(self.seconds)
        observation, info = super().reset(seed=seed)
        return observation, info | ({"process": os.getpid()} if self.tell else {})


class Stalling(Counter):
    """With STALL_AT in the environment, it is slow until that corpus has an episode, and then it hangs."""

    def reset(self, *, seed=None, options=None):
        if "STALL_AT" in os.environ:
            time.sleep(600 if committed(os.environ["STALL_AT"]) else 0.01)
        return super().reset(seed=seed)


def noisy_policy(observation_space, action_space, scale=1.0, checkpoint=None):
    """Draws from every generator that a function might use."""
    bias = float(Path(checkpoint).read_text()) if checkpoint else 0.0

    def act(observation):
        noise = action_space.sample() + np.random.rand() + random.random()
        return rollmill.PolicyOutput((bias + scale * noise).astype(np.float32), {"t": observation["state"][0]})

    return act


class BatchPolicy:
    """Has state and a generator for each episode."""

    def __init__(self, observation_space, action_space):
        self.generators, self.steps = {}, {}

    def reset(self, slots, seeds):
        for slot, seed in zip(slots, seeds, strict=True):
            self.generators[slot], self.steps[slot] = np.random.default_rng(seed), 0

    def act(self, observations, slots):
        assert observations["state"].shape == (len(slots), 3)
        actions = np.array([self.generators[slot].random(1, np.float32) for slot in slots])
        extras = {"t": [self.steps[slot] for slot in slots], "batch": np.full(len(slots), len(slots))}
        for slot in slots:
            self.steps[slot] += 1
        return rollmill.PolicyOutput(actions, extras)


def raising_policy(observation_space, action_space):
    def act(observation):
        if observation["state"][0] == 5:
            raise ValueError("out of ideas")
        return action_space.sample()

    return act
