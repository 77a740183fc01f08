"""Wrong clocks, copied files and full disks."""

import errno
import os
import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
from support.clocks import DAY, age, machine_clock, writer_clock
from support.episodes import ids, make_episode, write_corpus

import rollmill
from rollmill.errors import ExpiredError, StorageError
from rollmill.operators.storage import Location

YEARS = 3650


def added_at(url):
    return [time.timestamp() for time in rollmill.open(url).episodes["added_at"].to_pylist()]


def is_whole(url):
    return rollmill.verify(url, workers=0, progress=False)["ok"]


def snapshot_file(url, version):
    return Path(url, f"manifest/{version:010d}.json")


def kept_by_a_capacity(url, episodes):
    with rollmill.edit(url) as edit:
        edit.set_capacity(episodes=episodes)
    return ids(rollmill.open(url))


@pytest.mark.parametrize(("wrong", "days"), [(0, YEARS), (0, -YEARS), (1, 0.1), (2, YEARS), (2, -30)])
def test_a_writers_wrong_clock_dates_nothing(url, wrong, days):
    for number in range(3):
        with writer_clock(days * (number == wrong)):
            write_corpus(url, [number])

    assert added_at(url) == sorted(added_at(url)) == pytest.approx([time.time()] * 3, abs=120)
    times = [commit["time"] for commit in rollmill.log(url)["commits"]]
    assert times == sorted(times, reverse=True)
    assert times[-1] > time.strftime("%Y-%m-%d", time.gmtime(time.time() - 2 * DAY))


@pytest.mark.slow
def test_a_bucket_dates_commits_by_its_own_clock(bucket):
    with writer_clock(YEARS):
        write_corpus(bucket, [0])
    assert added_at(bucket) == pytest.approx([time.time()], abs=120)


@pytest.mark.slow
@pytest.mark.parametrize("days", [0.5, YEARS])
def test_the_next_commit_mends_the_dates_of_a_machine_that_was_fast(url, days):
    write_corpus(url, [0])
    (first,) = added_at(url)
    with machine_clock(url, days):
        write_corpus(url, [1], name="other")
        write_corpus(url, [2])
    poisoned = rollmill.open(url).version

    write_corpus(url, [3])

    assert added_at(url)[0] == first
    assert added_at(url) == pytest.approx([time.time()] * 4, abs=120)
    assert rollmill.log(url)["commits"][0]["summary"]["redated"] == 2
    assert kept_by_a_capacity(url, 2) == ["demo/e2", "demo/e3"]
    rollmill.rollback(url, poisoned)
    write_corpus(url, [4])
    assert kept_by_a_capacity(url, 2) == ["demo/e2", "demo/e4"]


def test_a_corpus_that_began_on_a_fast_machine_recovers(url):
    with machine_clock(url, YEARS):
        write_corpus(url, [0])
    write_corpus(url, [1])
    assert added_at(url) == sorted(added_at(url)) == pytest.approx([time.time()] * 2, abs=120)


@pytest.mark.parametrize("days", [-30, -20_000])
def test_a_machine_that_is_slow_changes_no_earlier_date(url, days):
    write_corpus(url, [0])
    before = added_at(url)
    for number in (1, 2):
        with machine_clock(url, days):
            write_corpus(url, [number])

    assert added_at(url)[:1] == before
    assert kept_by_a_capacity(url, 1) == ["demo/e2"]


@pytest.mark.parametrize("days", [-20_000, -40, -10, 3, YEARS])
@pytest.mark.parametrize("version", [0, 2, 3])
def test_one_misdated_snapshot_does_not_shorten_the_grace(url, version, days):
    write_corpus(url, [0])
    age(url, 30)
    rollmill.delete(url, "true")
    write_corpus(url, [1])
    os.utime(snapshot_file(url, version), (time.time() + days * DAY,) * 2)

    rollmill.gc(url)

    assert len(rollmill.open(url, 1)[0]["action"]) == 5


@pytest.mark.slow
def test_several_misdated_snapshots_do_not_shorten_the_grace(url):
    write_corpus(url, [0])
    age(url, 30)
    write_corpus(url, [1])
    rollmill.delete(url, "true")
    write_corpus(url, [2])
    for version in (2, 3, 4):
        os.utime(snapshot_file(url, version), (time.time() - 20 * DAY,) * 2)

    rollmill.gc(url)

    assert is_whole(f"{url}@2")


@pytest.mark.slow
def test_reading_a_buckets_clock_costs_a_commit_no_request(bucket, proxy):
    write_corpus(bucket, [0])
    counts = []
    for days in (0, 1):  # The second is too long after the commit before for that to vouch for the clock.
        proxy.requests.clear()
        with writer_clock(days):
            rollmill.tag(bucket, f"day{days}")
        counts.append(len(proxy.requests))
    assert counts[0] == counts[1]
    assert rollmill.log(bucket)["commits"][0]["time"] < time.strftime("%Y-%m-%dT%H:%M", time.gmtime(time.time() + 120))


def test_a_mistake_on_a_machine_without_a_clock_has_its_grace(url):
    with machine_clock(url, -30):
        write_corpus(url, [0])
    with machine_clock(url, -20_000):
        rollmill.delete(url, "true")
    assert rollmill.gc(url)["removed_files"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("days", [-20_000, YEARS])
def test_one_misdated_commit_does_not_keep_garbage_for_good(url, days):
    write_corpus(url, [0])
    with machine_clock(url, days):
        write_corpus(url, [1])
    rollmill.delete(url, "true")
    age(url, 8)

    rollmill.gc(url)

    assert list(Path(url, "shards").iterdir()) == []


@pytest.mark.slow
def test_gc_on_a_fast_machine_does_not_condemn_later_writers(url):
    write_corpus(url, [0])
    write_corpus(url, [1])
    with machine_clock(url, YEARS):
        assert rollmill.gc(url)["removed_files"]
    write_corpus(url, [2])

    with rollmill.Writer(url, name="demo") as writer:
        assert rollmill.gc(url, older_than=0, force=True)["removed_files"]
        time.sleep(0.02)
        writer.add(make_episode(3), key="e3")

    assert len(rollmill.open(url)) == 4


@pytest.mark.slow
@pytest.mark.parametrize("late", [["000000000[34].json"], ["000000000[34].json", "*.parquet"]])
def test_gc_leaves_a_corpus_alone_while_it_is_being_copied(url, tmp_path, late):
    source = tmp_path / "source"
    for number in range(2):
        write_corpus(source, [number], picture=16)
    rollmill.gc(source, older_than=0, force=True)
    shutil.copytree(source, url)
    write_corpus(source, [2], picture=16)
    age(source, 30)
    age(url, 30)
    shutil.copytree(source, url, ignore=shutil.ignore_patterns(*late), dirs_exist_ok=True)
    before = set(Path(url).rglob("*"))

    assert "being copied" in rollmill.gc(url)["warnings"][0]

    assert set(Path(url).rglob("*")) == before
    shutil.copytree(source, url, dirs_exist_ok=True)
    assert rollmill.gc(url)["removed_files"]
    assert is_whole(url)


@pytest.fixture
def fill_disk(url, tmp_path, monkeypatch):
    """From the call on, the corpus cannot grow beyond the size that it then has."""

    def used():
        return sum(path.lstat().st_size for path in Path(url).rglob("*") if path.is_file())

    def fill(*, holds_tmpdir=True):
        size, sync = used(), os.fsync
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        if holds_tmpdir:
            monkeypatch.setattr(tempfile, "tempdir", url)

        def checked(descriptor):
            if used() > size:
                raise OSError(errno.ENOSPC, "No space left on device")
            sync(descriptor)

        monkeypatch.setattr(os, "fsync", checked)

    return fill


@pytest.mark.slow
def test_gc_frees_a_full_disk_again_and_again_and_commits_first(url, fill_disk, monkeypatch):
    for number in range(2):
        write_corpus(url, [number], picture=128)
        rollmill.delete(url, "true")
        fill_disk()
        with pytest.raises(StorageError, match="no space"):
            rollmill.tag(url, "full")

        report = rollmill.gc(url, older_than=0, force=True)

        assert (report["status"], list(Path(url, "shards").iterdir())) == ("done", [])
        with pytest.raises(ExpiredError):
            rollmill.open(url, report["version"] - 2)
        monkeypatch.undo()


@pytest.mark.slow
@pytest.mark.parametrize("is_tagged_meanwhile", [False, True])
def test_without_a_reserve_gc_borrows_room_from_another_disk(
    url, tmp_path, fill_disk, monkeypatch, is_tagged_meanwhile
):
    write_corpus(url, [0], picture=128)
    rollmill.delete(url, "true")
    Path(url, ".reserve").unlink()
    fill_disk(holds_tmpdir=False)
    create = Location.create

    def after_a_tag(location, data):
        if is_tagged_meanwhile and any(path.is_symlink() for path in Path(url).rglob("*")):
            with mock.patch.object(Location, "create", create), mock.patch("os.fsync"):
                assert is_whole(f"{url}@1")
                rollmill.tag(url, "keep", version=1)
            monkeypatch.undo()
            patch.stop()
        return create(location, data)

    patch = mock.patch.object(Location, "create", after_a_tag)
    patch.start()
    try:
        assert rollmill.gc(url, older_than=0, force=True)["status"] == "done"
    finally:
        patch.stop()

    assert not [path for path in Path(url).rglob("*") if path.is_symlink()]
    assert not list(tmp_path.glob("rollmill-*"))
    if is_tagged_meanwhile:
        assert is_whole(f"{url}@keep")
    else:
        assert list(Path(url, "shards").iterdir()) == []


@pytest.mark.slow
def test_without_a_reserve_gc_uses_what_it_gave_up_before_or_deletes_nothing(url, fill_disk, monkeypatch):
    write_corpus(url, [0], picture=128)
    rollmill.delete(url, "true")
    Path(url, ".reserve").unlink()
    fill_disk()
    with pytest.raises(StorageError, match="Free about"):
        rollmill.gc(url, older_than=0, force=True)
    assert is_whole(f"{url}@1")

    monkeypatch.undo()
    assert rollmill.gc(url, older_than=0, force=True, time_limit=1e-9)["status"] == "stopped"
    Path(url, ".reserve").unlink()
    fill_disk()
    rollmill.gc(url, older_than=0, force=True)
    assert list(Path(url, "shards").iterdir()) == []
