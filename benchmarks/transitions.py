"""Offline RL over a million transitions of Ant's size, in batches of 256."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import rollmill

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target

STEPS, BATCH, N_STEP, GAMMA = 1000, 256, 3, 0.99
IN_ORDER, NUMPY = "rollmill in order, 50,000 at a time", "NumPy arrays in RAM"


def _ant(setting: Setting) -> tuple[Path, dict[str, np.ndarray]]:
    """A corpus, and the same as flat arrays. As in Ant, 27 values move and 84 contact forces are zero."""
    rng, episodes = np.random.default_rng(0), max(2, int(1000 * setting.scale))
    observations = np.zeros((episodes, STEPS + 1, 111), np.float32)
    observations[..., :27] = rng.standard_normal((episodes, STEPS + 1, 27), np.float32)
    columns = {
        "observation": observations,
        "action": rng.standard_normal((episodes, STEPS, 8), np.float32),
        "reward": rng.standard_normal((episodes, STEPS), np.float32),
        "terminated": np.zeros((episodes, STEPS), bool),
        "truncated": np.tile(np.arange(STEPS) == STEPS - 1, (episodes, 1)),
    }
    with rollmill.Writer(setting.scratch / "corpus") as writer:
        for number in range(episodes):
            writer.add({name: values[number] for name, values in columns.items()})
    columns |= {"observation": observations[:, :-1], "next_observation": observations[:, 1:]}
    return setting.scratch / "corpus", {name: values.reshape(-1, *values.shape[2:]) for name, values in columns.items()}


@contextmanager
def _stream(setting: Setting) -> Iterator[dict[str, Contender]]:
    """One epoch from cold, opening the corpus included."""
    path = _ant(setting)[0]

    def shuffled(_: Path) -> Done:
        return Done(sum(len(batch["action"]) for batch in rollmill.open(path).transitions().stream(BATCH)))

    def in_order(_: Path) -> Done:
        transitions = rollmill.open(path).transitions()
        for start in range(0, len(transitions), 50_000):
            transitions[start : start + 50_000]
        return Done(len(transitions))

    yield {ROLLMILL: shuffled, IN_ORDER: in_order}


def _one_step(arrays: dict[str, np.ndarray], picks: np.ndarray) -> dict[str, np.ndarray]:
    return {name: values[picks] for name, values in arrays.items()}


def _n_steps(arrays: dict[str, np.ndarray], picks: np.ndarray) -> dict[str, np.ndarray]:
    """As a replay buffer works it out, given where each step's episode ends."""
    spans = np.minimum(arrays["end"][picks] - picks, N_STEP)
    ahead, last = np.arange(N_STEP), picks + spans - 1
    rewards = arrays["reward"][np.minimum(picks[:, None] + ahead, last[:, None])]
    batch = {name: arrays[name][picks] for name in ("observation", "action")}
    batch |= {name: arrays[name][last] for name in ("next_observation", "terminated", "truncated")}
    return batch | {"reward": (rewards * (ahead < spans[:, None])) @ GAMMA**ahead, "discount": GAMMA**spans}


@contextmanager
def _random(n_step: int | None, setting: Setting) -> Iterator[dict[str, Contender]]:
    path, arrays = _ant(setting)
    transitions = rollmill.open(path).load().transitions(n_step=n_step, gamma=GAMMA)
    batches = np.random.default_rng(0).integers(len(transitions), size=(max(1, int(3000 * setting.scale)), BATCH))
    peer = partial(_one_step, arrays)
    if n_step:
        peer = partial(_n_steps, arrays | {"end": (np.arange(len(transitions)) // STEPS + 1) * STEPS})
    ours = transitions[batches[0]]
    for name, values in peer(batches[0]).items():
        np.testing.assert_allclose(ours[name], values, atol=1e-5)

    def reading(read: Callable[[np.ndarray], Any], _: Path) -> Done:
        for picks in batches:
            read(picks)
        return Done(len(batches))

    yield {ROLLMILL: partial(reading, transitions.__getitem__), NUMPY: partial(reading, peer)}


BENCHMARKS = [
    Benchmark("Ant transitions, shuffled stream", "transition", _stream, (Target(IN_ORDER, 3),)),
    Benchmark("Ant transitions, random after load", "batch", partial(_random, None), (Target(NUMPY, 2),)),
    Benchmark("Ant transitions, 3 steps, random after load", "batch", partial(_random, N_STEP), (Target(NUMPY, 2),)),
]
