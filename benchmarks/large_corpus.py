"""Building a corpus of any size in bulk: one shard is written, and copied with other keys."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rollmill
from rollmill.operators.corpus.commits.chain import Chain
from rollmill.operators.corpus.commits.draft import Draft
from rollmill.operators.corpus.files.file_ref import FileRef
from rollmill.operators.corpus.index import history
from rollmill.operators.corpus.index.schemas import EPISODES, with_values
from rollmill.operators.corpus.shards.description import EPISODES_FILE, Shard
from rollmill.operators.corpus.writing.append import append
from rollmill.operators.corpus.writing.batch import Batch
from rollmill.operators.corpus.writing.joining import join_dataset
from rollmill.operators.model.columns import Array

STEPS = 4
_EPISODES_PER_COMMIT = 250_000


@dataclass(frozen=True)
class Shape:
    episodes: int = 2000
    shards: int = 4
    columns: int = 2
    datasets: int = 1  # At most as many as shards.
    commits: int = 0  # That come after those that build it.
    pairs: int = 0
    source_files: int = 2


def episode(columns: int, random: np.random.Generator) -> dict[str, Array]:
    others = {f"info/c{number}": np.zeros(STEPS, np.float32) for number in range(columns - 2)}
    return {"observation": random.random((STEPS + 1, 4), np.float32), "action": np.zeros((STEPS, 1)), **others}


def build(path: Path, shape: Shape) -> None:
    """Its datasets are `d0`, `d1` and so on, and its keys are 32 random hex digits."""
    random, per_shard = np.random.default_rng(0), shape.episodes // shape.shards
    chain = Chain(history.store_for_writing(path, None), create=True)
    with tempfile.TemporaryDirectory() as folder:
        with rollmill.Writer(folder, commit_interval="1d") as writer:
            for _ in range(per_shard):
                writer.add(episode(shape.columns, random))
        model = Chain(history.store_for_writing(folder, None)).index
        rows, (shard,) = model.table(EPISODES).read(), map(Shard.from_row, model.shard_rows())
        shapes = model.datasets[0].record(model.store).shapes

        def add(batches: dict[int, Batch], draft: Draft) -> None:
            for dataset in sorted({number % shape.datasets for number in batches}):
                own = [batch for number, batch in batches.items() if number % shape.datasets == dataset]
                append(draft, join_dataset(draft, f"d{dataset}", {}, shapes), own, at_end=True)

        at_once = max(1, _EPISODES_PER_COMMIT // per_shard)
        for first in range(0, shape.shards, at_once):
            batches = {}
            for number in range(first, min(first + at_once, shape.shards)):
                keys = pa.array(np.frombuffer(random.bytes(16 * per_shard).hex().encode(), "S32")).cast(pa.string())
                copy = _copy(shard, Path(folder, "shards", shard.id), path, keys)
                positions = pa.array(number * per_shard + np.arange(per_shard))
                batches[number] = Batch(with_values(rows, key=keys, shard=copy.id, position=positions), [copy], shapes)
            chain.commit("write", partial(add, batches))

    ledger = chain.index.table(EPISODES)
    some = ledger.load(ledger.parts[0]).select(["dataset", "key"])[:100].to_pylist()
    sides = [each | {"start": 0, "stop": STEPS, "votes": 1.0} for each in some]
    pairs = [sides[0] | {f"{name}_2": value for name, value in sides[1].items()}] * shape.pairs
    chain.commit("pair", lambda draft: draft.add_pairs(pairs))
    for number in range(shape.commits):
        chain.commit("capacity", partial(Draft.set, capacity={"episodes": 2**40 + number}))


def _copy(shard: Shard, folder: Path, corpus: Path, keys: pa.Array) -> Shard:
    copy = shard.under_new_id()
    shutil.copytree(folder, corpus / "shards" / copy.id)
    name = copy.files[EPISODES_FILE].path
    pq.write_table(with_values(pq.read_table(corpus / name), key=keys), corpus / name, compression="zstd")
    return replace(copy, files=copy.files | {EPISODES_FILE: FileRef.of_local(name, corpus / name)})
