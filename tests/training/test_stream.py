import json
import pickle
from itertools import islice, zip_longest

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.videos import moving_frames

import rollmill
from rollmill.errors import CorpusError, UsageError
from rollmill.operators.training import stream as streams

TOTAL, LARGE = 1000, 900


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Each step's action is its number. The last 100 are a dataset of their own."""
    url = tmp_path_factory.mktemp("stream")
    for name, numbers in (("large", np.arange(LARGE)), ("small", np.arange(LARGE, TOTAL))):
        with rollmill.Writer(url, name=name) as writer:
            for part in np.array_split(numbers, 7):
                writer.add({"action": part})
    return rollmill.open(url)


@pytest.fixture(scope="module")
def windows(numbered):
    return numbered.windows(1)


def numbers(batches):
    return [batch["action"][:, 0].tolist() for batch in batches]


def flat(batches):
    return [number for batch in batches for number in batch]


def through_workers(windows, workers, *arguments, **options):
    """Batches in the order in which a DataLoader would give them."""
    each = [numbers(windows.stream(*arguments, worker=w, num_workers=workers, **options)) for w in range(workers)]
    return [batch for turn in zip_longest(*each) for batch in turn if batch is not None]


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([9, 37, 111, 333, 2000]),
    st.integers(1, 3),
    st.integers(1, 4),
    st.sampled_from([100, 800, 3000, "1GB"]),
    st.booleans(),
)
def test_ranks_and_workers_share_an_epoch_without_overlap(windows, size, ranks, workers, buffer, drop_last):
    options = {"world_size": ranks, "buffer": buffer, "drop_last": drop_last}

    by_rank = [through_workers(windows, workers, size, rank=rank, **options) for rank in range(ranks)]

    seen = flat(flat(by_rank))
    assert len(set(seen)) == len(seen) == (TOTAL // (ranks * size) * ranks * size if drop_last else TOTAL)
    assert {len(batches) for batches in by_rank} == {len(windows.stream(size, rank=0, **options))}
    assert all(len(batch) == size for batches in by_rank for batch in (batches if drop_last else batches[:-2]))


def test_the_order_follows_from_the_seed_and_the_epoch(windows):
    stream = windows.stream(50, seed=3, buffer=4000)
    first = numbers(stream)

    assert first == numbers(stream) == numbers(pickle.loads(pickle.dumps(stream)))
    assert first != numbers(windows.stream(50, seed=4, buffer=4000))
    assert abs(np.corrcoef(flat(first), np.arange(TOTAL))[0, 1]) < 0.2
    assert np.mean(np.diff(flat(first)) == 1) < 0.02
    stream.set_epoch(1)
    assert first != numbers(stream) == numbers(windows.stream(50, seed=3, epoch=1, buffer=4000))
    assert flat(numbers(windows.stream(50, shuffle=False, buffer=4000))) == list(range(TOTAL))


@pytest.mark.parametrize("done", [0, 1, 5, 6, 16, 17])
def test_a_saved_state_resumes_with_the_next_batch(windows, done):
    stream = windows.stream(60, epoch=2, buffer=3000)
    whole = numbers(windows.stream(60, epoch=2, buffer=3000))
    assert numbers(islice(stream, done)) == whole[:done]

    resumed = windows.stream(60)
    resumed.load_state_dict(json.loads(json.dumps(stream.state_dict())))
    resumed.set_epoch(2)

    assert len(resumed) == 17 - done
    assert numbers(resumed) == whole[done:]
    assert numbers(resumed) == whole


@pytest.mark.parametrize("done", [1, 5, 9, 16])
def test_a_count_of_batches_resumes_a_loader_with_workers(windows, done):
    whole = through_workers(windows, 3, 60, buffer=1000)

    assert through_workers(windows, 3, 60, buffer=1000, start=done) == whole[done:]


def test_a_stream_that_starts_small_gives_every_sample_and_resumes_either_kind_of_state(windows, monkeypatch):
    plain = windows.stream(10, buffer=4000)
    state, expected = plain.state_dict() | {"position": 2}, numbers(plain)
    monkeypatch.setattr(streams, "_MANY_EPISODES", 1)
    stream = windows.stream(10, buffer=4000)
    own_state, whole = stream.state_dict() | {"position": 2}, numbers(stream)

    assert whole != expected
    assert sorted(flat(whole)) == list(range(TOTAL))
    for saved, batches in ((state, expected), (own_state, whole)):
        stream.load_state_dict(saved)
        assert numbers(stream) == batches[2:]


def test_a_state_from_another_stream_is_refused_showing_both(numbered, windows):
    state = windows.stream(10, seed=1).state_dict()

    with pytest.raises(UsageError, match="seed: saved 1, now 2"):
        windows.stream(10, seed=2).load_state_dict(state)
    with pytest.raises(UsageError, match="samples_by_episode"):
        numbered[::-1].windows(1).stream(10, seed=1).load_state_dict(state)


def test_weights_set_each_datasets_share_throughout_the_epoch(numbered):
    windows = numbered[np.arange(14).reshape(2, 7).T.ravel()].windows(1)

    seen = np.array(flat(numbers(windows.stream(50, weights={"small": 3, "large": 1}, buffer=1600))))

    counts = np.bincount(seen, minlength=TOTAL)
    assert (counts[:LARGE].sum(), counts[:LARGE].max()) == (250, 1)
    assert set(counts[LARGE:]) == {7, 8}
    assert np.ptp((seen >= LARGE).reshape(5, -1).mean(axis=1)) < 0.03
    assert max(flat(numbers(windows.stream(50, weights={"small": 0, "large": 1})))) < LARGE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"large": 1}}, r"a weight for each dataset.*'small'"),
        ({"weights": {"large": 0, "small": 0}}, "one above 0"),
        ({"weights": {"large": -1, "small": 2}}, "0 or more"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"rank": 1}, "world_size"),
        ({"start": 101}, "an epoch has 100"),
        ({"buffer": "lots"}, "a size"),
    ],
)
def test_wrong_options_are_refused_at_once(windows, options, message):
    with pytest.raises(UsageError, match=message):
        windows.stream(10, **options)


def test_a_bucket_is_streamed_in_few_requests_and_read_once(write, noise, bucket, proxy):
    episodes = noise(4, 150)
    local = write(episodes).windows(4, first={"observation": 2})
    remote = write(episodes, url=bucket + "/corpus").windows(4, first={"observation": 2})
    proxy.requests.clear()

    for found, expected in zip(remote.stream(16), local.stream(16), strict=True):
        assert_array_equal(found["observation"], expected["observation"])
        assert_array_equal(found["action"], expected["action"])

    assert len(proxy.requests) <= 4
    assert proxy.downloaded < 1.05 * sum(episode["observation"].nbytes for episode in episodes)


@pytest.mark.parametrize("options", [{"images": "video"}, {"chunks": {"observation": 4}}, {}], ids=str)
def test_reading_a_pool_makes_no_request(write, bucket, proxy, options):
    states = np.random.default_rng(0).normal(size=(3, 120, 500))  # Too much for the table to be read whole.
    episodes = [{"observation": moving_frames(120), "action": state} for state in states]
    corpus = write(episodes, url=bucket + "/corpus", row_group_size=50, **options)
    batches = iter(corpus[::2].transitions().stream(8))
    next(batches)
    proxy.requests.clear()

    assert len(list(batches)) == 29
    assert proxy.requests == []


def test_a_failed_fetch_raises_instead_of_ending_the_epoch(write, noise, bucket, s3):
    import fsspec

    windows = write(noise(1, 5), url=bucket + "/corpus").windows(1)
    files = fsspec.filesystem("s3", skip_instance_cache=True)
    files.rm_file(*[path for path in files.find(bucket) if path.endswith("c.0.0.0.0")])

    with pytest.raises(CorpusError, match=r"c\.0\.0\.0\.0 is missing"):
        list(windows.stream(2))
