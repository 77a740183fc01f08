"""Collecting MuJoCo on two actors, beside two bare loops. Start-up is left out of both."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

import rollmill
from rollmill.pipelines.runtime.ray.session import ray_session

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target

ENV, EPISODE_STEPS, BARE = "HalfCheetah-v5", 1000, "two bare loops"


def bare_loop(seeds: range) -> None:
    env = gym.make(ENV)
    for seed in seeds:
        env.action_space.seed(seed)
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass


def random_policy(observation_space: Any, action_space: Any, folder: str) -> Any:
    """Waits until both actors have started, and notes the time."""
    Path(folder, str(time.time())).touch()
    while len(list(Path(folder).iterdir())) < 2:
        time.sleep(0.002)
    return lambda observation: action_space.sample()


@contextmanager
def mujoco(setting: Setting) -> Iterator[dict[str, Contender]]:
    episodes = 2 * max(4, int(150 * setting.scale))

    def bare(output: Path) -> Done:
        list(pool.map(bare_loop, [range(0, episodes, 2), range(1, episodes, 2)]))
        return Done(episodes * EPISODE_STEPS)

    def collect(output: Path) -> Done:
        (starts := output / "starts").mkdir()
        policy = partial(random_policy, folder=str(starts))
        rollmill.collect(ENV, output / "corpus", episodes, policy=policy, workers=2, progress=False)
        return Done(episodes * EPISODE_STEPS, time.time() - max(float(file.name) for file in starts.iterdir()))

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool, ray_session(None, 2):
        yield {ROLLMILL: collect, BARE: bare}


BENCHMARKS = [Benchmark("collect MuJoCo on two actors", "step", mujoco, (Target(BARE, 1 / 0.85),), "wall")]
