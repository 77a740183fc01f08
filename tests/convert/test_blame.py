"""An error names whoever made it: the source, the user's code, the store or rollmill."""

import errno
from unittest import mock

import h5py
import numpy as np
import pytest
import simplejpeg

import rollmill
from rollmill.errors import RollmillError


@pytest.fixture
def demos(tmp_path):
    rng = np.random.default_rng(0)
    with h5py.File(tmp_path / "lift.hdf5", "w") as file:
        for number in range(3):
            file[f"data/demo_{number}/actions"] = np.ones((4, 2))
            frames = rng.integers(0, 9, (4, 32, 32, 3), np.uint8)
            file.create_dataset(f"data/demo_{number}/obs/camera", data=frames, compression="gzip")
    return tmp_path / "lift.hdf5"


def failure(demos, **options):
    with pytest.raises(RollmillError) as caught:
        rollmill.convert(demos, demos.parent / "corpus", workers=0, progress=False, **options)
    assert caught.value.report["status"] == "failed"
    return caught.value


def look_at_the_camera(episode):
    return episode if episode["observation/camera"].any() else None


@pytest.mark.parametrize("transform", [None, look_at_the_camera])
def test_damage_is_the_sources_fault_even_if_a_transform_meets_it(demos, transform):
    with h5py.File(demos) as file:
        offset = file["data/demo_1/obs/camera"].id.get_chunk_info(0).byte_offset
    with demos.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(64))
    error = failure(demos, transform=transform)
    assert (error.code, "demo_1" in str(error), "Mend the source" in str(error)) == ("bad-source", True, True)


@pytest.mark.parametrize(
    "transform",
    [
        lambda episode: [[episode]],
        lambda episode: open("/no/such/calibration"),  # noqa: SIM115
        lambda episode: {**episode, "action": [object()] * 4},
        lambda episode: {**episode, "reward": np.ones(9)},
        lambda episode: episode.map("observation/camera", lambda frames: frames[:1]) or episode,
    ],
)
def test_a_transforms_mistake_is_the_users(demos, transform):
    error = failure(demos, transform=transform)
    assert error.code == "user-code"
    assert "source" not in str(error).replace(str(demos), "")
    assert "Traceback" in error.__notes__[0]
    skipping = rollmill.convert(demos, demos.parent / "other", transform=transform, on_error="skip", workers=0)
    assert (skipping["status"], skipping["failed"]) == ("partial", 3)


@pytest.mark.parametrize(
    ("raised", "code"),
    [(TypeError("a bug"), "unexpected"), (MemoryError(), "worker"), (OSError(errno.ENOSPC, "full"), "storage")],
)
def test_a_failure_in_storing_is_not_the_sources(demos, monkeypatch, raised, code):
    def encode(*arguments, **options):
        raise raised

    monkeypatch.setattr(simplejpeg, "encode_jpeg", encode)
    error = failure(demos, images="jpeg")
    assert error.code == code
    assert "Mend the source" not in str(error)
    assert "damaged" not in str(error)


@pytest.mark.slow
def test_running_out_of_memory_while_planning_is_not_the_sources_fault(demos, monkeypatch):
    monkeypatch.setattr(h5py, "File", mock.Mock(side_effect=MemoryError))
    with pytest.raises(RollmillError) as caught:
        rollmill.convert(demos, demos.parent / "corpus", workers=0, progress=False)
    assert caught.value.code == "worker"
