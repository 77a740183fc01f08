"""Exports that take a mix's names and sizes."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rollmill
from rollmill import Part
from rollmill.errors import UsageError

pytestmark = pytest.mark.slow


def add(url, name, number):
    rng, width = np.random.default_rng(number), {"arm": 3, "dual": 5}[name]
    columns = {"observation/q": rng.normal(size=(5, width)), "action": rng.normal(size=(4, width)).astype("f4")}
    columns["observation/top"] = np.full((5, 32, {"arm": 32, "dual": 64}[name], 3), 10 + number, np.uint8)
    if name == "dual":
        columns["observation/hand"] = rng.integers(0, 256, (5, 16, 16, 3), np.uint8)
    with rollmill.Writer(url, name=name, metadata={"fps": 10}) as writer:
        writer.add(columns | {"reward": np.ones(4), "info/other": np.arange(4)}, key=number, instruction=name)


@pytest.fixture
def mix(url):
    add(url, "arm", 0)
    add(url, "dual", 1)
    corpus = rollmill.open(url)
    columns = {"state": "observation/q", "actions": "action", "image/base": "observation/top"}
    parts = {
        "one": Part(corpus[:1], columns, relative={"actions": "state"}),
        "two": Part(corpus[1:], columns | {"image/wrist": "observation/hand"}),
    }
    return rollmill.mix(parts, 2, widths={"*": 6}, image_size=(16, 16), normalize="range")


def export(url, dest, format="lerobot", **options):
    return rollmill.export(url, dest, format=format, workers=0, progress=False, **options)


@pytest.mark.parametrize("format", ["lerobot", "rlds", "robomimic", "replay-buffer", "minari"])
def test_unlike_robots_become_one_export_with_their_own_values(url, mix, tmp_path, format):
    dest = tmp_path / {"minari": "robots-v0", "robomimic": "robots.hdf5"}.get(format, "robots")

    report = export(url, dest, format, mix=mix)

    assert "info/other" in report["left_out"]["columns"]
    assert report["filled"]["observation/image/wrist"] == "zeros in one"
    rollmill.convert(dest, tmp_path / "back", workers=0, progress=False)
    for stored, back in zip(rollmill.open(url), rollmill.open(tmp_path / "back"), strict=True):

        def column(ending, back=back):
            names = [name for name in back.keys() if name.replace("_", "/").endswith(ending)]  # noqa: SIM118
            (name,) = [name for name in names if ("present" in name) == ("present" in ending)]
            return back[name][:4]

        width, is_dual = stored["action"].shape[1], stored.dataset == "dual"
        assert_array_equal(back["action"], np.pad(stored["action"], [(0, 0), (0, 6 - width)]), strict=True)
        assert_array_equal(column("state")[:, :width], stored["observation/q"][:4])
        assert_array_equal(column("image/base")[0, :, 0, 0], [[10] * 16, [0] * 4 + [11] * 8 + [0] * 4][is_dual])
        assert_array_equal(column("image/wrist"), stored["observation/hand"][:4] if is_dual else 0)
        assert column("present/image/wrist").tolist() == [is_dual] * 4
        assert column("present/actions").sum(axis=1).tolist() == [width] * 4


def test_a_saved_mix_serves_later_episodes_and_groot(url, mix, tmp_path):
    mix.save(file := tmp_path / "mix.json")
    export(url, dest := tmp_path / "robots", "groot", mix=file)
    assert export(url, dest, "groot", mix=mix, update=True)["up_to_date"]
    add(url, "arm", 2)

    assert export(url, dest, "groot", mix=file, update=True)["episodes"] == 3

    features = json.loads((dest / "meta/info.json").read_text())["features"]
    assert (features["action"]["shape"], features["observation.state"]["shape"]) == ([6], [6])
    file.write_text(json.dumps(json.loads(file.read_text())).replace("[6]", "[7]"))
    assert not export(url, dest, "groot", mix=file, update=True)["up_to_date"]


def test_episodes_that_the_mix_does_not_cover_are_refused(url, mix, tmp_path):
    add(tmp_path / "other", "arm", 0)
    with pytest.raises(UsageError, match="has no part in"):
        export(tmp_path / "other", tmp_path / "robots", mix=mix)
    rollmill.rename(url, "arm", "leg")
    with pytest.raises(UsageError, match="No part of the mix has the dataset 'leg'"):
        export(url, tmp_path / "robots", mix=mix)
    assert export(url, tmp_path / "robots", mix=mix, where="dataset = 'dual'")["episodes"] == 1
