"""`verify --repair`: giving up the episodes of damaged shards, so that a job can bring them back."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.commits.draft import Draft
from ...operators.corpus.index.schemas import EPISODES, LOST


def drop_shards(chain: Chain, shards: Collection[str]) -> dict[str, int]:
    """Mark as lost the episodes that are still in these shards."""

    def drop(draft: Draft) -> dict[str, int]:
        table, ids = draft.table(EPISODES), pa.array(list(shards), pa.string())
        rows = table.concat([part.filter(pc.is_in(part["shard"], ids)) for part in table.scan()])
        draft.retire(rows, LOST, "its shard was damaged")
        return {"lost": len(rows), "pairs_dropped": draft.counts["pairs_dropped"]}

    return chain.commit("repair", drop) | {"version": chain.snapshot.version}
