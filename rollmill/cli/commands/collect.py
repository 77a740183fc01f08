"""The `collect`, `status`, `report` and `replay` commands."""

from collections.abc import Iterator

from ...operators.units import counted, format_duration, format_size
from ...pipelines.options.adding import CollectOptions
from ...pipelines.options.checking import ReplayOptions
from ...pipelines.options.looking import ReportOptions, StatusOptions
from ...pipelines.reports.adding import Averages, CollectReport, FailedEpisode, Prediction
from ...pipelines.reports.checking import ReplayDifference, ReplayReport
from ...pipelines.reports.evaluation_text import cells_of
from ...pipelines.reports.looking import DatasetProgress, EvaluationReport, StatusReport
from .declaration import add_command
from .output import table
from .phrases import MOST_LISTED, STOPPED, nonzero_counts, was_stopped


def _success(averages: Averages, played: int) -> str:
    rate = _shown(averages["success_rate"], "{:.1%}")
    if rate and averages["labelled"] < played:
        return f"{rate} of {averages['labelled']:,} labelled"
    return rate


def _averages(averages: Averages, played: int) -> str:
    parts = [
        _shown(averages["mean_steps"], "mean length {:,.1f}"),
        _shown(averages["mean_return"], "mean return {:,.4g}"),
    ]
    if averages["labelled"]:
        parts.append(f"success {_success(averages, played)}")
    return ", ".join(filter(None, parts))


def _shown(value: float | None, template: str) -> str:
    if value is None:
        return ""
    return template.format(value)


def _failures(failures: list[FailedEpisode], count: int) -> Iterator[str]:
    for failure in failures[:MOST_LISTED]:
        yield f"  failed: episode {failure['episode']}, seed {failure['seed']}: {failure['reason']}"
    if count > MOST_LISTED:
        yield f"  failed: {count - MOST_LISTED:,} more; --json lists up to 100"


def _render_prediction(prediction: Prediction) -> Iterator[str]:
    yield f"  tried {prediction['tried']:,}: {_averages(prediction, prediction['tried'])}"
    yield f"  time: about {format_duration(prediction['seconds'])} on {counted(prediction['workers'], 'worker')}"
    yield f"  size: about {format_size(prediction['bytes'])} for {counted(prediction['kept'], 'kept episode')}"
    yield f"  memory: about {format_size(prediction['memory_per_worker'])} for each worker"


def render_collect(report: CollectReport) -> Iterator[str]:
    yield from (f"warning: {warning}" for warning in report["warnings"])
    if "prediction" in report:
        yield f"{report['name']}: {report['remaining']:,} of {counted(report['episodes'], 'episode')} to play"
        yield from _render_prediction(report["prediction"])
        yield "Dry run: nothing changed."
        return
    terms = {
        "already there": report["already_there"],
        "filtered": report["filtered"],
        "failed": report["failed"],
        "not reached": report["remaining"],
    }
    outcomes = " + ".join([f"{report['collected']:,} collected", *nonzero_counts(terms)])
    yield f"{report['name']}: {counted(report['episodes'], 'episode')} = {outcomes}"
    totals = report["dataset"]
    averages = _averages(totals, totals["kept"] + totals["filtered"])
    if averages:
        yield f"  {totals['kept']:,} kept, with {counted(totals['steps'], 'step')}; {averages}"
    if report["status"] != "failed" or report["failed"] > 1:
        yield from _failures(report["failures"], totals["failed"])
    if report["already_there"] == report["episodes"] and not report["workers"]:
        yield f"Nothing to do: {report['corpus']} is up to date."
    elif report["version"] is not None:
        yield f"{report['corpus']} is at version {report['version']}, after {format_duration(report['seconds'])}."
    if was_stopped(report):
        yield STOPPED


add_command(
    "collect",
    CollectOptions,
    render_collect,
    "collect CartPole-v1 my-corpus --episodes 1000 --policy my_code:make_policy",
)


def _status_row(run: DatasetProgress) -> tuple[object, ...]:
    left = updated = ""
    if run["seconds_left"] is not None:
        left = format_duration(run["seconds_left"])
    if run["seconds_since_update"] is not None:
        updated = f"{format_duration(run['seconds_since_update'])} ago"
    rate = _shown(run["rate"], "{:.2g}")
    if run["rate"] and run["rate"] >= 1:
        rate = f"{run['rate']:,.1f}"
    return (
        run["name"],
        run["state"] or "",
        f"{run['done']:,}{_shown(run['episodes'], '/{:,}')}",
        run["kept"],
        run["filtered"],
        run["failed"],
        rate,
        left,
        _shown(run["mean_return"], "{:,.4g}"),
        _success(run, run["kept"] + run["filtered"]),
        updated,
    )


def render_status(report: StatusReport) -> Iterator[str]:
    yield f"{report['corpus']} is at version {report['version']}, with {counted(len(report['runs']), 'dataset')}."
    header = ("dataset", "state", "played", "kept", "filtered", "failed", "episodes/s", "left", "return", "success")
    yield from table((*header, "updated"), map(_status_row, report["runs"]))
    for run in report["runs"]:
        if run["failed"] and run["state"]:
            yield f"{run['name']}:"
            yield from _failures(run["failures"], run["failed"])


add_command("status", StatusOptions, render_status, "status s3://lab/my-corpus")


def render_report(report: EvaluationReport) -> Iterator[str]:
    if report["text"] and not report["output"]:
        yield from report["text"].splitlines()
        return
    yield from table(*cells_of(report))
    if not report["rows"]:
        yield "No episodes."
    yield from report["warnings"]
    if report["output"]:
        yield f"Wrote {report['output']}."


add_command("report", ReportOptions, render_report, "report my-corpus --by task,checkpoint")


def _difference_line(difference: ReplayDifference) -> str:
    when, what = "the reset", difference["reason"]
    if difference["step"] is not None:
        when = f"step {difference['step']}"
    if difference["column"]:
        what = f"{difference['column']}: {what}"
    line = f"{difference['id']} first differs at {when}: {what}."
    if difference["seed"] is None:
        line += " It had no seed, so the cause may be unrecorded randomness."
    return line


def render_replay(report: ReplayReport) -> Iterator[str]:
    yield from map(_difference_line, report["differences"][:MOST_LISTED])
    yield from (f"{count:,} skipped: {reason}" for reason, count in report["skipped_because"].items())
    outcomes = f"{report['identical']:,} identical + {report['different']:,} different + {report['skipped']:,} skipped"
    yield f"{counted(report['episodes'], 'episode')} = {outcomes}"


add_command("replay", ReplayOptions, render_replay, "replay my-corpus --import ale_py --limit 100")
