"""What the driver spends on each piece of no-op work, against a bare loop of Ray tasks.

`python -m benchmarks.driver 100000` hands out that many pieces and shows the driver's memory as it goes.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from rollmill.pipelines.runtime import RunOptions, Runtime
from rollmill.pipelines.runtime.ray.session import ray_session

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target

WORKERS = 2


def drive(pieces: int, receive: Callable[[int, int], int] = lambda piece, result: 1) -> None:
    with Runtime("benchmark", RunOptions(workers=WORKERS, progress=False)) as runtime:
        runtime.run(abs, range(pieces), receive, total=pieces, seconds=0)


@contextlib.contextmanager
def no_op(setting: Setting) -> Iterator[dict[str, Contender]]:
    pieces = max(100, int(2000 * setting.scale))
    with ray_session(None, WORKERS):
        import ray

        task = ray.remote(max_retries=0)(lambda piece: piece)

        def ours(_: Path) -> Done:
            drive(pieces)
            return Done(pieces)

        def bare(_: Path) -> Done:
            running: list[Any] = []
            for piece in range(pieces):
                if len(running) == 2 * WORKERS:
                    ended, running = ray.wait(running)
                    ray.get(ended)
                running.append(task.remote(piece))
            ray.get(running)
            return Done(pieces)

        yield {ROLLMILL: ours, "bare Ray": bare}


BENCHMARKS = [Benchmark("driver: hand out a piece", "piece", no_op, (Target("bare Ray", 1.5),))]


def main(pieces: int) -> None:
    done = 0

    def receive(piece: int, result: int) -> int:
        nonlocal done
        done += 1
        if done % max(1, pieces // 10) == 0:
            cpu, wall = time.process_time() - started[0], time.perf_counter() - started[1]
            memory = psutil.Process().memory_info().rss / 1e6
            print(f"{done:>9,} pieces  {memory:4.0f} MB  {cpu / done * 1e3:.2f} ms of CPU each  {done / wall:.0f}/s")
        return 1

    with ray_session(None, WORKERS):
        started = time.process_time(), time.perf_counter()
        drive(pieces, receive)


if __name__ == "__main__":
    main(int(sys.argv[1]))
