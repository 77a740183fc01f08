"""The `collect`, `status` and `replay` commands."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

import rollmill

from ..operators.errors import UsageError
from ..operators.units import counted, format_duration, format_size
from . import options as opt
from .app import Report, command, was_stopped
from .output import table

_LISTED = 10
_ENV_HELP = "A Gymnasium id, module:Id or module:factory."

EnvKwargs = Annotated[list[str] | None, Option(metavar="JSON|K=V", help="Arguments for the environment.")]
Wrappers = Annotated[
    list[str] | None,
    Option("--wrapper", metavar="MOD:NAME[=JSON]", help="A wrapper and its arguments, innermost first."),
]


def _arguments(texts: list[str] | None, option: str) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for text in texts or ():
        try:
            arguments |= json.loads(text) if text.lstrip().startswith("{") else opt.key_values([text])
        except (ValueError, RecursionError) as error:
            raise UsageError(f"""Expected {option} as '{{"size": 3}}' or as size=3: {error}""") from error
    return arguments


def _averages(totals: Report) -> str:
    formats = {
        "mean_steps": "mean length {:,.1f}",
        "mean_return": "mean return {:,.4g}",
        "success_rate": "success {:.1%}",
    }
    return ", ".join(text.format(totals[key]) for key, text in formats.items() if totals[key] is not None)


def _failures(failures: list[Report], count: int) -> Iterator[str]:
    for failure in failures[:_LISTED]:
        yield f"  failed: episode {failure['episode']}, seed {failure['seed']}: {failure['reason']}"
    if count > _LISTED:
        yield f"  failed: {count - _LISTED:,} more; --json lists up to 100"


def render_collect(report: Report) -> Iterator[str]:
    yield from (f"warning: {warning}" for warning in report["warnings"])
    if prediction := report.get("prediction"):
        yield f"{report['name']}: {report['remaining']:,} of {counted(report['episodes'], 'episode')} to play"
        yield f"  tried {prediction['tried']:,}: {_averages(prediction)}"
        yield f"  time: about {format_duration(prediction['seconds'])} on {counted(prediction['workers'], 'worker')}"
        yield f"  size: about {format_size(prediction['bytes'])} for {counted(prediction['kept'], 'kept episode')}"
        yield f"  memory: about {format_size(prediction['memory_per_worker'])} for each worker"
        yield "Dry run: nothing changed."
        return
    terms = {"already_there": "already there", "filtered": "filtered", "failed": "failed", "remaining": "not reached"}
    others = "".join(f" + {report[key]:,} {text}" for key, text in terms.items() if report[key])
    yield f"{report['name']}: {counted(report['episodes'], 'episode')} = {report['collected']:,} collected{others}"
    if averages := _averages(totals := report["dataset"]):
        yield f"  {totals['kept']:,} kept, with {counted(totals['steps'], 'step')}; {averages}"
    if report["status"] != "failed" or report["failed"] > 1:
        yield from _failures(report["failures"], totals["failed"])
    if report["already_there"] == report["episodes"] and not report["workers"]:
        yield f"Nothing to do: {report['corpus']} is up to date."
    elif report["version"] is not None:
        yield f"{report['corpus']} is at version {report['version']}, after {format_duration(report['seconds'])}."
    if was_stopped(report):
        yield "Stopped at the time limit. The same command does the rest."


@command(render_collect, "collect CartPole-v1 my-corpus --episodes 1000 --policy my_code:make_policy")
def collect(
    env: Annotated[str, Argument(metavar="ENV", help=_ENV_HELP, show_default=False)],
    corpus: opt.Corpus,
    episodes: Annotated[int, Option(metavar="N", help="How many to play in all, kept or not.")],
    seed: Annotated[int, Option(metavar="S", help="Decides every episode's seeds.")] = 0,
    name: Annotated[str | None, Option(metavar="D", help="The dataset. By default, the environment's id.")] = None,
    env_kwargs: EnvKwargs = None,
    wrappers: Wrappers = None,
    max_steps: Annotated[int | None, Option(metavar="N", help="Truncate episodes at this length.")] = None,
    policy: Annotated[str | None, Option(metavar="MOD:FACTORY", help="Makes the policy. By default, random.")] = None,
    policy_kwargs: Annotated[list[str] | None, Option(metavar="JSON|K=V", help="Arguments for the factory.")] = None,
    checkpoint: Annotated[str | None, Option(metavar="URL", help="A file or folder for the factory.")] = None,
    instruction: Annotated[str | None, Option(metavar="TEXT", help="The task of every episode.")] = None,
    render: Annotated[bool, Option("--render", help="Store rendered frames as info/render.")] = False,
    images: opt.Images = None,
    where: opt.Where = None,
    overwrite: opt.Overwrite = False,
    max_failures: Annotated[int, Option(metavar="N", help="How many episodes may fail before the job stops.")] = 0,
    step_timeout: Annotated[str, Option(metavar="TIME", help="A step that takes longer has hung; 0 waits.")] = "10m",
    envs_per_worker: Annotated[int, Option(metavar="N", help="The batch size of a policy that has `act`.")] = 1,
    gpus_per_worker: Annotated[float, Option(metavar="X", help="GPUs for each worker, such as 0.25.")] = 0,
    worker_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Replace a worker that takes more. By default, once it grows by 2 GB.")
    ] = None,
    shard_size: opt.ShardSize = None,
    row_group_size: opt.RowGroupSize = None,
    source_option: Annotated[
        list[str] | None, Option(metavar="K=V", help="An fsspec option for the checkpoint.")
    ] = None,
    storage_option: opt.StorageOption = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Play a few episodes, and predict time, size and memory.")
    ] = False,
    time_limit: opt.TimeLimit = None,
    address: opt.Address = None,
    workers: opt.Workers = None,
) -> Report:
    """Play episodes of an environment into a corpus. A second run plays only what is missing."""
    return rollmill.collect(
        env,
        corpus,
        episodes,
        seed=seed,
        name=name,
        env_kwargs=_arguments(env_kwargs, "--env-kwargs"),
        wrappers=wrappers or (),
        max_steps=max_steps,
        policy=policy,
        policy_kwargs=_arguments(policy_kwargs, "--policy-kwargs"),
        checkpoint=checkpoint,
        instruction=instruction,
        render=render,
        images=images,
        where=where,
        overwrite=overwrite,
        max_failures=max_failures,
        step_timeout=step_timeout,
        envs_per_worker=envs_per_worker,
        gpus_per_worker=gpus_per_worker,
        worker_memory=worker_memory,
        shard_size=shard_size,
        row_group_size=row_group_size,
        source_options=opt.key_values(source_option),
        storage_options=opt.key_values(storage_option),
        dry_run=dry_run,
        time_limit=time_limit,
        address=address,
        workers=workers,
    )


def render_status(report: Report) -> Iterator[str]:
    def shown(value: Any, text: str) -> str:
        return "" if value is None else text.format(value)

    def row(run: Report) -> tuple[Any, ...]:
        left, silence = run["seconds_left"], run["seconds_since_update"]
        return (
            run["name"],
            run["state"] or "",
            f"{run['done']:,}{shown(run['episodes'], '/{:,}')}",
            *(run[key] for key in ("kept", "filtered", "failed")),
            shown(run["rate"], "{:,.1f}" if (run["rate"] or 0) >= 1 else "{:.2g}"),
            "" if left is None else format_duration(left),
            shown(run["mean_return"], "{:,.4g}"),
            shown(run["success_rate"], "{:.1%}"),
            "" if silence is None else f"{format_duration(silence)} ago",
        )

    yield f"{report['corpus']} is at version {report['version']}, with {counted(len(report['runs']), 'dataset')}."
    header = ("dataset", "state", "played", "kept", "filtered", "failed", "episodes/s", "left", "return", "success")
    yield from table((*header, "updated"), map(row, report["runs"]))
    for run in report["runs"]:
        if run["failed"] and run["state"]:
            yield f"{run['name']}:"
            yield from _failures(run["failures"], run["failed"])


@command(render_status, "status s3://lab/my-corpus")
def status(corpus: opt.Snapshot, storage_option: opt.StorageOption = None) -> Report:
    """Show each collection run's progress, rate, mean return and success rate."""
    return rollmill.status(corpus, storage_options=opt.key_values(storage_option))


def render_replay(report: Report) -> Iterator[str]:
    for difference in report["differences"][:_LISTED]:
        when = "the reset" if difference["step"] is None else f"step {difference['step']}"
        what = f"{difference['column']}: " if difference["column"] else ""
        unseeded = " It had no seed, so the cause may be unrecorded randomness." if difference["seed"] is None else ""
        yield f"{difference['id']} first differs at {when}: {what}{difference['reason']}.{unseeded}"
    yield from (f"{count:,} skipped: {reason}" for reason, count in report["skipped_because"].items())
    outcomes = " + ".join(f"{report[key]:,} {key}" for key in ("identical", "different", "skipped"))
    yield f"{counted(report['episodes'], 'episode')} = {outcomes}"


@command(render_replay, "replay my-corpus --import ale_py --limit 100")
def replay(
    corpus: opt.Snapshot,
    where: opt.Where = None,
    limit: Annotated[int | None, Option(metavar="N", help="Only the first N episodes.")] = None,
    env: Annotated[str | None, Option("--env", metavar="ENV", help=f"{_ENV_HELP} By default, the stored id.")] = None,
    env_kwargs: EnvKwargs = None,
    wrappers: Wrappers = None,
    imports: Annotated[
        list[str] | None, Option("--import", metavar="MODULE", help="Registers the environment, or has its wrappers.")
    ] = None,
    tolerance: Annotated[float, Option(metavar="X", help="How far floating-point values may differ.")] = 0,
    storage_option: opt.StorageOption = None,
) -> Report:
    """Run recorded actions through the environment again, and report the first step that differs."""
    return rollmill.replay(
        corpus,
        where=where,
        limit=limit,
        env=env,
        env_kwargs=_arguments(env_kwargs, "--env-kwargs"),
        wrappers=wrappers,
        imports=imports or (),
        tolerance=tolerance,
        storage_options=opt.key_values(storage_option),
    )
