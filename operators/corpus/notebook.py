"""What a notebook shows for a corpus or an episode. Every value is escaped."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import numpy as np

from ..codecs.display import Display
from ..columns import Column, as_column
from ..units import counted, format_size
from .footage import cameras
from .selection import Selection
from .stored_episode import Episode, episode_data

_DATASETS, _EPISODES, _THUMBNAILS, _THUMBNAIL_HEIGHT, _TEXT_LENGTH = 20, 5, 5, 120, 200


def corpus_html(selection: Selection) -> str:
    index, rows = selection.index, selection.rows()
    sums = [([], "count_all"), ("num_steps", "sum"), ("bytes", "sum"), ("total_reward", "mean"), ("success", "mean")]
    groups = rows.group_by("dataset", use_threads=False).aggregate(sums).to_pylist()
    datasets = [
        (
            index.datasets[group["dataset"]].name,
            group["count_all"],
            group["num_steps_sum"],
            format_size(group["bytes_sum"]),
            group["total_reward_mean"],
            None if group["success_mean"] is None else f"{group['success_mean']:.0%}",
        )
        for group in groups[:_DATASETS]
    ]
    first = list(selection.take(slice(_EPISODES)))
    episodes = [(e.id, e.num_steps, e.total_reward, e.success, e.instruction) for e in first]
    steps = sum(group["num_steps_sum"] for group in groups)
    totals = [counted(len(selection), "episode"), counted(steps, "step"), counted(len(groups), "dataset")]
    return "".join(
        [
            _heading(f"{index.store.root}@{index.snapshot.version}", totals),
            _table(("dataset", "episodes", "steps", "size", "mean return", "success"), datasets, len(groups)),
            _table(("episode", "steps", "return", "success", "instruction"), episodes, len(selection)),
            _columns(first[0], f"columns of {first[0].id}") if first else "",
        ]
    )


def episode_html(episode: Episode) -> str:
    known = {"return": episode.total_reward, "success": episode.success, "seed": episode.seed}
    facts = [
        f"{name} {value if name == 'seed' else _text(value)}" for name, value in known.items() if value is not None
    ]
    strips = [
        f"<p>{escape(name)}<br>{' '.join(_thumbnails(name, column))}</p>"
        for name, column in cameras(episode_data(episode)).items()
    ]
    return "".join(
        [
            _heading(episode.id, [counted(episode.num_steps, "step"), *facts]),
            f"<p><i>{escape(episode.instruction)}</i></p>" if episode.instruction else "",
            *strips,
            _columns(episode, "column"),
            _table(("metadata", "value"), list(episode.metadata.items())),
        ]
    )


def _columns(episode: Episode, title: str) -> str:
    columns = episode_data(episode).columns
    return _table((title, "type", "rows"), [(name, as_column(c).type, len(c)) for name, c in columns.items()])


def _thumbnails(name: str, column: Column) -> Iterable[str]:
    import simplejpeg

    display = Display.of(name, column)
    stride = max(1, display.height // _THUMBNAIL_HEIGHT)
    for row in np.unique(np.linspace(0, len(column) - 1, _THUMBNAILS).astype(int)).tolist():
        pixels = display.to_rgb(np.asanyarray(column.read(row, row + 1)))[0, ::stride, ::stride]
        data = base64.b64encode(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels))).decode()
        style = f"display:inline;height:{_THUMBNAIL_HEIGHT}px"
        yield f'<img src="data:image/jpeg;base64,{data}" alt="step {row}" title="step {row}" style="{style}">'


def _heading(title: str, facts: Sequence[str]) -> str:
    return f"<p><b>{escape(title)}</b>: {escape(', '.join(facts))}</p>"


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]], total: int = 0) -> str:
    if not rows:
        return ""
    lines = ["".join(f"<th>{escape(name)}</th>" for name in header)]
    lines += ["".join(f"<td>{escape(_text(value))}</td>" for value in row) for row in rows]
    if total > len(rows):
        lines.append(f'<td colspan="{len(header)}">and {total - len(rows):,} more</td>')
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _text(value: Any) -> str:
    text = f"{value:,}" if type(value) is int else f"{value:.5g}" if isinstance(value, float) else str(value)
    return "" if value is None else text if len(text) <= _TEXT_LENGTH else text[:_TEXT_LENGTH] + "…"
