from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence

from ...operators.corpus.commits.chain import Chain
from ...operators.corpus.files.store import CorpusFiles
from ...operators.corpus.index import history
from ...operators.corpus.index.index import Index
from ...operators.corpus.index.schemas import FAILED, FILTERED
from ...operators.corpus.shards.layout import Layout
from ...operators.corpus.writing.append import ADDED
from ...operators.corpus.writing.replacement import curation_of, loss_warnings
from ...operators.errors import RollmillError
from ...operators.options import listed
from ...operators.units import parse_duration, parse_size
from ..options.adding import CollectOptions
from ..reports.adding import CollectProgress, CollectReport, DatasetTally, FailedEpisode
from ..runtime import Runtime, status_of
from ..runtime.job import job
from .backlog import Backlog, numbered
from .piece import WorkerSetup
from .plan import check_later_envs, check_options, first_with_each_env, policy_of, scripts_of, task_run
from .publish import CollectPublisher
from .run import CollectRun
from .tally import tally
from .task_run import TaskRun
from .vectorized import BlockBacklog

_DEFAULT_MAX_BATCH = 64


@job(CollectOptions)
def collect(options: CollectOptions) -> CollectReport:
    """Play episodes 0, 1, 2 and so on of an environment into the corpus at `url`, and return the report.

    It ends at the first budget that is reached, of `episodes`, `steps` and `keep`; with `tasks`, each has its own.
    `env` is a Gymnasium id, `module:Id`, `module:factory` or a function. Without a `policy`, actions are random.
    Running it again plays only the episodes that are missing or failed.
    """
    check_options(options)
    with Runtime("collect", options) as runtime:
        name, scripts = scripts_of(options)
        policy = policy_of(options)
        store = history.store_for_writing(options.url, options.storage_options)
        snapshot = history.latest_or_none(store)
        index = None
        if snapshot:
            index = Index(store, snapshot)
        layout = Layout.of(snapshot).updated(options)
        tasks = [task_run(options, name, script, policy, layout, index) for script in scripts]
        check_later_envs(tasks)
        run = _run(runtime, options, tasks, store)

        error = None
        progress = _progress(tasks)
        if run.backlog.size:
            _require_access(options, run)
        if run.backlog.size and options.dry_run:
            progress = _foresee(run, tasks)
            if index and options.overwrite:
                progress["warnings"] += _foresee_losses(index, tasks)
        elif run.backlog.size:
            chain = Chain(store, create=True)
            progress, error = _play(run, CollectPublisher(chain, tasks, run.backlog, options.max_failures), tasks)
            index = chain.index

        totals, failures = _totals(tasks, index)
        report: CollectReport = {
            "corpus": str(store.root),
            "version": index.snapshot.version if index else None,
            "name": name,
            "dry_run": options.dry_run,
            "episodes": sum(task.episodes for task in tasks),
            **progress,
            "failures": failures,
            "dataset": totals,
            **runtime.usage(),
        }
        return runtime.finish(report, error)


def _run(runtime: Runtime, options: CollectOptions, tasks: Sequence[TaskRun], store: CorpusFiles) -> CollectRun:
    recipes = [task.recipe for task in tasks]
    envs = [id(recipe.script.env) for recipe in recipes]
    backlog = Backlog(options.envs_per_worker, envs)
    if options.vectorized:
        backlog = BlockBacklog(recipes, envs)
    for number, task in enumerate(tasks):
        for numbers in task.planned:
            backlog.add(number, numbers)
    memory_limit = None
    if options.worker_memory is not None:
        memory_limit = parse_size(options.worker_memory)
    max_batch = options.max_batch or _DEFAULT_MAX_BATCH
    setup = WorkerSetup(options.envs_per_worker, parse_duration(options.step_timeout), max_batch, memory_limit)
    replicas, gpus_per_policy = options.policy_replicas, options.gpus_per_policy
    return CollectRun(runtime, recipes, store, setup, backlog, options.gpus_per_worker, replicas, gpus_per_policy)


def _require_access(options: CollectOptions, run: CollectRun) -> None:
    policy = run.recipes[0].policy
    if policy.server:
        policy.server.check()
    reads, writes = [], []
    if policy.checkpoint:
        reads.append(policy.checkpoint.location)
    if not options.dry_run:
        writes.append(run.store.root)
    envs = [recipe.script.env.env for recipe in run.recipes]
    are_plain_ids = all(isinstance(env, str) and ":" not in env for env in envs)
    has_factory = policy.factory is not None and not policy.server
    user_code = has_factory or bool(listed(options.wrappers)) or not are_plain_ids
    run.runtime.require(reads=reads, writes=writes, user_code=user_code)


def _progress(tasks: Sequence[TaskRun]) -> CollectProgress:
    counts = sum((task.outcomes for task in tasks), Counter[str]())
    remaining = sum(task.todo for task in tasks) - counts.total()
    played = counts[ADDED] + counts[FILTERED] + counts[FAILED]
    return {
        "already_there": sum(task.episodes for task in tasks) - played - remaining,
        "collected": counts[ADDED],
        "filtered": counts[FILTERED],
        "failed": counts[FAILED],
        "remaining": remaining,
        "warnings": [],
        "status": "done",
    }


def _totals(tasks: Sequence[TaskRun], index: Index | None) -> tuple[DatasetTally, list[FailedEpisode]]:
    return tally(numbered(rows, task.episodes) for task in tasks for rows in task.ledger(index))


def _foresee(run: CollectRun, tasks: Sequence[TaskRun]) -> CollectProgress:
    """The progress of a dry run, with its prediction. The first task that has episodes to play stands for all."""
    place, *others = first_with_each_env(tasks)
    first = tasks[place]
    trial = run.try_out(first.budget.limit - first.episodes + first.todo, others)
    if trial is None:
        return {**_progress(tasks), "status": status_of(remaining=True)}
    for task in tasks:
        task.plan_up_to(task.budget.estimate(trial.batch.rows))
    progress = _progress(tasks)
    progress["prediction"] = run.predict(trial, progress["remaining"])
    progress["warnings"] = list(trial.warnings.values())
    return progress


def _foresee_losses(index: Index, tasks: Sequence[TaskRun]) -> list[str]:
    datasets = filter(None, (index.dataset_named(task.recipe.name) for task in tasks))
    return loss_warnings(sum((curation_of(index, dataset.id) for dataset in datasets), Counter[str]()), dry_run=True)


def _play(
    run: CollectRun, publisher: CollectPublisher, tasks: Sequence[TaskRun]
) -> tuple[CollectProgress, RollmillError | None]:
    """Play and commit. Returns the progress, and the error that ended the run early."""
    error = None
    try:
        run.play(publisher)
        publisher.take_rest()
    except RollmillError as failure:
        error = failure
        with contextlib.suppress(RollmillError):  # The first error is the one to report.
            publisher.take_rest()
            publisher.end(has_failed=True)
    else:
        publisher.end(has_failed=False)
    is_given_up = publisher.give_up_overwrites()
    progress = _progress(tasks)
    progress["status"] = status_of(skipped=progress["failed"] or is_given_up, remaining=progress["remaining"])
    warnings = publisher.warnings
    for task in tasks:
        warnings |= task.warnings
    lost = sum((task.lost for task in tasks), Counter[str]())
    progress["warnings"] = [*warnings.values(), *loss_warnings(lost, dry_run=False)]
    return progress, error
