"""A capacity makes a corpus a ring buffer: each commit drops the oldest episodes that do not fit."""

import numpy as np
import pyarrow as pa

from ...model.columns import Array
from ..index.schemas import EPISODES, EVICTED, SHARDS, live
from .draft import Draft

_MEASURES = {"steps": "num_steps", "bytes": "bytes"}


def evict(draft: Draft) -> None:
    """Episodes go in the order of their commits, and within one commit in the corpus's order."""
    while excess := _excess(draft):
        rows = _oldest(draft)
        needed = max(int(_running_total(rows, name).searchsorted(amount)) + 1 for name, amount in excess.items())
        rows = rows[:needed]
        draft.split(EPISODES, EPISODES.key_at(rows, len(rows) - 1))  # The next commit goes on from here.
        draft.split(SHARDS, (rows["shard"][-1].as_py(),))
        draft.retire(rows, EVICTED)


def _excess(draft: Draft) -> dict[str, int]:
    """By how much each limit is exceeded."""
    over = {name: draft.total(name) - most for name, most in draft.snapshot.capacity.items()}
    return {name: amount for name, amount in over.items() if amount > 0}


def _oldest(draft: Draft) -> pa.Table:
    """The rows of one part that are older than those of every other, oldest first."""
    table = draft.table(EPISODES)
    (_, number), *others = sorted(
        (part.stats["oldest"], number) for number, part in enumerate(table.parts) if part.stats["episodes"]
    )
    rows = live(table.load(table.parts[number]))
    times = rows["added_at"].cast(pa.int64()).to_numpy()
    order = np.argsort(times, kind="stable")
    if others:
        rival_time, rival = others[0]
        if number < rival:  # Within one commit, the earlier part goes first.
            rival_time += 1
        order = order[: times[order].searchsorted(rival_time)]
    return rows.take(order)


def _running_total(rows: pa.Table, measure: str) -> Array:
    if measure in _MEASURES:
        return np.cumsum(rows[_MEASURES[measure]].to_numpy())
    return np.arange(1, len(rows) + 1)
