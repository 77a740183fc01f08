"""The conformance suite for the layouts that are built on the mapping, and what is particular to each."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.source_contract import SourceContract
from support.sources import assert_same_episodes, convert, layouts, numbers

from rollmill.errors import SourceError


class TestManiSkill(SourceContract):
    format = "maniskill"
    write = staticmethod(layouts.write_maniskill)


class TestOgbench(SourceContract):
    format = "ogbench"
    write = staticmethod(layouts.write_ogbench)


class TestFlatNpz(SourceContract):
    format = "npz"
    write = staticmethod(layouts.write_flat_npz)


class TestExorl(SourceContract):
    format = "npz-episodes"
    write = staticmethod(layouts.write_exorl)


class TestDroid(SourceContract):
    format = "droid"
    write = staticmethod(layouts.write_droid)


class TestAgibot(SourceContract):
    format = "agibot"
    write = staticmethod(layouts.write_agibot)


class TestCalvin(SourceContract):
    format = "calvin"
    write = staticmethod(layouts.write_calvin)


class TestRllibSteps(SourceContract):
    format = "rllib"

    def write(self, folder):
        return layouts.write_rllib(folder, as_episodes=False)


class TestRllibEpisodes(SourceContract):
    format = "rllib"

    def write(self, folder):
        return layouts.write_rllib(folder, as_episodes=True)


@pytest.mark.parametrize(
    "marks",
    [
        {"episode_starts": [1, 0, 0, 1, 0]},
        {"episode_starts": [0, 3]},
        {"episode_ends": [3, 5]},
        {"episode_lengths": [3, 2]},
        {"terminals": [0, 0, 0, 0, 1], "timeouts": [0, 0, 1, 0, 0]},
        {"episode_id": [4, 4, 4, 9, 9]},
    ],
)
def test_flat_arrays_with_the_usual_names_need_no_mapping(tmp_path, url, marks):
    actions = numbers(0, 5, 2)
    np.savez(tmp_path / "a.npz", obs=numbers(1, 5, 3), actions=actions, **marks)
    corpus, _ = convert(tmp_path / "a.npz", url)
    assert [episode["action"].tolist() for episode in corpus] == [actions[:3].tolist(), actions[3:].tolist()]


def test_a_folder_of_single_episodes_with_the_usual_names_is_one_dataset(tmp_path, url):
    (folder := tmp_path / "demos").mkdir()
    episodes = [{"observation": numbers(n, 5, 3), "action": numbers(n, 4, 2)} for n in range(3)]
    for n, episode in enumerate(episodes):
        np.savez(folder / f"{n}.npz", obs=episode["observation"], actions=episode["action"], task="lift", notes={})
    corpus, receipt = convert(folder, url)
    assert_same_episodes(corpus, episodes)
    assert corpus[0].instruction == "lift"
    assert "the array 'notes' is a pickle" in receipt["warnings"][0]


def test_rllib_observations_that_are_pickles_are_refused_with_the_way_round(tmp_path, url):
    pq.write_table(pa.table({"eps_id": ["a"], "obs": ["BCJNGA=="], "new_obs": ["BCJNGA=="]}), tmp_path / "0.parquet")
    with pytest.raises(SourceError, match=r"'obs' is a pickle.*output_compress_columns"):
        convert(tmp_path / "0.parquet", url)


@pytest.mark.parametrize(("as_episodes", "message"), [(False, "is not the next row's"), (True, "starts at step 2")])
def test_an_rllib_episode_with_a_doubled_file_fails(tmp_path, url, as_episodes, message):
    (folder := tmp_path / "out").mkdir()
    path = layouts.write_rllib(folder, as_episodes).fragile
    path.with_name("copy.parquet").write_bytes(path.read_bytes())
    with pytest.raises(SourceError, match=message):
        convert(folder, url)
