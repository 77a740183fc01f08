"""Dropping columns from the episodes of a dataset, and giving up overlays that are damaged."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from ..corpus.commits.draft import Draft
from ..corpus.index.datasets import DatasetEntry
from ..corpus.index.index import Index
from ..corpus.index.overlays import overlays_of, shards_text
from ..corpus.index.provenance import Provenance, Row
from ..corpus.index.schemas import EPISODES, live
from ..corpus.reading.locator import column_lengths
from ..corpus.shards.description import Shard
from ..corpus.writing.edits import unchanged
from ..errors import NotFoundError, UsageError
from ..model.patterns import matches
from .changes import ColumnEdit, ColumnWriter, apply_changes, plain_rows


@dataclass(frozen=True)
class _PreparedDrop:
    rows: pa.Table  # As they were read.
    changes: list[ColumnEdit]
    shards: list[Shard]


class ColumnDrop:
    """The removal of columns from the episodes that a dataset has now. It can be applied to a later draft too."""

    def __init__(self, index: Index, dataset: DatasetEntry, patterns: Sequence[str], revision: int) -> None:
        self._dataset, self._revision = dataset, revision
        self._names = matching_columns(index, {dataset.id}, patterns)
        rows = index.table(EPISODES).concat([live(part) for part in index.ledger(dataset.id)])
        has_any = [not self._names.isdisjoint(column_lengths(index, row)) for row in plain_rows(rows)]
        self._written = self._write(index, rows.filter(pa.array(has_any, pa.bool_())))

    def apply(self, draft: Draft) -> None:
        rows = unchanged(draft, self._written.rows)
        if not shards_text(rows).equals(shards_text(self._written.rows)):  # `optimize` has moved some.
            self._written = self._write(draft, rows)
        apply_changes(draft, rows, self._written.changes, self._written.shards, self._revision)
        dataset = draft.still_there(self._dataset)
        record = dataset.record(draft.store)
        shapes = {name: shape for name, shape in record.shapes.items() if name not in self._names}
        draft.put_datasets([draft.with_record(dataset, replace(record, shapes=shapes))])
        if len(rows):
            draft.counts["columns_dropped"] += len(self._names)

    def _write(self, index: Index, rows: pa.Table) -> _PreparedDrop:
        with ColumnWriter(index) as writer:
            changes = [self._change(index, writer, row) for row in plain_rows(rows)]
            return _PreparedDrop(rows, changes, writer.finish())

    def _change(self, index: Index, writer: ColumnWriter, row: Row) -> ColumnEdit:
        columns = column_lengths(index, row).keys()
        if columns <= self._names:
            raise UsageError(
                f"Episode {self._dataset.name + '/' + row['key']!r} would be left without any column. Nothing was "
                "changed. Name fewer columns, or use `delete` or `remove`."
            )
        removed, provenance = self._names & columns, Provenance.of(row)
        change = writer.change(row, removed)
        change.alters_source_columns = not removed <= provenance.added_columns
        for name, done in provenance.annotations.items():
            left = [column for column in done["columns"] if column not in removed]
            if left:
                change.annotations[name] = {**done, "columns": left}
            elif done["columns"]:
                change.annotations[name] = None
        return change


def matching_columns(index: Index, datasets: Collection[int], patterns: Sequence[str]) -> set[str]:
    """The columns that patterns name in the shards of these datasets. A pattern that names none is refused."""
    stored: dict[str, object] = {}
    for row in index.shard_rows():
        if row["dataset"] in datasets:
            stored |= Shard.from_row(row).columns
    found = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise UsageError(f"Expected names of columns, found {pattern!r:.80}.")
        matched = {name for name in stored if matches(name, pattern)}
        if not matched:
            raise NotFoundError(
                f"No selected episode of {index.store.root} has a column {pattern!r}. "
                f"They have {', '.join(stored) or 'none'}."
            )
        found |= matched
    return found


def give_up_overlays(draft: Draft, shards: Collection[str]) -> int:
    """Take the overlays in these shards from their episodes, so that `annotate` does them again. Returns how many."""
    table, ids = draft.table(EPISODES), pa.array(list(shards), pa.string())
    hit = []
    for part in table.scan():
        overlays = overlays_of(part)
        hit.append(part.take(overlays["row"].filter(pc.is_in(overlays["shard"], ids)).unique()))
    rows = table.concat(hit)
    if not len(rows):
        return 0
    changes = []
    for row in plain_rows(rows):
        names = [overlay["name"] for overlay in row["overlays"] if overlay["shard"] in shards]
        change = ColumnEdit(overlays=dict.fromkeys(names))
        for name, done in Provenance.of(row).annotations.items():
            if name in names:  # Its columns stay its own, since an earlier version's may have been folded in.
                change.annotations[name] = {"version": "", "columns": done["columns"]}
        changes.append(change)
    apply_changes(draft, rows, changes, [], draft.time)
    return len(rows)
