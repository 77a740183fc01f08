from __future__ import annotations

from collections import Counter

from ...operators.containers.zarr.store import ZarrStore
from ...operators.errors import RollmillError, UsageError
from ...operators.rechunk.rules import Rules
from ...operators.rechunk.tree import Tree
from ...operators.storage import Location
from ..options.handing_over import RechunkOptions
from ..reports.handing_over import RechunkReport
from ..runtime import Runtime, status_of
from ..runtime.job import job
from . import in_place
from .destination import RechunkDestination
from .plan import IN_SHAPE, LEFT, REMAINING, REWRITTEN, SKIPPED, UNMEASURED, plan_array


@job(RechunkOptions)
def rechunk(options: RechunkOptions) -> RechunkReport:
    """Give the arrays of a Zarr store new chunks or a new compressor, in place unless there is a destination.

    `storage_options` are for the store that is written. Running it again finishes an interrupted job.
    """
    rules = Rules.parse(options)
    if options.dest is None and options.overwrite:
        raise UsageError("--overwrite replaces a destination, and none was given.")
    access = options.source_options
    if options.dest is None and not access:
        access = options.storage_options
    location = Location.parse(options.source, access)
    with (
        Runtime("rechunk", options) as runtime,
        ZarrStore.open(location) as store,
    ):
        tree, target, notes, recovered = Tree(store), None, None, []
        rules.check_against(list(tree.arrays))
        if options.dest is not None:
            target = RechunkDestination(
                Location.parse(options.dest, options.storage_options), location, options.overwrite
            )
            notes = target.notes
        else:
            in_place.check_changeable(store)
            if not options.dry_run:
                recovered = in_place.finish_swaps(tree)
            if recovered:
                tree = Tree(store)
        plans = [plan_array(tree, path, rules, notes, runtime.must_stop) for path in tree.arrays]
        is_planned = all(plan.why != UNMEASURED for plan in plans)

        error, is_whole = None, True
        try:
            if not options.dry_run and target and not is_planned:
                target.keep_choices(plans)
            elif not options.dry_run and target:
                is_whole = target.run(runtime, tree, plans, options.check)
                if is_whole and not target.location.name.lower().endswith(".zip"):  # No later run changes a zip.
                    for plan in plans:
                        plan.keep_choice(target.location)
            elif not options.dry_run:
                in_place.run(runtime, tree, plans)
        except RollmillError as failure:
            error = failure

        counts = Counter(plan.outcome for plan in plans)
        stopped = not is_planned or (not options.dry_run and (counts[REMAINING] or not is_whole))
        report: RechunkReport = {
            "status": status_of(skipped=counts[SKIPPED], remaining=stopped),
            "dry_run": options.dry_run,
            "source": str(location),
            "destination": str(target.location) if target else None,
            "rewritten": counts[REWRITTEN],
            "in_shape": counts[IN_SHAPE],
            "left": counts[LEFT],
            "skipped": counts[SKIPPED],
            "remaining": counts[REMAINING],
            "recovered": recovered,
            "measured": [plan.choice.measured for plan in plans if plan.choice and plan.choice.measured],
            "arrays": [plan.to_plain() for plan in plans],
            **runtime.usage(),
        }
        return runtime.finish(report, error)
