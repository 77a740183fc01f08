"""Running the steps of a job file in order."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Mapping
from typing import Any, cast

from ...operators.errors import NotFoundError
from ...operators.storage import Location
from ...operators.units import parse_duration, printable
from ..reports.adding import JobFileReport, StepReport
from ..runtime import Interrupted, worst
from ..runtime.ray.room import local_cores
from ..runtime.ray.session import keeping_private_ray
from . import call
from .advice import advice_on
from .cells import run_cells
from .steps import CALL, JobFile, JobStep, function_of_step, options_of


class JobExecution:
    def __init__(self, job: JobFile, progress: bool) -> None:
        self._job, self._progress = job, progress
        self._started = time.monotonic()
        self._reports: list[dict[str, Any]] = [{"step": step.job, "status": "not run"} for step in job.steps]

    def run(self) -> JobFileReport:
        steps = self._job.steps
        for step in steps:
            if step.job == CALL:  # A mistyped name should not wait for the hours of work before it.
                call.bind(step.options["function"], step.options.get("url"), step.options.get("kwargs"))
        cpus = max(step.options.get("workers") or local_cores() for step in steps)
        with keeping_private_ray(cpus):
            return self._run_steps()

    def _run_steps(self) -> JobFileReport:
        job = self._job
        deadline = math.inf
        if job.time_limit is not None:
            deadline = self._started + job.time_limit
        for place, (step, report) in enumerate(zip(job.steps, self._reports, strict=True)):
            if time.monotonic() >= deadline:
                return self._summary("stopped")
            if job.dry_run and "dry_run" not in options_of(step.job) and not self._deletes_findings_of(place):
                continue
            if len(job.steps) > 1:
                self._tell(f"Step {place + 1} of {len(job.steps)}: {step.job}")
            try:
                self._run_step(place, _earlier(deadline, step.options.get("time_limit")))
            except (Exception, KeyboardInterrupt) as error:
                if job.dry_run and place and isinstance(error, NotFoundError):
                    continue  # An earlier step would have made it.
                failure: Any = error
                if type(error) is KeyboardInterrupt:
                    failure = Interrupted()
                if not step.cells:
                    report |= getattr(failure, "report", None) or {}
                report["status"] = _status_after(failure)
                failure.report = self._summary(error=failure)
                raise failure from error.__cause__
            if place and self._deletes_findings_of(place - 1):
                _settle_findings(self._reports[place - 1])
            goes_on = step.on_fault == "continue" or (not step.on_fault and self._deletes_findings_of(place))
            if report["status"] == "fault" and not goes_on:
                break
        return self._summary()

    def _run_step(self, place: int, deadline: float) -> None:
        step, report = self._job.steps[place], self._reports[place]
        if step.cells:
            self._run_matrix(step, report, deadline)
            return
        keywords = self._keywords(step.job, step.options, deadline)
        if step.job == CALL:
            keywords["steps"] = self._reports[:place]
        if self._job.dry_run and self._deletes_findings_of(place):  # It shows what would go, and saves no file.
            del keywords["dry_run"], keywords["output"]
        if self._job.dry_run and place and self._deletes_findings_of(place - 1):
            keywords["findings"] = self._reports[place - 1]
        report |= function_of_step(step.job)(**keywords)

    def _run_matrix(self, step: JobStep, report: dict[str, Any], deadline: float) -> None:
        """A cell that fails does not hold up the others. The first such error then ends the job."""
        cells = report["cells"] = [{"name": cell["name"], "status": "not run"} for cell in step.cells]
        errors: dict[int, BaseException] = {}
        function = function_of_step(step.job)

        def run(number: int, changes: Mapping[str, Any]) -> None:
            cell = cells[number]
            if time.monotonic() >= deadline or any(each["status"] == "interrupted" for each in cells):
                return
            try:
                cell |= function(**{**self._keywords(step.job, step.cells[number], deadline), **changes})
            except (Exception, KeyboardInterrupt) as error:
                errors[number] = error
                cell |= getattr(error, "report", None) or {}
                cell["status"] = _status_after(error)
            ended = sum(each["status"] != "not run" for each in cells)
            self._tell(f"{ended} of {len(cells)} cells. {cell['name']}: {cell['status']}")

        was_signalled = run_cells(step.cells, run, dry_run=self._job.dry_run or step.options.get("dry_run", False))
        statuses = [cell["status"].replace("not run", "stopped") for cell in cells]
        if errors:
            raise errors[statuses.index(worst(statuses))]
        if was_signalled:
            raise Interrupted
        report["status"] = worst(statuses)

    def _keywords(self, job: str, options: Mapping[str, Any], deadline: float) -> dict[str, Any]:
        keywords, known = dict(options), options_of(job)
        if deadline < math.inf and "time_limit" in known:
            keywords["time_limit"] = max(0.0, deadline - time.monotonic())
        if self._job.dry_run:
            keywords["dry_run"] = True
        if not self._progress and "progress" in known:
            keywords["progress"] = False
        return keywords

    def _deletes_findings_of(self, place: int) -> bool:
        """Whether this step is a `lint`, and the next deletes what it found."""
        pair = self._job.steps[place : place + 2]
        if [step.job for step in pair] != ["lint", "delete"]:
            return False
        saved, read = pair[0].options.get("output"), pair[1].options.get("findings")
        if saved is None or read is None or isinstance(read, Mapping):
            return False
        if pair[1].options.get("dry_run") and not self._job.dry_run:  # The later steps would meet the bad episodes.
            return False
        options = pair[0].options.get("storage_options")
        return Location.parse(saved, options) == Location.parse(read, options)

    def _tell(self, line: str) -> None:
        if self._progress:
            print(printable(line) + "\n", end="", file=sys.stderr, flush=True)  # One write, as threads print too.

    def _summary(self, *others: str, error: BaseException | None = None) -> JobFileReport:
        steps = cast(list[StepReport], self._reports)
        status = worst([*others, *(step["status"] for step in steps)])
        return {
            "status": status,
            "dry_run": self._job.dry_run,
            "seconds": round(time.monotonic() - self._started, 3),
            "steps": steps,
            "advice": advice_on(self._reports, status, error),
        }


def _earlier(deadline: float, time_limit: float | str | None) -> float:
    if time_limit is None:
        return deadline
    return min(deadline, time.monotonic() + parse_duration(time_limit))


def _status_after(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return "failed"


def _settle_findings(lint: dict[str, Any]) -> None:
    """Findings whose episodes are deleted need nobody. One about a whole dataset remains a fault."""
    if lint["status"] == "fault" and all(finding["episode"] for finding in lint["findings"]):
        lint["status"] = "done"
        if lint["remaining"]:
            lint["status"] = "stopped"
