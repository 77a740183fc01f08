"""Overlays: further shards that a ledger row names, which hold columns that were added to its episode."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

# `name` is the annotation that it holds, and `bytes` its part of the row's own.
OVERLAYS_TYPE = pa.list_(
    pa.struct([("name", pa.string()), ("shard", pa.string()), ("slot", pa.int32()), ("bytes", pa.int64())])
)


def has_overlays(rows: pa.Table) -> bool:
    """A row without any has null, never an empty list."""
    return bool(rows["overlays"].null_count < len(rows))


def overlays_of(rows: pa.Table) -> pa.Table:
    """A line for each overlay of these rows, in order, with the number of its `row`."""
    lists = rows["overlays"].combine_chunks()
    return pa.Table.from_struct_array(pc.list_flatten(lists)).append_column("row", pc.list_parent_indices(lists))


def slots_in_use(rows: pa.Table, *fields: str) -> pa.Table:
    """A line for each `shard` and `slot` that live rows name, as their own or as an overlay, with their `fields`."""
    own = rows.select([*fields, "shard", "slot"])
    if not has_overlays(rows):
        return own
    overlays = overlays_of(rows)
    added = {name: rows[name].take(overlays["row"]) for name in fields}
    return pa.concat_tables([own, pa.table(added | {"shard": overlays["shard"], "slot": overlays["slot"]})])


def shards_text(rows: pa.Table) -> pa.ChunkedArray:
    """For each row, the ids of all its shards as one text. While that stays the same, so do its columns."""
    lists = rows["overlays"].combine_chunks()
    ids = pa.ListArray.from_arrays(lists.offsets, lists.values.field("shard"))
    return pc.binary_join_element_wise(rows["shard"], pc.binary_join(ids, " "), " ")
