"""Collect a suite of reaching tasks with a policy that is served to all workers and plans chunks of actions.

    python examples/reach_suite.py reaching

From this folder, the command line does the same:

    rollmill collect reach_suite:Reach reaching --name reach --tasks reach_tasks.jsonl --episodes 20 \\
        --policy reach_suite:Planner --policy-replicas 1 --execute-steps 4 --workers 2 --envs-per-worker 8
    rollmill report reaching --by weather,task
"""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import rollmill

PLACES = {"left": (-0.8, 0.0), "right": (0.8, 0.0), "top": (0.0, 0.8)}
HORIZON, SPEED = 8, 0.1


class Reach(gym.Env):
    """A point is to reach a place, in a wind. It sees only where it is, so the policy must read the instruction."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.wind, self.steps = np.array(PLACES[options["place"]]), options["wind"], 0
        self.position = self.np_random.uniform(-0.3, 0.3, 2)
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.position = self.position + SPEED * action + self.np_random.normal(0, self.wind, 2)
        self.steps += 1
        distance = float(np.linalg.norm(self.goal - self.position))
        success = distance < 0.06
        return self.position.astype(np.float32), -distance, success, self.steps == 24, {"success": success}


class Planner:
    """Stands in for a large model: for a batch of observations, it plans `HORIZON` actions each."""

    def __init__(self, observation_space, action_space):
        self.goals = {}

    def reset(self, slots, seeds, tasks):
        for slot, task in zip(slots, tasks, strict=True):
            self.goals[slot] = PLACES[task["instruction"].split()[-1]]

    def act(self, observations, slots):
        way = np.array([self.goals[slot] for slot in slots]) - observations
        chunks = np.zeros((len(slots), HORIZON, 2), np.float32)
        for step in range(HORIZON):
            chunks[:, step] = np.clip(way / SPEED, -1, 1)
            way -= SPEED * chunks[:, step]
        return chunks


def main(url):
    rollmill.collect(
        "reach_suite:Reach",
        url,
        episodes=20,
        name="reach",
        tasks=Path(__file__).with_name("reach_tasks.jsonl"),
        policy="reach_suite:Planner",
        policy_replicas=1,
        execute_steps=4,
        workers=2,
        envs_per_worker=8,
    )
    print(rollmill.report(url, by=["weather", "task"], format="markdown")["text"])


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "reaching")
