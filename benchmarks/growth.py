"""What small jobs cost as a corpus grows.

`python -m benchmarks.growth axes` runs each job at N and at 10 N along every axis, and shows the ratios.
`python -m benchmarks.growth sizes FOLDER [EPISODES...]` runs each in a process of its own, at 100,000 and ten million
episodes. The corpora stay in FOLDER, and are used again.
`python -m benchmarks.growth planning [EPISODES]` shows what planning a conversion costs for each episode, by format.
"""

from __future__ import annotations

import json
import resource
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

import rollmill

from .harness import own_peak_bytes
from .large_corpus import Shape, build, episode
from .large_sources import SOURCES

AXES = {
    "episodes": Shape(episodes=20_000),
    "shards": Shape(shards=40),
    "columns": Shape(episodes=400, columns=20),
    "datasets": Shape(shards=200, datasets=20),
    "commits": Shape(commits=150),
    "pairs": Shape(pairs=20_000),
    "source_files": Shape(source_files=10),
}
_EPISODES_PER_SHARD = 50_000  # The most that a writer puts into one.
_CONVERTED_OF_CORPUS = 100
_RUNS = 3


def _add(folder: Path, _: str) -> None:
    with rollmill.Writer(folder / "corpus", name="d0") as writer:
        assert writer.add(episode(2, np.random.default_rng()), key=uuid.uuid4().hex)


def _convert(folder: Path, _: str) -> object:
    return rollmill.convert(folder / "source", folder / "corpus", workers=0, progress=False)


def _merge(folder: Path, _: str) -> object:
    source = f"{folder / 'corpus'}@built"
    return rollmill.convert(source, folder / "merged", limit=_CONVERTED_OF_CORPUS, workers=0, progress=False)


# Each gets the folder, and the id of an episode. Those that are to be idle come first, before the others make work.
JOBS: dict[str, Callable[[Path, str], object]] = {
    "open": lambda folder, _: len(rollmill.open(folder / "corpus")),
    "first streamed batch": lambda folder, _: next(iter(rollmill.open(folder / "corpus").windows(2).stream(64))),
    "idle convert into it": _convert,
    "idle convert from it": _merge,
    "idle optimize": lambda folder, _: rollmill.optimize(folder / "corpus", workers=0, progress=False),
    "idle gc": lambda folder, _: rollmill.gc(folder / "corpus"),
    "verify --since": lambda folder, _: rollmill.verify(
        folder / "corpus", since="built", sample=2, workers=0, progress=False
    ),
    "log": lambda folder, _: rollmill.log(folder / "corpus"),
    "add with a random key": _add,
    "delete by id": lambda folder, id: rollmill.delete(folder / "corpus", ids=[id]),
}


def prepare(folder: Path, shape: Shape) -> list[str]:
    """Bring a corpus to where a night leaves it, and return some ids from its middle."""
    corpus = folder / "corpus"
    if not corpus.exists():
        build(corpus, shape)
        (folder / "source").mkdir()
        for number in range(shape.source_files):
            with h5py.File(folder / f"source/{number}.hdf5", "w") as file:
                file.update(observations=np.zeros((8, 4)), actions=np.zeros((8, 1)), rewards=np.zeros(8))
                file.update(terminals=np.arange(8) % 4 == 3, timeouts=np.zeros(8, bool))
        _convert(folder, "")
    rollmill.optimize(corpus, shard_size=_shard_size(shape), workers=0, progress=False)
    rollmill.tag(corpus, "built", overwrite=True)
    rollmill.gc(corpus, older_than=0, force=True)
    _merge(folder, "")
    opened = rollmill.open(corpus)
    return [opened[len(opened) // 2 + number].id for number in range(_RUNS)]


def _shard_size(shape: Shape) -> int:
    """One at which the shards that were built count as full, so that `optimize` leaves their number."""
    return (
        shape.episodes // shape.shards * sum(c.nbytes for c in episode(shape.columns, np.random.default_rng()).values())
    )


def cpu_seconds(job: str, folder: Path, id: str) -> float:
    start = time.process_time()
    JOBS[job](folder, id)
    return time.process_time() - start


def axes() -> None:
    print(f"| N | {' | '.join(JOBS)} |\n|{'---|' * (len(JOBS) + 1)}")
    for axis, shape in AXES.items():
        costs = []
        for factor in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                ids = prepare(Path(folder), replace(shape, **{axis: factor * getattr(shape, axis)}))
                costs.append([min(cpu_seconds(job, Path(folder), id) for id in ids) for job in JOBS])
        ratios = " | ".join(f"{large / small:.1f}" for small, large in zip(*costs, strict=True))
        print(f"| {getattr(shape, axis):,} {axis.replace('_', ' ')} | {ratios} |", flush=True)


def sizes(root: Path, counts: list[int]) -> None:
    cells: dict[str, list[str]] = {job: [] for job in JOBS}
    shapes = {root / str(count): Shape(count, shards=max(1, count // _EPISODES_PER_SHARD)) for count in counts}
    for folder, ids in {folder: prepare(folder, shape) for folder, shape in shapes.items()}.items():
        for job in JOBS:
            command = [sys.executable, "-m", __spec__.name, "one", job, str(folder), ids[0]]
            call, whole, peak = json.loads(subprocess.check_output(command))
            cells[job].append(f"{call * 1e3:,.0f} ms, {whole:.2f} s, {peak / 1e6:.0f} MB")
    print(f"| CPU time of the call, of the process, and peak memory | {' | '.join(f'{n:,}' for n in counts)} |")
    print(f"|{'---|' * (len(counts) + 1)}")
    for job, row in cells.items():
        print(f"| {job} | {' | '.join(row)} |")


def one(job: str, folder: Path, id: str) -> None:
    for name in ("open", "Writer", "convert", "optimize", "gc", "verify", "log", "delete"):
        getattr(rollmill, name)  # Imports are not the call's work.
    call = cpu_seconds(job, folder, id)
    print(json.dumps([call, sum(resource.getrusage(resource.RUSAGE_SELF)[:2]), own_peak_bytes()]))


def planning(episodes: int) -> None:
    """The difference between dry runs of so many episodes and of a fifth, which leaves out what every run costs."""
    print("| source | peak memory for each episode | CPU time |\n|---|---|---|")
    counts = episodes // 5, episodes
    for name, write in SOURCES.items():
        costs = []
        for count in counts:
            with tempfile.TemporaryDirectory() as folder:
                options = json.dumps(write(Path(folder, "source"), count))
                command = [sys.executable, "-m", __spec__.name, "plan", folder, options]
                found, *cost = json.loads(subprocess.check_output(command))
                assert found == count
                costs.append(cost)
        seconds, peak = np.diff(costs, axis=0)[0] / (counts[1] - counts[0])
        print(f"| {name} | {peak:,.0f} bytes | {seconds * 1e6:.0f} µs |", flush=True)


def plan(folder: Path, options: str) -> None:
    report = rollmill.convert(
        folder / "source", folder / "corpus", dry_run=True, workers=0, progress=False, **json.loads(options)
    )
    print(json.dumps([report["found"], time.process_time(), own_peak_bytes()]))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["axes"]:
            axes()
        case ["sizes", root, *counts]:
            sizes(Path(root), list(map(int, counts)) or [100_000, 10_000_000])
        case ["one", job, folder, id]:
            one(job, Path(folder), id)
        case ["planning", *counts]:
            planning(int(counts[0]) if counts else 200_000)
        case ["plan", folder, options]:
            plan(Path(folder), options)
        case _:
            sys.exit(__doc__)
