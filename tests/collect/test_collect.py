import contextlib
import hashlib
import io
import os
import random
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from support import cli, envs
from support.clocks import time_limit_held_until
from support.envs import assert_paired, contents

import rollmill
from rollmill.errors import ConflictError, SourceError, UsageError, UserCodeError
from rollmill.operators.envs import watchdog
from rollmill.operators.envs.seeds import Seeds
from rollmill.operators.storage import Location
from rollmill.pipelines.collect import backlog, run

COUNTER = "support.envs:Counter"
collect = partial(rollmill.collect, workers=0, progress=False)


def seed_of(number):
    return Seeds(0, "environment")[number]


@pytest.mark.slow
@pytest.mark.parametrize("policy", [None, envs.noisy_policy, "support.envs:BatchPolicy"])
def test_actions_are_paired_and_an_episode_depends_on_its_number_alone(tmp_path, policy):
    collect(COUNTER, tmp_path / "whole", 12, policy=policy)
    for episodes in (1, 5, 12):
        report = collect(COUNTER, tmp_path / "parts", episodes, policy=policy)
    assert (report["collected"], report["already_there"], report["status"]) == (7, 5, "done")
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")
    corpus = rollmill.open(tmp_path / "whole")
    assert [episode.id for episode in corpus] == [f"Counter/{number}" for number in range(12)]
    assert len({episode["action"][0, 0] for episode in corpus}) == 12
    for episode in corpus:
        assert_paired(episode)
        assert not policy or episode["info/policy/t"].tolist() == list(range(episode.num_steps))


def test_batches_give_the_episodes_that_one_environment_gives(url):
    for slots in (1, 4):
        collect(COUNTER, url, 15, policy=envs.BatchPolicy, envs_per_worker=slots, name=str(slots))
    alone, together = contents(url, "1"), contents(url, "4")
    assert [max(size for *_, c in each for size in c.pop("info/policy/batch")) for each in (alone, together)] == [1, 4]
    assert alone == together


def test_slow_resets_do_not_keep_a_batch_from_filling(url, monkeypatch):
    monkeypatch.setattr(backlog, "_FIRST_SECONDS", 0.001)
    collect(envs.Slow, url, 4, policy=envs.BatchPolicy, envs_per_worker=4)
    assert [episode["info/policy/batch"][0] for episode in rollmill.open(url)] == [4] * 4


def test_an_error_that_only_batches_raise_is_reported(url):
    class TooLarge(envs.BatchPolicy):
        def act(self, observations, slots):
            if len(slots) > 1:
                raise MemoryError("the GPU is full")
            return super().act(observations, slots)

    report = collect(COUNTER, url, 3, policy=TooLarge, envs_per_worker=3)
    assert report["collected"] == 3
    assert "A batch of 3 raised MemoryError: the GPU is full" in report["warnings"][0]


def test_a_policy_that_plans_chunks_of_actions_gets_a_fresh_observation_with_each(url):
    class Chunks:
        def __init__(self, *spaces):
            self.plan = []

        def reset(self):
            raise AssertionError("only batch policies are reset")

        def __call__(self, observation):
            self.plan = self.plan or [np.float32([observation["state"][0]]) for _ in range(3)]
            return self.plan.pop()

    report = collect(COUNTER, url, 1, policy=Chunks, env_kwargs={"length": 6})
    assert_paired(episode := rollmill.open(url)[0])
    assert episode["action"][:, 0].tolist() == [0, 0, 0, 3, 3, 3]
    assert "never reset" in report["warnings"][0]


def test_secrets_among_the_arguments_are_not_stored(url):
    def robot(password, server):
        return envs.Counter()

    def policy(*spaces, client, api_key):
        return envs.noisy_policy(*spaces)

    def options(secret):
        return {
            "env_kwargs": {"password": secret, "server": f"https://me:{secret}@robot.example.com/arm"},
            "policy": partial(policy, api_key=secret),
            "policy_kwargs": {"client": {"hf_token": secret, "max_tokens": "64"}},
        }

    collect(robot, url, 1, **options("hunter2"))
    assert collect(robot, url, 2, **options("hunter2b"))["collected"] == 1
    assert not [file for file in Path(url).rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
    assert rollmill.open(url).datasets["robot"].settings["policy_kwargs"]["client"]["max_tokens"] == "64"
    with pytest.raises(UserCodeError, match=r"\['password', 'server'\].*--env-kwargs"):
        rollmill.replay(url, env=robot)
    assert rollmill.replay(url, env=robot, env_kwargs=options("hunter2")["env_kwargs"])["identical"] == 2


def test_gymnasiums_own_step_limit_may_be_an_argument(url):
    report = collect("Pendulum-v1", url, 1, env_kwargs={"max_episode_steps": 7})
    assert (report["dataset"]["steps"], rollmill.replay(url)["identical"]) == (7, 1)


def test_a_simulator_that_exits_fails_its_episode(url):
    report = collect(envs.Faulty, url, 3, env_kwargs={"fault": "exit", "seeds": [seed_of(1)]}, max_failures=1)
    assert (report["collected"], report["failures"][0]["reason"][:33]) == (2, "The environment raised SystemExit")


def test_seeds_never_repeat_within_a_run_and_runs_are_unrelated():
    first, second = ({seeds[n] for n in range(100_000)} for seeds in (Seeds(0, "environment"), Seeds(1, "environment")))
    assert len(first) == len(second) == 100_000
    assert len(first & second) < 50
    # Stored runs resume only while these stay.
    assert [seed_of(number) for number in range(3)] == [726463150, 1063755454, 824268195]


@pytest.mark.slow
def test_a_second_run_makes_no_commit_and_deleted_episodes_stay_deleted(url):
    collect(COUNTER, url, 4)
    version = rollmill.delete(url, "id = 'Counter/1'")["version"]
    assert "Nothing to do" in cli.run("collect", COUNTER, url, "--episodes", 4).stdout
    assert (rollmill.open(url).version, len(rollmill.open(url))) == (version, 3)


def test_the_mark_that_older_vector_environments_leave_on_a_class_stops_no_run(url, monkeypatch):
    monkeypatch.setattr("support.envs.Counter.metadata", {"render_modes": []})
    collect(COUNTER, url, 1)
    monkeypatch.setattr("support.envs.Counter.metadata", {"render_modes": [], "autoreset_mode": "NextStep"})

    collect(COUNTER, url, 2)

    assert len(rollmill.open(url)) == 2


def test_other_settings_are_refused_showing_both(url):
    collect(COUNTER, url, 2, seed=1)
    with pytest.raises(
        ConflictError, match=r"(?s)env_kwargs: stored null, now \{\"length\":3\}.*seed: stored 1, now 2"
    ):
        collect(COUNTER, url, 2, seed=2, env_kwargs={"length": 3})
    with pytest.raises(UserCodeError):
        collect(COUNTER, url, 2, env_kwargs={"wrong": 3}, overwrite=True)
    assert len(rollmill.open(url)) == 2
    collect(COUNTER, url, 1, seed=2, overwrite=True)
    assert (len(rollmill.open(url)), rollmill.open(url).datasets["Counter"].settings["seed"]) == (1, 2)


def test_the_checkpoint_is_fetched_and_its_hash_and_the_versions_are_stored(url, bucket):
    (weights := Location.parse(bucket + "/weights.txt")).write(b"7")
    options = {"policy": "support.envs:noisy_policy", "policy_kwargs": {"scale": 0}, "checkpoint": weights.url}
    collect(COUNTER, url, 1, **options)
    corpus = rollmill.open(url)
    assert (corpus[0]["action"] == 7).all()
    dataset = corpus.datasets["Counter"]
    assert dataset.settings["checkpoint_sha256"] == hashlib.sha256(b"7").hexdigest()
    assert dataset.metadata["versions"]["gymnasium"] == gym.__version__
    weights.write(b"8")
    with pytest.raises(ConflictError, match="checkpoint_sha256"):
        collect(COUNTER, url, 2, **options)
    with pytest.raises(SourceError, match="no checkpoint"):
        collect(COUNTER, url, 2, **options | {"checkpoint": bucket + "/other"})


def test_a_checkpoint_may_be_a_folder(url, bucket):
    Location.parse(bucket + "/model/layers/bias").write(b"3")

    def policy(*spaces, checkpoint):
        return envs.noisy_policy(*spaces, scale=0, checkpoint=f"{checkpoint}/layers/bias")

    collect(COUNTER, url, 1, policy=policy, checkpoint=bucket + "/model")
    assert (rollmill.open(url)[0]["action"] == 3).all()


@pytest.mark.slow
def test_arguments_wrappers_and_max_steps_from_the_command_line(url):
    wrapper = 'gymnasium.wrappers:FrameStackObservation={"stack_size": 2}'
    options = "--env-kwargs", '{"g": 3}', "--wrapper", wrapper, "--max-steps", 205, "--instruction", "swing"
    assert cli.run_json("collect", "Pendulum-v1", url, "--episodes", 2, *options)["dataset"]["steps"] == 410
    corpus = rollmill.open(url)
    assert (corpus[0]["observation"].shape, corpus[0]["truncated"][-1], corpus[0].instruction) == (
        (206, 2, 3),
        1,
        "swing",
    )
    assert corpus.datasets["Pendulum-v1"].make_env().unwrapped.g == 3
    assert rollmill.replay(url)["identical"] == 2


@pytest.mark.slow
def test_where_keeps_some_and_status_describes_all(url):
    collect(COUNTER, url, 30, name="all")
    lengths = [episode.num_steps for episode in rollmill.open(url)]
    report = collect(COUNTER, url, 30, name="long", where="num_steps > 4")
    long = [number for number, length in enumerate(lengths) if length > 4]
    assert [int(key) for key, *_ in contents(url, "long")] == long
    assert (report["collected"], report["filtered"]) == (len(long), 30 - len(long))
    assert collect(COUNTER, url, 30, name="long", where="num_steps > 4")["already_there"] == 30
    shown = rollmill.status(url)["runs"][1]
    assert (shown["state"], shown["done"], shown["episodes"], shown["kept"]) == ("done", 30, 30, len(long))
    assert shown["mean_return"] == pytest.approx(np.mean([n * (n + 1) / 2 for n in lengths]))
    assert shown["rate"] > 0


@pytest.mark.slow
def test_status_shows_the_success_rate(url):
    def make():
        env = envs.Scripted(gym.spaces.Discrete(9), int, 1, lambda t: {"success": t and env.np_random.random() < 0.5})
        return env

    collect(make, url, 20)
    successes = len(rollmill.open(url).select("success"))
    assert 0 < successes < 20
    assert f"{successes / 20:.1%}" in cli.run("status", url).stdout


@pytest.mark.slow
def test_a_policy_that_raises_stops_the_job_with_one_message(url):
    options = "--episodes", 50, "--policy", "support.envs:raising_policy", "--workers", 0
    result = cli.run("collect", COUNTER, url, *options, status=1)
    finished = len(rollmill.open(url))
    assert result.stderr.count("out of ideas") + result.stdout.count("out of ideas") == 1
    assert f"Episode {finished} (seed {seed_of(finished)})" in result.stderr
    assert "The policy raised ValueError: out of ideas at step 5" in result.stderr
    assert rollmill.status(url)["runs"][0]["state"] == "failed"
    assert rollmill.verify(url, workers=0)["status"] == "done"


@pytest.mark.parametrize("batch", [{}, {"policy": envs.BatchPolicy, "envs_per_worker": 3}])
def test_failed_seeds_are_listed_and_tried_again_within_a_budget(url, batch, monkeypatch):
    bad = {"env_kwargs": {"fault": "raise", "seeds": [seed_of(2), seed_of(5)]}, **batch}
    with pytest.raises(UserCodeError, match="2 failures, and 1 allowed"):
        collect(envs.Faulty, url, 1000, max_failures=1, **bad)
    assert len(rollmill.open(url)) < 10
    report = collect(envs.Faulty, url, 10, max_failures=2, **bad)
    assert (report["status"], len(rollmill.open(url))) == ("partial", 8)
    assert [(each["episode"], each["seed"]) for each in report["failures"]] == [(2, seed_of(2)), (5, seed_of(5))]
    monkeypatch.setitem(envs.FAULTS, "raise", lambda: None)
    assert collect(envs.Faulty, url, 10, **bad)["collected"] == 2
    assert [episode.key for episode in rollmill.open(url)] == list(map(str, range(10)))


@pytest.mark.slow
def test_a_hung_simulator_times_out_and_gets_a_second_chance(url, tmp_path, monkeypatch):
    hung_for = 0.0

    def hang_for_ever():
        nonlocal hung_for
        while True:
            time.sleep(0.05)
            hung_for += 0.05

    # Only the hang moves the watchdog's clock, so healthy work never runs out of time.
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: hung_for))
    monkeypatch.setitem(envs.FAULTS, "hang", hang_for_ever)
    hang = {"fault": "hang", "seeds": [seed_of(1)]}
    report = collect(envs.Faulty, url, 3, env_kwargs=hang, step_timeout=0.4, max_failures=1)
    assert (report["collected"], report["failures"][0]["reason"]) == (
        2,
        "The environment hung for 0.4 s at step 0, twice",
    )
    once = hang | {"once": str(tmp_path / "hung")}
    assert collect(envs.Faulty, url, 3, env_kwargs=once, step_timeout=0.4, name="once")["collected"] == 3


def test_an_endless_episode_is_mentioned_and_the_time_limit_ends_it(url, monkeypatch):
    said, steps = io.StringIO(), []

    class Endless(envs.Counter):
        def step(self, action):
            steps.append(cli.wait_until(lambda: "give --max-steps" in said.getvalue()))
            return super().step(action)

    monkeypatch.setattr(run, "_SECONDS_BEFORE_DOUBT", 0)
    with contextlib.redirect_stderr(said), time_limit_held_until(lambda: steps):
        report = collect(Endless, url, 5, env_kwargs={"length": -1}, time_limit=0.3)
    assert (report["status"], report["remaining"], len(rollmill.open(url))) == ("stopped", 5, 0)
    assert "give --max-steps" in said.getvalue()


@pytest.mark.slow
def test_a_dry_run_predicts_and_writes_nothing(url, monkeypatch):
    monkeypatch.setattr(run, "_TRIAL_SECONDS", 600)  # The trial has the same episodes on any machine.
    monkeypatch.setattr(run, "_TRIAL_EPISODES", 1000)
    prediction = collect("CartPole-v1", url, 2500, dry_run=True)["prediction"]
    assert not os.path.exists(url)
    report = collect("CartPole-v1", url, 2500)
    assert prediction["steps"] == pytest.approx(report["dataset"]["steps"], rel=0.2)
    assert prediction["bytes"] == pytest.approx(rollmill.info(url)["bytes"], rel=0.5)
    assert prediction["seconds"] > 0
    assert prediction["memory_per_worker"] > 10**7


def test_the_callers_random_generators_are_left_alone(url):
    before = random.getstate(), np.random.get_state()[1].tolist()
    collect(COUNTER, url, 2, policy=envs.noisy_policy)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"env": "CartPol-v1"}, UserCodeError, "Unknown environment.*Did you mean: `CartPole`"),
        ({"env": "nowhere:Thing-v0"}, UserCodeError, "No module named 'nowhere'"),
        ({"policy": "support.envs:missing"}, UserCodeError, "has no 'missing'"),
        ({"wrappers": ["gymnasium.wrappers:TimeLimit={"]}, UsageError, "Expected a wrapper"),
        ({"episodes": -1}, UsageError, "--episodes"),
        ({"where": "sucess"}, UsageError, "condition"),
        ({"gpus_per_worker": 1.5}, UsageError, "fraction"),
        ({"checkpoint": "weights"}, UsageError, "Add --policy"),
    ],
)
def test_wrong_options_leave_nothing_behind(url, options, error, message):
    with pytest.raises(error, match=message):
        collect(**{"env": "CartPole-v1", "url": url, "episodes": 1} | options)
    assert not os.path.exists(url)


class WithoutInfo(gym.Wrapper):
    def reset(self, **options):
        return self.env.reset(**options)[0][:2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrappers": [WithoutInfo]}, r"expected reset to return \(observation, info\)"),
        ({"wrappers": [lambda env: object()]}, "found a object. Return a subclass"),
        ({"env_kwargs": {"gravity": 1}}, "Making the environment 'CartPole-v1' raised TypeError"),
        ({"policy": lambda observation: 0}, r"called as factory\(observation_space, action_space\)"),
        ({"policy": lambda *spaces: None}, "returned a NoneType"),
        ({"policy": lambda *spaces: lambda observation: 7}, "The environment raised AssertionError"),
    ],
)
def test_code_that_breaks_the_contract_is_named(url, options, message):
    with pytest.raises(UserCodeError, match=message):
        collect("CartPole-v1", url, 1, **options)
    assert len(rollmill.open(url)) == 0


def test_two_identical_jobs_at_once_add_nothing_twice(url):
    rivals = [lambda: collect(overtaken, url, 4)]

    def overtaken():
        if rivals:
            rivals.pop()()
        return envs.Counter()

    report = collect(overtaken, url, 6)
    assert (report["collected"], report["already_there"]) == (2, 4)
    assert [episode.key for episode in rollmill.open(url)] == list("012345")


@pytest.mark.filterwarnings("ignore:.*share an object")
def test_a_module_in_the_current_folder_may_register_an_id(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lab_envs.py").write_text("import gymnasium\ngymnasium.register('Lab-v2', 'support.envs:Counter')")
    assert collect("lab_envs:Lab", url, 1)["name"] == "Lab-v2"
    assert collect("./lab_envs.py:Lab-v2", url, 2)["collected"] == 1


@pytest.mark.parametrize("options", [{"policy": envs.raising_policy, "max_failures": 9}, {"where": "false"}])
def test_an_overwrite_that_has_no_episode_to_store_changes_nothing(url, options):
    version = collect(COUNTER, url, 2)["version"]

    report = collect(COUNTER, url, 3, env_kwargs={"length": 9}, overwrite=True, **options)

    assert (report["status"], report["failed"] + report["filtered"], report["version"]) == ("partial", 3, version)
    assert "the dataset is as it was" in report["warnings"][-1]


def test_an_overwrite_counts_the_curation_that_goes(url):
    collect(COUNTER, url, 3)
    with rollmill.edit(url) as edit:
        edit.delete("Counter/0")
        edit.relabel("Counter/1", instruction="by hand")
        edit.add_pair("Counter/1", "Counter/2")

    for dry_run in (True, False):
        report = collect(COUNTER, url, 1, seed=2, overwrite=True, dry_run=dry_run)
        assert "1 deletion, 1 relabelling, 1 preference pair" in report["warnings"][-1]
