import os
import signal
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
from support import cli
from support.envs import contents

import rollmill
from rollmill.operators.envs.seeds import Seeds

collect = partial(rollmill.collect, progress=False)
pytestmark = pytest.mark.usefixtures("shared_ray")


def test_any_number_of_workers_gives_the_same_episodes_in_the_same_order(tmp_path, bucket):
    urls = [tmp_path / "0", tmp_path / "1", bucket + "/2"]
    for workers, url in enumerate(urls):
        report = collect("CartPole-v1", url, 300, workers=workers)
        assert (report["collected"], report["workers"]) == (300, workers)
        assert rollmill.open(url).episodes["id"].to_pylist() == [f"CartPole-v1/{number}" for number in range(300)]
        assert rollmill.diff(urls[0], url, workers=0)["equal"]


@pytest.mark.parametrize("fault", ["crash", "freeze"])
def test_a_lost_actor_is_replaced_and_its_episodes_run_again(url, tmp_path, fault):
    def make(**trap):
        from support.envs import Faulty

        from rollmill.operators.envs import watchdog

        # The actor must be lost, not interrupted. With this clock it also survives a start that takes over 2 s.
        watchdog.time = SimpleNamespace(monotonic=lambda: 0)
        return Faulty(**trap)

    trap = {"fault": fault, "seeds": [Seeds(0, "environment")[7]], "once": str(tmp_path / "sprung")}
    options = {"env_kwargs": trap, "policy": "support.envs:noisy_policy"}
    report = collect(make, url, 40, workers=2, step_timeout=2, **options)
    assert (report["status"], report["collected"]) == ("done", 40)
    assert report["retries"]
    collect("support.envs:Faulty", tmp_path / "calm", 40, workers=0, **options)
    assert contents(url) == contents(tmp_path / "calm")


def test_a_seed_that_always_kills_its_actor_fails_alone(url):
    trap = {"fault": "crash", "seeds": [seed := Seeds(0, "environment")[3]]}
    report = collect("support.envs:Faulty", url, 8, env_kwargs=trap, workers=2, max_failures=1)
    assert [(failure["episode"], failure["seed"]) for failure in report["failures"]] == [(3, seed)]
    assert [episode.key for episode in rollmill.open(url)] == list("0124567")


def test_an_actor_that_outgrows_its_memory_is_replaced(url):
    report = collect(
        "support.envs:Slow", url, 2, env_kwargs={"seconds": 0, "tell": True}, workers=1, worker_memory="1MB"
    )
    assert (report["collected"], report["retries"]) == (2, 0)
    assert len({episode["info/process"][0] for episode in rollmill.open(url)}) == 2


def test_after_kill_9_of_the_driver_the_same_command_finishes_each_episode_once(url, tmp_path):
    command = "collect", "support.envs:Stalling", url, "--episodes", 400, "--workers", 0
    stalling = os.environ | {"STALL_AT": url}
    with cli.start(*command, env=stalling, stdout=subprocess.DEVNULL, stderr=sys.__stderr__) as process:
        try:
            cli.wait_until(lambda: cli.committed(url))
        finally:
            os.kill(process.pid, signal.SIGKILL)
    (run,) = rollmill.status(url)["runs"]
    assert (run["state"], run["episodes"]) == ("running", 400)
    assert 0 < run["done"] < 400
    assert collect("support.envs:Stalling", url, 400, workers=2)["collected"] == 400 - run["done"]
    collect("support.envs:Counter", tmp_path / "calm", 400, workers=0)
    assert contents(url) == contents(tmp_path / "calm")


def test_batches_stay_full_from_piece_to_piece_and_budgets_ignore_the_workers(tmp_path):
    tasks = [{"name": "any"}, {"name": "three", "options": {"length": 3}}]
    options = {"tasks": tasks, "steps": 600, "policy": "support.policies:Chunks", "execute_steps": 2}
    stored = []
    for workers in (0, 1, 2):
        collect("support.envs:Counter", tmp_path / str(workers), workers=workers, envs_per_worker=8, **options)
        stored.append(contents(tmp_path / str(workers)))
        sizes = [size for *_, columns in stored[-1] for size in columns.pop("info/policy/batch")]
        assert sizes.count(8) > 0.75 * len(sizes)
        for *_, columns in stored[-1]:
            del columns["info/policy/process"]
    assert stored[0] == stored[1] == stored[2]


def test_a_seed_that_kills_a_batchs_actor_fails_alone(url):
    trap = {"fault": "crash", "seeds": [Seeds(0, "environment")[3]]}
    options = {"policy": "support.envs:BatchPolicy", "envs_per_worker": 2, "max_failures": 1}
    collect("support.envs:Faulty", url, 5, env_kwargs=trap, workers=1, **options)
    assert [episode.key for episode in rollmill.open(url)] == list("0124")
