"""The `run` command."""

from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

import rollmill

from ..operators.units import counted, format_duration
from . import options as opt
from .app import RENDERERS, Report, command


def render(report: Report) -> Iterator[str]:
    if report["status"] == "submitted":
        yield f"Submitted {report['submission_id']}. To follow it:"
        yield f"  ray job logs --address {report['dashboard']} --follow {report['submission_id']}"
        return
    for step in report["steps"]:
        yield f"{step['step']}: {step['status']}"
        if len(step) > 2:  # It got far enough to report.
            yield from (f"  {line}".rstrip() for line in RENDERERS[step["step"]](step))
    if ran := sum(step["status"] != "not run" for step in report["steps"]):
        steps = counted(len(report["steps"]), "step")
        yield f"Ran {ran} of {steps} in {format_duration(report['seconds'])}: {report['status']}."


@command(render, "run nightly.yaml --submit http://ray-head:8265")
def run(
    job: Annotated[str, Argument(metavar="JOB.yaml", help="A job file.", show_default=False)],
    submit: Annotated[
        str | None, Option(metavar="URL", help="Run it on the cluster that has this Ray dashboard.")
    ] = None,
    detach: Annotated[bool, Option("--detach", help="With --submit, do not wait for the job.")] = False,
    source_option: opt.SourceOption = None,
    storage_option: opt.StorageOption = None,
    dry_run: opt.DryRun = False,
    time_limit: opt.TimeLimit = None,
    address: opt.Address = None,
    workers: opt.Workers = None,
) -> Report:
    """Run the steps of a job file in order, up to the first that fails."""
    return rollmill.run(
        job,
        submit=submit,
        detach=detach,
        source_options=opt.key_values(source_option),
        storage_options=opt.key_values(storage_option),
        dry_run=dry_run,
        time_limit=time_limit,
        address=address,
        workers=workers,
    )
