"""Changes to which columns an episode has: writing what they need, and committing them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from ..corpus.commits.draft import Draft
from ..corpus.index.index import Index
from ..corpus.index.provenance import Annotation, Provenance, Row
from ..corpus.index.schemas import EPISODES, qualified_keys, with_values
from ..corpus.reading.locator import open_slot, stored_data
from ..corpus.shards.description import Shard
from ..corpus.shards.layout import Layout
from ..corpus.writing.batch import BatchWriter
from ..corpus.writing.edits import merged_within_limit
from ..model.columns import ColumnLike, as_column
from ..model.episode import EpisodeData
from ..model.schema import Shapes, merge_shapes, shapes_of

_PLACE = ("shard", "slot", "bytes")


@dataclass
class ColumnEdit:
    """What becomes of one episode. A place is a `shard`, a `slot` and its `bytes`."""

    own_place: Row | None = None  # If the episode was written anew, with all its columns.
    overlays: dict[str, Row | None] = field(default_factory=dict)  # By name, a new place, or None to remove it.
    newest: str | None = None  # The overlay that goes last, so that its columns win.
    annotations: dict[str, Annotation | None] = field(default_factory=dict)  # None forgets that one was done.
    labels: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    summaries: dict[str, Any] = field(default_factory=dict)  # Index columns that follow from the steps.
    alters_source_columns: bool = False
    removes_columns: bool = False  # Then it holds only for as long as the episode stays in the same shards.


class ColumnWriter:
    """Writes the shards for changes. The places in those changes are filled in by `finish`."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._writers: dict[tuple[int, bool], BatchWriter] = {}  # By dataset, and whether it writes overlays.
        self._stated_shapes: dict[int, Shapes] = {}  # By dataset.
        self._places: list[dict[str, Any]] = []

    def change(
        self, row: Row, removed: Collection[str], name: str = "", added: dict[str, ColumnLike] | None = None
    ) -> ColumnEdit:
        """Remove columns from an episode, and make those that are `added` its overlay of this `name`.

        Its own shard is copied only if that holds a column to remove.
        """
        added = added or {}
        self._check_shapes(row, added)
        change = ColumnEdit(removes_columns=bool(removed))
        if "reward" in added or "reward" in removed:
            change.summaries["total_reward"] = EpisodeData(row["key"], added, row["num_steps"]).total_reward()
        if removed and any(column in removed for column in self._columns_at(row)):
            episode, metadata = stored_data(self._index, row)
            episode = episode.without(removed)
            episode.columns |= added
            change.own_place = self._put(row, episode.columns, metadata, is_overlay=False)
            return change
        for overlay in row["overlays"] or ():
            columns = self._columns_at(overlay)
            kept = {key: column for key, column in columns.items() if key not in removed}
            if overlay["name"] == name:
                added = kept | added
                change.overlays[name] = None
            elif not kept:
                change.overlays[overlay["name"]] = None
            elif len(kept) < len(columns):
                change.overlays[overlay["name"]] = self._put(row, kept, None, is_overlay=True)
        if added:
            change.overlays[name] = self._put(row, added, None, is_overlay=True)
            change.newest = name
        return change

    def _shapes(self, dataset: int) -> Shapes:
        if dataset not in self._stated_shapes:
            self._stated_shapes[dataset] = self._index.datasets[dataset].record(self._index.store).shapes
        return self._stated_shapes[dataset]

    def _check_shapes(self, row: Row, added: dict[str, ColumnLike]) -> None:
        """No later job could write an episode again whose observations or actions do not fit its dataset."""
        stated = self._shapes(row["dataset"])
        types = {name: as_column(column).type for name, column in added.items() if name in stated and len(column)}
        advice = "Give the new column another name, or change its shape with `convert --transform`."
        merge_shapes(stated, shapes_of(types), advice)

    def _columns_at(self, place: Row) -> dict[str, ColumnLike]:
        reader, slot = open_slot(self._index, place)
        return reader.data(slot)[0].columns

    def _put(self, row: Row, columns: dict[str, ColumnLike], metadata: str | None, *, is_overlay: bool) -> Row:
        kind = row["dataset"], is_overlay
        if kind not in self._writers:
            any_shape: Shapes = dict.fromkeys([*self._shapes(row["dataset"]), *columns])
            self._writers[kind] = BatchWriter(self._index.store, Layout.of(self._index.snapshot), any_shape)
        episode = EpisodeData(row["key"], columns, row["num_steps"])
        self._writers[kind].put(episode, {"key": row["key"], "position": len(self._places)}, metadata)
        self._places.append({})
        return self._places[-1]

    def finish(self) -> list[Shard]:
        shards = []
        for writer in self._writers.values():
            batch = writer.finish()
            shards += batch.shards
            for place in batch.rows.select(["position", *_PLACE]).to_pylist():
                self._places[place.pop("position")].update(place)
        return shards

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for writer in self._writers.values():
            writer.discard()


def present_rows(draft: Draft, seen: pa.Table) -> pa.Table:
    """The draft's row for each of these, or nulls where it has none."""
    found = draft.rows_like(seen)
    return found.take(pc.index_in(qualified_keys(seen), qualified_keys(found).combine_chunks()))


def plain_rows(rows: pa.Table) -> list[dict[str, Any]]:
    """Ledger rows as dicts, with `added_at` as a number, which is far quicker to convert."""
    times = rows["added_at"].cast(pa.int64())
    plain: list[dict[str, Any]] = rows.drop_columns("added_at").append_column("added_at", times).to_pylist()
    return plain


def apply_changes(
    draft: Draft, rows: pa.Table, changes: Sequence[ColumnEdit], shards: Sequence[Shard], revision: int
) -> None:
    """Make one change to each of the draft's `rows`."""
    changed = [_changed(row, change) for row, change in zip(plain_rows(rows), changes, strict=True)]
    records = [row | {"reason": provenance.to_reason(revision)} for row, provenance in changed]
    draft.replace_episodes(rows, with_values(EPISODES.rows(records), revision=revision), shards)


def _changed(row: dict[str, Any], change: ColumnEdit) -> tuple[dict[str, Any], Provenance]:
    before = Provenance.of(row)
    if change.summaries:
        before = before.noting_first(row).with_stale_columns()
    labels = {name: value for name, value in change.labels.items() if value != row[name]}
    new = row | labels | change.summaries | _places_after(row, change)
    keys: Collection[str] = ()
    if change.metadata:
        metadata = merged_within_limit(row, change.metadata)
        if any(value != row[name] for name, value in metadata.items()):
            new |= metadata
            keys = change.metadata
    if labels or keys or change.alters_source_columns:
        new["edited"] = True
    return new, replace(
        before.labelled(labels, keys),
        steps=before.steps or change.alters_source_columns,
        annotations={name: done for name, done in {**before.annotations, **change.annotations}.items() if done},
    )


def _places_after(row: Row, change: ColumnEdit) -> dict[str, Any]:
    if change.own_place:
        return {**change.own_place, "overlays": None}
    overlays = {overlay["name"]: overlay for overlay in row["overlays"] or ()}
    own_bytes = row["bytes"] - sum(overlay["bytes"] for overlay in overlays.values())
    for name, place in change.overlays.items():
        if place is None:
            overlays.pop(name, None)
        else:
            overlays[name] = {"name": name, **place}
    if change.newest in overlays:
        overlays[change.newest] = overlays.pop(change.newest)
    total = own_bytes + sum(overlay["bytes"] for overlay in overlays.values())
    return {"overlays": list(overlays.values()) or None, "bytes": total}
