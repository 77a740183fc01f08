"""Observations that stack the latest frames."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import zarr

import rollmill
from rollmill.errors import RecordingWarning

collect = partial(rollmill.collect, workers=0, progress=False)


class Noise(gym.Env):
    """No frame compresses, or resembles another, so only the repeats can be saved."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, shape):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def stacked(shape=(40, 40)):
    return gym.wrappers.FrameStackObservation(Noise(shape), 4)


def stored(url):
    [column] = [each for each in rollmill.info(url)["datasets"][0]["columns"] if each["name"] == "observation"]
    return column


@pytest.mark.parametrize("shape", [(40, 40), (40, 40, 3)])
def test_stacks_cost_about_their_frames_and_open_in_zarr(tmp_path, shape):
    collect(stacked, tmp_path / "stacks", 1, env_kwargs={"shape": shape}, max_steps=70)
    collect(Noise, tmp_path / "frames", 1, env_kwargs={"shape": shape}, max_steps=70)
    assert stored(tmp_path / "stacks")["bytes"] < 1.12 * stored(tmp_path / "frames")["bytes"]
    frames = rollmill.open(tmp_path / "frames")[0]["observation"]
    expected = frames[np.maximum(0, np.arange(71)[:, None] + np.arange(-3, 1))]
    np.testing.assert_array_equal(rollmill.open(tmp_path / "stacks")[0]["observation"], expected)
    [array] = (tmp_path / "stacks").glob("shards/*/arrays.zarr/observation")
    np.testing.assert_array_equal(zarr.open_array(array, mode="r")[:71], expected)


def test_a_vector_of_stacks_is_stored_alike_and_says_that_it_stays_lossless(url):
    envs = gym.vector.SyncVectorEnv([stacked] * 2)
    told = pytest.warns(RecordingWarning, match="'observation' is not stored as jpeg.*--images observation=jpeg")
    with told, rollmill.VectorRecorder(envs, url, images="jpeg") as envs:
        seen = [envs.reset(seed=0)[0], *(envs.step(np.zeros(2, int))[0] for _ in range(63))]
    for episode in rollmill.open(url):
        np.testing.assert_array_equal(episode["observation"], np.array(seen)[:, episode.seed])
    assert stored(url)["bytes"] < 1.12 * 2 * 64 * 40 * 40


@pytest.mark.parametrize("env", [stacked, partial(Noise, (40, 40, 4)), partial(Noise, (3, 40, 40))])
def test_collect_says_that_stacks_stay_lossless_unless_named(tmp_path, env):
    [warning] = collect(env, tmp_path, 2, max_steps=3, images="video")["warnings"]
    assert "--images observation=video" in warning
    assert (stored(tmp_path)["lossy"], features(tmp_path)) == (False, None)


def features(url):
    return json.loads(max((url / "manifest").iterdir()).read_text()).get("features")


def waves(count, channels):
    """Frames that JPEG suits, each far from the next."""
    y, x, c = np.ogrid[:32, :48, :channels]
    return np.array([127 + 100 * np.sin(x / 9 + y / 14 + c / 4 + t) for t in range(count)], np.uint8)


def stacks_of(frames, count):
    """With a jump in the middle, where no frame repeats."""
    firsts = np.delete(np.arange(len(frames) - count + 1), slice(9, 8 + count))
    return frames[firsts[:, None] + np.arange(count)]


# The frames in a row, their channels, and how a row arranges frame × height × width × channel.
ARRANGEMENTS = {
    "grey": (4, 1, lambda rows: rows[..., 0]),
    "colour": (2, 3, lambda rows: rows),
    "channels first": (1, 3, lambda rows: rows[:, 0].transpose(0, 3, 1, 2)),
    "each with its channels first": (4, 3, lambda rows: rows.transpose(0, 1, 4, 2, 3)),
    "planes first": (3, 3, lambda rows: rows.transpose(0, 1, 4, 2, 3).reshape(-1, 9, 32, 48)),
    "grey last": (4, 1, lambda rows: rows[..., 0].transpose(0, 2, 3, 1)),
    "colour last": (2, 3, lambda rows: rows.transpose(0, 2, 3, 1, 4).reshape(-1, 32, 48, 6)),
}


def write(url, observations, **options):
    with rollmill.Writer(url, name="arm", **options) as writer:
        writer.add({"observation": observations, "action": np.zeros((len(observations) - 1, 2))}, key="take")
    return rollmill.open(url)[0]["observation"]


@pytest.mark.parametrize(("name", "codec"), [*((name, "jpeg") for name in ARRANGEMENTS), ("grey", "video")])
def test_named_stacks_are_stored_as_the_frames_that_they_repeat(tmp_path, name, codec):
    count, channels, arranged = ARRANGEMENTS[name]
    frames = waves(24, channels)
    found = write(tmp_path / "stacks", arranged(stacks_of(frames, count)), images={"observation": codec})
    alone = write(tmp_path / "frames", frames, images=codec)
    np.testing.assert_array_equal(found, arranged(stacks_of(alone, count)))
    assert stored(tmp_path / "stacks")["bytes"] == stored(tmp_path / "frames")["bytes"]
    assert (features(tmp_path / "stacks"), features(tmp_path / "frames")) == (["stacks"], None)


@pytest.mark.slow
def test_lossless_stacks_move_no_corpus_to_version_2_unasked(tmp_path):
    url, here = tmp_path / "corpus", {"workers": 0, "progress": False}
    images, rows = {"observation": "video:ffv1"}, stacks_of(waves(8, 1), 4)[..., 0]
    write(url, waves(2, 3))
    rollmill.optimize(url, images=images, **here)  # Remembered, for a column of plain pictures.
    write(tmp_path / "stacks", rows, images=images)
    rollmill.convert(tmp_path / "stacks", url, name="copied", **here)
    with rollmill.Writer(url, name="written") as writer:
        writer.add({"observation": rows, "action": np.zeros(4)})
    rollmill.optimize(url, **here)
    assert features(url) is None
    np.testing.assert_array_equal([episode["observation"] for episode in rollmill.open(url)[1:]], [rows, rows])

    rollmill.optimize(url, images=images, **here)
    with rollmill.Writer(url, name="later") as writer:
        writer.add({"observation": rows, "action": np.zeros(4)})
    columns = [column for dataset in rollmill.info(url)["datasets"] for column in dataset["columns"]]
    assert {column["codec"] for column in columns if column["name"] == "observation"} == {"video:ffv1"}
    assert features(url) == ["stacks"]


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["jpeg", "video"])
def test_encoded_stacks_keep_their_values_through_every_job(tmp_path, codec):
    url, here = tmp_path / "corpus", {"workers": 0, "progress": False}
    write(tmp_path / "source", stacks_of(waves(30, 1), 4)[..., 0])
    rollmill.convert(tmp_path / "source", url, images={"observation": codec}, check=True, **here)
    assert rollmill.verify(url, against_sources=True, **here)["status"] == "done"
    rows, steps = rollmill.open(url)[0]["observation"], np.array([0, 1, 2, 7, 8, 9, 10, 20])
    windows = rollmill.open(url).windows(2)
    np.testing.assert_array_equal(windows[steps[::-1]]["observation"], rows[steps[::-1, None] + [0, 1]])
    assert sum(len(batch["action"]) for batch in windows.stream(4, seed=0)) == len(windows)
    rollmill.export(url, tmp_path / "out.zarr", format="replay-buffer", **here)
    arrays = zarr.open_group(tmp_path / "out.zarr/data", mode="r").array_values()
    [exported] = [each for each in arrays if each.ndim > 2]
    np.testing.assert_array_equal(exported, rows[:-1])
    with rollmill.edit(url) as edit:
        edit.keep_steps("arm/take", np.isin(np.arange(len(rows) - 1), steps))
    rollmill.optimize(url, shard_size="1KB", **here)
    rollmill.convert(url, tmp_path / "copy", **here)
    np.testing.assert_array_equal(rollmill.open(tmp_path / "copy")[0]["observation"], rows[[*steps, 21]])
    assert (stored(tmp_path / "copy")["codec"], features(tmp_path / "copy")) == (stored(url)["codec"], ["stacks"])


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["jpeg", "video"])
def test_recorders_store_stacks_as_a_writer_does(tmp_path, codec):
    images = {"observation": codec}
    with rollmill.VectorRecorder(gym.vector.SyncVectorEnv([stacked]), tmp_path / "vector", images=images) as envs:
        seen = np.array([envs.reset(seed=0)[0], *(envs.step(np.zeros(1, int))[0] for _ in range(20))])
    with rollmill.Recorder(stacked(), tmp_path / "single", images=images) as env:
        env.reset(seed=0)
        for _ in range(20):
            env.step(0)
    expected = write(tmp_path / "written", seen[:, 0], images=images)
    for url in (tmp_path / "vector", tmp_path / "single"):
        np.testing.assert_array_equal(rollmill.open(url)[0]["observation"], expected)
        assert features(url) == ["stacks"]
