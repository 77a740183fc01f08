"""`delete`: take episodes out of a corpus, without rewriting shards."""

from collections.abc import Mapping
from typing import Any

from ...operators.corpus.reading.selection import Selection
from ...operators.errors import UsageError
from ...operators.lint.finding import live_findings, load_findings
from ...operators.options import Ids, Place, StorageOptions
from .edit import edit


def delete(
    url: Place,
    where: str | None = None,
    *,
    ids: Ids | None = None,
    findings: Place | Mapping[str, Any] | None = None,
    dry_run: bool = False,
    storage_options: StorageOptions | None = None,
) -> dict[str, Any]:
    """Delete the episodes that meet a SQL condition, or have these ids, in one commit. No job will add them again.

    Or delete those that `findings` names, which is a report of `lint`, or the file that it was saved to.
    """
    if findings is not None:
        if where is not None or ids is not None:
            raise UsageError(
                "Expected only one of findings, a condition and ids. Narrow the findings with `lint --where`."
            )
        selection = Selection.open(url, options=storage_options)
        found = live_findings(load_findings(findings, selection.index.store.root), selection.table())
        ids = [finding.episode for finding in found if finding.episode]
    changes = edit(url, dry_run=dry_run, storage_options=storage_options)
    changes.delete(ids, where=where)
    return changes.commit()
