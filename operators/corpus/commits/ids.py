"""Keeping ids apart. Both a dataset's name and a key may hold slashes, so `a/b` + `c` and `a` + `b/c` make one id."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import ConflictError
from ..index.datasets import DatasetEntry
from ..index.index import Index
from ..index.schemas import EPISODES, live
from .draft import Draft


def refuse_shared(draft: Draft) -> None:
    """Refuse a draft that gives two live episodes one id. Those that already shared one may stay."""
    if draft.snapshot.tables == draft.before.snapshot.tables:  # As for a tag, which then reads no index file.
        return
    before = draft.before
    for outer, inner in draft.nested_datasets():
        prefix = inner.name[len(outer.name) + 1 :] + "/"
        was_nested = all(_is_in(before, entry) for entry in (outer, inner))
        for keys in _keys_to_check(draft, outer, inner, prefix, only_new=was_nested):
            shared = _shared(draft, outer, inner, prefix, keys)
            if shared and was_nested:
                shared -= _shared(before, outer, inner, prefix, keys)
            if shared:
                key = min(shared)
                raise ConflictError(
                    f"Two episodes of {draft.store.root} would have the id {f'{inner.name}/{key}'!r}: {key!r} of "
                    f"dataset {inner.name!r}, and {prefix + key!r} of dataset {outer.name!r}. This was not committed. "
                    "Give one of the datasets another name."
                )


def refuse_taken(index: Index, dataset: str, key: str) -> None:
    """Refuse one episode before it is stored, so that it does not hold up the commit of others."""
    id = f"{dataset}/{key}"
    for other, its_key in index.meanings_of(id):
        if other.name != dataset and len(live(index.find(other.id, [its_key]))):
            raise ConflictError(
                f"Episode {key!r} was not added to {dataset!r}: an episode of dataset {other.name!r} has the id "
                f"{id!r} already. Choose another key, or give one of the datasets another name."
            )


def _is_in(index: Index, entry: DatasetEntry) -> bool:
    return entry.id in index.datasets and index.datasets[entry.id].name == entry.name


def _keys_to_check(
    draft: Draft, outer: DatasetEntry, inner: DatasetEntry, prefix: str, *, only_new: bool
) -> Iterator[list[str]]:
    """Keys as the inner dataset has them, a part of the index at a time."""
    table = draft.table(EPISODES)
    old = set()
    if only_new:
        old = {part.file.path for part in draft.before.table(EPISODES).parts}
    for dataset, start in ((outer.id, prefix), (inner.id, "")):
        for part in table.parts_with(dataset):
            if part.file.path not in old:
                rows = live(table.load(part))
                keys = rows["key"].filter(
                    pc.and_(pc.equal(rows["dataset"], dataset), pc.starts_with(rows["key"], start))
                )
                yield [key[len(start) :] for key in keys.to_pylist()]


def _shared(index: Index, outer: DatasetEntry, inner: DatasetEntry, prefix: str, keys: list[str]) -> set[str]:
    in_outer: pa.Table = live(index.find(outer.id, [prefix + key for key in keys]))
    in_both = live(index.find(inner.id, [key[len(prefix) :] for key in in_outer["key"].to_pylist()]))
    return set(in_both["key"].to_pylist())
