"""From the options of `collect` to its tasks, each with what the corpus already holds of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...operators.corpus.commits.draft import conflict_with
from ...operators.corpus.index.datasets import DatasetEntry, check_dataset_name
from ...operators.corpus.index.index import Index
from ...operators.corpus.reading.where import Where
from ...operators.corpus.shards.layout import Layout
from ...operators.envs.checkpoint import Checkpoint
from ...operators.envs.playing.script import TaskScript
from ...operators.envs.policies.recipe import PolicyRecipe
from ...operators.envs.policies.sb3 import is_algorithm
from ...operators.envs.recipe import EnvRecipe
from ...operators.envs.seeds import MAX_EPISODES
from ...operators.envs.servers.address import ServerAddress, is_address
from ...operators.envs.servers.clients import ServerClients
from ...operators.envs.tasks import SuiteTask, read_tasks
from ...operators.errors import UsageError, reworded
from ...operators.model.episode import check_instruction
from ...operators.model.roles import Roles
from ...operators.options import UserCode, listed, whole_number
from ...operators.storage import Location
from ...operators.user_code import loading
from ..options.adding import CollectOptions
from ..runtime.ray.gpus import gpu_resources
from .budget import Budget
from .recipe import CollectRecipe
from .task_run import TaskRun

_MOST_SLOTS = 65_536
_ONE_TASK_AGAIN = (
    "--overwrite replaces every task that --tasks names. To play only this one again, give it a new name, or "
    "overwrite with a task file that holds no other."
)


def check_options(options: CollectOptions) -> None:
    budgets = {"--episodes": options.episodes, "--steps": options.steps, "--keep": options.keep}
    if all(budget is None for budget in budgets.values()):
        raise UsageError("Expected a budget: say how much to collect with --episodes N, --steps N or --keep N.")
    counts = [
        ("--episodes", options.episodes, 0, MAX_EPISODES),
        ("--steps", options.steps, 0, 2**62),
        ("--keep", options.keep, 0, MAX_EPISODES),
        ("--execute-steps", options.execute_steps, 1, _MOST_SLOTS),
        ("--max-batch", options.max_batch, 1, _MOST_SLOTS),
    ]
    for name, value, lowest, highest in counts:
        if value is not None:
            whole_number(name, value, lowest, highest)
    whole_number("--seed", options.seed, 0, 2**64 - 1)
    whole_number("--max-failures", options.max_failures, 0, MAX_EPISODES)
    whole_number("--envs-per-worker", options.envs_per_worker, 1, _MOST_SLOTS)
    whole_number("--policy-replicas", options.policy_replicas, 0, 1024)
    for name, gpus in (("--gpus-per-worker", options.gpus_per_worker), ("--gpus-per-policy", options.gpus_per_policy)):
        gpu_resources(name, gpus)
    _check_policy_options(options)
    if options.where is not None:
        Where(options.where)
    Roles.parse(options.roles)


def _check_policy_options(options: CollectOptions) -> None:
    if options.policy is None and (options.policy_kwargs or options.checkpoint):
        raise UsageError(
            "--policy-kwargs and --checkpoint are for a policy, but none is given. Add --policy, such as "
            "my_code:make_policy or stable_baselines3:PPO."
        )
    if options.policy is None and (options.policy_replicas or options.execute_steps):
        raise UsageError("--policy-replicas and --execute-steps are for a policy, but none is given. Add --policy.")
    if options.gpus_per_policy and not options.policy_replicas:
        raise UsageError("--gpus-per-policy is for replicas. Add --policy-replicas, or use --gpus-per-worker.")
    if options.max_batch and not options.policy_replicas and not is_address(options.policy):
        raise UsageError("--max-batch is for replicas. Add --policy-replicas, or use --envs-per-worker.")


def scripts_of(options: CollectOptions) -> tuple[str, list[TaskScript]]:
    """The run's name, and a script for each task. Everything that they name is looked for."""
    tasks = [SuiteTask()]
    if options.tasks is not None:
        tasks = read_tasks(options.tasks, options.source_options)
    instruction = check_instruction(options.instruction)
    default = _environment(options, SuiteTask())
    envs = {repr((None, {})): default}
    scripts = []
    for task in tasks:
        if task.instruction is None:
            task = replace(task, instruction=instruction)
        key = repr((task.env, dict(task.env_kwargs)))
        if key not in envs or not _is_json(task.env_kwargs):
            with task.named_in_errors():
                envs[key] = _environment(options, task)
        scripts.append(TaskScript(envs[key], task, int(options.seed), options.render))
    if options.name is None:
        return check_dataset_name(default.name), scripts
    return check_dataset_name(options.name), scripts


def _is_json(value: object) -> bool:
    """Only then do equal `repr`s prove that arguments are equal."""
    if isinstance(value, dict):
        return all(map(_is_json, value.values()))
    if isinstance(value, list):
        return all(map(_is_json, value))
    return value is None or isinstance(value, str | int | float)


def _environment(options: CollectOptions, task: SuiteTask) -> EnvRecipe:
    wrappers: list[UserCode] = listed(options.wrappers)
    kwargs = {**(options.env_kwargs or {}), **task.env_kwargs}
    env = EnvRecipe(task.env or options.env, kwargs, tuple(wrappers), options.max_steps).checked()
    if options.vectorized:
        if "num_envs" in kwargs:
            raise UsageError(
                "With --vectorized, give the number of environments as --envs-per-worker, not as num_envs."
            )
        env = replace(env, num_envs=int(options.envs_per_worker))
    if options.render and env.spec:
        return replace(env, kwargs={"render_mode": "rgb_array", **env.kwargs})
    return env


def policy_of(options: CollectOptions) -> PolicyRecipe:
    if is_address(options.policy):
        return _policy_at(str(options.policy), options)
    if options.policy is not None and is_algorithm(loading.load(options.policy, "policy")) and not options.checkpoint:
        raise UsageError(f"{loading.name_of(options.policy)!r} needs a saved model. Add --checkpoint MODEL.zip.")
    checkpoint = None
    if options.checkpoint is not None:
        checkpoint = Checkpoint.at(Location.parse(options.checkpoint, options.source_options))
    kwargs = dict(options.policy_kwargs or {})
    return PolicyRecipe(options.policy, kwargs, checkpoint, int(options.seed), options.execute_steps)


def _policy_at(url: str, options: CollectOptions) -> PolicyRecipe:
    if options.checkpoint is not None:
        raise UsageError("A server loads its own model, so --checkpoint has no use. Tell runs apart with --name.")
    arguments = options.policy_kwargs or {}
    address = ServerAddress.parse(url, arguments)
    stored = {}  # Only what decides the episodes, and so never the key.
    if arguments.get("keys"):
        stored["keys"] = arguments["keys"]
    return PolicyRecipe(
        str(address), stored, None, int(options.seed), options.execute_steps or 1, ServerClients(address)
    )


def task_run(
    options: CollectOptions, name: str, script: TaskScript, policy: PolicyRecipe, layout: Layout, index: Index | None
) -> TaskRun:
    """In a suite, each task has the dataset NAME/TASK."""
    if script.task.name is not None:
        name = check_dataset_name(f"{name}/{script.task.name}")
    recipe = CollectRecipe(name, script, policy, options.where, layout)
    dataset = None
    stored: dict[str, Any] = {}
    if index and not options.overwrite:
        dataset = _dataset_to_continue(index, recipe)
    if index and dataset:
        stored = dataset.record(index.store).metadata
    recipe = replace(recipe, layout=layout.for_dataset(stored, Roles.parse(options.roles).as_metadata()))
    return TaskRun(recipe, Budget(options.episodes, options.steps, options.keep), index, dataset, options.overwrite)


def _dataset_to_continue(index: Index, recipe: CollectRecipe) -> DatasetEntry | None:
    """The dataset of an earlier run, which must have had the same settings."""
    dataset = index.dataset_named(recipe.name)
    if dataset is None:
        return None
    conflict = conflict_with(index, dataset, recipe.settings, None)
    if conflict and recipe.script.task.name is not None:
        raise reworded(conflict, f"{conflict}\n{_ONE_TASK_AGAIN}")
    if conflict:
        raise conflict
    return dataset


def first_with_each_env(tasks: Sequence[TaskRun]) -> list[int]:
    """The places of the tasks that bring in an environment which the run is going to make."""
    places: dict[int, int] = {}
    for place, task in enumerate(tasks):
        if task.todo:
            places.setdefault(id(task.recipe.script.env), place)
    return list(places.values())


def check_later_envs(tasks: Sequence[TaskRun]) -> None:
    """The first environment is made at once. A mistake in the others should not wait for the hours before them."""
    for place in first_with_each_env(tasks)[1:]:
        script = tasks[place].recipe.script
        with script.task.named_in_errors():
            script.env.check_arguments()
