"""Every family of batched simulators is recorded in step: real ones where they run on a CPU, and stand-ins."""

import gc
import resource
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import simulators
from support.envs import Scripted
from support.simulators import DeviceTensor, assert_aligned, host

import rollmill
from rollmill.errors import EpisodeError, RecordingWarning, UsageError


def record(env, url, steps=20, after_step=lambda envs, done: None, **options):
    actions = np.random.default_rng(0).random((steps, env.unwrapped.num_envs, 1), np.float32)
    with rollmill.VectorRecorder(env, url, **options) as envs:
        envs.reset(seed=1)
        for action in actions:
            after_step(envs, host(envs.step(DeviceTensor(action))[2]))
    return rollmill.open(url).select("complete")


@pytest.mark.parametrize(
    "make",
    [
        simulators.NextStepCounters,
        simulators.ManiSkillCounters,
        simulators.IsaacLabCounters,
        lambda: gym.wrappers.OrderEnforcing(simulators.IsaacLabCounters()),
    ],
)
def test_the_mode_is_told_without_a_word_from_the_environment(url, make):
    episodes = record(make(), url)
    assert_aligned(episodes)
    assert not [name for name in episodes[0] if "final" in name]


@pytest.mark.parametrize("make", [simulators.SilentCounters, lambda: simulators.IsaacLabCounters(3, False)])
def test_a_reset_that_swallows_the_last_observation_is_noticed(url, make):
    with pytest.warns(RecordingWarning, match="lack their last observation"):
        assert_aligned(record(make(), url), has_last=False)


def test_a_mode_that_cannot_be_told_is_not_assumed_in_silence(url):
    class Alike(simulators.NextStepCounters):
        def restart(self, slots=slice(None), seed=None):
            super().restart(slots, seed)
            self.state[slots, 1] = self.generator.random()

    with pytest.warns(RecordingWarning, match="assumed to reset in the step after"):
        assert_aligned(record(Alike(dense=False), url), dense=False)
    assert_aligned(record(Alike(dense=False), f"{url}-told", autoreset_mode="NextStep"), dense=False)


def test_what_the_environment_does_overrules_what_it_declares(url):
    env = simulators.ManiSkillCounters()
    env.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    with pytest.warns(RecordingWarning, match="recorded as 'SameStep'"):
        assert_aligned(record(env, url))


def test_a_partial_reset_leaves_the_other_episodes_whole(url):
    def reset_ended(envs, done):
        if done.any():
            envs.reset(options={"env_idx": DeviceTensor(np.flatnonzero(done))})

    assert_aligned(record(simulators.ManiSkillCounters(auto_reset=False), url, after_step=reset_ended))
    assert {episode.metadata.get("cut_short_by") for episode in rollmill.open(url)} == {None, "close"}

    def reset_first(envs, done):
        envs.reset(env_ids=DeviceTensor(np.array([0])))

    assert_aligned(record(simulators.IsaacLabCounters(), f"{url}-isaac", after_step=reset_first))
    assert len(rollmill.open(f"{url}-isaac").select("NOT complete AND num_steps = 1")) >= 20


def test_a_partial_reset_by_an_unknown_option_is_pointed_out(url):
    class Own(simulators.ManiSkillCounters):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed, options=options and {"env_idx": options["which"]})

    with pytest.warns(RecordingWarning, match="left 2 of 3 observations"):
        record(Own(auto_reset=False), url, 1, lambda envs, done: envs.reset(options={"which": [0]}))


@pytest.mark.slow
def test_long_episodes_wait_on_disk_and_come_back_whole(url, monkeypatch):
    for name in ("log.SEGMENT_BYTES", "log.IN_MEMORY_BYTES", "assembler.SEGMENT_BYTES", "assembler.TABLE_BYTES"):
        monkeypatch.setattr(f"rollmill.operators.capture.vector.{name}", 6000)

    class Wordy(simulators.NextStepCounters):
        def step(self, actions):
            *outcome, infos = super().step(actions)
            counts = infos["seen"].astype(int)
            pictures = np.broadcast_to(counts.astype(np.uint8)[:, None, None], (self.num_envs, 16, 16))
            words = [f"step {count}" for count in counts]
            return *outcome, infos | {"word": words, "picture": pictures, "list": [[1] * (n % 3) for n in counts]}

    episodes = record(Wordy(5, longest=120), url, 300, shard_size=20_000)
    assert_aligned(episodes)
    for episode in episodes:
        counted = range(1, episode.num_steps + 1)
        assert episode["info/word"][1:].tolist() == [f"step {t}" for t in counted]
        assert episode["info/picture"][1:, 3, 3].tolist() == list(counted)
        assert [len(row) for row in episode["info/list"][1:]] == [t % 3 for t in counted]


@pytest.mark.slow
@pytest.mark.parametrize("images", ["video", "jpeg", "lossless"])
def test_many_cameras_hold_no_file_each(url, images, tmp_path, monkeypatch):
    class Cameras(simulators.NextStepCounters):
        def step(self, actions):
            return self.with_camera(*super().step(actions))

        def reset(self, **keywords):
            return self.with_camera(*super().reset(**keywords))

        def with_camera(self, observations, *rest):
            shades = (40 * observations["state"][:, 0]).astype(np.uint8)
            return observations | {"camera": np.tile(shades[:, None, None, None], (1, 32, 32, 3))}, *rest

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    gc.disable()  # In a large program, the collector may not come for a long time.
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30, limits[1]))
    try:
        episodes = record(Cameras(40, longest=4), url, 4, images=images, shard_size=20_000)
        assert not list(tmp_path.rglob("video.mp4"))
    finally:
        gc.enable()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_aligned(episodes)
    assert len(list(Path(url, "shards").iterdir())) > (images == "jpeg")
    assert rollmill.verify(url, workers=0, progress=False)["problems"] == []
    for episode in episodes:
        np.testing.assert_allclose(
            episode["observation/camera"][:, 9, 9, 0], 40 * episode["observation/state"][:, 0], atol=4
        )


def test_a_value_that_cannot_be_stored_costs_only_its_episode(url):
    space = spaces.Sequence(spaces.Discrete(3))
    makers = [lambda value=value: Scripted(space, lambda t: (value,) * (t + 1), 2) for value in (1, object())]
    envs = rollmill.VectorRecorder(SyncVectorEnv(makers), url)
    envs.reset()
    for _ in range(2):
        envs.step([0, 1])
    with pytest.raises(EpisodeError, match=r"1 episode.*'observation/0' holds a object"):
        envs.close()
    assert [[row.tolist() for row in episode["observation"]] for episode in rollmill.open(url)] == [
        [[1], [1, 1], [1, 1, 1]]
    ]


@pytest.mark.parametrize("other", [spaces.Dict(a=spaces.Discrete(9)), spaces.Text(3)])
@pytest.mark.parametrize("is_vector", [False, True])
def test_members_of_a_one_of_that_cannot_share_a_column_get_their_own(url, other, is_vector):
    space = spaces.OneOf([other, spaces.Discrete(9)])
    value, name = ("abc", "observation/1/0") if isinstance(other, spaces.Text) else ({"a": 7}, "observation/1/0/a")
    env = Scripted(space, lambda t: (1, t) if t % 2 else (0, value), 2)
    with (
        rollmill.VectorRecorder(SyncVectorEnv([lambda: env]), url) if is_vector else rollmill.Recorder(env, url) as env
    ):
        env.reset()
        for _ in range(2):
            env.step([0] if is_vector else 0)
    (episode,) = rollmill.open(url)
    assert episode["observation/0"].tolist() == [0, 1, 0]
    assert episode["observation/1/1"].tolist() == [None, 1, None]
    assert episode[name].tolist() in (["abc", None, "abc"], [7, None, 7])


def assert_cartpoles(episodes, at_least):
    """The cart's speed changes as the stored action pushes it, and its place by the stored speed."""
    assert len(episodes) >= at_least
    for episode in episodes:
        seen = episode["observation"]
        assert (np.abs(seen[0]) <= 0.05).all()
        assert ((np.diff(seen[:, 1]) > 0) == episode["action"][: len(seen) - 1]).all()
        np.testing.assert_allclose(np.diff(seen[:, 0]), 0.02 * seen[:-1, 1], atol=1e-6)
        assert episode.total_reward == episode.num_steps


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("way", ["step", "send", "step some"])
def test_envpool(url, way):
    envpool = pytest.importorskip("envpool")
    width, random = 8 if way == "step" else 3, np.random.default_rng(0)
    pool = envpool.make_gymnasium("CartPole-v1", num_envs=8, batch_size=width, num_threads=2, max_episode_steps=12)
    with rollmill.VectorRecorder(pool, url) as envs:
        if way == "send":
            envs.async_reset()
            for _ in range(150):
                envs.send(random.integers(0, 2, width), envs.recv()[4]["env_id"])
        else:
            infos = envs.reset()[1]
            for step in range(150):
                infos = envs.step(random.integers(0, 2, width), infos["env_id"])[4]
                if way == "step" and step == 20:
                    envs.reset(np.array([5, 2], np.int32))
    assert_cartpoles(rollmill.open(url), 25)
    for episode in rollmill.open(url):
        assert episode["info/elapsed_step"].tolist() == list(range(episode.num_steps + 1))
        assert len(set(episode["info/env_id"].tolist())) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "width"), [("NextStep", 2), ("SameStep", 2), ("NextStep", 1), ("SameStep", 1)])
def test_ale(url, mode, width):
    ale = pytest.importorskip("ale_py.vector_env")
    short = {"max_num_frames_per_episode": 12, "noop_max": 0, "use_fire_reset": False, "num_threads": 1}
    with rollmill.VectorRecorder(
        ale.AtariVectorEnv("pong", 2, batch_size=width, autoreset_mode=mode, **short), url
    ) as envs:
        infos = envs.reset(seed=0)[1]
        for _ in range(16):
            infos = envs.step(infos["episode_frame_number"] // 4 + infos["env_id"])[4]
    episodes = rollmill.open(url).select("complete")
    assert len(episodes) >= 3
    for episode in episodes:
        assert episode["info/episode_frame_number"].tolist() == [0, 4, 8, 12 if mode == "NextStep" else None]
        assert (episode["action"] - episode["info/env_id"][0]).tolist() == [0, 1, 2]
        stacks = episode["observation"]
        assert (len(stacks), stacks[0, :3].any()) == (4, False)
        np.testing.assert_array_equal(stacks[1:, :3], stacks[:-1, 1:])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*precision lowered")
def test_gymnax(url):
    pytest.importorskip("gymnax")
    import jax
    from gymnax.environments import environment
    from gymnax.environments.spaces import Box
    from gymnax.wrappers.gym import GymnaxToVectorGymWrapper

    class Counter(environment.Environment):
        def reset_env(self, key, params):
            state = jax.numpy.array([0, 0, jax.random.randint(key, (), 2, 7)], np.float32)
            return state, state

        def step_env(self, key, state, action, params):
            state = jax.numpy.array([state[0] + 1, action[0], state[2]])
            done = state[0] == state[2]
            return state, state, state[0], done, {"seen": state[0], "success": done & (state[2] % 2 == 0)}

        def observation_space(self, params):
            return Box(0, 9, (3,))

        def action_space(self, params):
            return Box(0, 1, (1,))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RecordingWarning)
        with rollmill.VectorRecorder(GymnaxToVectorGymWrapper(Counter(), 4), url) as envs:
            envs.reset(seed=0)
            for actions in np.random.default_rng(0).random((20, 4, 1), np.float32):
                has_last = "final_observation" in envs.step(actions)[4]  # From version 1.
    assert has_last != any("last observation" in str(each.message) for each in caught)
    assert_aligned(rollmill.open(url).select("complete"), has_last=has_last, name="observation")


def rollout(env, steps):
    """Arrays of steps by environments, as a training loop keeps them."""
    rows, seen = [], host(env.reset(seed=3)[0]["state"]).copy()
    for action in np.random.default_rng(0).random((steps, env.num_envs, 1), np.float32):
        observations, reward, done, _, infos = env.step(action)
        after = host(infos.get("final_observation", observations)["state"]).copy()
        infos = infos.get("final_info", infos)
        row = {"observation/state": seen, "next_observation/state": after, "action": action, "reward": host(reward)}
        rows.append(
            row | {"terminated": host(done)} | {f"info/{key}": host(infos[key]).copy() for key in ("seen", "success")}
        )
        seen = host(observations["state"]).copy()
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


@pytest.mark.parametrize("length", [1, 7, 21])
@pytest.mark.parametrize(
    ("make", "mode"), [(simulators.NextStepCounters, "NextStep"), (simulators.ManiSkillCounters, "SameStep")]
)
def test_a_writer_cuts_rollouts_as_a_recorder_would(url, make, mode, length, monkeypatch):
    monkeypatch.setattr("rollmill.operators.corpus.shards.steps._TABLES_IN_MEMORY_BYTES", 100 * length)
    columns = rollout(make(), 21)
    with rollmill.Writer(url) as writer:
        for start in range(0, 21, length):
            part = {name: DeviceTensor(values[start : start + length]) for name, values in columns.items()}
            writer.add_steps(part, autoreset_mode=mode, instruction="count")
    assert_aligned(rollmill.open(url).select("complete"))
    with rollmill.VectorRecorder(make(), f"{url}-recorded", instruction="count") as envs:
        envs.reset(seed=3)
        for action in columns["action"]:
            envs.step(action)

    def summary(url):
        return sorted(
            (e["observation/state"].tolist(), e["action"].tolist(), e.complete, e.instruction, str(e.metadata))
            for e in rollmill.open(url)
        )

    assert summary(url) == summary(f"{url}-recorded")


def test_a_bad_rollout_is_refused_whole(url):
    good = {"observation": np.zeros((3, 2, 4)), "action": np.zeros((2, 2)), "terminated": np.array([[1, 0], [1, 1]])}
    with rollmill.Writer(url, allow_nan=False) as writer:
        for columns, mode, message in [
            ({"action": good["action"]}, "SameStep", "'terminated' or 'truncated'"),
            (good | {"reward": np.zeros((2, 3))}, "SameStep", r"'reward' has the shape \[2, 3\].*\[2, 2\]"),
            (good | {"action": np.full((2, 2), np.nan)}, "SameStep", "NaN"),
            (good, "NextStep", "An end flag follows another"),
        ]:
            with pytest.raises(EpisodeError, match=message):
                writer.add_steps(columns, autoreset_mode=mode)
        writer.add_steps(good, autoreset_mode="SameStep")
        with pytest.raises(UsageError, match="continue those of 2"):
            writer.add_steps({name: values[:, :1] for name, values in good.items()}, autoreset_mode="SameStep")
    assert [(e.num_steps, len(e["observation"])) for e in rollmill.open(url)] == [(1, 1), (1, 1), (2, 2)]
