"""The `collect`, `status` and `replay` commands."""

from collections.abc import Iterator
from typing import Any

from ...operators.units import counted, format_duration, format_size
from ...pipelines.options.adding import CollectOptions
from ...pipelines.options.checking import ReplayOptions
from ...pipelines.options.looking import StatusOptions
from .declaration import Report, add_command, was_stopped
from .output import table

_LISTED = 10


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


add_command(
    "collect",
    CollectOptions,
    render_collect,
    "collect CartPole-v1 my-corpus --episodes 1000 --policy my_code:make_policy",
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


add_command("status", StatusOptions, render_status, "status s3://lab/my-corpus")


def render_replay(report: Report) -> Iterator[str]:
    for difference in report["differences"][:_LISTED]:
        when = "the reset" if difference["step"] is None else f"step {difference['step']}"
        what = f"{difference['column']}: " if difference["column"] else ""
        unseeded = " It had no seed, so the cause may be unrecorded randomness." if difference["seed"] is None else ""
        yield f"{difference['id']} first differs at {when}: {what}{difference['reason']}.{unseeded}"
    yield from (f"{count:,} skipped: {reason}" for reason, count in report["skipped_because"].items())
    outcomes = " + ".join(f"{report[key]:,} {key}" for key in ("identical", "different", "skipped"))
    yield f"{counted(report['episodes'], 'episode')} = {outcomes}"


add_command("replay", ReplayOptions, render_replay, "replay my-corpus --import ale_py --limit 100")
