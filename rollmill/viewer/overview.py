"""The front page's figures."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..pipelines.info import describe_corpus
from ..pipelines.log import log
from ..pipelines.reports.looking import DatasetProgress
from ..pipelines.status import describe_runs
from .session import Query, View, ViewerSession

_BINS = 30
_COMMITS = 12


def identity(session: ViewerSession, query: Query) -> dict[str, object]:
    index = session.latest().index
    return {
        "name": index.store.root.name,
        "url": str(index.store.root),
        "version": index.snapshot.version,
        "editable": session.editable,
    }


def overview(session: ViewerSession, query: Query) -> dict[str, object]:
    view = session.latest()
    commits = log(session.url, limit=_COMMITS, storage_options=session.options)["commits"]
    return view.remember("overview", lambda: _figures(view)) | {"commits": commits}


def runs(session: ViewerSession, query: Query) -> list[DatasetProgress]:
    view = session.latest()
    known: list[DatasetProgress] = view.remember("runs", lambda: describe_runs(view.index)["runs"])
    if any(run["state"] == "running" for run in known):  # Only then does the passing of time change them.
        known = describe_runs(view.index)["runs"]
    return known


def _figures(view: View) -> dict[str, object]:
    info, table = describe_corpus(view.index), view.table
    means = table.group_by("dataset", use_threads=False).aggregate([("success", "mean"), ("total_reward", "mean")])
    by_name = {row["dataset"]: row for row in means.to_pylist()}
    codecs: Counter[str] = Counter()
    datasets = []
    for dataset in info["datasets"]:
        mean = by_name.get(dataset["name"], {})
        datasets.append(
            {**dataset, "success_rate": mean.get("success_mean"), "mean_return": mean.get("total_reward_mean")}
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
