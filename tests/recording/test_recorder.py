import enum
import time
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env
from support.envs import Counter, Scripted, assert_paired, play

import rollmill
from rollmill.errors import ConflictError, EpisodeError, RecordingWarning, UsageError, UserCodeError
from rollmill.operators.recording import encoder, session

NUMBER = spaces.Discrete(10_000)


@pytest.fixture(params=["one block", "many blocks"])
def blocks(request, monkeypatch):
    """Long episodes take another way than short ones, and must come out the same."""
    if request.param == "many blocks":
        monkeypatch.setattr(session, "BLOCK_BYTES", 1)


def record(env, url, **options):
    with rollmill.Recorder(env, url, **options) as recorder:
        play(recorder, seed=0)
    return rollmill.open(url)[-1]


def test_each_action_is_paired_with_the_observation_before_it(any_url, blocks):
    with rollmill.Recorder(Counter(), any_url) as env:
        for seed in range(5):
            play(env, seed=seed, options={"length": 2 + seed})
    corpus = rollmill.open(any_url)
    assert [(e.dataset, e.seed, e.num_steps, e.complete) for e in corpus] == [
        ("Counter", n, 2 + n, True) for n in range(5)
    ]
    assert corpus[3].metadata == {"reset_options": {"length": 5}}
    for episode in corpus:
        assert_paired(episode)
    assert (env.stats.episodes, env.stats.steps, env.stats.committed) == (5, 20, 5)
    assert rollmill.verify(any_url, workers=0)["status"] == "done"


def test_it_passes_check_env_and_hands_on_the_very_same_objects(url):
    with rollmill.Recorder(gym.make("CartPole-v1"), url) as env, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        check_env(env, skip_render_check=True)
    with rollmill.Recorder(inner := Counter(), url, timestamps=True) as env:
        env.reset()
        observation, *_, info = env.step(action := np.zeros(1, np.float32))
    assert observation["state"] is inner.state
    assert list(info) == ["seen"]
    assert action[0] == 99


def test_every_kind_of_space_comes_back_with_its_values(url, blocks):
    space = spaces.Dict(
        [
            ("z", spaces.Box(np.float32([-1, 0]), np.float32([np.inf, 2]))),
            ("rank4", spaces.Box(0, 9, (2, 1, 3, 2), np.int16)),
            ("scalar", spaces.Box(0, 1, (), np.float64)),
            ("pair", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary([2, 2])])),
            ("choices", spaces.MultiDiscrete([2, 5], start=[1, 0])),
            ("text", spaces.Text(8, charset="abé/\n")),
            ("items", spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True)),
        ],
        seed=0,
    )
    seen = [space.sample() for _ in range(7)]
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))])
    with rollmill.Recorder(Scripted(space, seen.__getitem__, 6, action_space=action_space), url, name="all") as env:
        env.reset()
        for t in range(6):
            env.step([t % 2, (0.5, t)])
    corpus = rollmill.open(url)
    stored = corpus[0]["observation"]
    for key in ("z", "rank4", "scalar", "choices", "text"):
        np.testing.assert_array_equal(stored[key], np.array([each[key] for each in seen]), strict=key != "text")
    np.testing.assert_array_equal(stored["pair"][1], np.array([each["pair"][1] for each in seen]), strict=True)
    assert [row.tolist() for row in stored["items"]] == [each["items"].tolist() for each in seen]
    assert corpus[0]["action/1"].tolist() == [[0.5, t] for t in range(6)]
    assert corpus[0]["reward"].dtype == np.float64
    dataset = corpus.datasets["all"]
    assert (dataset.observation_space, dataset.action_space) == (space, action_space)
    assert list(dataset.observation_space) == list(space)


def test_infos_may_come_and_go_widen_and_change_shape(url, blocks):
    class Phase(enum.Enum):
        REACH = "reach"

    infos = [
        {"widens": 1, "late": None},
        {"widens": 2, "contacts": [1.0], "nested": {"a": {"b": True}}, "place": (1, 2)},
        {"widens": 0.5, "late": "hi", "contacts": [], "phase": Phase.REACH},
        {"widens": 3, "contacts": [2.0, 3.0], "raw": b"a\0", "record": ("grip", 3)},
    ]
    episode = record(Scripted(NUMBER, int, 3, infos.__getitem__), url)
    assert episode["info/widens"].tolist() == [1, 2, 0.5, 3]
    assert episode["info/late"].tolist() == [None, None, "hi", None]
    assert episode["info/nested/a/b"].tolist() == [None, True, None, None]
    assert episode["info/place"][1].tolist() == [1, 2]
    assert [row if row is None else row.tolist() for row in episode["info/contacts"]] == [None, [1], [], [2, 3]]
    assert (episode["info/phase"][2], episode["info/raw"][3]) == ("reach", b"a\0")
    assert (episode["info/record/0"][3], episode["info/record/1"][3]) == ("grip", 3)


def test_an_info_value_that_cannot_be_stored_gets_one_warning(url, blocks):
    loop = {}
    loop["loop"] = loop

    def inform(t):
        return {"sim": object(), "": 1, "mixed": "text" if t else 0, "shifty": {"a": 1} if t else 1, "fine": t, **loop}

    with pytest.warns(RecordingWarning) as caught, rollmill.Recorder(Scripted(NUMBER, int, 3, inform), url) as env:  # noqa: PT031
        play(env)
        play(env)
    messages = [str(warning.message) for warning in caught]
    for name in ("'info/sim' holds a", "'info/' is left", "'info/mixed'", "'info/shifty", "'info/loop"):
        assert sum(message.startswith(name) for message in messages) == 1, messages
    assert [episode["info/fine"].tolist() for episode in rollmill.open(url)] == [[0, 1, 2, 3]] * 2


def picture(t):
    frame = np.zeros((48, 64, 3), np.uint8)
    frame[..., 0], frame[:, t : t + 8, 1] = 200, 100
    return frame


@pytest.mark.slow
@pytest.mark.parametrize("images", ["lossless", "jpeg", "video"])
def test_cameras_take_the_codec_while_depth_and_tensors_stay_exact(url, blocks, images):
    rng = np.random.default_rng(0)
    depth, tensor = rng.integers(0, 256, (21, 48, 64), np.uint8), rng.random((21, 5, 6, 7, 8))
    seen = [{"left": picture(t), "right": picture(20 - t), "depth": depth[t], "field": tensor[t]} for t in range(21)]
    space = spaces.Dict({key: spaces.Box(0, 255, value.shape, value.dtype) for key, value in seen[0].items()})
    env = Scripted(space, seen.__getitem__, 20, lambda t: {"mask": depth[t]} if t % 7 != 3 else {})
    episode = record(env, url, images=images)
    np.testing.assert_array_equal(episode["observation/depth"], depth, strict=True)
    np.testing.assert_array_equal(episode["observation/field"], tensor, strict=True)
    gaps = np.arange(21) % 7 == 3
    np.testing.assert_array_equal(episode["info/mask"].mask.all(axis=(1, 2)), gaps)
    np.testing.assert_array_equal(episode["info/mask"].data[~gaps], depth[~gaps])
    for key in ("left", "right"):
        errors = np.abs(episode[f"observation/{key}"].astype(int) - [each[key] for each in seen]).mean(axis=(1, 2, 3))
        assert errors.max() == 0 if images == "lossless" else 0 < errors.max() < 5


def test_costly_lossless_pictures_are_mentioned_once(url):
    noise = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
    env = Scripted(spaces.Box(0, 255, noise.shape, np.uint8), lambda t: noise)
    with pytest.warns(RecordingWarning, match=r"25 GB an hour.*images='jpeg'") as caught:  # noqa: PT031, SIM117
        with rollmill.Recorder(env, url) as recorder:
            play(recorder)
            play(recorder)
    assert [warning.category for warning in caught].count(RecordingWarning) == 1


def test_frames_and_timestamps_are_stored_on_request(url):
    before = time.time()
    episode = record(Counter(4, "rgb_array"), url, render=True, timestamps=True)
    assert episode["info/render"][:, 0, 0, 0].tolist() == [0, 1, 2, 3, 4]
    assert (np.diff([before, *episode["info/timestamp"], time.time()]) >= 0).all()
    assert rollmill.open(url).datasets["Counter"].fps == 20
    with pytest.raises(UsageError, match="render_mode='rgb_array'"):
        rollmill.Recorder(Counter(), url, render=True)


class GpuTensor:
    """As torch's: NumPy cannot read it until it is detached and on the CPU."""

    def __init__(self, values, state="tracked"):
        self.values, self.state = values, state

    def detach(self):
        return GpuTensor(self.values, "detached")

    def cpu(self):
        return GpuTensor(self.values, f"{self.state} on the CPU")

    def numpy(self):
        assert self.state == "detached on the CPU"
        return self.values


def test_tensors_are_copied_from_their_device(url):
    memory = np.zeros(2, np.float16)

    def observe(t):
        memory[:] = t
        return GpuTensor(memory)

    episode = record(Scripted(spaces.Box(0, 9, (2,)), observe, 2, lambda t: {"x": GpuTensor(memory)}), url)
    for name in ("observation", "info/x"):
        np.testing.assert_array_equal(episode[name], np.float16([[0, 0], [1, 1], [2, 2]]), strict=True)


def test_an_episode_cut_short_is_kept_and_marked(url, blocks):
    with rollmill.Recorder(Counter(9), url) as env:
        env.reset()
        play(env, 2)
        play(env, 3)
    episodes = [(e.num_steps, e.complete, e.metadata["cut_short_by"]) for e in rollmill.open(url)]
    assert episodes == [(2, False, "reset"), (3, False, "close")]
    assert not rollmill.open(url)[0]["truncated"].any()


def steps(env, count):
    for _ in range(count):
        env.step(env.action_space.sample())


def test_start_and_stop_cut_takes_from_the_latest_observation(url, blocks):
    with rollmill.Recorder(Counter(99), url, paused=True, instruction="lift") as env:
        with pytest.raises(UsageError, match="reset"):
            env.start()
        env.reset(seed=1)
        steps(env, 2)
        env.start()
        steps(env, 3)
        env.instruction = "push"
        env.stop()
        env.start()
        steps(env, 1)
        env.stop()
        steps(env, 1)
        env.reset(seed=2)
        assert not env.is_recording
        env.start("pull")
        steps(env, 2)
        env.stop()
    corpus = rollmill.open(url)
    described = [(e.num_steps, e.seed, e.instruction, e.complete) for e in corpus]
    assert described == [(3, None, "lift", True), (1, None, "push", True), (2, 2, "pull", True)]
    for episode, first in zip(corpus, (2, 5, 0), strict=True):
        assert_paired(episode, first)


@pytest.mark.parametrize("committed", [False, True])
def test_the_last_take_can_be_judged_until_the_next_begins(url, committed):
    with rollmill.Recorder(Counter(3), url, paused=True) as env:
        for seed, judge in enumerate([env.mark_success, env.discard, lambda: env.mark_success(False), lambda: None]):
            env.reset(seed=seed)
            env.start()
            steps(env, 3)
            if committed:
                env.flush()
                assert rollmill.open(url)[-1].seed == seed
            env.reset()
            judge()
    assert [(e.seed, e.success) for e in rollmill.open(url)] == [(0, True), (2, False), (3, None)]
    assert rollmill.verify(url, workers=0)["status"] == "done"


def test_a_running_take_can_be_discarded_or_marked(url, blocks):
    with rollmill.Recorder(Counter(9), url) as env:
        play(env, 4, seed=0)
        env.discard()
        steps(env, 1)
        env.start()
        env.mark_success()
        steps(env, 4)
    (episode,) = rollmill.open(url)
    assert episode.success
    assert_paired(episode, 5)


@pytest.mark.parametrize("key", ["success", "is_success"])
def test_success_is_taken_from_the_infos(url, key):
    assert record(Scripted(NUMBER, int, 3, lambda t: {key: t == 2} if t else {}), url).success is True
    assert record(Scripted(NUMBER, int, 3, lambda t: {key: 0.0}), url).success is False


def test_a_wrapper_that_resets_by_itself_makes_no_false_step(url):
    with rollmill.Recorder(gym.wrappers.Autoreset(Counter(2)), url) as env:
        env.reset()
        steps(env, 8)
    assert len(rollmill.open(url)) == 3
    for episode in rollmill.open(url):
        assert_paired(episode)


def test_a_bad_episode_is_raised_from_the_next_call_and_spares_the_others(url, blocks, monkeypatch):
    monkeypatch.setattr(encoder, "_POLL_SECONDS", 600)  # It would else find the fault in mid-episode now and then.
    sizes = iter([2] * 4 + [2, 2, 3, 3] + [2] * 4)
    env = rollmill.Recorder(Scripted(spaces.Box(0, 1, (2,)), lambda t: np.zeros(next(sizes))), url)
    play(env)
    play(env)
    env._session._encoder.flush()
    with pytest.raises(EpisodeError, match="'observation' changes its shape"):
        env.reset()
    play(env)
    env.close()
    env.close()
    assert len(rollmill.open(url)) == 2
    with pytest.raises(UsageError, match="closed"):
        env.reset()


def test_a_dataset_of_other_shapes_is_refused_before_recording(url):
    record(Scripted(spaces.Box(0, 1, (2,)), lambda t: np.zeros(2)), url)
    with pytest.raises(ConflictError, match=r"\[3\].*\[2\]"):
        rollmill.Recorder(Scripted(spaces.Box(0, 1, (3,)), None), url)


def test_a_collected_dataset_is_not_joined_by_accident(url):
    rollmill.collect(Counter, url, 1, workers=0)
    with pytest.raises(ConflictError, match="a name of its own"):
        rollmill.Recorder(Counter(), url)
    assert record(Counter(), url, name="Counter").seed == 0


def test_a_seed_too_large_to_store_does_not_cost_the_episode(url):
    with pytest.warns(RecordingWarning, match="seed"), rollmill.Recorder(Counter(), url) as env:
        play(env, seed=2**127)
    assert [episode.seed for episode in rollmill.open(url)] == [None]


@pytest.mark.filterwarnings("ignore:.*share an object")
def test_a_robots_password_is_not_stored(url, monkeypatch):
    monkeypatch.setitem(gym.registry, "Arm-v0", EnvSpec("Arm-v0", lambda password, length: Counter(length)))
    record(gym.make("Arm-v0", password="hunter2", length=2), url)
    dataset = rollmill.open(url).datasets["Arm-v0"]
    assert "hunter2" not in str(dataset.metadata)
    with pytest.raises(UserCodeError, match="password"):
        dataset.make_env()
    assert dataset.make_env(password="hunter2").unwrapped.fixed_length == 2
