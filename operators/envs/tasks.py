"""The tasks of a suite, from a JSON Lines file or a list."""

from __future__ import annotations

import contextlib
import copy
import difflib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..capture.origin import OPTIONS
from ..containers.documents import parse_object, read_lines
from ..errors import EpisodeError, RollmillError, SourceError, UsageError, reworded
from ..model.json_values import to_plain
from ..model.schema import is_storable_text
from ..options import Place, StorageOptions, UserCode
from ..storage import Location

TASK = "task"  # The key of a task's name in an episode's metadata.
_LONGEST_NAME = 256
_FORM = 'Expected JSON Lines: one task on each line, such as {"name": "lift"}, with no brackets or commas around them.'
_KINDS: dict[str, tuple[type, str]] = {
    "name": (str, "text"),
    "instruction": (str, "text"),
    "options": (Mapping, "an object"),
    "metadata": (Mapping, "an object"),
    "env": (str, "a Gymnasium id or module:factory"),
    "env_kwargs": (Mapping, "an object"),
}


@dataclass(frozen=True)
class SuiteTask:
    """One task. A run without a suite has a single one, which has no name."""

    name: str | None = None
    instruction: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    env: UserCode | None = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def for_policy(self) -> dict[str, Any]:
        shown = {"name": self.name, "instruction": self.instruction, "options": self.options, "metadata": self.metadata}
        return copy.deepcopy(shown)

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except RollmillError as error:
            if self.name is None:
                raise
            raise reworded(error, f"Task {self.name!r}: {error}") from error


def read_tasks(given: Place | Sequence[Mapping[str, Any]], options: StorageOptions | None) -> list[SuiteTask]:
    """Check a whole suite. An error names the line of the file, or the place in the list."""
    if isinstance(given, str | os.PathLike):
        entries = list(_entries_in(Location.parse(given, options)))
    elif isinstance(given, Mapping):
        raise UsageError("Expected tasks to be a file or a list of dicts, found one dict. Put it in a list.")
    elif not isinstance(given, Iterable):
        raise UsageError(f"Expected tasks to be a file or a list of dicts, found {given!r:.80}.")
    else:
        entries = [(f"tasks[{number}]", entry) for number, entry in enumerate(given)]
    if not entries:
        raise UsageError('--tasks names no task. Expected at least one, such as {"name": "lift"}, on a line each.')
    places: dict[str | None, str] = {}
    tasks = []
    for place, entry in entries:
        task = _task(entry, place)
        if task.name in places:
            raise UsageError(f"{place} repeats the name {task.name!r} ({places[task.name]}). Give each task its own.")
        places[task.name] = place
        tasks.append(task)
    return tasks


def _entries_in(file: Location) -> Iterator[tuple[str, object]]:
    info = file.info()
    if info is None or info.is_folder:
        raise UsageError(f"There is no task file at {file}. Check the path given to --tasks.", file=file)
    for number, line in read_lines(file).items():
        if line.lstrip().startswith("["):
            raise UsageError(f"Line {number} of {file} begins a list. {_FORM}", file=file)
        try:
            entry = parse_object(line, file, f"Line {number} of")
        except SourceError as error:
            raise reworded(error, f"Line {number} of {file} {error.reason}. {_FORM}") from error
        yield f"Line {number} of {file}", entry


def _task(entry: object, place: str) -> SuiteTask:
    if not isinstance(entry, Mapping):
        raise UsageError(f'{place} is {entry!r:.80}. Expected a task, such as {{"name": "lift"}}.')
    for key, value in entry.items():
        _check_field(key, value, place)
    task = SuiteTask(**{key: value for key, value in entry.items() if value is not None})
    if not task.name or len(task.name) > _LONGEST_NAME:
        raise UsageError(f"{place} needs a `name` of 1 to {_LONGEST_NAME} characters, found {task.name!r:.80}.")
    if task.metadata.get(TASK, task.name) != task.name:
        raise UsageError(f"{place} has `{TASK}` in its metadata, where the task's name is stored. Rename that key.")
    if OPTIONS in task.metadata:
        raise UsageError(f"{place} has `{OPTIONS}` in its metadata, where its `options` are stored. Rename that key.")
    try:
        to_plain(task.metadata)
    except EpisodeError as error:
        raise UsageError(f"{place}: {error}") from None
    return task


def _check_field(key: object, value: object, place: str) -> None:
    if key not in _KINDS:
        [nearest] = difflib.get_close_matches(str(key), _KINDS, n=1, cutoff=0)
        raise UsageError(
            f"{place} has the key {key!r:.80}. Did you mean `{nearest}`? A task takes {', '.join(_KINDS)}; put "
            "fields of your own in `metadata`."
        )
    kind, expected = _KINDS[str(key)]
    if value is None or (key == "env" and callable(value)):
        return
    if not isinstance(value, kind) or (isinstance(value, str) and not is_storable_text(value)):
        raise UsageError(f"{place}: expected `{key}` to be {expected}, found {value!r:.80}.")
