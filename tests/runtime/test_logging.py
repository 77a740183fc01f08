"""The log tells what a job did at night, also on its workers."""

import logging
import os
import re

import pytest
from support import cli
from support.commands import invoke
from support.episodes import write_corpus

import rollmill
from rollmill.errors import UserCodeError


def test_verbose_logs_on_stderr_and_leaves_the_report_alone(url):
    write_corpus(url)
    quiet, verbose = invoke("verify", url, "--json"), invoke("verify", url, "--json", "--verbose")

    assert "INFO" not in quiet.stderr
    assert verbose.stdout.startswith('{"status": "done"')
    assert re.search(rf"(?m)^\d{{4}}-\S+ INFO verify began on {re.escape(url)}$", verbose.stderr)
    assert re.search(r"INFO verify ended after .* s: done, .*episodes \d", verbose.stderr)


def test_the_log_holds_no_secret(caplog):
    caplog.set_level(logging.INFO, "rollmill")
    with pytest.raises(rollmill.RollmillError):
        rollmill.info("nowhere://user:hunter2@host/corpus", storage_options={"secret": "hunter2"})
    assert "info ended" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.slow
def test_nothing_is_logged_unless_asked(url):
    failed = cli.run("info", url, status=1)
    assert len(failed.stderr.splitlines()) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("shared_ray")
def test_lost_workers_and_what_workers_log_reach_the_driver(url, tmp_path, caplog):
    caplog.set_level(logging.INFO, "rollmill")
    write_corpus(url)

    def crash_once_then_fail(episode):
        if not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os._exit(1)
        logging.getLogger("rollmill.test").info("looking at %s", episode.key)
        raise ValueError

    with pytest.raises(UserCodeError):
        rollmill.open(url)[:1].map(crash_once_then_fail, workers=2, progress=False)
    assert re.search(r"Lost the worker for .* on attempt 1: WorkerCrashedError", caplog.text)
    assert re.search(r"worker \S+:\d+: looking at e0", caplog.text)
