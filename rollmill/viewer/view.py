"""One snapshot as the pages see it."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from ..operators.corpus.index import history
from ..operators.corpus.index.index import Index
from ..operators.corpus.reading.selection import Selection
from ..operators.errors import CorpusError
from ..operators.model.columns import Array
from ..operators.query.conditions import select

T = TypeVar("T")

_NAMES_LABELS = re.compile(r"success|instruction|metadata|columns", re.IGNORECASE)


class View:
    """One snapshot, with the few results that are slow to work out from a large index."""

    def __init__(self, index: Index, origin: str | None = None) -> None:
        self.index = index
        self.origin = origin or history.load(index.store, 0).commit_id  # Tells apart corpora that had one address.
        self.selection = Selection.all(index)
        self._lock = threading.RLock()
        self._results: LRUCache[Hashable, Any] = LRUCache(12)
        self._last_met: tuple[str, Array] | None = None

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._results:
                self._results[key] = compute()
            result: T = self._results[key]
            return result

    @property
    def table(self) -> pa.Table:
        return self.remember("table", self.selection.table)

    def meeting(self, condition: str) -> Array:
        """The places of the episodes that `--where` would choose."""
        met = self._last_met
        if met is None or met[0] != condition:
            met = self._last_met = condition, np.asarray(select(self.selection, condition).numbers, np.int64)
        return met[1]

    def revision_of(self, id: str) -> str:
        """Text that stays the same for as long as this id means the same episode, unedited."""
        self.selection.find(id)
        rows = self.index.episodes_with_id(id).select(["shard", "added_at", "revision"]).to_pylist()
        (row,) = (row for row in rows if row["shard"])
        return f"{self.origin} {row['added_at']} {row['revision']}"

    def is_still_stored(self) -> bool:
        """False once the corpus has been removed, or another has taken its place."""
        snapshot = self.index.snapshot
        try:
            return history.load(self.index.store, snapshot.version).commit_id == snapshot.commit_id
        except CorpusError:
            return False

    def newest(self) -> View:
        store, known = self.index.store, self.index.snapshot
        snapshot = history.latest(store, known)
        if snapshot is known:
            return self
        view = View(Index(history.pin(store, snapshot.version), snapshot), self.origin)
        is_only_relabelled = snapshot.version == known.version + 1 and set(snapshot.summary) == {"relabelled"}
        met = self._last_met
        if is_only_relabelled and snapshot.operation == "relabel" and met and not _NAMES_LABELS.search(met[0]):
            view._last_met = met  # Or labelling a list would read all steps again for each episode.
        return view
