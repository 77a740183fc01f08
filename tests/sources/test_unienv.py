import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.source_contract import SourceContract
from support.sources import assert_same_episodes, assert_same_values, convert, numbers
from support.sources.lerobot import editing
from support.sources.unienv import columns_of, write_buffer, write_unienv_media, write_unienv_vector
from support.videos import moving_frames, write_video

from rollmill.errors import RollmillError, SourceError
from rollmill.operators.containers.hdf5 import values as hdf5_values
from rollmill.operators.storage import range_file

FRAMES = moving_frames(10, 32, 48) // 4 + 90


class TestEveryStorageInAWrappedRing(SourceContract):
    format = "unienv"

    def write(self, folder):
        return write_unienv_media(folder)


class TestInterleavedParquet(SourceContract):
    format = "unienv"

    def write(self, folder):
        return write_unienv_vector(folder)


class TestInterleavedHdf5(SourceContract):
    format = "unienv"

    def write(self, folder):
        return write_unienv_vector(folder, "HDF5", row_shape=(90, 90))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "buffer"


def test_a_trajectory_buffer_is_one_dataset_cut_by_id(root, url):
    leaves = {"observation": FRAMES, "action": numbers(0, 10, 2)}
    ids = np.array([7, 7, 3, 7, 3, 3, 9, 9, 9, 9])
    write_buffer(root / "step_data", leaves, {"observation": "Video", "*": "HDF5"}, 12, 8, lengths=(2, 5, 3))
    write_buffer(root / "step_episode_ids", {"": ids}, capacity=12, offset=8)
    write_buffer(root / "episode_data", {"goal": np.array([[1], [2]])}, capacity=4)
    document = {"type": "TrajectoryReplayBuffer", "episode_id_to_index_map": {"3": 0, "7": 1}}
    (root / "metadata.json").write_text(json.dumps(document))
    corpus, _ = convert(root.parent, url)
    expected = [{name: values[ids == id] for name, values in leaves.items()} for id in (7, 3, 9)]
    assert_same_episodes(corpus, expected, ["observation"])
    assert [episode.metadata for episode in corpus] == [
        {"id": 7, "episode_data": {"goal": [2]}},
        {"id": 3, "episode_data": {"goal": [1]}},
        {"id": 9},
    ]


def test_without_marks_each_video_file_is_guessed_to_be_an_episode(root, url):
    write_buffer(root, {"": FRAMES}, "Video", 10, 7, lengths=(2, 5, 3))
    corpus, receipt = convert(root, url)
    assert_same_episodes(corpus, [{"observation": part} for part in np.split(FRAMES, [2, 7])], ["observation"])
    assert "each video file is taken as one episode" in receipt["guesses"][0]
    assert corpus.datasets["buffer"].metadata["fps"] == 10


def test_without_marks_or_video_the_rows_in_use_are_guessed_to_be_one_episode(root, url):
    leaves = {"obs": numbers(0, 5, 2), "context": numbers(1, 5)}
    corpus, receipt = convert(write_buffer(root, leaves, capacity=40), url)
    assert_same_episodes(corpus, [columns_of(leaves, np.s_[:])])
    assert "the whole buffer is taken as one episode" in receipt["guesses"][0]


def test_done_cuts_but_is_no_end_flag(root, url):
    corpus, _ = convert(write_buffer(root, {"obs": numbers(0, 5), "done": np.arange(5) == 1}), url)
    assert [episode["info/done"].tolist() for episode in corpus] == [[False, True], [False] * 3]


@pytest.mark.parametrize("kind", ["HDF5", "PNG", "JPEG", "Video"])
def test_next_obs_gives_the_final_observation_and_stays_encoded(root, tmp_path, url, kind):
    leaves = {"obs": FRAMES[:-1], "next_obs": FRAMES[1:], "action": numbers(0, 9)}
    corpus, receipt = convert(write_buffer(root, leaves, {"obs": kind, "next_obs": kind, "*": "HDF5"}), url)
    assert_same_values(corpus[0]["observation"], FRAMES, lossy=kind in ("JPEG", "Video"))
    assert not receipt["warnings"]
    stored = " ".join(
        str(file) + file.read_text("latin-1") for file in (tmp_path / "corpus").rglob("*.*") if file.is_file()
    )
    assert {"JPEG": "imagecodecs_jpeg", "Video": ".mp4"}.get(kind, "zstd") in stored


def test_next_obs_that_is_not_the_next_observation_is_reported(root, url):
    corpus, receipt = convert(write_buffer(root, {"obs": np.arange(4), "next_obs": np.array([1, 9, 3, 4])}), url)
    assert_array_equal(corpus[0]["observation"], np.arange(5))
    assert "'next_obs' is not 'obs' one step later" in receipt["warnings"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"storage_cls": "unienv_data.storages.FlattenedStorage"}, "FlattenedStorage, which cannot be read"),
        ({"storage_cls": "os.system"}, "system, which cannot be read"),
        ({"storage_path_relative": "../other.hdf5"}, "leads outside"),
        ({"single_instance_space": {"type": "GraphSpace"}}, "is a GraphSpace"),
        ({"single_instance_space": {"type": "BoxSpace", "shape": [10**6] * 2, "dtype": "int8"}}, "the limit is"),
        ({"single_instance_space": {"type": "BoxSpace", "shape": [], "dtype": "object"}}, "a NumPy dtype"),
        ({"count": 10**12}, "'count' should be from 0"),
        ({"count": 6}, "has 5 rows, but slot 5 is in use"),
        ({"physical_segments": [[0, 3], [2, 4]]}, "do not overlap"),
        ({"physical_segments": [[0, 9]]}, "lie among the 5 rows"),
    ],
)
def test_what_metadata_json_may_not_say(root, url, change, message):
    with editing(write_buffer(root, {"": numbers(0, 5)}) / "metadata.json") as metadata:
        metadata |= change
    with pytest.raises(SourceError, match=message):
        convert(root, url)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("obs.touch/0.npz", lambda path: path.unlink(), r"0\.npz: there is no such file"),
        ("obs.wrist/1.jpeg", lambda path: path.unlink(), r"1\.jpeg: there is no such file"),
        ("obs.touch/0.npz", lambda path: np.savez(path, data=np.full((2, 3), None)), r"0\.npz .*holds object"),
        ("obs.front/16_3.mp4", lambda path: path.unlink(), "no video file for slot 16"),
        ("obs.front/16_3.mp4", lambda path: write_video(path, FRAMES[:6]), "has 6 frames for its 7 rows"),
    ],
)
def test_a_bad_file_is_reported_and_costs_only_its_episode(tmp_path, url, file, damage, message):
    sample = write_unienv_media(tmp_path)
    damage(sample.path / "storage" / file)
    with pytest.raises(RollmillError, match=message):
        convert(sample.path, url)
    assert_same_episodes(convert(sample.path, url, on_error="skip")[0], sample.episodes[::2], sample.lossy)


def test_interleaved_rows_in_a_bucket_are_fetched_about_once(tmp_path, s3, proxy, bucket, url, monkeypatch):
    monkeypatch.setattr(range_file, "_KEPT_BYTES", 300_000)  # As if each episode were spread over gigabytes.
    monkeypatch.setattr(hdf5_values, "WINDOW_BYTES", 100_000)
    monkeypatch.setattr(hdf5_values, "_SHARED_BAND_BYTES", 50_000)
    monkeypatch.setattr("rollmill.operators.containers.hdf5.stream._STEP_BYTES", 50_000)
    monkeypatch.setattr("rollmill.operators.sources.source._CHEAP_TO_FETCH_AGAIN", 0)
    sample = write_unienv_vector(tmp_path, "HDF5", steps=180, row_shape=(32, 32), period=30)

    corpus, receipt = convert(s3.upload(sample.path, f"{bucket}/vector"), url, task_size=1)

    assert_same_episodes(corpus, sample.episodes)
    assert receipt["tasks"] > 1
    assert proxy.downloaded < 1.5 * sample.fragile.stat().st_size
