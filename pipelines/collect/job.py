from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from ...operators.capture.episode_buffer import check_instruction
from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.commits.draft import conflict_with
from ...operators.corpus.index import history
from ...operators.corpus.index.datasets import check_dataset_name
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.schemas import FAILED, FILTERED
from ...operators.corpus.reading.where import Where
from ...operators.corpus.shards.layout import Layout
from ...operators.corpus.writing.append import ADDED
from ...operators.envs.checkpoint import Checkpoint
from ...operators.envs.recipe import EnvRecipe
from ...operators.envs.seeds import MAX_EPISODES
from ...operators.errors import RollmillError, UsageError
from ...operators.options import UserCode, listed, whole_number
from ...operators.storage import Location
from ...operators.units import parse_duration, parse_size
from ...operators.user_code import loading
from ..options.adding import CollectOptions
from ..runtime import Runtime, status_of
from ..runtime.job import job
from .backlog import Backlog, numbered, unsettled_ranges
from .piece import Collector
from .publish import CollectPublisher
from .recipe import CollectRecipe
from .run import CollectRun
from .tally import tally


@job(CollectOptions)
def collect(options: CollectOptions) -> dict[str, Any]:
    """Play episodes 0 to `episodes` - 1 of an environment into the corpus at `url`, and return the report.

    `env` is a Gymnasium id, `module:Id`, `module:factory` or a function. Without a `policy`, actions are random.
    Running it again plays only the episodes that are missing or failed.
    """
    whole_number("--episodes", options.episodes, 0, MAX_EPISODES)
    whole_number("--seed", options.seed, 0, 2**64 - 1)
    whole_number("--max-failures", options.max_failures, 0, MAX_EPISODES)
    whole_number("--envs-per-worker", options.envs_per_worker, 1, 65_536)
    if not (0 <= options.gpus_per_worker <= 1 or (options.gpus_per_worker > 1 and options.gpus_per_worker % 1 == 0)):
        raise UsageError(
            f"Expected --gpus-per-worker to be a fraction of one GPU or whole ones, found {options.gpus_per_worker}."
        )
    if options.policy is None and (options.policy_kwargs or options.checkpoint):
        raise UsageError("--policy-kwargs and --checkpoint are for a policy, but none is given. Add --policy.")
    if options.where is not None:
        Where(options.where)
    with Runtime("collect", options) as runtime:
        wrappers: list[UserCode] = listed(options.wrappers)
        maker = EnvRecipe(options.env, dict(options.env_kwargs or {}), tuple(wrappers), options.max_steps).checked()
        if options.render and maker.spec:
            maker = replace(maker, kwargs={"render_mode": "rgb_array", **maker.kwargs})
        if options.policy is not None:
            loading.load(options.policy, "policy")
        store = history.store_for_writing(options.url, options.storage_options)
        snapshot = history.latest_or_none(store)
        recipe = CollectRecipe(
            check_dataset_name(maker.name if options.name is None else options.name),
            maker,
            int(options.seed),
            options.policy,
            dict(options.policy_kwargs or {}),
            None
            if options.checkpoint is None
            else Checkpoint.at(Location.parse(options.checkpoint, options.source_options)),
            check_instruction(options.instruction),
            options.render,
            options.where,
            Layout.of(snapshot).updated(options),
        )
        index = Index(store, snapshot) if snapshot else None
        dataset = index.dataset_named(recipe.name) if index and not options.overwrite else None
        if index and dataset and (conflict := conflict_with(index, dataset, recipe.settings, None)):
            raise conflict
        backlog = Backlog(
            unsettled_ranges(index.ledger(dataset.id) if index and dataset else (), options.episodes),
            options.envs_per_worker,
        )
        memory_limit = None if options.worker_memory is None else parse_size(options.worker_memory)
        collector = Collector(
            recipe, store, options.envs_per_worker, parse_duration(options.step_timeout), memory_limit=memory_limit
        )
        run = CollectRun(
            runtime, collector, backlog, {"num_gpus": options.gpus_per_worker} if options.gpus_per_worker else {}
        )

        todo, error = backlog.size, None
        report = {
            "name": recipe.name,
            "dry_run": options.dry_run,
            "episodes": options.episodes,
            "already_there": options.episodes - todo,
        }
        report |= {"collected": 0, "filtered": 0, "failed": 0, "remaining": todo, "warnings": [], "status": "done"}
        if todo:
            weights = [recipe.checkpoint.location] if recipe.checkpoint else []
            is_own = (
                options.policy is not None or bool(wrappers) or not isinstance(options.env, str) or ":" in options.env
            )
            runtime.require(reads=weights, writes=[] if options.dry_run else [store.root], user_code=is_own)
        if todo and options.dry_run:
            report |= run.predict()
        elif todo:
            chain = Chain(store, create=True)
            publisher = CollectPublisher(
                chain,
                recipe,
                backlog,
                episodes=options.episodes,
                max_failures=options.max_failures,
                overwrite=options.overwrite,
            )
            try:
                run.play(publisher)
            except RollmillError as failure:
                error = failure
            counts, left = publisher.outcomes, todo - publisher.outcomes.total()
            status = status_of(skipped=counts[FAILED], remaining=left)
            if error:
                with contextlib.suppress(RollmillError):  # The first error is the one to report.
                    publisher.end("failed")
            else:
                publisher.end(status)
            report |= {"collected": counts[ADDED], "filtered": counts[FILTERED], "failed": counts[FAILED]}
            report |= {"already_there": options.episodes - left - counts[ADDED] - counts[FILTERED] - counts[FAILED]}
            report |= {"remaining": left, "status": status, "warnings": list(publisher.warnings.values())}
            index, dataset = chain.index, publisher.dataset or dataset

        ledger = index.ledger(dataset.id) if index and dataset else ()
        totals = tally(numbered(rows, options.episodes) for rows in ledger)
        place = {"corpus": str(store.root), "version": index and index.snapshot.version}
        return runtime.finish(place | report | {"failures": totals.pop("failures"), "dataset": totals}, error)
