"""Costs follow the work, not the corpus: these count files read and attempts made."""

import contextlib
import gc
import json
import sys
import time
import uuid
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

import rollmill
from benchmarks import large_sources
from rollmill.errors import ConflictError, NotFoundError, UsageError
from rollmill.operators import long_lists
from rollmill.operators.corpus.commits import draft as drafts
from rollmill.operators.corpus.commits import key_files
from rollmill.operators.corpus.commits.chain import Chain
from rollmill.operators.corpus.index import hashing, sorted_table
from rollmill.operators.corpus.reading import selection
from rollmill.operators.sources.corpus import CorpusSource
from rollmill.operators.storage import Location
from rollmill.pipelines.convert import survey
from rollmill.pipelines.convert.planning import standstill

pytestmark = pytest.mark.slow

COLUMNS = {"observation": np.zeros((3, 2)), "action": np.zeros((2, 1))}
QUIET = {"workers": 0, "progress": False}
LIST_FILES = Location.files


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr(sorted_table, "MAX_PART_BYTES", 8000)
    monkeypatch.setattr(sorted_table, "_TINY_PART_BYTES", 500)
    monkeypatch.setattr(drafts, "_MANY_ROWS", 50)


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "corpus")


def write(url, keys, name="old", **labels):
    with rollmill.Writer(url, name=name) as writer:
        return [writer.add(COLUMNS, key=key, **labels) for key in keys]


def random_keys(count, seed=0):
    random = np.random.default_rng(seed)
    return [uuid.UUID(bytes=random.bytes(16)).hex for _ in range(count)]


def ids_of(url):
    return rollmill.open(url).episodes["id"].to_pylist()


@contextlib.contextmanager
def reading(folder):
    """The files below a folder of any corpus that are read whole, once for each time."""
    paths, read = [], Location.read

    def note(location, *span):
        if f"/{folder}/" in location.path:
            paths.append(location.path)
        return read(location, *span)

    with mock.patch.object(Location, "read", note):
        yield paths


@contextlib.contextmanager
def rivals(*commits):
    """Let each of these win one race. Gives the number of ledger parts that had been written before each."""
    waiting, written, publish = list(commits), [], Chain._publish

    def lose(chain, snapshot):
        written.append(len(list(Path(chain.store.root.path, "index/episodes").iterdir())))
        if waiting:
            with mock.patch.object(Chain, "_publish", publish):
                waiting.pop(0)()
        return publish(chain, snapshot)

    with mock.patch.object(Chain, "_publish", lose), mock.patch("time.sleep"):
        yield written
    assert not waiting


def test_stored_hashes_are_those_that_the_format_describes():
    def mix(value):
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    def described(data):
        value = mix(len(data))
        for at in range(0, len(data), 8):
            value = mix(value ^ int.from_bytes(data[at : at + 8], "little"))
        return value

    texts = ["skipped", "", "a", "12345678", "123456789", "ключ/0", "x" * 512]
    assert hashing.text_hashes(pa.array(texts)[1:]).tolist() == [described(text.encode()) for text in texts[1:]]


def test_random_keys_are_found_without_reading_the_ledger(url):
    keys = random_keys(1500)
    for start in range(0, 1500, 250):
        write(url, keys[start : start + 250])

    with reading("index/episodes") as paths:
        assert write(url, [keys[3], *random_keys(5, seed=1), keys[1400]]) == [False, *[True] * 5, False]
    assert len(paths) < 15
    with reading("index/episodes") as paths:
        assert rollmill.delete(url, ids=[f"old/{keys[900]}", f"old/{keys[7]}"])["deleted"] == 2
    assert len(paths) < 15

    rollmill.gc(url, older_than=0, force=True)
    assert len(list(Path(url, "index/episodes").iterdir())) > 35
    assert 1 <= len(list(Path(url, "index/keys").iterdir())) <= 3
    assert json.loads(max(Path(url, "manifest").iterdir()).read_text())["format_version"] == 1
    assert not any(write(url, keys[::10]))


def test_keys_that_count_up_need_no_key_files(url):
    write(url, range(600))
    assert not Path(url, "index/keys").exists()


def test_keys_stay_known_whatever_happens_to_key_files(url):
    keys = random_keys(900)
    write(url, keys[:600])
    with mock.patch.object(key_files, "update"):  # As the first release commits.
        write(url, keys[600:])
        rollmill.delete(url, ids=[f"old/{keys[0]}"])
    assert not any(write(url, keys[::20]))

    for file in Path(url, "index/keys").iterdir():
        file.write_bytes(file.read_bytes()[:-50] + bytes(50))
    assert not any(write(url, keys[::20]))
    assert "index/keys" in rollmill.verify(url, **QUIET)["problems"][0]["file"]
    assert write(url, ["new"]) == [True]
    assert rollmill.verify(url, repair=True, **QUIET)["ok"]
    assert rollmill.verify(url, **QUIET)["episodes"] == 900


def test_deleting_an_episode_reads_only_the_pairs_that_may_name_it(url):
    write(url, range(60))
    with rollmill.edit(url) as edit:
        edit.add_pair("old/0", "old/1")
        edit.add_pair("old/2", "old/0")
        edit._apply("pair", lambda draft: draft.add_pairs([PAIR] * 2000))
    with reading("index/pairs") as paths:
        assert rollmill.delete(url, ids="old/0")["pairs_dropped"] == 2
    assert len(set(paths)) <= 2 < len(list(Path(url, "index/pairs").iterdir())) / 10


PAIR = {"dataset": 0, "key": "8", "dataset_2": 0, "key_2": "9", "start": 0, "stop": 2, "start_2": 0, "stop_2": 2}


@pytest.mark.parametrize("name", ["robot", "old"])
def test_a_large_commit_keeps_its_work_when_others_append(url, name):
    write(url, range(600))
    appends = [lambda n=n: write(url, [f"new{n}"], name) for n in range(3)]
    with rivals(*appends, lambda: rollmill.tag(url, "kept")) as written:
        report = rollmill.delete(url, "id <> 'old/5'")
    assert written[-1] - written[0] <= 6 < written[0] / 4
    assert report["deleted"] == 599
    assert ids_of(url) == ["old/5", *(f"{name}/new{n}" for n in range(3))]
    assert list(rollmill.log(url)["tags"]) == ["kept"]
    assert rollmill.verify(url, **QUIET)["ok"]


def test_a_large_append_lands_behind_the_winners_and_adds_no_key_twice(url):
    write(url, ["first"])
    with rivals(lambda: write(url, ["a"]), lambda: write(url, ["7"], seed=1), lambda: write(url, ["b"])):
        write(url, range(100))
    assert ids_of(url) == [f"old/{key}" for key in ["first", "a", 7, "b", *range(7), *range(8, 100)]]
    assert rollmill.open(url)["old/7"].seed == 1
    assert rollmill.verify(url, **QUIET)["ok"]


def test_a_large_commit_to_a_ring_buffer_keeps_the_winners_evictions(url):
    write(url, range(300))
    with rollmill.edit(url) as edit:
        edit.set_capacity(episodes=300)
    with rivals(lambda: write(url, ["a", "b"])) as written, rollmill.edit(url) as edit:
        edit.relabel(where="true", instruction="lift")
    assert written[1] - written[0] < 10
    assert ids_of(url) == [f"old/{key}" for key in [*range(2, 300), "a", "b"]]
    assert rollmill.open(url).episodes["instruction"].to_pylist() == ["lift"] * 298 + [None] * 2
    assert rollmill.verify(url, **QUIET)["ok"]


def test_a_large_commit_starts_again_when_a_winner_did_more_than_append(url):
    write(url, range(100))
    edit = rollmill.edit(url)
    edit.relabel(where="true", instruction="lift")
    with pytest.raises(ConflictError), rivals(lambda: rollmill.delete(url, ids="old/3")):
        edit.commit()
    with rivals(lambda: write(url, ["late"])), rollmill.edit(url) as edit:
        edit.remove_dataset("old")
    assert ids_of(url) == []
    assert rollmill.verify(url, **QUIET)["ok"]


@pytest.mark.parametrize("job", ["gc", "optimize"])
def test_a_commit_that_keeps_losing_ends_at_the_time_limit(url, job, monkeypatch):
    write(url, ["a"])
    write(url, ["b"])
    options = {"gc": {"older_than": 0, "force": True}, "optimize": QUIET}[job]
    publish, attempts = Chain._publish, []

    wall, monotonic = time.time, time.monotonic
    monkeypatch.setattr(time, "time", lambda: wall() + 20 * len(attempts))
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 20 * len(attempts))

    def lose(chain, snapshot):
        attempts.append(snapshot.version)
        with mock.patch.object(Chain, "_publish", publish):
            rollmill.tag(url, f"t{len(attempts)}")
        return publish(chain, snapshot)

    with mock.patch.object(Chain, "_publish", lose), mock.patch("time.sleep"):
        assert getattr(rollmill, job)(url, time_limit=30, **options)["status"] == "stopped"
    assert len(attempts) <= 6
    assert rollmill.verify(url, **QUIET)["shards"] == 2


def test_converting_in_packed_blocks_and_nights_with_nothing_new(url, tmp_path, monkeypatch):
    monkeypatch.setattr(long_lists, "_BLOCK_ITEMS", 4)
    monkeypatch.setattr(standstill, "MANY_ENTRIES", 10)
    source = str(tmp_path / "source")
    write(source, range(23))

    def convert():
        with mock.patch.object(CorpusSource, "plan", autospec=True, side_effect=CorpusSource.plan) as plan:
            report = rollmill.convert(source, url, task_size="700KB", **QUIET)
        return report["converted"], report["already_there"], report["deleted"], plan.called

    assert convert() == (23, 0, 0, True)
    assert ids_of(url) == ids_of(source)
    rollmill.delete(url, ids="old/4")
    rollmill.optimize(url, **QUIET)
    version = rollmill.log(url)["version"]
    assert convert() == (0, 23, 1, False)
    assert rollmill.log(url)["version"] == version

    write(source, ["new"])
    assert convert() == (1, 23, 1, True)
    rollmill.tag(source, "tonight")
    assert convert() == (0, 24, 1, False)

    max(Path(url, "shards").glob("*/steps.parquet")).unlink()
    assert rollmill.verify(url, repair=True, **QUIET)["repaired"]["lost"] == 1
    assert convert() == (1, 23, 1, True)


def test_pairs_are_compared_only_when_either_side_has_changed(url, tmp_path, monkeypatch):
    monkeypatch.setattr(standstill, "MANY_ENTRIES", 5)
    source = str(tmp_path / "source")
    write(source, range(2), "a")
    write(source, range(5), "b")

    def add_pairs(corpus, count):
        with rollmill.edit(corpus) as edit:
            for _ in range(count):
                edit.add_pair("a/0", "b/1")

    def convert():
        with reading("index/pairs") as paths:
            return rollmill.convert(source, url, **QUIET)["pairs_brought"], bool(paths)

    add_pairs(source, 3)
    shard = max(Path(source, "shards").iterdir())
    shard.rename(tmp_path / "away")
    assert rollmill.convert(source, url, on_error="skip", **QUIET)["failed"] == 5
    (tmp_path / "away").rename(shard)
    assert convert() == (3, True)
    assert convert() == (0, False)
    add_pairs(source, 1)
    assert convert() == (1, True)
    add_pairs(url, 1)
    assert convert() == (0, True)
    assert convert() == (0, False)


@pytest.mark.parametrize("format", ["D4RL", "flat arrays by a mapping", "ReplayBuffer", "LeRobot v3"])
def test_a_plan_holds_no_object_for_each_episode(tmp_path, url, monkeypatch, format):
    monkeypatch.setattr(long_lists, "_BLOCK_ITEMS", 100)
    options = large_sources.SOURCES[format](tmp_path / "source", 4000)
    sample, blocks = survey._sample, []

    def count_objects(*args):
        gc.collect()
        blocks.append(sys.getallocatedblocks())
        sample(*args)

    monkeypatch.setattr(survey, "_sample", count_objects)
    rollmill.convert(tmp_path / "source", url, dry_run=True, **options, **QUIET)
    gc.collect()
    before = sys.getallocatedblocks()
    assert rollmill.convert(tmp_path / "source", url, dry_run=True, **options, **QUIET)["found"] == 4000
    assert blocks[1] - before < 4000


def test_many_ids_are_placed_without_reading_the_ledger(url, monkeypatch):
    monkeypatch.setattr(selection, "_ROWS_AT_ONCE", 10)
    write(url, range(900))
    wanted = [f"old/{key}" for key in (*range(899, 700, -2), 3, 899)]
    for view in (slice(None), slice(None, None, -2), np.arange(1, 900, 2)):
        with reading("index/episodes") as paths:
            assert rollmill.open(url)[view][wanted].episodes["id"].to_pylist() == wanted
        assert len(set(paths)) < len(list(Path(url, "index/episodes").iterdir())) / 2
    with pytest.raises(NotFoundError, match="not in this selection"):
        rollmill.open(url)[::2][["old/2", "old/3"]]


def test_verify_since_checks_what_is_new_and_comes_round_to_the_rest(url):
    for key in range(5):
        write(url, [key])
    assert rollmill.verify(url, since="last", **QUIET)["shards"] == 5
    version = rollmill.tag(url, "yesterday")["tagged"]
    write(url, ["new"])
    for since, shards in ((version, 1), ("yesterday", 1), ("last", 0), ("1d", 6), ("2020-01-01", 6)):
        assert rollmill.verify(url, since=since, sample=0, **QUIET)["shards"] == shards
    with pytest.raises(UsageError, match="a version, a tag"):
        rollmill.verify(url, since="lately")

    sorted(Path(url, "shards").glob("*/steps.parquet"))[3].write_bytes(b"damaged")
    reports = [rollmill.verify(url, since="last", **QUIET) for _ in range(5)]
    assert [report["ok"] for report in reports] == [True, True, True, False, False]
    assert (reports[0]["since"]["sampled"], reports[0]["since"]["skipped"]) == (1, 5)

    rollmill.verify(url, repair=True, **QUIET)
    rollmill.gc(url, older_than=0, force=True)
    assert rollmill.verify(url, since=1, **QUIET)["ok"]


def test_expired_history_costs_gc_verify_and_log_nothing(url):
    write(url, ["a"])
    for number in range(140):
        with rollmill.edit(url) as edit:
            edit.set_capacity(episodes=10 + number)
    write(url, ["b"])
    rollmill.gc(url, older_than=0, force=True)
    write(url, ["c"])

    with reading("manifest") as paths, mock.patch.object(Location, "files", autospec=True) as files:
        files.side_effect = LIST_FILES
        assert rollmill.gc(url, older_than=0, force=True)["expired_versions"] == 2
        assert rollmill.verify(url, **QUIET)["ok"]
        assert len(rollmill.log(url, limit=3)["commits"]) == 3
    assert len(set(paths)) < 10
    assert not [call for call in files.call_args_list if call.args[0].parent.name == "shards"]
    assert not [call for call in files.call_args_list if call.args[0].name == "manifest"]
