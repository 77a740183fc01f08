from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ...operators.errors import UsageError
from ...operators.options import document
from ...operators.units import parse_duration
from ..options.adding import JobFileOptions
from ..reports.adding import JobFileReport
from ..runtime.job import job
from ..runtime.scheduling.stopping import interrupting_on_sigterm
from . import submission
from .execution import JobExecution
from .steps import JobFile, parse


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
        return JobExecution(submission.unpack(path), options.progress).run()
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
        return JobExecution(job, options.progress).run()
