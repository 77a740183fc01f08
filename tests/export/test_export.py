import json
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.cli import run
from support.episodes import make_episode, write_corpus
from support.exports import STEPS, TASKS, write_varied

import rollmill
from rollmill.errors import ConflictError, CorpusError, SourceError, UsageError
from rollmill.operators.exports import zarr_v2
from rollmill.operators.exports.lerobot import common

NAMES = {
    "minari": "demo-v0",
    "robomimic": "demo.hdf5",
    "replay-buffer": "demo.zarr",
    "preference": "pairs.zip",
    "lerobot": "demo",
    "lerobot-v2.1": "demo",
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_varied(tmp_path_factory.mktemp("export") / "corpus")


def export(corpus, dest, format, workers=0, **options):
    return rollmill.export(getattr(corpus, "url", corpus), dest, format=format, workers=workers, **options)


def imported(source, tmp_path):
    rollmill.convert(source, tmp_path / "imported", workers=0, overwrite=True)
    return rollmill.open(tmp_path / "imported")


def steps_of(corpus, name):
    return np.concatenate([episode.read(name, 0, episode.num_steps) for episode in corpus])


@pytest.mark.parametrize("images", [None, "jpeg", "video"])
def test_the_real_minari_reads_equal_values(url, tmp_path, monkeypatch, images):
    corpus = write_varied(url, images)
    export(corpus, tmp_path / "demo-v0", "minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    dataset = minari.load_dataset("demo-v0")

    assert (dataset.total_steps, dataset.storage.metadata["jpeg_encoding"]) == (sum(STEPS), images == "jpeg")
    assert [each["seed"] for each in dataset.storage.get_episode_metadata(range(4))] == [e.seed for e in corpus]
    for theirs, ours in zip(dataset, corpus, strict=True):
        np.testing.assert_equal(
            (
                theirs.observations,
                theirs.actions,
                theirs.rewards,
                theirs.terminations,
                theirs.truncations,
                theirs.infos,
            ),
            tuple(ours[name] for name in ("observation", "action", "reward", "terminated", "truncated", "info")),
        )
        assert {key: values[0] for key, values in theirs.observations.items()} in dataset.observation_space


def test_minari_rebuilds_a_collected_environment_and_keeps_its_spaces(url, tmp_path):
    rollmill.collect("Blackjack-v1", url, episodes=3, workers=0)
    assert export(url, tmp_path / "cards-v0", "minari")["filled"] == {}

    dataset = minari.MinariDataset(tmp_path / "cards-v0/data")

    assert dataset.observation_space == dataset.recover_environment().observation_space
    np.testing.assert_equal(dataset[2].observations, rollmill.open(url)[2]["observation"])


def test_what_minari_needs_is_filled_and_said(url, tmp_path):
    with rollmill.Writer(url) as writer:
        writer.add({"observation": [1.0, 2.0], "action": [0, 1], "info/gap": [None, 5], "info/ragged": [[1], [1, 2]]})
        writer.add({"observation": [1.0], "action": []})

    report = export(url, tmp_path / "bare", "minari")

    (episode,) = minari.MinariDataset(tmp_path / "bare/data")
    assert (episode.observations.tolist(), episode.truncations.tolist()) == ([1, 2, 2], [False, True])
    assert episode.infos["gap"].tolist() == [0, 5]
    assert {"the final observation", "rewards", "terminations", "truncations", "info/gap"} <= set(report["filled"])
    assert set(report["left_out"]) == {"info/ragged", "episodes without steps"}


def test_robomimic_gets_flat_names_next_obs_and_filter_keys(corpus, tmp_path):
    export(corpus, tmp_path / "demo.hdf5", "robomimic", where="num_steps > 1")

    with h5py.File(tmp_path / "demo.hdf5") as file:
        assert list(file["data"]) == ["demo_0", "demo_1", "demo_2"]
        demo, episode = file["data/demo_2"], corpus[3]
        assert_array_equal(demo["obs/image"], episode["observation/image"][:-1])
        assert_array_equal(demo["next_obs/state"], episode["observation/state"][1:])
        assert_array_equal(demo["dones"], episode["terminated"].astype("int64"), strict=True)
        assert (demo.attrs["num_samples"], json.loads(demo.attrs["ep_meta"])) == (5, {"lang": "wave"})
        assert file["mask/valid"][:].tolist() == [b"demo_2"]
        assert set(json.loads(file["data"].attrs["env_args"])) == {"env_name", "type", "env_kwargs"}


@pytest.mark.parametrize("format", ["robomimic", "replay-buffer"])
def test_a_tree_of_actions_becomes_one_vector_and_dtypes_promote(url, tmp_path, format):
    with rollmill.Writer(url) as writer:
        for dtype in ("int16", "float32"):
            writer.add({"observation/a/b": np.ones((2, 1), dtype), "action": {"arm": [[1, 2], [3, 4]], "grip": [5, 6]}})

    report = export(url, tmp_path / NAMES[format], format)

    again = imported(tmp_path / NAMES[format], tmp_path)
    assert again[0]["action"].tolist() == [[1, 2, 5], [3, 4, 6]]
    assert again[0]["observation/a_b"].dtype == "float32"
    assert "action/arm, action/grip" in " ".join(report["changed"].values())


@pytest.mark.parametrize("name", ["demo.zarr", "demo.zarr.zip"])
def test_a_replay_buffer_has_the_chunks_and_codecs_asked_for(corpus, tmp_path, monkeypatch, name):
    monkeypatch.setattr(zarr_v2, "_PIECE_BYTES", 20_000)
    options = {"chunks": {"observation/image": (3, 20), "action": 5}, "compression": ["blosc:lz4", "reward=none"]}
    report = export(corpus, tmp_path / name, "replay-buffer", **options)

    group = zarr.open_group(zarr.storage.ZipStore(tmp_path / name) if "zip" in name else tmp_path / name, mode="r")
    assert group["meta/episode_ends"][:].tolist() == np.cumsum(STEPS).tolist()
    assert (group["data/image"].chunks, group["data/action"].chunks) == ((3, 20, 32, 3), (5, 2))
    assert (group["data/state"].compressors[0].cname, group["data/reward"].compressors) == ("lz4", ())
    for key, column in {"image": "observation/image", "action": "action", "info_pose": "info/pose"}.items():
        assert_array_equal(group[f"data/{key}"][:], steps_of(corpus, column), strict=True)
    assert "observation/image" in report["left_out"]["the row after the last action"]
    assert {"episode seed", "episode instruction", "preference pairs"} <= set(report["left_out"])
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.slow
def test_jpeg_2000_is_only_on_request_and_reports_its_loss(corpus, tmp_path):
    report = export(corpus, tmp_path / "demo.zarr", "replay-buffer", images="jpeg2000:40")

    described = json.loads((tmp_path / "demo.zarr/data/image/.zarray").read_text())
    assert described["compressor"] == {"id": "imagecodecs_jpeg2k", "level": 40}
    assert "PSNR" in report["changed"]["data/image"]
    frames = steps_of(imported(tmp_path / "demo.zarr", tmp_path), "observation/image")
    assert 0 < np.abs(frames.astype(int) - steps_of(corpus, "observation/image")).mean() < 3


def test_preference_slots_repeat_their_last_row(corpus, tmp_path):
    export(corpus, tmp_path / "pairs", "preference")

    group = zarr.open_group(tmp_path / "pairs", mode="r")
    assert group["meta/length"][:].tolist() == [[4], [5]]
    assert group["meta/votes_2"][:].tolist() == [[0], [0.75]]
    assert_array_equal(group["data/action"][0], corpus[0]["action"][[0, 1, 2, 3, 3, 3, 3]])
    assert_array_equal(group["data/obs_2"][0, :, :3], corpus[1]["observation/state"][:7])


@pytest.mark.slow
@pytest.mark.parametrize("format", ["lerobot", "lerobot-v2.1"])
@pytest.mark.parametrize(("stored", "asked"), [(None, None), ("jpeg", None), ("video", None), ("video", "lossless")])
def test_lerobot_keeps_every_pixel_and_copies_what_is_encoded(url, tmp_path, monkeypatch, format, stored, asked):
    monkeypatch.setattr(common, "_PIECE_BYTES", 1_000_000)
    write_varied(url, stored)
    with rollmill.Writer(url, name="demo", images=stored and f"{stored}:40") as writer:  # Other codec parameters.
        info = {"contact": [True] * 3, "pose": np.ones((3, 2, 3), "f4")}
        writer.add(make_episode(9, 3, 32) | {"info": info}, splits=["valid"])
    corpus = rollmill.open(url)

    export(corpus, tmp_path / "demo", format, images=asked)

    again = imported(tmp_path / "demo", tmp_path)
    assert [episode.instruction for episode in again] == [*TASKS, None]
    assert [episode.splits for episode in again][2:4] == [["train"], ["valid"]]
    for name in corpus[0]:
        assert_array_equal(steps_of(again, name), steps_of(corpus, name), strict=True)
    codecs = {c["codec"].split(":")[0] for c in rollmill.info(again.url)["datasets"][0]["columns"] if c["lossy"]}
    assert codecs == ({stored} if stored and not asked else set())


@pytest.mark.slow
def test_lerobot_statistics_are_those_of_the_data(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "_PIECE_BYTES", 500_000)
    report = export(corpus, tmp_path / "demo", "lerobot", images="video", fps=25)

    statistics = json.loads((tmp_path / "demo/meta/stats.json").read_text())
    np.testing.assert_allclose(statistics["action"]["std"], steps_of(corpus, "action").std(0), rtol=1e-5)
    means = steps_of(corpus, "observation/image").mean((0, 1, 2))[:, None, None] / 255
    np.testing.assert_allclose(statistics["observation.image"]["mean"], means)
    assert json.loads((tmp_path / "demo/meta/info.json").read_text())["fps"] == 25
    assert "lossy" in report["changed"]["observation/image"]


@pytest.mark.parametrize("format", NAMES)
def test_to_s3_on_ray_equals_to_disk_in_process(corpus, tmp_path, bucket, shared_ray, format):
    export(corpus, tmp_path / NAMES[format], format)
    for overwrite in (False, True):
        export(corpus, f"{bucket}/{NAMES[format]}", format, workers=2, overwrite=overwrite)

    rollmill.convert(bucket, tmp_path / "from s3", workers=0)
    assert rollmill.diff(tmp_path / "from s3", imported(tmp_path / NAMES[format], tmp_path).url, workers=0)["equal"]


@pytest.mark.slow
@pytest.mark.parametrize("format", NAMES)
def test_an_interrupted_export_does_not_open_and_the_same_command_finishes_it(url, tmp_path, format):
    write_varied(url)
    (frames,) = Path(url).glob("shards/*/arrays.zarr/observation/image/c.*")
    whole, destination = frames.read_bytes(), tmp_path / "out" / NAMES[format]
    frames.write_bytes(whole[:-1000] + bytes(200) + whole[-800:])  # Within the last episode.

    with pytest.raises(CorpusError):
        export(url, destination, format)
    assert not export(url, destination, format, time_limit=0)["finished"]
    with pytest.raises(SourceError):
        imported(destination, tmp_path)

    frames.write_bytes(whole)
    assert export(url, destination, format)["finished"]
    assert len(imported(destination, tmp_path)) == 4
    assert not list((tmp_path / "out").rglob("*rollmill*"))


@pytest.mark.slow
@pytest.mark.parametrize("format", NAMES)
def test_nothing_is_overwritten_unasked_and_nothing_stale_stays(corpus, tmp_path, format):
    destination = tmp_path / NAMES[format]
    export(corpus, destination, format)
    with pytest.raises(ConflictError, match="--overwrite"):
        export(corpus, destination, format)

    export(corpus, destination, format, overwrite=True, where="id < 'demo/2'")

    assert [episode.num_steps for episode in imported(destination, tmp_path)] == list(STEPS[:2])


def test_overwrite_never_removes_other_files_or_the_corpus(corpus, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(ConflictError, match=r"thesis\.tex"):
        export(corpus, tmp_path, "lerobot", overwrite=True)
    for place in (corpus.url, f"{corpus.url}/shards", Path(corpus.url).parent):
        with pytest.raises(UsageError, match="overlaps"):
            export(corpus, place, "lerobot", overwrite=True)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("csv", {}, "Expected one of"),
        ("minari", {"chunks": 4}, "--chunks does not apply"),
        ("minari", {"where": "false"}, "No episode"),
        ("lerobot", {"images": "jpeg", "where": "dataset = 'a'"}, "lossless or video"),
        ("lerobot", {"fps": 0, "where": "dataset = 'a'"}, "steps a second"),
        ("replay-buffer", {"chunks": "actoin=4"}, "'actoin' matches no column"),
        ("preference", {"where": "dataset = 'a'"}, "no preference pair"),
        ("robomimic", {}, r"'observation/image'.*'a'.*missing in 'b'"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_exported_is_refused_before_anything_is_written(url, tmp_path, format, options, message):
    write_corpus(url, name="a", picture=16)
    write_corpus(url, name="b")
    with pytest.raises(UsageError, match=message):
        export(url, tmp_path / "out", format, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_command_says_what_is_lost_and_a_dry_run_writes_nothing(corpus, tmp_path):
    output = run("export", f"{corpus.url}@1", tmp_path / "out", "--format", "lerobot", "--dry-run").stdout

    assert "left out: the row after the last action" in output
    assert "Would export 4 episodes (17 steps)" in output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("format", ["minari", "replay-buffer", "lerobot"])
def test_overwrite_spares_a_data_folder_that_is_no_export(corpus, tmp_path, format):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/notes.txt").write_text("mine")

    with pytest.raises(ConflictError, match="holds other files"):
        export(corpus, tmp_path, format, overwrite=True)

    assert (tmp_path / "data/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("format", ["minari", "robomimic"])
@pytest.mark.slow
def test_columns_whose_names_meet_in_hdf5_are_all_kept(url, tmp_path, format):
    names = ["observation", "action", "x", "info/x/y", "y", "info/y", "info/rewards", "rewards", "obs/flat"]
    with rollmill.Writer(url) as writer:
        writer.add({name: [[number]] for number, name in enumerate(names)})

    report = export(url, tmp_path / NAMES[format], format)

    (episode,) = imported(tmp_path / NAMES[format], tmp_path)
    assert {episode[name].flat[0] for name in episode.keys()} == set(range(len(names)))  # noqa: SIM118
    assert "is taken" in " ".join(report["changed"].values())


@pytest.mark.parametrize("format", ["minari", "robomimic", "replay-buffer", "lerobot"])
def test_what_describes_an_episode_comes_back_or_is_reported(url, tmp_path, format):
    described = {"seed": 7, "instruction": "wave", "success": True}
    with rollmill.Writer(url) as writer:
        writer.add({"observation": [[1.0], [2.0]], "action": [[3.0]]}, **described)

    left_out = export(url, tmp_path / NAMES[format], format)["left_out"]

    (episode,) = imported(tmp_path / NAMES[format], tmp_path)
    for name, value in described.items():
        assert getattr(episode, name) == (None if f"episode {name}" in left_out else value)


@pytest.mark.slow
@pytest.mark.parametrize(("format", "images"), [("replay-buffer", "jpeg2000"), ("lerobot", "video")])
def test_pictures_that_a_codec_cannot_take_stay_exact_and_the_report_says_why(url, tmp_path, format, images):
    with rollmill.Writer(url) as writer:
        writer.add({"observation/img": np.full((2, 32, 32, 3), 7.5, "f4"), "action": [0, 1]})

    report = export(url, tmp_path / NAMES[format], format, images=images)

    assert "--cast observation/img=uint8" in report["changed"]["observation/img"]
    assert (imported(tmp_path / NAMES[format], tmp_path)[0]["observation/img"] == 7.5).all()
