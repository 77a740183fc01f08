from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from ...operators.errors import NotFoundError, UsageError
from ...operators.options import document
from ...operators.units import parse_duration
from ..jobs import function_of
from ..options.adding import JobFileOptions
from ..reports.adding import JobFileReport, StepReport
from ..runtime import Interrupted, worst
from ..runtime.job import job
from ..runtime.scheduling.stopping import interrupting_on_sigterm
from . import submission
from .steps import JobFile, JobStep, options_of, parse


@job(JobFileOptions)
def run(options: JobFileOptions) -> JobFileReport:
    """Run the steps of a job file, or of a dict like one, in order and up to the first that fails.

    Paths and modules are found from the file's folder. Options given here win over the file's.

    Args:
        submit: The URL of a Ray dashboard, to run the job there through the Jobs API.
        detach: Return as soon as the job is submitted.
    """
    if options.detach and not options.submit:
        raise UsageError("--detach leaves a submitted job running, so it needs --submit URL.")
    if options.submit and options.address:
        raise UsageError("--address runs the job from here, and --submit on the cluster. Give one of them.")
    if isinstance(options.job, Mapping):
        return _start(_with_overrides(document.Value.of(options.job, "The job"), options), options, None)
    path = Path(os.fspath(options.job)).expanduser()
    if path.name == submission.SUBMISSION_FILE:
        return _run_steps(submission.unpack(path), options.progress)
    parsed = _with_overrides(document.read(path), options)
    is_piped = path.absolute().is_relative_to("/dev/fd") or path == Path("/dev/stdin")
    with contextlib.chdir("." if is_piped else path.parent):
        return _start(parsed, options, path.name)


def _with_overrides(root: document.Value, options: JobFileOptions) -> JobFile:
    overrides = {key: getattr(options, key) for key in ("source_options", "storage_options", "address")}
    overrides = {key: value for key, value in overrides.items() if value}
    if options.workers is not None:
        overrides["workers"] = options.workers
    parsed = parse(root, overrides)
    if options.time_limit is not None:
        parsed = replace(parsed, time_limit=parse_duration(options.time_limit))
    return replace(parsed, dry_run=options.dry_run or parsed.dry_run)


def _start(job: JobFile, options: JobFileOptions, file_name: str | None) -> JobFileReport:
    with interrupting_on_sigterm():
        if options.submit:
            return submission.submit(job, file_name, options.submit, detach=options.detach, progress=options.progress)
        return _run_steps(job, options.progress)


def _run_steps(job: JobFile, progress: bool) -> JobFileReport:
    started = time.monotonic()
    reports: list[StepReport] = [{"step": step.job, "status": "not run"} for step in job.steps]

    def summary(*others: str) -> JobFileReport:
        status = worst([*others, *(report["status"] for report in reports)])
        seconds = round(time.monotonic() - started, 3)
        return {"status": status, "dry_run": job.dry_run, "seconds": seconds, "steps": reports}

    for number, (step, report) in enumerate(zip(job.steps, reports, strict=True), start=1):
        left = None
        if job.time_limit is not None:
            left = job.time_limit - (time.monotonic() - started)
            if left <= 0:
                return summary("stopped")
        if job.dry_run and "dry_run" not in options_of(step.job):
            continue
        if progress and len(job.steps) > 1:
            print(f"Step {number} of {len(job.steps)}: {step.job}", file=sys.stderr, flush=True)
        try:
            report |= cast(StepReport, function_of(step.job)(**_keywords(step, left, job.dry_run, progress)))
        except (Exception, KeyboardInterrupt) as error:
            if job.dry_run and number > 1 and isinstance(error, NotFoundError):
                continue  # An earlier step would have made it.
            failure: Any = Interrupted() if type(error) is KeyboardInterrupt else error
            report |= cast(StepReport, getattr(failure, "report", None) or {})
            report["status"] = "interrupted" if isinstance(failure, Interrupted) else "failed"
            failure.report = summary()
            raise failure from error.__cause__
        if report["status"] == "fault":
            break
    return summary()


def _keywords(step: JobStep, seconds_left: float | None, dry_run: bool, progress: bool) -> dict[str, object]:
    keywords, known = dict(step.options), options_of(step.job)
    if seconds_left is not None and "time_limit" in known:
        own = keywords.get("time_limit")
        if own is not None:
            seconds_left = min(seconds_left, parse_duration(own))
        keywords["time_limit"] = seconds_left
    if dry_run:
        keywords["dry_run"] = True
    if not progress and "progress" in known:
        keywords["progress"] = False
    return keywords
