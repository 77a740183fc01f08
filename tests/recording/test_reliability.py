import errno
import os
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from support.cli import committed, wait_until
from support.envs import FOLDER, Counter, Scripted, assert_paired, play

import rollmill
from rollmill.errors import CorpusError, RecordingWarning, StorageError
from rollmill.operators.capture import spill
from rollmill.operators.corpus.writing.shard_writer import ShardWriter
from rollmill.operators.recording import encoder, session
from rollmill.operators.storage import failures

SCRIPT = """
import atexit, sys, time, rollmill
from support.envs import Counter, play
env = rollmill.Recorder(Counter(5), sys.argv[1], commit_interval=float(sys.argv[2]))
atexit.register(play, env, 1)  # As if to park a robot.
for seed in range(3):
    play(env, seed=seed)
play(env, 2, seed=3)
time.sleep(float(sys.argv[3]))
"""


@pytest.fixture(autouse=True)
def spool(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLMILL_SPOOL", str(tmp_path / "spool"))
    monkeypatch.setattr(failures, "_first_contact_patience", [0.1])
    return tmp_path / "spool"


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_episodes_are_committed_at_exit_without_close(bucket, spool):
    by_name = os.environ | {"AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, bucket + "/c", "99", "0"], cwd=FOLDER, env=by_name, capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")
    assert [episode.complete for episode in rollmill.open(bucket + "/c")] == [True, True, True, False]
    assert not files_in(spool)


@pytest.mark.slow
def test_finished_episodes_survive_kill_9(url, spool):
    with subprocess.Popen([sys.executable, "-c", SCRIPT, url, "0.2", "600"], cwd=FOLDER) as process:
        try:
            wait_until(lambda: committed(url) == 3)
        finally:
            process.kill()
    with rollmill.Recorder(Counter(5), url) as env:
        play(env, seed=4)
    assert [episode.seed for episode in rollmill.open(url)] == [0, 1, 2, 4]
    assert not files_in(spool)


@pytest.mark.filterwarnings("ignore::rollmill.errors.RecordingWarning")
def test_an_outage_does_not_stall_and_uploads_resume_by_themselves(bucket, proxy):
    with rollmill.Recorder(Counter(), bucket + "/c", commit_interval=0) as env:
        proxy.fault = lambda request: "503"
        play(env, seed=0)
        wait_until(lambda: env._news)
        with pytest.warns(RecordingWarning, match="Recording goes on"):
            play(env, seed=1)
        assert env.stats.committed == 0
        proxy.fault = lambda request: None
        wait_until(lambda: env.stats.committed == 2)


def test_the_next_recorder_uploads_what_was_left(bucket, proxy, spool):
    proxy.fault = lambda request: "503"
    with pytest.warns(RecordingWarning, match="starts all the same"):
        env = rollmill.Recorder(Counter(), bucket + "/c", name="first")
    play(env, seed=0)
    env.mark_success()
    with pytest.raises(StorageError, match=f"kept in {spool}"):
        env.close()
    proxy.fault = lambda request: None
    with pytest.warns(RecordingWarning, match="1 episode that an earlier recorder left"):
        rollmill.Recorder(Counter(), bucket + "/c", name="second").close()
    (episode,) = rollmill.open(bucket + "/c")
    assert (episode.dataset, episode.success) == ("first", True)
    assert_paired(episode)
    assert not files_in(spool)


def test_a_parcel_that_was_committed_but_not_removed_adds_nothing(url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(session.Spool, "remove", lambda *_: None)
        with rollmill.Recorder(Counter(), url) as env:
            play(env)
    version = rollmill.open(url).version
    rollmill.Recorder(Counter(), url).close()
    assert (len(rollmill.open(url)), rollmill.open(url).version) == (1, version)


@pytest.mark.slow
def test_recorders_at_once_leave_each_others_spool_alone(url):
    recorders = [rollmill.Recorder(Counter(), url, commit_interval=0) for _ in range(3)]
    for seed in range(9):
        play(recorders[seed % 3], seed=seed)
    for recorder in recorders:
        recorder.close()
    assert sorted(episode.seed for episode in rollmill.open(url)) == list(range(9))


def test_a_wrong_destination_is_refused_at_once(tmp_path, bucket):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(CorpusError, match="holds other files"):
        rollmill.Recorder(Counter(), tmp_path)
    with pytest.raises(StorageError, match="bucket does not exist"):
        rollmill.Recorder(Counter(), "s3://no-such-bucket/c")


def test_a_full_disk_is_raised_with_what_it_cost(url, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with rollmill.Recorder(Counter(), url) as env:
        with monkeypatch.context() as patch:
            patch.setattr(ShardWriter, "_episodes_table", no_space)
            play(env, seed=0)
            with pytest.raises(StorageError, match=r"no space left.*1 episode could not be recorded"):
                env.flush()
        play(env, seed=1)
    assert [episode.seed for episode in rollmill.open(url)] == [1]


def camera(length):
    frame = np.zeros((64, 64, 3), np.uint8)

    def observe(t):
        frame[0, 0] = t % 256
        return frame

    return Scripted(spaces.Box(0, 255, frame.shape, np.uint8), observe, length, lambda t: {"joints": np.full(500, t)})


@pytest.fixture
def small_queue(monkeypatch):
    monkeypatch.setattr(encoder, "QUEUE_BYTES", 2**20)
    for module in (encoder, session):
        monkeypatch.setattr(module, "BLOCK_BYTES", 2**18)


@pytest.mark.slow
def test_step_waits_for_a_slow_encoder_and_drops_nothing(url, small_queue, monkeypatch):
    gate, encode = threading.Event(), spill.encode
    monkeypatch.setattr(spill, "encode", lambda *arguments: gate.wait() and encode(*arguments))
    with rollmill.Recorder(inner := camera(300), url) as env:
        reached, has_room = [], env._session._encoder._has_room
        wait = has_room.wait

        def wait_and_let_it_work(seconds):
            reached.append(inner.t)
            gate.set()
            return wait(seconds)

        monkeypatch.setattr(has_room, "wait", wait_and_let_it_work)
        try:
            with pytest.warns(RecordingWarning, match="fallen behind"):
                play(env)
        finally:
            gate.set()
    assert reached[0] < 120
    assert env.stats.waits
    assert env.stats.waited_seconds > 0
    assert rollmill.open(url)[0]["observation"][:, 0, 0, 0].tolist() == [t % 256 for t in range(301)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::rollmill.errors.RecordingWarning")
def test_a_long_episode_takes_no_more_memory_than_a_short_one(url, small_queue):
    def peak(length):
        with rollmill.Recorder(camera(length + 1), url) as env:
            tracemalloc.start()
            play(env, length)
            env._session._encoder.flush()
            return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    short, long = peak(800)[0], peak(3200)[0]
    # The queue's 1 MiB may be full in only one of them. The long one's joints take 13 MB, and its frames 39 MB.
    assert long < short + 2 * 2**20
    np.testing.assert_array_equal(rollmill.open(url)[1]["info/joints"][:, 7], np.arange(3201))
