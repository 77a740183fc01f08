"""The log tells what a job did at night, also on its workers."""

import logging
import os
import re
from unittest import mock

import pytest
from support import cli
from support.commands import invoke
from support.episodes import write_corpus
from support.s3 import SECRET

import rollmill
from rollmill.errors import UserCodeError
from rollmill.operators.storage import Location, failures, outage_log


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
        rollmill.open(url)[:1].map(crash_once_then_fail, workers=1, progress=False)
    assert re.search(r"Lost the worker for .* on attempt 1: WorkerCrashedError", caplog.text)
    assert re.search(r"worker \S+:\d+: looking at e0", caplog.text)


@pytest.mark.slow
def test_each_commit_and_each_lost_race_is_logged(url, caplog):
    caplog.set_level(logging.INFO, "rollmill")
    write_corpus(url, [0, 1])
    create = Location.create

    def after_a_rival(location, data):
        with mock.patch.object(Location, "create", create):
            rollmill.tag(url, "first")
        patch.stop()
        return create(location, data)

    patch = mock.patch.object(Location, "create", after_a_rival)
    patch.start()
    rollmill.delete(url, "id = 'demo/e0'")

    lines = [line.replace(url, "URL") for line in caplog.messages if line.startswith(("Committed", "Lost"))]
    assert lines[:2] == ["Committed version 0 of URL: create", "Committed version 1 of URL: write, added 2"]
    assert lines[2].startswith("Committed version 2 of URL: tag")
    assert re.fullmatch(r"Lost the race for version 2 of URL to another tag; trying delete again in \S+ s", lines[3])
    assert lines[4:] == ["Committed version 3 of URL: delete, deleted 1"]


def test_gc_logs_what_it_expired_and_removed(url, caplog):
    caplog.set_level(logging.INFO, "rollmill")
    write_corpus(url, [0])
    rollmill.delete(url, "true")
    rollmill.gc(url, older_than=0, force=True, dry_run=True)
    assert not [line for line in caplog.messages if line.startswith(("Expired", "Removed"))]

    files = rollmill.gc(url, older_than=0, force=True)["removed_files"]

    assert f"Expired versions of {url}: 2 more; all before 2 but 0 tagged" in caplog.messages
    assert re.search(rf"Removed {files} files \(\S+ kB\) from \S+: \d+ in index/, \d+ in shards/", caplog.text)


def test_a_long_outage_gives_a_line_a_minute_and_no_secret(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "rollmill")
    monkeypatch.setattr(failures, "_retries", outage_log.OutageLog(failures._log))  # It remembers earlier outages.
    clock = mock.Mock(now=0, spec=["now"])
    fake = mock.Mock(monotonic=lambda: clock.now, sleep=lambda _: setattr(clock, "now", clock.now + 1))
    monkeypatch.setattr(failures, "time", fake)
    monkeypatch.setattr(outage_log, "time", fake)
    request = mock.Mock(side_effect=[ConnectionError("https://me:hunter2@host/a?Signature=hunter2")] * 100 + ["ok"])

    assert failures.retrying(request, "read", "https://host/a?token=hunter2", has_answered=True) == "ok"

    assert re.fullmatch(r"Trying again in 0\.0\d s to read https://host/a: ConnectionError: \S+", caplog.messages[0])
    assert len(caplog.messages) == 12
    assert caplog.messages[10].endswith("(59 more since the last line)")
    assert caplog.messages[11] == "An attempt has succeeded, after 30 more failed ones."
    assert "hunter2" not in caplog.text


@pytest.mark.slow
@pytest.mark.usefixtures("shared_ray")
def test_a_workers_retry_reaches_the_driver(bucket, proxy, caplog):
    caplog.set_level(logging.INFO, "rollmill")
    write_corpus(bucket)
    proxy.fail("503", "GET", "steps.parquet")

    assert rollmill.verify(bucket, workers=1, progress=False, storage_options=proxy.options)["ok"]

    assert proxy.faults_fired == 1
    retry = r"worker \S+: Trying again in \S+ s to read s3://\S+/steps.parquet: the store answered 503 \(SlowDown\)"
    assert re.search(retry, caplog.text)
    assert SECRET not in caplog.text
