"""Policies in actors of their own."""

import runpy
import sys
import time
import types
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import ray
from support.envs import contents
from support.policies import assert_chunked, chunk_for
from support.policy_servers import groot_server

import rollmill
from rollmill.errors import UserCodeError, WorkerError

collect = partial(rollmill.collect, "support.envs:Counter", progress=False, policy_replicas=1, workers=0)
chunks = partial(collect, policy="support.policies:Chunks", execute_steps=2, envs_per_worker=3)
pytestmark = pytest.mark.usefixtures("shared_ray")
EXAMPLES = Path(__file__).parents[2] / "examples"


def stored(url, name):
    return rollmill.open(url).steps.read(f"info/policy/{name}").tolist()


def test_a_replica_batches_across_workers_and_each_episode_keeps_its_state(url):
    tasks = [{"name": name, "instruction": name} for name in "ab"]
    report = chunks(url, 25, tasks=tasks, workers=2, max_batch=5, policy_kwargs={"awaited": 5})
    assert (report["collected"], report["warnings"]) == (50, [])
    for episode in rollmill.open(url):
        assert_chunked(episode, 2)
        assert set(episode["info/policy/instruction"]) == {episode.metadata["task"]}
    assert (max(stored(url, "batch")), len(set(stored(url, "process")))) == (5, 1)


def test_replicas_give_a_random_function_the_episodes_that_a_worker_gives_it(tmp_path):
    for replicas in (0, 2):
        url = tmp_path / str(replicas)
        collect(url, 8, policy="support.envs:noisy_policy", policy_replicas=replicas, envs_per_worker=4)
    assert contents(tmp_path / "0") == contents(tmp_path / "2")


def test_a_replica_that_dies_is_replaced_and_its_episodes_are_played_again(url, tmp_path):
    def crashes_and_is_then_killed(*spaces):
        from support.policies import FAULTS, Chunks  # In the replica, once it has this folder on its path.

        FAULTS["kill"] = lambda: (ray.kill(ray.get_runtime_context().current_actor), time.sleep(600))
        fault = "kill" if (tmp_path / "crash").exists() else "crash"
        return Chunks(*spaces, fault=fault, at=7, once=str(tmp_path / fault))

    report = chunks(url, 30, policy=crashes_and_is_then_killed, workers=1)
    assert (report["status"], report["collected"], len(set(stored(url, "process")))) == ("done", 30, 3)
    assert "Its episodes were played again" in report["warnings"][0]
    for episode in rollmill.open(url):
        assert_chunked(episode, 2)


def test_a_replica_that_keeps_raising_ends_the_run_and_fails_no_episode(url):
    with pytest.raises(UserCodeError, match="The served policy raised ZeroDivisionError") as raised:
        chunks(url, 50, policy_kwargs={"fault": "raise", "at": 7}, max_failures=50)
    assert raised.value.report["collected"] == len(rollmill.open(url)) > 0
    assert raised.value.report["dataset"]["failed"] == 0


def test_a_replica_gathers_batches_for_an_outside_server(url):
    def get_action(observation):
        return {"push": chunk_for(observation["state"]["count"][:, 0, 0])}

    with groot_server(get_action, {"state": (["count"], [0]), "action": (["push"], [0])}) as policy:
        assert chunks(url, 6, policy=policy)["collected"] == 6
    for episode in rollmill.open(url):
        assert_chunked(episode, 2)


def test_replicas_that_no_node_has_the_gpus_for_are_refused(url, monkeypatch):
    monkeypatch.setenv("ROLLMILL_NODE_WAIT", "0s")
    with pytest.raises(WorkerError, match="Each replica of the policy needs 64 GPU"):
        chunks(url, 1, gpus_per_policy=64)


def test_code_that_a_replica_cannot_import_is_named(url, monkeypatch):
    module = types.ModuleType("only_here")
    exec("def make(*spaces): ...", vars(module))
    monkeypatch.setitem(sys.modules, "only_here", module)
    with pytest.raises(WorkerError, match=r"No module named 'only_here'.*PYTHONPATH"):
        collect(url, 1, policy=module.make)


def test_the_suite_example_succeeds_in_calm_weather_and_less_in_wind(url, monkeypatch, capsys):
    monkeypatch.chdir(EXAMPLES)
    runpy.run_path("reach_suite.py")["main"](url)
    successes = Counter(episode.metadata["task"] for episode in rollmill.open(url) if episode.success)
    assert successes["left"] == successes["right"] == 20 > successes["top"] > 0
    printed = capsys.readouterr().out
    assert "| calm | left | 20 | 20/20 | 100.0% | 83.9% to 100.0% |" in printed
    assert f"| windy | top | 20 | {successes['top']}/20 |" in printed
