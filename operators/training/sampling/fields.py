"""What a sample can say of the episode that it comes from."""

from __future__ import annotations

import json
from collections.abc import Container
from typing import Any

from ...errors import UsageError
from ...model.columns import Array
from ...model.schema import is_under
from ...options import ColumnPatterns, listed
from ..gathering.gatherer import Gatherer

METADATA = "metadata"
_NAMES = ("instruction", "dataset", "id", "step", METADATA)


class Fields:
    """Some fields of a batch. `step` is an array, and each of the others a list."""

    def __init__(self, names: ColumnPatterns, taken: Container[str]) -> None:
        self.names: list[str] = listed(names)
        for name in self.names:
            if not isinstance(name, str) or not (name in _NAMES or is_under(name, METADATA)):
                raise UsageError(f"Expected fields among {', '.join(_NAMES)} and metadata/KEY; found {name!r:.80}.")
            if name in taken:
                raise UsageError(f"{name!r} names both a field and something else in a sample. Leave one of them out.")

    def read(self, source: Gatherer, places: Array, steps: Array) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        metadata = []
        if any(is_under(name, METADATA) for name in self.names):
            metadata = _metadata(source, places)
        for name in self.names:
            if name == "instruction":
                batch[name] = source.ledger((name,), places)[name].fill_null("").to_pylist()
            elif name == "dataset":
                batch[name] = _datasets(source, places)
            elif name == "id":
                keys = source.ledger(("key",), places)["key"].to_pylist()
                batch[name] = [f"{dataset}/{key}" for dataset, key in zip(_datasets(source, places), keys, strict=True)]
            elif name == "step":
                batch[name] = steps.copy()
            elif name == METADATA:
                batch[name] = metadata
            else:
                batch[name] = [each.get(name.partition("/")[2]) for each in metadata]
        return batch


def _datasets(source: Gatherer, places: Array) -> list[str]:
    names = source.placements.dataset_names
    return [names[id] for id in source.placements.dataset_of[places].tolist()]


def _metadata(source: Gatherer, places: Array) -> list[dict[str, Any]]:
    found = []
    for place, row in zip(places, source.ledger((METADATA, "shard_metadata"), places).to_pylist(), strict=True):
        if row["shard_metadata"]:  # Some of it is too large for the ledger.
            found.append(source.placements.selection.episode(place).metadata)
        else:
            found.append(json.loads(row[METADATA] or "{}"))
    return found
