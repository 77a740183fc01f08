import gymnasium as gym
import numpy as np
import pytest
from support import simulators
from support.cli import run_json
from support.envs import contents
from support.simulators import assert_aligned

import rollmill
from rollmill.errors import ConflictError, UserCodeError

NEXT_STEP = "support.simulators:NextStepCounters"
FRAGILE, ECHO = "support.simulators:Fragile", "support.simulators:EchoPolicy"


def collect(env, url, episodes=None, **options):
    defaults = {"vectorized": True, "envs_per_worker": 3, "workers": 0, "progress": False, "name": "counters"}
    return rollmill.collect(env, url, episodes, **defaults | options)


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        (simulators.NextStepCounters, {}),
        (simulators.ManiSkillCounters, {}),
        (simulators.ManiSkillCounters, {"auto_reset": False}),
        (simulators.IsaacLabCounters, {}),
        (simulators.SilentCounters, {}),
    ],
)
def test_each_simulator_is_played_in_step_with_its_policy(url, env, kwargs, monkeypatch):
    # Before Gymnasium 1.4, any SyncVectorEnv in the process may leave this behind.
    monkeypatch.setitem(gym.Env.metadata, "autoreset_mode", gym.vector.AutoresetMode.NEXT_STEP)
    report = collect(env, url, 50, env_kwargs=kwargs, policy=ECHO)
    is_silent = env is simulators.SilentCounters
    assert (report["collected"], len(report["warnings"])) == (50, is_silent), report["warnings"]
    corpus = rollmill.open(url)
    assert [episode.key for episode in corpus] == list(map(str, range(50)))
    assert_aligned(corpus, has_last=not is_silent)
    for episode in corpus:
        assert episode["info/policy/t"].tolist() == list(range(episode.num_steps))


@pytest.mark.slow
def test_a_run_in_several_parts_gives_the_episodes_of_one(url):
    collect(NEXT_STEP, f"{url}-whole", 100)
    for episodes in (2, 14, 41, 42, 100):
        report = collect(NEXT_STEP, url, episodes)
    assert (report["already_there"], report["collected"]) == (42, 58)
    assert contents(url) == contents(f"{url}-whole")
    with pytest.raises(ConflictError, match=r"envs.per.worker"):
        collect(NEXT_STEP, url, 101, envs_per_worker=4)


@pytest.mark.slow
def test_long_episodes_are_not_under_represented(url):
    collect(NEXT_STEP, url, 4000, envs_per_worker=100, env_kwargs={"longest": 30})
    assert rollmill.open(url).episodes["num_steps"].to_numpy().mean() == pytest.approx(16, abs=0.45)


@pytest.mark.slow
def test_budgets_and_conditions_take_the_first_episodes_that_meet_them(url):
    collect(NEXT_STEP, f"{url}-all", 60)
    lengths = [episode.num_steps for episode in rollmill.open(f"{url}-all")]
    collect(NEXT_STEP, url, steps=100)
    assert contents(url) == contents(f"{url}-all")[: np.searchsorted(np.cumsum(lengths), 100) + 1]
    report = collect(NEXT_STEP, f"{url}-kept", keep=12, where="success")
    successes = [each for each, steps in zip(contents(f"{url}-all"), lengths, strict=True) if steps % 2 == 0]
    assert contents(f"{url}-kept") == successes[:12]
    assert report["filtered"] == int(successes[11][0]) - 11


@pytest.mark.slow
def test_every_episode_of_a_task_gets_its_options_and_can_be_replayed(url):
    tasks = [{"name": "narrow", "instruction": "stay", "options": {"low": 0.01, "high": 0.02}}, {"name": "plain"}]
    collect("CartPole-v1", url, 20, tasks=tasks, env_kwargs={"vectorization_mode": "sync"})
    narrow = rollmill.open(url).select("dataset = 'counters/narrow'")
    assert [(episode.instruction, episode.metadata["task"]) for episode in narrow] == [("stay", "narrow")] * 20
    assert all((np.abs(episode["observation"][0] - 0.015) <= 0.005).all() for episode in narrow)
    assert rollmill.replay(url, where="dataset = 'counters/narrow'")["identical"] == 20


@pytest.mark.parametrize("env", [simulators.NextStepCounters, simulators.ManiSkillCounters])
def test_episodes_are_truncated_at_the_limit(url, env):
    collect(env, url, 30, max_steps=4)
    for episode in rollmill.open(url):
        steps = min(4, episode["observation/state"][0, 2])
        assert episode["observation/state"][:, 0].tolist() == list(np.arange(steps + 1))
        assert (episode.complete, episode["truncated"].tolist()) == (True, list(np.arange(1, steps + 1) == 4))


def chunks(observation_space, action_space):
    return lambda observation: np.float32([[observation["state"][0] / 16 + ahead / 256] for ahead in range(3)])


def assert_chunked(corpus):
    assert_aligned(corpus)
    for episode in corpus:
        assert episode["action"][:, 0].tolist() == [t // 2 * 2 / 16 + t % 2 / 256 for t in range(episode.num_steps)]


def test_a_chunk_ends_with_its_episode(url):
    collect(NEXT_STEP, url, 30, policy=chunks, execute_steps=2)
    assert_chunked(rollmill.open(url))


@pytest.mark.slow
def test_a_failure_costs_the_unfinished_episodes_of_its_block(url):
    with pytest.raises(UserCodeError, match=r"failed together.*solver diverged.* at step 2"):
        collect(FRAGILE, url, 100)
    report = collect(FRAGILE, url, 100, max_failures=100)
    assert 0 < report["failed"] == 100 - len(rollmill.open(url))
    assert_aligned(rollmill.open(url))
    collect(NEXT_STEP, f"{url}-sound", 100)
    assert [each for each in contents(url) if each not in contents(f"{url}-sound")] == []


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (lambda num_envs: gym.make("CartPole-v1"), {}, "to give a vector environment"),
        (lambda num_envs: gym.make_vec("CartPole-v1", 2), {}, "asked for num_envs=3, but gave 2"),
        (simulators.NextStepCounters, {"vectorized": False}, "give --vectorized"),
        ("Pendulum-v1", {"policy": lambda *_: type("P", (), {"act": lambda *_: np.zeros((3, 4))})()}, r"shape \(4,\)"),
    ],
)
def test_what_does_not_fit_is_refused_at_once(url, env, options, message):
    with pytest.raises(UserCodeError, match=message):
        collect(env, url, 10, **options)


def test_a_simulator_that_ignores_its_seed_is_pointed_out(url):
    class Unseeded(simulators.NextStepCounters):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    assert "does not honour its seed" in collect(Unseeded, url, 3)["warnings"][0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_envpool_is_seeded_for_each_block(url):
    pytest.importorskip("envpool")
    options = {"env_kwargs": {"task_id": "CartPole-v1", "batch_size": 2, "num_threads": 1}}
    for episodes in (5, 30):
        assert collect("envpool:make_gymnasium", url, episodes, **options)["warnings"] == []
    collect("envpool:make_gymnasium", f"{url}-whole", 30, **options)
    assert contents(url) == contents(f"{url}-whole")
    assert len({episode["observation"][0].tobytes() for episode in rollmill.open(url)}) == 30


@pytest.mark.slow
def test_the_command_takes_a_native_id(url):
    arguments = ["--vectorized", "--envs-per-worker", "64", "--steps", "3000", "--workers", "0"]
    assert run_json("collect", "CartPole-v1", url, *arguments)["dataset"]["steps"] >= 3000


def test_workers_that_are_killed_or_served_give_the_episodes_of_one_process(url, tmp_path, shared_ray):
    (tmp_path / "marks").mkdir()
    collect(NEXT_STEP, f"{url}-alone", 400, policy=ECHO)
    collect(FRAGILE, url, 400, policy=ECHO, env_kwargs={"marks": str(tmp_path / "marks")}, workers=2)
    assert (tmp_path / "marks/killed").exists()
    assert contents(url) == contents(f"{url}-alone")
    collect(NEXT_STEP, f"{url}-served", 40, policy=ECHO, policy_replicas=1, workers=1)
    assert contents(f"{url}-served") == contents(url)[:40]
