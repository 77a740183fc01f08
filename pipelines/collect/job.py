from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from ...operators.capture.episode_buffer import check_instruction
from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.commits.draft import conflict_with
from ...operators.corpus.files.store import CorpusFiles
from ...operators.corpus.index import history
from ...operators.corpus.index.datasets import DatasetEntry, check_dataset_name
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.schemas import FAILED, FILTERED
from ...operators.corpus.reading.where import Where
from ...operators.corpus.shards.layout import Layout
from ...operators.corpus.writing.append import ADDED
from ...operators.corpus.writing.replacement import curation_of, loss_warnings
from ...operators.envs.checkpoint import Checkpoint
from ...operators.envs.recipe import EnvRecipe
from ...operators.envs.seeds import MAX_EPISODES
from ...operators.errors import RollmillError, UsageError
from ...operators.model.roles import Roles
from ...operators.options import UserCode, listed, whole_number
from ...operators.storage import Location
from ...operators.units import parse_duration, parse_size
from ...operators.user_code import loading
from ..options.adding import CollectOptions
from ..reports.adding import CollectProgress, CollectReport
from ..runtime import Runtime, status_of
from ..runtime.job import job
from .backlog import Backlog, numbered, unsettled_ranges
from .piece import Collector
from .publish import CollectPublisher
from .recipe import CollectRecipe
from .run import CollectRun
from .tally import tally


@job(CollectOptions)
def collect(options: CollectOptions) -> CollectReport:
    """Play episodes 0 to `episodes` - 1 of an environment into the corpus at `url`, and return the report.

    `env` is a Gymnasium id, `module:Id`, `module:factory` or a function. Without a `policy`, actions are random.
    Running it again plays only the episodes that are missing or failed.
    """
    _check(options)
    with Runtime("collect", options) as runtime:
        env = _environment(options)
        if options.policy is not None:
            loading.load(options.policy, "policy")
        store = history.store_for_writing(options.url, options.storage_options)
        snapshot = history.latest_or_none(store)
        recipe = _recipe(options, env, Layout.of(snapshot))
        index = dataset = None
        stored: dict[str, Any] = {}
        if snapshot:
            index = Index(store, snapshot)
            dataset = _dataset_to_continue(index, recipe, options.overwrite)
        if dataset:
            stored = dataset.record(store).metadata
        recipe = replace(recipe, layout=recipe.layout.for_dataset(stored, Roles.parse(options.roles).as_metadata()))
        backlog = Backlog(unsettled_ranges(_ledger(index, dataset), options.episodes), options.envs_per_worker)
        run = CollectRun(runtime, _collector(options, recipe, store), backlog, options.gpus_per_worker)

        progress, error = _untouched(options.episodes, backlog.size), None
        if backlog.size:
            _require_access(runtime, options, recipe, store)
        if backlog.size and options.dry_run:
            _foresee(run, progress)
            if index and options.overwrite:
                progress["warnings"] += _foresee_losses(index, recipe.name)
        elif backlog.size:
            chain = Chain(store, create=True)
            publisher = CollectPublisher(
                chain,
                recipe,
                backlog,
                episodes=options.episodes,
                max_failures=options.max_failures,
                overwrite=options.overwrite,
            )
            error = _play(run, publisher, progress)
            index = chain.index
            dataset = publisher.dataset or dataset

        totals, failures = tally(numbered(rows, options.episodes) for rows in _ledger(index, dataset))
        report: CollectReport = {
            "corpus": str(store.root),
            "version": index.snapshot.version if index else None,
            "name": recipe.name,
            "dry_run": options.dry_run,
            "episodes": options.episodes,
            **progress,
            "failures": failures,
            "dataset": totals,
            **runtime.usage(),
        }
        return runtime.finish(report, error)


def _check(options: CollectOptions) -> None:
    whole_number("--episodes", options.episodes, 0, MAX_EPISODES)
    whole_number("--seed", options.seed, 0, 2**64 - 1)
    whole_number("--max-failures", options.max_failures, 0, MAX_EPISODES)
    whole_number("--envs-per-worker", options.envs_per_worker, 1, 65_536)
    gpus = options.gpus_per_worker
    if not (0 <= gpus <= 1 or (gpus > 1 and gpus % 1 == 0)):
        raise UsageError(f"Expected --gpus-per-worker to be a fraction of one GPU or whole ones, found {gpus}.")
    if options.policy is None and (options.policy_kwargs or options.checkpoint):
        raise UsageError("--policy-kwargs and --checkpoint are for a policy, but none is given. Add --policy.")
    if options.where is not None:
        Where(options.where)
    Roles.parse(options.roles)


def _environment(options: CollectOptions) -> EnvRecipe:
    wrappers: list[UserCode] = listed(options.wrappers)
    env = EnvRecipe(options.env, dict(options.env_kwargs or {}), tuple(wrappers), options.max_steps).checked()
    if options.render and env.spec:
        return replace(env, kwargs={"render_mode": "rgb_array", **env.kwargs})
    return env


def _recipe(options: CollectOptions, env: EnvRecipe, layout: Layout) -> CollectRecipe:
    name = check_dataset_name(env.name if options.name is None else options.name)
    checkpoint = None
    if options.checkpoint is not None:
        checkpoint = Checkpoint.at(Location.parse(options.checkpoint, options.source_options))
    return CollectRecipe(
        name=name,
        env=env,
        seed=int(options.seed),
        policy=options.policy,
        policy_kwargs=dict(options.policy_kwargs or {}),
        checkpoint=checkpoint,
        instruction=check_instruction(options.instruction),
        render=options.render,
        where=options.where,
        layout=layout.updated(options),
    )


def _dataset_to_continue(index: Index, recipe: CollectRecipe, overwrite: bool) -> DatasetEntry | None:
    """The dataset of an earlier run, which must have had the same settings."""
    dataset = index.dataset_named(recipe.name)
    if overwrite or dataset is None:
        return None
    conflict = conflict_with(index, dataset, recipe.settings, None)
    if conflict:
        raise conflict
    return dataset


def _ledger(index: Index | None, dataset: DatasetEntry | None) -> Iterable[pa.Table]:
    if index is None or dataset is None:
        return ()
    return index.ledger(dataset.id)


def _collector(options: CollectOptions, recipe: CollectRecipe, store: CorpusFiles) -> Collector:
    memory_limit = None
    if options.worker_memory is not None:
        memory_limit = parse_size(options.worker_memory)
    step_timeout = parse_duration(options.step_timeout)
    return Collector(recipe, store, options.envs_per_worker, step_timeout, memory_limit=memory_limit)


def _require_access(runtime: Runtime, options: CollectOptions, recipe: CollectRecipe, store: CorpusFiles) -> None:
    reads, writes = [], []
    if recipe.checkpoint:
        reads.append(recipe.checkpoint.location)
    if not options.dry_run:
        writes.append(store.root)
    is_plain_id = isinstance(options.env, str) and ":" not in options.env
    user_code = options.policy is not None or bool(listed(options.wrappers)) or not is_plain_id
    runtime.require(reads=reads, writes=writes, user_code=user_code)


def _untouched(episodes: int, todo: int) -> CollectProgress:
    """The progress of a run that has played nothing."""
    return {
        "already_there": episodes - todo,
        "collected": 0,
        "filtered": 0,
        "failed": 0,
        "remaining": todo,
        "warnings": [],
        "status": "done",
    }


def _foresee(run: CollectRun, progress: CollectProgress) -> None:
    """Add a dry run's prediction to `progress`."""
    trial = run.try_out()
    progress["status"] = status_of(remaining=trial is None)
    if trial is not None:
        progress["prediction"] = run.predict(trial, progress["remaining"])
        progress["warnings"] = list(trial.warnings.values())


def _foresee_losses(index: Index, name: str) -> list[str]:
    dataset = index.dataset_named(name)
    if dataset is None:
        return []
    return loss_warnings(curation_of(index, dataset.id), dry_run=True)


def _play(run: CollectRun, publisher: CollectPublisher, progress: CollectProgress) -> RollmillError | None:
    """Play and commit, bring `progress` up to date, and return the error that ended the run early."""
    error = None
    try:
        run.play(publisher)
    except RollmillError as failure:
        error = failure
    is_given_up = publisher.give_up_overwrite()
    counts = publisher.outcomes
    progress["collected"] = counts[ADDED]
    progress["filtered"] = counts[FILTERED]
    progress["failed"] = counts[FAILED]
    progress["already_there"] += counts.total() - counts[ADDED] - counts[FILTERED] - counts[FAILED]
    progress["remaining"] -= counts.total()
    progress["status"] = status_of(skipped=counts[FAILED] or is_given_up, remaining=progress["remaining"])
    if error:
        with contextlib.suppress(RollmillError):  # The first error is the one to report.
            publisher.end("failed")
    else:
        publisher.end(progress["status"])
    progress["warnings"] = [*publisher.warnings.values(), *loss_warnings(publisher.lost, dry_run=False)]
    return error
