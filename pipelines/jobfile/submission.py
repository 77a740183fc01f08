"""Running a job file on a cluster through Ray's Jobs API.

Ray shows a job's command and variables in its logs, its dashboard and process lists. So the steps and the storage
settings travel in a file instead, which the job's driver removes as it starts.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import secrets
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ...operators.errors import RollmillError, UsageError, WorkerError, describe
from ...operators.storage.failures import without_secrets
from ...operators.storage.handover import storage_variables, taking_over
from ..reports.adding import JobFileReport
from ..runtime import Interrupted
from ..runtime.ray.session import JOB_CONFIG_VARIABLE
from ..runtime.ray.user_folder import packed
from ..runtime.ray.worker import environment, set_variables
from .steps import JobFile, JobStep

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

SUBMISSION_FILE = ".rollmill-submitted.json"
_REPORT_START = '{"status": '
_PLACES = ("url", "dest", "output", "a", "b")
_POLL_SECONDS, _PATIENCE_SECONDS = 1, 60


def submit(job: JobFile, file_name: str | None, url: str, *, detach: bool, progress: bool) -> JobFileReport:
    """Send the job with the current folder, less the job file, which may hold secrets."""
    if not url.startswith(("http://", "https://")):
        raise UsageError(f"Expected the URL of Ray's dashboard, such as http://HOST:8265, found {url!r}.")
    _refuse_relative_places(job)
    id, shown = f"rollmill-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}", without_secrets(url)
    try:
        plain = asdict(job)
        # An earlier rollmill on the cluster can run a job that uses none of the later fields.
        plain["steps"] = [{key: value for key, value in step.items() if value} for step in plain["steps"]]
        variables = storage_variables(json.dumps(plain, default=os.fspath))
        submission = json.dumps({"id": id, "job": plain, "variables": variables}, default=os.fspath)
    except TypeError as error:
        raise UsageError("A submitted job takes only plain values. Name functions as module:function.") from error
    command = f"exec python -m rollmill run {SUBMISSION_FILE} --json"
    if logging.getLogger(__name__).isEnabledFor(logging.INFO):
        command += " --verbose"
    with packed(Path.cwd()) as folder, _client(url) as client:
        (folder / (file_name or SUBMISSION_FILE)).unlink(missing_ok=True)
        (folder / SUBMISSION_FILE).write_text(submission)
        client.submit_job(
            entrypoint=command,
            submission_id=id,
            runtime_env={"working_dir": str(folder), "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "60"}},
        )
    submitted: JobFileReport = {"status": "submitted", "submission_id": id, "dashboard": shown, "steps": []}
    if detach:
        return submitted
    try:
        log, message = _follow(client, id, progress)
    except KeyboardInterrupt:
        client.stop_job(id)
        log, message = _follow(client, id, progress=False)
    return _outcome(log, message, submitted)


def unpack(path: Path) -> JobFile:
    """On the cluster: the job, with the submitter's storage settings in force."""
    submission = json.loads(path.read_text())
    path.unlink()
    set_variables(taking_over(submission["variables"]))
    if config := json.loads(os.environ.get(JOB_CONFIG_VARIABLE, "{}")):
        config["runtime_env"].pop("working_dir", None)  # Other nodes get a fresh copy, without the submission.
        os.environ[JOB_CONFIG_VARIABLE] = json.dumps(config)
    steps = [JobStep(**step) for step in submission["job"]["steps"]]
    for step in steps:
        for options in (step.options, *step.cells):
            options.pop("address", None)
    return JobFile(**submission["job"] | {"steps": steps})


def _refuse_relative_places(job: JobFile) -> None:
    for step in job.steps:
        places = [step.options.get(key) for key in _PLACES]
        if step.job == "convert":
            places += [source["path"] for source in step.options["source"]]
        else:
            places.append(step.options.get("source"))
        for place in map(os.fspath, filter(None, places)):
            if "://" not in place and not os.path.isabs(place):
                raise UsageError(
                    f"`{step.job}` names the relative path {place!r}, but a submitted job runs on the cluster, in a "
                    "folder that is removed afterwards. Use a bucket, or an absolute path on a shared disk."
                )


@contextlib.contextmanager
def _client(url: str) -> Iterator[JobSubmissionClient]:
    disabled = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with environment({"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}):  # Ray prefers them to `url`.
            from ray.job_submission import JobSubmissionClient

            yield JobSubmissionClient(url.rstrip("/"))
    except Exception as error:
        raise WorkerError(
            without_secrets(f"Cannot submit to {url}: {describe(error).splitlines()[0].rstrip('.')}. ")
            + "It needs Ray's dashboard there, its token in RAY_AUTH_TOKEN, and `rollmill[cluster]` installed here."
        ) from error
    finally:
        logging.disable(disabled)


def _follow(client: JobSubmissionClient, id: str, progress: bool) -> tuple[list[str], str]:
    """The job's log and Ray's last word on it, once it has ended."""
    shown, answered = 0, time.monotonic()
    while True:
        try:
            info = client.get_job_info(id)
            log = client.get_job_logs(id).split("\n")[:-1]
        except (OSError, RuntimeError) as error:
            if time.monotonic() - answered > _PATIENCE_SECONDS:
                raise WorkerError(
                    f"Lost contact with job {id} ({describe(error)}). It may still be running; submitting it again "
                    "does no harm."
                ) from error
        else:
            answered = time.monotonic()
            end = next((number for number, line in enumerate(log) if line.startswith(_REPORT_START)), len(log))
            if progress and end > shown:
                print(*log[shown:end], sep="\n", file=sys.stderr, flush=True)
            shown = end
            if info.status.is_terminal():
                return log, info.message or str(info.status)
        time.sleep(_POLL_SECONDS)


def _outcome(log: list[str], message: str, submitted: JobFileReport) -> JobFileReport:
    lines = [line for line in log if line.startswith(_REPORT_START)]
    if not lines:
        raise WorkerError(
            f"Job {submitted['submission_id']} ended without a report: {message.splitlines()[0]}\n"
            "What it committed is kept. Check that the cluster has rollmill, and submit it again."
        )
    report: dict[str, Any] = {**submitted, **json.loads(lines[-1])}
    error = report.pop("error", None)
    if not error:
        return cast(JobFileReport, report)
    failure: RollmillError | Interrupted = _error_class(error["code"])(error["message"])
    if isinstance(failure, RollmillError):  # A cluster may have an earlier rollmill, which gives neither.
        failure.file, failure.reason = error.get("file"), error.get("reason")
    failure.report = report
    raise failure


def _error_class(code: str) -> type[RollmillError] | type[Interrupted]:
    if code == "interrupted":
        return Interrupted
    kinds = [RollmillError]
    for kind in kinds:
        if kind.code == code:
            return kind
        kinds += kind.__subclasses__()
    return RollmillError
