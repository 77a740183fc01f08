"""`delete`: take episodes out of a corpus, without rewriting shards."""

from typing import Any

from ..operators.storage import Options, Place
from .edit import Ids, edit


def delete(
    url: Place,
    where: str | None = None,
    *,
    ids: Ids | None = None,
    dry_run: bool = False,
    storage_options: Options | None = None,
) -> dict[str, Any]:
    """Delete the episodes that meet a SQL condition, or have these ids, in one commit. No job will add them again."""
    changes = edit(url, dry_run=dry_run, storage_options=storage_options)
    changes.delete(ids, where=where)
    return changes.commit()
