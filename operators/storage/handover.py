"""Giving a job's workers the driver's access to stores, and what it knows of them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from .location import store_kinds


def storage_variables(addresses: str = "") -> dict[str, str]:
    """The settings to send. `addresses` is any text with the places that only the other machine will use."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("FSSPEC_")}
    for kind in store_kinds():
        variables |= kind.for_workers(addresses)
    return variables


def taking_over(variables: Mapping[str, str]) -> dict[str, str | None]:
    """The changes that put them in force here, never with half of this machine's own. None unsets a variable."""
    changes: dict[str, str | None] = {}
    for kind in store_kinds():
        changes |= kind.displaced_by(variables)
    return {**changes, **variables}


def knowledge() -> list[Any]:
    return [kind.knowledge() for kind in store_kinds()]


def learn(known: list[Any]) -> None:
    for kind, each in zip(store_kinds(), known, strict=True):
        if each is not None:
            kind.learn(each)


def look_for_waits() -> None:
    for kind in store_kinds():
        kind.look_for_waits()
