"""The JSON and the names that sources describe themselves with."""

import io
import json
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from ..errors import SourceError, bad_source, describe
from ..storage import Location
from ..storage.lfs import refuse_lfs_pointer
from ..units import format_size

T = TypeVar("T")

MAX_JSON_BYTES = 64 * 2**20
_MAX_LIST_BYTES = 4 * MAX_JSON_BYTES
_RATE_NAMES = ("control_freq", "control_hz", "control_frequency", "fps", "frame_rate", "frequency")
# robomimic's, robosuite's and Minari's arguments of the environment, between the top level and RLDS's metadata.json.
_RATE_PLACES = ((), ("env_args", "env_kwargs"), ("env_info",), ("env_spec", "kwargs"), ("metadata",))


def parse_json(text: str | bytes, file: object, part: str = "") -> Any:
    """Any JSON value, or an error that names the file. `part` comes before that name, as in "Line 3 of"."""
    if len(text) > MAX_JSON_BYTES:
        raise _refusal(file, part, f"is over {format_size(MAX_JSON_BYTES)}, the limit for JSON", "Check the file.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _refusal(file, part, f"is not valid JSON: {_fault(error)}", "Correct or restore it.") from None


def parse_object(text: str | bytes, file: object, part: str = "") -> dict[str, Any]:
    """`parse_json` for what must be an object."""
    value = parse_json(text, file, part)
    if not isinstance(value, dict):
        raise _refusal(file, part, f"should hold a JSON object, found a {type(value).__name__}", "Restore it.")
    return value


def _refusal(file: object, part: str, reason: str, advice: str) -> SourceError:
    return SourceError(f"{part} {file} {reason}. {advice}".lstrip(), file=file, reason=reason)


def _fault(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"it is not UTF-8 around {error.object[max(0, error.start - 20) : error.start + 20]!r}"
    if not isinstance(error, json.JSONDecodeError):
        return describe(error)
    if not error.doc.strip():
        return "it is empty"
    place = f"column {error.colno}"
    if "\n" in error.doc:
        place = f"line {error.lineno}, {place}"
    near = error.doc[max(0, error.pos - 20) : error.pos + 20]
    return f"{error.msg.removesuffix(' at')} at {place}, around {near!r}"


def read_object(file: Location) -> dict[str, Any]:
    content = file.read(0, MAX_JSON_BYTES + 1)
    refuse_lfs_pointer(file, content)
    return parse_object(content, file)


def read_text(file: Location, kind: str) -> str:
    """A file of `kind`, such as JSON, decoded as `json.loads` would: UTF-8, unless its start says otherwise."""
    content = file.read(0, _MAX_LIST_BYTES + 1)
    refuse_lfs_pointer(file, content)
    if len(content) > _MAX_LIST_BYTES:
        raise bad_source(file, f"is over {_MAX_LIST_BYTES:,} bytes, the limit for a list", "Split the dataset.")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        reason = f"is not valid {kind}: {_fault(error)}"
        raise _refusal(file, f"Line {line} of", reason, "Save it as UTF-8, or restore it.") from None


def read_lines(file: Location) -> dict[int, str]:
    """The lines of a JSON Lines file that are not blank, by their numbers."""
    text = read_text(file, "JSON")
    lines = io.StringIO(text, newline=None)  # `splitlines` would also cut at separators that JSON text may hold.
    return {number: line.rstrip("\n") for number, line in enumerate(lines, 1) if line.strip()}


def read_json(file: Location) -> Any:
    """What a JSON file holds, or the list of a JSON Lines file's values. Its name tells which it is."""
    if file.name.lower().endswith((".jsonl", ".ndjson")):
        return [parse_json(line, file, f"Line {number} of") for number, line in read_lines(file).items()]
    return parse_json(read_text(file, "JSON"), file)


def lookup(document: object, *path: str) -> Any:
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


def first_of(kind: type[T], *candidates: object) -> T | None:
    """The first candidate of a type. A source's own fields may hold anything."""
    return next((value for value in candidates if isinstance(value, kind)), None)


def as_seed(value: object) -> int | None:
    """The value, if a corpus can store it as a seed."""
    if type(value) is int and 0 <= value < 2**64:
        return value
    return None


def step_rate(*candidates: Any) -> dict[str, float]:
    """`fps` for a dataset's metadata, from the first candidate that is a rate. Empty if none is."""
    for rate in candidates:
        if type(rate) in (int, float) and 0 < rate < 1e9:
            return {"fps": rate}
    return {}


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
    parts: list[str | int] = [*re.split(r"([0-9]{1,30})", name)]
    parts[1::2] = map(int, parts[1::2])
    return parts, name
