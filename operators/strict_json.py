"""JSON that any parser takes."""

import base64
import datetime
import json
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any


def to_strict_json(value: object) -> str:
    return json.dumps(strict_value(value))


def strict_value(value: object) -> Any:
    """A copy for reports and query results: NaN and infinity become None, bytes base64, and other objects text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: strict_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_value(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Decimal):  # DuckDB sums integers as decimals.
        return int(value) if value == int(value) else float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return str(value)
