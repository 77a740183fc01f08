"""`delete`: take episodes out of a corpus, without rewriting shards."""

from ...operators.corpus.reading.selection import Selection
from ...operators.errors import UsageError
from ...operators.lint.finding import live_findings, load_findings
from ..options.editing import DeleteOptions
from ..reports.editing import EditReport
from ..runtime.job import job
from .edit import edit


@job(DeleteOptions)
def delete(options: DeleteOptions) -> EditReport:
    """Delete the episodes that meet a SQL condition, or have these ids, in one commit. No job will add them again.

    Or delete those that `findings` names, which is a report of `lint`, or the file that it was saved to.
    """
    ids = options.ids
    if options.findings is not None:
        if options.where is not None or ids is not None:
            raise UsageError(
                "Expected only one of findings, a condition and ids. Narrow the findings with `lint --where`."
            )
        selection = Selection.open(options.url, options=options.storage_options)
        found = live_findings(load_findings(options.findings, selection.index.store.root), selection.table())
        ids = [finding.episode for finding in found if finding.episode]
    changes = edit(options.url, dry_run=options.dry_run, storage_options=options.storage_options)
    changes.delete(ids, where=options.where)
    return changes.commit()
