"""What `where` means to a job: a condition on the index and the steps, or a view."""

from __future__ import annotations

import re

from ..corpus.reading.selection import Selection
from ..errors import UsageError
from ..options import CorpusView

_NAMES_STEPS = re.compile(r"\bsteps\b", re.IGNORECASE)


def select(selection: Selection, where: str | CorpusView | None) -> Selection:
    """The episodes that `where` chooses. A view brings its own snapshot, and must be of the same corpus."""
    if where is None:
        return selection
    if isinstance(where, CorpusView):
        return _viewed(selection, where)
    if not isinstance(where, str) or not _NAMES_STEPS.search(where):
        return selection.where(where)
    from .database import Database  # Loading DuckDB would slow every job's start.

    with Database(selection) as database:
        return selection.take(database.meets(where, selection.table()))


def _viewed(selection: Selection, view: CorpusView) -> Selection:
    viewed: Selection = view._selection
    root, other = selection.index.store.root, viewed.index.store.root
    if root != other:
        raise UsageError(f"The view is of {other}, and the job is on {root}. Take the view from that corpus.")
    return viewed
