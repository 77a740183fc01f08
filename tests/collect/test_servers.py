"""Policies on the user's own servers."""

import contextlib
import itertools
import os
import pickle
import socket
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from support import envs
from support.cli import wait_until
from support.policies import assert_chunked, chunk_for
from support.policy_servers import PACKINGS, groot_server, openpi_server

import rollmill
from rollmill.errors import UsageError, UserCodeError
from rollmill.operators.envs.servers import connection
from rollmill.operators.envs.servers.groot import GrootConnection

collect = partial(rollmill.collect, workers=0, progress=False)
MODALITIES = {"state": (["count"], [0]), "language": (["task"], [0]), "action": (["push"], [0, 1, 2, 3])}


def openpi_counter(observation):
    return {"actions": chunk_for(observation["observation/state"][0]), "policy_timing": {"infer_ms": 1.0}}


def groot_counter(observation):
    return {"push": chunk_for(observation["state"]["count"][:, -1, 0])}


def server_for(scheme, change=lambda counter: counter, **options):
    if scheme == "openpi":
        return openpi_server(change(openpi_counter), **options)
    return groot_server(change(groot_counter), MODALITIES, **options)


def noting(seen):
    return lambda counter: lambda observation: seen.append(observation) or counter(observation)


def robot():
    box = gym.spaces.Box
    space = gym.spaces.Dict(front=box(0, 255, (4, 4, 3), np.uint8), joints=box(0, 9, (3,)), grip=box(0, 9, ()))
    return envs.Scripted(
        space,
        lambda t: {"front": np.full((4, 4, 3), t, np.uint8), "joints": np.float32([t, 1, 2]), "grip": np.float32(7)},
        action_space=gym.spaces.Dict(arm=box(0, 99, (2,)), hand=box(0, 99, (1,))),
    )


def test_openpi_gets_each_tasks_prompt_and_its_chunks_are_played(url):
    seen, tasks = [], [{"name": "a", "instruction": "lift"}, {"name": "b"}]
    with server_for("openpi", noting(seen)) as policy:
        report = collect(envs.Counter, url, 3, policy=policy, tasks=tasks, execute_steps=3, envs_per_worker=2)
    assert (report["collected"], report["warnings"]) == (6, [])
    for episode in rollmill.open(url):
        assert_chunked(episode, 3)
    assert len(seen) == sum(-(-episode.num_steps // 3) for episode in rollmill.open(url))
    assert {each.get("prompt") for each in seen} == {"lift", None}
    assert collect(envs.Counter, url, 3, policy=policy, tasks=tasks, execute_steps=3)["already_there"] == 6


@pytest.mark.parametrize("packing", PACKINGS)
def test_groot_gets_batches_in_the_packing_that_it_uses(url, packing):
    seen = []
    with server_for("gr00t", noting(seen), packing=packing) as policy:
        collect(envs.Counter, url, 6, policy=policy, instruction="lift", execute_steps=2, envs_per_worker=3)
    for episode in rollmill.open(url):
        assert_chunked(episode, 2)
    assert (seen[0]["state"]["count"].shape, seen[0]["state"]["count"].dtype) == ((3, 1, 3), np.float32)
    assert seen[0]["language"] == {"task": [["lift"]] * 3}


def test_groot_sees_earlier_steps_also_within_a_chunk(url):
    seen = []
    with groot_server(noting(seen)(groot_counter), MODALITIES | {"state": (["count"], [-2, 0])}) as policy:
        collect(envs.Counter, url, 2, policy=policy, instruction="x", execute_steps=3, env_kwargs={"length": 7})
    assert [each["state"]["count"][0, :, 0].tolist() for each in seen] == [[0, 0], [1, 3], [4, 6]] * 2
    assert_chunked(rollmill.open(url)[1], 3)


def test_keys_rename_cut_and_join_columns(url):
    seen, chunk = [], np.arange(8.0).reshape(2, 4)
    keys = {"observation/front": "image", "observation/joints[:2]": "state", "observation/grip": "state"}
    keys |= {"action/arm": "actions[:2]", "action/hand": "actions[3:]"}
    with openpi_server(noting(seen)(lambda _: {"actions": chunk})) as policy:
        collect(robot, url, 1, policy=policy, policy_kwargs={"keys": keys}, execute_steps=2, name="openpi")
    assert (set(seen[1]), seen[1]["state"].tolist(), seen[1]["image"].max()) == ({"image", "state"}, [2, 1, 7], 2)

    modalities = {"video": (["ego"], [0]), "state": (["xy", "grip"], [0]), "action": (["x", "y", "hand"], [0, 1])}
    actions = {"x": chunk[None, :, :1], "y": chunk[None, :, 1:2], "hand": chunk[None, :, 3:]}
    keys = {"observation/joints[:2]": "state.xy", "action/arm": ["action.x", "action.y"]}
    with groot_server(noting(seen)(lambda _: actions), modalities) as policy:
        with pytest.raises(UserCodeError, match="Say in the policy's `keys` which 'action/arm' takes"):
            collect(robot, url, 1, policy=policy, name="groot")
        collect(robot, url, 1, policy=policy, policy_kwargs={"keys": keys}, execute_steps=2, name="groot")
    assert {key: value.tolist() for key, value in seen[-1]["state"].items()} == {"xy": [[[2, 1]]], "grip": [[[7]]]}
    assert seen[-1]["video"]["ego"].shape == (1, 1, 4, 4, 3)
    stored = [(each["action/arm"].tolist(), each["action/hand"].tolist()) for each in rollmill.open(url)]
    assert stored == [([[0, 1], [4, 5], [0, 1]], [[3], [7], [3]])] * 2


@pytest.mark.parametrize("scheme", ["openpi", "gr00t"])
def test_a_key_reaches_the_server_and_nothing_else(url, scheme, monkeypatch):
    run = partial(collect, envs.Counter, url, instruction="x")
    with server_for(scheme, key="90817263") as policy:
        with pytest.raises(UserCodeError, match=r"401|Unauthorized"):
            run(1, policy=policy)
        run(1, policy=policy, policy_kwargs={"api_key": 90817263})
        monkeypatch.setenv("ROLLMILL_POLICY_KEY", "90817263")
        assert run(2, policy=policy, policy_kwargs={"timeout": 9})["collected"] == 1
    assert not any(b"90817263" in file.read_bytes() for file in Path(url).rglob("*") if file.is_file())


def failing(calls, fault):
    def change(counter):
        numbers = itertools.count()
        return lambda observation: fault() if next(numbers) in calls else counter(observation)

    return change


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["openpi", "gr00t"])
def test_a_servers_error_is_no_failure_of_the_task(url, scheme):
    run = partial(collect, envs.Counter, url, 4, instruction="x", env_kwargs={"length": 2}, max_failures=9)
    with server_for(scheme, failing({1, 5, 6, 7}, lambda: 1 / 0)) as policy:
        with pytest.raises(UserCodeError, match="ZeroDivisionError") as raised:
            run(policy=policy)
        assert (raised.value.report["collected"], raised.value.report["dataset"]["failed"]) == (2, 0)
        assert run(policy=policy)["collected"] == 2
    for episode in rollmill.open(url):
        assert_chunked(episode, 1)


@pytest.mark.slow
def test_a_request_that_is_dropped_is_sent_again(url):
    with server_for("openpi", failing({2}, lambda: None)) as policy:
        assert collect(envs.Counter, url, 2, policy=policy)["collected"] == 2
    for episode in rollmill.open(url):
        assert_chunked(episode, 1)


@pytest.mark.slow
def test_a_request_that_is_late_is_sent_again(url, monkeypatch, caplog):
    sent, received, exchange = itertools.count(), itertools.count(), GrootConnection._exchange

    def timing_only_the_third(self, request, seconds):
        is_third = request["endpoint"] == "get_action" and next(sent) == 2
        return exchange(self, request, seconds if is_third else 180)

    def late_for_the_third(observation):
        if next(received) == 2:
            wait_until(lambda: "did not answer within 0.2 s, and is asked again" in caplog.text)
        return groot_counter(observation)

    monkeypatch.setattr(GrootConnection, "_exchange", timing_only_the_third)
    with groot_server(late_for_the_third, MODALITIES) as policy:
        report = collect(envs.Counter, url, 2, policy=policy, instruction="x", policy_kwargs={"timeout": 0.2})
    assert (report["collected"], caplog.text.count("is asked again")) == (2, 1)
    for episode in rollmill.open(url):
        assert_chunked(episode, 1)


@pytest.mark.parametrize("scheme", ["openpi", "gr00t"])
def test_a_server_that_goes_away_costs_no_finished_episode(url, scheme, monkeypatch):
    monkeypatch.setattr(connection, "RECONNECT_SECONDS", 0)
    with contextlib.ExitStack() as stack:
        steps = itertools.count()

        class Stops(envs.Counter):
            def step(self, action):
                if next(steps) == 2:
                    stack.close()
                return super().step(action)

        policy = stack.enter_context(server_for(scheme, failing(range(3, 99), lambda: None)))
        with pytest.raises(UserCodeError, match="has been away") as raised:
            collect(Stops, url, 4, policy=policy, instruction="x", env_kwargs={"length": 2}, max_failures=9)
    assert (len(rollmill.open(url)), raised.value.report["failed"]) == (1, 0)


@pytest.mark.parametrize(("scheme", "other"), [("openpi", "gr00t"), ("gr00t", "openpi")])
def test_a_server_that_is_away_or_speaks_another_protocol_is_refused_before_any_work(url, scheme, other):
    with socket.socket() as unused, server_for(other) as wrong:
        unused.bind(("127.0.0.1", 0))
        for policy in (f"{scheme}://127.0.0.1:{unused.getsockname()[1]}", wrong.replace(other, scheme)):
            with pytest.raises(UserCodeError, match=f"{policy}.*Nothing was changed"):
                collect(envs.Counter, url, 1, policy=policy, policy_kwargs={"timeout": 0.3})
    assert not os.path.exists(url)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("scheme", "reply", "message"),
    [
        ("openpi", lambda trap: pickle.dumps(trap), "not msgpack"),
        ("openpi", lambda trap: {"action": np.zeros((4, 1))}, r"no 'actions', but \['action'\]"),
        ("openpi", lambda trap: {"actions": np.zeros((4, 7))}, r"shape \(4, 7\)"),
        ("gr00t", lambda trap: {"push": np.zeros((2, 4, 1))}, r"\(1, horizon, width\)"),
        ("gr00t", lambda trap: {"push": np.array([trap])}, "no array of numbers"),
        ("gr00t", lambda trap: {"push": {b"nd": True, b"kind": b"O", b"data": pickle.dumps(trap)}}, "pickled"),
    ],
)
def test_a_reply_of_the_wrong_form_is_one_error_and_is_never_unpickled(url, tmp_path, scheme, reply, message):
    server = server_for(scheme, lambda counter: lambda observation: reply(Trap(tmp_path / "sprung")))
    with server as policy, pytest.raises(UserCodeError, match=message) as raised:
        collect(envs.Counter, url, 3, policy=policy, instruction="x", max_failures=3)
    assert raised.value.report["failed"] == 0
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "http://127.0.0.1:1"}, "begins with 'http'"),
        ({"policy": "openpi://me:hunter2@127.0.0.1:1"}, "ROLLMILL_POLICY_KEY"),
        ({"policy": "openpi://127.0.0.1:port"}, "malformed"),
        ({"policy_kwargs": {"key": {}}}, "takes the arguments keys"),
        ({"policy_kwargs": {"keys": {"image": "observation/front"}}}, "Expected on the left"),
        ({"checkpoint": "weights"}, "loads its own model"),
    ],
)
def test_wrong_options_of_a_server_are_refused_without_a_connection(url, options, message):
    with server_for("openpi") as policy, pytest.raises(UsageError, match=message) as raised:
        collect(envs.Counter, url, 1, **{"policy": policy} | options)
    assert "hunter2" not in str(raised.value)
