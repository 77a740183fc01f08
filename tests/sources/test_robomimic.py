import json

import h5py
import numpy as np
import pytest
from support.sources import assert_same_episodes, assert_same_values, convert
from support.sources.robomimic import write_robomimic

from rollmill.errors import SourceError


def test_filter_keys_become_splits_whatever_is_stale_in_them(tmp_path, url):
    sample = write_robomimic(tmp_path)
    with h5py.File(sample.path, "a") as file:
        file["mask/train"] = np.array(["demo_1", "demo_2", "demo_77"], "S")
        file["mask/half"] = np.array(["demo_2"], "S")
        file["mask/valid"] = np.array([])

    corpus, receipt = convert(sample.path, url)

    assert {e.key: e.splits for e in corpus} == {"demo_1": ["train"], "demo_2": ["half", "train"], "demo_10": []}
    assert "demo_77" in receipt["warnings"][0]


def test_attributes_give_the_rate_instruction_and_success(tmp_path, url):
    sample = write_robomimic(tmp_path)
    with h5py.File(sample.path, "a") as file:
        file["data"].attrs.update(problem_info='{"language_instruction": "lift"}', macros_image_convention="opengl")
        file["data/demo_2"].attrs.update(ep_meta=json.dumps({"lang": "pour"}), success=True)
        file["data/demo_10"].attrs["ep_meta"] = "not JSON"

    corpus, receipt = convert(sample.path, url)

    assert [(e.instruction, e.success) for e in corpus] == [("lift", None), ("pour", True), ("lift", None)]
    assert corpus[1].metadata["model_file"].startswith("<mujoco>2 ")
    metadata = corpus.datasets["can.hdf5"].metadata
    assert (metadata["fps"], json.loads(metadata["env_args"])["env_name"]) == (20, "Can")
    assert "upside down" in receipt["warnings"][0]
    assert_same_episodes(corpus, sample.episodes)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["eef_pos", "front_image"])
def test_next_obs_that_is_not_one_step_later_is_reported(key, tmp_path):
    sample = write_robomimic(tmp_path, steps=30)
    corpus, receipt = convert(sample.path, tmp_path / "before")
    assert_same_episodes(corpus, sample.episodes)
    assert not receipt["warnings"]
    with h5py.File(sample.path, "a") as file:
        file[f"data/demo_2/next_obs/{key}"][17] += 1

    (warning,) = convert(sample.path, tmp_path / "after")[1]["warnings"]

    assert f"'next_obs/{key}' is not 'obs/{key}'" in warning


def test_datasets_without_a_row_per_step_are_metadata_and_all_are_accounted_for(tmp_path, url):
    sample = write_robomimic(tmp_path, demos=[3])
    with h5py.File(sample.path, "a") as file:
        file["data/demo_3"].update(
            {"src_demo_inds": np.arange(5), "goal": [1, 2], "nothing": np.zeros(0), "next_obs/only": np.ones(5)}
        )

    corpus, receipt = convert(sample.path, url)

    assert set(corpus[0]) == {*sample.episodes[0], "info/next_obs/only"}
    assert_same_values(corpus[0]["info/next_obs/only"], np.ones(5))
    assert (corpus[0].metadata["src_demo_inds"], corpus[0].metadata["goal"]) == ([0, 1, 2, 3, 4], [1, 2])
    fates = {name: receipt["fields"][name]["fate"] for name in ("nothing", "dones", "actions", "next_obs/eef_pos")}
    assert list(fates.values()) == ["dropped", "transformed", "renamed", "transformed"]


@pytest.mark.parametrize(("path", "message"), [("actions", "'actions'"), ("obs/eef_pos", "has 3 rows")])
def test_a_demo_that_lacks_rows_fails_alone(path, message, tmp_path, url):
    sample = write_robomimic(tmp_path, next_obs=False)
    with h5py.File(sample.path, "a") as file:
        del file[f"data/demo_2/{path}"]
        file["data/demo_2/obs"].require_dataset("eef_pos", (3 if path != "actions" else 7, 3), float)

    with pytest.raises(SourceError, match=f"episode demo_2: .*{message}"):
        convert(sample.path, url)
    assert len(convert(sample.path, url, on_error="skip")[0]) == 2
