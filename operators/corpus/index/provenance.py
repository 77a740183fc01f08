"""What a live episode owes to people rather than to its source, and what its source lacked.

It is kept as JSON in the row's `reason`, for which a live row has no other use.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypedDict

import pyarrow as pa
import pyarrow.compute as pc

from ...model.json_values import to_json
from ..files.file_ref import checksum
from .schemas import EPISODES, LIVE, with_values

Row: TypeAlias = Mapping[str, Any]  # Of the ledger.

_LABELS = ("instruction", "success", "splits")


class Annotation(TypedDict):
    """What one function has done to an episode."""

    version: str
    columns: list[str]  # Those that it added, whether they still lie in an overlay or not.


@dataclass(frozen=True)
class Provenance:
    labels: list[str] = field(default_factory=list)  # The index columns that were set by hand.
    metadata: list[str] = field(default_factory=list)  # The keys that were set or removed by hand.
    steps: bool = False  # Its steps were, or may have been, changed in the corpus.
    absent: list[str] = field(default_factory=list)  # Short checksums of the names of the parts that were not there.
    annotations: dict[str, Annotation] = field(default_factory=dict)  # By name.

    @classmethod
    def of(cls, row: Row) -> Provenance:
        """An edit that left no account of itself may have changed anything that the row holds."""
        noted = {}
        if row["state"] == LIVE and row["reason"]:
            noted = json.loads(row["reason"])
        if noted.pop("revision", None) == row["revision"] and (noted or not row["edited"]):
            return cls(**noted)
        labels = [name for name in _LABELS if row[name] is not None]
        keys = list(json.loads(row["metadata"] or "{}"))
        return cls(labels, keys, row["state"] == LIVE, noted.get("absent", []), noted.get("annotations", {}))

    @property
    def added_columns(self) -> set[str]:
        """The columns that annotations gave it, and its source did not."""
        return {name for annotation in self.annotations.values() for name in annotation["columns"]}

    @property
    def has_labels(self) -> bool:
        return bool(self.labels or self.metadata)

    def lacking(self, parts: Iterable[str]) -> Provenance:
        return replace(self, absent=sorted({checksum(ascii(part).encode())[:8] for part in parts}))

    def to_reason(self, revision: int | None) -> str | None:
        facts = {name: value for name, value in vars(self).items() if value}
        if not facts and revision is None:
            return None
        return to_json(facts | {"revision": revision})


def as_edited(
    new: pa.Table,
    old: pa.Table,
    revision: int,
    *,
    labels: Iterable[str] = (),
    metadata: Iterable[str] = (),
    steps: bool = False,
) -> pa.Table:
    """The `new` rows, marked with this edit and with those that the `old` ones, in the same order, have had."""

    def reason_after(before: Provenance) -> str | None:
        names, keys = sorted({*before.labels, *labels}), sorted({*before.metadata, *metadata})
        return replace(before, labels=names, metadata=keys, steps=before.steps or steps).to_reason(revision)

    has_history = pc.or_(old["edited"].fill_null(False), old["reason"].is_valid()).combine_chunks()
    described = old.select(["state", "reason", "revision", "edited", "metadata", *_LABELS]).filter(has_history)
    later = [reason_after(Provenance.of(row)) for rows in described.to_batches(4096) for row in rows.to_pylist()]
    first = pa.repeat(pa.scalar(reason_after(Provenance()), pa.string()), len(old))
    reasons = pc.replace_with_mask(first, has_history, pa.array(later, pa.string()))
    return with_values(new, edited=True, revision=revision, reason=reasons)


def labels_to_keep(rows: pa.Table) -> dict[str, pa.Array]:
    """The label columns of episodes that are lost, with only what was set by hand. It waits there for their return."""
    kept = []
    for row in rows.drop_columns("added_at").to_pylist():
        provenance = Provenance.of(row)
        metadata = {k: v for k, v in json.loads(row["metadata"] or "{}").items() if k in provenance.metadata}
        kept.append({name: row[name] for name in provenance.labels} | {"metadata": to_json(metadata)})
    table = EPISODES.rows(kept)
    return {name: table[name] for name in (*_LABELS, "metadata")}


def merged_metadata(row: Row, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A row's two metadata columns after these changes, in which None removes a key."""
    merged = json.loads(row["metadata"] or "{}") | changes
    kept = {key: value for key, value in merged.items() if value is not None or key not in changes}
    text = None
    if kept:
        text = to_json(kept)
    return {"metadata": text, "shard_metadata": [k for k in row["shard_metadata"] or () if k not in changes] or None}


def with_labels_of(old: Row, new: Row, revision: int) -> Row:
    """The row of an episode's replacement, with the labels that were set by hand, and with splits if it has none."""
    before = Provenance.of(old)
    labels = set(before.labels)
    if old["splits"] and new["splits"] is None:
        labels.add("splits")
    if not labels and not before.metadata:
        return new
    stored = json.loads(old["metadata"] or "{}")
    reason = replace(Provenance.of(new), labels=sorted(labels), metadata=before.metadata).to_reason(revision)
    return {
        **new,
        **{name: old[name] for name in labels},
        **merged_metadata(new, {key: stored.get(key) for key in before.metadata}),
        "edited": True,
        "revision": revision,
        "reason": reason,
    }
