"""A dataset: its entry in the index, and the immutable record of what it is."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ...errors import ConflictError, UsageError
from ...model.json_values import to_json
from ...model.schema import Shapes, is_storable_text
from ..files.file_ref import FileRef, unique_name
from ..files.store import CorpusFiles
from .code_settings import code_conflict

MAX_NAME_LENGTH = 512
# A setting that a dataset has while an overwrite is unfinished. Its value describes the episodes of both kinds.
UNFINISHED = "unfinished_overwrite"
_EDITED = "edited_metadata:"  # With a key, it names a setting whose value is null, which no job must repeat.


@dataclass(frozen=True)
class DatasetRecord:
    """What a dataset is. It lies in a file of its own, as it may be large and rarely changes."""

    metadata: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # What a job must repeat to add to the dataset.
    shapes: Shapes = field(default_factory=dict)  # Of observations and actions.

    @property
    def edited_metadata(self) -> dict[str, Any]:
        """The metadata that was set by hand, with None for a key that was removed."""
        keys = [name.removeprefix(_EDITED) for name in self.settings if name.startswith(_EDITED)]
        return {key: self.metadata.get(key) for key in keys}

    def edited(self, changes: Mapping[str, Any]) -> DatasetRecord:
        """The record with metadata that is set by hand. None removes a key."""
        merged = {**self.metadata, **changes}
        metadata = {key: value for key, value in merged.items() if value is not None or key not in changes}
        return replace(self, metadata=metadata, settings=self.settings | {_EDITED + key: None for key in changes})

    def write(self, store: CorpusFiles) -> FileRef:
        return store.write(f"index/records/{unique_name()}.json", to_json(vars(self)).encode())


@dataclass(frozen=True)
class DatasetEntry:
    """A dataset's row in the index."""

    id: int  # Never changes, and gives the dataset's place in the order.
    name: str
    source: str | None
    file: FileRef

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> DatasetEntry:
        return cls(row["id"], row["name"], row["source"], FileRef(row["path"], row["size"], row["checksum"]))

    def to_row(self) -> dict[str, Any]:
        return {"id": self.id, "name": self.name, "source": self.source, **asdict(self.file)}

    def record(self, store: CorpusFiles) -> DatasetRecord:
        return DatasetRecord(**json.loads(store.cached(self.file.path, lambda: store.read(self.file), len)))


def is_valid_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and is_storable_text(name)


def check_dataset_name(name: str) -> str:
    if not is_valid_name(name):
        raise UsageError(f"A dataset's name must be 1 to {MAX_NAME_LENGTH} characters of text; found {name!r:.80}.")
    return name


def settings_conflict(name: str, stored: Mapping[str, Any], asked: Mapping[str, Any]) -> ConflictError | None:
    differences = [
        f"  {key}: stored {to_json(stored.get(key))}, now {to_json(asked.get(key))}\n"
        for key in sorted({*stored, *asked} - {UNFINISHED})
        if to_json(stored.get(key), sort_keys=True) != to_json(asked.get(key), sort_keys=True)
    ]
    if not differences:
        return code_conflict(name, stored, asked)
    if UNFINISHED in stored:
        differences.append("An overwrite to the stored settings is unfinished, so some episodes still predate them.\n")
    return ConflictError(
        f"Dataset {name!r} was made with other settings:\n{''.join(differences)}"
        "Nothing was changed. Repeat the stored settings, choose another --name, or replace it with --overwrite."
    )
