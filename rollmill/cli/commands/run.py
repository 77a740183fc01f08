"""The `run` command."""

from collections.abc import Iterator

from ...operators.strict_json import to_strict_json
from ...operators.units import counted, format_duration
from ...pipelines.options.adding import JobFileOptions
from ...pipelines.reports.adding import JobFileReport
from .declaration import COMMANDS, AnyReport, add_command

_RESULT_WIDTH = 200


def _render_step(job: str, report: AnyReport) -> Iterator[str]:
    if "cells" in report:
        for cell in report["cells"]:
            if len(cell) > 2:
                yield from _render_step(job, cell)
            else:
                yield f"{cell['name']}: {cell['status']}"
    elif job in COMMANDS:
        yield from COMMANDS[job].render(report)
    else:
        yield f"{report['function']} returned {to_strict_json(report['result']):.{_RESULT_WIDTH}}"


def render(report: JobFileReport) -> Iterator[str]:
    if report["status"] == "submitted":
        yield f"Submitted {report['submission_id']}. To follow it:"
        yield f"  ray job logs --address {report['dashboard']} --follow {report['submission_id']}"
        return
    for step in report["steps"]:
        yield f"{step['step']}: {step['status']}"
        if len(step) > 2:  # It got far enough to report.
            yield from (f"  {line}".rstrip() for line in _render_step(step["step"], step))
    ran = sum(step["status"] != "not run" for step in report["steps"])
    if ran:
        steps = counted(len(report["steps"]), "step")
        yield f"Ran {ran} of {steps} in {format_duration(report['seconds'])}: {report['status']}."
    advice = report.get("advice")
    if advice:
        yield advice


add_command("run", JobFileOptions, render, "run nightly.yaml --submit http://ray-head:8265")
