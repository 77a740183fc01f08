"""Finding the values that a report groups by, in the index, the metadata and the settings."""

from __future__ import annotations

import difflib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ...operators.corpus.index.datasets import DatasetRecord
from ...operators.errors import UsageError
from ...operators.model.columns import Array
from ...operators.model.json_values import to_json
from ...operators.options import listed
from ..reports.looking import Scores

_INDEX_FIELDS = ("instruction", "complete", "success")
_KEYWORD_SETTINGS = ("task_options", "policy_kwargs", "env_kwargs")
_MOST_NAMES = 200


class GroupFields:
    """The fields of `by`. A group's key is their values as a JSON list."""

    def __init__(self, by: str | Iterable[str]) -> None:
        names = [name.strip() for given in listed(by) for name in str(given).split(",")]
        self.names = list(dict.fromkeys(filter(None, names)))
        for name in self.names:
            if name in Scores.__annotations__:
                raise UsageError(f"{name!r} is a figure of the report. To group by such a field, say metadata.{name}.")
        self._columns = ["metadata", *(name for name in _INDEX_FIELDS if name in self.names)]
        self._unseen = set(self.names) - {"task", "checkpoint"}  # A corpus without them is one group.
        self._known = {"dataset", *_INDEX_FIELDS}

    def groups(self, rows: pa.Table, dataset: str, record: DatasetRecord) -> tuple[list[str], Array]:
        """The keys among some rows of one dataset, and the number of each row's key."""
        kinds = np.zeros(len(rows), np.int64)
        for name in self._columns:
            codes = rows[name].combine_chunks().dictionary_encode(null_encoding="encode").indices.to_numpy()
            _, firsts, kinds = np.unique(kinds * len(rows) + codes, return_index=True, return_inverse=True)
        shared = [record.settings, record.metadata, *(record.settings.get(name) for name in _KEYWORD_SETTINGS)]
        shared += [{"settings": record.settings, "metadata": record.metadata}]
        keys: dict[str, int] = {}
        numbers = []
        for row in rows.select(self._columns).take(firsts).to_pylist():
            metadata = json.loads(row.pop("metadata") or "{}")
            places = [{"dataset": dataset, **row}, metadata, {"metadata": metadata}, *shared]
            key = to_json([self._value(name, places) for name in self.names], sort_keys=True)
            numbers.append(keys.setdefault(key, len(keys)))
        return list(keys), np.array(numbers)[kinds]

    def _value(self, name: str, places: list[Any]) -> Any:
        for place in places:
            for value in _found(place, name):
                self._unseen.discard(name)
                if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
                    return int(value)  # So that 1 and 1.0 are one group.
                return value
            if name in self._unseen and isinstance(place, Mapping) and len(self._known) < _MOST_NAMES:
                self._known.update(place)
        return None

    def refuse_unseen(self) -> None:
        """Refuse a field that no episode had."""
        for name in sorted(self._unseen):
            known = sorted(each for each in self._known - {"metadata", "settings"} if ":" not in each)
            nearest = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, known, 1))
            raise UsageError(
                f"Cannot group by {name!r}: no episode has such a field.{nearest} Choose among {', '.join(known)}."
            )


def _found(place: Any, name: str) -> list[Any]:
    """The value of a name, or no value. A dot leads into a mapping, unless a key has it."""
    if not isinstance(place, Mapping):
        return []
    if name in place:
        return [place[name]]
    outer, dot, inner = name.partition(".")
    if not dot:
        return []
    return _found(place.get(outer), inner)
