"""Checks of the values that users give, which many options share."""

import operator
from collections.abc import Iterable
from typing import Any

from ..errors import UsageError


def is_whole_number(value: Any, lowest: int | None = 0, highest: int | None = None) -> bool:
    """Whether this is an integer, of Python or of an array library, within the bounds. True and False are not."""
    if isinstance(value, bool):
        return False
    try:
        number = operator.index(value)
    except TypeError:
        return False
    return (lowest is None or lowest <= number) and (highest is None or number <= highest)


def whole_number(name: str, value: Any, lowest: int | None = 0, highest: int | None = None) -> int:
    """The value of the option `name` as an int, or an error that says what it may be."""
    if is_whole_number(value, lowest, highest):
        return operator.index(value)
    if highest is not None:
        raise UsageError(f"Expected {name} to be a whole number from {lowest} to {highest:,}, found {value!r:.80}.")
    if lowest is not None:
        raise UsageError(f"Expected a whole number of at least {lowest} for {name}, found {value!r:.80}.")
    raise UsageError(f"Expected a whole number for {name}, found {value!r:.80}.")


def listed(given: object) -> list[Any]:
    """The values of an option that takes one or several. Text, or code, is one value."""
    if given is None:
        return []
    if isinstance(given, Iterable) and not isinstance(given, str) and not callable(given):
        return list(given)
    return [given]
