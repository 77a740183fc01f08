"""`verify --repair`: giving up the episodes of damaged shards, so that a job can bring them back."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from ...operators.annotating.dropping import give_up_overlays
from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.commits.draft import Draft
from ...operators.corpus.index.schemas import EPISODES, LOST
from ..reports.checking import Repaired


def drop_shards(chain: Chain, shards: Collection[str]) -> Repaired:
    """Mark as lost the episodes that are still in these shards. A damaged overlay costs only its columns."""

    def drop(draft: Draft) -> tuple[int, int, int]:
        table, ids = draft.table(EPISODES), pa.array(list(shards), pa.string())
        parts = map(table.load, draft.parts_with_shards(shards))
        rows = table.concat([part.filter(pc.is_in(part["shard"], ids)) for part in parts])
        draft.retire(rows, LOST, "its shard was damaged")
        return len(rows), give_up_overlays(draft, shards), draft.counts["pairs_dropped"]

    lost, lost_columns, pairs_dropped = chain.commit("repair", drop)
    return {
        "lost": lost,
        "lost_columns": lost_columns,
        "pairs_dropped": pairs_dropped,
        "version": chain.snapshot.version,
    }
