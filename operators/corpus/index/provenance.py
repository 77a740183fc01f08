"""What a live episode owes to people rather than to its source, and what its source lacked.

It is kept as JSON in the row's `reason`, for which a live row has no other use.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NotRequired, TypeAlias, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...model.json_values import to_json
from ...model.step_runs import StepRuns
from ..files.file_ref import checksum
from .schemas import EPISODES, LIVE, with_values

Row: TypeAlias = Mapping[str, Any]  # Of the ledger.

_LABELS = ("instruction", "success", "splits")
ACCOUNT_COLUMNS = ("state", "reason", "revision", "edited", "metadata", *_LABELS)  # That `Provenance.of` reads.
_SUMMARY = ("num_steps", "seed", "total_reward")  # What tells a deleted episode when its source is read again.
_REVISION = r'.,"revision":(?P<revision>[0-9]+)}$'  # The end of an account that `to_reason` wrote.
_MOST_SPANS = 200  # With more, the account says only that the steps were changed.


class Annotation(TypedDict):
    """What one function has done to an episode."""

    version: str
    columns: list[str]  # Those that it added, whether they still lie in an overlay or not.
    stale: NotRequired[bool]  # The steps have changed since those were computed.


@dataclass(frozen=True)
class Provenance:
    labels: list[str] = field(default_factory=list)  # The index columns that were set by hand.
    metadata: list[str] = field(default_factory=list)  # The keys that were set or removed by hand.
    steps: bool = False  # Its steps were, or may have been, changed in the corpus.
    absent: list[str] = field(default_factory=list)  # Short checksums of the names of the parts that were not there.
    annotations: dict[str, Annotation] = field(default_factory=dict)  # By name.
    kept: list[list[int]] = field(default_factory=list)  # After trims, the spans that it has of the steps first stored.
    first: list[Any] = field(default_factory=list)  # Before them or a new reward, its values of `_SUMMARY`.
    idle: list[str] = field(default_factory=list)  # The digests of the idle rules that have trimmed it.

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
        lasting = {name: value for name, value in noted.items() if name not in ("labels", "metadata", "steps")}
        return cls(labels, keys, row["state"] == LIVE, **lasting)

    @property
    def has_step_edits(self) -> bool:
        return self.steps or bool(self.kept)

    def labelled(self, labels: Iterable[str], metadata: Iterable[str]) -> Provenance:
        return replace(self, labels=sorted({*self.labels, *labels}), metadata=sorted({*self.metadata, *metadata}))

    def noting_first(self, row: Row) -> Provenance:
        """The account before a change to the row's length or return."""
        return replace(self, first=self.first or [row[name] for name in _SUMMARY])

    def with_stale_columns(self, assigned: Collection[str] = ()) -> Provenance:
        """The account after a change to the steps. Added columns that were `assigned` to are as someone wants them."""
        annotations = dict(self.annotations)
        for name, done in self.annotations.items():
            if done["columns"] and set(done["columns"]).isdisjoint(assigned):
                annotations[name] = {**done, "stale": True}
        return replace(self, annotations=annotations)

    def taking(self, runs: StepRuns, row: Row) -> Provenance:
        """The account of an episode that is made of these steps of the row's."""
        if self.kept:
            runs = StepRuns.of(self.kept).then(runs)
        first = self.noting_first(row).first
        has_unlisted_trims = not self.kept and first[0] != row["num_steps"]
        if len(runs.spans) > _MOST_SPANS or has_unlisted_trims:
            return replace(self, steps=True, kept=[], first=first)
        return replace(self, kept=[list(span) for span in runs.spans], first=first)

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
        return replace(before.labelled(labels, metadata), steps=before.steps or steps).to_reason(revision)

    if not len(old):
        return new
    # Rows with one history get one reason. An edit that left no account is told by the row's own labels.
    revisions = old["revision"].cast(pa.string()).fill_null("null")
    is_accounted = pc.equal(pc.extract_regex(old["reason"], _REVISION).combine_chunks().field(0), revisions)
    is_plain = pc.and_(old["reason"].is_null(), pc.invert(old["edited"].fill_null(False)))
    histories = pc.if_else(pc.or_(is_plain, is_accounted.fill_null(False)), old["reason"].fill_null(""), None)
    codes = histories.combine_chunks().dictionary_encode().indices.fill_null(-1).to_numpy()
    codes = np.where(codes < 0, -1 - np.arange(len(old)), codes)
    _, samples, places = np.unique(codes, return_index=True, return_inverse=True)
    described = old.select(ACCOUNT_COLUMNS).take(samples)
    later = [reason_after(Provenance.of(row)) for rows in described.to_batches(4096) for row in rows.to_pylist()]
    reasons = pa.array(later, pa.string()).take(places)
    return with_values(new, edited=True, revision=revision, reason=reasons)


def as_first_stored(rows: pa.Table) -> pa.Table:
    """Live rows that are about to leave, with the summary that they had before any trim or new reward."""
    is_trimmed = pc.match_substring(rows["reason"], '"first":').fill_null(False).combine_chunks()
    if not pc.any(is_trimmed).as_py():
        return rows
    trimmed = rows.filter(is_trimmed).to_pylist()
    firsts = [Provenance.of(row).noting_first(row).first for row in trimmed]
    for name, values in zip(_SUMMARY, zip(*firsts, strict=True), strict=True):
        column = rows[name].combine_chunks()
        rows = with_values(rows, **{name: pc.replace_with_mask(column, is_trimmed, pa.array(values, column.type))})
    return rows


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
