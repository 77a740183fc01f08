"""Each job on ten times the data. A run has a process of its own, and its imports are not timed."""

from __future__ import annotations

import multiprocessing
import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import rollmill

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target, own_peak_bytes
from .inputs import camera_frames

TENTH = "a tenth of the data"
_DEMOS, _STEPS = 100, 200  # 0.42 GB at 84×84, for the tenth.
_QUIET = {"workers": 0, "progress": False}
# Given the input and an empty folder, a job prepares, and returns the call to be timed.
Job = Callable[[Any, Path], Callable[[], object]]


def _hdf5(setting: Setting, demos: int) -> Path:
    frames = camera_frames(setting, _STEPS)[:, 30:450:5, 110:530:5]
    actions = np.random.default_rng(0).normal(size=(_STEPS, 7))
    with h5py.File(path := setting.scratch / f"{demos}.hdf5", "w") as file:
        for number in range(demos):
            file[f"data/demo_{number}/actions"] = actions + number
            file[f"data/demo_{number}/obs/camera"] = np.roll(frames, number, axis=2)
    return path


def _corpus(setting: Setting, demos: int) -> Path:
    """In small shards, as a day of recording leaves it."""
    source, corpus = _hdf5(setting, demos), setting.scratch / f"{demos}-corpus"
    rollmill.convert(source, corpus, shard_size="10MB", progress=False)
    source.unlink()
    return corpus


def _zarr(setting: Setting, demos: int) -> Path:
    corpus, store = _corpus(setting, demos), setting.scratch / f"{demos}.zarr"
    rollmill.export(corpus, store, format="replay-buffer", chunks="161", compression="blosc:lz4", **_QUIET)
    shutil.rmtree(corpus)
    return store


def _collect(episodes: int, output: Path) -> Callable[[], object]:
    return partial(rollmill.collect, "CartPole-v1", output / "corpus", episodes, **_QUIET)


def _convert(source: Path, output: Path) -> Callable[[], object]:
    return partial(rollmill.convert, source, output / "corpus", **_QUIET)


def _optimize(source: Path, output: Path) -> Callable[[], object]:
    return partial(rollmill.optimize, shutil.copytree(source, output / "corpus", copy_function=os.link), **_QUIET)


def _rechunk(source: Path, output: Path) -> Callable[[], object]:
    return partial(rollmill.rechunk, source, output, chunk_size="2MB", compression="zstd:1", **_QUIET)


def _export(source: Path, output: Path) -> Callable[[], object]:
    return partial(rollmill.export, source, output / "demos.hdf5", format="robomimic", **_QUIET)


def _verify(source: Path, output: Path) -> Callable[[], object]:
    return partial(rollmill.verify, source, **_QUIET)


def _measured(job: Job, source: Any, output: Path) -> tuple[float, int]:
    call = job(source, output)
    started = time.process_time()
    call()
    seconds = time.process_time() - started
    return seconds, own_peak_bytes()


def _run(job: Job, source: Any, episodes: int, output: Path) -> Done:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, peak = pool.submit(_measured, job, source, output).result()
    return Done(episodes, seconds, peak_bytes=peak)


@contextmanager
def _prepare(
    make: Callable[[Setting, int], Any], job: Job, episodes: int, setting: Setting
) -> Iterator[dict[str, Contender]]:
    tenth = max(2, round(episodes * setting.scale))
    sizes = {ROLLMILL: 10 * tenth, TENTH: tenth}
    yield {name: partial(_run, job, make(setting, size), size) for name, size in sizes.items()}


_TARGETS = (Target(TENTH, 1.1, 1.2),)
BENCHMARKS = [
    Benchmark(f"ten times the data: {name}", "episode", partial(_prepare, *setup), _TARGETS, is_single_run=True)
    for name, setup in {
        "collect": (lambda _, episodes: episodes, _collect, 10_000),
        "convert": (_hdf5, _convert, _DEMOS),
        "optimize": (_corpus, _optimize, _DEMOS),
        "rechunk": (_zarr, _rechunk, _DEMOS),
        "export": (_corpus, _export, _DEMOS),
        "verify": (_corpus, _verify, _DEMOS),
    }.items()
]
