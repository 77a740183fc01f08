"""Collect many CartPole steps on two actors while they are killed, and check the corpus and every process's memory.

python -m benchmarks.endurance 100000000
"""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import rollmill

WIDTH, MEMORY_LIMIT, SECONDS_BETWEEN_KILLS = 4096, 10**9, 30


def collect_while_killing(url: Path, steps: int) -> tuple[int, dict[str, int]]:
    """Returns the number of kills, and the peak memory of each kind of process."""
    options = ["--vectorized", "--envs-per-worker", WIDTH, "--steps", steps, "--workers", 2, "--json"]
    command = [sys.executable, "-m", "rollmill", "collect", "CartPole-v1", url, *options]
    peaks: dict[str, int] = {}
    kills, kill_at, commits = 0, 0.0, 1
    with tempfile.TemporaryFile() as output:
        job = psutil.Popen(list(map(str, command)), stdout=output, stdin=subprocess.DEVNULL)
        while job.poll() is None:
            actors = []
            with contextlib.suppress(psutil.Error):
                for process in (job, *job.children(recursive=True)):
                    kind = "driver" if process is job else process.name().partition(".")[0]
                    peaks[kind] = max(peaks.get(kind, 0), process.memory_info().rss)
                    if _is_actor(process):
                        actors.append(process)
                # Waiting for a commit as well lets even a slow machine get on between kills.
                found = len(list(url.glob("manifest/*.json")))
                if actors and found > commits and time.monotonic() > kill_at:
                    actors[kills % len(actors)].kill()
                    kills, kill_at, commits = kills + 1, time.monotonic() + SECONDS_BETWEEN_KILLS, found
            time.sleep(0.2)
        output.seek(0)
        assert json.load(output)["status"] == "done"
    return kills, peaks


def _is_actor(process: psutil.Process) -> bool:
    title = "".join(process.cmdline()[:1])
    return title.startswith("ray::") and "RollmillWorker" in title


def check(url: Path, steps: int) -> int:
    """Every episode up to the one that reaches the budget is there once, and a sample is in step. Returns how many."""
    corpus = rollmill.open(url)
    totals = rollmill.query(
        url,
        "SELECT count(*), count(DISTINCT id), max(split_part(id, '/', 2)::BIGINT) + 1, sum(num_steps) FROM episodes",
    )
    count, distinct, end, stored = totals["rows"][0].values()
    assert count == distinct == end == len(corpus), totals
    assert stored - corpus[count - 1].num_steps < steps <= stored
    for number in np.random.default_rng(0).integers(0, count, 50).tolist():
        episode = corpus[number]
        assert ((np.diff(episode["observation"][:, 1]) > 0) == episode["action"]).all()
    return int(count)


def main(steps: int) -> None:
    with tempfile.TemporaryDirectory(prefix="rollmill-benchmark-") as folder:
        url, started = Path(folder, "corpus"), time.monotonic()
        kills, peaks = collect_while_killing(url, steps)
        print(f"{steps:,} steps in {time.monotonic() - started:.0f} s, with {kills} actors killed")
        print("peak memory:", ", ".join(f"{kind} {size / 1e6:,.0f} MB" for kind, size in peaks.items()), flush=True)
        print(f"{check(url, steps):,} episodes, each once")
        assert max(peaks.values()) <= MEMORY_LIMIT


if __name__ == "__main__":
    main(int(sys.argv[1]))
