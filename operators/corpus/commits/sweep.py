"""Deciding which versions of a corpus may expire, and which files then go."""

from __future__ import annotations

import contextlib
from functools import cached_property

from ...capped_list import CappedList
from ...errors import CorpusError, StorageError, file_error
from ...logs import logger_for
from ...storage import FileInfo, clock, failures, local
from ...units import format_size
from ..files import reserve
from ..index import history
from ..index.snapshot import Expiry
from . import dates, garbage
from .chain import Chain
from .draft import Draft

_log = logger_for(__name__)

SAFE_SECONDS = 3600  # No running reader or writer is expected to need a file for longer.


class Sweep:
    """Finds a corpus's `unneeded` files. The order is the protocol: `list_files`, then `commit`, then delete."""

    def __init__(self, chain: Chain, now: float, grace: float) -> None:
        self.cutoff = now - grace
        self.unneeded: list[FileInfo] = []
        self.unused_shards: list[FileInfo] = []  # The children of `shards/` that no kept version names.
        self.foreign: CappedList[str] = CappedList(20)
        self.expired = 0
        self.warnings: list[str] = []
        self._chain, self._store = chain, chain.store
        self._now = now
        self._oldest_kept = 0
        if not grace:  # Whatever its date, what was there before we looked at the clock is old enough.
            self._oldest_kept = chain.snapshot.version
        self._references = garbage.References(chain.store)
        self._listed_at = chain.snapshot
        self._first_expiry = chain.snapshot.expiry  # From before we looked at the clock.

    def list_files(self) -> None:
        """Find the oldest version to keep, and the old files that nothing needs so far."""
        file_times: dict[int, float] = {}
        strays = []
        for file in garbage.snapshot_files(self._store, self._chain.refresh().snapshot):
            version = history.version_of(file.name.removeprefix("manifest/"))
            if version is None:
                strays.append(file)
            else:
                file_times[version] = file.modified
        self._choose_versions(file_times)
        children = (self._store.root / "shards").children()
        self.unused_shards = [child for child in children if not self._references.needs(f"shards/{child.name}")]
        in_shards = garbage.shard_files(self._store, self.unused_shards)
        for files in (strays, garbage.listed(self._store, "index"), in_shards):
            for file in files:
                if self._references.needs(file.name):
                    continue
                if not garbage.is_ours(file.name):
                    self.foreign.append(file.name)
                elif self._is_old(file):
                    self.unneeded.append(file)
        if self.warnings:
            self.unneeded = []

    def commit(self) -> None:
        """Expire the versions. On a full disk, make room for the snapshot in ways that lose nothing."""
        if self._commits():
            return
        garbage.remove(self._store, self._given_up())
        reserve.release(self._store)
        if self._commits():
            return
        snapshot_bytes = len(self._chain.snapshot.to_bytes())
        with reserve.borrowed(self._store, self.unneeded, snapshot_bytes) as moved:
            if moved and self._commits():
                garbage.remove(self._store, [file.name for file in self.unneeded if file.name in moved])
                return
        gained = format_size(sum(file.size for file in self.unneeded))
        raise file_error(
            StorageError,
            self._store.root,
            "has no space left for the snapshot that `gc` must commit before it deletes, and its reserve is used up",
            f"Free about {format_size(2**16 + snapshot_bytes)} there, and run `gc` again to free {gained}.",
        )

    def _commits(self) -> bool:
        """Try to commit. False means that the store is full."""
        try:
            self._chain.commit("gc", self.expire)
        except StorageError as error:
            if not failures.is_full(error):
                raise
            _log.info("There is no room for the snapshot of `gc` in %s", self._store.root)
            return False
        if self.expired:
            expiry = self._chain.snapshot.expiry
            which = f"{self.expired:,} more; all before {expiry.versions_before} but {len(expiry.spared):,} tagged"
            _log.info("Expired versions of %s: %s", self._store.root, which)
        return True

    def _choose_versions(self, file_times: dict[int, float]) -> None:
        """Settle the oldest version to keep, and note what it and the later ones need."""
        newest = self._listed_at = self._chain.refresh().snapshot
        end = max([newest.version, *file_times]) + 1
        first = newest.expiry.versions_before
        snapshots = garbage.snapshots(self._store, range(first, end))
        old_enough = dates.newest_by(snapshots, file_times, self.cutoff, self._now)
        while old_enough > first and self._has_young_index(old_enough):
            old_enough -= 1
        if self._oldest_kept > old_enough:
            for _ in garbage.snapshots(self._store, range(max(first, old_enough), self._oldest_kept)):
                pass  # What cannot be read is not given up.
        self._oldest_kept = max(self._oldest_kept, old_enough, first)
        self._references.keep(range(self._oldest_kept, end))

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
        is_copy = arrived > max(file.modified + dates.TOLERANCE_SECONDS, self._now - SAFE_SECONDS)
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

    def _given_up(self) -> list[str]:
        """The unneeded files that may go before any commit, such as those that a stopped `gc` left."""
        newest = self._chain.refresh().snapshot
        usable = garbage.References(self._store)
        usable.keep(
            [*newest.expiry.spared, *range(newest.expiry.versions_before, newest.version + 1)], with_tagged=False
        )
        return [file.name for file in self.unneeded if self._is_given_up(file) and not usable.needs(file.name)]

    def expire(self, draft: Draft) -> None:
        """Write the expiry into a draft. Commits since the listing may have reused files, or tagged a version."""
        old = draft.base.expiry
        oldest = max(self._oldest_kept, old.versions_before)
        self._references.keep(range(oldest, draft.base.version + 1))
        self.unneeded = [file for file in self.unneeded if not self._references.needs(file.name)]
        spared = tuple(sorted(v for v in self._references.tagged if v < oldest and not old.covers(v)))
        if not self.unneeded:  # Then there is nothing to give up, and a quiet night leaves no commit.
            self.expired = 0
            return
        self.expired = (oldest - len(spared)) - (old.versions_before - len(old.spared))
        until = max(self.cutoff, old.files_until)
        if until > self._now + dates.TOLERANCE_SECONDS and old == self._first_expiry:
            until = self._now  # A fast clock set it, and it would condemn every writer's shards.
        draft.set(expiry=Expiry(draft.base.version + 1, oldest, spared, until))
        draft.counts.update(expired_versions=self.expired, files=len(self.unneeded))
