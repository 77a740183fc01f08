"""The `run` command."""

from collections.abc import Iterator

from ...operators.units import counted, format_duration
from ...pipelines.options.adding import JobFileOptions
from ...pipelines.reports.adding import JobFileReport
from .declaration import COMMANDS, add_command


def render(report: JobFileReport) -> Iterator[str]:
    if report["status"] == "submitted":
        yield f"Submitted {report['submission_id']}. To follow it:"
        yield f"  ray job logs --address {report['dashboard']} --follow {report['submission_id']}"
        return
    for step in report["steps"]:
        yield f"{step['step']}: {step['status']}"
        if len(step) > 2:  # It got far enough to report.
            yield from (f"  {line}".rstrip() for line in COMMANDS[step["step"]].render(step))
    ran = sum(step["status"] != "not run" for step in report["steps"])
    if ran:
        steps = counted(len(report["steps"]), "step")
        yield f"Ran {ran} of {steps} in {format_duration(report['seconds'])}: {report['status']}."


add_command("run", JobFileOptions, render, "run nightly.yaml --submit http://ray-head:8265")
