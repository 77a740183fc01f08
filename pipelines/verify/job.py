from __future__ import annotations

from functools import partial

from ...operators.corpus.commits import key_files
from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.files.file_ref import FileRef
from ...operators.corpus.index import history, key_file
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.pages import is_page
from ...operators.corpus.index.schemas import DATASETS, SHARDS
from ...operators.corpus.reading.selection import Selection
from ...operators.corpus.writing.replacement import count_outdated
from ...operators.errors import CorpusError, UsageError
from ...operators.storage.location import in_parallel
from ..options.checking import MIN_PSNR, VerifyOptions
from ..reports.checking import VerifyExtras, VerifyReport
from ..runtime import Runtime, status_of
from ..runtime.job import job
from .repair import drop_shards
from .scope import Scope, choose, keep_bookmark, read_bookmark, sample_size, version_at
from .shards import Problem, ShardClaim, check_shard, claims, file_problem
from .sources import SourceCheck

_BYTES_PER_SECOND = 500e6
_SECONDS_PER_SHARD = 0.01
_VERSIONS_AT_ONCE = 4096


@job(VerifyOptions)
def verify(options: VerifyOptions) -> VerifyReport:
    """Check every file of a snapshot against its checksum, and every count against the index.

    `repair` drops the episodes of damaged shards, and the next `convert` or `collect` restores them.
    `against_sources` then compares the values of converted episodes with their sources.
    `since` checks only what is new, with a sample of the rest that moves on from run to run.
    """
    if not options.against_sources and (options.transform or options.source_options or options.min_psnr != MIN_PSNR):
        raise UsageError("--transform, --source-option and --min-psnr need --against-sources.")
    if options.sample is not None and options.since is None:
        raise UsageError("--sample needs --since. Without that, every shard is checked.")
    sample_size(options.sample, 0)  # Wrong options come first.
    chain = None
    if options.repair:
        chain = Chain(history.store_for_writing(options.url, options.storage_options))
    index = Selection.open(options.url, options=options.storage_options).index
    scope = None
    chosen_shards = None
    problems = _check_lists(index)
    if options.since is not None and not problems:
        bookmark = read_bookmark(index)
        scope = choose(index, version_at(index, options.since, bookmark), options.sample, bookmark)
        chosen_shards = scope.shards
        problems = _check_files(index, scope.files)
    elif not problems:
        problems = _check_files(index, index.index_files())
    bad_key_files = {each.file for each in problems if each.file.startswith(f"index/{key_file.FOLDER}/")}
    is_readable = len(problems) == len(bad_key_files)
    sources = None
    outdated = {}
    total = 0
    if is_readable:
        if options.against_sources:
            sources = SourceCheck(index, options.transform, options.source_options, options.min_psnr, options.format)
        outdated = dict(count_outdated(index))
        total = index.count(SHARDS)
        if scope:
            total = len(scope.shards)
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
        shard_bytes = index.total("bytes", SHARDS) / max(1, index.count(SHARDS))
        seconds = total * (shard_bytes / _BYTES_PER_SECOND + _SECONDS_PER_SHARD)
        work = partial(check_shard, index.store)
        runtime.run(work, claims(index, problems, chosen_shards), receive, total=total, unit="shards", seconds=seconds)
        problems += _check_history(index, scope)
        compared = None
        if sources and not problems:
            compared = sources.run(runtime, problems)
        unfinished = checked["shards"] < total or (compared and compared["remaining"])
        repaired = None
        unmended = len(problems)
        if chain and damage:
            repaired = drop_shards(chain, {str(problem.shard) for problem in damage})
            unmended -= len(damage)
        if chain and bad_key_files:
            chain.commit("repair", lambda draft: key_files.drop(draft, bad_key_files))
            unmended -= len(bad_key_files)
        status = status_of(faults=unmended, remaining=unfinished)
        extras: VerifyExtras = {}
        if scope:
            skipped = index.count(SHARDS) - len(scope.shards)
            extras["since"] = {"version": None, "sampled": scope.sampled, "skipped": skipped}
            if scope.since >= 0:
                extras["since"]["version"] = scope.since
            if status == "done":
                keep_bookmark(index, scope.bookmark)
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


def _check_lists(index: Index) -> list[Problem]:
    """The files that say which others there are."""
    for page in (entry.file for entries in index.snapshot.tables.values() for entry in entries if is_page(entry)):
        message = file_problem(index.store, page)
        if message:
            return [Problem(page.path, message)]
    return _check_files(index, [part.file for kind in (DATASETS, SHARDS) for part in index.table(kind).parts])


def _check_files(index: Index, files: list[FileRef]) -> list[Problem]:
    messages = in_parallel(partial(file_problem, index.store), files)
    return [Problem(file.path, message) for file, message in zip(files, messages, strict=True) if message]


def _check_history(index: Index, scope: Scope | None) -> list[Problem]:
    """The earlier snapshots that can still be opened."""

    def check(version: int) -> Problem | None:
        try:
            history.load(index.store, version)
        except CorpusError as error:
            return Problem(f"manifest/{history.snapshot_location(index.store, version).name}", str(error))
        return None

    expiry, first = index.snapshot.expiry, 0
    if scope:
        first = max(0, scope.since)
    problems = in_parallel(check, [version for version in expiry.spared if version >= first])
    versions = range(max(first, expiry.versions_before), index.snapshot.version)
    for start in range(0, len(versions), _VERSIONS_AT_ONCE):
        problems += filter(None, in_parallel(check, versions[start : start + _VERSIONS_AT_ONCE]))
    return list(filter(None, problems))
