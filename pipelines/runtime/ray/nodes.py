"""Putting one question to every node."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ....operators.errors import WorkerError
from .executors import ready_among, summary
from .room import name_of
from .worker import Assignment, probe


class NodeAnswer(NamedTuple):
    node_id: str
    name: str
    result: Any  # A `WorkerError` if there is none.
    asked: float  # By the driver's clock.
    answered: float
    is_silent: bool = False  # It was slow, or has left.


def ask_nodes(assignment: Assignment, seconds: float, *, idle_too: bool = False) -> Iterator[NodeAnswer]:
    """Run the assignment's work on each node that has cores, or with `idle_too` on all. Answers come as they arrive."""
    task: Any = ray.remote(num_cpus=0, max_retries=0)(probe)
    shared = ray.put(assignment)
    asked, deadline = time.time(), time.monotonic() + seconds
    nodes = {}
    for node in ray.nodes():  # type: ignore[no-untyped-call]
        if node["Alive"] and (idle_too or node["Resources"].get("CPU")):
            on_that_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            nodes[task.options(scheduling_strategy=on_that_node).remote(shared)] = node["NodeID"], name_of(node)

    def silence(node_id: str, name: str) -> NodeAnswer:
        error = WorkerError(
            f"{name} left, or gave no answer in {seconds:g} s. Check its load and its link to the head."
        )
        return NodeAnswer(node_id, name, error, asked, time.time(), is_silent=True)

    while nodes and time.monotonic() < deadline:
        for ref in ready_among(list(nodes), 1):
            node_id, name = nodes.pop(ref)
            try:
                result = ray.get(ref)
            except (RayTaskError, RuntimeEnvSetupError) as error:
                result = _explained(error, name, assignment)
            except RayError:
                yield silence(node_id, name)
                continue
            yield NodeAnswer(node_id, name, result, asked, time.time())
    for node in nodes.values():
        yield silence(*node)


def _explained(error: RayError, node: str, assignment: Assignment) -> WorkerError:
    if isinstance(error, RayTaskError) and isinstance(error.cause, WorkerError):
        return error.cause
    explained = WorkerError(
        f"The workers on {node} cannot run {assignment.requirements.build} ({summary(error)}). "
        "Install the same on every node."
    )
    explained.__cause__ = error
    return explained
