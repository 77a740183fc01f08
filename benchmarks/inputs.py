"""Data and services that several benchmarks use."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np

from .harness import Setting

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.proxy import Proxy
from support.s3 import S3Server, running_server


def camera_frames(setting: Setting, count: int) -> np.ndarray:
    """640×480 frames: the G1 robot's, or a moving scene with sensor noise."""
    if setting.data:
        with av.open(str(min((setting.data / "g1").rglob("*.mp4")))) as video:
            return np.stack([f.to_ndarray(format="rgb24") for f in itertools.islice(video.decode(video=0), count)])
    rng = np.random.default_rng(0)
    scene = rng.integers(0, 250, (15, 20, 3), np.uint8).repeat(32, 0).repeat(32, 1)
    scene += rng.integers(0, 4, (480, 640, 1), np.uint8)
    return np.stack([np.roll(scene, 3 * step, axis=1) for step in range(count)])


def peer_python(name: str) -> str | None:
    """The interpreter of a tool that `scripts/peers` has installed."""
    python = Path(os.environ.get("ROLLMILL_TOOLS", Path(__file__).parents[1] / ".tools"), name, "bin/python")
    return str(python) if python.exists() else None


def psnr(original: Any, stored: Any) -> float:
    return float(10 * np.log10(255**2 / np.mean(np.subtract(original, stored, dtype=np.float32) ** 2)))


def _serve(upstream: S3Server, seconds: float, pipe: Any) -> None:
    with Proxy(upstream) as proxy:
        proxy.latency = seconds
        pipe.send(proxy.port)
        pipe.recv()


@contextmanager
def distant_s3(seconds: float) -> Iterator[tuple[S3Server, S3Server]]:
    """An S3 server, and the same behind a proxy that delays each request. The proxy has a process of its own."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with running_server() as server:
        process = context.Process(target=_serve, args=(server, seconds, theirs))
        process.start()
        try:
            yield server, S3Server(ours.recv())
        finally:
            process.kill()
            process.join()
