"""Checking shards: every file against its checksum, every count against the index."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...operators.corpus.files.file_ref import FileRef
from ...operators.corpus.files.store import CorpusFiles
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.overlays import slots_in_use
from ...operators.corpus.index.schemas import EPISODES, SHARDS, live
from ...operators.corpus.shards.arrays import StoredArray
from ...operators.corpus.shards.description import ARRAY, EPISODES_FILE, Shard
from ...operators.corpus.shards.reader import ShardReader
from ...operators.errors import CorpusError


@dataclass(frozen=True)
class Problem:
    file: str
    message: str
    shard: str | None = None
    episodes: int = 0  # The live ones that it affects.


@dataclass(frozen=True)
class ShardClaim:
    """What the index says about a shard."""

    row: dict[str, Any]
    episodes: pa.Table

    def __str__(self) -> str:
        return f"shard {self.row['id']}"


def claims(index: Index, problems: list[Problem], among: Collection[str] | None = None) -> Iterator[ShardClaim]:
    """For all shards, or some. Each is given once the ledger has named all its episodes, so that few are held."""
    shards, ledger = index.table(SHARDS), index.table(EPISODES)
    missing: dict[str, int] = {}  # By shard, how many episodes are still to be named.
    for part in shards.parts:
        missing.update(zip(*(shards.column(part, name).to_pylist() for name in ("id", "live")), strict=True))
    parts = list(ledger.parts)
    if among is not None:
        missing, parts = {id: missing[id] for id in sorted(among)}, index.parts_with_shards(among)
    held: dict[str, list[pa.Table]] = defaultdict(list)

    def finished(ids: list[str]) -> Iterator[ShardClaim]:
        for row in shards.get_many(pa.array(ids, pa.string())).to_pylist():
            del missing[row["id"]]
            rows = held.pop(row["id"], None) or [slots_in_use(EPISODES.empty, "key", "num_steps")]
            yield ShardClaim(row, pa.concat_tables(rows))

    for part in parts:
        whole = []
        for id, rows in _by_shard(slots_in_use(live(ledger.load(part)), "key", "num_steps"), among):
            held[id].append(rows)
            if id in missing:
                missing[id] -= len(rows)
                if missing[id] <= 0:
                    whole.append(id)
        yield from finished(whole)
    yield from finished(list(missing))
    for id, tables in held.items():
        message = f"The index names shard {id}, which its shard list lacks."
        if shards.get(id):
            message = f"The index names more episodes of shard {id} than its shard list does."
        problems.append(Problem(f"shards/{id}", message, id, sum(map(len, tables))))


def _by_shard(rows: pa.Table, among: Collection[str] | None) -> Iterator[tuple[str, pa.Table]]:
    encoded = rows["shard"].combine_chunks().dictionary_encode()
    codes = encoded.indices.to_numpy()
    groups = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    for id, group in zip(encoded.dictionary.to_pylist(), groups, strict=False):
        if among is None or id in among:
            yield id, rows.take(group)


def file_problem(store: CorpusFiles, file: FileRef) -> str | None:
    try:
        for _ in store.stream(file):
            pass
    except CorpusError as error:
        return f"{error.file} {error.reason}."
    return None


def check_shard(store: CorpusFiles, claim: ShardClaim) -> list[Problem]:
    shard, affected = Shard.from_row(claim.row), len(claim.episodes)
    problems = [
        Problem(file.path, message, shard.id, affected)
        for file in shard.files.values()
        if (message := file_problem(store, file))
    ]
    if problems or not (mismatch := next(_mismatches(ShardReader(store, shard), claim), None)):
        return problems
    file = shard.files[EPISODES_FILE]
    return [Problem(file.path, f"{store.location_of(file)} disagrees with the index: {mismatch}.", shard.id, affected)]


def _mismatches(reader: ShardReader, claim: ShardClaim) -> Iterator[str]:
    shard, stored = reader.shard, reader.episodes
    if len(claim.episodes) != claim.row["live"]:
        yield f"expected {claim.row['live']} live episodes, found {len(claim.episodes)}"
    if len(stored) != shard.episodes or (pc.max(claim.episodes["slot"]).as_py() or 0) >= len(stored):
        yield f"expected {shard.episodes} episodes, found {len(stored)}"
    stored = stored.take(claim.episodes["slot"])
    for name in ("key", "num_steps"):
        if not stored[name].equals(claim.episodes[name]):
            yield f"its episodes have another {name}"
    for name, column in shard.columns.items():
        lengths = stored[f"length:{name}"]
        extra = pc.subtract(lengths, stored["num_steps"]).drop_null().to_numpy()
        if ((extra < 0) | (extra > 1)).any():
            yield f"{name!r} has neither T nor T + 1 rows"
        if (pc.max(pc.add(stored["row"], lengths)).as_py() or 0) > reader.steps.group_starts[-1]:
            yield f"the steps table ends before {name!r} does"
        if column.storage.kind == ARRAY and isinstance(array := reader.stored(name), StoredArray):
            rows = (len(array.offsets()) - 1) // len(array.grid.cells) * array.grid.band_rows
            if (pc.max(pc.add(stored[f"start:{name}"], lengths)).as_py() or 0) > rows:
                yield f"the array of {name!r} is too short"
