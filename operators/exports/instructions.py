"""Carrying a relabelled instruction into the columns and metadata that still hold the old one.

A relabel changes only the index, and leaves no record of the old text. So that is taken from where it first came.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from ..containers.documents import lookup
from ..corpus.index.datasets import DatasetRecord
from ..corpus.index.provenance import Provenance
from ..model.columns import Array, Column, LazyColumn, Values, as_column
from ..model.episode import EpisodeData
from ..model.schema import TEXT, ColumnType
from ..sources.lerobot.texts import INDEX_TEXTS, SOURCE_INSTRUCTION, TASK_COLUMN
from ..sources.rlds.source import INSTRUCTION_COLUMNS

_MISSION = "observation/mission"
_COLUMNS = (*INSTRUCTION_COLUMNS, _MISSION, TASK_COLUMN)
_METADATA_KEYS = ("instruction", "language_instruction", "natural_language_instruction", "lang", SOURCE_INSTRUCTION)


def follow_relabel(episode: EpisodeData, dataset: DatasetRecord, edits: Provenance) -> dict[str, str]:
    """Put the episode's instruction wherever its former one is. Returns a note for each column that this concerns."""
    old, origin = _former_instruction(episode, dataset, edits)
    new = episode.instruction or ""
    if old is None or old == new:
        return {}
    notes = {}
    for name, values in episode.columns.items():
        column = as_column(values)
        if column.type == ColumnType(TEXT, ()) and (old or name == origin):  # Any column may have empty rows.
            rewritten = _rewritten(column, lambda text: _in_value(text, old, new, is_carrier=True))
            if any(map(_differ, column.blocks(), rewritten.blocks())):
                episode.columns[name] = rewritten
                notes[name] = "steps that had an episode's former instruction have its present one"
        elif "embedding" in name and ("language" in name or "instruction" in name):
            notes[name] = "in relabelled episodes, it still describes the former instruction"
    episode.metadata = _in_value(episode.metadata, old, new, is_carrier=False)
    return notes


def _former_instruction(
    episode: EpisodeData, dataset: DatasetRecord, edits: Provenance
) -> tuple[str | None, str | None]:
    """The instruction that the episode came with, if anything tells; and the column that it came from."""
    texts = {name: as_column(episode.columns[name]) for name in _COLUMNS if name in episode.columns}
    texts = {name: column for name, column in texts.items() if column.type == ColumnType(TEXT, ())}
    is_relabelled = "instruction" in edits.labels
    if SOURCE_INSTRUCTION in episode.metadata:
        old = str(episode.metadata[SOURCE_INSTRUCTION] or "")
        tasks = texts.get(TASK_COLUMN)
        if is_relabelled and old != episode.instruction and tasks is not None and old not in _distinct(tasks):
            old = _first(tasks)  # The steps that had it were cut away.
        return old, TASK_COLUMN
    origin = _origin(dataset, texts)
    if origin:
        may_differ = is_relabelled or _may_be_relabelled_unseen(episode, dataset)
        if edits.has_step_edits and not may_differ:  # A cut may leave another text first, which is no relabel.
            return None, None
        return _first(texts[origin]), origin
    for said in (lookup(episode.metadata, "ep_meta", "lang"), episode.metadata.get("instruction")):
        if dataset.settings.get("format") and isinstance(said, str):
            return said, None
    # Users' own columns may differ from the instruction on purpose. It takes a relabel, and one text for all steps.
    if is_relabelled and episode.instruction is not None:
        for name, column in texts.items():
            distinct = _distinct(column)
            if len(distinct) == 1:
                return distinct.pop(), name
    return None, None


def _origin(dataset: DatasetRecord, texts: Mapping[str, Column]) -> str | None:
    """The column whose first row the source gave as the instruction."""
    format = dataset.settings.get("format")
    candidates: Sequence[str] = ()
    if "codebase_version" in dataset.metadata:
        candidates = [TASK_COLUMN]
    elif format == "minari" or "minari_version" in dataset.metadata:
        candidates = [_MISSION]
    elif format == "rlds":
        candidates = INSTRUCTION_COLUMNS
    elif format == "rollmill":  # A copy does not tell RLDS's columns from users' own.
        candidates = [name for name in INSTRUCTION_COLUMNS if name in texts and len(_distinct(texts[name])) == 1]
    return next((name for name in candidates if name in texts), None)


def _may_be_relabelled_unseen(episode: EpisodeData, dataset: DatasetRecord) -> bool:
    """Whether it may have been relabelled with no record: by a transform, before a copy, or to no text at all."""
    is_copy = dataset.settings.get("format") == "rollmill"
    return is_copy or bool(lookup(dataset.settings, "transforms", "transform")) or episode.instruction is None


def _first(column: Column) -> str:
    return str(np.ma.filled(np.asanyarray(column.read(0, 1)), "")[0])


def _distinct(column: Column) -> set[str]:
    return {text for block in column.blocks() for text in np.ma.compressed(np.asanyarray(block)).tolist()}


def _differ(first: Values, second: Values) -> bool:
    return not np.ma.allequal(np.asanyarray(first), np.asanyarray(second))


def _rewritten(column: Column, rewrite: Callable[[str], str]) -> Column:
    def read(start: int, stop: int) -> Array:
        rows = np.asanyarray(column.read(start, stop))
        distinct, places = np.unique(np.ma.filled(rows, ""), return_inverse=True)
        texts: Array = np.array([rewrite(text) for text in distinct.tolist()], str)[places]
        if column.gaps:
            return np.ma.masked_array(texts, np.ma.getmaskarray(rows))
        return texts

    return LazyColumn(column.type, len(column), read, gaps=column.gaps)


def _in_value(value: Any, old: str, new: str, *, is_carrier: bool) -> Any:
    """A plain value with the new text for the old, also inside JSON text. Only some keys carry an instruction."""
    if isinstance(value, list):
        return [_in_value(item, old, new, is_carrier=is_carrier) for item in value]
    if isinstance(value, dict):
        replaced = {}
        for key, item in value.items():
            carries = is_carrier or key == INDEX_TEXTS or key.rpartition("/")[2] in _METADATA_KEYS
            replaced[key] = _in_value(item, old, new, is_carrier=carries)
        return replaced
    if not isinstance(value, str):
        return value
    if is_carrier and value == old:
        return new
    document = _as_document(value)
    rewritten = document and _in_value(document, old, new, is_carrier=is_carrier)
    if rewritten == document:
        return value
    return json.dumps(rewritten, ensure_ascii=False)


def _as_document(text: str) -> Any:
    """The object or list that the text holds as JSON, or None."""
    if not text.startswith(("{", "[")):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def follow_in_dataset(metadata: dict[str, Any], instructions: Set[str | None]) -> dict[str, str]:
    """Make the one instruction of a LIBERO file agree with the exported episodes. Returns a note if it did not."""
    stated = lookup(metadata, "problem_info", "language_instruction")
    if isinstance(stated, list):
        stated = "".join(map(str, stated))
    if not isinstance(stated, str) or instructions == {stated}:
        return {}
    if stated in instructions:
        return {"problem_info": "its language_instruction is not that of the relabelled episodes"}
    described = metadata["problem_info"]
    is_text = not isinstance(described, Mapping)
    if is_text:
        described = json.loads(described)
    described = {key: value for key, value in described.items() if key != "language_instruction"}
    note = "it has no language_instruction, as the episodes no longer share one"
    if len(instructions) == 1 and None not in instructions:
        (described["language_instruction"],) = instructions
        note = "its language_instruction is the episodes' present one"
    metadata["problem_info"] = described
    if is_text:
        metadata["problem_info"] = json.dumps(described)
    return {"problem_info": note}
