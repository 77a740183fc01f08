"""Numbering an export's texts: its tasks, and those that annotations and subtasks point to."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from ...containers.documents import lookup
from ...model.columns import Array, as_column
from ...model.episode import EpisodeData
from ...model.schema import TEXT, ColumnType
from ...sources.lerobot.texts import INDEX_TEXTS, OTHER_TABLES, TASK_COLUMN, TASKS, TextTable, annotation_keys
from ..contents import Contents, Notes, dense
from ..target import digest_of
from .features import ExportedFeature, source_features


class Texts:
    """The tables of one export. It is shown every episode with `see`, and is complete after `settle`."""

    def __init__(self, contents: Contents, features: dict[str, ExportedFeature]) -> None:
        self.tables: dict[TextTable, dict[str, int]] = {}  # The number of each text.
        self._contents = contents
        self._declared = _declared_pointers(contents)
        self._pointers: dict[str, TextTable] = {}  # By column.
        own_names = annotation_keys({key: {"dtype": feature.kind} for key, feature in features.items()}, None)
        for key, feature in features.items():
            table = OTHER_TABLES.get(key) or self._declared.get(feature.column)
            if feature.type.numpy_dtype.kind in "iuf" and (table or key in own_names):
                self._pointers[feature.column] = table or TASKS
        self._source_numbers: dict[str, dict[str, float]] = defaultdict(dict)  # By column, then by text.
        self._without_texts: set[str] = set()
        self._tasks: dict[str, None] = {}
        self._instructions = contents.selection.rows()["instruction"].combine_chunks().dictionary_encode()

    @property
    def needs_episodes(self) -> bool:
        """False where the index knows every text."""
        return bool(self._pointers) or TASK_COLUMN in self._contents.columns

    def see(self, episode: EpisodeData, notes: Notes) -> None:
        self._tasks |= dict.fromkeys(tasks_of(episode, notes))
        for column in self._pointers:
            if not isinstance(lookup(episode.metadata, INDEX_TEXTS, column), dict):
                self._without_texts.add(column)
                continue
            known = self._source_numbers[column]
            for number, text in _texts_by_number(episode, column, _numbers(episode, column), notes).items():
                known.setdefault(text, number)

    def settle(self, features: dict[str, ExportedFeature], notes: Notes) -> None:
        """Number the texts, and take from `features` those whose numbers would point to the wrong ones."""
        instructions = self._instructions.dictionary_decode().unique().to_pylist()
        tasks = self._tasks or [text or "" for text in instructions]
        ranks: dict[TextTable, dict[str, float]] = {TASKS: dict.fromkeys(tasks, math.inf)}
        for key, feature in list(features.items()):
            column = feature.column
            if column in self._without_texts:
                if not self._keeps_bare_numbers(column, notes):
                    del features[key]
                del self._pointers[column]
            elif column in self._pointers:
                table = self._pointers[column]
                ranks.setdefault(table, {}).update(self._source_numbers[column])
                features[key] = replace(feature, type=ColumnType("int64", feature.type.shape), kind="int64")
                notes.changed[column] = f"its numbers are those of its texts in the export's own meta/{table.name}"
        for table, rank in ranks.items():  # In the source's order, so a dataset that uses all its texts keeps them.
            self.tables[table] = {text: number for number, text in enumerate(sorted(rank, key=rank.__getitem__))}
        self._digest = digest_of(self.tables)

    def _keeps_bare_numbers(self, column: str, notes: Notes) -> bool:
        """Whether a column can stay though episodes lack its texts. It cannot beside a table that it does not mean."""
        why = "its texts, which the corpus lacks for some episodes. Convert the source with --overwrite to get them"
        if column in self._source_numbers or self._declared.get(column) == TASKS:
            notes.left_out[column] = f"its numbers mean nothing without {why}"
            return False
        if column in self._declared:
            notes.left_out[f"meta/{self._declared[column].name}"] = f"{column} is exported without {why}"
        return True

    def numbers_in(self, piece: range) -> object:
        """The numbers that these episodes' rows hold, or a digest of all where the index cannot tell."""
        if self._tasks:
            return self._digest
        return [self.tables[TASKS][text or ""] for text in self._instructions[piece.start : piece.stop].to_pylist()]

    def renumber(self, episode: EpisodeData, notes: Notes) -> None:
        """Make an episode's columns point into the export's tables."""
        for column, table in self._pointers.items():
            numbers = _numbers(episode, column)
            texts = _texts_by_number(episode, column, numbers, notes)
            distinct, places = np.unique(numbers, return_inverse=True)
            renumbered = np.full(len(distinct), -1, np.int64)
            for place, number in enumerate(distinct.tolist()):
                if number >= 0:
                    renumbered[place] = self.tables[table][texts[number]]
            episode.columns[column] = renumbered[places].reshape(numbers.shape)


def tasks_of(episode: EpisodeData, notes: Notes) -> list[str]:
    """An episode's tasks: one for each step, or one for all."""
    if TASK_COLUMN in episode.columns and as_column(episode.columns[TASK_COLUMN]).type == ColumnType(TEXT, ()):
        notes.changed.setdefault(TASK_COLUMN, "each step's task_index")
        tasks = list(map(str, dense(episode, TASK_COLUMN, notes).read(0, episode.num_steps)))
        if episode.instruction and episode.instruction not in tasks:
            notes.left_out["episode instruction"] = f"where it is none of the episode's own tasks in {TASK_COLUMN}"
        return tasks
    if episode.instruction is None:
        notes.filled["task"] = "empty text, for episodes without an instruction"
    return [episode.instruction or ""]


def _declared_pointers(contents: Contents) -> dict[str, TextTable]:
    """The table of each column that pointed into one in a LeRobot source."""
    tables = {}
    for record in contents.records.values():
        features = source_features(record.metadata)
        modality = record.metadata.get("modality") or record.metadata.get("source_modality")
        annotations = annotation_keys({each.key: each.declared for each in features.values()}, modality)
        for column, feature in features.items():
            if feature.key in OTHER_TABLES or feature.key in annotations:
                tables[column] = OTHER_TABLES.get(feature.key, TASKS)
    return tables


def _numbers(episode: EpisodeData, column: str) -> Array:
    """A column's rows, with infinity for a gap."""
    rows = np.asanyarray(as_column(episode.columns[column]).read(0, episode.num_steps)).astype(np.float64)
    numbers: Array = np.nan_to_num(np.ma.filled(rows, np.inf), nan=np.inf, posinf=np.inf)
    return numbers


def _texts_by_number(episode: EpisodeData, column: str, numbers: Array, notes: Notes) -> dict[float, str]:
    """Negative numbers mark rows without a label, and have no text."""
    stored, texts = lookup(episode.metadata, INDEX_TEXTS, column), {}
    for number in np.unique(numbers[numbers >= 0]).tolist():
        text = stored.get(str(number).removesuffix(".0"))
        if not isinstance(text, str):
            notes.filled[column] = "empty text, for gaps and for numbers that had no text"
            text = ""
        texts[number] = text
    return texts
