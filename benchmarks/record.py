"""What recording costs, through `close`. Minari takes part where the `peers` dependency group is installed."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import simplejpeg

import rollmill

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target
from .inputs import camera_frames, psnr

BARE, FLOOR, MINARI = "bare environment", "copy and encode", "Minari"
SIDE, EPISODE_STEPS = 256, 300


def play(env: gym.Env[Any, Any], steps: int, each: Callable[[Any], object] | None = None) -> None:
    """Actions are drawn beforehand, which keeps the bare loop as cheap as it can be."""
    actions = np.random.default_rng(0).integers(0, 2, steps).tolist()
    env.reset(seed=0)
    for action in actions:
        observation, _, terminated, truncated, _ = env.step(action)
        if each:
            each(observation)
        if terminated or truncated:
            env.reset()


def with_rollmill(env: gym.Env[Any, Any], output: Path, steps: int, **options: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rollmill.errors.RecordingWarning)  # These loops outrun any encoder.
        with rollmill.Recorder(env, output / "corpus", spool=output / "spool", **options) as recorder:
            play(recorder, steps)


def with_minari(make: Callable[[], gym.Env[Any, Any]], steps: int) -> dict[str, Contender]:
    def record(output: Path) -> Done:
        import minari

        os.environ["MINARI_DATASETS_PATH"] = str(output)
        with warnings.catch_warnings(), minari.DataCollector(make()) as env:
            warnings.simplefilter("ignore")
            play(env, steps)
            env.create_dataset("benchmark-v0")
        return Done(steps)

    return {MINARI: record} if find_spec("minari") and find_spec("jax") else {}


@contextmanager
def cartpole(setting: Setting) -> Iterator[dict[str, Contender]]:
    steps = int(200_000 * setting.scale)

    def bare(output: Path) -> Done:
        play(gym.make("CartPole-v1"), steps)
        return Done(steps)

    def record(output: Path) -> Done:
        with_rollmill(gym.make("CartPole-v1"), output, steps)
        return Done(steps)

    yield {ROLLMILL: record, BARE: bare, **with_minari(lambda: gym.make("CartPole-v1"), max(50, steps // 100))}


class TwoCameras(gym.Env[Any, Any]):
    """Shows ready-made frames, so that it costs next to nothing itself."""

    def __init__(self, frames: Any) -> None:
        camera = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        self.observation_space = gym.spaces.Dict(front=camera, wrist=camera, joints=gym.spaces.Box(-1, 1, (7,)))
        self.action_space = gym.spaces.Discrete(2)
        self._frames, self._joints, self._time = frames, np.zeros(7, np.float32), 0

    def observe(self) -> dict[str, Any]:
        front, wrist = (self._frames[(self._time + lead) % len(self._frames)] for lead in (0, len(self._frames) // 2))
        return {"front": front, "wrist": wrist, "joints": self._joints}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._time = 0
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._time += 1
        return self.observe(), 0.0, False, self._time == EPISODE_STEPS, {}


@contextmanager
def cameras(setting: Setting) -> Iterator[dict[str, Contender]]:
    steps = max(10, int(3000 * setting.scale))
    frames = np.ascontiguousarray(camera_frames(setting, 64)[:, 100 : 100 + SIDE, 200 : 200 + SIDE])

    def encode(frame: Any) -> bytes:
        return bytes(simplejpeg.encode_jpeg(frame.copy(), 90, "RGB", "420"))

    def floor(output: Path) -> Done:
        play(TwoCameras(frames), steps, lambda seen: (encode(seen["front"]), encode(seen["wrist"])))
        return Done(
            steps, psnr=lambda: psnr(frames[:8], np.array([simplejpeg.decode_jpeg(encode(f)) for f in frames[:8]]))
        )

    def record(output: Path) -> Done:
        with_rollmill(TwoCameras(frames), output, steps, images="jpeg:90")
        return Done(
            steps, psnr=lambda: psnr(frames[:8], rollmill.open(output / "corpus")[0].read("observation/front", 0, 8))
        )

    yield {ROLLMILL: record, FLOOR: floor, **with_minari(lambda: TwoCameras(frames), max(10, steps // 15))}


BENCHMARKS = [
    Benchmark("record CartPole", "step", cartpole, (Target(BARE, 2.5), Target(MINARI, 0.1))),
    Benchmark("record two cameras as JPEG", "step", cameras, (Target(FLOOR, 1.15),)),
]
