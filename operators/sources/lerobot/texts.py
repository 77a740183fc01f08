"""The texts that columns of numbers stand for: GR00T's annotations, and subtasks.

The numbers are stored as they are, and each episode keeps the texts that it uses in its own metadata. So it means the
same in any selection or merge, and after the source has renumbered its tables.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...containers.account import Account
from ...containers.documents import lookup, read_object
from ...containers.listing import fingerprint
from ...errors import SourceError
from ...model.columns import ColumnLike, as_column, read_all
from ...model.schema import TEXT
from ...storage import FileInfo, Location
from . import meta

INDEX_TEXTS = "index_texts"  # In episode metadata: {column: {number: text}}.
SOURCE_INSTRUCTION = "source_instruction"  # In episode metadata, where it is needed to tell that there was a relabel.
TASK_COLUMN = "info/task"

Metadata = dict[str, Any]


@dataclass(frozen=True)
class TextTable:
    """A file in `meta/` that numbers texts."""

    name: str
    number_field: str
    text_field: str


TASKS = TextTable("tasks", "task_index", "task")
# By the feature that points into each.
OTHER_TABLES = {
    "subtask_index": TextTable("subtasks", "subtask_index", "subtask"),
    "task_index_high_level": TextTable("tasks_high_level", "task_index", "task"),
}


def annotation_keys(features: Mapping[str, Any], modality: object) -> list[str]:
    """The features other than `task_index` that point into the tasks.

    Without a `modality.json`, only GR00T's own prefix shows that: any other annotation may be a plain number.
    """
    entries = lookup(modality, "annotation")
    prefix, named = "annotation.human.", set()
    if isinstance(entries, dict):
        prefix = "annotation."
        named = {str(lookup(entry, "original_key") or prefix + name) for name, entry in entries.items()}
    keys = []
    for key, feature in features.items():
        dtype = str(lookup(feature, "dtype"))
        is_named = key in named and dtype.startswith(("int", "uint", "float"))
        if key != "task_index" and (is_named or (key.startswith(prefix) and dtype.startswith(("int", "uint")))):
            keys.append(key)
    return keys


class SourceTexts:
    """The tables that a dataset's features point into."""

    def __init__(self, root: Location, info: meta.Info, meta_files: Sequence[FileInfo], account: Account) -> None:
        self._account, self._meta_files = account, meta_files
        self._tables: dict[str, dict[int, str]] = {}  # By feature.
        modality = None
        if any(file.name == "modality.json" for file in meta_files):
            modality = read_object(root / "meta/modality.json")
        annotations = annotation_keys(info.features, modality)
        if annotations:
            self._tables = dict.fromkeys(annotations, meta.read_tasks(root, info))
        self.files: list[str] = []  # In `meta/`, besides the tasks.
        for key, table in OTHER_TABLES.items():
            if key in info.features:
                self._read_table(root / "meta", key, table)

    def _read_table(self, folder: Location, key: str, table: TextTable) -> None:
        found = [file for file in self._meta_files if file.name in (f"{table.name}.parquet", f"{table.name}.jsonl")]
        if not found:
            self._account.warn(f"The numbers of {key!r} have no texts: there is no meta/{table.name}.parquet.")
            return
        file = folder / found[0].name
        if file.name.endswith(".parquet"):
            records = list(meta.parquet_records(file, found[0]))
        else:
            records = list(meta.json_lines(file))
        texts = self._tables[key] = {}
        for record in records:
            text = record.pop(table.text_field, record.pop("__index_level_0__", None))
            if not isinstance(text, str):
                raise SourceError(
                    f"Expected text for every {table.text_field} in {file}, found {text!r}. Restore it.", file=file
                )
            texts[meta.whole_number(record, table.number_field)] = text
            for name in record.keys() - {table.number_field}:
                self._account.drop(f"meta/{file.name}:{name}", "only the text of each number is kept")
        self.files.append(file.name)
        self._account.map(f"meta/{file.name}", "episode metadata", f"each episode's {INDEX_TEXTS} has those it uses")

    def versions(self) -> list[str]:
        """For the episodes' versions. Which texts an episode uses is not known before it is read, so all count."""
        return [fingerprint(sorted(table.items())) for table in self._tables.values()]

    def metadata(
        self, columns: Mapping[str, ColumnLike], names: Mapping[str, str], instruction: str | None
    ) -> Metadata:
        """What an episode's metadata gains. `names` gives each feature's column."""
        metadata: Metadata = {}
        for key, table in self._tables.items():
            if names.get(key) in columns and is_numbers(columns[names[key]]):
                metadata.setdefault(INDEX_TEXTS, {})[names[key]] = self._used(key, columns[names[key]], table)
        if metadata or any(_has_own_texts(name, column) for name, column in columns.items()):
            metadata[SOURCE_INSTRUCTION] = instruction
        return metadata

    def _used(self, key: str, column: ColumnLike, table: dict[int, str]) -> dict[str, str]:
        values = read_all(column)
        if isinstance(values, list):
            values = np.array([number for row in values if row is not None for number in row.flat])
        texts = {}
        for number in np.unique(np.ma.compressed(values)).tolist():
            if number in table:
                texts[str(int(number))] = table[number]
            elif number >= 0:  # Negative numbers mark rows without a label.
                self._account.warn(f"{key!r} has the number {number}, for which meta/ has no text.")
        return texts


def is_numbers(column: ColumnLike) -> bool:
    return as_column(column).type.numpy_dtype.kind in "iuf"


def _has_own_texts(name: str, column: ColumnLike) -> bool:
    """Whether it holds text that the instruction may or may not be the source of."""
    if name == TASK_COLUMN and isinstance(column, np.ndarray):
        return bool((column != column[0]).any())
    return as_column(column).type.dtype == TEXT
