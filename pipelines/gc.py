"""`gc`: expire old snapshots, and remove the files that no other needs."""

from __future__ import annotations

import math
import time
from collections import Counter

from ..operators.corpus.commits import dates, garbage, patience
from ..operators.corpus.commits.chain import Chain
from ..operators.corpus.commits.draft import Draft
from ..operators.corpus.commits.sweep import SAFE_SECONDS, Sweep
from ..operators.corpus.files import reserve
from ..operators.corpus.files.store import CorpusFiles
from ..operators.corpus.index import history
from ..operators.errors import CorpusError, UsageError, reworded
from ..operators.logs import logger_for
from ..operators.storage import FileInfo
from ..operators.units import counted, format_duration, format_size, parse_duration
from .options.maintaining import GcOptions
from .reports.maintaining import GcReport
from .runtime import status_of
from .runtime.job import job

_log = logger_for(__name__)

_FILES_AT_ONCE = 512


@job(GcOptions)
def gc(options: GcOptions) -> GcReport:
    """Expire the untagged versions that were superseded over `older_than` ago, and delete what only they needed.

    Files that no version ever named go once they are that old. Others may go on reading and writing meanwhile.
    """
    grace = parse_duration(options.older_than)
    if grace < SAFE_SECONDS and not options.force:
        raise UsageError(
            f"An --older-than of {format_duration(grace)} can take files from running readers and writers; expected "
            "1h or more. Nothing was deleted. Add --force if you mean it."
        )
    deadline = math.inf
    if options.time_limit is not None:
        deadline = time.monotonic() + parse_duration(options.time_limit)
    may_delete = not options.dry_run
    try:
        chain = Chain(history.store_for_writing(options.url, options.storage_options))
        if options.dry_run:
            now = dates.present(chain.store)
            if not chain.store.root.is_local:
                now += 1  # A bucket tells whole seconds, and a real run would see the files of this one as past.
            sweep = Sweep(chain, now, grace)
            sweep.list_files()
            sweep.expire(Draft(chain.store, chain.refresh().snapshot))
        else:
            sweep = Sweep(chain, garbage.store_time(chain.store), grace)
            sweep.list_files()
            may_delete = _commits_by(sweep, deadline)
    except CorpusError as error:
        raise reworded(error, f"{error} Nothing was deleted.") from error

    removed = sweep.unneeded
    if may_delete:
        removed = _remove(chain.store, sweep.unneeded, deadline)
        _log_removal(chain.store, removed)
        # A live writer's folder, too, is empty until its shard is sealed.
        garbage.remove_abandoned_folders(chain.store, sweep.unused_shards, sweep.cutoff - SAFE_SECONDS)
        reserve.keep(chain.store, len(chain.snapshot.to_bytes()))
    elif not options.dry_run:
        removed, sweep.expired = [], 0
    return {
        "status": status_of(remaining=len(sweep.unneeded) - len(removed)),
        "corpus": str(chain.store.root),
        "version": chain.snapshot.version,
        "dry_run": options.dry_run,
        "expired_versions": sweep.expired,
        "removed_files": len(removed),
        "removed_bytes": sum(file.size for file in removed),
        "foreign_files": sweep.foreign.total,
        "foreign": sweep.foreign.items,
        "warnings": sweep.warnings,
    }


def _commits_by(sweep: Sweep, deadline: float) -> bool:
    try:
        with patience.until(lambda: time.monotonic() >= deadline):
            sweep.commit()
    except patience.CommitGivenUp:
        return False
    return True


def _log_removal(store: CorpusFiles, files: list[FileInfo]) -> None:
    folders = Counter(file.name.partition("/")[0] for file in files)
    if folders:
        size = format_size(sum(file.size for file in files))
        where = ", ".join(f"{count:,} in {folder}/" for folder, count in sorted(folders.items()))
        _log.info("Removed %s (%s) from %s: %s", counted(len(files), "file"), size, store.root, where)


def _remove(store: CorpusFiles, files: list[FileInfo], deadline: float) -> list[FileInfo]:
    """Delete files until the deadline, and return those that went."""
    for start in range(0, len(files), _FILES_AT_ONCE):
        if time.monotonic() >= deadline:
            return files[:start]
        garbage.remove(store, [file.name for file in files[start : start + _FILES_AT_ONCE]])
    return files
