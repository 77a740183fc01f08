from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...operators import user_code
from ...operators.corpus import history
from ...operators.corpus.append import ADDED
from ...operators.corpus.commit import Chain
from ...operators.corpus.datasets import check_dataset_name
from ...operators.corpus.draft import conflict_with
from ...operators.corpus.index import Index
from ...operators.corpus.layout import Layout, PerColumn
from ...operators.corpus.tables import FAILED, FILTERED
from ...operators.corpus.where import Where
from ...operators.errors import RollmillError, UsageError
from ...operators.recording.environment import EnvRecipe
from ...operators.recording.take import check_instruction
from ...operators.storage import Location, Options, Place
from ...operators.units import parse_duration, parse_size
from ...operators.user_code import UserCode
from ..runtime import RunOptions, Runtime, status_of
from .backlog import Backlog, numbered, unsettled_ranges
from .checkpoint import Checkpoint
from .piece import Collector
from .publish import Publisher
from .recipe import Recipe
from .run import Run
from .seeds import MAX_EPISODES
from .tally import tally


def collect(
    env: UserCode,
    url: Place,
    episodes: int,
    *,
    seed: int = 0,
    name: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[UserCode] = (),
    max_steps: int | None = None,
    policy: UserCode | None = None,
    policy_kwargs: Mapping[str, Any] | None = None,
    checkpoint: Place | None = None,
    instruction: str | None = None,
    render: bool = False,
    images: PerColumn | None = None,
    where: str | None = None,
    overwrite: bool = False,
    max_failures: int = 0,
    step_timeout: float | str = "10m",
    envs_per_worker: int = 1,
    gpus_per_worker: float = 0,
    worker_memory: int | str | None = None,
    shard_size: int | str | None = None,
    row_group_size: int | None = None,
    source_options: Options | None = None,
    storage_options: Options | None = None,
    dry_run: bool = False,
    time_limit: float | str | None = None,
    address: str | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Play episodes 0 to `episodes` - 1 of an environment into the corpus at `url`, and return the report.

    `env` is a Gymnasium id, `module:Id`, `module:factory` or a function. Without a `policy`, actions are random.
    Running it again plays only the episodes that are missing or failed.
    """
    _check_range("--episodes", episodes, 0, MAX_EPISODES)
    _check_range("--seed", seed, 0, 2**64 - 1)
    _check_range("--max-failures", max_failures, 0, MAX_EPISODES)
    _check_range("--envs-per-worker", envs_per_worker, 1, 65_536)
    if not (0 <= gpus_per_worker <= 1 or (gpus_per_worker > 1 and gpus_per_worker % 1 == 0)):
        raise UsageError(
            f"Expected --gpus-per-worker to be a fraction of one GPU or whole ones, found {gpus_per_worker}."
        )
    if policy is None and (policy_kwargs or checkpoint):
        raise UsageError("--policy-kwargs and --checkpoint are for a policy, but none is given. Add --policy.")
    if where is not None:
        Where(where)
    with Runtime("collect", RunOptions(workers, address, time_limit, progress)) as runtime:
        wrappers = [wrappers] if isinstance(wrappers, str) or callable(wrappers) else wrappers
        maker = EnvRecipe(env, dict(env_kwargs or {}), tuple(wrappers), max_steps).checked()
        if render and maker.spec:
            maker = replace(maker, kwargs={"render_mode": "rgb_array", **maker.kwargs})
        if policy is not None:
            user_code.load(policy, "policy")
        store = history.store_for_writing(url, storage_options)
        snapshot = history.latest_or_none(store)
        layout = Layout().updated(**(snapshot.layout if snapshot else {}))
        recipe = Recipe(
            check_dataset_name(maker.name if name is None else name),
            maker,
            int(seed),
            policy,
            dict(policy_kwargs or {}),
            None if checkpoint is None else Checkpoint.at(Location.parse(checkpoint, source_options)),
            check_instruction(instruction),
            render,
            where,
            layout.updated(shard_size, row_group_size, images=images),
        )
        index = Index(store, snapshot) if snapshot else None
        dataset = index.dataset_named(recipe.name) if index and not overwrite else None
        if index and dataset and (conflict := conflict_with(index, dataset, recipe.settings, None)):
            raise conflict
        backlog = Backlog(
            unsettled_ranges(index.ledger(dataset.id) if index and dataset else (), episodes), envs_per_worker
        )
        memory_limit = None if worker_memory is None else parse_size(worker_memory)
        collector = Collector(recipe, store, envs_per_worker, parse_duration(step_timeout), memory_limit=memory_limit)
        run = Run(runtime, collector, backlog, {"num_gpus": gpus_per_worker} if gpus_per_worker else {})

        todo, error = backlog.size, None
        report = {"name": recipe.name, "dry_run": dry_run, "episodes": episodes, "already_there": episodes - todo}
        report |= {"collected": 0, "filtered": 0, "failed": 0, "remaining": todo, "warnings": [], "status": "done"}
        if todo:
            weights = [recipe.checkpoint.location] if recipe.checkpoint else []
            is_own = policy is not None or bool(wrappers) or not isinstance(env, str) or ":" in env
            runtime.require(reads=weights, writes=[] if dry_run else [store.root], user_code=is_own)
        if todo and dry_run:
            report |= run.predict()
        elif todo:
            chain = Chain(store, create=True)
            publisher = Publisher(
                chain, recipe, backlog, episodes=episodes, max_failures=max_failures, overwrite=overwrite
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
            report |= {"already_there": episodes - left - counts[ADDED] - counts[FILTERED] - counts[FAILED]}
            report |= {"remaining": left, "status": status, "warnings": list(publisher.warnings.values())}
            index, dataset = chain.index, publisher.dataset or dataset

        ledger = index.ledger(dataset.id) if index and dataset else ()
        totals = tally(numbered(rows, episodes) for rows in ledger)
        place = {"corpus": str(store.root), "version": index and index.snapshot.version}
        return runtime.finish(place | report | {"failures": totals.pop("failures"), "dataset": totals}, error)


def _check_range(option: str, value: Any, lowest: int, highest: int) -> None:
    if not hasattr(value, "__index__") or not lowest <= value <= highest:
        raise UsageError(f"Expected {option} to be a whole number from {lowest} to {highest:,}, found {value!r}.")
