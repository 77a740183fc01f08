"""Tasks, budgets and chunks of actions."""

import json
import os
import sys
from functools import partial, wraps

import gymnasium as gym
import numpy as np
import pytest
from support import envs
from support.envs import assert_paired, contents
from support.policies import Chunks, assert_chunked

import rollmill
from rollmill.errors import ConflictError, RollmillError, UsageError, UserCodeError
from rollmill.operators.corpus.reading.selection import Selection
from rollmill.operators.envs.seeds import Seeds

collect = partial(rollmill.collect, workers=0, progress=False)
TASKS = [
    {"name": "short", "instruction": "count to two", "options": {"length": 2}, "metadata": {"level": 1}},
    {"name": "long", "instruction": "zähle", "env_kwargs": {"length": 7}},
]


def ledger(url):
    index = Selection.open(url).index
    return [row for dataset in index.datasets for rows in index.ledger(dataset) for row in rows.to_pylist()]


def test_each_task_reaches_the_environment_the_policy_and_the_labels(url):
    report = collect(envs.Counter, url, 3, tasks=TASKS, policy=Chunks, execute_steps=3, envs_per_worker=4)
    assert (report["episodes"], report["collected"], report["warnings"]) == (6, 6, [])
    episodes = list(rollmill.open(url))
    assert [episode.id for episode in episodes] == [f"Counter/{t}/{n}" for t in ("short", "long") for n in range(3)]
    assert [episode.num_steps for episode in episodes] == [2] * 3 + [7] * 3
    assert episodes[0].metadata == {"task": "short", "level": 1, "reset_options": {"length": 2}}
    assert episodes[3]["info/policy/batch"][0] == 4  # One batch holds both tasks.
    assert len({episode.seed for episode in episodes}) == 6
    for episode in episodes:
        assert_chunked(episode, 3)
        assert set(episode["info/policy/instruction"]) == {episode.instruction}
    assert rollmill.replay(url, env=envs.Counter, progress=False)["identical"] == 6


@pytest.mark.slow
def test_adding_a_task_plays_only_that_task_and_changing_one_is_refused(tmp_path):
    collect(envs.Counter, tmp_path / "grown", 2, tasks=TASKS[1:])
    report = collect(envs.Counter, tmp_path / "grown", 2, tasks=TASKS)
    assert (report["collected"], report["already_there"]) == (2, 2)
    collect(envs.Counter, tmp_path / "whole", 2, tasks=TASKS[::-1])
    assert contents(tmp_path / "grown") == contents(tmp_path / "whole")
    with pytest.raises(ConflictError, match=r"(?s)'Counter/short'.*task_options.*--overwrite replaces every task"):
        collect(envs.Counter, tmp_path / "grown", 2, tasks=[TASKS[0] | {"options": {"length": 3}}])


def test_a_policy_that_fails_at_a_new_task_may_be_mended_once(url, tmp_path, monkeypatch):
    def run(tasks, longest):
        code = f"def make(*spaces):\n    return lambda seen: [0.0] * int(seen['state'][2] <= {longest})"
        (tmp_path / "mended.py").write_text(code)
        sys.modules.pop("mended", None)
        return collect(envs.Counter, url, 1, tasks=tasks, policy="mended:make")

    monkeypatch.chdir(tmp_path)
    run(TASKS[:1], 2)
    with pytest.raises(UserCodeError):
        run(TASKS, 2)
    assert run(TASKS, 70)["collected"] == 1
    assert [each["state"] for each in rollmill.status(url)["runs"]] == ["done", "done"]
    assert run(TASKS, 70)["already_there"] == 2
    with pytest.raises(ConflictError, match="another policy"):
        run(TASKS, 800)


def test_tasks_may_have_environments_with_other_spaces(url, tmp_path):
    class Sampler:
        def __init__(self, observation_space, action_space):
            self.shape, self.sample = observation_space.shape, action_space.sample

        def act(self, observations, slots):
            assert observations.shape[1:] == self.shape
            return [self.sample() for _ in slots]

    lines = '{"name": "pole"}\r\n\r\n{"name": "swing", "env": "Pendulum-v1"}\r\n'
    (tmp_path / "tasks.jsonl").write_text(lines, encoding="utf-8-sig")
    collect("CartPole-v1", url, 2, tasks=tmp_path / "tasks.jsonl", max_steps=4, policy=Sampler, envs_per_worker=3)
    assert [episode["observation"].shape for episode in rollmill.open(url)] == [(5, 4)] * 2 + [(5, 3)] * 2
    assert rollmill.replay(url, progress=False)["identical"] == 4


def test_an_environment_that_cannot_be_made_names_its_task(url):
    with pytest.raises(UserCodeError, match=r"Task 'heavy': Making the environment .*'mass'"):
        collect("CartPole-v1", url, 1, tasks=[{"name": "heavy", "env_kwargs": {"mass": 1}}])


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"env_kwargs": {"lenght": 3}}, "'lenght'. It takes length, render_mode"),
        ({"env": "Pendulum-v1", "env_kwargs": {"gravity": 3}}, "'gravity'. It takes render_mode, g"),
        ({"env": lambda scene: envs.Counter()}, "missing a required argument: 'scene'"),
    ],
)
def test_arguments_that_a_later_task_cannot_take_are_refused_before_any_work(url, task, message):
    with pytest.raises(UserCodeError, match=f"Task 'later': .*{message}"):
        collect(envs.Counter, url, 1, tasks=[{"name": "first"}, {"name": "later", **task}])
    assert not os.path.exists(url)


def test_arguments_that_gymnasium_or_a_decorator_takes_are_not_refused(url):
    @wraps(envs.Counter.__init__)
    def decorated(steps):
        return envs.Counter(length=steps)

    tasks = [
        {"name": "first"},
        {"name": "limited", "env": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 2, "g": 3}},
        {"name": "decorated", "env": decorated, "env_kwargs": {"steps": 2}},
    ]
    assert collect(envs.Counter, url, 1, tasks=tasks)["collected"] == 3


@pytest.mark.parametrize("options", [{}, {"vectorized": True, "envs_per_worker": 2}])
def test_a_dry_run_makes_the_environment_of_every_task(url, options):
    tasks = [{"name": "first"}, {"name": "later", "env": lambda **kwargs: kwargs["scene"]}]
    with pytest.raises(UserCodeError, match="Task 'later': Making the environment"):
        collect("Pendulum-v1", url, 1, tasks=tasks, dry_run=True, **options)


def test_datasets_keep_the_order_of_their_tasks_when_a_later_one_ends_first(url, monkeypatch):
    monkeypatch.setattr("rollmill.pipelines.runtime.runtime._FIRST_COMMIT_SECONDS", 0)  # So each piece has a commit.
    tasks = [{"name": "slow", "options": {"length": 9}}, {"name": "quick", "options": {"length": 1}}]
    collect(envs.Counter, url, 1, tasks=tasks, policy=envs.BatchPolicy, envs_per_worker=2)
    corpus = rollmill.open(url)
    assert [episode.dataset for episode in corpus] == ["Counter/slow", "Counter/quick"]
    assert [dataset.metadata["fps"] for dataset in corpus.datasets.values()] == [20, 20]
    assert [each["state"] for each in rollmill.status(url)["runs"]] == ["done", "done"]


def test_filtered_and_failed_episodes_keep_their_task(url):
    tasks = [*TASKS[:1], {"name": "bad", "env": lambda: envs.Faulty("raise", range(2**31))}]
    report = collect(envs.Counter, url, 1, tasks=tasks, where="num_steps > 2", max_failures=1)
    assert [failure["task"] for failure in report["failures"]] == ["bad"]
    row = ledger(url)[0]
    assert (row["state"], row["total_reward"], row["instruction"]) == ("filtered", 3, "count to two")
    assert json.loads(row["metadata"]).items() >= {"task": "short", "level": 1}.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no task"),
        ('{"name": "a"}\n{"name": "b",}', "Line 2 of .* is not valid JSON"),
        ('[{"name": "a"}]', "one task on each line"),
        ('{"name": "a", "instructon": "x"}', "Line 1 of .* Did you mean `instruction`"),
        ('{"instruction": "x"}', "needs a `name`"),
        ('{"name": 3}', "expected `name` to be text"),
        ('{"name": "a", "options": [1]}', "expected `options` to be an object"),
        ('{"name": "a"}\n{"name": "a"}', "Line 2 of .* repeats the name 'a'"),
        ('{"name": "a", "metadata": {"task": "b"}}', "Rename that key"),
        ('{"name": "a", "metadata": {"reset_options": 1}}', "Rename that key"),
        ('{\n  "name": "a"\n}', "Line 1 of .* one task on each line"),
        ('{"name": "a"}\n{"name": "b", "env": "CartPol-v1"}', "Task 'b': Unknown environment"),
        (None, "no task file"),
    ],
)
def test_a_malformed_task_file_is_refused_before_any_work(url, tmp_path, text, message):
    if text is not None:
        (tmp_path / "tasks.jsonl").write_text(text)
    with pytest.raises(RollmillError, match=message):
        collect("CartPole-v1", url, 1, tasks=tmp_path / "tasks.jsonl")
    assert not os.path.exists(url)


@pytest.mark.slow
@pytest.mark.parametrize("slots", [1, 5])
def test_budgets_take_the_fewest_first_episodes_that_reach_them(tmp_path, slots):
    run = partial(collect, envs.Counter, policy=Chunks, execute_steps=2, envs_per_worker=slots)
    run(tmp_path / "all", 40)
    lengths = np.array([episode.num_steps for episode in rollmill.open(tmp_path / "all")])
    for steps in (1, 30, 100):
        report = run(tmp_path / "steps", steps=steps)
        count = int(np.searchsorted(lengths.cumsum(), steps)) + 1
        assert (report["episodes"], report["remaining"], report["status"]) == (count, 0, "done")
        assert [row["num_steps"] for row in ledger(tmp_path / "steps")] == lengths[:count].tolist()
    assert run(tmp_path / "steps", steps=100)["version"] == report["version"]

    report = run(tmp_path / "keep", keep=4, where="num_steps = 6")
    wanted = np.flatnonzero(lengths == 6)[:4]
    assert [int(episode.key) for episode in rollmill.open(tmp_path / "keep")] == wanted.tolist()
    assert (report["collected"], report["filtered"]) == (4, wanted[-1] - 3)
    assert rollmill.verify(tmp_path / "keep", workers=0)["ok"]
    assert run(tmp_path / "none", 9, keep=4, where="num_steps = 0")["filtered"] == 9


def test_budgets_count_for_each_task_and_a_failure_beyond_them_is_none(url):
    assert collect(envs.Counter, url, steps=8, tasks=TASKS)["collected"] == 4 + 2
    trap = {"fault": "raise", "seeds": [Seeds(0, "environment")[2]]}
    report = collect(envs.Faulty, url, steps=1, env_kwargs=trap, policy=envs.BatchPolicy, envs_per_worker=4)
    assert (report["collected"], report["failed"], report["status"]) == (1, 0, "done")


def test_a_budget_that_may_never_be_reached_is_mentioned_once(url, monkeypatch, capsys):
    monkeypatch.setattr("rollmill.pipelines.collect.publish._EPISODES_BEFORE_DOUBT", 2)
    collect(envs.Counter, url, keep=1, where="id = 'Counter/9'")
    assert capsys.readouterr().err.count("--keep is never reached") == 1


@pytest.mark.slow
def test_a_dry_run_estimates_the_episodes_of_a_budget(url):
    report = collect(envs.Counter, url, 300, steps=1000, env_kwargs={"length": 5}, dry_run=True)
    assert (report["episodes"], report["prediction"]["steps"]) == (200, 1000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": None}, "Expected a budget"),
        ({"steps": -1}, "--steps"),
        ({"tasks": 5}, "a file or a list"),
        ({"execute_steps": 2}, "Add --policy"),
        ({"policy": Chunks, "execute_steps": 0}, "--execute-steps"),
        ({"policy": Chunks, "gpus_per_policy": 1}, "Add --policy-replicas"),
    ],
)
def test_options_that_make_no_sense_are_refused(url, options, message):
    with pytest.raises(UsageError, match=message):
        collect(**{"env": "CartPole-v1", "url": url, "episodes": 1} | options)


def constant(action):
    return lambda *spaces: lambda observation: action


def test_a_function_may_return_chunks_of_dict_actions(url):
    space = gym.spaces.Dict(arm=gym.spaces.Box(0, 9, (2,)), grip=gym.spaces.Discrete(9))
    env = partial(envs.Scripted, gym.spaces.Discrete(9), int, 5, action_space=space)
    chunk = {"arm": np.arange(8.0).reshape(4, 2), "grip": np.arange(4)}
    collect(env, url, 1, policy=constant(chunk), execute_steps=3)
    episode = rollmill.open(url)[0]
    assert episode["action/grip"].tolist() == [0, 1, 2, 0, 1]
    assert episode["action/arm"][:, 0].tolist() == [0, 2, 4, 0, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": constant(np.zeros((8, 1)))}, r"shape \(8, 1\).*has \(1,\).*--execute-steps"),
        ({"policy": constant(np.zeros(3))}, r"shape \(3,\)"),
        ({"policy": constant(None)}, "gave None"),
        ({"policy": constant(["left"])}, "takes numbers"),
        ({"policy": constant((np.zeros(1), None))}, "takes an array"),
        ({"policy": Chunks, "envs_per_worker": 2}, "--execute-steps"),
        ({"policy": Chunks, "execute_steps": 9}, "chunk of 4 actions"),
        ({"policy": envs.BatchPolicy, "execute_steps": 1}, r"chunk of \(horizon, 1\)"),
    ],
)
def test_an_action_of_the_wrong_form_ends_the_run_and_fails_no_episode(url, options, message):
    with pytest.raises(UserCodeError, match=message):
        collect(envs.Counter, url, 5, max_failures=5, **options)
    assert ledger(url) == []


@pytest.mark.parametrize(("action", "steps"), [(2, None), (0.5, None), ([0, -1], 2)])
def test_an_environment_that_refuses_an_action_outside_its_space_is_not_alone_to_blame(url, action, steps):
    with pytest.raises(UserCodeError, match=r"The policy had given it 'action' = .*outside Discrete\(2\)"):
        collect("CartPole-v1", url, 1, policy=constant(action), execute_steps=steps)


@pytest.mark.parametrize(
    ("action", "message"), [([np.nan], "outside the action space"), ([2.0], "outside"), ([[0.5]], "has (1,)")]
)
def test_an_action_that_environments_may_take_is_stored_with_a_warning(url, action, message):
    env = partial(envs.Scripted, gym.spaces.Discrete(9), int, action_space=gym.spaces.Box(-1, 1, (1,)))
    [warning] = collect(env, url, 2, policy=constant(np.array(action)))["warnings"]
    assert message in warning


def test_an_environment_that_ignores_its_seed_is_named_once(url):
    class OwnGenerator(envs.Counter):
        def __init__(self):
            super().__init__()
            self.lengths = iter(range(2, 99))

        def reset(self, *, seed=None, options=None):
            return super().reset(options={"length": next(self.lengths)})

    [warning] = collect(OwnGenerator, url, 3)["warnings"]
    assert "'OwnGenerator' does not honour its seed" in warning
    for episode in rollmill.open(url):
        assert_paired(episode)


def test_batches_stay_full_until_the_episodes_run_out(url, monkeypatch):
    # A piece that ran out of time would give back early numbers, to be played last.
    monkeypatch.setattr("rollmill.pipelines.collect.backlog._FIRST_SECONDS", 600)
    collect(envs.Counter, url, 100, policy=envs.BatchPolicy, envs_per_worker=8)
    sizes = [episode["info/policy/batch"] for episode in rollmill.open(url)]
    assert {size for episode in sizes[:80] for size in episode} == {8}
