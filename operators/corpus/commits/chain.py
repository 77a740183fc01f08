"""The commit protocol: publish a snapshot by creating its file only if no one else has."""

import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ...errors import ExpiredError, StorageError, reworded
from ...logs import logger_for
from ...storage.failures import pauses
from ...storage.location import in_parallel
from ..files import reserve
from ..files.store import CorpusFiles
from ..index import history
from ..index.index import Index
from ..index.snapshot import Snapshot
from ..shards.description import Shard
from . import dates, ids, key_files, patience
from .capacity import evict
from .draft import Draft
from .rebase import rebase

T = TypeVar("T")

_log = logger_for(__name__)

_LATE_ATTEMPTS = 4  # After its job's time limit, so that one unlucky race does not cost finished work.


class _DatedDraft(Draft):
    """A draft that is to be committed. Its time may cost a request, so one that changes nothing never asks."""

    def _read_clock(self) -> int:
        return dates.commit_time(self.store, self.base)


class Chain:
    """A writer's end of the chain of snapshots. Open it before writing the shards that it is to commit."""

    def __init__(self, store: CorpusFiles, *, create: bool = False) -> None:
        self.store = store
        if create:
            self.snapshot = history.latest_or_none(store) or self._create()
        else:
            self.snapshot = history.latest(store)
        self._store_checked = False
        self._first_expiry = self.snapshot.expiry
        history.pin(store, self.snapshot.version)

    @property
    def index(self) -> Index:
        """The newest snapshot that this writer has seen."""
        return Index(self.store, self.snapshot)

    def refresh(self) -> Index:
        self.snapshot = history.latest(self.store, self.snapshot)
        history.pin(self.store, self.snapshot.version)
        return self.index

    def check_in_place(self) -> None:
        """Refuse to go on where a disk was unmounted: what is written to the bare mount point would seem to be lost."""
        root = self.store.root
        if root.is_local and not history.snapshot_location(self.store, self.snapshot.version).exists():
            message = f"The corpus at {root} is no longer there. Mount its disk again, or put it back."
            raise StorageError(message, file=root, reason="is no longer there")

    def commit(self, operation: str, change: Callable[[Draft], T]) -> T:
        """Publish what `change` does to a draft; if it does nothing, so does this.

        After a lost race `change` may run again on the winner's snapshot, so it must decide from the draft alone. A
        large draft is kept instead, if the winners only added episodes.
        """
        waits, late_attempts = pauses(first=0.02, longest=2.0), 0
        root = self.store.root
        draft: Draft | None = None
        while True:
            base = self.refresh().snapshot
            try:
                if not (draft and rebase(draft, base)):
                    draft = _DatedDraft(self.store, base)
                    result = change(draft)
                    if draft.snapshot == base:
                        return result
                snapshot = self._finished(draft, operation)
                superseded = draft.superseded()
            except ExpiredError:
                if not self.refresh().snapshot.expiry.covers(base.version):
                    raise
                _log.info("Version %d of %s expired under %s; trying again", base.version, root, operation)
                draft = None
                continue
            self.snapshot = self._publish(snapshot)
            history.pin(self.store, self.snapshot.version)
            if self.snapshot.commit_id == snapshot.commit_id:
                self.store.uncache(superseded)  # A long job would fill the cache with parts that nothing lists.
                counts = [f"{name} {count:,}" for name, count in (+draft.counts).items()]
                _log.info("Committed version %d of %s: %s", snapshot.version, root, ", ".join([operation, *counts]))
                return result

            lost = f"Lost the race for version {snapshot.version} of {root} to another {self.snapshot.operation}"
            wait = next(waits)
            if patience.has_run_out():
                wait, late_attempts = 0, late_attempts + 1
            if late_attempts > _LATE_ATTEMPTS:
                raise patience.CommitGivenUp(
                    f"{lost}, and the time for this {operation} is up. Its last commit was not made. Run it again."
                )
            if not draft.is_large:
                draft = None
            _log.info("%s; trying %s again in %.2f s", lost, operation, wait)
            time.sleep(wait)

    def _finished(self, draft: Draft, operation: str) -> Snapshot:
        """Apply the rules that hold for every commit, and write the files that its snapshot names."""
        if draft.time < draft.base.committed_at:
            dates.redate(draft)
        evict(draft)
        if operation != "rollback":  # What a version held can always be had again.
            ids.refuse_shared(draft)
        self.check_in_place()  # Before anything is written, and before missing files are blamed on `gc`.
        self._check_not_collected(draft)
        self._check_arrived(draft)
        key_files.update(draft)
        draft.save()
        self.check_in_place()  # Saving may have taken long.
        self._check_store()
        return replace(
            draft.snapshot,
            version=draft.base.version + 1,
            commit_id=secrets.token_hex(16),
            committed_at=draft.time,
            operation=operation,
            summary={**+draft.counts, **draft.details},
        )

    def _check_not_collected(self, draft: Draft) -> None:
        """`gc` lists files, commits its expiry, and then deletes. So only one since this chain opened can matter."""
        expiry = draft.base.expiry

        def is_condemned(shard: Shard) -> bool:
            times = {file.name: file.modified for file in (self.store.root / f"shards/{shard.id}").files()}
            return min(shard.begun, *(times.get(path, 0) for path in shard.files)) <= expiry.files_until

        is_rebased = draft.before.snapshot is not draft.base  # Then the expiry is one that was checked before.
        if expiry != self._first_expiry and not is_rebased and any(in_parallel(is_condemned, draft.new_shards)):
            raise ExpiredError(
                f"Shards written to {self.store.root} expired before they were committed: the `gc` of version "
                f"{expiry.version} took them for leftovers. They were not committed. Write them again, and give "
                "`gc` a longer --older-than."
            )

    def _check_arrived(self, draft: Draft) -> None:
        """Shards that were written while the disk was unmounted are hidden once it is back."""
        root = self.store.root
        if not root.is_local:
            return
        for shard in draft.new_shards:
            if not all((root / file.path).exists() for file in shard.files.values()):
                raise ExpiredError(
                    f"Shard {shard.id} is missing from {root} before its commit: it was removed, or written while the "
                    "disk was not mounted. Its episodes were not committed. Write them again."
                )

    def _publish(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot that holds this version: ours, even if the reply was lost, or a rival's."""
        data = snapshot.to_bytes()
        try:
            if history.snapshot_location(self.store, snapshot.version).create(data):
                reserve.keep(self.store, len(data))
                return snapshot
            return history.load(self.store, snapshot.version)
        except StorageError as error:
            doubt = f"Version {snapshot.version} may or may not have been committed; `rollmill log` tells."
            raise reworded(error, f"{error} {doubt}") from error

    def _create(self) -> Snapshot:
        ours = Snapshot(commit_id=secrets.token_hex(16), committed_at=dates.commit_time(self.store, None))
        first = self._publish(ours)
        if first.commit_id == ours.commit_id:
            _log.info("Committed version 0 of %s: create", self.store.root)
        return first

    def _check_store(self) -> None:
        """Some S3 servers ignore the condition on a write. Writing a snapshot again, unchanged, shows it."""
        if self._store_checked or self.store.root.is_local:
            return
        first = history.snapshot_location(self.store, 0)
        if first.create(first.read()):
            raise StorageError(
                f"The store behind {self.store.root} ignores If-None-Match, so writers could overwrite each other's "
                "commits. Nothing was committed. Use a store that has conditional writes, such as S3 or MinIO.",
                file=self.store.root,
                reason="its store ignores If-None-Match",
            )
        self._store_checked = True
