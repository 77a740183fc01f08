"""The changes that `--edit` allows. Each is one commit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow.compute as pc

from ..operators.corpus.index.schemas import PAIR_SIDES
from ..operators.errors import RollmillError, UsageError
from ..operators.training.pairs import Pairs
from ..pipelines.editing.edit import Edit, edit
from ..pipelines.reports.editing import EditReport
from .session import Query, ViewerSession

_VOTES = {"a": (1.0, 0.0), "b": (0.0, 1.0), "tie": (0.5, 0.5)}


class ReadOnlyError(RollmillError):
    """The viewer was started without `--edit`."""


@contextmanager
def _editing(session: ViewerSession) -> Iterator[Edit]:
    if not session.editable:
        raise ReadOnlyError("This viewer changes nothing. Start it again with --edit.")
    with session.edit_lock, edit(session.url, storage_options=session.options) as changes:
        yield changes


def mark_success(session: ViewerSession, query: Query) -> EditReport | None:
    with _editing(session) as changes:
        changes.relabel(query.text("id"), success=query.get("success", "nothing"))
    return changes.report


def delete(session: ViewerSession, query: Query) -> EditReport | None:
    with _editing(session) as changes:
        changes.delete(query.text("id"))
    return changes.report


def vote(session: ViewerSession, query: Query) -> dict[str, float]:
    """Add a vote to the pair of two whole episodes, which the first vote makes."""
    with _editing(session) as changes:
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
