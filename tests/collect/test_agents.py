"""Several agents, and interfaces other than Gymnasium's."""

import sys
import types
from functools import partial

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from support.agents import LIVES, Countdown, ForEveryone, Relay
from support.envs import contents

import rollmill
from rollmill.errors import ConflictError, UsageError, UserCodeError

collect = partial(rollmill.collect, workers=0, progress=False)
replay = partial(rollmill.replay, progress=False)


def rows(episode, name):
    """The rows that are there, by number."""
    return {row: np.ravel(value)[0] for row, value in enumerate(episode[name]) if not np.ma.is_masked(value)}


def assert_aligned(episode):
    assert (episode.num_steps, episode.complete) == (6, True)
    total = 0
    for agent, (joins, leaves) in LIVES.items():
        seen, told = range(joins, leaves + 1), range(max(0, joins - 1), leaves)
        assert rows(episode, f"observation/{agent}/step") == rows(episode, f"info/{agent}/t") == {t: t for t in seen}
        actions = {t: t % 3 for t in range(joins, leaves)}
        assert rows(episode, f"action/{agent}") == actions
        rewards = {t: t + 1 + actions.get(t, 0) / 10 for t in told}
        assert rows(episode, f"reward/{agent}") == rewards
        assert rows(episode, f"terminated/{agent}") == {t: t == leaves - 1 and agent != "whole" for t in told}
        assert rows(episode, f"truncated/{agent}") == {t: t == 5 for t in told}
        total += sum(rewards.values())
    assert episode.total_reward == pytest.approx(total)
    assert not any("never" in name for name in episode)


@pytest.mark.parametrize(
    "options", [{}, {"env_kwargs": {"flags_its_end": False}}, {"policy": ForEveryone, "envs_per_worker": 2}]
)
def test_each_agent_has_rows_while_it_is_in_play(url, options):
    assert collect(Relay, url, 3, **options)["warnings"] == []
    for episode in rollmill.open(url):
        assert_aligned(episode)
    assert replay(url, env=Relay)["identical"] == 3


def test_a_batch_has_none_where_an_agent_is_absent(url):
    batches = []

    class Watching(ForEveryone):
        def act(self, observations, slots):
            batches.append(observations)
            return super().act(observations, slots)

    tasks = [{"name": "all"}, {"name": "brief", "options": {"start": 4}}, {"name": "again"}]
    collect(Relay, url, 1, tasks=tasks, policy=Watching, envs_per_worker=2)
    assert_aligned(rollmill.open(url)["Relay/again/0"])
    assert [each is None for each in batches[2]["late"]] == [False, True]


def test_a_step_limit_truncates_the_agents_in_play(url):
    collect(Relay, url, 1, max_steps=4)
    [episode] = rollmill.open(url)
    assert [rows(episode, f"truncated/{agent}").get(3) for agent in LIVES] == [None, True, True]
    assert replay(url, env=Relay)["identical"] == 1


def test_a_recorder_is_a_parallel_environment_with_controls(url):
    with rollmill.Recorder(Relay(), url) as env:
        assert isinstance(env, pettingzoo.ParallelEnv)
        env.instruction = "pass it on"
        observations, _ = env.reset(seed=1)
        while env.agents:
            observations, *_ = env.step({agent: observations[agent]["action_mask"].argmax() for agent in env.agents})
        env.mark_success()
    [episode] = rollmill.open(url)
    assert_aligned(episode)
    assert (episode.dataset, episode.seed, episode.instruction, episode.success) == ("relay", 1, "pass it on", True)


def test_only_the_piece_with_the_last_agents_end_is_complete(url):
    collect(Relay, url, 1)
    with rollmill.edit(url) as edit:
        edit.split("Relay/0", [(0, 3, "one leaves"), (3, 6, "all leave")])
    assert [episode.complete for episode in rollmill.open(url)] == [False, True]


def test_flags_by_agent_end_a_gymnasium_episode_when_rllibs_key_says(url):
    class Pair(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(9)

        def reset(self, seed=None, options=None):
            self.t = 0
            return 0, {}

        def step(self, action):
            self.t += 1
            return self.t, {"a": 1}, {"a": self.t == 2, "__all__": self.t == 4}, {"__all__": False}, {}

    collect(Pair, url, 1)
    [episode] = rollmill.open(url)
    assert (episode.num_steps, episode.total_reward, episode["reward/a"].dtype) == (4, 4, float)


@pytest.mark.slow
def test_particles_are_collected_replayed_and_recorded(url, tmp_path):
    from mpe2 import simple_adversary_v3
    from pettingzoo.test import parallel_api_test

    name, kwargs = "mpe2.simple_adversary_v3:parallel_env", {"max_cycles": 5}
    assert collect(name, url, 3, env_kwargs=kwargs)["warnings"] == []
    episode = rollmill.open(url)["simple_adversary_v3/0"]
    assert (episode["observation/adversary_0"].shape, episode["observation/agent_1"].shape) == ((6, 8), (6, 10))
    assert replay(url, env=name)["identical"] == 3
    for count in (1, 3):
        collect(name, tmp_path / "resumed", count, env_kwargs=kwargs)
    assert contents(tmp_path / "resumed") == contents(url)
    with rollmill.Recorder(simple_adversary_v3.parallel_env(**kwargs), tmp_path / "recorded") as env:
        parallel_api_test(env, num_cycles=10)
    assert [episode.num_steps for episode in rollmill.open(tmp_path / "recorded")] == [5, 5]


@pytest.mark.slow
def test_two_games_of_one_package_are_not_taken_for_each_other(url):
    from mpe2 import simple_adversary_v3, simple_push_v3

    collect(simple_push_v3.parallel_env, url, 1, max_steps=2)
    with pytest.raises(ConflictError):
        collect(simple_adversary_v3.parallel_env, url, 1, max_steps=2, name="simple_push")
    assert collect(partial(simple_adversary_v3.parallel_env, max_cycles=2), url, 1)["name"] == "simple_adversary"
    with pytest.raises(ConflictError, match="another environment"):
        collect(partial(simple_push_v3.parallel_env, max_cycles=2), url, 2, name="simple_adversary")
    assert collect(partial(simple_adversary_v3.parallel_env, max_cycles=2), url, 2)["collected"] == 1


@pytest.mark.slow
def test_a_game_of_turns_gets_the_line_that_adapts_it_and_only_legal_moves(url):
    from pettingzoo.classic.tictactoe import tictactoe

    with pytest.raises(UserCodeError, match="take turns") as caught:
        collect(tictactoe.env, url, 1)

    def make():
        names = {"pettingzoo": pettingzoo, "env": tictactoe.env()}
        exec(str(caught.value).rpartition(": ")[2], names)
        return names["env"]

    collect(make, url, 5)
    assert all(episode.num_steps >= 5 and episode.total_reward == 0 for episode in rollmill.open(url))


def test_agents_that_are_not_listed_are_recorded_but_not_collected(url):
    class Unlisted(Relay):
        possible_agents = ()

    with pytest.raises(UserCodeError, match="possible_agents"):
        collect(Unlisted, url, 1)
    with rollmill.Recorder(Unlisted(), url) as env:
        env.reset()
        while env.agents:
            env.step(dict.fromkeys(env.agents, env.t % 3))
    assert_aligned(rollmill.open(url)[0])


@pytest.mark.parametrize(("discount", "flag"), [(0.0, "terminated"), (1.0, "truncated")])
def test_the_last_discount_of_a_dm_env_tells_how_it_ended(url, discount, flag):
    collect(Countdown, url, 1, env_kwargs={"discount": discount})
    with rollmill.Recorder(Countdown(discount), url, "recorded") as env:
        env.reset()
        for _ in range(3):
            env.step(0)
    assert len(rollmill.open(url)) == 2
    for episode in rollmill.open(url):
        assert episode["observation/t"][:, 0].tolist() == [0, 1, 2, 3]
        assert episode["reward"].tolist() == [1, 2, 3]
        assert episode[flag].tolist() == (episode["terminated"] | episode["truncated"]).tolist() == [False, False, True]


@pytest.mark.parametrize(("version", "adapter"), [("0.21.0", "GymV21"), ("0.26.2", "GymV26")])
def test_the_old_gym_gets_the_adapter_for_its_version(url, monkeypatch, version, adapter):
    monkeypatch.setitem(sys.modules, "gym", types.SimpleNamespace(__version__=version))
    old = type("Env", (), {"__module__": "gym.core"})
    with pytest.raises(UsageError, match=rf"env = shimmy.{adapter}CompatibilityV0\(env=env\)"):
        rollmill.Recorder(old(), url)
