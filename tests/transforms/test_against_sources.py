import sys

import h5py
import numpy as np
import pytest
from support.episodes import make_episode, write_corpus
from support.samples import SAMPLES

import rollmill
from rollmill.errors import UsageError


@pytest.fixture
def demos(tmp_path):
    with h5py.File(tmp_path / "demos#1.hdf5", "w") as file:
        for number in range(3):
            episode = make_episode(number, picture=32)
            file[f"data/demo_{number}/actions"] = episode["action"]
            file[f"data/demo_{number}/obs/image"] = episode["observation"]["image"][:-1]
    return tmp_path / "demos#1.hdf5"


def verify(url, **options):
    return rollmill.verify(url, against_sources=True, workers=0, **options)


@pytest.mark.parametrize("name", sorted({s.about["format"]: name for name, s in SAMPLES.items()}.values()))
def test_a_sample_of_each_format_equals_its_source(name, url):
    rollmill.convert(SAMPLES[name].path, url, workers=0)
    report = verify(url)
    assert (report["problems"], report["sources"]["compared"]) == ([], SAMPLES[name].about["episodes"])


@pytest.mark.slow
def test_the_stored_transforms_are_applied_again_and_every_episode_is_accounted_for(demos, url):
    rollmill.convert(demos, url, resize=16, subsample=2, rename="observation/image=observation/top", limit=2, workers=0)
    rollmill.delete(url, where="id LIKE '%demo_0'")
    write_corpus(url, name="recorded")
    report = verify(url)
    sources = report["sources"]
    assert (report["ok"], sources["compared"], sources["left_out"], sources["not_converted"]) == (True, 1, 1, 1)
    assert sources["without_source"] == ["recorded"]


def test_one_changed_value_and_a_missing_episode_are_found(demos, url):
    rollmill.convert(demos, url, workers=0)
    with h5py.File(demos, "r+") as file:
        file["data/demo_1/obs/image"][3, 0, 0, 0] ^= 1
        del file["data/demo_2"]
    report = verify(url)
    missing, changed = (problem["message"] for problem in report["problems"])
    assert (report["status"], report["sources"]["differing"]) == ("fault", 2)
    assert "demo_2' is no longer in its source" in missing
    assert "demo_1' differ: observation/image: first differs in row 3. The source has changed" in changed
    demos.unlink()
    assert "no longer there" in verify(url)["problems"][0]["message"]


@pytest.mark.parametrize("images", ["jpeg", "video"])
def test_lossy_frames_pass_within_the_tolerance_and_a_wrong_frame_does_not(demos, url, images):
    rollmill.convert(demos, url, images=images, workers=0)
    report = verify(url)
    assert report["ok"]
    assert 25 < report["sources"]["datasets"][0]["lowest_psnr"]["observation/image"] < 60
    with h5py.File(demos, "r+") as file:
        file["data/demo_0/obs/image"][2] = file["data/demo_0/obs/image"][1]
    (problem,) = verify(url)["problems"]
    assert "row 2 has a PSNR of" in problem["message"]


def test_noise_passes_where_it_is_exactly_what_the_codec_makes_of_it(converted):
    _, receipt = converted({"image": np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), "u1")}, images="jpeg")
    report = verify(receipt["corpus"])
    assert report["ok"]
    assert report["sources"]["datasets"][0]["lowest_psnr"]["image"] < 20


def test_code_that_a_corpus_names_runs_only_when_the_user_names_it_too(demos, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "doubling.py").write_text("def double(episode):\n    episode['action'] *= 2\n    return episode\n")
    rollmill.convert(demos, url, transform="doubling:double", workers=0)
    del sys.modules["doubling"]
    with pytest.raises(UsageError, match=r"'doubling:double'.*give it again with --transform"):
        verify(url)
    assert "doubling" not in sys.modules
    assert verify(url, transform="doubling:double")["ok"]


def test_an_edited_episode_is_noted_and_is_no_fault(demos, url):
    rollmill.convert(demos, url, workers=0)
    with rollmill.edit(url) as edit:
        edit.set_steps(0, {"action": np.zeros(2, "f4")})
    report = verify(url)
    assert (report["ok"], report["sources"]["compared"]) == (True, 2)
    assert report["sources"]["datasets"][0]["edited_keys"] == ["demo_0"]
