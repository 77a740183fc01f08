"""What recording a batched simulator costs, through `close`. Actions are drawn beforehand."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import simplejpeg

import rollmill

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target
from .inputs import camera_frames, peer_python

BARE, FLOOR, JPEG_FLOOR, UNRECORDED = "bare simulator", "copy and write Parquet", "copy and encode", "not recorded"
SIDE, EPISODE_STEPS = 256, 100
TORCH_PYTHON = peer_python("lerobot")  # It has Stable-Baselines3 too.


def play(envs: Any, actions: Any, each: Callable[..., object] | None = None) -> Done:
    envs.reset()
    for action in actions:
        result = envs.step(action)
        if each:
            each(action, *result[:4])
    return Done(len(actions) * envs.num_envs)


def record(envs: Any, actions: Any, output: Path, **options: Any) -> Done:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rollmill.errors.RecordingWarning)  # These loops may outrun the encoder.
        with rollmill.VectorRecorder(envs, output / "corpus", spool=output / "spool", **options) as recorder:
            return play(recorder, actions)


def copy_and_write(envs: Any, actions: Any, output: Path) -> Done:
    batches: list[list[Any]] = []
    done = play(envs, actions, lambda *values: batches.append([value.copy() for value in values]))
    columns = {}
    names = ("action", "observation", "reward", "terminated", "truncated")
    for name, parts in zip(names, zip(*batches, strict=True), strict=True):
        values = np.concatenate(parts)
        columns[name] = pa.array(values.reshape(-1))
        if values.ndim > 1:
            columns[name] = pa.FixedSizeListArray.from_arrays(columns[name], values.shape[1])
    pq.write_table(pa.table(columns), output / "steps.parquet", compression="zstd", use_dictionary=False)
    return done


def contenders(make: Callable[[], Any], actions: Any) -> dict[str, Contender]:
    return {
        ROLLMILL: lambda output: record(make(), actions, output),
        BARE: lambda output: play(make(), actions),
    }


@contextmanager
def cartpoles(setting: Setting) -> Iterator[dict[str, Contender]]:
    actions = np.random.default_rng(0).integers(0, 2, (max(20, int(1000 * setting.scale)), 4096))
    make = partial(gym.make_vec, "CartPole-v1", 4096)
    yield contenders(make, actions) | {FLOOR: lambda output: copy_and_write(make(), actions, output)}


@contextmanager
def cheetahs(setting: Setting) -> Iterator[dict[str, Contender]]:
    envpool = import_module("envpool")
    actions = np.random.default_rng(0).uniform(-1, 1, (max(5, int(1100 * setting.scale)), 256, 6))
    yield contenders(lambda: envpool.make_gymnasium("HalfCheetah-v4", num_envs=256, num_threads=1), actions)


class CameraRigs(gym.vector.VectorEnv):  # type: ignore[type-arg]
    """Shows ready-made frames, so that it costs next to nothing itself."""

    def __init__(self, frames: Any, num_envs: int) -> None:
        camera = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        self.single_observation_space = gym.spaces.Dict(front=camera, wrist=camera)
        self.single_action_space = gym.spaces.Discrete(2)
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": "NextStep"}
        self._frames, self._time = frames, 0

    def observe(self) -> dict[str, Any]:
        front, wrist = ((self._time + lead) % (len(self._frames) - self.num_envs) for lead in (0, 16))
        return {"front": self._frames[front:][: self.num_envs], "wrist": self._frames[wrist:][: self.num_envs]}

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._time = 0
        return self.observe(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self._time = (self._time + 1) % (EPISODE_STEPS + 1)
        ended = np.full(self.num_envs, self._time == EPISODE_STEPS)
        return self.observe(), np.zeros(self.num_envs), np.zeros(self.num_envs, bool), ended, {}


@contextmanager
def camera_rigs(setting: Setting) -> Iterator[dict[str, Contender]]:
    frames = np.ascontiguousarray(camera_frames(setting, 64)[:, 100 : 100 + SIDE, 200 : 200 + SIDE])
    actions = np.zeros((max(2, int(200 * setting.scale)), 16), int)

    def encode(action: Any, seen: dict[str, Any], *_: Any) -> None:
        for batch in seen.values():
            for frame in batch.copy():
                simplejpeg.encode_jpeg(frame, 90, "RGB", "420")

    yield {
        ROLLMILL: lambda output: record(CameraRigs(frames, 16), actions, output, images="jpeg:90"),
        JPEG_FLOOR: lambda output: play(CameraRigs(frames, 16), actions, encode),
    }


@contextmanager
def ppo(setting: Setting) -> Iterator[dict[str, Contender]]:
    assert TORCH_PYTHON
    steps, folder = max(1, int(16 * setting.scale)) * 2048, Path(__file__).parent
    command = [TORCH_PYTHON, str(folder / "peers/ppo.py"), str(steps)]
    variables = os.environ | {"PYTHONPATH": str(folder.parent)}  # This rollmill, whichever is installed there.
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=variables) as trainer:

        def learn(output: Path | str) -> Done:
            assert trainer.stdout
            print(output, file=trainer.stdin, flush=True)
            return Done(steps, float(trainer.stdout.readline()))

        yield {ROLLMILL: learn, UNRECORDED: lambda output: learn("")}


BENCHMARKS = [
    Benchmark("record 4,096 CartPoles", "step", cartpoles, (Target(FLOOR, 2.5),)),
    Benchmark("record 16 rigs of two cameras as JPEG", "step", camera_rigs, (Target(JPEG_FLOOR, 1.15),)),
]
if find_spec("envpool"):
    BENCHMARKS.append(Benchmark("record EnvPool HalfCheetah", "step", cheetahs, (Target(BARE, 1.1),)))
if TORCH_PYTHON:
    BENCHMARKS.append(Benchmark("record PPO", "step", ppo, (Target(UNRECORDED, 1.25),)))
