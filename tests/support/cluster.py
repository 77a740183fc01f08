"""A real Ray cluster on loopback, around a head from `ray start`, whose nodes can be killed one by one."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import psutil

from support.cli import wait_until
from support.s3 import free_port

PROGRAMS = Path(sys.executable).parent
_NODE_SCRIPT = Path(__file__).parents[2] / "cluster/local/node.py"
# A lost node is noticed in seconds rather than in a minute.
_SETTINGS = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "4",
    "RAY_agent_register_timeout_ms": "120000",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "150",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "150",
    "RAY_metrics_report_interval_ms": "1000",
    "RAY_enable_worker_prestart": "0",
}


def alive(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_alive(process)]


def family(pid):
    with contextlib.suppress(psutil.Error):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def is_working(process):
    """Whether it is a Ray worker that has a job's piece, or is its actor."""
    return title(process).startswith(("ray::run_piece", "ray::RollmillWorker"))


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def addresses(processes):
    """The address at each end of every socket that these processes hold."""
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            sockets = process.net_connections("inet")
            found |= {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}
    return found


@dataclass
class Node:
    process: subprocess.Popen
    log: Path

    def comes_up(self):
        wait_until(lambda: "Ray runtime started" in self.log.read_text() or self.process.poll() is not None)
        return self.process.poll() is None

    def wait(self):
        assert self.comes_up(), self.log.read_text()
        return self

    def kill(self):
        kill(family(self.process.pid))
        self.process.wait()


class Cluster:
    """A head without cores, and workers with one each. They know nothing of the store or the user's folder."""

    host = "127.0.0.1"

    def __init__(self, workers):
        assert Path.home().joinpath("ray_bootstrap_config.yaml").exists(), "Ray must not look for a cloud"
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # Its sockets need a short path.
        self.token = secrets.token_hex(32)
        self.client_environment = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}
        self.size, self.head, self.workers = workers, None, []

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        for _ in range(3):  # Like any node, it gives its agents only 15 s to start, which a busy machine can miss.
            self._launch_head()
            if self.head.comes_up():
                break
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.head.process.pid, signal.SIGKILL)  # What it had started.
        self.head.wait()
        for _ in range(self.size):
            self.add_node().wait()

    def _launch_head(self):
        port, dashboard, self._metrics_port = free_port(), free_port(), free_port()
        self.address, self.dashboard = f"{self.host}:{port}", f"http://127.0.0.1:{dashboard}"
        self.head = self._launch(
            *(PROGRAMS / "ray", "start", "--head", "--block", "--disable-usage-stats", "--no-monitor"),
            *(f"--node-ip-address={self.host}", "--dashboard-host=127.0.0.1", f"--temp-dir={self.folder}"),
            *("--num-cpus=0", "--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"),
            *(f"--port={port}", f"--dashboard-port={dashboard}", f"--metrics-export-port={self._metrics_port}"),
            *(f"--ray-client-server-port={free_port()}", f"--dashboard-agent-listen-port={free_port()}"),
        )

    def add_node(self, *options, **variables):
        command = [sys.executable, _NODE_SCRIPT, self.address, self.folder, *options]
        self.workers.append(self._launch(*command, **variables))
        return self.workers[-1]

    def sender(self, request):
        """The node and the worker that a request to the proxy came from, if they are still there."""
        for node in self.workers:
            for process in family(node.process.pid):
                with contextlib.suppress(psutil.Error):
                    if any(s.laddr.port == request.client_port and s.raddr for s in process.net_connections("tcp")):
                        return node, process
        return None

    def metrics(self):
        """What Prometheus would scrape from the head."""
        request = urllib.request.Request(f"http://127.0.0.1:{self._metrics_port}/metrics")
        request.add_header("Authorization", f"Bearer {self.token}")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.read().decode()

    def remove_node(self, node):
        self.workers.remove(node)
        node.kill()

    def kill(self):
        for node in filter(None, [self.head, *self.workers]):
            node.kill()
        self.head, self.workers = None, []

    def processes(self):
        return [process for node in (self.head, *self.workers) for process in family(node.process.pid)]

    def _launch(self, *command, **variables):
        log = self.folder / f"start-{secrets.token_hex(4)}.txt"
        environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        environment |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
        environment |= {"PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                env=environment | _SETTINGS | self.client_environment | variables,
                cwd=self.folder,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        return Node(process, log)
