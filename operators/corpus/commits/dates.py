"""The times of commits, kept right where one clock or one file's date is wrong."""

from __future__ import annotations

import bisect
import contextlib
import math
import time
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa

from ...errors import StorageError
from ...storage import clock, failures
from ..files.store import CorpusFiles
from ..index import history
from ..index.schemas import EPISODES, live, with_values
from ..index.snapshot import Snapshot
from .draft import Draft

TOLERANCE_SECONDS = 60  # Clocks that differ by less agree.
_EARLIEST_SECONDS = 1_704_067_200  # 2024, before any corpus. An earlier time is from a clock that was never set.
_LONGEST_LAG_SECONDS = 5 * 365 * 86400  # Of a clock that was set at all.
_MICROSECONDS = 10**6


def present(store: CorpusFiles) -> float:
    """Seconds since 1970 by the store's clock, or by our own where the store does not tell."""
    with contextlib.suppress(StorageError), failures.impatient():
        told = clock.present(store.root / "manifest")
        if told is not None:
            return told
    return time.time()


def commit_time(store: CorpusFiles, base: Snapshot | None) -> int:
    """The time for the commit after `base`, in microseconds. It is later than that of `base`, unless that is wrong."""
    tolerance = TOLERANCE_SECONDS * _MICROSECONDS
    now = time.time_ns() // 1000
    if base and 0 < now - base.committed_at <= tolerance:
        return now  # The commit before vouches for our clock, which spares a busy writer the request.
    told = round(present(store) * _MICROSECONDS)
    if abs(now - told) > tolerance:
        now = told
    if base is None or now > base.committed_at:
        return now
    if base.committed_at - now > tolerance and _was_fast(store, base, now):
        return now
    return base.committed_at + 1


def _was_fast(store: CorpusFiles, base: Snapshot, now: int) -> bool:
    """Whether the commits dated after `now` are explained by one fast clock, rather than by the present one being slow.

    A fast clock makes one leap, and the commits that follow crowd just behind it.
    """
    if now < _EARLIEST_SECONDS * _MICROSECONDS:
        return False

    def time_of(version: int) -> int:
        return history.load(store, version).committed_at

    stride = 1
    while stride < base.version and time_of(base.version - stride) > now:
        stride *= 2
    first = bisect.bisect_right(range(base.version), now, lo=max(0, base.version - stride), key=time_of)
    leapt_to = time_of(first)
    if leapt_to - now <= base.committed_at - leapt_to:
        return False
    if first > 0 or leapt_to - now > _LONGEST_LAG_SECONDS * _MICROSECONDS:
        return True
    file = history.snapshot_location(store, 0).info()  # With no commit before the leap, only its file can tell.
    return file is not None and file.modified <= now / _MICROSECONDS + TOLERANCE_SECONDS


def redate(draft: Draft) -> None:
    """Date the episodes that seem to come from the future just before this commit, in the order that they came."""
    table = draft.table(EPISODES)

    def from_the_future(rows: pa.Table) -> pa.Table:
        rows = live(rows)
        return rows.filter(rows["added_at"].cast(pa.int64()).to_numpy() > draft.time)

    wrong = np.empty(0, np.int64)
    for rows in map(from_the_future, table.scan()):
        wrong = np.union1d(wrong, rows["added_at"].cast(pa.int64()).to_numpy())
    if not len(wrong):
        return
    for rows in map(from_the_future, table.scan()):
        ranks = wrong.searchsorted(rows["added_at"].cast(pa.int64()).to_numpy())
        draft.put(EPISODES, with_values(rows, added_at=pa.array(draft.time - len(wrong) + ranks)))
        draft.counts["redated"] += len(rows)


def newest_by(snapshots: Iterable[Snapshot], file_times: Mapping[int, float], cutoff: float, now: float) -> int:
    """The highest of these consecutive versions that was surely committed by `cutoff`, or 0.

    A version's date is its file's. One that is out of order or impossible proves nothing, and is passed over. One that
    lies further behind `committed_at` than those before it did counts as that much later.
    """
    newest, previous, usual_lag = 0, float(_EARLIEST_SECONDS), math.inf
    for snapshot in snapshots:
        written = file_times.get(snapshot.version, math.inf)
        if not previous - TOLERANCE_SECONDS <= written <= now + TOLERANCE_SECONDS:
            continue
        date, committed = written, snapshot.committed_at / _MICROSECONDS
        if committed <= now + TOLERANCE_SECONDS:
            date = max(written, committed - usual_lag)
            usual_lag = max(0, min(usual_lag, committed - written))
        if date > cutoff:
            break
        newest, previous = snapshot.version, written
    return newest
