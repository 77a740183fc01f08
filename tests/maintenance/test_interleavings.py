"""Races, forced by running the rival just before or after one side creates its snapshot file."""

import threading
import time
from unittest import mock

import numpy as np
import pytest
from support.envs import Counter, assert_paired, play
from support.episodes import ids, make_episode, write_corpus
from support.s3 import MINIO

import rollmill
from rollmill.errors import ExpiredError, StorageError
from rollmill.operators.corpus.commits.chain import Chain
from rollmill.operators.storage import Location

QUIET = {"workers": 0, "progress": False}

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.errors.RecordingWarning")


def let_the_clock_tick(place):
    """A disk keeps ticks and moto whole seconds, so a file must come that much later to look younger."""
    if "://" not in str(place):
        time.sleep(0.01)
    elif str(place).startswith("s3://") and not MINIO:
        time.sleep(1.01 - time.time() % 1)


@pytest.fixture
def at_next_commit(monkeypatch):
    create, waiting = Location.create, []

    def interleaved(location, data):
        if not waiting or location.name == "0000000000.json":
            return create(location, data)
        before, after = waiting.pop()
        before()
        created = create(location, data)
        let_the_clock_tick(location)
        after()
        return created

    monkeypatch.setattr(Location, "create", interleaved)
    yield lambda before=lambda: None, after=lambda: None: waiting.append((before, after))
    assert not waiting, "no commit was made"


def collect(url):
    report = rollmill.gc(url, older_than=0, force=True)
    let_the_clock_tick(url)
    return report


def close_refused(writer):
    with pytest.raises(ExpiredError):
        writer.close()


def assert_holds(url, numbers):
    assert ids(rollmill.open(url)) == [f"demo/e{number}" for number in numbers]
    assert rollmill.verify(url, **QUIET)["ok"]


@pytest.fixture
def corpus(any_url):
    """Versions 1 to 3 add a shard each, and version 4 deletes the first."""
    for number in range(3):
        write_corpus(any_url, [2 * number, 2 * number + 1], picture=16)
    rollmill.delete(any_url, "seed < 2")
    return any_url


@pytest.mark.slow
def test_gc_that_loses_to_a_commit_spares_its_files(corpus, at_next_commit):
    writer = rollmill.Writer(corpus, name="demo")
    writer.add(make_episode(6, picture=16), key="e6")
    writer._stored.append(writer._batch.finish())  # Uploaded, so gc lists the shard as a leftover.

    at_next_commit(before=writer.close)
    assert collect(corpus)["removed_files"]

    assert_holds(corpus, range(2, 7))


@pytest.mark.slow
def test_a_commit_that_loses_to_gc_is_refused_and_can_be_repeated(corpus, at_next_commit):
    with rollmill.Writer(corpus, name="demo") as writer:
        writer.add(make_episode(6, picture=16), key="e6")
        at_next_commit(before=lambda: collect(corpus))
        with pytest.raises(ExpiredError, match="from 'e6' on, must be added again"):
            writer.flush()
        assert_holds(corpus, range(2, 6))
        assert writer.add(make_episode(6, picture=16), key="e6")
    assert_holds(corpus, range(2, 7))


@pytest.mark.slow
def test_an_idle_writer_is_refused_even_before_gc_has_deleted_its_files(corpus, at_next_commit):
    writer = rollmill.Writer(corpus, name="demo")
    writer.add(make_episode(6, picture=16), key="e6")
    writer._stored.append(writer._batch.finish())

    at_next_commit(after=lambda: close_refused(writer))
    collect(corpus)

    assert_holds(corpus, range(2, 6))


def test_an_upload_that_is_repeated_while_gc_deletes_its_first_attempt_survives(bucket, at_next_commit, monkeypatch):
    writer, upload = rollmill.Writer(bucket, name="demo"), Location.upload
    writer.add(make_episode(0), key="e0")

    def unanswered(location, file):
        upload(location, file)
        raise StorageError("No answer.")

    with monkeypatch.context() as patch:
        patch.setattr(Location, "upload", unanswered)
        with pytest.raises(StorageError, match="kept for the next flush"):
            writer.flush()

    at_next_commit(after=writer.close)
    assert collect(bucket)["removed_files"]

    assert_holds(bucket, [0])


@pytest.mark.slow
@pytest.mark.parametrize("job", ["collect", "optimize"])
def test_a_job_that_is_run_again_while_gc_deletes_its_first_shards_survives(corpus, at_next_commit, job):
    def run():
        if job == "collect":
            return rollmill.collect("CartPole-v1", corpus, episodes=2, **QUIET)
        return rollmill.optimize(corpus, compression="lz4", **QUIET)

    def shard_ids():
        return {file.name.split("/")[0] for file in (Location.parse(corpus) / "shards").files()}

    def refuse_new_shards(location, data):
        if shard_ids() != before:
            raise StorageError("No answer.")
        return create(location, data)

    before, create = shard_ids(), Location.create
    with mock.patch.object(Location, "create", refuse_new_shards), pytest.raises(StorageError, match="No answer"):
        run()
    first_attempt = shard_ids() - before

    at_next_commit(after=run)
    collect(corpus)

    assert first_attempt
    assert not first_attempt & shard_ids()
    assert len(rollmill.open(corpus)) == {"collect": 6, "optimize": 4}[job]
    assert rollmill.verify(corpus, **QUIET)["ok"]


def test_a_shard_that_grew_after_gc_listed_it_is_refused(url, at_next_commit):
    writer = rollmill.Writer(url, name="demo")
    writer.add(make_episode(0, picture=16), key="e0")

    at_next_commit(after=lambda: close_refused(writer))
    collect(url)

    assert_holds(url, [])


@pytest.mark.slow
def test_a_commit_whose_files_are_young_enough_survives_gc(corpus, at_next_commit):
    with rollmill.Writer(corpus, name="demo") as writer:
        collect(corpus)
        writer.add(make_episode(6, picture=16), key="e6")
    at_next_commit(before=lambda: (write_corpus(corpus, [7]), collect(corpus)))
    rollmill.delete(corpus, ids=["demo/e2"])
    assert_holds(corpus, range(3, 8))


def recorder(url, tmp_path):
    return rollmill.Recorder(Counter(), url, name="robot", spool=tmp_path / "spool", commit_interval=99)


def assert_recorded_once(url, tmp_path):
    (episode,) = rollmill.open(url)
    assert_paired(episode)
    assert rollmill.verify(url, **QUIET)["ok"]
    assert not list(tmp_path.glob("spool/*/*"))


@pytest.fixture
def cut_off(any_url, tmp_path, monkeypatch):
    """A recorder that has uploaded a shard and cannot commit it, and the event that ends its outage."""
    commit, is_back = Chain.commit, threading.Event()

    def commit_unless_away(chain, operation, *rest, **options):
        if operation == "record" and not is_back.is_set():
            raise StorageError("No answer.") from ConnectionError()
        return commit(chain, operation, *rest, **options)

    monkeypatch.setattr(Chain, "commit", commit_unless_away)
    env = recorder(any_url, tmp_path)
    play(env)
    with pytest.raises(StorageError, match="No answer"):
        env.flush()
    return env, is_back


def test_a_recorder_that_loses_to_gc_uploads_again(any_url, tmp_path, at_next_commit):
    removed = []
    with recorder(any_url, tmp_path) as env:
        play(env)
        at_next_commit(before=lambda: removed.append(collect(any_url)["removed_files"]))

    assert removed[0]
    assert_recorded_once(any_url, tmp_path)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_recorder_whose_outage_ends_around_the_commit_of_gc(any_url, tmp_path, cut_off, at_next_commit, moment):
    env, is_back = cut_off

    at_next_commit(**{moment: lambda: (is_back.set(), env.close())})
    collect(any_url)

    assert_recorded_once(any_url, tmp_path)


def test_a_spool_that_is_taken_over_while_gc_deletes_its_first_upload(any_url, tmp_path, cut_off, at_next_commit):
    env, is_back = cut_off
    with pytest.raises(StorageError, match="are kept in"):
        env.close()
    is_back.set()

    at_next_commit(after=lambda: recorder(any_url, tmp_path).close())
    assert collect(any_url)["removed_files"]

    assert_recorded_once(any_url, tmp_path)


@pytest.mark.parametrize("use", ["tag", "rollback"])
def test_gc_that_loses_to_a_tag_or_rollback_spares_the_version(corpus, at_next_commit, use):
    rivals = {"tag": lambda: rollmill.tag(corpus, "old", version=1), "rollback": lambda: rollmill.rollback(corpus, 1)}
    at_next_commit(before=rivals[use])

    assert collect(corpus)["removed_files"]

    assert_holds(f"{corpus}@old" if use == "tag" else corpus, [0, 1])


@pytest.mark.slow
@pytest.mark.parametrize("use", ["tag", "rollback"])
def test_a_tag_or_rollback_that_loses_to_gc_is_refused(corpus, at_next_commit, use):
    at_next_commit(before=lambda: collect(corpus))

    with pytest.raises(ExpiredError):
        rollmill.tag(corpus, "old", version=1) if use == "tag" else rollmill.rollback(corpus, 1)

    assert rollmill.log(corpus)["tags"] == {}
    assert_holds(corpus, range(2, 6))


@pytest.mark.slow
def test_deletes_and_appends_during_a_compaction_survive(corpus, at_next_commit):
    at_next_commit(before=lambda: (rollmill.delete(corpus, "seed = 3"), write_corpus(corpus, [6])))
    rollmill.optimize(corpus, **QUIET)
    assert_holds(corpus, [2, 4, 5, 6])


def change(edit):
    edit.set_steps(0, {"reward": 50})
    edit.relabel("demo/e4", instruction="new")
    edit.remove_steps(15, 17)


def assert_changed(url):
    assert_holds(url, [2, 3, 4, "5[2:5]"])
    corpus = rollmill.open(url)
    np.testing.assert_array_equal(corpus[0]["reward"], [50, 2, 2, 2, 2])
    assert corpus[2].instruction == "new"


@pytest.mark.slow
def test_edits_during_a_compaction_survive(corpus, at_next_commit):
    change(edit := rollmill.edit(corpus))
    at_next_commit(before=edit.commit)
    assert rollmill.optimize(corpus, **QUIET)["status"] == "done"
    assert_changed(corpus)


@pytest.mark.slow
def test_a_compaction_during_an_edit_does_not_fail_it(corpus):
    with rollmill.edit(corpus) as edit:
        change(edit)
        assert rollmill.optimize(corpus, **QUIET)["moved"] == 4
    assert_changed(corpus)


@pytest.mark.slow
def test_two_compactions_move_each_episode_once(corpus, at_next_commit):
    at_next_commit(before=lambda: rollmill.optimize(corpus, **QUIET))
    assert rollmill.optimize(corpus, **QUIET)["moved"] == 0
    assert_holds(corpus, range(2, 6))


@pytest.mark.slow
def test_a_compaction_whose_shards_gc_took_commits_nothing(corpus, at_next_commit):
    at_next_commit(before=lambda: collect(corpus))
    with pytest.raises(ExpiredError):
        rollmill.optimize(corpus, **QUIET)
    assert_holds(corpus, range(2, 6))


@pytest.mark.slow
def test_a_compaction_whose_plan_expires_plans_again(corpus, at_next_commit):
    at_next_commit(after=lambda: (rollmill.delete(corpus, "seed IN (2, 3)"), collect(corpus)))
    report = rollmill.optimize(corpus, compression="lz4", **QUIET)
    assert (report["status"], report["moved"]) == ("done", 2)
    assert_holds(corpus, [4, 5])
