"""Assigning to the steps of episodes, and writing changed episodes into new shards."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import EpisodeError, NotFoundError, UsageError
from ...model.columns import Array, Column, LazyColumn, Values, as_column
from ...model.episode import EpisodeData, exact_array
from ...model.schema import TEXT, ColumnType
from ..commits.draft import Draft
from ..index.index import Index
from ..index.provenance import Provenance
from ..index.schemas import EPISODES, with_values
from ..reading.flat_index import FlatIndex, StepIndex
from ..reading.locator import stored_data
from ..reading.selection import Selection
from ..shards.description import Shard
from ..shards.layout import Layout
from .batch import BatchWriter
from .edits import unchanged

_SUMMARIES: dict[str, Callable[[EpisodeData], float | bool | None]] = {
    "total_reward": EpisodeData.total_reward,
    "success": EpisodeData.is_success,
    "complete": EpisodeData.is_complete,
}


@dataclass(frozen=True)
class EpisodeRewrite:
    """Ledger rows as they were seen, and the stored episodes that are to take their place."""

    seen: pa.Table
    rows: pa.Table
    shards: list[Shard]


def assign(index: Index, steps: StepIndex, columns: Mapping[str, Any]) -> EpisodeRewrite:
    """Each column's values are broadcast to the steps, as NumPy would."""
    selection = Selection.all(index)
    flat = FlatIndex.of(selection)
    numbers = flat.numbers(steps)
    touched = list(flat.by_episode(numbers))
    seen = selection.take(np.array([place for place, _, _ in touched], int)).rows()
    given = {name: exact_array(name, values) for name, values in columns.items()}

    def episodes() -> Iterator[tuple[EpisodeData, dict[str, Any], str | None]]:
        for row, (_, rows, positions) in zip(seen.to_pylist(), touched, strict=True):
            old, metadata = stored_data(index, row)
            new = replace(old, columns=dict(old.columns))
            for name, values in given.items():
                if name not in old.columns:
                    raise NotFoundError(f"Episode {old.key!r} has no column {name!r}. It has {', '.join(old.columns)}.")
                column = as_column(old.columns[name])
                new.columns[name] = _patched(column, rows, _fitted(name, values, column.type, numbers.shape, positions))
            for name, summary in _SUMMARIES.items():  # A label stays unless the steps now say otherwise.
                value = summary(new)
                if value != summary(old):
                    row[name] = value
            yield new, row, metadata

    return write_episodes(index, seen, episodes())


def _fitted(name: str, values: Array, type: ColumnType, shape: tuple[int, ...], positions: Array) -> Array:
    """The rows at `positions` of the values, once those are broadcast. Only a float's precision may be lost."""
    if type.shape is None:
        raise UsageError(f"{name!r} varies in shape from step to step, so it cannot be assigned to.")
    try:
        spread = np.broadcast_to(values, (*shape, *type.shape))
    except ValueError:
        raise EpisodeError(
            f"Expected values for {name!r} that broadcast to {(*shape, *type.shape)}; found shape {values.shape}."
        ) from None
    rows = spread[None]
    if shape:
        rows = spread[np.unravel_index(positions, shape)]
    kind, wanted = rows.dtype.kind, type.numpy_dtype.kind
    if kind in "biuf" and wanted in "biufc":
        with np.errstate(all="ignore"):
            cast = rows.astype(type.numpy_dtype)
        if wanted in "fc":
            fits = np.isfinite(cast) == np.isfinite(rows)
        else:
            fits = cast == rows
        if fits.all():
            return cast
    elif kind == wanted or (kind, wanted) == ("S", "O"):
        return rows.astype(type.numpy_dtype)
    raise EpisodeError(f"{name!r} is {type}, which cannot hold these {rows.dtype} values. Cast them first.")


def _patched(column: Column, rows: Array, values: Array) -> Column:
    """The column with these values in these rows. It is not encoded, so pictures read back as they were assigned."""

    def read(start: int, stop: int) -> Values:
        block: Any = column.read(start, stop)
        dtype = block.dtype
        if column.type.dtype == TEXT:
            dtype = np.result_type(block, values)  # Wide enough for the new text.
        block = block.astype(dtype)
        inside = (start <= rows) & (rows < stop)
        block[rows[inside] - start] = values[inside]
        patched: Array = block
        return patched

    return LazyColumn(column.type, len(column), read, gaps=column.gaps)


def write_episodes(
    index: Index, seen: pa.Table, episodes: Iterable[tuple[EpisodeData, dict[str, Any], str | None]]
) -> EpisodeRewrite:
    """Store episodes, each with its ledger row and its large metadata."""
    layout = Layout.of(index.snapshot)
    writers: dict[int, BatchWriter] = {}
    try:
        for episode, row, metadata in episodes:
            if row["dataset"] not in writers:
                shapes = index.datasets[row["dataset"]].record(index.store).shapes
                writers[row["dataset"]] = BatchWriter(index.store, layout, shapes)
            writers[row["dataset"]].put(episode, row, metadata)
        batches = [writer.finish() for writer in writers.values()]
    finally:
        for writer in writers.values():
            writer.discard()
    rows = index.table(EPISODES).concat([batch.rows for batch in batches])
    return EpisodeRewrite(seen, rows, [shard for batch in batches for shard in batch.shards])


def apply_assigned(draft: Draft, rewrite: EpisodeRewrite, columns: Collection[str], revision: int) -> None:
    old = unchanged(draft, rewrite.rows)
    reasons = []
    returns = rewrite.rows["total_reward"].to_pylist()
    for row, total_reward in zip(old.drop_columns("added_at").to_pylist(), returns, strict=True):
        provenance = replace(Provenance.of(row), steps=True).with_stale_columns(columns)
        if total_reward != row["total_reward"]:
            provenance = provenance.noting_first(row)
        reasons.append(provenance.to_reason(revision))
    new = with_values(
        rewrite.rows, position=old["position"], edited=True, revision=revision, reason=pa.array(reasons, pa.string())
    )
    draft.replace_episodes(old, new, rewrite.shards)
    draft.counts["assigned"] += len(new)
