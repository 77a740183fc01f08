import importlib
import json
import sys

import gymnasium as gym
import numpy as np
import pytest
from support import cli
from support.envs import Counter, play

import rollmill
from rollmill.errors import UserCodeError

ENVIRONMENTS = [
    ("gymnasium", "Hopper-v5", {}),
    ("ale_py", "ALE/Pong-v5", {}),
    ("minigrid", "MiniGrid-Dynamic-Obstacles-6x6-v0", {}),
    ("gym_pusht", "gym_pusht/PushT-v0", {"obs_type": "pixels_agent_pos"}),
    ("gymnasium", "Blackjack-v1", {"natural": True}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("module", "id", "kwargs"), ENVIRONMENTS, ids=[id for _, id, _ in ENVIRONMENTS])
def test_real_environments_record_collect_and_replay(url, module, id, kwargs):
    importlib.import_module(module)
    with rollmill.Recorder(gym.make(id, **kwargs), url, images="jpeg" if module == "ale_py" else None) as env:
        env.action_space.seed(0)
        play(env, 12, seed=3)
        play(env, 12, seed=4)
    rollmill.collect(f"{module}:{id}", url, 2, name="collected", env_kwargs=kwargs, max_steps=12, workers=0)
    report = rollmill.replay(url)
    assert (report["differences"], report["identical"], report["status"]) == ([], 4, "done")
    corpus = rollmill.open(url)
    assert corpus.datasets[id].action_space == corpus.datasets["collected"].action_space == env.action_space
    if module == "minigrid":
        assert corpus[0].instruction == "get to the green goal square"
    else:
        assert corpus.datasets[id].observation_space == env.observation_space


def test_episodes_without_a_seed_replay_from_the_generators_state(url):
    with rollmill.Recorder(gym.wrappers.TimeAwareObservation(gym.make("CartPole-v1", max_episode_steps=9)), url) as env:
        for _ in range(3):
            play(env, options={"low": -0.01, "high": 0.01})
        play(env, 2)
        env.stop()
        env.start()
        env.step(0)
    report = rollmill.replay(url)
    assert (report["identical"], report["skipped"], report["status"]) == (4, 1, "partial")


@pytest.mark.slow
def test_the_first_step_that_differs_is_reported(url):
    rollmill.collect("support.envs:Counter", url, 2, env_kwargs={"length": 6}, workers=0)

    def drifting(length):
        return gym.wrappers.TransformReward(Counter(length), lambda reward: reward + 0.01 * (reward > 3))

    first = rollmill.replay(url, env=drifting)["differences"][0]
    assert (first["id"], first["step"], first["column"]) == ("Counter/0", 3, "reward")
    assert first["reason"] == "recorded 4.0, replayed 4.01"
    assert rollmill.replay(url, env=drifting, tolerance=0.1)["identical"] == 2
    result = cli.run("replay", url, "--env", "support.envs:Counter", "--env-kwargs", "length=7", "--limit", 1, status=1)
    assert "Counter/0 first differs at the reset: observation/state: recorded 6.0, replayed 7.0 at [2]" in result.stdout


@pytest.mark.parametrize(
    "spec",
    [
        {"id": "planted:Thing-v0"},
        {"id": "Thing-v0", "entry_point": "planted:make"},
        {"id": "CartPole-v1", "additional_wrappers": [{"name": "W", "entry_point": "planted:W", "kwargs": {}}]},
        {"id": "CartPole-v1", "additional_wrappers": [{"name": "W", "entry_point": "builtins:print", "kwargs": {}}]},
    ],
)
def test_no_code_is_imported_on_a_datasets_word(url, tmp_path, monkeypatch, spec):
    (tmp_path / "planted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with rollmill.Writer(url, metadata={"env_spec": spec}) as writer:
        writer.add({"action": [0]}, seed=0)
    with pytest.raises(UserCodeError, match="--import"):
        rollmill.replay(url)
    assert "planted" not in sys.modules


def test_spaces_read_as_minari_writes_them(url):
    from minari.serialization import serialize_space

    members = {"a": gym.spaces.Box(-np.inf, 1, (2, 2)), "b": gym.spaces.MultiDiscrete([2, 3]), "c": gym.spaces.Text(4)}
    space = gym.spaces.Tuple([gym.spaces.Dict(members), gym.spaces.Discrete(3, start=1), gym.spaces.MultiBinary(2)])
    rollmill.Writer(url, metadata={"action_space": json.loads(serialize_space(space))}).close()
    dataset = rollmill.open(url).datasets["default"]
    assert (dataset.action_space, dataset.observation_space) == (space, None)


@pytest.mark.parametrize("inner", [lambda: gym.make("CartPole-v1").unwrapped, lambda: gym.make("CartPole-v1")])
def test_wrappers_that_an_entry_point_applies_are_not_applied_again(url, monkeypatch, inner):
    def make():
        return gym.wrappers.TransformReward(gym.wrappers.FlattenObservation(inner()), abs)

    monkeypatch.setitem(gym.registry, "Wrapped-v0", gym.envs.registration.EnvSpec("Wrapped-v0", make))
    stack = 'gymnasium.wrappers:FrameStackObservation={"stack_size": 2}'
    rollmill.collect("Wrapped-v0", url, 2, wrappers=[stack], workers=0, progress=False)
    assert rollmill.replay(url, progress=False)["identical"] == 2
