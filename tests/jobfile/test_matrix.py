"""`matrix`, and the one Ray that a job file's steps share."""

import json
import os
import signal
import textwrap
import time

import pytest
from support import cli

import rollmill
from rollmill.errors import UsageError, UserCodeError


def leaning(observation_space, action_space, side, checkpoint=None):
    return lambda observation: [0, 1][side]


def sweep(url, **matrix):
    step = {"name": "eval", "policy": leaning, "episodes": 2, "max_steps": 5, "matrix": matrix}
    return rollmill.run({"corpus": url, "workers": 0, "collect": step}, progress=False)


def test_each_cell_is_a_dataset_and_a_new_value_plays_only_its_own(url, tmp_path):
    checkpoints = {name: tmp_path / name for name in ("early", "late")}
    for name, path in checkpoints.items():
        path.write_text(name)
    sweep(url, env=["CartPole-v1"], checkpoint=checkpoints, **{"policy_kwargs.side": [0]})
    report = sweep(url, **{"policy_kwargs.side": [0, 1]}, checkpoint=checkpoints, env=["CartPole-v1"])

    assert [(cell["name"], cell["collected"]) for cell in report["steps"][0]["cells"]] == [
        ("eval/checkpoint=early,env=CartPole-v1,side=0", 0),
        ("eval/checkpoint=late,env=CartPole-v1,side=0", 0),
        ("eval/checkpoint=early,env=CartPole-v1,side=1", 2),
        ("eval/checkpoint=late,env=CartPole-v1,side=1", 2),
    ]
    assert all(set(episode["action"]) == {int(episode.dataset[-1])} for episode in rollmill.open(url))
    assert [row["episodes"] for row in rollmill.report(url, by="checkpoint,side")["rows"]] == [2] * 4


def test_a_cell_that_fails_is_named_and_the_others_are_played(url):
    with pytest.raises(UserCodeError) as raised:
        sweep(url, env=["CartPole-v1"], **{"policy_kwargs.side": [7, 1]})
    report = raised.value.report
    assert [cell["status"] for cell in report["steps"][0]["cells"]] == ["failed", "done"]
    assert report["advice"].startswith("Step 1 (collect, cell eval/env=CartPole-v1,side=7) failed: ")


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ("[1, 2]", "expected `matrix` to hold lists"),
        ("{sed: [1]}", "Did you mean `seed`?"),
        ("{seed: 1}", "expected `seed` to list its values"),
        ("{seed: [1, many]}", "expected `seed` to be a whole number"),
        ("{seed: [1, 1]}", "lists 1 twice"),
        ("{workers: [1, 2]}", "the same for all cells"),
        ("{wrappers: [[a], [b]]}", "Name the values"),
        ("{policy_kwargs.api_key: [hunter2]}", "Name the values"),
        ("{policy_kwargs: {noise: [0, 1]}}", "write `policy_kwargs.noise"),
        pytest.param(f"{{seed: {list(range(40))}, max_steps: {list(range(40))}}}", "at most 1,000", id="large"),
    ],
)
def test_a_mistake_in_a_matrix_is_named_with_its_line(tmp_path, matrix, message):
    (tmp_path / "job.yaml").write_text(f"corpus: out\nmatrix: {matrix}\ncollect: {{env: CartPole-v1, episodes: 1}}")
    with pytest.raises(UsageError, match="line 2: ") as raised:
        rollmill.run(tmp_path / "job.yaml")
    assert message in str(raised.value)
    assert not (tmp_path / "out").exists()


CODE = """
    import pathlib, time
    import ray

    HERE = pathlib.Path(__file__).parent

    def meeting(observation_space, action_space, side):
        '''It goes on only once the other cell has begun.'''
        (HERE / f"began-{side}").touch()
        while len(list(HERE.glob("began-*"))) % 2:
            time.sleep(0.05)
        return lambda observation: side % 2

    def node():
        return ray.is_initialized() and ray.get_runtime_context().get_node_id()
"""
JOB = """
    corpus: out
    workers: 2
    time_limit: 10m
    steps:
      - collect: {env: CartPole-v1, episodes: 4, policy: "cells:meeting", matrix: {policy_kwargs.side: [0, 1]}}
      - call: cells:node
      - verify
      - call: cells:node
      - collect: {env: CartPole-v1, episodes: 1000000, policy: "cells:meeting", matrix: {policy_kwargs.side: [2, 3, 4]}}
"""


@pytest.mark.slow
def test_cells_run_side_by_side_on_one_ray_and_a_signal_stops_them_all(tmp_path):
    (tmp_path / "cells.py").write_text(textwrap.dedent(CODE))
    (tmp_path / "job.yaml").write_text(textwrap.dedent(JOB))
    job = cli.start("run", tmp_path / "job.yaml", "--json")
    while job.poll() is None and len(list(tmp_path.glob("began-*"))) < 4:
        time.sleep(0.1)
    assert job.poll() is None, job.communicate()
    # As Ctrl-Z and then `kill %1` do, after which any thread may get the signal.
    job.send_signal(signal.SIGSTOP)
    os.waitpid(job.pid, os.WUNTRACED)
    job.send_signal(signal.SIGTERM)
    job.send_signal(signal.SIGCONT)
    printed, errors = job.communicate()
    report = json.loads(printed)
    assert report["status"] == "interrupted", errors
    first, before, verify, after, last = report["steps"]

    assert [(cell["collected"], cell["workers"]) for cell in first["cells"]] == [(4, 1), (4, 1)], errors
    assert (verify["status"], verify["workers"]) == ("done", 2)
    assert before["result"] == after["result"] is not False
    assert [cell["status"] for cell in last["cells"]] == ["interrupted", "interrupted", "not run"]
    alone = tmp_path / "alone"
    rollmill.collect("CartPole-v1", alone, 4, policy=leaning, policy_kwargs={"side": 0}, workers=0)
    played = rollmill.open(tmp_path / "out").select("dataset = 'side=0'")
    assert [each["observation"].tolist() for each in played] == [
        each["observation"].tolist() for each in rollmill.open(alone)
    ]
