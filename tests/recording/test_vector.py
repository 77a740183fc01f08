import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from support.envs import Counter, Scripted, assert_paired

import rollmill
from rollmill.errors import RecordingWarning, UsageError

LENGTHS = (2, 3, 5)


class NativeCounter(VectorEnv):
    """Counters in one array, as a GPU simulator has them."""

    def __init__(self, mode, gives_final=True):
        self.num_envs, self.mode, self.gives_final = 3, mode, gives_final
        self.metadata = {"autoreset_mode": mode}
        self.single_observation_space, self.single_action_space = Counter().observation_space, Counter().action_space
        self.state = np.array([[0, 0, length] for length in LENGTHS], float)
        self.over = np.zeros(3, bool)

    def reset(self, *, seed=None, options=None):
        self.state[(options or {}).pop("reset_mask", slice(None)), :2] = 0
        return {"state": self.state}, {"seen": self.state[:, :1]}

    def step(self, actions):
        self.state[:, 0] += 1
        self.state[:, 1] = actions[:, 0]
        if self.mode is AutoresetMode.NEXT_STEP:
            self.state[self.over, :2] = 0
        rewards, self.over, infos = self.state[:, 0].copy(), self.state[:, 0] == LENGTHS, {}
        if self.mode is AutoresetMode.SAME_STEP:
            if self.gives_final:
                final = self.state.copy()
                infos = {"final_obs": {"state": final}, "final_info": {"seen": final[:, :1]}}
                infos |= {"_final_obs": self.over, "_final_info": self.over}
            self.state[self.over, :2] = 0
        return {"state": self.state}, rewards, self.over, np.zeros(3, bool), infos | {"seen": self.state[:, :1]}


def make(kind, mode):
    if kind == "native":
        return NativeCounter(mode)
    makers = [lambda length=length: Counter(length) for length in LENGTHS]
    if kind == "sync":
        return SyncVectorEnv(makers, copy=False, autoreset_mode=mode)
    return AsyncVectorEnv(makers, autoreset_mode=mode)


def run(envs, mode, steps=12):
    observations, _ = envs.reset(seed=10)
    for _ in range(steps):
        observations, _, terminated, _, _ = envs.step(np.float32(observations["state"][:, :1] / 8 + 0.25))
        if mode is AutoresetMode.DISABLED and terminated.any():
            observations, _ = envs.reset(options={"reset_mask": terminated.copy()})


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "async", "native"])
def test_every_mode_and_kind_gives_the_same_episodes(url, kind, mode):
    with rollmill.VectorRecorder(make(kind, mode), url) as envs:
        run(envs, mode)
    corpus = rollmill.open(url)
    for episode in corpus:
        assert_paired(episode)
        assert episode["action"][:, 0].tolist() == [t / 8 + 0.25 for t in range(episode.num_steps)]
        assert sorted(episode) == ["action", "info/seen", "observation/state", "reward", "terminated", "truncated"]
    spent_on_reset = mode is AutoresetMode.NEXT_STEP
    expected = [length for length in LENGTHS for _ in range((12 + spent_on_reset) // (length + spent_on_reset))]
    assert sorted(episode.num_steps for episode in corpus.select("complete")) == expected
    seeded = [(e.seed, e.num_steps) for e in corpus if e.seed is not None]
    assert seeded == ([] if kind == "native" else [(10, 2), (11, 3), (12, 5)])


@pytest.mark.slow
def test_a_withheld_last_observation_is_not_invented(url):
    with pytest.warns(RecordingWarning, match="final_obs"):  # noqa: SIM117
        with rollmill.VectorRecorder(NativeCounter(AutoresetMode.SAME_STEP, gives_final=False), url) as envs:
            run(envs, AutoresetMode.SAME_STEP, 3)
    assert [e["observation/state"][:, 0].tolist() for e in rollmill.open(url).select("complete")] == [[0, 1], [0, 1, 2]]


def test_each_environment_keeps_its_own_info_keys_and_types(url):
    infos = [{"x": 0}, {"x": 0.7, "only": "here"}]
    makers = [lambda info=info: Scripted(spaces.Discrete(9), int, 1, lambda t: info) for info in infos]
    with rollmill.VectorRecorder(SyncVectorEnv(makers), url, instruction="go") as envs:
        envs.reset()
        envs.step([0, 1])
    first, second = rollmill.open(url)
    assert (list(first["info"]), second["info/x"].tolist(), second["info/only"][0]) == (["x"], [0.7, 0.7], "here")
    assert first.instruction == "go"


def test_gymnasiums_native_cartpole_is_recorded_without_false_steps(url):
    with rollmill.VectorRecorder(gym.make_vec("CartPole-v1", 4), url) as envs:
        envs.reset(seed=0)
        for _ in range(60):
            envs.step(np.ones(4, int))
    episodes = rollmill.open(url).select("complete AND dataset = 'CartPole-v1'")
    assert len(episodes) > 15
    for episode in episodes:
        assert episode.total_reward == episode.num_steps
        assert (np.diff(episode["observation"][:, 1]) > 0.15).all()


def test_a_lone_environment_that_was_reset_unseen_is_recorded_from_its_next_reset(url):
    envs = SyncVectorEnv([lambda: Counter(2)])
    envs.reset(seed=0)
    told = pytest.warns(RecordingWarning, match="Call `reset` first")
    with told, rollmill.VectorRecorder(envs, url) as envs:
        envs.step(np.zeros((1, 1), np.float32))
        run(envs, AutoresetMode.NEXT_STEP, 2)
    [episode] = rollmill.open(url)
    assert_paired(episode)


def test_each_recorder_points_to_the_other(url):
    with pytest.raises(UsageError, match="use Recorder"):
        rollmill.VectorRecorder(Counter(), url)
    with pytest.raises(UsageError, match="use VectorRecorder"):
        rollmill.Recorder(NativeCounter(AutoresetMode.DISABLED), url)


def test_a_worker_that_resets_twice_makes_no_false_step(url):
    with rollmill.VectorRecorder(AsyncVectorEnv([lambda: Counter(2)], shared_memory=False), url) as envs:
        run(envs, AutoresetMode.NEXT_STEP, 2)
        run(envs, AutoresetMode.NEXT_STEP, 3)
    assert [episode.num_steps for episode in rollmill.open(url)] == [2, 2]
    assert_paired(rollmill.open(url)[1])


@pytest.mark.parametrize("kind", ["sync", "async", "vector_entry_point"])
def test_the_dataset_describes_one_environment(url, kind):
    with rollmill.VectorRecorder(gym.make_vec("CartPole-v1", 2, kind, max_episode_steps=3), url) as envs:
        envs.reset(seed=5)
        for _ in range(3):
            envs.step(np.ones(2, int))
    assert rollmill.open(url).datasets["CartPole-v1"].make_env().spec.max_episode_steps == 3
    assert rollmill.replay(url)["skipped" if kind == "vector_entry_point" else "identical"] == 2


def worker_with_other_names(index, make, pipe, parent_pipe, *_):
    """Answers what a recorder asks first, as a worker of some later Gymnasium might."""
    given = None
    while True:
        command, data = pipe.recv()
        reply = (True, True)
        if command == "_setattr":
            given = data[1]
        elif command == "_call":
            reply = given()
        pipe.send((reply, True))
        if command == "close":
            return


@pytest.mark.slow
def test_a_worker_without_the_expected_variables_is_refused(url):
    envs = gym.vector.AsyncVectorEnv([Counter], worker=worker_with_other_names, shared_memory=False)
    try:
        with pytest.raises(rollmill.errors.UsageError, match=r"Gymnasium \d.*variable env and.*variable autoreset"):
            rollmill.VectorRecorder(envs, url)
    finally:
        envs.close()


def test_a_gymnasium_that_batches_infos_otherwise_is_refused(url, monkeypatch):
    envs = gym.vector.SyncVectorEnv([Counter])
    monkeypatch.delattr(gym.vector.VectorEnv, "_add_info")
    with pytest.raises(rollmill.errors.UsageError, match="lacks _add_info"):
        rollmill.VectorRecorder(envs, url)
