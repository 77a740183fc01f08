"""The JSON and the names that sources describe themselves with."""

import codecs
import json
import re
from collections.abc import Mapping
from typing import Any

from ..errors import SourceError, describe
from ..storage import Location
from ..storage.lfs import refuse_lfs_pointer
from ..units import format_size

MAX_JSON_BYTES = 64 * 2**20
_RATE_NAMES = ("control_freq", "control_hz", "control_frequency", "fps", "frame_rate", "frequency")
# robomimic's, robosuite's and Minari's arguments of the environment, between the top level and RLDS's metadata.json.
_RATE_PLACES = ((), ("env_args", "env_kwargs"), ("env_info",), ("env_spec", "kwargs"), ("metadata",))


def parse_object(text: str | bytes, file: object, part: str = "") -> dict[str, Any]:
    """A JSON object, or an error that names the file. `part` comes before that name, as in "Line 3 of"."""

    def refusal(reason: str, advice: str) -> SourceError:
        return SourceError(f"{part} {file} {reason}. {advice}".lstrip(), file=file, reason=reason)

    if len(text) > MAX_JSON_BYTES:
        raise refusal(f"is over {format_size(MAX_JSON_BYTES)}, the limit for JSON", "Check the file.")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise refusal(f"is not valid JSON: {_fault(error)}", "Correct or restore it.") from None
    if not isinstance(value, dict):
        raise refusal(f"should hold a JSON object, found a {type(value).__name__}", "Restore it.")
    return value


def _fault(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"it is not UTF-8 around {error.object[max(0, error.start - 20) : error.start + 20]!r}"
    if not isinstance(error, json.JSONDecodeError):
        return describe(error)
    if not error.doc.strip():
        return "it is empty"
    line = f"line {error.lineno}, " if "\n" in error.doc else ""
    near = error.doc[max(0, error.pos - 20) : error.pos + 20]
    return f"{error.msg.removesuffix(' at')} at {line}column {error.colno}, around {near!r}"


def read_text(file: Location, limit: int = MAX_JSON_BYTES + 1) -> bytes:
    """Up to `limit` bytes, as UTF-8. Windows tools add a byte-order mark, or write UTF-16."""
    content = file.read(0, limit)
    refuse_lfs_pointer(file, content)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and len(content) < limit:
        return content.decode("utf-16", "replace").encode()
    return content if len(content) == limit else content.removeprefix(codecs.BOM_UTF8)


def read_object(file: Location) -> dict[str, Any]:
    return parse_object(read_text(file), file)


def lookup(document: Any, *path: str) -> Any:
    """An optional nested value, through objects and text that holds one. None if the way is missing."""
    for key in path:
        if isinstance(document, str):
            try:
                document = parse_object(document, key)
            except SourceError:
                return None
        if not isinstance(document, dict):
            return None
        document = document.get(key)
    return document


def step_rate(*candidates: Any) -> dict[str, float]:
    """`fps` for a dataset's metadata, from the first candidate that is a rate. Empty if none is."""
    return next(({"fps": rate} for rate in candidates if type(rate) in (int, float) and 0 < rate < 1e9), {})


def stated_rate(metadata: Mapping[str, Any]) -> dict[str, float]:
    """`fps` for a dataset's metadata, from wherever it or its environment's arguments state a step rate."""
    for path in _RATE_PLACES:
        place = lookup(metadata, *path)
        rate = step_rate(*(lookup(place, name) for name in _RATE_NAMES))
        if rate:
            return rate
    # Isaac Lab takes one step of control for every `decimation` steps of physics.
    seconds, decimation = (lookup(metadata, "env_args", "sim_args", name) for name in ("dt", "decimation"))
    if step_rate(seconds) and step_rate(decimation):
        return step_rate(float(f"{1 / seconds / decimation:.9g}"))
    return {}


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `demo_2` before `demo_10`."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]{1,30})", name))], name
