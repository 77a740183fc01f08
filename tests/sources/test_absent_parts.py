"""Sources say which parts of an episode they lack, so that such a read never replaces a fuller one."""

import h5py
import numpy as np
import pytest
import zarr
from support.sources import convert, numbers, unienv
from support.sources.preference import write_preference

from rollmill.errors import SourceError
from rollmill.formats import Location
from rollmill.operators.sources.registry import load_format


def absent_parts(format, path):
    """For each episode in turn."""
    with load_format(format)(Location.parse(path)) as source:
        found = []
        for entry in source.plan().entries:
            source.read(entry)
            found.append(list(source.absent_parts))
        return found


def write_buffer(path, ends=(5, 10, 15, 20), **settings):
    root = zarr.open_group(path, mode="w", zarr_format=settings.pop("zarr_format", 2))
    root.create_array("data/action", data=np.arange(1.0, 41).reshape(20, 2), **({"chunks": (4, 1)} | settings))
    root.create_array("meta/episode_ends", data=np.array(ends), chunks=(2,), config={"write_empty_chunks": True})
    return path


@pytest.mark.parametrize(("version", "key"), [(2, "data/action/2.1"), (3, "data/action/c/2/1")])
def test_an_absent_chunk_is_named_for_just_the_episodes_that_it_holds(version, key, tmp_path):
    path = write_buffer(tmp_path / "b.zarr", zarr_format=version)
    (path / key).unlink()

    assert absent_parts("replay-buffer", path) == [[], [key], [key], []]


@pytest.mark.parametrize("chunk", ["0", "1"])
@pytest.mark.parametrize("option", ["warn", "fill"])
def test_episode_ends_that_lack_a_chunk_are_refused(chunk, option, tmp_path, url):
    path = write_buffer(tmp_path / "b.zarr")
    (path / "meta/episode_ends" / chunk).unlink()

    with pytest.raises(SourceError, match=f"'meta/episode_ends/{chunk}' is absent"):
        convert(path, url, format_options={"absent_chunks": option})


@pytest.mark.parametrize("ends", [(0, 0, 0, 0), (5, 10, 0, 0), (-5, 10), (5.5, 10), (np.nan, 10)])
def test_impossible_episode_ends_are_refused(ends, tmp_path, url):
    with pytest.raises(SourceError, match="running totals of rows"):
        convert(write_buffer(tmp_path / "b.zarr", ends), url)


@pytest.mark.parametrize(
    ("format", "group", "whole", "prefix"),
    [
        ("aloha", "/", "action", "observations"),
        ("robomimic", "data/demo_0", "actions", "obs"),
        ("minari", "episode_0", "rewards", "observations"),
    ],
)
def test_hdf5_rows_that_were_never_written_are_named(format, group, whole, prefix, tmp_path, url):
    path = tmp_path / "main_data.hdf5"
    with h5py.File(path, "w") as file:
        episode = file.require_group(group)
        episode.create_dataset(whole, data=np.zeros(5), chunks=(2,), compression="gzip")
        episode.create_dataset(f"{prefix}/half", (5, 4), "f4", chunks=(2, 2))[:3] = 1
        episode.create_dataset(f"{prefix}/none", (5, 4), "f4")

    assert absent_parts(format, path) == [[f"{prefix}/half[4:5]", f"{prefix}/none[0:5]"]]
    warnings = convert(path, url, format=format)[1]["warnings"]
    assert sum("never written" in warning for warning in warnings) == 2


def test_unwritten_rows_of_a_flat_file_are_named_for_their_episodes(tmp_path):
    with h5py.File(tmp_path / "flat.h5", "w") as file:
        file.update(actions=np.ones((6, 2)), rewards=np.ones(6), terminals=np.arange(6) % 2)
        file.create_dataset("observations", (6, 3), "f4", chunks=(3, 3))[:3] = 1

    assert absent_parts("d4rl", tmp_path / "flat.h5") == [[], ["observations[3:6]"], ["observations[3:6]"]]


def test_pairs_name_absent_slots_and_votes_and_refuse_absent_lengths(tmp_path, url):
    path = write_preference(tmp_path).path
    (path / "data/obs/1.0.0").unlink()
    (path / "meta/votes/0.0").unlink()

    found = absent_parts("preference", path)

    assert found[0] == ["meta/votes/0.0"]
    assert "data/obs/1.0.0" in found[4]
    (path / "meta/length_2/0.0").unlink()
    with pytest.raises(SourceError, match=r"'meta/length_2/0\.0' is absent"):
        convert(path, url)


def test_a_slot_that_is_in_use_but_was_never_written_fails_its_episode(tmp_path, url):
    leaves = {"obs": numbers(0, 8, 3), "action": numbers(1, 8, 2)}
    root = unienv.write_buffer(tmp_path / "ring", leaves, capacity=12, lengths=(4, 4), segments=True)
    with h5py.File(root / "storage", "a") as file:
        del file["obs"]
        file.create_dataset("obs", (12, 3), leaves["obs"].dtype, chunks=(2, 3))[:6] = leaves["obs"][:6]

    receipt = convert(root, url, on_error="skip")[1]

    assert (receipt["converted"], receipt["failed"]) == (1, 1)
    assert "slot 6 of 'obs' is in use, but was never written" in receipt["failures"][0]["reason"]


def test_a_chunk_that_vanishes_after_planning_fails_its_episode(tmp_path):
    path = write_buffer(tmp_path / "b.zarr")
    with load_format("replay-buffer")(Location.parse(path)) as source:
        entries = source.plan().entries
        (path / "data/action/0.0").unlink()

        with pytest.raises(SourceError, match=r"'data/action/0\.0' vanished"):
            source.read(entries[0])


@pytest.mark.slow
def test_a_late_chunk_mends_its_episode_and_a_lost_one_spoils_none_among_chunks_that_are_rightly_absent(tmp_path, url):
    path = write_buffer(tmp_path / "b.zarr")
    zarr.open_group(path).create_array("data/reward", data=np.zeros(20), chunks=(4,))
    chunk, away = path / "data/action/0.0", tmp_path / "away"

    def first_action():
        return convert(path, url)[0][0]["action"][0].tolist()

    chunk.rename(away)
    assert first_action() == [0, 2]
    away.rename(chunk)
    assert first_action() == [1, 2]
    chunk.rename(away)
    assert first_action() == [1, 2]
