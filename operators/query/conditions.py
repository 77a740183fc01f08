"""What `where` means to a job: a condition on the index and the steps, or a view."""

from __future__ import annotations

import re

from ..corpus.reading.selection import Selection
from ..errors import UsageError
from ..options import CorpusView

_NAMES_STEPS = re.compile(r"\bsteps\b", re.IGNORECASE)
_READS_TABLE = re.compile(r'\b(from|join)\s+"?(steps|episodes)\b', re.IGNORECASE)
# SQL looks a missing column up in the outer query, so this would choose every episode.
_ID_OF_STEPS = re.compile(r"\bselect\s+(distinct\s+)?id\s+from\s+steps\s*(where\b|group\b|\))", re.IGNORECASE)


def select(selection: Selection, where: str | CorpusView | None) -> Selection:
    """The episodes that `where` chooses. A view brings its own snapshot, and must be of the same corpus."""
    if where is None:
        return selection
    if isinstance(where, CorpusView):
        return _viewed(selection, where)
    if not isinstance(where, str) or not _NAMES_STEPS.search(where):
        return selection.where(where)
    if _ID_OF_STEPS.search(where):
        raise UsageError(
            f"Cannot use the condition {where!r}: `steps` has the episode's id as `episode`. "
            "Write id IN (SELECT episode FROM steps …)."
        )
    from .database import Database  # Loading DuckDB would slow every job's start.

    with Database(selection) as database:
        return selection.meeting(where, database.meets(where, selection.table()))


def needs_corpus(where: str | CorpusView | None) -> bool:
    """Whether an episode's own index columns are not enough to tell if it is chosen."""
    if isinstance(where, str):
        return bool(_READS_TABLE.search(where))
    return where is not None


def refreshed(selection: Selection) -> Selection:
    """What the conditions that made a selection choose from the newest snapshot."""
    if selection.conditions is None:
        raise UsageError(
            f"Cannot refresh these episodes of {selection.index.store.root}: they were chosen by place or id, as a "
            "slice or a split is. Refresh the whole corpus, and choose again."
        )
    newest = selection.newest()
    if newest.index.snapshot.version == selection.index.snapshot.version:
        return selection
    for condition in selection.conditions:
        newest = select(newest, condition)
    return newest


def _viewed(selection: Selection, view: CorpusView) -> Selection:
    viewed: Selection = view._selection
    root, other = selection.index.store.root, viewed.index.store.root
    if root != other:
        raise UsageError(f"The view is of {other}, and the job is on {root}. Take the view from that corpus.")
    return viewed
