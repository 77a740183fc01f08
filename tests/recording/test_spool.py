"""What becomes of spooled episodes through outages, damage and other recorders."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import shutil
import stat
import warnings
from pathlib import Path
from unittest import mock

import pytest
from gymnasium import spaces
from support.cli import committed, wait_until
from support.envs import Counter, Scripted, assert_paired, play
from support.proxy import Proxy
from support.s3 import KEY, SECRET

import rollmill
from rollmill.errors import ExpiredError, RecordingWarning, StorageError
from rollmill.operators.corpus.writing.upload import ShardUpload
from rollmill.operators.recording import uploader
from rollmill.operators.storage import Location, failures

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.errors.RecordingWarning")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLMILL_SPOOL", str(tmp_path / "spool"))
    monkeypatch.setattr(failures, "_first_contact_patience", [0.01])
    monkeypatch.setattr(uploader, "_FIRST_PAUSE_SECONDS", 0.05)
    return tmp_path / "spool"


def outage(owner=ShardUpload, method="run"):
    def no_answer(*_):
        raise StorageError("No answer.") from ConnectionError()

    return mock.patch.object(owner, method, no_answer)


def spool_one(env, seed):
    play(env, seed=seed)
    with pytest.raises(StorageError):
        env.flush()


def leave_spool(url, root, seeds, **options):
    """A spool with one batch for each seed."""
    with outage():
        env = rollmill.Recorder(Counter(), url, name="robot", commit_interval=99, **options)
        for seed in seeds:
            spool_one(env, seed)
        with pytest.raises(StorageError):
            env.close()
    return max(root.glob("*/*"))


def next_recorder(url, **options):
    """What it warns of."""
    with warnings.catch_warnings(record=True, action="always") as said:
        rollmill.Recorder(Counter(), url, **options).close()
    return "\n".join(str(each.message) for each in said if each.category is RecordingWarning)


def assert_holds(url, seeds):
    corpus = rollmill.open(url)
    assert [episode.seed for episode in corpus] == list(seeds)
    for episode in corpus:
        assert_paired(episode)
    assert rollmill.verify(url, workers=0, progress=False)["ok"]


def shards_in(url):
    return {file.name.split("/")[0] for file in (Location.parse(url) / "shards").files()}


def second_batch(spool):
    shard = sorted(spool.glob("shards/*"))[1]
    return {
        "steps": shard / "steps.parquet",
        "episodes": shard / "episodes.parquet",
        "rows": spool / "parcels/0000000002.parquet",
        "json": spool / "parcels/0000000002.json",
    }


def empty(file):
    file.write_bytes(b"")


def flip(file):
    data = bytearray(file.read_bytes())
    if file.suffix == ".json":  # So that it stays JSON.
        data = data.replace(b"float32", b"float64")
    else:
        data[10] ^= 1
    file.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "damage"),
    [
        ("steps", flip),
        ("steps", os.remove),
        ("episodes", empty),
        ("rows", empty),
        ("json", empty),
        ("json", flip),
        ("json", os.remove),
        ("rows", os.remove),
    ],
)
def test_a_damaged_batch_is_set_aside_and_can_be_restored(url, root, part, damage, caplog):
    spool = leave_spool(url, root, range(3))
    file = second_batch(spool)[part]
    sound = file.read_bytes()
    damage(file)

    said = next_recorder(url)

    assert_holds(url, [0, 2])
    (aside,) = root.glob("*/damaged/*")
    assert not spool.exists()
    assert not next_recorder(url)
    (aside / file.relative_to(spool)).write_bytes(sound)
    aside.rename(spool.parent / aside.name)
    next_recorder(url)
    assert_holds(url, [0, 2, 1])
    for told in (said, caplog.text):
        assert f"1 episode ({rollmill.open(url)[2].key!r}) of dataset 'robot' cannot be committed: {file}" in told
        assert str(aside) in told


def test_a_batch_that_cannot_even_name_its_shards_keeps_them(url, root):
    files = second_batch(leave_spool(url, root, range(3)))
    empty(files["json"])
    empty(files["rows"])

    assert "can no longer be listed" in next_recorder(url)

    assert_holds(url, [0, 2])
    assert len(list(root.glob("*/damaged/*/shards/*/steps.parquet"))) == 1


def test_a_live_recorder_goes_on_past_damage_and_keeps_its_verdicts(any_url, root):
    with rollmill.Recorder(Counter(), any_url, commit_interval=99) as env:
        play(env, seed=0)
        env.flush()
        with outage():
            env.discard()
            spool_one(env, 1)
            flip(next(root.glob("*/*/shards/*/steps.parquet")))
        with pytest.warns(RecordingWarning, match="set aside"):
            env.flush()
        play(env, seed=2)
    assert_holds(any_url, [2])


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_last_batch_without_its_json_is_told_of_unless_it_was_committed(url, root, tmp_path, is_committed):
    spool = leave_spool(url, root, [0])
    if is_committed:
        shutil.copytree(spool, tmp_path / "copy")
        next_recorder(url)
        shutil.copytree(tmp_path / "copy", spool)
    (spool / "parcels/0000000001.json").unlink()

    said = next_recorder(url)

    assert ("1 episode (" in said) == bool(list(root.glob("*/damaged/*/shards/*/steps.parquet"))) != is_committed
    assert len(rollmill.open(url)) == is_committed
    assert not spool.exists()


def rename_dataset(file):
    file.write_text(file.read_text().replace('"robot"', '"robou"'))


@pytest.mark.parametrize("damage", [empty, os.remove, rename_dataset])
def test_a_spool_that_lost_its_description_is_named_and_kept(url, root, damage):
    spool = leave_spool(url, root, [0])
    damage(spool / "dataset.json")
    assert f"left in {spool} cannot be committed" in next_recorder(url)
    assert list(spool.glob("shards/*/steps.parquet"))


def test_a_spool_that_the_dataset_refuses_is_kept_and_not_copied(url, root):
    spool = leave_spool(url, root, [0])
    with outage(), rollmill.Writer(url, name="robot") as writer:
        writer.add({"action": [[1.0, 2.0]]})

    assert "'action' has rows of shape" in next_recorder(url)

    assert len(shards_in(url)) == 1
    assert spool.exists()


@pytest.mark.slow
def test_a_spool_waits_for_its_own_endpoint_and_stores_no_secret(bucket, s3, root):
    url = f"{bucket}/corpus"
    with Proxy(s3) as other:
        spool = leave_spool(url, root, [0], storage_options=other.options)
        assert f"on 127.0.0.1:{other.port}, not on 127.0.0.1:{s3.port}" in next_recorder(url)
        assert committed(url) == 0
        stored = b"".join(file.read_bytes() for file in spool.rglob("*.json"))
        assert KEY.encode() not in stored
        assert SECRET.encode() not in stored

        next_recorder(url, storage_options={"client_kwargs": {"endpoint_url": f"http://127.0.0.1:{other.port}/"}})
    assert_holds(url, [0])


def test_an_endpoint_is_named_without_its_password():
    options = {"endpoint_url": "http://me:hunter2@LOCALHOST:9/s3/", "key": KEY, "secret": SECRET}
    assert Location.parse("s3://robots/corpus", options).endpoint == "localhost:9/s3"


@pytest.mark.slow
def test_a_spool_of_the_first_release_is_uploaded_with_a_word_on_its_endpoint(bucket, root):
    url = f"{bucket}/corpus"
    spool = leave_spool(url, root, range(2))
    (spool / "lock").unlink()
    for file in spool.rglob("*.json"):
        plain = json.loads(file.read_bytes())
        file.write_text(json.dumps({key: plain[key] for key in plain.keys() - {"endpoint", "host", "checksum"}}))

    assert "named no endpoint" in next_recorder(url)

    assert_holds(url, range(2))
    assert not spool.exists()


@contextlib.contextmanager
def another_nfs_client(lock_file):
    """Its locks on folders meet none of ours."""

    def flock(descriptor, operation):
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            lock_file(descriptor, operation)

    with mock.patch("fcntl.flock", flock), mock.patch("socket.gethostname", return_value="another"):
        yield


NO_LOCKS = mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks available"))


@pytest.mark.parametrize("lock_file", [fcntl.flock, NO_LOCKS], ids=["locks", "no locks"])
def test_another_machine_leaves_a_live_spool_alone(url, lock_file):
    with rollmill.Recorder(Counter(), url, commit_interval=99) as env:
        play(env, seed=0)
        with another_nfs_client(lock_file):
            assert not next_recorder(url)
        play(env, seed=1)
    assert_holds(url, range(2))


def test_another_machine_uploads_a_dead_recorders_spool(url, root):
    leave_spool(url, root, [0])
    with another_nfs_client(fcntl.flock):
        next_recorder(url)
    assert_holds(url, [0])


@pytest.mark.slow
@pytest.mark.parametrize("refused", ["/manifest/", "/steps.parquet"])
def test_failed_attempts_pile_up_no_copies(bucket, proxy, refused):
    url = f"{bucket}/corpus"
    with rollmill.Recorder(Counter(), url, commit_interval=99) as env:
        play(env, seed=0)
        env.flush()
        proxy.fail("503", "PUT", refused, times=10**6)
        spool_one(env, 1)
        for _ in range(4):
            with pytest.raises(StorageError):
                env.flush()
        proxy.fault = lambda request: None
    assert len(shards_in(url)) == 2
    assert_holds(url, range(2))


@pytest.mark.slow
def test_an_outage_longer_than_the_grace_of_gc_ends_by_itself(url, caplog):
    caplog.set_level(logging.INFO, "rollmill")
    with rollmill.Recorder(Counter(), url, commit_interval=99) as env:
        with outage(uploader, "_publish"):
            for seed in range(18):  # More than one commit takes.
                spool_one(env, seed)
            wait_until(lambda: "is retried" in caplog.text)
            assert rollmill.gc(url, older_than=0, force=True)["removed_files"]
        wait_until(lambda: "have resumed" in caplog.text)
        assert env.stats.committed == 18
    assert_holds(url, range(18))


def test_an_idle_recorder_uploads_a_left_over_spool_when_the_outage_ends(url, root, caplog):
    leave_spool(url, root, [0])
    caplog.set_level(logging.INFO, "rollmill")
    with contextlib.ExitStack() as later:
        with outage():
            later.enter_context(rollmill.Recorder(Counter(), url))
            wait_until(lambda: "go on waiting" in caplog.text)
        assert wait_until(lambda: committed(url)) == 1


def test_many_left_over_spools_are_opened_one_at_a_time(url, root):
    spool = leave_spool(url, root, [0])
    for number in range(30):
        shutil.copytree(spool, f"{spool}{number}")
    before = len(os.listdir("/dev/fd"))
    with outage(), rollmill.Recorder(Scripted(spaces.Discrete(9), int), url) as env:
        env.flush()
        assert len(os.listdir("/dev/fd")) < before + 15


def test_episodes_wait_while_the_disk_of_the_corpus_is_unmounted(url):
    with rollmill.Recorder(Counter(), url, commit_interval=99) as env:
        play(env, seed=0)
        env.flush()
        with outage():
            spool_one(env, 1)
            Path(url).rename(f"{url}-away")
            with pytest.raises(StorageError, match="no longer there"):
                env.flush()  # It waits for an attempt of the thread that began while the corpus was there.
        with pytest.raises(StorageError, match="no longer there"):  # The thread that retries says so once.
            wait_until(lambda: env.reset() and False)
        assert not Path(url).exists()
        Path(f"{url}-away").rename(url)
    assert_holds(url, range(2))


@contextlib.contextmanager
def unmounted(url):
    """Yields the bare mount point, which is hidden afterwards."""
    Path(url).rename(f"{url}-away")
    Path(url).mkdir()
    yield Path(url)
    shutil.rmtree(url)
    Path(f"{url}-away").rename(url)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_disk_that_is_unmounted_around_an_upload_costs_no_episode(url, monkeypatch, moment):
    monkeypatch.setattr(uploader.Uploader, "_deliver_until_done", lambda _: None)  # Only `flush` tries.
    run, bare = ShardUpload.run, []
    with rollmill.Recorder(Counter(), url, commit_interval=99) as env, contextlib.ExitStack() as away:

        def run_and_unmount(*arguments):
            if moment == "after":
                run(*arguments)
            bare.append(away.enter_context(unmounted(url)))
            return run(*arguments)

        play(env, seed=0)
        env.flush()
        monkeypatch.setattr(ShardUpload, "run", run_and_unmount)
        play(env, seed=1)
        with pytest.raises(StorageError, match="no longer there"):
            env.flush()
        monkeypatch.setattr(ShardUpload, "run", run)
        assert not [path for path in bare[0].rglob("*") if path.is_file()]
    assert_holds(url, range(2))


def test_a_writer_commits_nothing_that_went_to_a_bare_mount_point(url):
    episode = {"observation": [0.0, 1.0], "action": [1]}
    writer = rollmill.Writer(url)
    writer.add(episode)
    writer.flush()
    with unmounted(url):
        writer.add(episode)
        with pytest.raises(StorageError, match="no longer there"):
            writer.flush()
    with pytest.raises(ExpiredError, match="not mounted"):
        writer.close()
    assert [each["action"].tolist() for each in rollmill.open(url)] == [[1]]


@pytest.mark.slow
@pytest.mark.parametrize(("options", "slows"), [({}, True), ({"commit_interval": 2}, False)])
def test_a_recorder_slows_its_commits_only_at_the_default_interval(tmp_path, root, monkeypatch, options, slows):
    monkeypatch.setattr(uploader, "_QUICK_DELIVERIES", 0)
    monkeypatch.setattr("rollmill.operators.recording.session.parse_duration", lambda _: 0.01)
    monkeypatch.setattr(uploader, "_SLOW_SECONDS", 1000)
    url, delivered = tmp_path / "corpus", []
    deliver = uploader.Uploader._deliver_until_done

    def note(self):
        deliver(self)
        if root in self._spool.path.parents:  # Not an earlier test's last one.
            delivered.append(self)

    monkeypatch.setattr(uploader.Uploader, "_deliver_until_done", note)
    with rollmill.Recorder(Counter(), url, **options) as env:
        wait_until(lambda: delivered)
        play(env)
        play(env)
        if slows:
            wait_until(lambda: any(map(uploader.has_batches, root.glob("*/*"))))
            assert (committed(url), len(delivered)) == (0, 1)
        else:
            wait_until(lambda: committed(url))
    assert committed(url) == 2
