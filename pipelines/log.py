"""`log`: the commits of a corpus."""

import datetime

from ..operators.corpus.index import history
from ..operators.corpus.index.index import Index
from ..operators.corpus.reading.selection import Selection
from ..operators.errors import UsageError
from ..operators.storage.location import in_parallel
from .options.maintaining import LogOptions
from .reports.maintaining import LoggedCommit, LogReport
from .runtime.job import job


@job(LogOptions)
def log(options: LogOptions) -> LogReport:
    """The latest `limit` commits, newest first, each with its present tags and whether it has expired."""
    if options.limit is not None and options.limit < 0:
        raise UsageError(f"Expected a limit of 0 commits or more, found {options.limit}.")
    newest = Selection.open(options.url, options=options.storage_options).index
    present = history.latest(newest.store, newest.snapshot)

    def describe(version: int) -> LoggedCommit:
        snapshot = history.load(newest.store, version)
        time = datetime.datetime.fromtimestamp(snapshot.committed_at / 1e6, datetime.UTC)
        return {
            "version": version,
            "time": time.isoformat(timespec="seconds"),
            "operation": snapshot.operation,
            "summary": snapshot.summary,
            "episodes": Index(newest.store, snapshot).total("episodes"),
            "tags": [name for name, tagged in present.tags.items() if tagged == version],
            "expired": present.expiry.covers(version),
        }

    versions = range(newest.snapshot.version, -1, -1)[: options.limit]
    return {
        "status": "done",
        "version": newest.snapshot.version,
        "tags": present.tags,
        "commits": in_parallel(describe, versions),
    }
