"""Exports open in the real robomimic, LeRobot and zarr 2, with equal values. `scripts/peers` installs those."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.exports import STEPS, write_varied
from support.peers import TOOLS
from support.samples import SAMPLES

import rollmill

OTHER_PEERS = pytest.mark.other_peers
LEROBOT = pytest.mark.parametrize(
    ("format", "environment"), [("lerobot", "lerobot"), pytest.param("lerobot-v2.1", "lerobot-v2", marks=OTHER_PEERS)]
)


def read_with(environment, tool, export):
    command = [
        TOOLS / environment / "bin/python",
        Path(__file__).with_name("read_with.py"),
        tool,
        export,
        f"{export}.npz",
    ]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return dict(np.load(f"{export}.npz"))


def steps_of(corpus, name, shift=0):
    return np.concatenate([episode.read(name, shift, episode.num_steps + shift) for episode in corpus])


def assert_same_pictures(theirs, ours, tolerance):
    assert np.abs(np.moveaxis(theirs, 1, -1) * 255 - ours).mean(axis=(1, 2, 3)).max() < tolerance


@OTHER_PEERS
@pytest.mark.parametrize(("name", "images"), [("a.zarr", None), ("a.zarr.zip", None), ("a.zarr", "jpeg2000")])
def test_zarr_2_reads_a_replay_buffer(url, tmp_path, name, images):
    corpus = write_varied(url, images)
    rollmill.export(url, tmp_path / name, format="replay-buffer", compression=["action=blosc:lz4", "reward=lz4"])

    theirs = read_with("zarr2", "zarr2", tmp_path / name)

    assert_array_equal(theirs["meta/episode_ends"], np.cumsum(STEPS), strict=True)
    for key in ("observation/image", "observation/state", "action", "reward"):
        assert_array_equal(theirs[f"data/{key.split('/')[-1]}"], steps_of(corpus, key), strict=True)


@OTHER_PEERS
def test_zarr_2_reads_a_preference_buffer(url, tmp_path):
    corpus = write_varied(url)
    rollmill.export(url, tmp_path / "pairs", format="preference")

    theirs = read_with("zarr2", "zarr2", tmp_path / "pairs")

    assert len(theirs) == 10
    assert_array_equal(theirs["data/action_2"][0], corpus[1]["action"])


@OTHER_PEERS
def test_robomimic_reads_its_file(url, tmp_path):
    train = write_varied(url)[:3]
    rollmill.export(url, tmp_path / "demo.hdf5", format="robomimic")

    theirs = read_with("lerobot-v2", "robomimic", tmp_path / "demo.hdf5")

    for key, name in {"actions": "action", "rewards": "reward", "dones": "terminated"}.items():
        assert_array_equal(theirs[key], steps_of(train, name))
    for key in ("state", "image"):
        assert_array_equal(theirs[f"obs/{key}"], steps_of(train, f"observation/{key}"))
        assert_array_equal(theirs[f"next_obs/{key}"], steps_of(train, f"observation/{key}", 1))


@LEROBOT
@pytest.mark.parametrize("images", [None, "jpeg", "video"])
def test_lerobot_reads_its_dataset(url, tmp_path, format, environment, images):
    corpus = write_varied(url, images)
    rollmill.export(url, tmp_path / "demo", format=format)

    theirs = read_with(environment, "lerobot", tmp_path / "demo")

    names = {
        "action": "action",
        "observation.state": "observation/state",
        "next.done": "terminated",
        "pose": "info/pose",
    }
    for key, name in names.items():
        assert_array_equal(theirs[key], steps_of(corpus, name))
    assert theirs["task"].tolist() == [episode.instruction for episode in corpus for _ in range(episode.num_steps)]
    assert_same_pictures(theirs["observation.image"], steps_of(corpus, "observation/image"), 3 if images else 1e-3)
    np.testing.assert_allclose(theirs["action mean"], steps_of(corpus, "action").mean(0), atol=1e-6)


@LEROBOT
@pytest.mark.parametrize("name", [name for name in ("lerobot-v21-h264", "lerobot-v30-png-depth") if name in SAMPLES])
def test_lerobot_reads_copied_video_that_starts_between_keyframes(url, tmp_path, format, environment, name):
    rollmill.convert(SAMPLES[name].path, url)
    with rollmill.edit(url) as edit:
        edit.remove_steps(0, 3)
    corpus = rollmill.open(url)
    rollmill.export(url, tmp_path / "demo", format=format)

    theirs = read_with(environment, "lerobot", tmp_path / "demo")

    for column in (column for column in corpus[0] if "/image" in column):
        ours, key = steps_of(corpus, column), column.replace("/", ".")
        if ours.dtype == np.uint8:
            assert_same_pictures(theirs[key], ours, 3)
        else:
            np.testing.assert_allclose(theirs[key].squeeze(), ours.squeeze(), atol=1)
