"""`delete`: take episodes out of a corpus, without rewriting shards."""

from typing import Any

from ..operators.corpus import history
from ..operators.corpus.commit import Chain
from ..operators.corpus.draft import Draft
from ..operators.corpus.selection import Selection
from ..operators.corpus.tables import DELETED
from ..operators.storage import Options, Place


def delete(url: Place, where: str, *, dry_run: bool = False, storage_options: Options | None = None) -> dict[str, Any]:
    """Delete the episodes that meet a SQL condition, in one commit. No job will add them again."""
    chain = Chain(history.store_for_writing(url, storage_options))

    def remove(draft: Draft) -> dict[str, int]:
        rows = Selection.all(draft).where(where).rows()
        if len(rows) and not dry_run:
            draft.retire(rows, DELETED)
        return {"deleted": len(rows), "pairs_dropped": draft.counts["pairs_dropped"]}

    counts = chain.commit("delete", remove)
    return {"version": chain.snapshot.version, "dry_run": dry_run, **counts, "episodes": chain.index.total("episodes")}
