"""Checking a job file against the job functions. Their signatures are the only list of options."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ...operators.errors import UsageError
from ...operators.options import declared
from ...operators.options.document import Value
from ...operators.units import parse_duration
from ..jobs import JOBS, function_of
from ..options.adding import SourceOptions
from .call import call
from .matrix import cells_of

STEPS = [name for name, job in JOBS.items() if job.is_step]
CALL = "call"  # The one step that is not a job.
_ALL_STEPS = [*STEPS, CALL]
# At the top of a file, these hold for every step that takes them. `time_limit` is for all steps together.
SHARED = ("corpus", "storage_options", "source_options", "address", "workers", "dry_run", "time_limit", "matrix")
_KEYS = {"url": "corpus"}  # Where a file's word is the command line's rather than the function's.
_SYNONYMS = {"sources": "source", "url": "corpus", "from": "labels"}
_EXPECTED = {"int": "a whole number", "float": "a number", "bool": "true or false", "string": "text"}
_EXPECTED |= {"dict": "a mapping", "mapping": "a mapping", "list": "a list", "is": "a list", "tuple": "a list"}


@dataclass(frozen=True)
class JobStep:
    job: str
    options: dict[str, Any]  # The function's keywords. For a matrix, those of its first cell.
    cells: list[dict[str, Any]] = field(default_factory=list)  # The keywords of each cell of a matrix.
    on_fault: str | None = None


@dataclass(frozen=True)
class JobFile:
    steps: list[JobStep]
    time_limit: float | None
    dry_run: bool


@dataclass(frozen=True)
class _Key:
    keyword: str
    is_required: bool
    adapter: TypeAdapter[Any]

    def parse(self, key: str, value: Value) -> Any:
        if key.endswith(("kwargs", "_options", "metadata")):
            value.refuse_ambiguous_words()
        problems: list[Any] = []
        for as_typed in (False, True):  # `name: 1.10` is text after all.
            try:
                parsed = self.adapter.validate_python(value.plain(as_typed=as_typed))
                return list(parsed) if isinstance(parsed, Iterator) else parsed
            except ValidationError as error:
                problems = problems or error.errors()
        kinds = dict.fromkeys(_EXPECTED.get(problem["type"].partition("_")[0]) for problem in problems)
        expected = " or ".join(filter(None, kinds)) or problems[0]["msg"].removeprefix("Input should be ")
        raise value.error(f"expected `{key}` to be {expected}, found {_described(key, value)}.")


def _described(key: str, value: Value) -> str:
    if isinstance(value.content, dict):
        return "a mapping of other things"
    if isinstance(value.content, list):
        return "a list of other things"
    if value.content is None:
        return "nothing"
    if key.endswith("options"):
        return "text"  # It may be a secret.
    return repr(value.content)


def function_of_step(job: str) -> Callable[..., Mapping[str, Any]]:
    if job == CALL:
        return call
    return function_of(job)


@cache
def options_of(job: str) -> dict[str, _Key]:
    """A job's options, by their keys in a file."""
    function = function_of_step(job)
    hints, config = typing.get_type_hints(function), ConfigDict(arbitrary_types_allowed=True)
    return {
        _KEYS.get(name, name): _Key(name, parameter.default is parameter.empty, TypeAdapter(hints[name], config=config))
        for name, parameter in inspect.signature(function).parameters.items()
        if (job, name) != (CALL, "steps")  # The job gives those.
    }


def parse(root: Value, overrides: Mapping[str, Any]) -> JobFile:
    """Check a whole file. `overrides` are shared options that win over the file's."""
    top = root.entries("a job file", ["steps", *SHARED, *_ALL_STEPS], _SYNONYMS, ignoring="x-")
    shared = {key: top.pop(key) for key in SHARED if key in top}
    if len(top) != 1:
        raise [root, *top.values()][-1].error(
            f"expected either `steps` or one job such as `convert`, found {' and '.join(top) or 'neither'}. "
            "Several jobs go in a list under `steps`."
        )
    if "steps" in top:
        listed = top["steps"].content
    else:
        [only] = top.values()
        listed = [Value(top, only.where)]
    if not isinstance(listed, list) or not listed:
        raise top["steps"].error("expected a list of steps, each starting with a dash, such as `- verify`.")
    limit = shared.pop("time_limit", Value(None, root.where))
    flag = _Key("dry_run", False, TypeAdapter(bool))
    dry_run = "dry_run" in shared and flag.parse("dry_run", shared["dry_run"])
    steps = [_step(item, shared, overrides) for item in listed]
    if "matrix" in shared and not any(step.cells for step in steps):
        raise shared["matrix"].error("`matrix` is for `collect`, and no step is one. Remove it.")
    if limit.content is None:
        return JobFile(steps, None, dry_run)
    try:
        return JobFile(steps, parse_duration(str(limit.plain(as_typed=True))), dry_run)
    except UsageError as error:
        raise limit.error(str(error)) from None


def _step(item: Value, shared: dict[str, Value], overrides: Mapping[str, Any]) -> JobStep:
    if isinstance(item.content, str):
        item = Value({item.content: Value(None, item.where)}, item.where)
    if isinstance(item.content, dict) and len(item.content) > 1:
        key, extra = list(item.content.items())[1]
        raise extra.error(f"expected one job in each step, found also `{key}`. Indent a job's options below its name.")
    if not item.content:
        raise item.error(f"expected a step, one of {', '.join(_ALL_STEPS)}.")
    [(job, body)] = item.entries("a step", _ALL_STEPS, _SYNONYMS).items()
    if job == CALL and not isinstance(body.content, dict | None):
        body = Value({"function": body}, body.where)
    known = [*options_of(job), "on_fault"]
    if job == "collect":
        known.append("matrix")
    given = {key: value for key, value in shared.items() if key in known} | body.entries(f"`{job}`", known, _SYNONYMS)
    on_fault = given.pop("on_fault", Value(None, body.where))
    if on_fault.content not in (None, "stop", "continue"):
        raise on_fault.error(f"expected `on_fault` to be stop or continue, found {_described('on_fault', on_fault)}.")
    matrix = given.pop("matrix", None)
    if matrix is None:
        return JobStep(job, _keywords(job, body, given, overrides), [], on_fault.content)
    cells = [_keywords(job, body, cell, overrides) for cell in cells_of(matrix, given, options_of(job))]
    return JobStep(job, cells[0], cells, on_fault.content)


def _keywords(job: str, body: Value, given: dict[str, Value], overrides: Mapping[str, Any]) -> dict[str, Any]:
    known = options_of(job)
    if missing := [key for key, option in known.items() if option.is_required and key not in given]:
        raise body.error(f"`{job}` needs `{missing[0]}`. Add it.")
    options: dict[str, Any] = {}
    for key, value in given.items():
        if (job, key) == ("convert", "source"):
            options[key] = _sources(value)
        else:
            options[known[key].keyword] = known[key].parse(key, value)
    for key in overrides.keys() & known.keys():
        if isinstance(overrides[key], Mapping) and options.get(key):
            options[key] = {**options[key], **overrides[key]}
        else:
            options[key] = overrides[key]
    return options


def _sources(value: Value) -> list[Any]:
    convert = options_of("convert")
    known = {"path": convert["corpus"]} | {option.name: convert[option.name] for option in declared(SourceOptions)}
    sources = []
    for source in value.items():
        own = {"path": source}
        if isinstance(source.content, dict):
            own = source.entries("a source", known, _SYNONYMS)
        if "path" not in own:
            raise source.error("a source needs `path`. Add it.")
        sources.append({key: known[key].parse(key, item) for key, item in own.items()})
    return sources
