"""The front page's figures."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..operators.corpus.index import history
from ..operators.corpus.index.index import Index
from ..pipelines.info import describe_corpus
from ..pipelines.log import log
from ..pipelines.reports.looking import DatasetProgress
from ..pipelines.reports.maintaining import LoggedCommit
from ..pipelines.status import describe_runs
from .session import Query, ViewerSession
from .view import View

_BINS = 30
_COMMITS = 12


def identity(session: ViewerSession, query: Query) -> dict[str, object]:
    view = session.latest()
    index = view.index
    return {
        "name": index.store.root.name,
        "url": str(index.store.root),
        "version": index.snapshot.version,
        "origin": view.origin,
        "editable": session.editable,
    }


def overview(session: ViewerSession, query: Query) -> dict[str, object]:
    view = session.latest()
    commits = log(session.url, limit=_COMMITS, storage_options=session.options)["commits"]
    noted = [{**commit, "note": _note(view, commit)} for commit in commits]
    return view.remember("overview", lambda: _figures(view)) | {"commits": noted}


def _note(view: View, commit: LoggedCommit) -> str | None:
    """Words for a commit that counts no changes, such as the start or the end of a run."""
    if commit["summary"]:
        return None
    if commit["version"] == 0:
        return "the corpus was started"
    if commit["operation"] == "convert":
        return "a conversion started or ended"
    if commit["operation"] != "collect":
        return "no episode changed"
    if commit["expired"]:
        return "a run started or ended"
    index = Index(view.index.store, history.load(view.index.store, commit["version"]))
    runs = {entry.name: index.run(id) for id, entry in index.datasets.items()}
    name, run = max(runs.items(), key=lambda item: (item[1] or {}).get("updated_at", 0))
    status = (run or {}).get("status")
    if status == "running":
        return f"the run of {name} is under way"
    return f"the run of {name} ended: {status}"


def runs(session: ViewerSession, query: Query) -> list[DatasetProgress]:
    view = session.latest()
    known: list[DatasetProgress] = view.remember("runs", lambda: describe_runs(view.index)["runs"])
    if any(run["state"] == "running" for run in known):  # Only then does the passing of time change them.
        known = describe_runs(view.index)["runs"]
    return known


def _figures(view: View) -> dict[str, object]:
    info, table = describe_corpus(view.index), view.table
    is_finite = pc.is_finite(table["total_reward"])
    returns = table.select(["dataset", "success"]).append_column("not_finite", pc.invert(is_finite))
    returns = returns.append_column("total_reward", pc.if_else(is_finite, table["total_reward"], None))
    figures = [("success", "mean"), ("success", "count"), ("total_reward", "mean"), ("not_finite", "sum")]
    means = returns.group_by("dataset", use_threads=False).aggregate(figures)
    by_name = {row["dataset"]: row for row in means.to_pylist()}
    codecs: Counter[str] = Counter()
    datasets = []
    for dataset in info["datasets"]:
        mean = by_name.get(dataset["name"], {})
        datasets.append(
            {
                **dataset,
                "success_rate": mean.get("success_mean"),
                "labelled": mean.get("success_count"),
                "mean_return": mean.get("total_reward_mean"),
                "returns_not_finite": mean.get("not_finite_sum") or 0,
            }
        )
        for column in dataset["columns"]:
            codecs[column["codec"]] += column["bytes"]
    return {
        **info,
        "datasets": datasets,
        "success_rate": pc.mean(table["success"]).as_py(),
        "labelled": pc.count(table["success"]).as_py(),
        "codecs": [{"name": name, "bytes": size} for name, size in codecs.most_common()],
        "histograms": {name: _histogram(table[name]) for name in ("num_steps", "total_reward")},
    }


def _bin_width(low: float, high: float, is_whole: bool) -> float:
    """1, 2 or 5 times a power of ten."""
    rough = abs(high) / 100 or 1
    if high > low:
        rough = max((high - low) / _BINS, abs(high) * 1e-6, 1e-12)
    if is_whole:
        rough = max(rough, 1)
    unit = 10.0 ** math.floor(math.log10(rough))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)


def _histogram(column: pa.ChunkedArray) -> dict[str, object] | None:
    """Bins of a round width, each from its edge to before the next."""
    values = column.drop_null().to_numpy()
    values = values[abs(values) < 1e300]
    if not len(values):
        return None
    low, high = float(values.min()), float(values.max())
    is_whole = bool((values == np.floor(values)).all())
    width = _bin_width(low, high, is_whole)
    first, last = math.floor(low / width) - 1, math.floor(high / width) + 1
    edges = np.array([float(f"{number * width:.12g}") for number in range(first, last + 2)])
    counts = np.histogram(values, edges)[0]
    start, stop = np.flatnonzero(counts)[[0, -1]]
    return {
        "edges": edges[start : stop + 2].tolist(),
        "counts": counts[start : stop + 1].tolist(),
        "whole": is_whole,
        "median": float(np.median(values)),
    }
