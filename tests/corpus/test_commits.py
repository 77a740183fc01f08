import multiprocessing
import random
import time

import numpy as np
import pytest
from support.episodes import ids, make_episode, write_corpus

import rollmill
from rollmill.errors import StorageError
from rollmill.operators.corpus.index import history, sorted_table
from rollmill.operators.storage import failures

pytestmark = pytest.mark.slow


def append_in_turns(url, worker, barrier):
    barrier.wait()
    with rollmill.Writer(url, name="shared", commit_interval=0) as writer:
        for number in range(4):
            writer.add({"reward": [100.0 * worker + number]}, key=f"{worker}-{number}")
            writer.add({"reward": [-1.0]}, key=f"everyone-{number}")


def test_eight_processes_that_append_at_once_lose_and_double_nothing(any_url, request):
    if any_url.startswith("s3:"):
        request.getfixturevalue("minio")
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(8)
    processes = [context.Process(target=append_in_turns, args=(any_url, worker, barrier)) for worker in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()

    assert [process.exitcode for process in processes] == [0] * 8
    expected = [-1.0] * 4 + [100.0 * worker + number for worker in range(8) for number in range(4)]
    assert sorted(episode["reward"][0] for episode in rollmill.open(any_url)) == expected
    assert rollmill.verify(any_url)["ok"]


@pytest.mark.parametrize("fault", ["lose", "reset", "503"])
def test_a_commit_whose_outcome_is_unknown_lands_once(bucket, proxy, fault):
    write_corpus(bucket, [0])
    proxy.fail(fault, "PUT", "manifest/0000000002", times=2)

    corpus = write_corpus(bucket, [1, 2])

    assert proxy.faults_fired == 2
    assert (ids(corpus), corpus.version) == (["demo/e0", "demo/e1", "demo/e2"], 2)


def test_a_body_cut_short_is_fetched_again(bucket, proxy):
    write_corpus(bucket, picture=32)
    proxy.fail("cut", "GET", "arrays.zarr", times=3)

    np.testing.assert_equal(rollmill.open(bucket)[1]["observation"], make_episode(1, picture=32)["observation"])
    assert proxy.faults_fired == 3


def test_a_first_request_that_is_slow_and_then_reset_is_repeated(bucket, proxy, monkeypatch):
    monkeypatch.setattr(failures, "_first_contact_patience", [0.5])
    delays = [0, 0.6]  # The HTTP client repeats one reset by itself.
    proxy.fault = lambda request: (time.sleep(delays.pop()) or "reset") if delays else None

    with rollmill.Writer(bucket) as writer:
        writer.add(make_episode(3))

    assert (len(rollmill.open(bucket)), proxy.faults_fired) == (1, 2)


@pytest.mark.parametrize("path", ["shards/", "index/", "manifest/0000000001"])
def test_a_flush_that_failed_can_be_repeated(bucket, proxy, monkeypatch, path):
    monkeypatch.setattr(failures, "PATIENCE_SECONDS", 0)
    with rollmill.Writer(bucket) as writer:
        writer.add(make_episode(3))
        proxy.fail("503", "PUT", path, times=1000)
        with pytest.raises(StorageError, match="did not answer"):
            writer.flush()
        proxy.fault = lambda request: None

    assert [episode.total_reward for episode in rollmill.open(bucket)] == [15]
    assert rollmill.verify(bucket)["ok"]


def test_a_store_that_ignores_the_condition_is_refused(bucket, s3, monkeypatch):
    filesystem = type(s3.fs)
    honest = filesystem._pipe_file

    async def careless(self, path, data, **options):
        return await honest(self, path, data, **options | {"mode": "overwrite"})

    monkeypatch.setattr(filesystem, "_pipe_file", careless)
    with pytest.raises(StorageError, match="ignores If-None-Match"):
        write_corpus(bucket, storage_options={"default_block_size": 6 * 2**20})  # An option makes a new client.


def test_a_missing_bucket_and_wrong_credentials_are_told_apart(bucket, minio):
    for use in (rollmill.Writer, rollmill.open):
        with pytest.raises(StorageError, match="bucket does not exist"):
            use("s3://no-such-bucket/corpus")
        with pytest.raises(StorageError, match="access was denied") as caught:
            use(f"{bucket}/corpus", storage_options={"key": "testkey", "secret": "wrong-secret"})
        assert "wrong-secret" not in str(caught.value)


def test_the_newest_of_any_number_of_snapshots_is_found_without_listing_them_all(any_url, monkeypatch):
    monkeypatch.setattr(history, "_NAMES_PER_LISTING", 3)
    monkeypatch.setattr(history, "_LOCAL_PROBES", 2)
    with rollmill.Writer(any_url, commit_interval=0) as writer:
        for version in range(1, 35):
            writer.add({"reward": [1.0]})
            assert rollmill.open(any_url).version == version


@pytest.mark.parametrize("seed", range(2))
def test_an_index_of_many_parts_agrees_with_a_list(url, monkeypatch, seed):
    monkeypatch.setattr(sorted_table, "MAX_PART_BYTES", 2500)
    monkeypatch.setattr(sorted_table, "_TINY_PART_BYTES", 300)
    rng = random.Random(seed)
    model, known = {}, set()
    for _ in range(30):
        name = rng.choice("abc")
        with rollmill.Writer(url, name=name) as writer:
            for key in (rng.randrange(400) for _ in range(rng.choice([1, 3, 30]))):
                assert writer.add({"reward": [key]}, key=key, seed=key) == ((name, key) not in known)
                if (name, key) not in known:
                    known.add((name, key))
                    model.setdefault(name, []).append(key)
        if rng.random() < 0.3:
            divisor = rng.randint(3, 9)
            rollmill.delete(url, f"dataset = '{name}' AND seed % {divisor} = 0")
            model[name] = [key for key in model[name] if key % divisor]

        corpus, expected = rollmill.open(url), [f"{name}/{key}" for name, keys in model.items() for key in keys]
        assert ids(corpus) == expected
        places = [rng.randrange(len(expected)) for _ in range(5 * bool(expected))]
        assert ids(corpus[places]) == [corpus[n].id for n in places] == [expected[n] for n in places]
        assert all(corpus[expected[n]]["reward"][0] == corpus[n].seed for n in places)
    assert rollmill.verify(url)["ok"]
