"""What a distant store costs is the number of requests in a row."""

import threading
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
from support.episodes import write_corpus

import rollmill
from rollmill.operators.containers.hdf5.file import Hdf5File
from rollmill.operators.corpus.shards import steps
from rollmill.operators.errors import MissingFileError
from rollmill.operators.storage import Location
from rollmill.operators.storage.stores import s3_reads


def answer_in_rounds(proxy, rounds):
    """The store answers a round's requests only once all of them have come, so none can have waited for another."""
    barriers = [threading.Barrier(size, timeout=20) for size in rounds]
    turns = iter([barrier for barrier in barriers for _ in range(barrier.parties)])
    proxy.requests.clear()

    def wait_for_the_round(request):
        try:
            next(turns).wait()
        except (StopIteration, threading.BrokenBarrierError):
            return 400, "OutOfTurn"

    proxy.fault = wait_for_the_round


@pytest.mark.slow
@pytest.mark.parametrize(("has_large_steps", "rounds"), [(False, [1, 1, 3, 2, 2]), (True, [1, 1, 3, 3, 2])])
def test_a_first_batch_is_five_round_trips_away(bucket, proxy, monkeypatch, has_large_steps, rounds):
    write_corpus(f"{bucket}/corpus", picture=96)
    if has_large_steps:
        monkeypatch.setattr(steps, "_READ_WHOLE_BYTES", 0)
    answer_in_rounds(proxy, rounds)
    batch = next(iter(rollmill.open(f"{bucket}/corpus").windows(2, columns=["observation/image", "action"]).stream(4)))

    assert batch["observation/image"].shape == (4, 2, 96, 96, 3)
    assert len(proxy.requests) == sum(rounds)


def test_planning_a_large_hdf5_file_takes_few_requests(tmp_path, s3, bucket, proxy, url):
    with h5py.File(path := tmp_path / "large.hdf5", "w") as file:
        for number in range(3):
            file[f"data/demo_{number}/actions"] = np.zeros((100, 14), "float32")
            file[f"data/demo_{number}/obs/camera"] = np.zeros((100, 180, 180, 3), np.uint8)

    rollmill.convert(s3.upload(path, f"{bucket}/large.hdf5"), url, workers=0, dry_run=True, progress=False)

    assert len(proxy.requests) <= 7
    assert proxy.downloaded < path.stat().st_size / 256


def test_the_leaves_of_an_hdf5_chunk_index_are_fetched_side_by_side(tmp_path, s3, bucket, proxy):
    with h5py.File(path := tmp_path / "chunked.hdf5", "w") as file:
        file.create_dataset("values", data=np.ones((300, 1024)), chunks=(1, 1024))
    requests = path.read_bytes().count(b"TREE\1\0") - 1  # The first two lie together.

    with Hdf5File(Location.parse(s3.upload(path, f"{bucket}/chunked.hdf5"))) as file:
        dataset = file.get("values")
        answer_in_rounds(proxy, [requests])
        assert dataset.id.get_num_chunks() == 300

    assert len(proxy.requests) == requests > 4


def test_an_s3_object_is_signed_for_once_and_again_when_that_is_refused(bucket, proxy, monkeypatch):
    (file := Location.parse(f"{bucket}/a file")).write(content := bytes(range(100)))
    through_client = Mock(wraps=s3_reads._through_client)
    monkeypatch.setattr(s3_reads, "_through_client", through_client)

    assert [file.read(start, start + 9) for start in (0, 50, 95, 100)] == [
        content[:9],
        content[50:59],
        content[95:],
        b"",
    ]
    for fault in ("503", "cut", "reset"):
        proxy.fail(fault, "GET", "file")
        assert file.read(10, 90) == content[10:90]
    assert (proxy.faults_fired, through_client.call_count) == (3, 1)

    proxy.fail((400, "ExpiredToken"), "GET", "file")
    assert (file.read(1, 3), file.read(2, 4), through_client.call_count) == (content[1:3], content[2:4], 2)
    proxy.fail((407, "ProxyAuthenticationRequired"), "GET", "file")
    assert (file.read(1, 3), through_client.call_count) == (content[1:3], 3)
    file.remove()
    with pytest.raises(MissingFileError):
        file.read(0, 9)
