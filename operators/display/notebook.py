"""What a notebook shows for an episode, and the HTML that it is made of. Every value is escaped."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Sequence
from html import escape

import numpy as np

from ..model.columns import Column, as_column
from ..model.episode import EpisodeData
from ..model.roles import Roles
from ..units import counted
from .colours import Display, spread_rows
from .video import cameras

_THUMBNAILS = 5
_THUMBNAIL_HEIGHT = 120
_TEXT_LENGTH = 200


def episode_html(id: str, episode: EpisodeData, total_reward: float | None, roles: Roles) -> str:
    facts = [counted(episode.num_steps, "step")]
    if total_reward is not None:
        facts.append(f"return {_text(total_reward)}")
    if episode.success is not None:
        facts.append(f"success {episode.success}")
    if episode.seed is not None:
        facts.append(f"seed {episode.seed}")
    parts = [heading_html(id, facts)]
    if episode.instruction:
        parts.append(f"<p><i>{escape(episode.instruction)}</i></p>")
    for name, column in cameras(episode).items():
        thumbnails = _thumbnails(column, Display.of(name, column, roles))
        parts.append(f"<p>{escape(name)}<br>{' '.join(thumbnails)}</p>")
    parts.append(columns_html(episode, "column"))
    parts.append(table_html(("metadata", "value"), list(episode.metadata.items())))
    return "".join(parts)


def columns_html(episode: EpisodeData, title: str) -> str:
    columns = episode.columns
    return table_html((title, "type", "rows"), [(name, as_column(c).type, len(c)) for name, c in columns.items()])


def _thumbnails(column: Column, display: Display) -> Iterable[str]:
    import simplejpeg

    stride = max(1, display.height // _THUMBNAIL_HEIGHT)
    for row in spread_rows(column, _THUMBNAILS):
        pixels = display.to_rgb(np.asanyarray(column.read(row, row + 1)))[0, ::stride, ::stride]
        data = base64.b64encode(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels))).decode()
        style = f"display:inline;height:{_THUMBNAIL_HEIGHT}px"
        yield f'<img src="data:image/jpeg;base64,{data}" alt="step {row}" title="step {row}" style="{style}">'


def heading_html(title: str, facts: Sequence[str]) -> str:
    return f"<p><b>{escape(title)}</b>: {escape(', '.join(facts))}</p>"


def table_html(header: Sequence[str], rows: Sequence[Sequence[object]], total: int = 0) -> str:
    if not rows:
        return ""
    lines = ["".join(f"<th>{escape(name)}</th>" for name in header)]
    lines += ["".join(f"<td>{escape(_text(value))}</td>" for value in row) for row in rows]
    if total > len(rows):
        lines.append(f'<td colspan="{len(header)}">and {total - len(rows):,} more</td>')
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _text(value: object) -> str:
    if value is None:
        return ""
    if type(value) is int:
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.5g}"
    text = str(value)
    if len(text) > _TEXT_LENGTH:
        return text[:_TEXT_LENGTH] + "…"
    return text
