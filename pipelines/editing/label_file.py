"""Reading a table of labels: which episode each row means, and what it sets."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...operators.containers.tables import (
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    SUCCESS_WORDS,
    CsvTable,
    read_records,
    suffix_of,
)
from ...operators.corpus.reading.where import INDEX_COLUMNS
from ...operators.corpus.writing.label_tables import EpisodeLabels
from ...operators.errors import UsageError
from ...operators.model.json_values import to_json, to_plain
from ...operators.options import Place, StorageOptions, listed
from ...operators.storage import Location

_ID_NAMES = ("id", "episode", "episode_id", "key")
_WHOLE = r"^-?(0|[1-9][0-9]*)$"  # A number with a leading zero is a name, such as 007.
_FRACTION = r"^[-+]?([0-9]*[.,])?[0-9]+([eE][-+]?[0-9]+)?$"
_NO_NUMBER = ("nan", "n/a", "na", "null", "none", "-")  # Among numbers, these are empty cells.
_SHOWN_AS_TEXT = r"^'([-+=@])"  # The apostrophe that keeps a spreadsheet from running a cell, as `query` writes it.


@dataclass(frozen=True)
class LabelFile:
    name: str
    ids: pa.Array  # Each once. A bare key is left so.
    given: EpisodeLabels
    ignored: list[str]


@dataclass(frozen=True)
class _LabelCells:
    """A table's columns, each as text or else as a list of values."""

    name: str
    columns: Mapping[str, pa.Array | list[Any]]
    place_of: Callable[[int], str]
    csv: CsvTable | None = None

    def refusal(self, row: int, column: str, expected: str) -> UsageError:
        found = self.values(column)[row]
        return UsageError(
            f"{self.name}, {self.place_of(row)}: expected {column!r} to be {expected}; found {found!r:.60}. "
            "Nothing was changed."
        )

    def values(self, column: str) -> list[Any]:
        cells = self.columns[column]
        if isinstance(cells, list):
            return cells
        return list(cells.to_pylist())

    def text(self, column: str, *, of_any: bool = False) -> pa.Array:
        cells = self.columns[column]
        if not isinstance(cells, list):
            return cells
        texts: list[bytes | None] = []
        for row, value in enumerate(cells):
            if _is_empty(value):
                texts.append(None)
            elif isinstance(value, str) or (of_any and isinstance(value, int | float)):
                texts.append(str(value).encode(errors="replace"))
            else:
                raise self.refusal(row, column, "text")
        return pa.array(texts, pa.string())


def read_labels(table: Place | Sequence[Mapping[str, Any]], options: StorageOptions | None) -> LabelFile:
    """Columns other than the id, `instruction` and `success` set metadata. An empty cell sets nothing."""
    cells = _read_cells(table, options)
    words = {name: re.sub(r"[\s-]+", "_", name.strip().lower()) for name in cells.columns}
    known = {word: name for name, word in words.items()}
    for name, word in words.items():
        if known[word] != name and word in (*_ID_NAMES, "dataset", "instruction", "success", "metadata"):
            raise UsageError(f"{cells.name} has both {name!r} and {known[word]!r}. Keep one. Nothing was changed.")
    id_column = next((known[name] for name in _ID_NAMES if name in known), None)
    if id_column is None:
        raise UsageError(
            f"{cells.name} needs a column `id` with episodes' ids; it has {', '.join(cells.columns) or 'no rows'}."
        )
    labels: dict[str, pa.Array] = {}
    metadata: dict[str, pa.Array] = {}
    ignored = []
    for name, word in words.items():
        if word == "instruction":
            labels[word] = cells.text(name)
        elif word == "success":
            labels[word] = _outcomes(cells, name)
        elif word == "metadata":
            metadata = _objects(cells, name) | metadata
        elif name in (id_column, known.get("dataset")):
            continue
        elif word in INDEX_COLUMNS or re.fullmatch(r"0|unnamed:_0|__index_level_0__", word):  # Or Pandas's own.
            ignored.append(name)
        else:
            metadata[name.removeprefix("metadata.")] = _as_json(cells, name)
    if not labels and not metadata:
        raise UsageError(f"{cells.name} has nothing to set. Add a column such as `instruction` or `success`.")
    ids = _ids(cells, id_column, known.get("dataset"))
    return LabelFile(cells.name, *_each_once(cells, ids, EpisodeLabels(labels, metadata)), ignored)


def _read_cells(table: Place | Sequence[Mapping[str, Any]], options: StorageOptions | None) -> _LabelCells:
    if not isinstance(table, str | os.PathLike):
        return _from_records("The table of labels", [(f"row {n}", row) for n, row in enumerate(listed(table))])
    file = Location.parse(table, options)
    if suffix_of(file.name) in (*JSON_SUFFIXES, *PARQUET_SUFFIXES):
        return _from_records(str(file), read_records(file))
    csv = CsvTable.read(file)
    columns = dict(csv.cells)
    for name, cells in columns.items():
        if pc.starts_with(cells, "'").true_count:
            columns[name] = pc.replace_substring_regex(cells, _SHOWN_AS_TEXT, r"\1")
    return _LabelCells(str(file), columns, lambda row: f"line {csv.lines[row]}", csv)


def _from_records(name: str, records: Sequence[tuple[str, Any]]) -> _LabelCells:
    if not all(isinstance(row, Mapping) for _, row in records):
        raise UsageError("Expected the labels as a file, or as a list of dicts that each have an `id`.")
    if len(records) == 1 and not any(str(key).lower() in _ID_NAMES for key in records[0][1]):
        records = [(f"entry {id!r}", _entry(id, value)) for id, value in records[0][1].items()]
    names = dict.fromkeys(key for _, row in records for key in row)
    columns = {str(key): [to_plain(row.get(key)) for _, row in records] for key in names}
    return _LabelCells(name, columns, lambda row: records[row][0])


def _is_empty(value: object) -> bool:
    """Pandas has NaN for what is missing, and a spreadsheet's JSON has empty text."""
    return value in (None, "") or (isinstance(value, float) and math.isnan(value))


def _entry(id: str, value: object) -> dict[str, Any]:
    """A row from an object that maps each id to its labels, its instruction or its success."""
    if isinstance(value, Mapping):
        return {**value, "id": id}
    if isinstance(value, bool):
        return {"id": id, "success": value}
    return {"id": id, "instruction": value}


def _ids(cells: _LabelCells, column: str, dataset_column: str | None) -> pa.Array:
    ids = cells.text(column, of_any=True)
    if ids.null_count:
        raise cells.refusal(pc.index(ids.is_null(), True).as_py(), column, "an episode's id")
    if dataset_column is None:
        return ids
    datasets = cells.text(dataset_column, of_any=True)
    is_whole = pc.and_(pc.match_substring(ids, "/"), column.lower() != "key")
    return pc.if_else(is_whole, ids, pc.coalesce(pc.binary_join_element_wise(datasets, ids, "/"), ids))


def _outcomes(cells: _LabelCells, column: str) -> pa.Array:
    words = pc.utf8_lower(cells.text(column, of_any=True))
    outcomes = pa.array(list(SUCCESS_WORDS.values())).take(pc.index_in(words, pa.array(list(SUCCESS_WORDS))))
    if outcomes.null_count > words.null_count:
        row = pc.index(pc.and_(outcomes.is_null(), words.is_valid()), True).as_py()
        raise cells.refusal(row, column, "true or false, yes or no, 1 or 0, or empty")
    return outcomes


def _objects(cells: _LabelCells, column: str) -> dict[str, pa.Array]:
    """The keys of a column of JSON objects. Null in one removes its key."""
    values = cells.values(column)
    texts: dict[str, list[str | None]] = {}
    for row, value in enumerate(values):
        if _is_empty(value):
            continue
        members = value
        if isinstance(value, str):
            with suppress(ValueError, RecursionError):
                members = json.loads(value)
        if not isinstance(members, dict | None):
            raise cells.refusal(row, column, 'a JSON object such as {"operator": 2}')
        for key, item in (members or {}).items():
            if key not in texts:
                texts[key] = [None] * len(values)
            if item is not None or isinstance(value, str):  # A Parquet struct has null for a key that a row lacks.
                texts[key][row] = to_json(item)
    return {key: pa.array(each, pa.string()) for key, each in texts.items()}


def _as_json(cells: _LabelCells, column: str) -> pa.Array:
    """A CSV column holds numbers if most of its cells do, and then a cell that does not is refused."""
    values = cells.columns[column]
    if isinstance(values, list):
        return pa.array(list(map(to_json, values)), pa.string(), mask=np.array(list(map(_is_empty, values))))
    encoded = values.dictionary_encode()
    distinct = encoded.dictionary
    if not pc.match_substring_regex(distinct, _WHOLE).false_count:
        return values
    if not pc.is_in(pc.utf8_lower(distinct), pa.array(["true", "false"])).false_count:
        return pc.utf8_lower(values)
    is_number = pc.match_substring_regex(distinct, _FRACTION)
    has_names = pc.match_substring_regex(distinct, r"^0[0-9]+$").true_count
    if cells.csv and not has_names and 2 * is_number.take(encoded.indices).true_count > len(values) - values.null_count:
        values = pc.if_else(pc.is_in(pc.utf8_lower(values), pa.array(_NO_NUMBER)), None, values)
        typed = replace(cells.csv, cells=cells.csv.cells | {column: values}).typed(column)
        return pc.if_else(values.is_valid(), pa.array(json.dumps(typed.to_pylist())[1:-1].split(", ")), None)
    return pa.array(map(json.dumps, distinct.to_pylist()), pa.string()).take(encoded.indices)


def _each_once(cells: _LabelCells, ids: pa.Array, given: EpisodeLabels) -> tuple[pa.Array, EpisodeLabels]:
    """An id may come again only with the same values."""
    encoded = ids.dictionary_encode()
    if len(encoded.dictionary) == len(ids):
        return ids, given
    codes = encoded.indices.to_numpy()
    _, firsts = np.unique(codes, return_index=True)
    for name, values in (*given.labels.items(), *given.metadata.items()):
        numbers = values.dictionary_encode(null_encoding="encode").indices.to_numpy()
        for row in np.flatnonzero(numbers != numbers[firsts[codes]])[:1].tolist():
            raise UsageError(
                f"{cells.name}: {cells.place_of(firsts[codes[row]])} and {cells.place_of(row)} give "
                f"{ids[row].as_py()!r} different values of {name!r}. Keep one. Nothing was changed."
            )
    return encoded.dictionary, given.take(pa.array(firsts))
