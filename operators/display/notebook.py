"""What a notebook shows for an episode, and the HTML that it is made of. Every value is escaped."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import numpy as np

from ..model.columns import Column, as_column
from ..model.episode import EpisodeData
from ..units import counted
from .colours import Display
from .video import cameras

_THUMBNAILS, _THUMBNAIL_HEIGHT, _TEXT_LENGTH = 5, 120, 200


def episode_html(id: str, episode: EpisodeData, total_reward: float | None) -> str:
    known = {"return": total_reward, "success": episode.success, "seed": episode.seed}
    facts = [
        f"{name} {value if name == 'seed' else _text(value)}" for name, value in known.items() if value is not None
    ]
    strips = [
        f"<p>{escape(name)}<br>{' '.join(_thumbnails(name, column))}</p>" for name, column in cameras(episode).items()
    ]
    return "".join(
        [
            heading_html(id, [counted(episode.num_steps, "step"), *facts]),
            f"<p><i>{escape(episode.instruction)}</i></p>" if episode.instruction else "",
            *strips,
            columns_html(episode, "column"),
            table_html(("metadata", "value"), list(episode.metadata.items())),
        ]
    )


def columns_html(episode: EpisodeData, title: str) -> str:
    columns = episode.columns
    return table_html((title, "type", "rows"), [(name, as_column(c).type, len(c)) for name, c in columns.items()])


def _thumbnails(name: str, column: Column) -> Iterable[str]:
    import simplejpeg

    display = Display.of(name, column)
    stride = max(1, display.height // _THUMBNAIL_HEIGHT)
    for row in np.unique(np.linspace(0, len(column) - 1, _THUMBNAILS).astype(int)).tolist():
        pixels = display.to_rgb(np.asanyarray(column.read(row, row + 1)))[0, ::stride, ::stride]
        data = base64.b64encode(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels))).decode()
        style = f"display:inline;height:{_THUMBNAIL_HEIGHT}px"
        yield f'<img src="data:image/jpeg;base64,{data}" alt="step {row}" title="step {row}" style="{style}">'


def heading_html(title: str, facts: Sequence[str]) -> str:
    return f"<p><b>{escape(title)}</b>: {escape(', '.join(facts))}</p>"


def table_html(header: Sequence[str], rows: Sequence[Sequence[Any]], total: int = 0) -> str:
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
