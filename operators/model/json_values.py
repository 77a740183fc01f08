"""Metadata as plain JSON values."""

import base64
import datetime
import enum
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import EpisodeError
from .schema import MAX_NESTING


def to_plain(value: object, depth: int = 0) -> Any:
    """A copy made of dicts, lists, text, numbers and None. Bytes that are not UTF-8 become `{"base64": …}`."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth > MAX_NESTING:
        raise EpisodeError(f"Metadata is nested more than {MAX_NESTING} levels deep. Flatten it.")
    if isinstance(value, Mapping):
        return {str(key): to_plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item, depth + 1) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        listed = value.tolist()
        if value.dtype.kind in "biufU":
            return listed
        return to_plain(listed, depth + 1)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, enum.Enum):
        return to_plain(value.value, depth + 1)
    if isinstance(value, str | os.PathLike | datetime.date | datetime.timedelta | complex):
        return str(value)
    raise EpisodeError(
        f"Metadata holds a {type(value).__name__}, which JSON cannot. Use text, numbers, arrays, lists and dicts."
    )


def to_json(value: object, *, sort_keys: bool = False) -> str:
    return json.dumps(to_plain(value), sort_keys=sort_keys, separators=(",", ":"))
