"""`gc`: expire old snapshots, and remove the files that no other needs."""

from __future__ import annotations

import math
import time
from typing import Any

from ..operators.corpus import garbage, history
from ..operators.corpus.commit import Chain
from ..operators.corpus.draft import Draft
from ..operators.corpus.snapshot import Expiry
from ..operators.corpus.store import Store
from ..operators.errors import CorpusError, UsageError
from ..operators.storage import FileInfo, Options, Place
from ..operators.units import format_duration, parse_duration
from .runtime import status_of

_SAFE_SECONDS = 3600
_FILES_AT_ONCE = 512
_LISTED = 20


def gc(
    url: Place,
    *,
    older_than: float | str = "7d",
    force: bool = False,
    dry_run: bool = False,
    time_limit: float | str | None = None,
    storage_options: Options | None = None,
) -> dict[str, Any]:
    """Expire the untagged versions that were superseded over `older_than` ago, and delete what only they needed.

    Files that no version ever named go once they are that old. Others may go on reading and writing meanwhile.
    """
    grace = parse_duration(older_than)
    if grace < _SAFE_SECONDS and not force:
        raise UsageError(
            f"An --older-than of {format_duration(grace)} can take files from running readers and writers; expected "
            "1h or more. Nothing was deleted. Add --force if you mean it."
        )
    deadline = time.monotonic() + (math.inf if time_limit is None else parse_duration(time_limit))
    try:
        chain = Chain(history.store_for_writing(url, storage_options))
        sweep = _Sweep(chain, (time.time() if dry_run else garbage.store_time(chain.store)) - grace)
        # The order is the protocol: list, then commit, then delete.
        sweep.list_files()
        if dry_run:
            sweep.expire(Draft(chain.store, chain.refresh().snapshot))
        else:
            chain.commit("gc", sweep.expire)
    except CorpusError as error:
        raise type(error)(f"{error} Nothing was deleted.") from error

    removed = sweep.unneeded if dry_run else _remove(chain.store, sweep.unneeded, deadline)
    if not dry_run:  # A live writer's folder, too, is empty until its shard is sealed.
        garbage.remove_abandoned_folders(chain.store, sweep.cutoff - _SAFE_SECONDS)
    return {
        "status": status_of(remaining=len(sweep.unneeded) - len(removed)),
        "corpus": str(chain.store.root),
        "version": chain.snapshot.version,
        "dry_run": dry_run,
        "expired_versions": sweep.expired,
        "removed_files": len(removed),
        "removed_bytes": sum(file.size for file in removed),
        "foreign_files": sweep.foreign_files,
        "foreign": sweep.foreign,
    }


class _Sweep:
    def __init__(self, chain: Chain, cutoff: float) -> None:
        self.cutoff = cutoff
        self.unneeded: list[FileInfo] = []
        self.foreign: list[str] = []
        self.foreign_files = 0
        self.expired = 0
        self._chain, self._store = chain, chain.store
        self._oldest_kept = 0
        self._references = garbage.References(chain.store)

    def list_files(self) -> None:
        """Find the oldest version to keep, and the old files that nothing needs so far."""
        highest, strays = 0, []
        for file in garbage.listed(self._store, "manifest"):
            if (version := history.version_of(file.name.removeprefix("manifest/"))) is None:
                strays.append(file)
                continue
            highest = max(highest, version)
            if file.modified <= self.cutoff:  # So every earlier version was superseded by then.
                self._oldest_kept = max(self._oldest_kept, version)
        newest = self._chain.refresh().snapshot
        self._oldest_kept = max(self._oldest_kept, newest.expiry.versions_before)
        for _ in garbage.snapshots(self._store, range(newest.expiry.versions_before, self._oldest_kept)):
            pass  # What cannot be read is not given up.
        self._references.keep(range(self._oldest_kept, max(highest, newest.version) + 1))
        for files in (strays, garbage.listed(self._store, "index"), garbage.listed(self._store, "shards")):
            for file in files:
                if self._references.needs(file.name):
                    continue
                if not garbage.is_ours(file.name):
                    self.foreign_files += 1
                    self.foreign += [file.name][: _LISTED - len(self.foreign)]
                elif file.modified <= self.cutoff:
                    self.unneeded.append(file)

    def expire(self, draft: Draft) -> None:
        """Commits made since the listing may have brought files back into use, or tagged a version."""
        old = draft.base.expiry
        oldest = max(self._oldest_kept, old.versions_before)
        self._references.keep(range(oldest, draft.base.version + 1))
        self.unneeded = [file for file in self.unneeded if not self._references.needs(file.name)]
        spared = tuple(sorted(v for v in self._references.tagged if v < oldest and not old.covers(v)))
        # With nothing to delete there is nothing to give up, and a quiet night leaves no commit.
        self.expired = (oldest - len(spared)) - (old.versions_before - len(old.spared)) if self.unneeded else 0
        if self.unneeded:
            draft.set(expiry=Expiry(draft.base.version + 1, oldest, spared, max(self.cutoff, old.files_until)))
            draft.counts.update(expired_versions=self.expired, files=len(self.unneeded))


def _remove(store: Store, files: list[FileInfo], deadline: float) -> list[FileInfo]:
    for start in range(0, len(files), _FILES_AT_ONCE):
        if time.monotonic() >= deadline:
            return files[:start]
        garbage.remove(store, [file.name for file in files[start : start + _FILES_AT_ONCE]])
    return files
