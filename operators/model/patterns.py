"""Patterns that name columns, and options that give a value for each pattern."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from numbers import Number
from typing import Any, TypeVar

from ..options import PerColumn, listed
from .schema import is_under

T = TypeVar("T")

ALL = "*"


def parse_rules(option: PerColumn | None, parse: Callable[[Any], T]) -> dict[str, T]:
    """An option's value for each pattern. Numbers in a row are one value for all columns, such as a chunk's shape."""
    if option is None:
        return {}
    if isinstance(option, Mapping):
        return {str(pattern): parse(value) for pattern, value in option.items()}
    items = listed(option)
    if len(items) > 1 and all(isinstance(item, Number) for item in items):
        return {ALL: parse(tuple(items))}
    rules = {}
    for item in items:
        pattern, _, value = str(item).rpartition("=")
        rules[pattern or ALL] = parse(value)
    return rules


def matches(name: str, pattern: str) -> bool:
    """A pattern is a column, a group of columns, or a glob in which `*` also crosses `/`."""
    return is_under(name, pattern) or fnmatchcase(name, pattern)


def rule_for(name: str, rules: Mapping[str, T]) -> T | None:
    """The column's own rule, else the last matching pattern's, else the rule for all."""
    patterns = [name, *(pattern for pattern in reversed(list(rules)) if pattern != ALL), ALL]
    return next((rules[pattern] for pattern in patterns if pattern in rules and matches(name, pattern)), None)
