"""What reading a source in place costs, and that it survives a faulty store."""

import itertools
import random

import h5py
import numpy as np
import pytest
from support.cli import wait_until
from support.sources import aloha, assert_same_episodes, convert, d4rl, minari, replay_buffer, rlds, robomimic

import rollmill
from rollmill.operators.sources.robomimic import RobomimicSource
from rollmill.operators.storage import Location, range_file


def noise(seed, rows, height, width):
    return np.random.default_rng(seed).integers(0, 256, (rows, height, width, 3), np.uint8)


def zipped_buffer(folder):
    sample = replay_buffer.write_replay_buffer(folder, lengths=[20] * 8, picture=(64, 64))
    sample.path = replay_buffer.zip_folder(sample.path, folder / "push.zarr.zip")
    return sample


def interleaved_cameras(folder):
    """As a recorder that appends to each camera at every step leaves them."""
    sample = aloha.write_aloha(folder, steps=8, picture=(160, 160), cameras=())
    for file, episode in zip(
        sorted(sample.path.glob("*.hdf5"), key=lambda f: len(f.name)), sample.episodes, strict=True
    ):
        with h5py.File(file, "a") as root:
            for row, camera in itertools.product(range(8), "abc"):
                pictures = episode.setdefault(f"observation/images/{camera}", noise(ord(camera), 8, 160, 160))
                chunks = (1, *pictures.shape[1:])
                root.require_dataset(f"observations/images/{camera}", pictures.shape, "u1", chunks=chunks)[row] = (
                    pictures[row]
                )
    return sample


SHUFFLED = random.Random(0).sample(range(12), 12)
WRITERS = {
    "robomimic in no order": lambda folder: robomimic.write_robomimic(folder, SHUFFLED, 15, (64, 64), compression=None),
    "minari hdf5": lambda folder: minari.write_minari(folder, jpeg=False, episodes=12, steps=80),
    "minari arrow": lambda folder: minari.write_minari(folder, "arrow", jpeg=False, episodes=12, steps=80),
    "replay buffer": zipped_buffer,
    "aloha": interleaved_cameras,
    "d4rl": lambda folder: d4rl.write_d4rl(folder, lengths=[2000] * 20, width=11),
    "rlds": lambda folder: rlds.write_rlds(folder, [("train", 12), ("val", 4)], steps=10, picture=(96, 96)),
}


def size_of(path):
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


@pytest.mark.parametrize("name", WRITERS)
def test_a_conversion_in_many_tasks_fetches_at_most_half_again_the_size(
    name, tmp_path, s3, bucket, proxy, url, monkeypatch
):
    for module in (robomimic, minari, replay_buffer):
        monkeypatch.setattr(module, "frames", noise)
    monkeypatch.setattr("rollmill.operators.sources.aloha.WINDOW_BYTES", 0)  # As if the files were large.
    sample = WRITERS[name](tmp_path)
    size = size_of(sample.path)

    corpus, _ = convert(s3.upload(sample.path, f"{bucket}/source"), url, task_size=size // 4)

    assert_same_episodes(corpus, sample.episodes, sample.lossy)
    assert size / 2 < proxy.downloaded <= 1.5 * size


def test_the_next_demo_is_requested_before_a_large_one_is_done(tmp_path, s3, bucket, proxy):
    with h5py.File(path := tmp_path / "large.hdf5", "w") as file:
        for number in range(3):
            file[f"data/demo_{number}/actions"] = np.zeros((20, 7))
            file[f"data/demo_{number}/obs/camera"] = np.full((20, 480, 640, 3), number, np.uint8)
    location = Location.parse(s3.upload(path, f"{bucket}/large.hdf5"))

    with RobomimicSource(location) as source:
        source.expected = list(source.plan().entries)
        camera = source.read(source.expected[0]).columns["observation/camera"]
        size = camera.read(0, len(camera)).nbytes
        wait_until(lambda: proxy.downloaded >= 1.1 * size)

    assert proxy.downloaded < 1.2 * size


@pytest.mark.parametrize("made_first", [0, 12])
def test_equal_demos_are_sized_alike_wherever_their_headers_lie(tmp_path, made_first):
    with h5py.File(path := tmp_path / "even.hdf5", "w") as file:
        for number in range(made_first):
            file.create_group(f"data/demo_{number}")
        for number in range(12):
            file[f"data/demo_{number}/actions"] = np.zeros((100, 14), "float32")
            file[f"data/demo_{number}/obs/camera"] = np.zeros((100, 64, 64, 3), np.uint8)

    with RobomimicSource(Location.parse(path)) as source:
        sizes = np.array([entry.size for entry in source.plan().entries]) / (100 * 64 * 64 * 3)

    assert 0.9 < sizes.min() <= sizes.max() < 1.1


def test_planning_reads_no_frames_and_does_not_open_each_demo(tmp_path, s3, bucket, proxy, url):
    sample = robomimic.write_robomimic(tmp_path, range(200), compression=None)

    report = rollmill.convert(s3.upload(sample.path, f"{bucket}/can.hdf5"), url, workers=0, dry_run=True)

    assert report["found"] == 200
    assert len(proxy.requests) < 100
    assert proxy.downloaded < size_of(sample.path) / 20


def test_passing_faults_of_the_store_change_nothing(tmp_path, s3, bucket, proxy, url):
    sample = robomimic.write_robomimic(tmp_path, steps=30)
    faults = itertools.chain([None] * 3, itertools.cycle([None, "503", None, "cut", None, "reset"]))
    proxy.fault = lambda request: next(faults) if request.method == "GET" and proxy.faults_fired < 6 else None

    corpus, _ = convert(s3.upload(sample.path, f"{bucket}/can.hdf5"), url)

    assert proxy.faults_fired >= 6
    assert_same_episodes(corpus, sample.episodes)


def test_a_prefetching_file_gives_the_files_bytes_whatever_was_announced(s3, bucket, monkeypatch):
    for name, size in {"_KEPT_BYTES": 30_000, "_LARGEST_REQUEST": 6000}.items():
        monkeypatch.setattr(range_file, name, size)
    rng = random.Random(0)
    (location := Location.parse(f"{bucket}/file")).write(content := rng.randbytes(100_000))

    with range_file.RangeFile(location, location.info()) as file:
        for _ in range(40):
            file.prefetch((start, start + rng.randrange(9000)) for start in rng.sample(range(101_000), 2))
            start, size = file.seek(rng.randrange(101_000)), rng.choice([0, 1, 5000, 35_000])
            assert file.read(size) == content[start : start + size]
