"""Batched counters that behave like each family of simulators. Observation t is (t, the action before, the length)."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

import rollmill

OBSERVATIONS, ACTIONS = spaces.Dict(state=spaces.Box(0, 1e9, (3,), np.float32)), spaces.Box(0, 1, (1,), np.float32)


class DeviceTensor:
    """Like a torch tensor on a GPU, it gives its values only by way of `cpu`, and cannot be indexed here."""

    def __init__(self, values, device="cuda"):
        self.values, self.device = values, device
        self.shape, self.dtype = values.shape, values.dtype

    def detach(self):
        return self

    def cpu(self):
        return DeviceTensor(self.values, "cpu")

    def numpy(self):
        if self.device != "cpu":
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.values


def host(values):
    if isinstance(values, DeviceTensor):
        return values.values
    return values


class Counters:
    """The state of all slots, in arrays that are reused. Lengths are drawn from one generator, as on a GPU."""

    def __init__(self, num_envs=3, longest=6, dense=True):
        self.num_envs, self.longest, self.dense = num_envs, longest, dense
        self.single_observation_space, self.single_action_space = OBSERVATIONS, ACTIONS
        self.state, self.generator = np.zeros((num_envs, 3), np.float32), np.random.default_rng(0)

    def restart(self, slots=slice(None), seed=None):
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        self.state[slots] = 0
        self.state[slots, 2] = self.generator.integers(2, self.longest + 1, self.num_envs)[slots]

    def advance(self, actions):
        self.state[:, 0] += 1
        self.state[:, 1] = host(actions)[:, 0]
        done = self.state[:, 0] == self.state[:, 2]
        return self.state[:, 0] * (done | self.dense), done


class NextStepCounters(Counters, VectorEnv):
    """Gymnasium's default, without saying so."""

    def reset(self, *, seed=None, options=None):
        self.restart(seed=seed)
        self.done = np.zeros(self.num_envs, bool)
        return {"state": self.state}, {"seen": self.state[:, 0]}

    def step(self, actions):
        rewards, done = self.advance(actions)
        self.restart(self.done)
        rewards[self.done] = 0
        self.done = done & ~self.done
        infos = {"seen": self.state[:, 0], "success": self.done & (self.state[:, 2] % 2 == 0)}
        return {"state": self.state}, rewards, self.done, np.zeros(self.num_envs, bool), infos


class ManiSkillCounters(Counters, VectorEnv):
    """As ManiSkillVectorEnv: tensors, finals that cover the whole batch under a mask, and resets by `env_idx`."""

    def __init__(self, num_envs=3, auto_reset=True, **keywords):
        super().__init__(num_envs, **keywords)
        self.auto_reset = auto_reset

    def show(self):
        state = self.state.copy()
        success = (state[:, 0] == state[:, 2]) & (state[:, 2] % 2 == 0)
        return {"state": DeviceTensor(state)}, {"seen": DeviceTensor(state[:, 0]), "success": DeviceTensor(success)}

    def reset(self, *, seed=None, options=None):
        self.restart(host((options or {}).get("env_idx", slice(None))), seed)
        return self.show()

    def step(self, actions):
        rewards, done = self.advance(actions)
        observations, infos = self.show()
        if done.any() and self.auto_reset:
            finals = {"final_observation": observations, "final_info": infos}
            observations, infos = self.reset(options={"env_idx": DeviceTensor(np.flatnonzero(done))})
            infos |= finals | {"_final_observation": DeviceTensor(done), "_final_info": DeviceTensor(done)}
        return observations, DeviceTensor(rewards), DeviceTensor(done), DeviceTensor(done & False), infos


class IsaacLabCounters(Counters, gym.Env):
    """As ManagerBasedRLEnv: no VectorEnv, reused extras in which `final_obs` goes stale, and resets by `env_ids`."""

    is_vector_env = True

    def __init__(self, num_envs=3, compute_final_obs=True, **keywords):
        super().__init__(num_envs, **keywords)
        self.compute_final_obs, self.extras = compute_final_obs, {}
        self.observation_space = gym.vector.utils.batch_space(OBSERVATIONS, num_envs)
        self.action_space = gym.vector.utils.batch_space(ACTIONS, num_envs)

    def reset(self, seed=None, env_ids=None, options=None):
        self.restart(slice(None) if env_ids is None else host(env_ids), seed)
        self.extras.pop("success", None)
        self.extras.pop("seen", None)
        return {"state": DeviceTensor(self.state)}, self.extras

    def step(self, actions):
        rewards, done = self.advance(actions)
        self.extras["seen"] = DeviceTensor(self.state[:, 0].copy())
        self.extras["success"] = DeviceTensor(done & (self.state[:, 2] % 2 == 0))
        if done.any():
            self.extras["log"] = {"Episode_Termination/time_out": DeviceTensor(np.array(done.sum()))}
            if self.compute_final_obs:
                self.extras["final_obs"] = {"state": DeviceTensor(self.state.copy())}
            self.restart(done)
        flags = DeviceTensor(done), DeviceTensor(done & False)
        return {"state": DeviceTensor(self.state)}, DeviceTensor(rewards), *flags, self.extras


class SilentCounters(Counters, VectorEnv):
    """Resets in the same step, and neither says so nor gives the last observation."""

    def reset(self, *, seed=None, options=None):
        self.restart(seed=seed)
        return {"state": self.state}, {}

    def step(self, actions):
        rewards, done = self.advance(actions)
        infos = {"seen": self.state[:, 0].copy(), "success": done & (self.state[:, 2] % 2 == 0)}
        self.restart(done)
        return {"state": self.state}, rewards, done, done & False, infos


def assert_aligned(episodes, *, has_last=True, dense=True, name="observation/state"):
    """Each is whole, and has its own observations, actions, rewards, infos and success."""
    assert len(episodes)
    for episode in episodes:
        state, steps = episode[name], episode.num_steps
        counted = np.arange(steps + 1)
        assert state[:, 0].tolist() == counted[: steps + has_last].tolist()
        assert (state[:, 2] == steps).all()
        assert state[1:, 1].tolist() == episode["action"][: len(state) - 1, 0].tolist()
        assert episode["reward"].tolist() == (counted[1:] * ((counted[1:] == steps) | dense)).tolist()
        assert episode["terminated"].tolist() == (counted[1:] == steps).tolist()
        assert episode["info/seen"][1:].tolist() == counted[1:].tolist()
        assert (episode.success, episode.total_reward) == (steps % 2 == 0, episode["reward"].sum())


class EchoPolicy:
    """Has a generator for each episode, and counts its steps."""

    def __init__(self, observation_space, action_space):
        self.generators, self.steps = {}, {}

    def reset(self, slots, seeds):
        for slot, seed in zip(slots, seeds, strict=True):
            self.generators[slot], self.steps[slot] = np.random.default_rng(seed), 0

    def act(self, observations, slots):
        steps = np.array([self.steps[slot] for slot in slots])
        for slot in slots:
            self.steps[slot] += 1
        actions = np.array([self.generators[slot].random(1, np.float32) for slot in slots])
        return rollmill.PolicyOutput(actions, {"t": steps})


class Fragile(NextStepCounters):
    """Raises, or with `marks` kills its process once, in blocks whose seed is divisible by three."""

    def __init__(self, num_envs, marks=None):
        super().__init__(num_envs)
        self.marks = marks

    def reset(self, *, seed=None, options=None):
        self.seed = seed
        return super().reset(seed=seed)

    def step(self, actions):
        if self.seed % 3 == 0 and self.state[:, 0].max() == 2:
            if self.marks is None:
                raise ValueError("the solver diverged")
            if not any(Path(self.marks).iterdir()):
                Path(self.marks, "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().step(actions)
