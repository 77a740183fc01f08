"""The runtime's promises, with pieces whose fate is scripted. Work is defined inside tests, so it pickles by value."""

import itertools
import os
import signal
import sys
import time
from collections import Counter

import pytest
import ray
from support.clocks import time_limit_held_until
from support.episodes import write_corpus

import rollmill
from rollmill.errors import SourceError, WorkerError
from rollmill.operators.storage import failures
from rollmill.pipelines.runtime import Interrupted, RunOptions, Runtime, should_stop
from rollmill.pipelines.runtime.ray import room
from rollmill.pipelines.runtime.scheduling import schedule

on_ray = pytest.mark.usefixtures("shared_ray")
tasks_and_actors = pytest.mark.parametrize("actors", [False, True], ids=["tasks", "actors"])


class Job:
    def __init__(self):
        self.waiting, self.committed = [], []

    def receive(self, piece, result):
        self.waiting.append(result)
        return 1

    def commit(self):
        self.committed += self.waiting
        self.waiting = []

    def run(self, work, pieces, total, workers=2, time_limit=None, **options):
        with Runtime("test", RunOptions(workers=workers, time_limit=time_limit)) as runtime:
            runtime.run(work, pieces, self.receive, commit=self.commit, total=total, seconds=0, **options)
            return runtime.finish(runtime.usage())


@pytest.fixture
def job():
    return Job()


@pytest.fixture
def is_first_try(tmp_path):
    def is_first_try(piece):
        try:
            (tmp_path / str(piece)).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    return is_first_try


@on_ray
@tasks_and_actors
def test_work_in_flight_is_bounded(job, actors):
    ahead = []

    def pieces():
        for number in range(60):
            ahead.append(number + 1 - len(job.waiting + job.committed))
            yield number

    job.run(abs, pieces(), 60, actors=actors)

    assert sorted(job.committed) == list(range(60))
    assert max(ahead) == 4


@on_ray
@tasks_and_actors
def test_a_job_keeps_to_its_workers_on_a_ray_with_more_room(job, actors):
    def work(piece):
        started = time.time()
        time.sleep(0.2)
        return started, time.time()

    job.run(work, range(6), 6, workers=1, actors=actors)

    spans = sorted(job.committed)
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans))


@on_ray
@tasks_and_actors
def test_a_piece_whose_worker_dies_is_received_once(job, actors, is_first_try):
    def work(piece):
        if piece == 3 and is_first_try(piece):
            os.kill(os.getpid(), signal.SIGKILL)
        return piece

    report = job.run(work, range(12), 12, actors=actors)

    assert sorted(job.committed) == list(range(12))
    assert report["retries"] >= 1


@on_ray
def test_one_missed_answer_after_a_long_pause_is_no_lost_head_but_many_are(job, monkeypatch):
    def head_misses(count):
        answers = itertools.chain([ray.nodes()] * 2, [None] * count, itertools.repeat(ray.nodes()))
        monkeypatch.setattr(room.ClusterRoom, "_ask_head", lambda self: next(answers))

    monkeypatch.setattr(room, "_SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr(room, "HEAD_PATIENCE_SECONDS", 0)  # Any pause of the driver is long.
    head_misses(1)
    job.run(abs, range(40), 40)
    assert sorted(job.committed) == list(range(40))

    head_misses(1000)
    with pytest.raises(WorkerError, match="head node has not answered"):
        job.run(abs, range(40), 40)


@on_ray
def test_a_piece_that_always_kills_its_worker_fails_the_job_and_the_rest_is_kept(job, tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_ATTEMPTS", 2)

    def work(piece):
        if piece < 7:
            return piece
        while not (tmp_path / "the rest is in").exists():
            time.sleep(0.05)
        os._exit(1)

    def receive(piece, result):
        job.waiting.append(result)
        if len(job.waiting + job.committed) == 7:
            (tmp_path / "the rest is in").touch()
        return 1

    job.receive = receive

    with pytest.raises(WorkerError, match="for 7 died 2 times"):
        job.run(work, range(8), 8)

    assert sorted(job.committed) == list(range(7))


@on_ray
def test_idle_actors_that_died_with_a_node_are_not_held_against_the_piece(job, tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_ATTEMPTS", 2)
    busy, idle, struck = tmp_path / "busy", tmp_path / "idle", tmp_path / "struck"

    def work(piece):
        if piece == "quick":
            while not busy.exists():
                time.sleep(0.02)
            return os.getpid()
        if not struck.exists():
            busy.touch()
            while not (idle.exists() and idle.read_text()):
                time.sleep(0.02)
            struck.touch()
            os.kill(int(idle.read_text()), signal.SIGKILL)
            os._exit(1)
        return 0

    job.receive = lambda piece, result: idle.write_text(str(result)) and 1

    assert job.run(work, ["quick", "doomed"], 2, actors=True)["retries"] >= 1
    assert idle.read_text() == "0"


@on_ray
def test_an_error_of_the_work_arrives_as_itself_and_is_not_retried(job, is_first_try):
    def work(piece):
        raise SourceError("first try" if is_first_try(piece) else "tried again")

    with pytest.raises(SourceError, match="first try"):
        job.run(work, [0], 1)


@on_ray
@tasks_and_actors
def test_a_straggler_does_not_hold_up_the_job(job, actors, is_first_try, monkeypatch):
    monkeypatch.setattr(schedule, "LEAST_STRAGGLER_SECONDS", 1)

    def work(piece):
        if piece == 2 and is_first_try(piece):
            time.sleep(3600)
        return piece

    report = job.run(work, range(30), 30, actors=actors)

    assert Counter(job.committed) == Counter(range(30))
    assert report["retries"] >= 1


@on_ray
@tasks_and_actors
def test_resources_that_this_machine_lacks_are_reported_at_once(job, actors):
    with pytest.raises(WorkerError, match="needs 1 CPU and 64 GPU, which no node can supply"):
        job.run(abs, [1], 1, actors=actors, resources={"num_gpus": 64})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_commits_what_is_finished(job, number):
    def work(piece):
        if piece == 4:
            os.kill(os.getpid(), number)
        return piece

    before = signal.getsignal(number)
    with pytest.raises(Interrupted) as caught:
        job.run(work, range(100), 100, workers=0)

    assert job.committed == [0, 1, 2, 3, 4]
    assert caught.value.report["status"] == "interrupted"
    assert signal.getsignal(number) == before


@on_ray
@pytest.mark.parametrize("workers", [0, 2])
def test_the_time_limit_reaches_running_work(job, workers, tmp_path):
    def work(piece):
        (tmp_path / "begun").touch()
        while not should_stop():
            time.sleep(0.01)
        return piece

    with time_limit_held_until((tmp_path / "begun").exists):
        job.run(work, range(100), 100, workers, time_limit=0.5)

    assert 1 <= len(job.committed) <= 4


def test_no_ray_is_started_once_the_time_is_up(job):
    assert job.run(abs, [1], 1, workers=2, time_limit=0)["workers"] == 0
    assert job.committed == []


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "350000 100000"}, 4),
        ({"cpu.max": "max 100000"}, 96),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 96),
    ],
)
def test_a_container_uses_its_quota_of_the_hosts_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96), raising=False)
    monkeypatch.setattr(room, "_CGROUP", tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    assert room.local_cores() == cores


def test_progress_is_plain_lines_without_a_terminal(job, capsys):
    job.run(abs, range(1200), 1200, workers=0)

    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith("test: 1,200/1,200 episodes, ")
    assert err.endswith("/s, 0.0 s left\n")


def test_progress_is_a_bar_on_a_terminal(job, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    with open(terminal, "w", encoding="utf-8") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        job.run(abs, range(3), 3, workers=0)
        shown = b""
        while b"3/3" not in shown:
            shown += os.read(screen, 2**16)
    os.close(screen)

    assert "━" in shown.decode(errors="ignore")


@on_ray
def test_a_source_with_many_files_is_searched_in_tasks_with_the_same_result(tmp_path, capsys):
    source = tmp_path / "source"
    for number in (3, 70, 140):
        write_corpus(source / f"{number}-robot", range(2), f"robot-{number}")
    for number in range(150):
        (source / f"{number}-notes.txt").write_text("notes")
    (source / "99-broken.hdf5").touch()
    (source / "149-again").symlink_to(source / "3-robot")

    report = rollmill.convert(source, tmp_path / "corpus", on_error="skip", dry_run=True)

    assert "3/3 groups of files searched" in capsys.readouterr().err
    assert [dataset["name"].partition("/")[0] for dataset in report["datasets"]] == ["3-robot", "70-robot", "140-robot"]
    assert (report["workers"], report["ignored_files"], len(report["unreadable"])) == (2, 150, 1)


def test_throttling_is_ridden_out_from_the_first_request_on(bucket, proxy, monkeypatch):
    monkeypatch.setattr(failures, "_first_contact_patience", [0])
    proxy.fail("503", "GET", "", times=4)

    assert len(write_corpus(f"{bucket}/corpus")) == 4
    assert proxy.faults_fired == 4


@on_ray
def test_a_worker_that_starts_during_an_outage_waits_for_the_store(bucket, proxy):
    write_corpus(f"{bucket}/corpus")
    asked_at = []

    def outage(request):
        if "/shards/" in request.path:
            asked_at.append(time.monotonic())
        if not asked_at:
            return None
        is_over = len(asked_at) > 4 and time.monotonic() > asked_at[0] + failures.FIRST_CONTACT_PATIENCE_SECONDS + 1
        return None if is_over else "reset"

    proxy.fault = outage

    assert rollmill.verify(f"{bucket}/corpus", workers=1)["ok"]
    assert 3 < proxy.faults_fired < 150  # Without backing off, there would be thousands.


@pytest.mark.slow
def test_progress_counts_the_episodes_that_collect_tried_first(url, capsys, monkeypatch):
    monkeypatch.setattr("rollmill.pipelines.collect.backlog._FIRST_SECONDS", 0.001)
    monkeypatch.setattr("rollmill.pipelines.runtime.runtime.is_connected", lambda: False)
    monkeypatch.setattr("rollmill.pipelines.runtime.runtime.local_cores", lambda: 2)

    rollmill.collect("CartPole-v1", url, 100)

    assert "collect: 100/100 episodes" in capsys.readouterr().err
