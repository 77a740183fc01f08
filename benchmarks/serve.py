"""One served policy for 64 simulators, beside a thread for each and a batching queue. Start-up is left out of both.

The policy stands in for one device, which takes 100 ms and 1 ms a row, and returns chunks of 8. A step sleeps for 5 ms.
rollmill's clock runs from the start of its last worker until `collect` returns, so it includes the last commit.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import rollmill
from rollmill.pipelines.runtime.ray.session import ray_session

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target

WORKERS, SLOTS, CHUNK, EPISODE_STEPS = 16, 4, 8, 80
THREADS = "64 threads and a queue, not recording"


class SleepingSimulator(gym.Env[Any, Any]):
    """With `folder`, the first in each process waits there until all workers have started."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (16,)), gym.spaces.Box(-1, 1, (7,))

    def __init__(self, folder: str | None = None) -> None:
        if folder:
            _wait_for_workers(Path(folder))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.random(16, np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        time.sleep(0.005)
        self.steps += 1
        return self.np_random.random(16, np.float32), 0.0, False, self.steps == EPISODE_STEPS, {}


def _wait_for_workers(folder: Path) -> None:
    if len(list(folder.iterdir())) < WORKERS:
        (folder / str(time.time())).touch()
    while len(list(folder.iterdir())) < WORKERS:
        time.sleep(0.02)


class Device:
    def __init__(self, *spaces: Any) -> None:
        pass

    def act(self, observations: Any, slots: list[int]) -> Any:
        time.sleep(0.1 + 0.001 * len(slots))
        return np.zeros((len(slots), CHUNK, 7), np.float32)


def play_on_threads(episodes: int) -> None:
    requests: queue.SimpleQueue[tuple[Any, Future[Any]] | None] = queue.SimpleQueue()

    def serve() -> None:
        for first in iter(requests.get, None):
            batch = [first, *filter(None, (requests.get() for _ in range(requests.qsize())))]
            chunks = Device().act(np.stack([observation for observation, _ in batch]), list(range(len(batch))))
            for (_, reply), chunk in zip(batch, chunks, strict=True):
                reply.set_result(chunk)

    def play(seed: int) -> None:
        env = SleepingSimulator()
        observation, _ = env.reset(seed=seed)
        for _ in range(EPISODE_STEPS // CHUNK):
            reply: Future[Any] = Future()
            requests.put((observation, reply))
            for action in reply.result():
                observation = env.step(action)[0]

    threading.Thread(target=serve, daemon=True).start()
    with ThreadPoolExecutor(WORKERS * SLOTS) as pool:
        list(pool.map(play, range(episodes)))
    requests.put(None)


@contextmanager
def served(setting: Setting) -> Iterator[dict[str, Contender]]:
    episodes = WORKERS * SLOTS * max(2, round(6 * setting.scale))

    def threads(output: Path) -> Done:
        play_on_threads(episodes)
        return Done(episodes * EPISODE_STEPS)

    def collect(output: Path) -> Done:
        starts = output / "starts"
        starts.mkdir()
        rollmill.collect(
            SleepingSimulator,
            output / "corpus",
            episodes,
            env_kwargs={"folder": str(starts)},
            policy=Device,
            policy_replicas=1,
            execute_steps=CHUNK,
            workers=WORKERS,
            envs_per_worker=SLOTS,
            progress=False,
        )
        return Done(episodes * EPISODE_STEPS, time.time() - max(float(file.name) for file in starts.iterdir()))

    with ray_session(None, WORKERS):
        yield {ROLLMILL: collect, THREADS: threads}


BENCHMARKS = [Benchmark("a served policy on 16 workers of 4", "step", served, (Target(THREADS, 1 / 0.8),), "wall")]
