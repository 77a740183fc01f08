"""`gc`: expire old snapshots, and remove the files that no other needs."""

from __future__ import annotations

import contextlib
import math
import time
from functools import cached_property
from typing import Any

from ..operators.corpus.commits import dates, garbage
from ..operators.corpus.commits.chain import Chain
from ..operators.corpus.commits.draft import Draft
from ..operators.corpus.files import reserve
from ..operators.corpus.files.store import CorpusFiles
from ..operators.corpus.index import history
from ..operators.corpus.index.snapshot import Expiry
from ..operators.errors import CorpusError, StorageError, UsageError
from ..operators.storage import FileInfo, clock, failures, local
from ..operators.units import format_duration, format_size, parse_duration
from .options.maintaining import GcOptions
from .runtime import status_of
from .runtime.job import job

_SAFE_SECONDS = 3600
_FILES_AT_ONCE = 512
_LISTED = 20


@job(GcOptions)
def gc(options: GcOptions) -> dict[str, Any]:
    """Expire the untagged versions that were superseded over `older_than` ago, and delete what only they needed.

    Files that no version ever named go once they are that old. Others may go on reading and writing meanwhile.
    """
    grace = parse_duration(options.older_than)
    if grace < _SAFE_SECONDS and not options.force:
        raise UsageError(
            f"An --older-than of {format_duration(grace)} can take files from running readers and writers; expected "
            "1h or more. Nothing was deleted. Add --force if you mean it."
        )
    deadline = time.monotonic() + (math.inf if options.time_limit is None else parse_duration(options.time_limit))
    try:
        chain = Chain(history.store_for_writing(options.url, options.storage_options))
        if options.dry_run:
            sweep = _Sweep(chain, dates.present(chain.store), grace)
            sweep.list_files()
            sweep.expire(Draft(chain.store, chain.refresh().snapshot))
        else:
            # The order is the protocol: list, then commit, then delete.
            sweep = _Sweep(chain, garbage.store_time(chain.store), grace)
            sweep.list_files()
            _commit(chain, sweep)
    except CorpusError as error:
        raise type(error)(f"{error} Nothing was deleted.") from error

    removed = sweep.unneeded if options.dry_run else _remove(chain.store, sweep.unneeded, deadline)
    if not options.dry_run:  # A live writer's folder, too, is empty until its shard is sealed.
        garbage.remove_abandoned_folders(chain.store, sweep.cutoff - _SAFE_SECONDS)
        reserve.keep(chain.store, len(chain.snapshot.to_bytes()))
    return {
        "status": status_of(remaining=len(sweep.unneeded) - len(removed)),
        "corpus": str(chain.store.root),
        "version": chain.snapshot.version,
        "dry_run": options.dry_run,
        "expired_versions": sweep.expired,
        "removed_files": len(removed),
        "removed_bytes": sum(file.size for file in removed),
        "foreign_files": sweep.foreign_files,
        "foreign": sweep.foreign,
        "warnings": sweep.warnings,
    }


def _commit(chain: Chain, sweep: _Sweep) -> None:
    """On a full disk, make room for the snapshot out of what nobody can need."""
    try:
        chain.commit("gc", sweep.expire)
        return
    except StorageError as error:
        if not failures.is_full(error):
            raise
    garbage.remove(chain.store, sweep.given_up())
    reserve.release(chain.store)
    try:
        chain.commit("gc", sweep.expire)
    except StorageError as error:
        if not failures.is_full(error):
            raise
        raise StorageError(
            f"{chain.store.root} has no space left for the snapshot that `gc` must commit before it deletes, and its "
            f"reserve is used up. Free about {format_size(2**16 + len(chain.snapshot.to_bytes()))} there, and run "
            f"`gc` again to free {format_size(sum(file.size for file in sweep.unneeded))}."
        ) from error


class _Sweep:
    def __init__(self, chain: Chain, now: float, grace: float) -> None:
        self.cutoff = now - grace
        self.unneeded: list[FileInfo] = []
        self.foreign: list[str] = []
        self.foreign_files = 0
        self.expired = 0
        self.warnings: list[str] = []
        self._chain, self._store, self._now = chain, chain.store, now
        self._oldest_kept = 0
        if not grace:  # Whatever its date, what was there before we looked at the clock is old enough.
            self._oldest_kept = chain.snapshot.version
        self._references = garbage.References(chain.store)
        self._listed_at = chain.snapshot
        self._first_expiry = chain.snapshot.expiry  # From before we looked at the clock.

    def list_files(self) -> None:
        """Find the oldest version to keep, and the old files that nothing needs so far."""
        file_times, strays = {}, []
        for file in garbage.listed(self._store, "manifest"):
            version = history.version_of(file.name.removeprefix("manifest/"))
            if version is None:
                strays.append(file)
            else:
                file_times[version] = file.modified
        newest = self._listed_at = self._chain.refresh().snapshot
        end = max([newest.version, *file_times]) + 1
        first = newest.expiry.versions_before
        old_enough = dates.newest_by(
            garbage.snapshots(self._store, range(first, end)), file_times, self.cutoff, self._now
        )
        if old_enough > first and self._has_young_index(old_enough):
            old_enough -= 1
        if self._oldest_kept > old_enough:
            for _ in garbage.snapshots(self._store, range(max(first, old_enough), self._oldest_kept)):
                pass  # What cannot be read is not given up.
        self._oldest_kept = max(self._oldest_kept, old_enough, first)
        self._references.keep(range(self._oldest_kept, end))
        for files in (strays, garbage.listed(self._store, "index"), garbage.listed(self._store, "shards")):
            for file in files:
                if self._references.needs(file.name):
                    continue
                if not garbage.is_ours(file.name):
                    self.foreign_files += 1
                    self.foreign += [file.name][: _LISTED - len(self.foreign)]
                elif self._is_old(file):
                    self.unneeded.append(file)
        if self.warnings:
            self.unneeded = []

    def _has_young_index(self, version: int) -> bool:
        """A commit's index files are a second witness to its date."""
        paths = [part.file.path for parts in history.load(self._store, version).tables.values() for part in parts]
        if not paths:
            return False
        latest = (self._store.root / max(paths, key=garbage.named_at)).info()
        return latest is not None and self.cutoff < latest.modified <= self._now

    def _is_old(self, file: FileInfo) -> bool:
        """A file with a doubtful date goes only with a version that names it."""
        if file.modified > self._now + dates.TOLERANCE_SECONDS:
            return self._expiring.needs(file.name)
        if file.modified > self.cutoff:
            return False
        arrived = clock.arrival(self._store.root / file.name)
        if arrived <= self.cutoff or self._is_given_up(file) or self._expiring.needs(file.name):
            return True
        # Its snapshot may be yet to come, and may bring back or tag any version. Ours would also take its number.
        is_copy = arrived > max(file.modified + dates.TOLERANCE_SECONDS, self._now - _SAFE_SECONDS)
        if is_copy and not self.warnings:
            self.warnings.append(
                f"{file.name} has only just arrived, with an old date and no snapshot that names it. The corpus may "
                "still be being copied, so nothing was expired or deleted. Run `gc` when the copy has ended, or in "
                "an hour."
            )
        return False

    @cached_property
    def _expiring(self) -> garbage.References:
        """What the versions need that this sweep may expire."""
        expiry, references = self._listed_at.expiry, garbage.References(self._store)
        with contextlib.suppress(CorpusError):  # A damaged part only makes its files wait for their own grace.
            references.keep([*expiry.spared, *range(expiry.versions_before, self._oldest_kept)], with_tagged=False)
        return references

    def _is_given_up(self, file: FileInfo) -> bool:
        """Whether no writer can commit the file any more: it is half written, or older than an earlier expiry."""
        if local.is_half_written(file.name):
            return True
        if not file.modified <= self._listed_at.expiry.files_until <= self._now:
            return False
        return garbage.named_at(file.name) <= self._last_expired_at

    @cached_property
    def _last_expired_at(self) -> float:
        return history.load(self._store, self._listed_at.expiry.version).committed_at / 1e6

    def given_up(self) -> list[str]:
        """The unneeded files that may go before any commit, such as those that a stopped `gc` left."""
        newest = self._chain.refresh().snapshot
        usable = garbage.References(self._store)
        usable.keep(
            [*newest.expiry.spared, *range(newest.expiry.versions_before, newest.version + 1)], with_tagged=False
        )
        return [file.name for file in self.unneeded if self._is_given_up(file) and not usable.needs(file.name)]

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
            until = max(self.cutoff, old.files_until)
            if until > self._now + dates.TOLERANCE_SECONDS and old == self._first_expiry:
                until = self._now  # A fast clock set it, and it would condemn every writer's shards.
            draft.set(expiry=Expiry(draft.base.version + 1, oldest, spared, until))
            draft.counts.update(expired_versions=self.expired, files=len(self.unneeded))


def _remove(store: CorpusFiles, files: list[FileInfo], deadline: float) -> list[FileInfo]:
    for start in range(0, len(files), _FILES_AT_ONCE):
        if time.monotonic() >= deadline:
            return files[:start]
        garbage.remove(store, [file.name for file in files[start : start + _FILES_AT_ONCE]])
    return files
