"""The commit protocol: publish a snapshot by creating its file only if no one else has."""

import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ..errors import StorageError
from ..storage.failures import pauses
from . import history
from .draft import Draft
from .index import Index
from .snapshot import Snapshot
from .store import Store

T = TypeVar("T")


class Chain:
    """A writer's end of the chain of snapshots."""

    def __init__(self, store: Store, *, create: bool = False) -> None:
        self.store = store
        self.snapshot = (history.latest_or_none(store) or self._create()) if create else history.latest(store)
        self._store_checked = False

    @property
    def index(self) -> Index:
        """The newest snapshot that this writer has seen."""
        return Index(self.store, self.snapshot)

    def refresh(self) -> Index:
        self.snapshot = history.latest(self.store, self.snapshot)
        return self.index

    def commit(self, operation: str, change: Callable[[Draft], T]) -> T:
        """Publish what `change` does to a draft; if it does nothing, so does this.

        After a lost race `change` runs again on the winner's snapshot, so it must decide from the draft alone.
        """
        waits = pauses(first=0.02, longest=2.0)
        while True:
            draft = Draft(self.store, self.refresh().snapshot)
            result = change(draft)
            if draft.snapshot == draft.base:
                return result
            draft.save()
            snapshot = replace(
                draft.snapshot,
                version=draft.base.version + 1,
                commit_id=secrets.token_hex(16),
                committed_at=draft.time,
                operation=operation,
                summary={**+draft.counts, **draft.details},
            )
            self._check_store()
            self.snapshot = self._publish(snapshot)
            if self.snapshot.commit_id == snapshot.commit_id:
                return result
            time.sleep(next(waits))

    def _publish(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot that holds this version: ours, even if the reply was lost, or a rival's."""
        try:
            if history.snapshot_location(self.store, snapshot.version).create(snapshot.to_bytes()):
                return snapshot
            return history.load(self.store, snapshot.version)
        except StorageError as error:
            raise StorageError(
                f"{error} Version {snapshot.version} may or may not have been committed; `rollmill log` tells."
            ) from error

    def _create(self) -> Snapshot:
        return self._publish(Snapshot(commit_id=secrets.token_hex(16), committed_at=time.time_ns() // 1000))

    def _check_store(self) -> None:
        """Some S3 servers ignore the condition on a write. Writing a snapshot again, unchanged, shows it."""
        if self._store_checked or self.store.root.is_local:
            return
        first = history.snapshot_location(self.store, 0)
        if first.create(first.read()):
            raise StorageError(
                f"The store behind {self.store.root} ignores If-None-Match, so writers could overwrite each other's "
                "commits. Nothing was committed. Use a store that has conditional writes, such as S3 or MinIO."
            )
        self._store_checked = True
