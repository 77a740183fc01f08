"""Trimming video beside decoding it, and labels from a CSV file beside writing the index rows that result."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import rollmill
from rollmill.operators.corpus.commits.chain import Chain
from rollmill.operators.corpus.index import history
from rollmill.operators.corpus.index.schemas import EPISODES

from .harness import ROLLMILL, Benchmark, Contender, Done, Setting, Target
from .inputs import camera_frames

_DECODING, _COMMIT, _FILES = "decoding every frame", "committing those index rows", "their Parquet files alone"
_LABELS, _TRIMMED_AT_EACH_END = 100_000, 15


def _on_a_copy(source: Path, units: int, change: Callable[[Path], object]) -> Contender:
    def run(output: Path) -> Done:
        corpus = shutil.copytree(source, output / "corpus", copy_function=os.link)
        started = time.process_time()
        change(corpus)
        return Done(units, time.process_time() - started)

    return run


@contextmanager
def _prepare_trims(setting: Setting) -> Iterator[dict[str, Contender]]:
    source = setting.scratch / "corpus"
    if setting.data:
        rollmill.convert(setting.data / "g1", source, workers=0, progress=False)
    else:
        with rollmill.Writer(source, images="video") as writer:
            writer.add({"observation/image": camera_frames(setting, 100), "action": np.ones((100, 7))})
    episodes = list(rollmill.open(source))
    frames = sum(episode.num_steps for episode in episodes)

    def trim(corpus: Path) -> None:
        with rollmill.edit(corpus, workers=0, progress=False) as edit:
            for episode in episodes:
                edit.trim(episode.id, _TRIMMED_AT_EACH_END, episode.num_steps - _TRIMMED_AT_EACH_END)

    def decode(output: Path) -> Done:
        for episode in episodes:
            for start in range(0, episode.num_steps, 16):
                episode.read("observation", start, start + 16)
        return Done(frames)

    yield {ROLLMILL: _on_a_copy(source, frames, trim), _DECODING: decode}


@contextmanager
def _prepare_labels(setting: Setting) -> Iterator[dict[str, Contender]]:
    source, table, count = setting.scratch / "corpus", setting.scratch / "labels.csv", round(_LABELS * setting.scale)
    with rollmill.Writer(source, name="arm") as writer:
        for number in range(count):
            writer.add({"reward": np.ones(1)}, key=f"take_{number}")
    order = np.random.default_rng(0).permutation(count)
    lines = [f"arm/take_{n},put block {n % 997} in bowl {n % 7},{n % 3 == 0},{n % 5}\n" for n in order]
    table.write_text("id,instruction,success,grade\n" + "".join(lines))
    labelled = shutil.copytree(source, setting.scratch / "labelled")
    assert rollmill.relabel(labelled, labels=table)["relabelled"] == count
    parts = list(Chain(history.store_for_writing(labelled, None)).index.table(EPISODES).scan())

    def commit(corpus: Path) -> None:
        chain = Chain(history.store_for_writing(corpus, None))
        chain.commit("relabel", lambda draft: draft.put(EPISODES, draft.table(EPISODES).concat(parts)))

    def write_files(corpus: Path) -> None:
        store = history.store_for_writing(corpus, None)
        for number, rows in enumerate(parts):
            store.write(f"index/episodes/{number}.parquet", EPISODES.to_bytes(rows))

    yield {
        ROLLMILL: _on_a_copy(source, count, lambda corpus: rollmill.relabel(corpus, labels=table)),
        _COMMIT: _on_a_copy(source, count, commit),
        _FILES: _on_a_copy(source, count, write_files),
    }


BENCHMARKS = [
    Benchmark("trim both ends of G1", "frame", _prepare_trims, (Target(_DECODING, 0.05),)),
    Benchmark("labels from a CSV file", "label", _prepare_labels, (Target(_COMMIT, 3),)),
]
