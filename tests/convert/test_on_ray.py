"""`convert` as users run it: the command, a private Ray, S3 on both sides."""

import contextlib
import zipfile

import numpy as np
import psutil
import pytest
import zarr
from support.cli import committed, run_json, start, wait_until
from support.converting import convert, curate, curation
from support.samples import SHARED

import rollmill

PUSHT = SHARED / "benchmarks/pusht.zarr.zip"
# Keeps the first job from finishing before it is killed.
GATE = """
import pathlib, time

def wait(episode):
    while episode.key == "demo_20" and pathlib.Path(__file__).with_name("closed").exists():
        time.sleep(0.05)
    return episode
"""


def test_a_killed_job_and_two_rivals_leave_each_episode_once(demos, tmp_path, bucket, minio, monkeypatch):
    source = minio.upload(demos(numbers=range(30), picture=64, steps=8), f"{bucket}/demos.hdf5")
    command = ("convert", source, f"{bucket}/corpus", "--task-size", "2MB", "--transform", "gate:wait")
    (tmp_path / "gate.py").write_text(GATE)
    (tmp_path / "closed").touch()
    monkeypatch.chdir(tmp_path)

    first = start(*command, "--workers", 2)
    wait_until(lambda: committed(f"{bucket}/corpus"))
    first.kill()
    first.wait()
    before = committed(f"{bucket}/corpus")
    (tmp_path / "closed").unlink()
    rivals = [start(*command, "--workers", 0) for _ in range(2)]

    assert 0 < before < 30
    assert [rival.communicate() and rival.returncode for rival in rivals] == [0, 0]
    rollmill.convert(tmp_path / "demos.hdf5", tmp_path / "clean", workers=0)
    assert rollmill.diff(f"{bucket}/corpus", tmp_path / "clean", workers=0)["equal"]
    assert run_json(*command)["already_there"] == 30


def largest_process(command):
    """Wait for a command, and return the most memory that it or any process below it used."""
    peak, root = 0, psutil.Process(command.pid)
    while command.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, *(process.memory_info().rss for process in (root, *root.children(recursive=True))))
        with contextlib.suppress(Exception):
            command.wait(0.2)
    return peak


@pytest.mark.parametrize("path", [PUSHT] * PUSHT.exists(), ids=["pusht"] * PUSHT.exists())
def test_gigabytes_convert_exactly_with_no_process_above_1_gb(path, s3, bucket):
    command = start("convert", s3.upload(path, f"{bucket}/pusht.zip"), f"{bucket}/corpus", "--workers", 2)

    assert largest_process(command) < 1e9
    assert command.returncode == 0, command.communicate()
    top = min(zipfile.ZipFile(path).namelist(), key=lambda name: (not name.endswith(".zgroup"), len(name)))
    source = zarr.open_group(zarr.storage.ZipStore(path, mode="r"), mode="r", path=top.removesuffix(".zgroup"))
    corpus, ends = rollmill.open(f"{bucket}/corpus"), source["meta/episode_ends"][:]
    assert len(corpus) == len(ends)
    assert rollmill.info(f"{bucket}/corpus")["shards"] > 2
    for name, array in source["data"].arrays():
        for first in range(0, len(ends), 10):
            stored = [
                episode["action" if name == "action" else f"observation/{name}"]
                for episode in corpus[first : first + 10]
            ]
            expected = array[ends[first - 1] if first else 0 : ends[first : first + 10][-1]]
            assert np.array_equal(np.concatenate(stored), expected)
            assert stored[0].dtype == expected.dtype


@pytest.mark.slow
def test_a_killed_overwrite_costs_no_episode_and_is_finished_by_the_same_command(demos, tmp_path, url, monkeypatch):
    source = demos(numbers=range(30))
    convert(source, url, name="d")
    expected = curate(url)
    command = ("convert", source, url, "--name=d", "--overwrite", "--task-size=1", "--transform=gate:wait")
    (tmp_path / "gate.py").write_text(GATE)
    (tmp_path / "closed").touch()
    monkeypatch.chdir(tmp_path)

    first = start(*command, "--workers", 2)
    wait_until(lambda: rollmill.info(url)["datasets"][0]["outdated"])
    first.kill()
    first.wait()
    left = rollmill.info(url)["datasets"][0]["outdated"]
    assert curation(url) == expected
    (tmp_path / "closed").unlink()

    report = run_json(*command, "--workers", 2)

    assert 0 < left == report["converted"] < 29
    assert (report["outdated"], curation(url)) == (0, expected)
