"""Measuring rollmill beside a floor and peers, in one run.

A module of this folder lists its `Benchmark`s in `BENCHMARKS`, and `python -m benchmarks` runs them.
"""

from __future__ import annotations

import pkgutil
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Literal

import psutil

ROLLMILL = "rollmill"


@dataclass(frozen=True)
class Setting:
    """What a benchmark's preparation is given."""

    scratch: Path  # For its input. Removed afterwards.
    data: Path | None  # A folder with `pusht.zarr.zip` and `g1/`. Without it, a benchmark makes its own data.
    scale: float  # Multiplies the amount of work; 1 is the published size.


@dataclass(frozen=True)
class Done:
    """What one run of a contender did."""

    units: int  # Steps, frames or windows.
    seconds: float | None = None  # Its own timing, where start-up is to be left out or the work is in other processes.
    psnr: float | Callable[[], float] | None = None  # A function is called after the clock has stopped.
    peak_bytes: int | None = None  # Its own measure of memory, where the work is in another process.


# Does the work once, writing any output into the empty folder that it is given.
Contender = Callable[[Path], Done]


@dataclass(frozen=True)
class Target:
    """rollmill's time per unit, and perhaps its memory, is to be at most so many times that of `against`."""

    against: str
    ratio: float
    memory_ratio: float | None = None


@dataclass(frozen=True)
class Benchmark:
    name: str
    unit: str
    # Makes the input and yields the contenders by name. One is ROLLMILL.
    prepare: Callable[[Setting], AbstractContextManager[dict[str, Contender]]]
    targets: tuple[Target, ...]
    clock: Literal["cpu", "wall"] = "cpu"
    is_single_run: bool = False  # For long runs in processes of their own, which a round before would not warm up.


@dataclass
class Measurement:
    costs: list[float] = field(default_factory=list)  # Seconds per unit, one for each run.
    peak_bytes: int = 0  # Of the largest single process.
    stored_bytes: int = 0
    psnr: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.costs)

    @property
    def spread(self) -> float:
        return (max(self.costs) - min(self.costs)) / self.median


def all_benchmarks() -> dict[str, Benchmark]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name != "__main__"]
    modules = [import_module(f"benchmarks.{name}") for name in names]
    return {benchmark.name: benchmark for module in modules for benchmark in getattr(module, "BENCHMARKS", ())}


def measure_named(name: str, data: Path | None, scale: float, runs: int) -> dict[str, Measurement]:
    return measure(all_benchmarks()[name], data, scale, runs)


def measure(benchmark: Benchmark, data: Path | None, scale: float, runs: int) -> dict[str, Measurement]:
    """Contenders take turns, so that a busy machine slows them alike. A first round warms up and is not counted."""
    with tempfile.TemporaryDirectory(prefix="rollmill-benchmark-") as folder:
        scratch, output = Path(folder, "input"), Path(folder, "output")
        scratch.mkdir()
        with benchmark.prepare(Setting(scratch, data, scale)) as contenders:
            results = {name: Measurement() for name in contenders}
            for run in range(1 if benchmark.is_single_run else runs + 1):
                for name, contender in contenders.items():
                    output.mkdir()
                    result = results[name]
                    if run == 0:
                        cost = _run_and_inspect(contender, output, benchmark.clock, result)
                    else:
                        cost, _ = _run(contender, output, benchmark.clock)
                    if run > 0 or benchmark.is_single_run:
                        result.costs.append(cost)
                    shutil.rmtree(output)
    return results


def _run(contender: Contender, output: Path, clock: str) -> tuple[float, Done]:
    """Returns the seconds for each unit too."""
    now = time.process_time if clock == "cpu" else time.perf_counter
    started = now()
    done = contender(output)
    seconds = now() - started
    return (seconds if done.seconds is None else done.seconds) / done.units, done


def _run_and_inspect(contender: Contender, output: Path, clock: str, result: Measurement) -> float:
    """Watching memory costs this process time, so it happens in the first round alone."""
    stop = threading.Event()
    watcher = threading.Thread(target=_watch_memory, args=(stop, result))
    watcher.start()
    try:
        cost, done = _run(contender, output, clock)
    finally:
        stop.set()
    watcher.join()
    result.peak_bytes = done.peak_bytes or result.peak_bytes
    result.stored_bytes = sum(file.stat().st_size for file in output.rglob("*") if file.is_file())
    result.psnr = done.psnr() if callable(done.psnr) else done.psnr
    return cost


def own_peak_bytes() -> int:
    """Unlike getrusage's figure, this one does not inherit the parent's peak."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def _watch_memory(stop: threading.Event, result: Measurement) -> None:
    me = psutil.Process()
    while True:
        for process in (me, *me.children(recursive=True)):
            try:
                result.peak_bytes = max(result.peak_bytes, process.memory_info().rss)
            except psutil.Error:
                continue
        if stop.wait(0.05):
            return
