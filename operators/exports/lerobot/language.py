"""LeRobot's language columns: lists of messages, which a corpus keeps as JSON text."""

from __future__ import annotations

import json

import numpy as np
import pyarrow as pa

from ...model.columns import Array, as_column
from ...model.episode import EpisodeData
from ...model.schema import TEXT, ColumnType

LANGUAGE = "language"  # Their dtype in `info.json`.
PERSISTENT, EVENTS = KEYS = ("language_persistent", "language_events")


def _list_type(key: str, tool_call: pa.DataType) -> pa.DataType:
    fields = dict.fromkeys(("role", "content", "style"), pa.string())
    if key == PERSISTENT:  # An event's time is its row's.
        fields["timestamp"] = pa.float32()
    return pa.list_(pa.struct(fields | {"camera": pa.string(), "tool_calls": pa.list_(tool_call)}))


def messages(key: str, texts: Array) -> pa.Array:
    """Rows of JSON text as LeRobot stores them. Raises ValueError for what is no list of its messages."""
    distinct, places = np.unique(texts, return_inverse=True)
    plain = _list_type(key, pa.string())
    try:
        rows = [json.loads(text or "null") for text in distinct.tolist()]
        if any(message.keys() - set(plain.value_type.names) for row in rows for message in row or ()):
            raise ValueError("a message has an unknown field")
        return pa.array(rows, plain).take(places).cast(_list_type(key, pa.json_()))
    except (TypeError, AttributeError, RecursionError) as error:
        raise ValueError("a row is no list of messages") from error


def holds_messages(key: str, episode: EpisodeData, name: str) -> bool:
    column = as_column(episode.columns[name])
    if column.type != ColumnType(TEXT, ()):
        return False
    try:
        for block in column.blocks():
            messages(key, np.ma.filled(np.asanyarray(block), ""))
    except ValueError:
        return False
    return True


def retimed(texts: Array, recorded: Array, fps: int) -> Array:
    """Persistent messages with their times on the export's clock, so that each starts at the row that it started at."""
    distinct, places = np.unique(texts, return_inverse=True)
    rewritten = []
    for text in distinct.tolist():
        row = json.loads(text or "null")
        for message in row or ():
            if message.get("timestamp") is not None:
                time = np.float32(message["timestamp"])
                # What began before the first row keeps its order.
                early = min(0.0, float(time - recorded[0]))
                message["timestamp"] = int(np.searchsorted(recorded, time)) / fps + early
        rewritten.append(json.dumps(row))
    rows: Array = np.array(rewritten, str)[places]
    return rows
