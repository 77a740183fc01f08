"""The changes that `--edit` allows. Each is one commit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow.compute as pc

from ..operators.corpus.index import history
from ..operators.corpus.index.index import Index
from ..operators.corpus.index.schemas import PAIR_SIDES
from ..operators.errors import ConflictError, RollmillError, UsageError
from ..operators.training.pairs import Pairs
from ..pipelines.editing.edit import Edit, edit
from ..pipelines.reports.editing import EditReport
from .session import Query, ViewerSession
from .view import View

_VOTES = {"a": (1.0, 0.0), "b": (0.0, 1.0), "tie": (0.5, 0.5)}


class ReadOnlyError(RollmillError):
    """The viewer was started without `--edit`."""


@contextmanager
def _editing(session: ViewerSession, query: Query, *names: str) -> Iterator[Edit]:
    """An edit of the episodes that these parameters name, if each is still as `seen` says that it was shown."""
    if not session.editable:
        raise ReadOnlyError("This viewer changes nothing. Start it again with --edit.")
    with session.edit_lock, edit(session.url, storage_options=session.options, workers=0, progress=False) as changes:
        # Checked with the edit open, whose commit refuses what changes from here on.
        _check_as_shown(session, [query.text(name) for name in names], query.get("seen"))
        yield changes


def _check_as_shown(session: ViewerSession, ids: list[str], seen: object) -> None:
    last_shown, view = session.view, session.latest()
    if seen is None:
        origins = [last_shown.origin]
        seen = [None] * len(ids)
    elif isinstance(seen, list) and len(seen) == len(ids):
        origins = [str(revision).partition(" ")[0] for revision in seen]
    else:
        raise UsageError(f"Expected 'seen' to list the revision of each episode, found {seen!r:.80}.")
    advice = "Nothing was changed. Reload the page, and look again."
    if set(origins) != {view.origin}:
        raise ConflictError(
            f"Another corpus has taken the place of the one shown, at {view.index.store.root}. {advice}"
        )
    for id, revision in zip(ids, seen, strict=True):
        if revision not in (None, view.revision_of(id)):
            raise ConflictError(f"Episode {id!r} has changed since it was shown. {advice}")


def _with_revision(session: ViewerSession, report: EditReport | None, id: str) -> dict[str, object]:
    """The report, and the episode's revision as that very commit left it, for the page's next edit."""
    assert report is not None
    view = session.latest()
    if view.index.snapshot.version != report["version"]:
        view = View(Index(view.index.store, history.load(view.index.store, report["version"])), view.origin)
    return {**report, "revision": view.revision_of(id)}


def mark_success(session: ViewerSession, query: Query) -> dict[str, object]:
    with _editing(session, query, "id") as changes:
        changes.relabel(query["id"], success=query.get("success", "nothing"))
    return _with_revision(session, changes.report, query["id"])


def set_instruction(session: ViewerSession, query: Query) -> dict[str, object]:
    with _editing(session, query, "id") as changes:
        changes.relabel(query["id"], instruction=query.text("instruction") or None)
    return _with_revision(session, changes.report, query["id"])


def trim(session: ViewerSession, query: Query) -> EditReport | None:
    with _editing(session, query, "id") as changes:
        changes.trim(query["id"], query.number("start"), query.number("stop"))
    return changes.report


def split(session: ViewerSession, query: Query) -> dict[str, object]:
    with _editing(session, query, "id") as changes:
        spans = query.get("spans")
        if not isinstance(spans, list):
            raise UsageError(f"Expected 'spans' to be a list of [start, stop, instruction], found {spans!r:.80}.")
        ids = changes.split(query["id"], spans)
    return {**(changes.report or {}), "ids": ids}


def delete(session: ViewerSession, query: Query) -> EditReport | None:
    with _editing(session, query, "id") as changes:
        changes.delete(query["id"])
    return changes.report


def vote(session: ViewerSession, query: Query) -> dict[str, float]:
    """Add a vote to the pair of two whole episodes, which the first vote makes."""
    with _editing(session, query, "a", "b") as changes:
        a, b, winner = (query.text(name) for name in ("a", "b", "winner"))
        if a == b or winner not in _VOTES:
            raise UsageError(f"Expected two different episodes and a winner out of {', '.join(_VOTES)}.")
        added = dict(zip((a, b), _VOTES[winner], strict=True))
        pair = _pair(session, a, b)
        if pair:
            first, second = (count + added[id] for id, count in _votes_by_episode(pair).items())
            changes.update_votes(pair["id"], (first, second))
        else:
            changes.add_pair(a, b, _VOTES[winner])
    return votes(session, query)


def votes(session: ViewerSession, query: Query) -> dict[str, float]:
    a, b = query.text("a"), query.text("b")
    pair = _pair(session, a, b)
    if pair is None:
        return {"a": 0, "b": 0}
    counts = _votes_by_episode(pair)
    return {"a": counts[a], "b": counts[b]}


def _votes_by_episode(pair: dict[str, Any]) -> dict[str, float]:
    return {pair["episode" + side]: pair["votes" + side] or 0 for side in PAIR_SIDES}


def _pair(session: ViewerSession, a: str, b: str) -> dict[str, Any] | None:
    """The pair of these two whole episodes, in either order."""
    selection = session.latest().selection
    table = Pairs(selection).table
    steps = {id: selection.find(id).num_steps for id in (a, b)}
    pair: dict[str, Any]
    for pair in table.filter(pc.field("episode").isin([a, b]) & pc.field("episode_2").isin([a, b])).to_pylist():
        spans = {pair["episode" + side]: pair["stop" + side] - pair["start" + side] for side in PAIR_SIDES}
        if spans == steps:
            return pair
    return None
