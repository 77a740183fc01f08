"""The tables of the index, and the states of the ledger."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .hashing import mixed, text_hashes
from .overlays import OVERLAYS_TYPE, has_overlays, slots_in_use
from .snapshot import TablePart
from .sorted_table import TableKind

LIVE, DELETED, EVICTED, FILTERED, FAILED, LOST = "live", "deleted", "evicted", "filtered", "failed", "lost"
UNSETTLED = (FAILED, LOST)  # The states that a job tries again.
CUT = "cut"  # The reason of an episode that a split or a cut has deleted.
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


def range_of(keys: pa.Array | pa.ChunkedArray) -> tuple[str, str]:
    """The lowest and the highest key, by `key_rank`."""
    if len(keys) == 1:
        return keys[0].as_py(), keys[0].as_py()
    lengths = pc.utf8_length(keys)
    if pc.min(lengths) == pc.max(lengths):
        extremes = pc.min_max(keys).as_py()
        return extremes["min"], extremes["max"]
    lowest = pc.min(keys.filter(pc.equal(lengths, pc.min(lengths))))
    highest = pc.max(keys.filter(pc.equal(lengths, pc.max(lengths))))
    return lowest.as_py(), highest.as_py()


def key_range(part: TablePart) -> tuple[tuple[int, str], tuple[int, str]]:
    return key_rank(part.stats["min_key"]), key_rank(part.stats["max_key"])


def source_tally(rows: pa.Table) -> dict[str, int]:
    """The rows that came from a source, counted by state, with a `digest` of their keys, versions and positions.

    Tallies add up, the digest modulo 2**64, so that of a dataset does not depend on how it is cut into parts.
    """
    if rows["source_version"].null_count == len(rows):
        return {}
    rows = rows.select(["key", "source_version", "position", "state"]).drop_null()
    hashes = mixed(text_hashes(rows["key"]) ^ mixed(rows["position"].to_numpy().astype(np.uint64)))
    digest = int(mixed(hashes + text_hashes(rows["source_version"])).sum())
    return {"digest": digest} | {each["values"]: each["counts"] for each in rows["state"].value_counts().to_pylist()}


def _episode_stats(rows: pa.Table) -> dict[str, Any]:
    alive = live(rows)
    lowest, highest = range_of(rows["key"])
    shortest = np.unique(alive["num_steps"].to_numpy(), return_counts=True)
    shards = pc.min_max(slots_in_use(alive)["shard"]).as_py()
    stats: dict[str, Any] = {
        "min_key": lowest,
        "max_key": highest,
        "shards": [shards["min"], shards["max"]],
        "episodes": len(alive),
        "steps": pc.sum(alive["num_steps"]).as_py() or 0,
        # So that windows can be counted without reading the part.
        "shortest": [values[:_LENGTHS_LISTED].tolist() for values in shortest],
        "bytes": pc.sum(alive["bytes"]).as_py() or 0,
        "oldest": pc.min(alive["added_at"].cast(pa.int64())).as_py(),
    }
    sourced = source_tally(rows)
    if sourced:
        stats["sourced"] = sourced
    if has_overlays(rows):
        stats["overlaid"] = pc.max(pc.list_value_length(rows["overlays"])).as_py()  # The most that one row has.
    return stats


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
    keys=("key",),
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
STANDSTILL = "standstill"  # And what lets it see that nothing has changed.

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
    keys=("key", "key_2"),
)

TABLES = (EPISODES, SHARDS, DATASETS, RUNS, PAIRS)
