"""Lists of episodes, findings and scores: filtered, sorted, and sent a page at a time."""

from __future__ import annotations

import math
import random
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..operators.corpus.reading.where import Where
from ..operators.errors import UsageError
from ..operators.lint.finding import RULES
from ..operators.model.columns import Array
from ..pipelines.evaluation import report
from .session import Query, ViewerSession
from .view import View

PAGE_SIZE = 50
_SHOWN = ("id", "num_steps", "total_reward", "success", "instruction", "added_at")
_FILTERS = ("where", "search", "dataset", "outcome")
_OUTCOMES = {"success": "success", "failure": "NOT success", "unknown": "success IS NULL"}
_LONGEST_INSTRUCTION = 300


def places(view: View, query: Query) -> Array:
    """The episodes that a query lists, in its order."""
    filters = tuple(query.text(name, "").strip() for name in _FILTERS)
    sort = query.text("sort", "")
    chosen = view.remember(filters, lambda: _filtered(view, *filters))
    if not sort:
        return chosen
    return view.remember((filters, sort), lambda: _sorted(view.table, chosen, sort))


def _filtered(view: View, where: str, search: str, dataset: str, outcome: str) -> Array:
    table = view.table
    keep = np.full(len(table), not where)
    if where:
        keep[view.meeting(where)] = True
    if outcome in _OUTCOMES:
        keep &= Where(_OUTCOMES[outcome]).test(table)
    if dataset:
        keep &= pc.equal(table["dataset"], dataset).to_numpy()
    if search:
        found = (pc.match_substring(pc.utf8_lower(table[name]), search.lower()) for name in ("id", "instruction"))
        keep &= pc.or_kleene(*found).fill_null(False).to_numpy()
    return np.flatnonzero(keep)


def _sorted(table: pa.Table, chosen: Array, sort: str) -> Array:
    name, is_descending = sort.removeprefix("-"), sort.startswith("-")
    if name not in _SHOWN:
        raise UsageError(f"Cannot sort by {name!r}. Expected one of {', '.join(_SHOWN)}.")
    if name == "id":  # The corpus's own order has demo_2 before demo_10.
        return chosen[::-1] if is_descending else chosen
    values = table[name].take(chosen).combine_chunks()
    order = "descending" if is_descending else "ascending"
    return np.asarray(chosen[pc.array_sort_indices(values, order).to_numpy()])


def _page_of(total: int, query: Query) -> tuple[slice, dict[str, int]]:
    pages = max(1, math.ceil(total / PAGE_SIZE))
    number = min(max(query.number("page", 1), 1), pages)
    return slice((number - 1) * PAGE_SIZE, number * PAGE_SIZE), {"total": total, "page": number, "pages": pages}


def page(session: ViewerSession, query: Query) -> dict[str, Any]:
    view = session.latest()
    listed = places(view, query)
    part, paging = _page_of(len(listed), query)
    shown = view.table.select(_SHOWN)
    rows = [shown.slice(place, 1).to_pylist()[0] for place in listed[part]]  # `take` would join all chunks first.
    found = session.scanner.findings(view)
    flagged = {}
    if found:
        flagged = found.by_episode
    for row in rows:
        row["added_at"] = row["added_at"] and row["added_at"].isoformat()
        row["instruction"] = row["instruction"] and row["instruction"][:_LONGEST_INSTRUCTION]
        row["rules"] = list(dict.fromkeys(finding.rule for finding in flagged.get(row["id"], ())))
    datasets = [entry.name for entry in view.index.datasets.values()]
    columns = [name for name in _SHOWN if shown[name].null_count < len(shown)]
    return paging | {"rows": rows, "columns": columns, "episodes": len(view.selection), "datasets": datasets}


def neighbours(view: View, query: Query, id: str) -> dict[str, Any]:
    """Where an episode is in the query's list. One that has left the list has no number, but still has neighbours."""
    listed = places(view, query)
    ids = view.table["id"]
    place, total = pc.index(ids, id).as_py(), len(listed)
    is_listed = place in listed
    if not is_listed:
        listed = np.union1d(listed, [place])
        if query.text("sort", ""):
            listed = _sorted(view.table, listed, query["sort"])
    at = int(np.flatnonzero(listed == place)[0])
    position = {"number": None, "total": total, "page": at // PAGE_SIZE + 1, "previous": None, "next": None}
    if is_listed:
        position["number"] = at + 1
    if at > 0:
        position["previous"] = ids[listed[at - 1]].as_py()
    if at + 1 < len(listed):
        position["next"] = ids[listed[at + 1]].as_py()
    return position


def random_pair(session: ViewerSession, query: Query) -> dict[str, str] | None:
    """A listed episode or `a`, and a rival. Where it can, it keeps to one dataset, the list, and one instruction."""
    view = session.latest()
    table = view.table
    rivals = table["num_steps"].to_numpy() > 0  # A pair's side needs a step.
    is_listed = np.zeros(len(table), bool)
    is_listed[places(view, query)] = True
    if "a" in query:
        first = int(view.selection.places_of([query.text("a")])[0])
    elif (rivals & is_listed).any():
        first = int(random.choice(np.flatnonzero(rivals & is_listed)))
    else:
        return None
    rivals[first] = False
    if not rivals.any():
        return None
    same_dataset, same_instruction = (
        pc.equal(table[name], table[name][first]).fill_null(False).to_numpy() for name in ("dataset", "instruction")
    )
    for preferred in (same_dataset, is_listed, same_instruction):
        if (rivals & preferred).any():
            rivals &= preferred
    return {"a": table["id"][first].as_py(), "b": table["id"][int(random.choice(np.flatnonzero(rivals)))].as_py()}


def scores(session: ViewerSession, query: Query) -> dict[str, Any]:
    """The report, a page of groups at a time."""
    by, where = query.text("by", "").strip() or "dataset", query.text("where", "").strip() or None
    made = session.latest().remember(
        ("report", by, where), lambda: report(session.url, by, where=where, storage_options=session.options)
    )
    groups = len(made["rows"])
    part, paging = _page_of(groups, query)
    return {**paging, **made, "rows": made["rows"][part], "groups": groups}


def start_scan(session: ViewerSession, query: Query) -> dict[str, object]:
    session.scanner.start(session.latest().selection)
    return {}


def cancel_scan(session: ViewerSession, query: Query) -> dict[str, object]:
    session.scanner.cancel()
    return {}


def findings(session: ViewerSession, query: Query) -> dict[str, Any]:
    scanner, view = session.scanner, session.latest()
    state: dict[str, Any] = {"running": scanner.is_running, "error": scanner.error}
    state["progress"] = {"done": scanner.done, "total": scanner.total}
    found = scanner.findings(view)
    state |= {"scanned": found is not None, "unscanned": len(view.selection)}
    current = []
    if found:
        current, state["unscanned"] = found.all, found.unscanned
    counts = Counter(finding.rule for finding in current)
    listed = [finding for finding in current if query.get("rule", finding.rule) == finding.rule]
    part, paging = _page_of(len(listed), query)
    rules = [{"name": name, "meaning": meaning, "count": counts[name]} for name, meaning in RULES.items()]
    return state | paging | {"rules": rules, "rows": [asdict(finding) for finding in listed[part]]}
