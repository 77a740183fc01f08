"""The options of the jobs that add data."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, TypeAlias

from ...operators.options import Argument, Flag, KeyValues, Place, Size, StorageOptions, Switch, Time, UserCode
from ...operators.options.layout import ImageOptions, RoleOptions, ShardOptions
from ...operators.options.transforms import TransformOptions
from .shared import Condition, CorpusAccess, CorpusUrl, DryRun, Overwrite, RunOptions, SourceAccess

ENV_HELP = "A Gymnasium id, module:Id or module:factory."
WRAPPER_FLAG = Flag("MOD:NAME[=JSON]", "A wrapper and its arguments, innermost first.", "--wrapper", repeated=True)
EnvKwargs: TypeAlias = Annotated[Mapping[str, Any] | None, KeyValues("Arguments for the environment.", takes_json=True)]
# A place, or a dict with the place as `path` and options for that source alone.
SourceLike: TypeAlias = Place | Mapping[str, Any]


class CollectOptions(ImageOptions, RoleOptions, ShardOptions, CorpusAccess, RunOptions):
    """Play episodes of an environment into a corpus. A second run plays only what is missing."""

    env: Annotated[UserCode, Argument("ENV", ENV_HELP)]
    url: CorpusUrl
    episodes: Annotated[int | None, Flag("N", "How many to play in all, kept or not.")] = None
    _: KW_ONLY
    steps: Annotated[int | None, Flag("N", "Play whole episodes until they have this many steps.")] = None
    keep: Annotated[int | None, Flag("N", "Play until this many episodes have met --where.")] = None
    tasks: Annotated[
        Place | Sequence[Mapping[str, Any]] | None, Flag("FILE", "A task on each JSON line. Budgets count for each.")
    ] = None
    seed: Annotated[int, Flag("S", "Decides every episode's seeds.")] = 0
    name: Annotated[str | None, Flag("D", "The dataset. By default, the environment's id.")] = None
    env_kwargs: EnvKwargs = None
    wrappers: Annotated[Sequence[UserCode], WRAPPER_FLAG] = ()
    max_steps: Annotated[int | None, Flag("N", "Truncate episodes at this length.")] = None
    policy: Annotated[
        UserCode | None,
        Flag("MOD:FACTORY", "Makes the policy; or openpi://HOST:PORT, gr00t://HOST:PORT. By default, random."),
    ] = None
    policy_kwargs: Annotated[Mapping[str, Any] | None, KeyValues("Arguments for the factory.", takes_json=True)] = None
    checkpoint: Annotated[Place | None, Flag("URL", "A file or folder for the factory.")] = None
    execute_steps: Annotated[int | None, Flag("N", "The policy returns chunks of actions; play N of each.")] = None
    policy_replicas: Annotated[int, Flag("N", "Run the policy in N actors of its own, for all workers.")] = 0
    gpus_per_policy: Annotated[float, Flag("X", "GPUs for each replica.")] = 0
    max_batch: Annotated[int | None, Flag("N", "The largest batch of a replica. By default, 64.")] = None
    instruction: Annotated[str | None, Flag("TEXT", "The task of every episode.")] = None
    render: Annotated[bool, Switch("Store rendered frames as info/render.")] = False
    where: Condition = None
    overwrite: Overwrite = False
    max_failures: Annotated[int, Flag("N", "How many episodes may fail before the job stops.")] = 0
    step_timeout: Annotated[Time, Flag("TIME", "A step that takes longer has hung; 0 waits.")] = "10m"
    vectorized: Annotated[bool, Switch("ENV is a vector environment: an id, or a factory called with num_envs.")] = (
        False
    )
    envs_per_worker: Annotated[
        int, Flag("N", "The width of a vector environment, or the batch of a policy's `act`.")
    ] = 1
    gpus_per_worker: Annotated[float, Flag("X", "GPUs for each worker, such as 0.25.")] = 0
    worker_memory: Annotated[
        Size | None, Flag("SIZE", "Replace a worker that takes more. By default, once it grows by 2 GB.")
    ] = None
    source_options: Annotated[
        StorageOptions | None, KeyValues("An fsspec option for the checkpoint and the tasks.", "--source-option")
    ] = None
    dry_run: Annotated[bool, Switch("Play a few episodes, and predict time, size and memory.")] = False


class SourceOptions(ImageOptions, RoleOptions, TransformOptions, SourceAccess):
    """The options of `convert` that may differ from source to source."""

    _: KW_ONLY
    format: Annotated[str | None, Flag("F", "Look only for this format, or for module:Class. By default, any.")] = None
    mapping: Annotated[
        Place | Mapping[str, Any] | None, Flag("FILE", "Which field becomes which column. `scan` drafts it.")
    ] = None
    name: Annotated[str | None, Flag("D", "The dataset's name; for several, their prefix.")] = None
    limit: Annotated[int | None, Flag("N", "Only each dataset's first N episodes.")] = None
    where: Condition = None
    overwrite: Overwrite = False
    format_options: Annotated[
        Mapping[str, Any] | None, KeyValues("An option of the source's format.", "--format-option")
    ] = None


class ConvertOptions(SourceOptions, ShardOptions, CorpusAccess, DryRun, RunOptions):
    """Convert datasets into a corpus. A second run reads only what is new, changed or failed."""

    source: Annotated[
        SourceLike | Sequence[SourceLike],
        Argument("SOURCE...", "Files, folders, globs or bucket prefixes.", name="sources", repeated=True),
    ]
    url: CorpusUrl
    _: KW_ONLY
    on_error: Annotated[str, Flag("stop|skip", "At a bad episode, stop or set it aside.")] = "stop"
    prune: Annotated[bool, Switch("Follow a source that shows less, even at the cost of labels and votes.")] = False
    check: Annotated[bool, Switch("Decode every stored frame, encoded or copied.")] = False
    task_size: Annotated[Size | None, Flag("SIZE", "How much of a source one task reads.")] = None


class JobFileOptions(SourceAccess, CorpusAccess, DryRun, RunOptions):
    """Run the steps of a job file in order, up to the first that fails."""

    job: Annotated[Place | Mapping[str, Any], Argument("JOB.yaml", "A job file.")]
    _: KW_ONLY
    submit: Annotated[str | None, Flag("URL", "Run it on the cluster that has this Ray dashboard.")] = None
    detach: Annotated[bool, Switch("With --submit, do not wait for the job.")] = False
