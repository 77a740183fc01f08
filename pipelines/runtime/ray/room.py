"""How many workers a cluster has room for, as nodes come and go."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeAlias

from ....operators.errors import WorkerError
from ....operators.logs import logger_for
from ....operators.units import format_duration, parse_duration
from .session import head_answers, is_private

_SECONDS_BETWEEN_LOOKS = 2
_SECONDS_BETWEEN_NOTICES = 60
HEAD_PATIENCE_SECONDS = 30  # After 60, Ray ends the driver without a word.
_LEAST_LOOKS_IN_VAIN = 3  # The driver may have spent most of the silence on a commit, and not have asked.
AFTER_A_LOST_CLUSTER = "What was finished is committed. Start the cluster again, and the same command does the rest."
_NODE_WAIT_VARIABLE, _NODE_WAIT = "ROLLMILL_NODE_WAIT", "10m"
_SECONDS_WORTH_A_WORKER = 60  # A node takes about that long to start.
_MOST_ASKED = 2000
_UNEXPECTED, _PREEMPTED = 2, 3  # Of Ray's reasons for a node's end. The others are orderly.
_CGROUP = Path("/sys/fs/cgroup")

_log = logger_for(__name__)

_Nodes: TypeAlias = list[dict[str, Any]] | None


def local_cores() -> int:
    """How many cores this process may use. A container sees all of its host's, but has a quota."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # No limit reads as `max` or -1.
            quota, period = (int(word) for name in names for word in (_CGROUP / name).read_text().split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


def name_of(node: Mapping[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"


def workers_worth(seconds: float) -> int:
    """How many workers to ask of an autoscaler for this much work on one core. Zero, where the amount is unknown."""
    if math.isinf(seconds):
        return 0
    return min(int(seconds / _SECONDS_WORTH_A_WORKER), _MOST_ASKED)


class ClusterRoom:
    """Room for workers. `options` are Ray's, for one worker, and `most` is the user's `--workers`.

    Work cannot start with room for fewer than `least`. `role` is what messages call a worker.
    """

    def __init__(self, options: Mapping[str, Any], most: int | None, *, least: int = 1, role: str = "worker") -> None:
        self.options = {"num_cpus": 1, **options}
        self.most, self.role, self._least = most, role, least
        self.peak = 0
        self.seconds_left: Callable[[], float] = lambda: 0  # The job's, on one core.
        self._node_ids: set[str] = set()
        self.largest_cpus = 1.0  # Of any node that fits a worker.
        named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
        needs = {name: self.options.get(option) for name, option in named.items()} | options.get("resources", {})
        self._needs: dict[str, float] = {name: amount for name, amount in needs.items() if amount}
        self._nodes: list[dict[str, float]] = []
        self._unmentioned: list[dict[str, Any]] = []  # The head's last answer, until its changes have been mentioned.
        self._answer: Future[_Nodes] | None = None
        self._slots = 0
        self._looks_in_vain = _LEAST_LOOKS_IN_VAIN  # The first look alone waits out all patience.
        self._looked = self._noticed = -math.inf
        self._answered = self._had_room = time.monotonic()
        self.refresh()
        self._mention_changes()

    @property
    def workers(self) -> int:
        return min(self._slots, self.most or self._slots)

    @property
    def need(self) -> int:
        """How many workers to ask for at once, however few there is room for.

        They are asked for by tasks or actors that wait. Ray's `request_resources` would displace the request of
        another job, and keep the nodes running after a driver that was killed.
        """
        if is_private():
            return 0
        need = workers_worth(self.seconds_left())
        return min(need, self.most or need)

    @property
    def has_spare_room(self) -> bool:
        return self._slots > self.workers

    def refresh(self) -> None:
        if time.monotonic() - self._looked < _SECONDS_BETWEEN_LOOKS:
            return
        nodes = self._ask_head()
        self._looks_in_vain += 1
        if nodes is not None:
            self._looks_in_vain = 0
            self._unmentioned = nodes
            self._nodes = [node["Resources"] for node in nodes if node["Alive"]]
            self._slots = sum(map(self._fits, self._nodes))
            self.largest_cpus = max((node.get("CPU", 1) for node in self._nodes if self._fits(node)), default=1)
            self.peak = max(self.peak, self.workers)
            self._answered = time.monotonic()
        self._looked = time.monotonic()

    def _mention_changes(self) -> None:
        if not self._unmentioned:
            return
        if self._node_ids and len(self._node_ids) != len(self._nodes):
            _log.warning("The cluster went from %d to %d nodes", len(self._node_ids), len(self._nodes))
        for node in self._unmentioned:
            is_lost = not node["Alive"] and node.get("DeathReason") in (_UNEXPECTED, _PREEMPTED)
            if is_lost and node["NodeID"] in self._node_ids:
                print(f"Lost the node {name_of(node)}. Its work goes to others.", file=sys.stderr, flush=True)
        self._node_ids = {node["NodeID"] for node in self._unmentioned if node["Alive"]}
        self._unmentioned = []

    def _ask_head(self) -> _Nodes:
        """The nodes, if the head answers soon. Ray would wait without end for a frozen one, holding up the commits."""
        import ray

        def ask(answer: Future[_Nodes]) -> None:
            try:
                answer.set_result(ray.nodes())  # type: ignore[no-untyped-call]
            except Exception:  # It is asked again, until patience runs out.
                answer.set_result(None)

        if self._answer is None:
            if not head_answers():
                return None
            self._answer = Future()
            threading.Thread(target=ask, args=[self._answer], daemon=True).start()
            wait([self._answer], _SECONDS_BETWEEN_LOOKS if self._nodes else HEAD_PATIENCE_SECONDS)
        if not self._answer.done():
            return None
        nodes, self._answer = self._answer.result(), None
        return nodes

    def watch(self) -> None:
        """Say so when no node can run the work, and raise once there is no more hope of one."""
        self.refresh()
        self._mention_changes()
        if self._looked - self._answered > HEAD_PATIENCE_SECONDS and self._looks_in_vain >= _LEAST_LOOKS_IN_VAIN:
            raise WorkerError(f"Ray's head node has not answered for {HEAD_PATIENCE_SECONDS} s. {AFTER_A_LOST_CLUSTER}")
        now = time.monotonic()
        if self._slots >= self._least or (self._slots and not self._needs):
            self._had_room, self._noticed = now, -math.inf
            return
        if is_private():
            raise WorkerError(f"{self._shortage()} Ask for less.")
        patience = parse_duration(os.environ.get(_NODE_WAIT_VARIABLE, _NODE_WAIT))
        if now - self._had_room >= patience:
            raise WorkerError(
                f"{self._shortage()} Ask for less, add such a node, or raise {_NODE_WAIT_VARIABLE} to wait longer."
            )
        if now - self._noticed >= _SECONDS_BETWEEN_NOTICES:
            self._noticed = now
            left = format_duration(patience - (now - self._had_room))
            print(f"{self._shortage()} Waiting up to {left} for such a node to join.", file=sys.stderr, flush=True)

    def _fits(self, node: Mapping[str, float]) -> int:
        shares = (int(node.get(name, 0) / need + 1e-6) for name, need in self._needs.items())
        return min(shares, default=int(node.get("CPU", 0)))

    def _shortage(self) -> str:
        def listed(amounts: Mapping[str, float]) -> str:
            return " and ".join(f"{amount:g} {name}" for name, amount in amounts.items())

        most = {name: max((node.get(name, 0) for node in self._nodes), default=0) for name in self._needs}
        needs = f"Each {self.role} needs {listed(self._needs)}"
        if self._slots:
            return f"{needs}, and the nodes have room for {self._slots} of {self._least}."
        return f"{needs}, which no node can supply: the most on any is {listed(most)}."
