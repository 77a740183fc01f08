"""Adding a column to the G1 episodes, and reading windows over it."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import rollmill

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target
from .video import g1_dataset

_COPY, _FOLDED = "copying the corpus", "the same columns in one shard"
_HORIZON, _BATCH, _BATCHES = 16, 64, 5000


def _effort(episode: rollmill.Episode) -> dict[str, Any]:
    return {"effort": np.linalg.norm(episode["action"], axis=1).astype(np.float32)}


def _annotate(corpus: Path) -> None:
    rollmill.annotate(corpus, _effort, reads=["action"], workers=0, progress=False)


def _g1(setting: Setting) -> Path:
    corpus = setting.scratch / "corpus"
    rollmill.convert(g1_dataset(setting)[0], corpus, workers=0, progress=False)
    return corpus


@contextmanager
def _adding(setting: Setting) -> Iterator[dict[str, Contender]]:
    source = _g1(setting)
    steps = len(rollmill.open(source).steps)

    def add(output: Path) -> Done:
        """On a copy that lacks the videos, so reading one would fail. Only the new files count as stored."""
        corpus = shutil.copytree(source, output / "corpus", copy_function=os.link, ignore=lambda *_: ["videos"])
        old = [path for path in corpus.rglob("*") if path.is_file()]
        started = time.process_time()
        _annotate(corpus)
        seconds = time.process_time() - started
        for path in old:
            path.unlink()
        return Done(steps, seconds)

    def copy(output: Path) -> Done:
        rollmill.convert(source, output / "corpus", workers=0, progress=False)
        return Done(steps)

    yield {ROLLMILL: add, _COPY: copy}


@contextmanager
def _reading(setting: Setting) -> Iterator[dict[str, Contender]]:
    corpus = _g1(setting)
    _annotate(corpus)
    overlaid = rollmill.open(corpus).version
    rollmill.optimize(corpus, workers=0, progress=False)

    def reader(version: int | None) -> Contender:
        def read(_: Path) -> Done:
            """Opening the corpus counts, since that is where an overlay costs more."""
            windows = rollmill.open(corpus, version).windows(
                _HORIZON, columns=["observation/state", "action", "effort"]
            )
            picks = np.random.default_rng(0).integers(
                len(windows), size=(max(1, int(_BATCHES * setting.scale)), _BATCH)
            )
            for batch in picks:
                windows[batch]
            return Done(picks.size)

        return read

    yield {ROLLMILL: reader(overlaid), _FOLDED: reader(None)}


BENCHMARKS = [
    Benchmark("add one float to G1", "step", _adding, ()),
    Benchmark("windows over an overlay", "window", _reading, (Target(_FOLDED, 1.15),)),
]
