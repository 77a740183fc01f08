"""Running the real command line."""

import json
import subprocess
import sys
import time

import rollmill

COMMAND = [sys.executable, "-m", "rollmill"]


def run(*arguments, status=0, **options):
    """Run a command to its end, and check its exit status and that it shows no traceback."""
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr or "--debug" in arguments, result.stderr
    return result


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes | options)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def committed(url):
    """How many episodes a corpus has, if it exists yet."""
    try:
        return len(rollmill.open(url))
    except rollmill.errors.NotFoundError:
        return 0
