from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ...operators.containers.zarr.store import ZarrStore
from ...operators.errors import RollmillError, UsageError
from ...operators.options import PerColumn, Place, StorageOptions
from ...operators.rechunk.rules import Rules
from ...operators.rechunk.tree import Tree
from ...operators.storage import Location
from ..runtime import RunOptions, Runtime, status_of
from . import in_place
from .destination import RechunkDestination
from .plan import IN_SHAPE, LEFT, REMAINING, REWRITTEN, SKIPPED, plan_array


def rechunk(
    source: Place,
    dest: Place | None = None,
    *,
    arrays: str | Sequence[str] | None = None,
    chunk_size: PerColumn | None = None,
    chunks: PerColumn | None = None,
    chunk_length: PerColumn | None = None,
    max_chunk_length: PerColumn | None = None,
    compression: PerColumn | None = None,
    check: bool = False,
    overwrite: bool = False,
    source_options: StorageOptions | None = None,
    storage_options: StorageOptions | None = None,
    dry_run: bool = False,
    time_limit: float | str | None = None,
    address: str | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Give the arrays of a Zarr store new chunks or a new compressor, in place unless there is a destination.

    `storage_options` are for the store that is written. Running it again finishes an interrupted job.
    """
    rules = Rules.parse(
        arrays,
        chunk_size=chunk_size,
        chunks=chunks,
        chunk_length=chunk_length,
        max_chunk_length=max_chunk_length,
        compression=compression,
    )
    if dest is None and overwrite:
        raise UsageError("--overwrite replaces a destination, and none was given.")
    if dest is None:
        source_options = source_options or storage_options
    location = Location.parse(source, source_options)
    with (
        Runtime(
            "rechunk", RunOptions(workers=workers, address=address, time_limit=time_limit, progress=progress)
        ) as runtime,
        ZarrStore.open(location) as store,
    ):
        tree, target, recovered = Tree(store), None, []
        rules.check_against(list(tree.arrays))
        if dest is not None:
            target = RechunkDestination(Location.parse(dest, storage_options), location, overwrite)
        else:
            in_place.check_changeable(store)
            if not dry_run:
                recovered = in_place.finish_swaps(tree)
            if recovered:
                tree = Tree(store)
        plans = [plan_array(tree, path, rules, in_place=target is None) for path in tree.arrays]

        error, is_whole = None, True
        try:
            if not dry_run and target:
                is_whole = target.run(runtime, tree, plans, check)
            elif not dry_run:
                in_place.run(runtime, tree, plans)
        except RollmillError as failure:
            error = failure

        counts = Counter(plan.outcome for plan in plans)
        stopped = not dry_run and (counts[REMAINING] or not is_whole)
        report = {
            "status": status_of(skipped=counts[SKIPPED], remaining=stopped),
            "dry_run": dry_run,
            "source": str(location),
            "destination": target and str(target.location),
            **{outcome: counts[outcome] for outcome in (REWRITTEN, IN_SHAPE, LEFT, SKIPPED, REMAINING)},
            "recovered": recovered,
            "arrays": [plan.to_plain() for plan in plans],
        }
        return runtime.finish(report, error)
