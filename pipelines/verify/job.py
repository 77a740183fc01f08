from __future__ import annotations

from dataclasses import asdict
from functools import partial
from typing import Any

from ...operators.corpus import history
from ...operators.corpus.index import Index
from ...operators.corpus.selection import Selection
from ...operators.corpus.tables import DATASETS, SHARDS, TABLES
from ...operators.errors import CorpusError
from ...operators.storage import Options, Place
from ...operators.storage.location import in_parallel
from ..runtime import RunOptions, Runtime
from .shards import Problem, ShardClaim, check_shard, claims, file_problem

_BYTES_PER_SECOND = 500e6
_SECONDS_PER_SHARD = 0.01


def verify(
    url: Place,
    *,
    storage_options: Options | None = None,
    time_limit: float | str | None = None,
    address: str | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Check every file of a snapshot against its checksum, and every count against the index."""
    index = Selection.open(url, options=storage_options).index
    problems = _check_index(index)
    total = 0 if problems else sum(part.rows for part in index.table(SHARDS).parts)
    checked = {"shards": 0, "episodes": 0, "bytes": 0}

    def receive(claim: ShardClaim, found: list[Problem]) -> int:
        problems.extend(found)
        checked["shards"] += 1
        checked["episodes"] += len(claim.episodes)
        checked["bytes"] += claim.row["bytes"]
        return 1

    with Runtime("verify", RunOptions(workers, address, time_limit, progress)) as runtime:
        seconds = index.total("bytes", SHARDS) / _BYTES_PER_SECOND + total * _SECONDS_PER_SHARD
        work = partial(check_shard, index.store)
        runtime.run(work, claims(index, problems), receive, total=total, unit="shards", seconds=seconds)
        problems += _check_history(index)
        status = "fault" if problems else "stopped" if checked["shards"] < total else "done"
        return runtime.finish(
            {
                "status": status,
                "ok": status == "done",
                "version": index.snapshot.version,
                **checked,
                "problems": [asdict(problem) for problem in sorted(problems, key=lambda problem: problem.file)],
            }
        )


def _check_index(index: Index) -> list[Problem]:
    files = [part.file for kind in TABLES for part in index.table(kind).parts]
    if not any(file_problem(index.store, part.file) for part in index.table(DATASETS).parts):
        files = index.index_files()
    messages = in_parallel(partial(file_problem, index.store), files)
    return [Problem(file.path, message) for file, message in zip(files, messages, strict=True) if message]


def _check_history(index: Index) -> list[Problem]:
    def check(version: int) -> Problem | None:
        try:
            history.load(index.store, version)
        except CorpusError as error:
            return Problem(f"manifest/{history.snapshot_location(index.store, version).name}", str(error))
        return None

    return [problem for problem in in_parallel(check, range(index.snapshot.version)) if problem]
