"""The tables of the index, and the states of the ledger."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .overlays import OVERLAYS_TYPE
from .sorted_table import TableKind

LIVE, DELETED, EVICTED, FILTERED, FAILED, LOST = "live", "deleted", "evicted", "filtered", "failed", "lost"
UNSETTLED = (FAILED, LOST)  # The states that a job tries again.
_LENGTHS_LISTED = 64

# What `--where` sees of an episode, besides `id` and `dataset`.
DESCRIPTION = pa.schema(
    [
        ("num_steps", pa.int64()),
        ("seed", pa.uint64()),
        ("instruction", pa.string()),
        ("total_reward", pa.float64()),
        ("success", pa.bool_()),
        ("complete", pa.bool_()),
        ("splits", pa.list_(pa.string())),
        ("added_at", pa.timestamp("us", "UTC")),
        ("metadata", pa.string()),
    ]
)


def live(rows: pa.Table) -> pa.Table:
    is_live = pc.equal(rows["state"], LIVE)
    if pc.all(is_live).as_py():
        return rows
    return rows.filter(is_live)


def with_values(rows: pa.Table, **values: object) -> pa.Table:
    """The rows with some columns replaced, each by an array or by one value for all."""
    for name, value in values.items():
        field = rows.schema.field(name)
        if not isinstance(value, pa.Array | pa.ChunkedArray):
            value = pa.repeat(pa.scalar(value, field.type), len(rows))
        rows = rows.set_column(rows.schema.get_field_index(name), field, value.cast(field.type))
    return rows


def qualified_keys(rows: pa.Table, side: str = "") -> pa.ChunkedArray:
    """Text that tells episodes apart across datasets, for ledger rows or one side of pairs."""
    return pc.binary_join_element_wise(rows["dataset" + side].cast(pa.string()), rows["key" + side], "/")


def key_rank(key: str) -> tuple[int, str]:
    """Shorter keys first, so that counted keys such as `demo_9`, `demo_10` form tight ranges."""
    return len(key), key


def _episode_stats(rows: pa.Table) -> dict[str, Any]:
    keys, alive = rows["key"], live(rows)
    lengths = pc.utf8_length(keys)
    shortest = np.unique(alive["num_steps"].to_numpy(), return_counts=True)
    return {
        "min_key": pc.min(keys.filter(pc.equal(lengths, pc.min(lengths)))).as_py(),
        "max_key": pc.max(keys.filter(pc.equal(lengths, pc.max(lengths)))).as_py(),
        "episodes": len(alive),
        "steps": pc.sum(alive["num_steps"]).as_py() or 0,
        # So that windows can be counted without reading the part.
        "shortest": [values[:_LENGTHS_LISTED].tolist() for values in shortest],
        "bytes": pc.sum(alive["bytes"]).as_py() or 0,
        "oldest": pc.min(alive["added_at"].cast(pa.int64())).as_py(),
    }


EPISODES = TableKind(
    "episodes",
    pa.schema(
        [
            ("dataset", pa.int32()),
            ("position", pa.int64()),
            ("key", pa.string()),
            ("state", pa.string()),
            ("reason", pa.string()),
            ("source_version", pa.string()),
            ("edited", pa.bool_()),
            ("revision", pa.int64()),  # Changes with every edit, and not when the episode only moves.
            ("shard", pa.string()),
            ("slot", pa.int32()),
            ("bytes", pa.int64()),
            ("shard_metadata", pa.list_(pa.string())),
            *DESCRIPTION,
            ("overlays", OVERLAYS_TYPE),
        ]
    ),
    ("dataset", "position", "key"),
    _episode_stats,
    optional=("overlays",),
)

SHARDS = TableKind(
    "shards",
    pa.schema(
        [
            ("id", pa.string()),
            ("dataset", pa.int32()),
            ("episodes", pa.int32()),
            ("live", pa.int32()),
            ("bytes", pa.int64()),
            ("description", pa.string()),
        ]
    ),
    ("id",),
    lambda rows: {"bytes": pc.sum(rows["bytes"]).as_py()},
)

DATASETS = TableKind(
    "datasets",
    pa.schema(
        [
            ("id", pa.int32()),
            ("name", pa.string()),
            ("source", pa.string()),
            ("path", pa.string()),
            ("size", pa.int64()),
            ("checksum", pa.string()),
        ]
    ),
    ("id",),
)

# The latest job on each dataset: its progress while it runs, and its receipt afterwards.
RUNS = TableKind("runs", pa.schema([("dataset", pa.int32()), ("report", pa.string())]), ("dataset",))
SOURCE_PAIRS = "source_pairs"  # In a conversion's report, what the next one needs to know of the source's votes.

PAIR_SIDES = ("", "_2")
PAIRS = TableKind(
    "pairs",
    pa.schema(
        [("id", pa.int64())]
        + [
            (name + side, type)
            for side in PAIR_SIDES
            for name, type in (
                ("dataset", pa.int32()),
                ("key", pa.string()),
                ("start", pa.int64()),
                ("stop", pa.int64()),
                ("votes", pa.float64()),
                ("beta_priori", pa.list_(pa.float64())),
            )
        ]
    ),
    ("id",),
)

TABLES = (EPISODES, SHARDS, DATASETS, RUNS, PAIRS)
