"""Putting entries into the log: pictures are encoded at once, and Python values become arrays."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ...codecs.chunk import VIDEO, Codec, encode
from ...corpus.shards.description import ARRAY, STACK, ColumnStorage
from ...corpus.shards.layout import Layout
from ...errors import EpisodeError, UsageError
from ...model.columns import Array, as_column
from ...model.rows import groups
from ..copying import NUMBERS
from ..rules import ColumnRules
from ..stacking import Nesting, split, stack
from .block import BatchEntry
from .log import RowForm, RowLog

# An encoder for each slot would take a file and megabytes, so video and chunks of stacks wait for an episode's end.
_UNTIL_THE_END = Codec("zstd", 1)


class Intake:
    """Fills a log. An episode with a value that cannot be stored is noted in `failures`, and the others go on."""

    def __init__(self, log: RowLog, forms: dict[str, Nesting], layout: Layout, rules: ColumnRules) -> None:
        self.failures: dict[int, EpisodeError | UsageError] = {}
        self.has_final_row: dict[str, bool] = {}  # Of every column so far, in the order of their arrival.
        self.storage: dict[RowForm, ColumnStorage] = {}
        self._log, self._nesting, self._layout, self._rules = log, forms, layout, rules
        self._forms: dict[Hashable, RowForm] = {}
        self._objects: dict[tuple[str, bool], list[tuple[Array, Array, list[Any]]]] = {}

    def add(self, entry: BatchEntry) -> None:
        arrays = {}
        for name, values in entry.leaves.items():
            if isinstance(values, list):
                self._objects.setdefault((name, entry.has_final_row), []).append((entry.episodes, entry.rows, values))
            else:
                arrays[name] = values
        if arrays:
            self._add_arrays(entry.episodes, entry.rows, arrays, entry.has_final_row)

    @property
    def has_objects(self) -> bool:
        return bool(self._objects)

    def convert_objects(self) -> None:
        """Python values wait for this, as they convert faster many at a time."""
        while self._objects:
            name, has_final_row = key = next(iter(self._objects))
            episodes, rows, lists = zip(*self._objects.pop(key), strict=True)
            values = [value for each in lists for value in each]
            self._convert(name, has_final_row, np.concatenate(episodes), np.concatenate(rows), values)

    def _convert(self, name: str, has_final_row: bool, episodes: Array, rows: Array, values: list[Any]) -> None:
        def arrays_at(places: Array) -> list[tuple[str, Array, Array]]:
            leaves: dict[str, Sequence[Any]] = {}
            split(name, [values[place] for place in places.tolist()], self._form_of(name), leaves, self._rules.refuse)
            return [(leaf, places[at], array) for leaf, each in leaves.items() for at, array in self._alike(leaf, each)]

        used = np.flatnonzero(rows >= 0)
        try:
            converted = arrays_at(used)
        except EpisodeError:
            converted = []
            for episode, places in groups(episodes[used]):
                try:
                    converted += arrays_at(used[places])
                except EpisodeError as error:
                    self.failures.setdefault(episode, error)
        for leaf, places, array in converted:
            self._add_arrays(episodes[places], rows[places], {leaf: array}, has_final_row)

    def _form_of(self, name: str) -> Nesting:
        form: Nesting = self._nesting
        for part in name.split("/"):
            if type(form) is not dict:
                return None
            form = form.get(part)
        return form

    def _alike(self, name: str, values: Sequence[Any]) -> list[tuple[Array, Array]]:
        """The places and the array of each type among the values, so that no episode gets the type of another."""
        kinds: dict[Hashable, tuple[list[int], list[Any]]] = {}
        for place, value in enumerate(values):
            kind: Any = type(value)
            if kind not in NUMBERS or (kind is int and abs(value) >= 2**63):
                if value is None:
                    continue
                if kind is not np.ndarray or value.dtype.kind not in "biufc":
                    stacked = stack(name, [value], self._rules.refuse)
                    if not isinstance(stacked, np.ndarray):
                        continue
                    value = stacked[0, ...]
                kind = value.dtype.kind, value.dtype.kind != "U" and value.dtype, value.shape
            places, alike = kinds.setdefault(kind, ([], []))
            places.append(place)
            alike.append(value)
        return [(np.array(places), _joined(alike)) for places, alike in kinds.values()]

    def _add_arrays(self, episodes: Array, rows: Array, arrays: dict[str, Array], has_final_row: bool) -> None:
        values = {}
        for name, array in arrays.items():
            self.has_final_row.setdefault(name, has_final_row)
            try:
                form = self._form_for(name, array)
                if form.type.is_fixed_size:
                    array = array.astype(form.type.numpy_dtype, copy=False)
                if form.codec:
                    array = _encoded(form.codec, array, rows >= 0)
            except (EpisodeError, UsageError) as error:
                self.failures = dict.fromkeys(episodes[rows >= 0].tolist(), error) | self.failures
                continue
            values[form] = array
        self._log.add(episodes, rows, values)

    def _form_for(self, name: str, array: Array) -> RowForm:
        key = name, array.dtype, array.shape[1:]
        form = self._forms.get(key)
        if form is None:
            column = as_column(array)
            storage = self._layout.storage_for(name, column)
            self._rules.warn_if_no_codec_fits(name, storage, self._layout)
            codec = None
            if storage.kind == ARRAY and storage.chunk == (1, *array.shape[1:]):
                codec = storage.codec
            elif storage.kind in (VIDEO, STACK) or (storage.kind == ARRAY and column.type.is_frame_stack):
                codec = _UNTIL_THE_END
            form = self._forms[key] = RowForm(name, column.type, codec)
            self.storage[form] = storage
        return form


def _joined(values: list[Any]) -> Array:
    if type(values[0]) is np.ndarray:
        return np.stack(values)
    return np.array(values)


def _encoded(codec: Codec, frames: Array, is_used: Array) -> Array:
    chunks = np.full(len(frames), b"", object)
    for row in np.flatnonzero(is_used).tolist():
        chunks[row] = bytes(encode(codec, frames[row : row + 1]))
    return chunks
