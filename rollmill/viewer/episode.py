"""One episode for the page: its description, its plots and its frames."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from itertools import islice
from typing import Any

import imagecodecs
import numpy as np
import simplejpeg

from ..operators.corpus.reading.episode import Episode, episode_data, episode_roles
from ..operators.display.colours import DEPTH_COLOURS, LABELS, Display
from ..operators.display.video import cameras, frame_rate
from ..operators.errors import NotFoundError
from ..operators.lint.finding import choose_rules
from ..operators.lint.scan import Expectations, scan_episode
from ..operators.model.columns import Array, Column, as_column
from ..operators.model.roles import DEPTH
from ..operators.model.schema import TEXT
from . import listing
from .session import Query, ViewerSession
from .view import View

_MOST_FRAMES = 32  # In one reply.
_LARGEST_SIDE = 1280
_LARGEST_EXACT_PICTURE = 128 * 128  # Smaller pictures are shown enlarged, where JPEG's errors would show.
_MOST_LINES = 64
_MOST_POINTS = 2000
_LONGEST_TEXT = 20_000
_LARGEST_EXACT_INTEGER = 2**53  # In JavaScript.


def describe(session: ViewerSession, query: Query) -> dict[str, object]:
    view = session.latest()
    episode = view.selection.find(query.text("id"))
    data = episode_data(episode)
    dataset = view.index.require_dataset(episode.dataset).record(view.index.store).metadata
    shown = cameras(data)
    columns = {name: as_column(column) for name, column in data.columns.items()}
    return {
        **{name: getattr(episode, name) for name in ("id", "dataset", "num_steps", "instruction", "total_reward")},
        **{name: getattr(episode, name) for name in ("success", "complete", "splits", "parent")},
        "revision": view.revision_of(episode.id),
        "seed": None if episode.seed is None else str(episode.seed),  # JavaScript would round it.
        "metadata": [[key, _as_text(value)] for key, value in data.metadata.items()],
        "fps": frame_rate(dataset),
        "rows": max(map(len, columns.values()), default=0),
        "columns": [{"name": name, "type": str(c.type), "rows": len(c)} for name, c in columns.items()],
        "cameras": [
            _camera(name, len(column), _display(view, episode, name, column)) for name, column in shown.items()
        ],
        "plots": [_plot(name, c, dataset) for name, c in columns.items() if name not in shown and _can_plot(c)],
        "position": listing.neighbours(view, query, episode.id),
    }


def _as_text(value: object) -> str:
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    if len(value) > _LONGEST_TEXT:
        return f"{value[:_LONGEST_TEXT]}… ({len(value):,} characters in all)"
    return value


def _display(view: View, episode: Episode, name: str, column: Column) -> Display:
    key = ("display", view.index.snapshot.version, episode.id, name)
    return view.index.store.cached(key, lambda: Display.of(name, column, episode_roles(episode)), lambda _: 200)


def _camera(name: str, rows: int, display: Display) -> dict[str, object]:
    camera = {"name": name, "rows": rows, **asdict(display), "colours": None}
    if display.kind == DEPTH:
        camera["colours"] = DEPTH_COLOURS
    return camera


def _can_plot(column: Column) -> bool:
    type = column.type
    is_numbers = type.is_numeric and type.row_bytes > 0
    return len(column) > 0 and (is_numbers or (type.dtype == TEXT and type.shape == ()))


def _plot(name: str, column: Column, dataset: dict[str, Any]) -> dict[str, object]:
    shape = column.type.shape or ()
    size = math.prod(shape)
    labels = _stated_names(name, size, dataset.get("features"))
    if not labels:
        labels = [f"[{','.join(map(str, index))}]" for index in islice(np.ndindex(shape or (1,)), _MOST_LINES)]
    kind = "steps"
    if column.type.dtype == TEXT:
        kind = "text"
    elif column.type.numpy_dtype.kind == "f":
        kind = "lines"
    return {"name": name, "type": str(column.type), "size": size, "labels": labels[:_MOST_LINES], "kind": kind}


def _stated_names(column: str, size: int, features: object) -> list[str]:
    """LeRobot's names for a vector's values, which it gives in a list, a list of one list, or a dict of one list."""
    if not isinstance(features, dict):
        return []
    for feature in features.values():
        if not isinstance(feature, dict) or feature.get("column") != column:
            continue
        names = feature.get("names")
        if isinstance(names, dict):
            names = list(names.values())
        if not isinstance(names, list):
            continue
        for candidate in (names, *names[:1]):
            if isinstance(candidate, list) and len(candidate) == size and all(type(n) is str for n in candidate):
                return candidate
    return []


def findings(session: ViewerSession, query: Query) -> list[dict[str, object]]:
    """What lint found. For an episode that no scan has seen as it is, what the rules that need no pictures find now."""
    view = session.view
    episode = view.selection.find(query.text("id"))
    found = session.scanner.findings(view)
    if found and found.covers(episode.id):
        return [asdict(finding) for finding in found.by_episode.get(episode.id, ())]
    rules = choose_rules()
    expected = Expectations.of(view.index, episode.dataset, rules)
    return [asdict(finding) for finding in scan_episode(episode, expected, rules, frames=False).findings]


def series(session: ViewerSession, query: Query) -> dict[str, object]:
    """A column's lines, or `count` rows from `row`. Many give the least and the greatest of every `stride` rows."""
    episode = session.view.selection.find(query.text("id"))
    name = query.text("column")
    column = as_column(episode_data(episode).columns.get(name, np.empty(0)))
    if not _can_plot(column):
        raise NotFoundError(f"Episode {episode.id!r} has no column {name!r} to plot.")
    rows = len(column)
    if "row" in query:
        row = min(query.number("row"), rows - 1)
        column = column.slice(row, min(rows, row + query.number("count", 1)))
    stride = 1
    if len(column) > _MOST_POINTS:
        stride = math.ceil(2 * len(column) / _MOST_POINTS)
    lines: list[list[object]] = [[] for _ in range(min(math.prod(column.type.shape or ()), _MOST_LINES))]
    for start, stop in column.spans(stride):
        block = np.asanyarray(column.read(start, stop)).reshape(stop - start, -1)[:, :_MOST_LINES]
        for line, values in zip(lines, _points(block, stride), strict=True):
            line += values
    return {"rows": rows, "stride": stride, "lines": lines}


def _points(block: Array, stride: int) -> list[list[object]]:
    """A block's lines. A gap is None. NaN, infinity and integers that JavaScript would round go as text."""
    if block.dtype.kind == "U":
        return [[text and text[:_LONGEST_TEXT] for text in block[::stride, 0].tolist()]]
    numbers = block.astype(np.float64)
    if stride == 1 and block.dtype.kind in "iu" and (abs(numbers) >= _LARGEST_EXACT_INTEGER).any():
        return [[x if x is None else str(x) for x in line] for line in block.T.tolist()]
    if stride > 1:
        filled, starts = np.ma.filled(numbers, np.nan), np.arange(0, len(block), stride)
        numbers = np.stack([end.reduceat(filled, starts) for end in (np.fmin, np.fmax)], 1).reshape(-1, block.shape[1])
    lines: list[list[float | None]] = numbers.T.tolist()
    return [[x if x is None or math.isfinite(x) else json.dumps(x) for x in line] for line in lines]


def frames(session: ViewerSession, query: Query) -> bytes:
    """Picture files end to end, each after its size in four bytes."""
    view = session.view
    name = query.text("column")
    episode = view.selection.find(query.text("id"))
    column = cameras(episode_data(episode)).get(name)
    if column is None:
        raise NotFoundError(f"Episode {episode.id!r} has no camera {name!r}.")
    display = _display(view, episode, name, column)
    start = query.number("start")
    rows = episode.read(name, start, start + min(query.number("count", 1), _MOST_FRAMES))
    stride = math.ceil(max(display.height, display.width) / _LARGEST_SIDE)
    is_exact = display.height * display.width <= _LARGEST_EXACT_PICTURE or display.kind == LABELS
    files = []
    for row in range(len(rows)):
        pixels = np.ascontiguousarray(display.to_rgb(rows[row : row + 1])[0, ::stride, ::stride])
        if is_exact:
            files.append(imagecodecs.png_encode(pixels, level=1))
        else:
            files.append(simplejpeg.encode_jpeg(pixels, 90))
    return b"".join(len(file).to_bytes(4, "little") + bytes(file) for file in files)
