import multiprocessing
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal
from support.episodes import write_corpus

import rollmill
from rollmill.errors import CorpusError, StorageError, UsageError


def size_of(folder):
    return sum(entry.stat().st_size for entry in folder.glob("*.block"))


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def test_a_warm_cache_leaves_only_the_snapshot_to_fetch(write, noise, bucket, proxy, tmp_path):
    expected = write(noise(3, 150), url=bucket + "/corpus").windows(2)[::7]
    assert_equal(rollmill.open(bucket + "/corpus", cache=tmp_path).windows(2)[::7], expected)

    corpus = rollmill.open(bucket + "/corpus", cache=tmp_path)
    proxy.requests.clear()

    assert_equal(pickle.loads(pickle.dumps(corpus)).windows(2)[::7], expected)
    assert proxy.requests == []


@pytest.mark.slow
def test_a_new_corpus_at_the_same_place_is_not_read_from_the_old_ones_cache(url, tmp_path):
    for number in (1, 2):
        write_corpus(url, [number])
        assert rollmill.open(url, cache=tmp_path / "cache")[0]["reward"][0] == number
        shutil.rmtree(url)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_share_a_cache_within_its_size(write, noise, url, tmp_path):
    episodes, cache = noise(6, 25, size=128), tmp_path / "cache"
    write(episodes)
    cache.mkdir()
    (cache / "notes.txt").write_text("not the cache's")

    def read(seed):
        corpus = rollmill.open(url, cache=cache, cache_size="3MB")
        for number in np.random.default_rng(seed).integers(6, size=12):
            assert_array_equal(corpus[number]["observation"], episodes[number]["observation"])

    readers = [multiprocessing.get_context("fork").Process(target=read, args=(seed,)) for seed in range(3)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()

    assert [reader.exitcode for reader in readers] == [0, 0, 0]
    assert 0 < size_of(cache) <= 3_000_000
    assert (cache / "notes.txt").exists()


@pytest.mark.parametrize("damage", [lambda path: flip(path, 5000), lambda path: path.write_bytes(b"")])
def test_a_damaged_cache_raises_naming_both_files_and_then_recovers(write, noise, url, tmp_path, damage):
    (episode,), cache = noise(1, 20), tmp_path / "cache"
    write([episode])
    windows = rollmill.open(url, cache=cache).windows(20)
    windows[0]
    entry = max(cache.iterdir(), key=lambda path: path.stat().st_size)
    damage(entry)

    with pytest.raises(CorpusError, match=rf"{entry}, a cached part of {url}/shards/.*c\.0\.0\.0\.0, is damaged"):
        windows[0]
    assert_array_equal(windows[0]["observation"], episode["observation"])


@pytest.mark.parametrize(("images", "file"), [("lossless", "c.0.0.0.0"), ("video", "0.mp4")])
def test_a_restored_file_is_not_hidden_by_its_damaged_copy_in_the_cache(url, tmp_path, images, file):
    expected = write_corpus(url, [0], picture=32, images=images)[0]["observation/image"]
    (path,) = Path(url).rglob(file)
    flip(path, 100)
    with pytest.raises(CorpusError, match=str(path)):
        rollmill.open(url, cache=tmp_path / "cache")[0]["observation/image"]

    flip(path, 100)

    assert_array_equal(rollmill.open(url, cache=tmp_path / "cache")[0]["observation/image"], expected)


def test_a_place_unfit_for_a_cache_is_refused(corpus, tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(UsageError, match="local disk"):
        rollmill.open(corpus.url, cache="s3://bucket/cache")
    with pytest.raises(StorageError, match="cache"):
        rollmill.open(corpus.url, cache=tmp_path / "file")[0]


@pytest.mark.parametrize("images", ["lossless", "jpeg", "video"])
def test_loaded_columns_need_no_further_request(bucket, proxy, images):
    expected = write_corpus(bucket + "/corpus", picture=32, images=images)[1:].windows(2)[...]
    corpus = rollmill.open(bucket + "/corpus").load(["observation", "action", "reward", "t*"])
    proxy.requests.clear()

    assert_equal(corpus[1:].windows(2)[...], expected)
    assert corpus[0]["observation/image"].shape == (6, 32, 32, 3)
    assert proxy.requests == []


def test_loading_holds_only_the_selected_episodes_and_they_travel_with_a_pickle(write, noise, url):
    episodes = noise(4, 50)
    loaded = pickle.dumps(write(episodes)[2:3].load("observation"))
    (path,) = Path(url).rglob("c.0.0.0.0")
    flip(path, path.stat().st_size * 5 // 8)

    assert len(loaded) < 1.2 * episodes[2]["observation"].nbytes
    assert_array_equal(pickle.loads(loaded)[0]["observation"], episodes[2]["observation"])
