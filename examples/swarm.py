"""Collect from a simulator that steps a thousand environments in one array, with a policy that steers them all at once.

    python examples/swarm.py swarm

From this folder, the command line does the same:

    rollmill collect swarm:Swarm swarm --vectorized --envs-per-worker 1024 --steps 300000 --policy swarm:Homing

This little work stays in one process. With more, leave `workers` out, and Ray gives the same episodes.
"""

import sys

import gymnasium as gym
import numpy as np

import rollmill

LONGEST = 40


class Swarm(gym.vector.VectorEnv):
    """Points in a square, each of which is to reach the centre. One that is done starts anew in the same step."""

    single_observation_space = gym.spaces.Box(-2, 2, (2,), np.float32)
    single_action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.places, self.ages = self.scattered(self.num_envs), np.zeros(self.num_envs, int)
        return self.places, {}

    def scattered(self, count):
        return self.np_random.uniform(-1, 1, (count, 2)).astype(np.float32)

    def step(self, actions):
        self.places = np.clip(self.places + 0.05 * actions, -2, 2)
        self.ages += 1
        distances = np.linalg.norm(self.places, axis=1)
        arrived, is_late = distances < 0.05, self.ages == LONGEST
        infos = {"success": arrived, "final_obs": self.places.copy()}
        done = arrived | is_late
        self.places[done], self.ages[done] = self.scattered(done.sum()), 0
        return self.places, -distances, arrived, is_late, infos


class Homing:
    """Heads for the centre, shakily. NumPy's global generator is seeded for each block, so runs repeat exactly."""

    def __init__(self, observation_space, action_space, noise=0.8):
        self.noise = noise

    def act(self, observations, slots):
        wanted = -10 * observations + np.random.normal(0, self.noise, observations.shape)
        return np.clip(wanted, -1, 1).astype(np.float32)


def main(url):
    report = rollmill.collect(
        "swarm:Swarm", url, steps=300_000, vectorized=True, envs_per_worker=1024, policy="swarm:Homing", workers=0
    )
    totals = report["dataset"]
    print(f"{totals['kept']:,} episodes, {totals['steps']:,} steps, {totals['success_rate']:.0%} arrived")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "swarm")
