"""Policies that return chunks of actions, from which a counter's episodes show what was paired with what."""

import os
import time

import numpy as np

import rollmill

from .envs import FAULTS, assert_paired

HORIZON = 4


def chunk_for(t):
    """Action k of the chunk that was planned at step t is t / 100 + k / 1000."""
    return (np.asarray(t)[..., None, None] / 100 + np.arange(HORIZON)[:, None] / 1000).astype(np.float32)


def assert_chunked(episode, execute_steps):
    assert_paired(episode)
    steps = np.arange(episode.num_steps)
    planned_at = steps - steps % execute_steps
    np.testing.assert_allclose(episode["action"][:, 0], planned_at / 100 + steps % execute_steps / 1000, atol=1e-6)
    if "info/policy/calls" in episode:
        np.testing.assert_array_equal(episode["info/policy/calls"], steps // execute_steps)


class Chunks:
    """Counts each episode's calls. `fault` strikes after `at` batches: with `once`, until that file exists.

    Until it has had a batch of `awaited` rows it grows slower and slower, so that late or slow workers catch up.
    """

    def __init__(self, observation_space, action_space, awaited=0, fault=None, at=0, once=None):
        self.awaited, self.fault, self.at, self.once = awaited, fault, at, once
        self.calls, self.tasks, self.batches = {}, {}, 0

    def reset(self, slots, seeds, tasks):
        for slot, task in zip(slots, tasks, strict=True):
            self.calls[slot], self.tasks[slot] = 0, task

    def act(self, observations, slots):
        self.batches += 1
        if self.fault and self.batches > self.at and not (self.once and os.path.exists(self.once)):
            if self.once:
                open(self.once, "w").close()
            FAULTS[self.fault]()
        if len(slots) >= self.awaited:
            self.awaited = 0
        else:
            time.sleep(min(0.05 * 2**self.batches, 10))
        extras = {
            "calls": [self.calls[slot] for slot in slots],
            "instruction": [self.tasks[slot]["instruction"] or "" for slot in slots],
            "batch": [len(slots)] * len(slots),
            "process": [os.getpid()] * len(slots),
        }
        for slot in slots:
            self.calls[slot] += 1
        return rollmill.PolicyOutput(chunk_for(observations["state"][:, 0]), extras)
