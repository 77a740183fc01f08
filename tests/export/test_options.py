"""Names, advice, chunk options, and destinations that are out of the ordinary."""

import json
import os
import stat

import h5py
import minari
import numpy as np
import pytest
import zarr
from support.cli import run
from support.episodes import make_episode, write_corpus
from support.export_contract import ExportContract, files_of

import rollmill
from rollmill.errors import ConflictError, StorageError, UsageError
from rollmill.operators.exports.replay_buffer import ReplayBufferTarget
from rollmill.operators.storage import Location

QUIET = {"workers": 0, "progress": False}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("options") / "corpus", picture=32).url


def test_minari_lists_an_export_in_a_namespace_also_after_an_overwrite(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    for overwrite in (False, True):
        rollmill.export(corpus, tmp_path / "mujoco/hopper/medium-v0", format="minari", overwrite=overwrite, **QUIET)
        assert list(minari.list_local_datasets()) == ["mujoco/hopper/medium-v0"]


def test_outside_minaris_root_the_namespace_comes_from_the_folders_or_the_data(corpus, url, tmp_path):
    def exported_id(source, path):
        rollmill.export(source, tmp_path / path, format="minari", **QUIET)
        return json.loads((tmp_path / path / "data/metadata.json").read_text())["dataset_id"]

    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/namespace_metadata.json").write_text("{}")
    write_corpus(url, metadata={"dataset_id": "D4RL/door/human-v2"})

    assert exported_id(corpus, "lab/push-v0") == "lab/push-v0"
    assert exported_id(url, "copy/D4RL/door/human-v2") == "D4RL/door/human-v2"
    assert exported_id(url, "copy/mine-v0") == "mine-v0"


@pytest.mark.parametrize(
    ("names", "pictures", "advice"),
    [
        ("ab", (16, None), "one dataset at a time"),
        ("ab", (16, 32), "one dataset at a time"),
        ("aa", (16, None), "--drop observation/image"),
        ("aab", (16, None, 16), "--drop observation/image"),
    ],
)
def test_advice_on_columns_that_differ_fits_where_they_differ(url, tmp_path, names, advice, pictures):
    for name, picture in zip(names, pictures, strict=True):
        with rollmill.Writer(url, name=name) as writer:
            writer.add(make_episode(0, 2, picture))
    with pytest.raises(UsageError, match=advice):
        rollmill.export(url, tmp_path / "out", format="lerobot", **QUIET)


def test_a_refusal_says_why_the_actions_do_not_fit(url, tmp_path):
    with rollmill.Writer(url) as writer:
        writer.add({"observation": [1.0, 2.0], "action": ["left"]})
    with pytest.raises(UsageError, match="cannot take 'action': the format has no place for str"):
        rollmill.export(url, tmp_path / "out.hdf5", format="robomimic", **QUIET)


def test_nul_in_text_is_replaced_for_hdf5_and_noted(url, tmp_path):
    with rollmill.Writer(url) as writer:
        writer.add({"observation": [1.0, 2.0], "action": [0], "info/said": ["a\0b"]})

    assert "NUL" in rollmill.export(url, tmp_path / "a-v0", format="minari", **QUIET)["changed"]["info/said"]

    with h5py.File(tmp_path / "a-v0/data/main_data.hdf5") as file:
        assert file["episode_0/infos/said"].asstr()[0] == "a\ufffdb"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "image"),
    [
        ({"chunks": (2, 16, 16)}, (2, 16, 16, 3)),
        ({"chunks": [np.int64(2), np.int64(99)]}, (2, 32, 32, 3)),
        ({"chunks": "2x8"}, (2, 8, 32, 3)),
        ({"chunks": 2, "chunk_size": f"*image={4 * 32 * 32 * 3}"}, (4, 32, 32, 3)),
    ],
)
def test_export_and_rechunk_read_chunk_options_alike(corpus, tmp_path, options, image):
    rollmill.export(corpus, tmp_path / "direct", format="replay-buffer", **options, **QUIET)
    rollmill.export(corpus, tmp_path / "later", format="replay-buffer", **QUIET)
    rollmill.rechunk(tmp_path / "later", **options, **QUIET)

    assert [zarr.open_array(tmp_path / name / "data/image").chunks for name in ("direct", "later")] == [image] * 2


def test_more_chunk_lengths_than_a_named_column_has_axes_are_refused(corpus, tmp_path):
    with pytest.raises(UsageError, match="fewer axes"):
        rollmill.export(corpus, tmp_path / "out", format="replay-buffer", chunks="action=1,1,1", **QUIET)


@pytest.mark.slow
@pytest.mark.parametrize("through", ["link", "current folder"])
def test_an_overwrite_keeps_links_permissions_and_the_current_folder(corpus, tmp_path, monkeypatch, through):
    real, place = tmp_path / "real", tmp_path / "link"
    real.mkdir(mode=0o750)
    place.symlink_to(real)
    if through == "current folder":
        monkeypatch.chdir(real)
        place = "."
    for where in ("true", "seed = 0"):
        rollmill.export(corpus, place, format="replay-buffer", where=where, overwrite=True, **QUIET)

    assert zarr.open_group(place, mode="r")["meta/episode_ends"][:].tolist() == [5]
    assert (sorted(os.listdir(tmp_path)), stat.S_IMODE(real.stat().st_mode)) == (["link", "real"], 0o750)
    assert (tmp_path / "link").is_symlink()


def meanwhile(monkeypatch, action):
    """Do something once, in the middle of the next ReplayBuffer export."""
    write, actions = ReplayBufferTarget.write, [action]

    def act_and_write(target, piece):
        if actions and piece != target.pieces()[0]:
            actions.pop()()
        return write(target, piece)

    monkeypatch.setattr(ReplayBufferTarget, "write", act_and_write)


def test_a_file_that_appears_during_an_overwrite_stays(corpus, tmp_path, monkeypatch):
    rollmill.export(corpus, tmp_path / "out", format="replay-buffer", **QUIET)
    meanwhile(monkeypatch, lambda: (tmp_path / "out/README.md").write_text("mine"))

    assert rollmill.export(corpus, tmp_path / "out", format="replay-buffer", overwrite=True, **QUIET)["finished"]

    assert (tmp_path / "out/README.md").read_text() == "mine"


@pytest.mark.slow
def test_an_overwrite_that_another_overtakes_does_not_land_its_remains(corpus, tmp_path, monkeypatch):
    def export(where):
        rollmill.export(corpus, tmp_path / "out", format="replay-buffer", where=where, overwrite=True, **QUIET)

    export("true")
    meanwhile(monkeypatch, lambda: export("seed = 0"))
    with pytest.raises(ConflictError, match="Another export"):
        export("seed < 2")

    assert zarr.open_group(tmp_path / "out", mode="r")["meta/episode_ends"][:].tolist() == [5]


@pytest.mark.slow
def test_lerobot_is_the_same_to_the_byte_however_often_it_stops(corpus, tmp_path):
    suite, opened = ExportContract(), rollmill.open(corpus)
    suite.format = "lerobot"
    places = [Location.parse(tmp_path / name) for name in ("stopped", "direct")]
    with suite.interrupted_after_each_piece(), pytest.MonkeyPatch.context() as patch:
        assert [suite.attempt(opened, places[0])["finished"] for _ in range(4)] == [False, False, False, True]
        patch.setattr("signal.raise_signal", lambda _: None)
        suite.export(opened, places[1])

    assert files_of(places[0]) == files_of(places[1])


@pytest.mark.slow
def test_the_command_says_that_a_stopped_overwrite_spared_the_old(corpus, tmp_path):
    rollmill.export(corpus, tmp_path / "out", format="lerobot", **QUIET)
    stopped = run("export", corpus, tmp_path / "out", "--format", "lerobot", "--overwrite", "--time-limit", 0, status=1)
    assert "The earlier one is still there" in stopped.stdout


@pytest.mark.slow
def test_in_a_bucket_a_landing_that_is_cut_short_does_not_open_and_is_completed(corpus, bucket, monkeypatch):
    def export(**options):
        rollmill.export(corpus, f"{bucket}/out", format="lerobot", overwrite=True, **options, **QUIET)

    place, copy = Location.parse(f"{bucket}/out"), Location.copy

    def copy_all_but_data(file, target):
        if "/data/" in file.path:
            raise StorageError("The store is away.")
        copy(file, target)

    export()
    with monkeypatch.context() as patch, pytest.raises(StorageError):  # noqa: PT012
        patch.setattr(Location, "copy", copy_all_but_data)
        export(where="seed = 0")
    assert not (place / "meta/info.json").exists()

    export(where="seed = 0", time_limit=0)

    assert json.loads((place / "meta/info.json").read())["total_episodes"] == 1
    assert [child.name for child in place.children()] == ["data", "meta"]
