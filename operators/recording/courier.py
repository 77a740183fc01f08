"""Carrying a spool's parcels into the corpus. Keys are unique, so carrying one twice adds nothing twice."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from ..corpus import history
from ..corpus.append import ADDED, append
from ..corpus.commit import Chain
from ..corpus.draft import Draft
from ..corpus.store import FileRef, Store
from ..corpus.tables import DELETED, live, with_values
from ..corpus.writer import join_dataset
from ..storage import Options, Place, failures, local
from ..storage.location import in_parallel
from .spool import DISCARDED, Parcel, Spool, Verdicts

_PARCELS_PER_COMMIT = 16


class Courier:
    """Its requests give up quickly when the store is away, since the spool keeps the episodes safe."""

    def __init__(self, url: Place, options: Options | None) -> None:
        self._url, self._options = url, options
        self._chain: Chain | None = None

    def connect(self) -> Chain:
        if self._chain is None:
            with failures.impatient():
                self._chain = Chain(history.store_for_writing(self._url, self._options), create=True)
        return self._chain

    def deliver(self, spool: Spool, names: Sequence[str]) -> int:
        """Commit parcels, oldest first, and remove them. Returns how many episodes that added."""
        added = 0
        for start in range(0, len(names), _PARCELS_PER_COMMIT):
            chain, parcels = self.connect(), [spool.load(name) for name in names[start : start + _PARCELS_PER_COMMIT]]
            files = [file for parcel in parcels for shard in parcel.batch.shards for file in shard.files.values()]
            in_parallel(partial(_copy, spool.store, chain.store), files)
            with failures.impatient():
                added += chain.commit("record", partial(_publish, spool, parcels))
            spool.remove(parcels)
        return added


def _copy(source: Store, corpus: Store, file: FileRef) -> None:
    path, target = Path(source.locate(file).path), corpus.locate(file)
    if target.is_local:
        with contextlib.suppress(OSError):  # Links need one file system, of a kind that has them.
            local.publish(Path(target.path), lambda temporary: os.link(path, temporary))
            return
    with failures.impatient():
        target.upload(path)


def _publish(spool: Spool, parcels: Sequence[Parcel], draft: Draft) -> int:
    dataset = join_dataset(draft, *spool.dataset())
    added = append(draft, dataset, [parcel.batch for parcel in parcels], at_end=True)[ADDED]
    verdicts: Verdicts = {key: verdict for parcel in parcels for key, verdict in parcel.verdicts.items()}
    rows = live(draft.find(dataset.id, list(verdicts)))
    judged = [verdicts[key] for key in rows["key"].to_pylist()]
    if DISCARDED in judged:
        draft.retire(rows.filter([verdict == DISCARDED for verdict in judged]), DELETED, DISCARDED)
    if successes := [verdict for verdict in judged if verdict != DISCARDED]:
        marked = rows.filter([verdict != DISCARDED for verdict in judged])
        draft.replace_episodes(marked, with_values(marked, success=pa.array(successes)))
    return added
