import h5py
import imagecodecs
import numpy as np
import pytest
import simplejpeg
from support.sources import assert_same_episodes, assert_same_values, convert, frames
from support.sources.aloha import write_aloha, write_aloha_file

import rollmill
from rollmill.errors import SourceError

CAMERA = "observation/images/cam_low"


@pytest.mark.slow
def test_red_stays_red_though_the_jpeg_bytes_are_copied(tmp_path, url):
    sample = write_aloha(tmp_path, compressed=True)

    corpus, receipt = convert(sample.path, url)

    red, _, blue = corpus[0][CAMERA].mean((0, 1, 2))
    assert red > blue + 100
    with h5py.File(sample.fragile) as file:
        original = file["observations/images/cam_low"][1].tobytes().rstrip(b"\0")
    assert any(original in file.read_bytes() for file in (tmp_path / "corpus").rglob("*") if file.is_file())
    assert receipt["fields"]["compress_len"]["fate"] == "dropped"
    assert "exchanged" in receipt["guesses"][0]


@pytest.mark.slow
def test_each_dataset_of_each_file_is_judged_by_what_it_stores(tmp_path, url):
    sample = write_aloha(tmp_path, names=["episode_0"], compressed=True)
    raw = write_aloha_file(sample.path / "episode_1.hdf5", 5)
    depth = np.arange(4 * 20 * 20, dtype=np.uint16).reshape(4, 20, 20)
    with h5py.File(sample.fragile, "a") as file:
        file.update({"observations/images/cam_depth": depth, "intrinsics": np.eye(2)})

    corpus, _ = convert(sample.path, url)

    assert_same_values(corpus[0]["observation/images/cam_depth"], depth)
    assert_same_episodes(corpus[1:], [raw])
    assert corpus[0].metadata == {
        "file": "episode_0.hdf5",
        "sim": False,
        "compress": True,
        "intrinsics": [[1, 0], [0, 1]],
    }
    assert corpus.datasets["fold_towel"].metadata == {"task": "fold_towel"}


def test_one_file_is_a_dataset_too(tmp_path, url):
    sample = write_aloha(tmp_path)

    assert_same_episodes(convert(sample.fragile, url)[0], sample.episodes[:1])


def test_a_second_run_reads_only_new_and_changed_files(tmp_path, url):
    sample = write_aloha(tmp_path)
    convert(sample.path, url)
    changed, new = write_aloha_file(sample.fragile, 8, steps=6), write_aloha_file(sample.path / "episode_3.hdf5", 9)

    corpus, receipt = convert(sample.path, url)

    assert (receipt["converted"], receipt["already_there"]) == (2, 2)
    assert_same_episodes(corpus, [changed, new, *sample.episodes[1:]])


def test_a_frame_that_is_cut_short_is_refused(tmp_path, url):
    sample = write_aloha(tmp_path, compressed=True)
    with h5py.File(sample.fragile, "a") as file:
        file["observations/images/cam_low"][2, 300:] = 0

    with pytest.raises(SourceError, match=r"episode_2: .*Row 2 is not a whole JPEG"):
        convert(sample.path, url)


def store_as_strings(file, path, pictures):
    file[path] = np.array(pictures, f"S{max(map(len, pictures)) + 9}")


def store_as_rows_of_their_own_length(file, path, pictures):
    dataset = file.create_dataset(path, (len(pictures),), h5py.vlen_dtype(np.uint8))
    for row, picture in enumerate(pictures):
        dataset[row] = np.frombuffer(picture, np.uint8)


@pytest.mark.parametrize("store", [store_as_strings, store_as_rows_of_their_own_length])
def test_picture_files_are_pictures_however_their_rows_are_stored(store, tmp_path, url):
    colour = frames(0, 4)
    depth = colour[..., 0].astype(np.uint16) * 200
    jpegs = [simplejpeg.encode_jpeg(frame, 95, "BGR") for frame in colour]
    write_aloha_file(path := tmp_path / "episode_0.hdf5", 0, cameras=())
    with h5py.File(path, "a") as file:
        store(file, "observations/images/top", jpegs)
        store(file, "observations/depth/top", [imagecodecs.png_encode(frame) for frame in depth])
        store(file, "observations/images/names", [b"BMW", b"Audi", b"Fiat", b"Kia"])

    episode = convert(path, url)[0][0]

    assert_same_values(episode["observation/images/top"], colour, lossy=True)
    assert_same_values(episode["observation/depth/top"], depth)
    assert len(episode["observation/images/names"][1]) == len("Audi")
    assert any(jpegs[1] in file.read_bytes() for file in (tmp_path / "corpus").rglob("*") if file.is_file())


@pytest.mark.slow
@pytest.mark.parametrize("store", [store_as_strings, store_as_rows_of_their_own_length])
def test_a_camera_that_the_dataset_has_as_bytes_stays_so_until_it_is_overwritten(store, tmp_path, url):
    def record(number, rows):
        write_aloha_file(path := tmp_path / f"task/episode_{number}.hdf5", number, cameras=())
        with h5py.File(path, "a") as file:
            store(file, "observations/images/top", rows)

    (tmp_path / "task").mkdir()
    jpegs = [simplejpeg.encode_jpeg(frame) for frame in frames(0, 4)]
    record(0, [b"\xff" + jpeg for jpeg in jpegs])
    convert(tmp_path / "task", url)
    record(1, jpegs)

    corpus, receipt = convert(tmp_path / "task", url)

    assert bytes(corpus[1]["observation/images/top"][2]) == jpegs[2]
    assert "--overwrite" in receipt["warnings"][0]
    assert rollmill.verify(url, against_sources=True, workers=0, progress=False)["status"] == "done"
    record(0, jpegs)
    corpus, _ = convert(tmp_path / "task", url, overwrite=True)
    assert [episode["observation/images/top"].shape for episode in corpus] == [(4, 32, 48, 3)] * 2
