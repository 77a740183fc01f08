import json
import pickle
import shutil
import zipfile
from collections import Counter

import imagecodecs
import numcodecs
import numpy as np
import pytest
import zarr
from support.sources import assert_same_episodes, assert_same_values, convert, frames, numbers
from support.sources.replay_buffer import add_pictures, write_replay_buffer, write_zarr, zip_folder

from rollmill.errors import SourceError
from rollmill.formats import Location
from rollmill.operators.sources.registry import load_format

ROWS = 19


@pytest.fixture
def sample(tmp_path):
    return write_replay_buffer(tmp_path)


def amend(document, **changes):
    document.write_text(json.dumps(json.loads(document.read_text()) | changes))


def whole(corpus, column):
    return np.concatenate([episode[column] for episode in corpus])


def test_a_chunk_that_episodes_share_is_fetched_once(sample, s3, bucket, proxy, url):
    convert(s3.upload(sample.path, f"{bucket}/push.zarr"), url)

    fetched = Counter(r.path for r in proxy.requests if r.method == "GET" and "data/img/" in r.path)
    assert [count for path, count in fetched.items() if not path.endswith((".zarray", ".zattrs"))] == [1] * 7


@pytest.mark.parametrize(
    "settings",
    [
        {"compressors": None, "order": "F"},
        {"compressors": numcodecs.Zlib(), "filters": [numcodecs.Shuffle(4)]},
        {"compressors": numcodecs.GZip(), "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        *({"compressors": codec()} for codec in (numcodecs.Zstd, numcodecs.LZ4, numcodecs.BZ2, numcodecs.LZMA)),
    ],
    ids=str,
)
def test_each_way_of_storing_chunks_is_read(settings, tmp_path, url):
    sample = write_replay_buffer(tmp_path, **settings)

    assert_same_episodes(convert(sample.path, url)[0], sample.episodes)


@pytest.mark.slow
@pytest.mark.parametrize("zipped", [False, True])
def test_a_large_uncompressed_chunk_is_read_in_parts(zipped, tmp_path, s3, bucket, proxy, url):
    action = numbers(0, 6000, 500).astype(">f4")
    arrays = {"data/action": action, "meta/episode_ends": np.array([10, 6000])}
    path = write_zarr(tmp_path / "a.zarr", arrays, {"data/action": action.shape}, compressors=None)
    source = s3.upload(zip_folder(path, tmp_path / "a.zip") if zipped else path, f"{bucket}/a")

    convert(source, url, limit=1)
    assert proxy.downloaded < action.nbytes / 4

    assert_same_values(whole(convert(source, url)[0], "action"), action.astype("f4"))


@pytest.mark.parametrize("codec", ["jpeg", "jpeg2k", "jpegxl"])
def test_picture_chunks_are_copied_and_a_lost_one_is_reported(codec, sample, tmp_path, url):
    pictures = frames(0, ROWS)
    encode = getattr(imagecodecs, f"{codec}_encode")
    add_pictures(sample.path, "data/camera", pictures, f"imagecodecs_{codec}", lambda p: encode(p, level=95))
    (sample.path / "data/camera/7.0.0.0").unlink()
    pictures[7] = 0

    corpus, receipt = convert(sample.path, url)

    assert_same_values(whole(corpus, "observation/camera"), pictures, lossy=True)
    assert not whole(corpus, "observation/camera")[7].any()
    assert "data/camera/7.0.0.0" in receipt["warnings"][0]
    original = (sample.path / "data/camera/3.0.0.0").read_bytes()
    assert any(original in file.read_bytes() for file in (tmp_path / "corpus").rglob("*") if file.is_file())


def test_depth_in_a_picture_codec_is_decoded_exactly(sample, url):
    depth = frames(0, ROWS)[..., 0].astype(np.uint16) * 200
    add_pictures(sample.path, "data/depth", depth, "imagecodecs_jpeg2k", imagecodecs.jpeg2k_encode)

    assert_same_values(whole(convert(sample.path, url)[0], "observation/depth"), depth)


@pytest.mark.slow
def test_an_absent_chunk_is_the_fill_value_with_a_warning_or_on_request_an_error(sample, tmp_path):
    (sample.path / "data/action/0.0").unlink()
    amend(sample.path / "data/action/.zarray", fill_value="NaN")

    corpus, receipt = convert(sample.path, tmp_path / "filled")

    assert np.isnan(corpus[0]["action"]).all()
    assert "'data/action/0.0'" in receipt["warnings"][0]
    with pytest.raises(SourceError, match=r"'data/action/0\.0' is absent"):
        convert(sample.path, tmp_path / "strict", format_options={"absent_chunks": "error"})


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickled_array_is_refused_and_never_loaded(sample, tmp_path, url):
    amend(sample.path / "data/reward/.zarray", dtype="|O", compressor=None, filters=[{"id": "pickle"}])
    (sample.path / "data/reward/0").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))

    with pytest.raises(SourceError, match="'data/reward' uses the codec 'pickle'"):
        convert(sample.path, url)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": [10**15, 2]}, "declares the shape"),
        ({"shape": [10**9, 2], "chunks": [10**6, 2]}, "are absent"),
        ({"chunks": [10**12, 2]}, "declares the shape"),
        ({"chunks": [0, 2]}, "does not describe an array"),
        ({"shape": [8, 2]}, "episode_2: .*has 8 rows"),
    ],
)
def test_an_array_that_is_not_as_declared_is_refused(changes, message, sample, url):
    amend(sample.path / "data/action/.zarray", **changes)

    with pytest.raises(SourceError, match=message):
        convert(sample.path, url)


@pytest.mark.parametrize("codec", ["zlib", "zstd", "blosc", "lz4"])
@pytest.mark.parametrize("size", [8, 10**7])
def test_a_chunk_that_decodes_to_another_size_is_refused(codec, size, sample, url):
    amend(sample.path / "data/action/.zarray", compressor={"id": codec})
    (sample.path / "data/action/0.0").write_bytes(numcodecs.get_codec({"id": codec}).encode(bytes(size)))

    with pytest.raises(SourceError, match=r"episode_0: .*'data/action/0\.0'"):
        convert(sample.path, url)


def test_a_flipped_bit_in_a_zip_is_caught(tmp_path, url):
    sample = write_replay_buffer(tmp_path, compressors=None)
    archive, chunk = zip_folder(sample.path, tmp_path / "push.zarr.zip"), sample.fragile.read_bytes()
    archive.write_bytes(archive.read_bytes().replace(chunk, bytes([chunk[0] ^ 1]) + chunk[1:]))

    with pytest.raises(SourceError, match="does not match its checksum"):
        convert(archive, url)


def test_an_array_that_lost_its_dot_file_is_not_passed_over(sample, url):
    (sample.path / "data/state/.zarray").unlink()

    with pytest.raises(SourceError, match=r"lost its \.zarray"):
        convert(sample.path, url)


def test_ends_that_fall_are_refused(sample, url):
    zarr.open_array(sample.path / "meta/episode_ends")[1] = 2

    with pytest.raises(SourceError, match=r"running totals of rows, found \[5, 2"):
        convert(sample.path, url)


def test_what_is_not_imported_is_reported_and_meta_is_kept(sample, tmp_path, url):
    group = zarr.open_group(sample.path)
    group["data/action"].append(np.ones((3, 2), np.float32))
    group.create_array("meta/control_hz", data=np.array(10))
    group.create_array("meta/names", shape=(2,), dtype=str)[:] = ["a", "tür"]
    group.attrs["robot"] = "ur5"
    (tmp_path / "videos/0").mkdir(parents=True)

    corpus, receipt = convert(sample.path, url)

    assert_same_episodes(corpus, sample.episodes)
    assert "3 rows after the last episode's end" in receipt["warnings"][0]
    assert "videos/" in receipt["warnings"][1]
    metadata = corpus.datasets["push.zarr"].metadata
    assert metadata.items() >= {"fps": 10, "names": ["a", "tür"], "robot": "ur5"}.items()
    assert metadata["arrays"]["data/state"]["chunks"] == [4, 3]


def test_after_an_append_only_the_new_episodes_are_stored(tmp_path, url):
    def save(episodes):
        shutil.rmtree(tmp_path / "b.zarr", ignore_errors=True)
        arrays = {"data/action": numbers(0, 4 * episodes, 2), "meta/episode_ends": 4 * np.arange(1, episodes + 1)}
        return zip_folder(write_zarr(tmp_path / "b.zarr", arrays, {"data/action": (8, 2)}), tmp_path / "b.zip")

    convert(save(5), url)
    corpus, receipt = convert(save(7), url)

    assert (receipt["already_there"], receipt["replaced"], receipt["converted"]) == (5, 0, 2)
    assert_same_values(whole(corpus, "action"), numbers(0, 28, 2))


def write_sharded(path, ends, shards, chunks, **settings):
    """Returns the actions. Rows 4 to 7 are zeros, so that their chunks are left out of their shard."""
    action = numbers(0, ends[-1], 6)
    action[4:8] = 0
    group = zarr.open_group(path, mode="w")
    group.create_array("data/action", data=action, chunks=chunks, shards=shards, **settings)
    group.create_array("meta/episode_ends", data=np.array(ends), chunks=(2,), shards=(4,))
    return action


@pytest.mark.parametrize("place", ["folder", "zip", "bucket"])
@pytest.mark.parametrize(("shards", "chunks"), [((12, 6), (2, 6)), ((12, 4), (4, 2))])
def test_sharded_arrays_are_read(shards, chunks, place, tmp_path, url, request):
    source = tmp_path / "b.zarr"
    action = write_sharded(source, [5, 6, 15, 29], shards, chunks)
    if place == "zip":
        source = zip_folder(source, tmp_path / "b.zip", compression=zipfile.ZIP_DEFLATED)
    elif place == "bucket":
        source = request.getfixturevalue("s3").upload(source, f"{request.getfixturevalue('bucket')}/b.zarr")

    corpus, receipt = convert(source, url)

    assert [episode.num_steps for episode in corpus] == [5, 1, 9, 14]
    assert_same_values(whole(corpus, "action"), action)
    assert receipt["warnings"] == []


def test_a_lost_shard_is_reported_and_a_short_one_fails_only_its_episodes(tmp_path, url):
    write_sharded(source := tmp_path / "b.zarr", [12, 24, 36], (12, 6), (2, 6))
    (source / "data/action/c/1/0").unlink()
    (source / "data/action/c/2/0").write_bytes((source / "data/action/c/2/0").read_bytes()[:-9])

    receipt = convert(source, url, on_error="skip")[1]

    assert "'data/action/c/1/0'" in receipt["warnings"][0]
    assert [failure["key"] for failure in receipt["failures"]] == ["episode_2"]
    assert "'data/action/c/2/0' does not decode" in receipt["failures"][0]["reason"]


@pytest.mark.slow
def test_a_large_shard_is_read_in_a_few_parts(tmp_path, s3, bucket, proxy, url):
    action = numbers(0, 9000, 1000)
    group = zarr.open_group(tmp_path / "b.zarr", mode="w")
    group.create_array("data/action", data=action, chunks=(20, 1000), shards=action.shape, compressors=None)
    group.create_array("meta/episode_ends", data=np.array([900, 9000]))
    source = s3.upload(tmp_path / "b.zarr", f"{bucket}/b.zarr")

    corpus, _ = convert(source, url, limit=1)

    assert_same_values(corpus[0]["action"], action[:900])
    assert proxy.downloaded < action.nbytes / 2
    assert sum(r.method == "GET" and r.path.endswith("action/c/0/0") for r in proxy.requests) < 8


def test_pictures_in_a_shard_are_copied(tmp_path, url):
    write_sharded(source := tmp_path / "b.zarr", [5, 9], (12, 6), (2, 6))
    pictures = frames(0, 9)
    files = [imagecodecs.jpeg_encode(picture, level=95) for picture in pictures]
    zarr.open_group(source).create_array(
        "data/camera", shape=pictures.shape, dtype="u1", chunks=(1, *pictures.shape[1:]), shards=pictures.shape
    )
    (sharding,) = json.loads((source / "data/camera/zarr.json").read_text())["codecs"]
    sharding["configuration"] |= {"codecs": [{"name": "imagecodecs_jpeg"}], "index_codecs": [{"name": "bytes"}]}
    amend(source / "data/camera/zarr.json", codecs=[sharding])
    lengths = np.array(list(map(len, files)))
    index = np.stack([np.cumsum(lengths) - lengths, lengths], 1).astype("<u8")
    (source / "data/camera/c/0/0/0").mkdir(parents=True)
    (source / "data/camera/c/0/0/0/0").write_bytes(b"".join(files) + index.tobytes())

    corpus, _ = convert(source, url)

    assert_same_values(whole(corpus, "observation/camera"), pictures, lossy=True)
    assert any(files[7] in file.read_bytes() for file in (tmp_path / "corpus").rglob("*") if file.is_file())


def test_an_array_behind_a_link_is_read(sample, tmp_path, url):
    (sample.path / "data/img").rename(tmp_path / "other-disk")
    (sample.path / "data/img").symlink_to(tmp_path / "other-disk")

    assert_same_episodes(convert(sample.path, url)[0], sample.episodes)


@pytest.mark.parametrize(("zarr_format", "version"), [(2, "0:8:e9cc83c3ca62c086"), (3, "0:8:2bedac0870e6a1ca")])
def test_versions_are_those_that_corpora_already_store(zarr_format, version, tmp_path):
    arrays = {
        "data/action": np.arange(8, dtype="f4"),
        "data/flag": np.ones(8, "u1"),
        "meta/episode_ends": np.array([8]),
    }
    folder = write_zarr(tmp_path / "b.zarr", arrays, {"data/action": (3,)}, zarr_format, compressors=None)

    with load_format("replay-buffer")(Location.parse(zip_folder(folder, tmp_path / "b.zip"))) as source:
        assert source.plan().entries[0].version == version
