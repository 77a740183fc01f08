"""`matrix`: one `collect` for each combination of some options' values."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator

from ...operators.options.document import Value
from ...operators.user_code.loading import HIDDEN, hide_secrets

_MOST_CELLS = 1000
_SAME_IN_ALL = ("name", "corpus", "address", "workers", "time_limit", "dry_run", "progress", "storage_options")


def cells_of(matrix: Value, given: dict[str, Value], known: Collection[str]) -> Iterator[dict[str, Value]]:
    """Each cell's keys, from the step's own. A cell's name depends only on its values, so the lists may grow."""
    axes = _axes(matrix, [key for key in known if key not in _SAME_IN_ALL])
    size = math.prod(map(len, axes.values()))
    if size > _MOST_CELLS:
        raise matrix.error(f"expected at most {_MOST_CELLS:,} cells, found {size:,}. List fewer values.")
    endings = Counter(path[-1] for path in axes)
    titles = {path: path[-1] for path in axes} | {path: ".".join(path) for path in axes if endings[path[-1]] > 1}
    prefix = ""
    if "name" in given and given["name"].content is not None:
        prefix = f"{given['name'].plain(as_typed=True)}/"
    for labels in itertools.product(*axes.values()):
        chosen = sorted(zip(axes, labels, strict=True))  # A mapping is set before its members.
        cell = given
        for path, label in chosen:
            cell = _with_value(cell, path, axes[path][label])
        name = prefix + ",".join(f"{titles[path]}={label}" for path, label in chosen)
        yield cell | {"name": Value(name, matrix.where)}


def _axes(matrix: Value, known: list[str]) -> dict[tuple[str, ...], dict[str, Value]]:
    """For each key, split at its dots, the values by label."""
    if not isinstance(matrix.content, dict) or not matrix.content:
        raise matrix.error("expected `matrix` to hold lists of values, such as `seed: [0, 1, 2]`.")
    axes = {}
    for typed, values in matrix.content.items():
        first, *inner = str(typed).split(".")
        if first.replace("-", "_") in _SAME_IN_ALL:
            raise values.error(f"`{first}` is the same for all cells of a matrix. Move it out of `matrix`.")
        [key] = Value({first: values}, values.where).entries("`matrix`", known, {})
        if (key, *inner) in axes:
            raise values.error(f"`{typed}` is given twice. Remove one.")
        axes[(key, *inner)] = _labelled((key, *inner), values)
    return axes


def _labelled(path: tuple[str, ...], values: Value) -> dict[str, Value]:
    key = ".".join(path)
    if not isinstance(values.content, dict | list) or not values.content:
        raise values.error(f"expected `{key}` to list its values, as in [a, b], or name them, as in {{one: a}}.")
    if isinstance(values.content, dict):
        if any(isinstance(value.content, list) for value in values.content.values()) and key.endswith("_kwargs"):
            raise values.error(f"to vary a member of `{key}`, write `{key}.{next(iter(values.content))}: […]`.")
        return {str(label): value for label, value in values.content.items()}
    labelled = {}
    for value in values.content:
        label = value.text or str(value.content)
        is_plain = isinstance(value.content, str | int | float | None) or hasattr(value.content, "__fspath__")
        if not is_plain or HIDDEN in hide_secrets(label, path[-1]):
            raise value.error(
                f"this value of `{key}` cannot be part of a dataset's name. Name the values, as in {{one: …, two: …}}."
            )
        if label in labelled:
            raise value.error(f"`{key}` lists {label} twice. Remove one.")
        labelled[label] = value
    return labelled


def _with_value(entries: dict[str, Value], path: tuple[str, ...], value: Value) -> dict[str, Value]:
    key, *inner = path
    if inner:
        held = entries.get(key, Value(None, value.where)).content or {}
        if not isinstance(held, dict):
            raise value.error(f"expected `{key}` to be a mapping, as the matrix sets its `{inner[0]}`.")
        value = Value(_with_value(held, tuple(inner), value), value.where)
    return entries | {key: value}
