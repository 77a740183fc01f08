"""The cost of a commit, and of reading one episode, does not grow with the corpus."""

import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from support.episodes import make_episode, write_corpus

import rollmill
from rollmill.operators.corpus.commits.chain import Chain
from rollmill.operators.corpus.files.file_ref import unique_name
from rollmill.operators.corpus.index import history
from rollmill.operators.corpus.index.schemas import EPISODES, SHARDS, with_values

pytestmark = pytest.mark.slow

SIZES = (1_000, 1_000_000)
PER_SHARD = 1_000


def grow(url, episodes):
    """Fill the index with varied rows, in the commits of a long job. Only the first shard's files exist."""
    write_corpus(url, range(1))
    chain, random = Chain(history.store_for_writing(url, None)), np.random.default_rng(0)
    template = chain.index.table(EPISODES).read()
    shard = chain.index.shard(template["shard"][0].as_py())

    def add(draft, numbers):
        shards = [replace(shard, id=unique_name(), episodes=PER_SHARD) for _ in numbers[::PER_SHARD]]
        rows = with_values(
            template.take(np.zeros(len(numbers), int)),
            position=pa.array(numbers),
            key=pa.array([f"e{number}" for number in numbers.tolist()]),
            shard=pa.array([each.id for each in shards]).take(np.arange(len(numbers)) // PER_SHARD),
            slot=pa.array(np.arange(len(numbers)) % PER_SHARD),
            seed=pa.array(random.integers(0, 2**63, len(numbers))),
            total_reward=pa.array(random.normal(size=len(numbers))),
            num_steps=pa.array(random.integers(10, 500, len(numbers))),
            bytes=pa.array(random.integers(1_000, 50_000, len(numbers))),
            added_at=draft.time,
        )
        draft.put(EPISODES, rows)
        draft.put(SHARDS, SHARDS.rows([each.to_row(0) | {"live": PER_SHARD} for each in shards]))

    for numbers in np.array_split(np.arange(1, episodes), 1 + episodes // 20_000):
        chain.commit("grow", lambda draft, numbers=numbers: add(draft, numbers))


def bytes_of(url):
    return sum(path.stat().st_size for folder in ("index", "manifest") for path in Path(url, folder).rglob("*.*"))


@pytest.fixture(scope="module", autouse=True)
def no_waiting_for_the_disk():
    with mock.patch("os.fsync"):
        yield


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    urls = [str(tmp_path_factory.mktemp("scale") / "corpus") for _ in SIZES]
    for url, size in zip(urls, SIZES, strict=True):
        grow(url, size)
        rollmill.gc(url, older_than=0, force=True)  # Less to upload.
        assert len(rollmill.open(url)) == size
    return urls


def test_reading_one_episode_of_a_million_costs_about_what_one_of_a_thousand_does(corpora, proxy, s3):
    costs = []
    for url in corpora:
        remote = s3.upload(url, s3.new_bucket() + "/corpus")
        for which in (0, "demo/e0"):
            proxy.requests.clear()
            assert len(rollmill.open(remote)[which]["action"]) == 5
            costs.append((len(proxy.requests), proxy.downloaded))
    print(costs)
    for (few, _), (requests, downloaded) in zip(costs[:2], costs[2:], strict=True):
        assert requests <= 3 * few
        assert downloaded < 5_000_000


def written_by_commits(url, first, commits=200):
    before = bytes_of(url)
    with rollmill.Writer(url, name="demo", commit_interval=0) as writer:
        for number in range(first, first + commits):
            assert writer.add(make_episode(number), key=f"e{number}", seed=number)
    return (bytes_of(url) - before) / commits


def test_commits_to_a_million_episodes_write_at_most_twice_the_bytes(corpora):
    small, large = (written_by_commits(url, size) for url, size in zip(corpora, SIZES, strict=True))
    print(small, large)
    assert large <= 2 * small


def test_commits_to_a_full_ring_buffer_of_a_million_write_at_most_twice_the_bytes(corpora, tmp_path):
    # On copies, as it evicts the one episode that can be read.
    corpora = [shutil.copytree(url, tmp_path / str(size)) for url, size in zip(corpora, SIZES, strict=True)]
    for url in corpora:
        with rollmill.edit(url) as edit:
            edit.set_capacity(episodes=len(rollmill.open(url)) - 1)
    small, large = (written_by_commits(url, size + 200, 40) for url, size in zip(corpora, SIZES, strict=True))
    print(small, large)
    assert rollmill.log(corpora[1], limit=1)["commits"][0]["summary"] == {"added": 1, "evicted": 1}
    assert large <= 2 * small
