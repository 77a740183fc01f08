"""What holds for every HDF5 format, shown with robomimic's."""

import gc

import h5py
import hdf5plugin
import numpy as np
import pytest
from support.sources import assert_same_episodes, assert_same_values, convert, frames
from support.sources.robomimic import write_robomimic

from rollmill.errors import SourceError


@pytest.fixture
def sample(tmp_path):
    return write_robomimic(tmp_path, picture=None)


def external_link(demo, other):
    demo["extra"] = h5py.ExternalLink(str(other), "/data/demo_1/actions")


def soft_link_through_an_external_one(demo, other):
    demo.file["data/elsewhere"] = h5py.ExternalLink(str(other), "/data/demo_1")
    demo["extra"] = h5py.SoftLink("/data/elsewhere/actions")


def virtual_dataset(demo, other):
    layout = h5py.VirtualLayout((7, 7), "f4")
    layout[:] = h5py.VirtualSource(str(other), "/data/demo_2/actions", (7, 7))
    demo.create_virtual_dataset("extra", layout)


def external_storage(demo, other):
    demo.create_dataset("extra", (7,), "u1", external=[(str(other), 0, 7)])


@pytest.mark.parametrize("add", [external_link, soft_link_through_an_external_one, virtual_dataset, external_storage])
def test_values_in_another_file_are_refused_alike_on_disk_and_in_a_bucket(add, sample, tmp_path, s3, bucket):
    (other := tmp_path / "other.hdf5").write_bytes(sample.path.read_bytes())
    with h5py.File(sample.path, "a") as file:
        add(file["data/demo_2"], other)

    for place, source in enumerate([sample.path, s3.upload(sample.path, f"{bucket}/can.hdf5")]):
        corpus, receipt = convert(source, tmp_path / f"corpus{place}", on_error="skip")

        assert [episode.key for episode in corpus] == ["demo_1", "demo_10"]
        assert "Only what the file itself holds is read" in receipt["failures"][0]["reason"]
    assert gc.isenabled()


def test_a_link_inside_the_file_is_followed(sample, url):
    with h5py.File(sample.path, "a") as file:
        file["data/demo_1/alias"] = h5py.SoftLink("actions")

    assert_same_values(convert(sample.path, url)[0][0]["info/alias"], sample.episodes[0]["action"])


def doubling_groups(demo):
    inner = demo.create_group("level_0")
    for level in range(1, 25):
        outer = demo.create_group(f"level_{level}")
        outer["a"] = outer["b"] = inner
        inner = outer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda demo: demo.update({"obs/loop": demo}), "nested over 32 deep"),
        (lambda demo: demo.update(loop=h5py.SoftLink("loop")), "leads nowhere"),
        (doubling_groups, "over 10,000 members"),
        (lambda demo: demo.create_dataset("obs/vast", (6, 10**6, 10**6), "f8", chunks=(1, 9, 9)), "ever written"),
        (lambda demo: demo.create_dataset("vast", (10**13,), "f8"), "ever written"),
        (lambda demo: demo.create_dataset("x", (6,), "u1", maxshape=(None,), chunks=(2**31,)), "chunks of 2.15 GB"),
        (lambda demo: demo.create_dataset("obs/x", (6,), [("a", "f4")]), "holds records"),
    ],
)
def test_absurd_structure_is_refused_naming_the_file_and_episode(damage, message, sample, url):
    with h5py.File(sample.path, "a") as file:
        damage(file["data/demo_1"])

    with pytest.raises(SourceError, match=rf"can\.hdf5, episode demo_1: .*{message}"):
        convert(sample.path, url)


def test_unusual_storage_keeps_its_values(sample, url):
    pictures = frames(0, 6, 200, 200)
    with h5py.File(sample.path, "a") as file:
        demo = file["data/demo_1"]
        demo.create_dataset("packed", data=pictures, chunks=(4, 64, 64, 1), **hdf5plugin.Zstd())
        demo["big_endian"] = np.arange(6, dtype=">i4")
        demo["words"] = np.array(["tür".encode()] * 6)
        demo["bytes"] = np.array([b"\xff"] * 6)
        demo.create_dataset("ragged", (6,), h5py.vlen_dtype("f4"))[2] = [1, 2]
        demo["ragged"].attrs["unit"] = np.bytes_("m")
        demo.attrs.update(nothing=h5py.Empty("f4"), names=["a", "b"], latin=np.bytes_(b"\xe9"))

    episode = convert(sample.path, url)[0][0]

    assert_same_values(episode["info/packed"], pictures)
    assert_same_values(episode["info/big_endian"], np.arange(6, dtype=np.int32))
    assert (episode["info/words"].tolist(), episode["info/bytes"].tolist()) == (["tür"] * 6, [b"\xff"] * 6)
    assert [row.tolist() for row in episode["info/ragged"]] == [[], [], [1, 2], [], [], []]
    wanted = {"ragged@unit": "m", "nothing": None, "names": ["a", "b"], "latin": {"base64": "6Q=="}}
    assert episode.metadata.items() >= wanted.items()


def test_a_chunk_that_does_not_decompress_names_its_dataset(tmp_path, url):
    sample = write_robomimic(tmp_path, compression="gzip")
    with h5py.File(sample.path) as file:
        chunk = file["data/demo_2/obs/front_image"].id.get_chunk_info(0)
    with open(sample.path, "r+b") as file:
        file.seek(chunk.byte_offset)
        file.write(bytes(chunk.size))

    with pytest.raises(SourceError, match="damaged at '/data/demo_2/obs/front_image'"):
        convert(sample.path, url)


def test_a_file_that_the_caller_holds_open_converts(sample, url):
    with h5py.File(sample.path) as file:
        assert_same_episodes(convert(sample.path, url)[0], sample.episodes)
        assert len(file["data"]) == 3
