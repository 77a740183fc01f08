"""Lists of episodes and of findings: filtered, sorted, and sent a page at a time."""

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
from ..operators.lint.finding import RULES, live_findings
from ..operators.model.columns import Array
from .session import Query, View, ViewerSession

PAGE_SIZE = 50
_SHOWN = ("id", "num_steps", "total_reward", "success", "instruction", "added_at")
_FILTERS = ("where", "search", "dataset", "outcome")
_OUTCOMES = {"success": "success", "failure": "NOT success", "unknown": "success IS NULL"}
_LONGEST_INSTRUCTION = 300


def places(view: View, query: Query) -> Array:
    """The episodes that a query lists, in its order."""
    filters = tuple(query.text(name, "").strip() for name in _FILTERS)
    sort = query.text("sort", "")
    chosen = view.remember(filters, lambda: _filtered(view.table, *filters))
    if not sort:
        return chosen
    return view.remember((filters, sort), lambda: _sorted(view.table, chosen, sort))


def _filtered(table: pa.Table, where: str, search: str, dataset: str, outcome: str) -> Array:
    keep = np.ones(len(table), bool)
    for condition in filter(None, (where, _OUTCOMES.get(outcome))):
        keep &= Where(condition).test(table)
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
    flagged = session.findings.by_episode if session.findings else {}
    for row in rows:
        row["added_at"] = row["added_at"] and row["added_at"].isoformat()
        row["instruction"] = row["instruction"] and row["instruction"][:_LONGEST_INSTRUCTION]
        row["rules"] = list(dict.fromkeys(finding.rule for finding in flagged.get(row["id"], ())))
    datasets = [entry.name for entry in view.index.datasets.values()]
    columns = [name for name in _SHOWN if shown[name].null_count < len(shown)]
    return paging | {"rows": rows, "columns": columns, "episodes": len(view.selection), "datasets": datasets}


def neighbours(view: View, query: Query, id: str) -> dict[str, Any] | None:
    """Where an episode is in the query's list."""
    listed = places(view, query)
    ids = view.table["id"]
    found = np.flatnonzero(listed == pc.index(ids, id).as_py())
    if not len(found):
        return None
    at = int(found[0])
    position = {"number": at + 1, "total": len(listed), "page": at // PAGE_SIZE + 1, "previous": None, "next": None}
    if at > 0:
        position["previous"] = ids[listed[at - 1]].as_py()
    if at + 1 < len(listed):
        position["next"] = ids[listed[at + 1]].as_py()
    return position


def random_pair(session: ViewerSession, query: Query) -> dict[str, str] | None:
    """Two listed episodes, or a rival for `a`. Where it can, it keeps to one dataset and one instruction."""
    view = session.latest()
    table = view.table
    rivals = places(view, query)
    rivals = rivals[table["num_steps"].to_numpy()[rivals] > 0]  # A pair's side needs a step.
    if not len(rivals):
        return None
    first = int(random.choice(rivals))
    if "a" in query:
        first = int(view.selection.places_of([query.text("a")])[0])
    rivals = rivals[rivals != first]
    if not len(rivals):
        return None
    for name in ("dataset", "instruction"):
        alike = rivals[pc.equal(table[name], table[name][first]).fill_null(False).to_numpy()[rivals]]
        if len(alike):
            rivals = alike
    return {"a": table["id"][first].as_py(), "b": table["id"][int(random.choice(rivals))].as_py()}


def findings(session: ViewerSession, query: Query) -> dict[str, Any]:
    state = {"running": session.is_linting, "error": session.lint_error, "scanned": session.findings is not None}
    view = session.latest()
    known = session.findings
    current = []
    if known:
        current = view.remember(known, lambda: live_findings(known.all, view.table))
    counts = Counter(finding.rule for finding in current)
    listed = [finding for finding in current if query.get("rule", finding.rule) == finding.rule]
    part, paging = _page_of(len(listed), query)
    rules = [{"name": name, "meaning": meaning, "count": counts[name]} for name, meaning in RULES.items()]
    return state | paging | {"rules": rules, "rows": [asdict(finding) for finding in listed[part]]}
