"""How much smaller `optimize --auto size` makes Breakout, and decoded G1 frames: `python -m benchmarks.auto [DATA]`."""

from __future__ import annotations

import itertools
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rollmill

_G1_FRAMES = 48  # Of each episode.


def breakout(episodes: int) -> Iterator[dict[str, Any]]:
    import ale_py
    import gymnasium

    gymnasium.register_envs(ale_py)
    with gymnasium.make("ALE/Breakout-v5") as env:
        env.action_space.seed(0)
        for seed in range(episodes):
            frames, actions, is_over = [env.reset(seed=seed)[0]], [], False
            while not is_over:
                actions.append(env.action_space.sample())
                frame, _, terminated, truncated, _ = env.step(actions[-1])
                frames.append(frame)
                is_over = terminated or truncated
            yield {"observation": np.stack(frames), "action": np.array(actions)}


def g1(data: Path) -> Iterator[dict[str, Any]]:
    import av

    for path in sorted((data / "g1" / "videos").rglob("*.mp4")):
        with av.open(path) as video:
            decoded = itertools.islice(video.decode(video=0), _G1_FRAMES)
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in decoded])
        yield {"observation": frames, "action": np.zeros(len(frames) - 1)}


def measure(name: str, episodes: Iterable[dict[str, Any]], target: float) -> None:
    """`optimize` compares every new value with the old one before it commits."""
    with tempfile.TemporaryDirectory() as url:
        with rollmill.Writer(url, name=name) as writer:
            for episode in episodes:
                writer.add(episode)
        report = rollmill.optimize(url, auto="size", workers=0, progress=False)
    ratio = report["before"]["bytes"] / report["after"]["bytes"]
    print(f"{name}: {ratio:.2f} times smaller (target {target}) as {report['layout']['auto']}", flush=True)


if __name__ == "__main__":
    measure("breakout", breakout(8), 3)
    if sys.argv[1:]:
        measure("g1", g1(Path(sys.argv[1])), 2.3)
