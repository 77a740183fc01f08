"""The changes that `--edit` allows. Each is one commit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow.compute as pc

from ..operators.errors import RollmillError, UsageError
from ..operators.training.pairs import Pairs
from ..pipelines.editing.edit import Edit, edit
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


def mark_success(session: ViewerSession, query: Query) -> dict[str, Any] | None:
    with _editing(session) as changes:
        changes.relabel(query.text("id"), success=query.get("success", "nothing"))
    return changes.report


def delete(session: ViewerSession, query: Query) -> dict[str, Any] | None:
    with _editing(session) as changes:
        changes.delete(query.text("id"))
    return changes.report


def vote(session: ViewerSession, query: Query) -> dict[str, float]:
    """Add a vote to the pair of two whole episodes, which the first vote makes."""
    with _editing(session) as changes:
        a, b, winner = (query.text(name) for name in ("a", "b", "winner"))
        if a == b or winner not in _VOTES:
            raise UsageError(f"Expected two different episodes and a winner out of {', '.join(_VOTES)}.")
        added = _VOTES[winner]
        if pair := _pair(session, a, b):
            for_a, for_b = added if pair["episode"] == a else added[::-1]
            changes.update_votes(pair["id"], ((pair["votes"] or 0) + for_a, (pair["votes_2"] or 0) + for_b))
        else:
            changes.add_pair(a, b, added)
    return votes(session, query)


def votes(session: ViewerSession, query: Query) -> dict[str, float]:
    a, b = query.text("a"), query.text("b")
    if (pair := _pair(session, a, b)) is None:
        return {"a": 0, "b": 0}
    return dict(zip("ab" if pair["episode"] == a else "ba", (pair["votes"] or 0, pair["votes_2"] or 0), strict=True))


def _pair(session: ViewerSession, a: str, b: str) -> dict[str, Any] | None:
    selection = session.latest().selection
    table, steps = Pairs(selection).table, {id: selection.find(id).num_steps for id in (a, b)}
    pair: dict[str, Any]
    for pair in table.filter(pc.field("episode").isin([a, b]) & pc.field("episode_2").isin([a, b])).to_pylist():
        spans = {pair["episode" + side]: pair["stop" + side] - pair["start" + side] for side in ("", "_2")}
        if spans == steps:
            return pair
    return None
