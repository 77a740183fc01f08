"""Exports open in the real robomimic, LeRobot, TFDS and zarr 2, with equal values. `scripts/peers` installs those."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.export_contract import ODD_NAMES, ODD_VALUES, write_pairs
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
    variables["NO_GCE_CHECK"] = "true"  # Or TensorFlow would ask whether it runs in Google's cloud.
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


@OTHER_PEERS
def test_lerobot_reads_an_updated_groot_export(url, tmp_path):
    corpus = write_varied(url, "jpeg")
    rollmill.export(url, tmp_path / "demo", format="groot", where="num_steps > 4")
    assert rollmill.export(url, tmp_path / "demo", format="groot", update=True)["kept_files"]

    theirs = read_with("lerobot-v2", "lerobot", tmp_path / "demo")

    for key, name in {"action": "action", "observation.state": "observation/state"}.items():
        assert_array_equal(theirs[key], steps_of(corpus, name).astype(np.float32), strict=True)
    assert theirs["task"].tolist() == [episode.instruction for episode in corpus for _ in range(episode.num_steps)]
    assert_same_pictures(theirs["observation.image"], steps_of(corpus, "observation/image"), 8)


def assert_tfds_has(theirs, corpus, left_out=()):
    for name in set(corpus[0]) - set(left_out):
        key = "steps/" + {"terminated": "is_terminal"}.get(name, name.removeprefix("info/"))
        ours = np.ma.filled(np.ma.concatenate([each.read(name, 0, each.num_steps) for each in corpus]), 0)
        if ours.dtype.kind in "TUO":
            assert theirs[key].tolist() == ours.tolist(), name
        elif name in lossy_columns(corpus):  # TensorFlow decodes JPEG with a faster, rougher transform.
            assert np.abs(theirs[key] - ours.astype(int)).mean() < 3, name
        else:
            assert_array_equal(theirs[key], ours, err_msg=name, strict=True)


def lossy_columns(corpus):
    return {column["name"] for column in rollmill.info(corpus.url)["datasets"][0]["columns"] if column["lossy"]}


@OTHER_PEERS
def test_tfds_reads_an_updated_export_by_folder_and_by_name(url, tmp_path):
    corpus = write_varied(url, "jpeg")
    rollmill.export(url, tmp_path / "my_robot", format="rlds", where="num_steps > 4")
    rollmill.export(url, tmp_path / "my_robot", format="rlds", update=True)

    theirs = read_with("tfds", "tfds", tmp_path / "my_robot")

    assert_tfds_has(theirs, corpus)
    assert theirs["split"].tolist() == ["train", "train", "train", "valid"]
    assert theirs["episode_metadata/seed"].tolist() == [each.seed for each in corpus]
    assert theirs["episode_metadata/episode_id"].tolist() == [each.id for each in corpus]
    assert theirs["steps/language_instruction"][theirs["steps/is_first"]].tolist() == [e.instruction for e in corpus]


@OTHER_PEERS
def test_tfds_reads_columns_of_any_type_and_name(url, tmp_path):
    columns = {"observation/state": np.zeros((4, 2)), "action": np.full((3, 1), 0.1)}
    columns |= {f"observation/{name}": values for name, values in ODD_VALUES.items()}
    columns |= {f"info/{name}": np.arange(3) - 1 for name in ODD_NAMES if "\0" not in name}
    corpus = write_pairs(url, [columns, columns])
    report = rollmill.export(url, tmp_path / "odd", format="rlds")

    theirs = read_with("tfds", "tfds", tmp_path / "odd")

    assert_tfds_has(theirs, corpus, [*report["left_out"], "observation/text gaps"])


@OTHER_PEERS
@pytest.mark.parametrize("name", [name for name in ("public-rlds-bridge", "rlds-encodings") if name in SAMPLES])
def test_tfds_reads_an_exported_sample(url, tmp_path, name):
    rollmill.convert(SAMPLES[name].path, url)
    rollmill.export(url, tmp_path / "again", format="rlds")

    assert_tfds_has(read_with("tfds", "tfds", tmp_path / "again"), rollmill.open(url))
