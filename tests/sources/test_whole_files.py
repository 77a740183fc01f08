"""What a whole file says of itself is believed, and only one that is cut short is called so."""

import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from support.sources import convert
from support.sources.aloha import write_aloha
from support.sources.d4rl import write_d4rl

from rollmill.errors import SourceError


def rate_of(source, url):
    (dataset,) = convert(source, url)[0].datasets.values()
    return dataset.fps


@pytest.mark.parametrize(
    ("attribute", "value", "fps"),
    [
        ("env_args", {"env_kwargs": {"control_freq": 20}}, 20),
        ("env_args", {"sim_args": {"dt": 1 / 120, "decimation": 4}}, 30),
        ("env_info", {"control_freq": 12.5}, 12.5),
        ("env_args", {"sim_args": {"dt": 0.01}}, None),
        ("env_args", {"sim_args": {"dt": 0, "decimation": 4}}, None),
        ("env_info", {"control_freq": "fast"}, None),
    ],
)
def test_the_rate_of_a_simulator_becomes_fps(attribute, value, fps, tmp_path, url):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        file["data/demo_0/actions"] = np.ones((5, 2))
        file["data"].attrs[attribute] = json.dumps(value)

    assert rate_of(tmp_path / "demos.hdf5", url) == fps


@pytest.mark.parametrize("write", [write_aloha, write_d4rl])
def test_a_rate_among_the_attributes_becomes_fps(write, tmp_path, url):
    sample = write(tmp_path)
    with h5py.File(sample.fragile, "a") as file:
        file.attrs["frame_rate"] = 50

    assert rate_of(sample.path, url) == 50


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["states_0"] = np.ones((500, 2))


WRITERS = {
    "other.h5": write_hdf5,
    "other.parquet": lambda path: pq.write_table(pa.table({"a": [1, 2]}), path),
    "other.arrow": lambda path: pyarrow.feather.write_feather(pa.table({"a": [1, 2]}), path),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_a_file_in_another_layout_is_called_cut_short_only_if_it_is(name, tmp_path, url):
    WRITERS[name](path := tmp_path / name)
    with pytest.raises(SourceError, match="layout is not one that is read") as caught:
        convert(path, url)
    assert "cut short" not in str(caught.value)

    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(SourceError, match="cut short"):
        convert(path, url)


def test_a_recording_without_demos_is_called_that(tmp_path, url):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        file.create_group("data").attrs["total"] = 0

    with pytest.raises(SourceError, match="saved no demo"):
        convert(tmp_path / "demos.hdf5", url)
