"""Rechunking a store where it is: each array is staged inside its own folder, checked, then swapped."""

from __future__ import annotations

import re
from functools import partial

from ...operators.containers.documents import read_object
from ...operators.containers.zarr.array import Document
from ...operators.containers.zarr.store import ZarrStore
from ...operators.errors import ConflictError, UsageError
from ...operators.model.json_values import to_json
from ...operators.rechunk import swap
from ...operators.rechunk.files import WORK, Sizes, list_folder, remove_files
from ...operators.rechunk.tree import Tree, name_of_document
from ...operators.storage import Location
from ..runtime import Runtime
from .batches import ArrayRewrite, run_all
from .plan import REMAINING, REWRITTEN, UNMEASURED, ArrayPlan, chunk_files


def check_changeable(store: ZarrStore) -> None:
    if not store.info.is_folder:
        raise UsageError(f"{store.location} is a zip, which cannot be changed in place. Give a destination.")
    place = store.location
    shard = re.fullmatch(r"(.+)/shards/[^/]+/arrays\.zarr(/.*)?", place.path)
    if shard and place.with_path(f"{shard[1]}/manifest").exists():
        raise UsageError(f"{store.location} is part of a corpus, whose files never change. Use `rollmill optimize`.")


def finish_swaps(tree: Tree) -> list[str]:
    """The arrays whose interrupted swap was finished now."""
    paths = sorted(tree.unfinished | {path for path, document in tree.arrays.items() if swap.is_locked(document)})
    return [path for path in paths if swap.recover(tree.store.location / path, tree.arrays[path])]


def run(runtime: Runtime, tree: Tree, plans: list[ArrayPlan]) -> None:
    rewrites = []
    for plan in plans:
        folder = tree.store.location / plan.path
        plan.keep_choice(tree.store.location)  # First, so that a run that is resumed makes the same chunks.
        if plan.outcome != REMAINING:
            if plan.path in tree.unfinished or folder.is_local:  # On a disk, empty folders may be left.
                (folder / WORK).remove_tree()
            continue
        if plan.why == UNMEASURED:
            continue
        identity = plan.identity
        if plan.path in tree.unfinished:
            left = list_folder(folder / WORK, follow_links=False)
            remove_files(folder / WORK, [key for key in left if not key.startswith(f"{identity}/")])
        staged = f"{WORK}/{identity}/chunks"
        then = partial(_swap, folder, plan, staged)
        # A worker that was given up may still run during the swap, and take new chunks for old ones.
        confirm = partial(_check_document, folder, plan.document)
        rewrites.append(ArrayRewrite(tree.store, plan, folder / staged, folder / WORK / identity, True, then, confirm))
    if rewrites:
        runtime.require(writes=[tree.store.location])
    run_all(runtime, rewrites)


def _swap(folder: Location, plan: ArrayPlan, staged: str, sizes: Sizes) -> None:
    assert plan.old
    _check_document(folder, plan.document)
    if chunk_files(plan.old, list_folder(folder)) != plan.chunk_files:
        raise _changed(folder)
    swap.swap(folder, plan.document, plan.document | plan.changes, staged, sizes)
    plan.outcome, plan.new_bytes = REWRITTEN, sum(sizes.values())


def _check_document(folder: Location, planned: Document) -> None:
    if to_json(read_object(folder / name_of_document(planned))) != to_json(planned):
        raise _changed(folder)


def _changed(folder: Location) -> ConflictError:
    return ConflictError(
        f"Another program changed {folder} while it was being rechunked, so it keeps its old chunks. "
        "Run again while nothing else uses the store."
    )
