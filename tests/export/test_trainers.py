"""The exports for VLA trainers: RLDS and GR00T."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from support.episodes import make_episode, write_corpus
from support.exports import write_varied
from support.samples import SAMPLES

import rollmill
from rollmill.errors import UsageError

pytestmark = pytest.mark.slow


def export(url, place, format, **options):
    return rollmill.export(url, place, format=format, workers=0, **options)


def read_back(place):
    rollmill.convert(place, f"{place}-corpus", workers=0)
    return rollmill.open(f"{place}-corpus")


def meta(place, name):
    return json.loads((place / f"meta/{name}.json").read_text())


def test_rlds_has_the_steps_flags_instruction_and_splits(url, tmp_path):
    corpus = write_varied(url, "jpeg")
    report = export(url, tmp_path / "demo/1.0.0", "rlds")

    assert report["destination"] == str(tmp_path / "demo")
    for ours, theirs in zip(corpus, read_back(tmp_path / "demo"), strict=True):
        steps = ours.num_steps
        for name in ("observation/image", "observation/state", "action", "reward", "terminated", "info/pose"):
            assert_array_equal(theirs[name], ours.read(name, 0, steps), strict=True)
        assert_array_equal(theirs["info/is_last"], np.arange(steps) == steps - 1)
        assert (theirs.instruction, theirs.splits) == (ours.instruction, ours.splits)
        assert theirs.metadata["episode_metadata/seed"] == ours.seed
        assert theirs.metadata["episode_metadata/n"] == ours.metadata["n"]


def test_rlds_keeps_numbers_exact_and_names_apart(url, tmp_path):
    columns = {
        "observation": np.full((3, 2), 0.1),
        "action": np.array([-(2**63), 2**63 - 1, 127]),
        "info/action/raw": np.array([0, 128, 2**64 - 1], np.uint64),
        "info/is_first": np.array(["a", "b", "c"]),
    }
    with rollmill.Writer(url, name="demo") as writer:
        writer.add(columns)

    report = export(url, tmp_path / "demo", "rlds")

    (theirs,) = read_back(tmp_path / "demo")
    moved = {"info/action/raw": "info/action_/raw", "info/is_first": "info/is_first_"}
    for name, values in columns.items():
        assert theirs[moved.get(name, name)].tolist() == values.tolist()
    assert report["changed"].keys() == {"observation", "info/action", "info/is_first"}


def test_rlds_encodes_jpeg_only_on_request(url, tmp_path):
    ours = write_corpus(url, range(1), picture=32)[0]["observation/image"][:-1]
    export(url, tmp_path / "exact", "rlds")
    report = export(url, tmp_path / "small", "rlds", images="jpeg:95")

    assert_array_equal(read_back(tmp_path / "exact")[0]["observation/image"], ours)
    assert np.abs(read_back(tmp_path / "small")[0]["observation/image"] - ours.astype(int)).mean() < 3
    assert "lossy" in report["changed"]["observation/image"]


@pytest.mark.parametrize(
    ("name", "advice"),
    [("Pendulum-v1", "pendulum_v1"), ("MyRobot", "my_robot"), ("2d", "data_2d"), ("a/2.0.0", "1.0.0")],
)
def test_a_name_that_tfds_would_refuse_is_reported_at_once(url, tmp_path, name, advice):
    write_corpus(url, range(1))
    with pytest.raises(UsageError, match=advice):
        export(url, tmp_path / "out" / name, "rlds", dry_run=True)


@pytest.mark.parametrize("split", ["all", "first half", "../x"])
def test_a_split_that_tfds_would_refuse_is_reported_with_its_dataset(url, tmp_path, split):
    with rollmill.Writer(url, name="kitchen") as writer:
        writer.add(make_episode(0), splits=[split])
    with pytest.raises(UsageError, match="of the dataset 'kitchen'"):
        export(url, tmp_path / "demo", "rlds")
    assert not (tmp_path / "demo").exists()


def test_groot_gets_its_vectors_videos_and_statistics_from_any_tree(url, tmp_path):
    rng, place = np.random.default_rng(0), tmp_path / "demo"
    arm, grip = rng.normal(size=(5, 6)), np.arange(5) % 2 == 0
    columns = {
        "observation": {"arm": arm, "gripper": grip, "wrist": np.full((5, 33, 47, 3), 90, np.uint8)},
        "action": {"arm": arm + 1, "gripper": grip},
        "info": {"image_time": np.arange(5.0)},
    }
    with rollmill.Writer(url, name="demo") as writer:
        writer.add(columns, instruction="lift")

    export(url, place, "groot")

    slices = {"arm": {"start": 0, "end": 6}, "gripper": {"start": 6, "end": 7}}
    assert meta(place, "modality") == {
        "state": slices,
        "action": slices,
        "video": {"wrist": {"original_key": "observation.wrist"}},
        "annotation": {"human.task_description": {"original_key": "task_index"}},
    }
    rows = pq.read_table(place / "data/chunk-000/episode_000000.parquet")
    state = np.column_stack([arm, grip]).astype(np.float32)
    assert_array_equal(np.stack(rows["observation.state"].to_numpy()), state, strict=True)
    features, statistics = meta(place, "info")["features"], meta(place, "stats")
    for key in (key for key, feature in features.items() if "float" in feature["dtype"]):
        assert statistics[key].keys() == {"mean", "std", "min", "max", "q01", "q99"}
    np.testing.assert_allclose(statistics["observation.state"]["std"], state.std(0), rtol=1e-5)
    assert (features["observation.wrist"]["dtype"], features["observation.wrist"]["shape"]) == ("video", [34, 48, 3])
    assert np.abs(read_back(place)[0]["observation/wrist"] - 90.0).max() < 3


def test_groot_fills_a_missing_state_and_refuses_lossless_cameras(url, tmp_path):
    with rollmill.Writer(url, name="demo") as writer:
        writer.add({"observation": np.zeros((3, 32, 32, 3), np.uint8), "action": np.arange(3)})
    with pytest.raises(UsageError, match="only as video"):
        export(url, tmp_path / "demo", "groot", images="lossless")

    assert "one zero" in export(url, tmp_path / "demo", "groot")["filled"]["observation.state"]
    assert_array_equal(read_back(tmp_path / "demo")[0]["action"], np.arange(3, dtype=np.float32), strict=True)


@pytest.mark.skipif("public-lerobot-groot" not in SAMPLES, reason="needs the sample datasets")
def test_groot_keeps_a_sources_own_modality(url, tmp_path):
    source = SAMPLES["public-lerobot-groot"].path
    rollmill.convert(source, url, workers=0)

    export(url, tmp_path / "demo", "groot")

    assert meta(tmp_path / "demo", "modality") == meta(source, "modality")
