"""The Ray that a job starts for itself, seen from outside."""

import json
import os
import signal

import pytest
from support import cli
from support.cluster import addresses, alive, family, kill, title
from support.episodes import write_corpus

import rollmill
from rollmill.errors import UsageError, WorkerError

# On the fourth episode it blocks its worker until the file `go` exists.
TRANSFORM = """
import os, time

def wait(episode):
    while episode.seed == 3 and not os.path.exists("go"):
        time.sleep(0.05)
    return episode
"""


@pytest.fixture
def command(tmp_path, url):
    write_corpus(tmp_path / "source", range(6))
    (tmp_path / "gate.py").write_text(TRANSFORM)
    return ["convert", "source", url, "--transform", "gate:wait", "--task-size", "1", "--json"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_it_stays_on_this_machine_and_ends_with_the_job(command, tmp_path, url, number):
    driver = cli.start(*command, "--workers", 2, cwd=tmp_path, start_new_session=True)
    processes = []
    try:
        cli.wait_until(lambda: driver.poll() is not None or cli.committed(url) >= 1)
        processes = family(driver.pid)
        titles = [title(process) for process in processes]
        assert any("raylet" in each for each in titles)
        assert not any("dashboard.py" in each or "ray-dashboard" in each for each in titles)
        assert addresses(processes) - {"::1"} == {"127.0.0.1"}

        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if number == signal.SIGINT else os.kill)(driver.pid, number)
        driver.wait()
        cli.wait_until(lambda: not alive(processes), seconds=30)
    finally:
        kill(family(driver.pid) if driver.poll() is None else processes)
    out, err = driver.communicate()

    if number != signal.SIGKILL:
        report = json.loads(out)
        assert (driver.returncode, report["status"], report["converted"]) == (1, "interrupted", cli.committed(url))
        assert "Traceback" not in err
    (tmp_path / "go").touch()
    cli.run(*command, "--workers", 0, cwd=tmp_path)
    assert rollmill.diff(tmp_path / "source", url)["equal"]


@pytest.mark.slow
def test_a_piece_killed_for_memory_fails_clearly_and_does_not_loop(command, tmp_path):
    always_full = {"RAY_memory_usage_threshold": "0.001", "RAY_min_memory_free_bytes": "-1"}
    report = cli.run_json(*command[:-1], "--workers", 1, cwd=tmp_path, env=os.environ | always_full, status=1)

    assert "killed 3 times because its node ran out of memory" in report["error"]["message"]


@pytest.mark.parametrize(
    ("address", "error", "message"),
    [("127.0.0.1:9", WorkerError, "nothing answers"), ("http://127.0.0.1:9", UsageError, "RAY_ADDRESS.*--submit")],
)
def test_a_wrong_address_is_reported_at_once(tmp_path, address, error, message):
    write_corpus(tmp_path)

    with pytest.raises(error, match=message):
        rollmill.verify(tmp_path, address=address)


def test_it_needs_no_settings_from_the_user_to_stay_on_this_machine(tmp_path, monkeypatch):
    """No Ray starts here: the test only looks at what it would have been started with."""
    import ray
    from ray._private import ray_constants

    seen = {}

    def look(**options):
        seen.update(options, **os.environ, binds_everywhere=ray_constants.ENABLE_RAY_CLUSTER)
        raise RuntimeError("not started")

    monkeypatch.setattr(ray, "init", look)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED")
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    monkeypatch.setenv("TMPDIR", "/scratch/a-cluster/a-user/slurm-job-123456/tmp")
    write_corpus(tmp_path)
    with pytest.raises(WorkerError, match="not started"):
        rollmill.verify(tmp_path, workers=1)

    assert (seen["_node_ip_address"], seen["binds_everywhere"], seen["RAY_AUTH_MODE"]) == ("127.0.0.1", False, "token")
    assert seen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == seen["RAY_USAGE_STATS_ENABLED"] == "0"
    assert seen["RAY_TMPDIR"] == "/tmp"  # Below that TMPDIR, the paths of its sockets would be too long.


@pytest.mark.parametrize(
    "part",
    [
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
        "ray._private.node.Node",
        "ray._private.node.Node.start_api_server",
        "ray._private.utils.get_entrypoint_name",
        "ray._raylet.AuthenticationTokenLoader",
    ],
)
def test_a_ray_that_lacks_a_private_part_is_refused_before_it_starts(tmp_path, monkeypatch, part):
    monkeypatch.setattr("ray.init", lambda **options: pytest.fail("Ray was started"))
    monkeypatch.delattr(part)
    write_corpus(tmp_path)

    with pytest.raises(WorkerError, match=rf"Ray \S+ has no {part}.*--workers 0"):
        rollmill.verify(tmp_path, workers=1)
