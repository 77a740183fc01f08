from __future__ import annotations

from functools import partial

from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.index import history
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.pages import is_page
from ...operators.corpus.index.schemas import DATASETS, SHARDS, TABLES
from ...operators.corpus.reading.selection import Selection
from ...operators.corpus.writing.replacement import count_outdated
from ...operators.errors import CorpusError, UsageError
from ...operators.storage.location import in_parallel
from ..options.checking import MIN_PSNR, VerifyOptions
from ..reports.checking import VerifyExtras, VerifyReport
from ..runtime import Runtime, status_of
from ..runtime.job import job
from .repair import drop_shards
from .shards import Problem, ShardClaim, check_shard, claims, file_problem
from .sources import SourceCheck

_BYTES_PER_SECOND = 500e6
_SECONDS_PER_SHARD = 0.01


@job(VerifyOptions)
def verify(options: VerifyOptions) -> VerifyReport:
    """Check every file of a snapshot against its checksum, and every count against the index.

    `repair` drops the episodes of damaged shards, and the next `convert` or `collect` restores them.
    `against_sources` then compares the values of converted episodes with their sources.
    """
    if not options.against_sources and (options.transform or options.source_options or options.min_psnr != MIN_PSNR):
        raise UsageError("--transform, --source-option and --min-psnr need --against-sources.")
    chain = None
    if options.repair:
        chain = Chain(history.store_for_writing(options.url, options.storage_options))
    index = Selection.open(options.url, options=options.storage_options).index
    problems = _check_index(index)
    sources = None
    outdated = {}
    total = 0
    if not problems:
        if options.against_sources:
            sources = SourceCheck(index, options.transform, options.source_options, options.min_psnr, options.format)
        outdated = dict(count_outdated(index))
        total = index.count(SHARDS)
    checked = {"shards": 0, "episodes": 0, "bytes": 0}
    damage: list[Problem] = []  # What `repair` can mend.

    def receive(claim: ShardClaim, found: list[Problem]) -> int:
        problems.extend(found)
        damage.extend(found)
        checked["shards"] += 1
        checked["episodes"] += len(claim.episodes)
        checked["bytes"] += claim.row["bytes"]
        return 1

    with Runtime("verify", options) as runtime:
        runtime.require(reads=[index.store.root], user_code=bool(sources and (sources.transform or sources.format)))
        seconds = index.total("bytes", SHARDS) / _BYTES_PER_SECOND + total * _SECONDS_PER_SHARD
        work = partial(check_shard, index.store)
        runtime.run(work, claims(index, problems), receive, total=total, unit="shards", seconds=seconds)
        problems += _check_history(index)
        compared = None
        if sources and not problems:
            compared = sources.run(runtime, problems)
        unfinished = checked["shards"] < total or (compared and compared["remaining"])
        repaired = None
        unmended = len(problems)
        if chain and damage:
            repaired = drop_shards(chain, {str(problem.shard) for problem in damage})
            unmended -= len(damage)
        status = status_of(faults=unmended, remaining=unfinished)
        extras: VerifyExtras = {}
        if options.repair:
            extras["repaired"] = repaired
        if options.against_sources:
            extras["sources"] = compared
        report: VerifyReport = {
            "status": status,
            "ok": status == "done",
            "version": index.snapshot.version,
            "shards": checked["shards"],
            "episodes": checked["episodes"],
            "bytes": checked["bytes"],
            "outdated": outdated,
            **extras,
            "problems": [
                {"file": each.file, "message": each.message, "shard": each.shard, "episodes": each.episodes}
                for each in sorted(problems, key=lambda problem: problem.file)
            ],
            **runtime.usage(),
        }
        return runtime.finish(report)


def _check_index(index: Index) -> list[Problem]:
    for page in (entry.file for entries in index.snapshot.tables.values() for entry in entries if is_page(entry)):
        message = file_problem(index.store, page)
        if message:
            return [Problem(page.path, message)]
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
