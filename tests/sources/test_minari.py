import json
import shutil

import h5py
import numpy as np
import pytest
from support.sources import assert_same_episodes, convert
from support.sources.minari import write_minari

from rollmill.errors import SourceError
from rollmill.operators.sources.minari import arrow


def write_old(path, episodes, **attributes):
    """A 0.4 file. An episode is its seed, or a link."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(attributes, total_episodes=len(episodes), total_steps=999, minari_version="~=0.4")
        for number, seed in enumerate(episodes):
            if isinstance(seed, tuple):
                file[f"episode_{number}"] = h5py.ExternalLink(seed[0], f"/episode_{seed[1]}")
                continue
            group = file.create_group(f"episode_{number}")
            group.attrs.update(id=99, seed=seed)
            group.update({"observations/_index_0": np.zeros(3), "actions": [1, 2], "rewards": [0.0, 1.0]})
            group.update({"terminations": [False, True], "truncations": [False, False], "state/qpos": np.ones(3)})
            group["rewards"].attrs["sum"] = 1.0


@pytest.fixture
def combined(tmp_path):
    space = json.dumps({"type": "Discrete", "n": 3, "start": 0})
    root, there = tmp_path / "datasets", "/home/author/.minari/datasets"
    write_old(root / "a-v0/data/main_data.hdf5", [1, ("additional_data_0.hdf5", 0)], action_space=space)
    write_old(root / "a-v0/data/additional_data_0.hdf5", ["None"])
    write_old(root / "b-v0/data/main_data.hdf5", [3])
    links = [("b-v0", 0), ("a-v0", 1), ("a-v0", 0)]
    write_old(root / "all-v0/data/main_data.hdf5", [(f"{there}/{id}/data/main_data.hdf5", n) for id, n in links])
    return root


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_links_are_followed_into_appended_files_and_sibling_datasets(place, combined, url, s3, bucket):
    root = combined if place == "disk" else s3.upload(combined, f"{bucket}/datasets")

    corpus, receipt = convert(f"{root}/all-v0", url)

    assert [(e.key, e.seed, e.num_steps) for e in corpus] == [
        (f"episode_{n}", seed, 2) for n, seed in enumerate([3, None, 1])
    ]
    assert {"observation/0", "info/state/qpos"} < set(corpus[0])
    assert corpus[0].metadata["rewards_sum"] == 1
    assert corpus.datasets["all-v0"].metadata["action_space"]["n"] == 3
    assert "action_space" in receipt["guesses"][0]


def test_a_missing_sibling_is_named_and_fails_only_its_episodes(combined, url):
    shutil.rmtree(combined / "b-v0")

    corpus, receipt = convert(combined / "all-v0", url, on_error="skip")

    assert len(corpus) == 2
    assert "dataset 'b-v0'" in receipt["failures"][0]["reason"]


@pytest.mark.parametrize(
    ("target", "message"),
    [("../../../secret.hdf5", "leads outside"), ("/etc/secret.hdf5", "leads outside"), ("main_data.hdf5", "circle")],
)
def test_a_link_leads_neither_outside_nor_round_for_ever(target, message, tmp_path, url):
    write_old(tmp_path / "secret.hdf5", [1])
    write_old(tmp_path / "root/x-v0/data/main_data.hdf5", [(target, 0)])

    with pytest.raises(SourceError, match=message):
        convert(tmp_path / "root/x-v0", url)


@pytest.mark.parametrize("inner", ["data", "data/main_data.hdf5"])
def test_any_way_in_gives_the_dataset_with_its_spaces_and_jpeg_bytes(inner, tmp_path, url):
    sample = write_minari(tmp_path)
    document = sample.path / "data/metadata.json"
    document.write_text(document.read_text().replace('"jpeg_encoding": true', '"env_spec": "{\\"id\\": \\"Door\\"}"'))

    corpus, receipt = convert(sample.path / inner, url)

    metadata = corpus.datasets["door-v0"].metadata
    assert metadata["observation_space"]["subspaces"]["pose"]["high"][0][0] == np.inf
    assert metadata["observation_space"]["subspaces"]["camera"]["high"] == 255
    assert metadata["env_spec"] == {"id": "Door"}
    with h5py.File(sample.fragile) as file:
        original = file["episode_0/observations/camera"][2].tobytes()
    assert any(original in file.read_bytes() for file in (tmp_path / "corpus").rglob("*") if file.is_file())
    assert "jpeg" in str(receipt["columns"]["observation/camera"])


def test_raw_pictures_are_told_by_what_is_stored(tmp_path, url):
    sample = write_minari(tmp_path, jpeg=False)
    document = sample.path / "data/metadata.json"
    document.write_text(document.read_text().replace('"jpeg_encoding": false', '"jpeg_encoding": true'))

    assert_same_episodes(convert(sample.path, url)[0], sample.episodes)


@pytest.mark.slow
def test_an_absent_episode_folder_fails_and_is_read_alone_once_it_is_back(tmp_path, url):
    sample = write_minari(tmp_path, "arrow", episodes=11, steps=1)
    (sample.path / "data/2").rename(tmp_path / "away")
    assert [failure["key"] for failure in convert(sample.path, url, on_error="skip")[1]["failures"]] == ["episode_2"]
    (tmp_path / "away").rename(sample.path / "data/2")

    corpus, receipt = convert(sample.path, url)

    assert (receipt["converted"], receipt["already_there"]) == (1, 10)
    assert_same_episodes(corpus, sample.episodes, sample.lossy)


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_a_table_too_large_to_hold_is_mapped_from_disk(data_format, tmp_path, url, s3, bucket, monkeypatch):
    for limit in ("WINDOW_BYTES", "BLOCK_BYTES", "_LARGEST_IN_MEMORY"):
        monkeypatch.setattr(arrow, limit, 10_000)
    sample = write_minari(tmp_path, data_format, jpeg=False)

    assert_same_episodes(convert(s3.upload(sample.path, f"{bucket}/door-v0"), url)[0], sample.episodes)


@pytest.mark.slow
def test_an_edited_metadata_file_is_read_or_named(tmp_path, url):
    sample = write_minari(tmp_path, "parquet")
    document = json.loads((file := sample.path / "data/metadata.json").read_text())
    file.write_text("")
    with pytest.raises(SourceError, match=r"metadata\.json is not valid JSON: it is empty"):
        convert(sample.path, url)

    file.write_text(json.dumps(document | {"observation_space": None}), "utf-16")
    assert "no observation_space" in convert(sample.path, url)[1]["warnings"][0]
