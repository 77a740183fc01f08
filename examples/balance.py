"""Collect CartPole with a scripted, noisy policy, and keep the episodes in which it held the pole up.

    python examples/balance.py balanced

From this folder, the command line does the same:

    rollmill collect CartPole-v1 balanced --episodes 100 --policy balance:Balancer --policy-kwargs temperature=0.1 \\
        --envs-per-worker 16 --max-steps 200 --where "num_steps = 200"
"""

import sys

import numpy as np

import rollmill


class Balancer:
    """A linear policy that acts on batches. Each episode has a generator of its own, so batching changes nothing."""

    def __init__(self, observation_space, action_space, temperature):
        self.weights = np.array([0.05, 0.2, 2.0, 0.4]) / temperature
        self.generators = {}

    def reset(self, slots, seeds):
        self.generators |= {slot: np.random.default_rng(seed) for slot, seed in zip(slots, seeds, strict=True)}

    def act(self, observations, slots):
        right = 1 / (1 + np.exp(-(observations * self.weights).sum(axis=1)))
        actions = (np.array([self.generators[slot].random() for slot in slots]) < right).astype(np.int64)
        return rollmill.PolicyOutput(actions, {"log_prob": np.log(np.where(actions, right, 1 - right))})


def main(url):
    report = rollmill.collect(
        "CartPole-v1",
        url,
        episodes=100,
        policy="balance:Balancer",
        policy_kwargs={"temperature": 0.1},
        envs_per_worker=16,
        max_steps=200,
        where="num_steps = 200",
    )
    print(
        f"kept {report['dataset']['kept']} of {report['episodes']}, mean return {report['dataset']['mean_return']:.1f}"
    )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "balanced")
