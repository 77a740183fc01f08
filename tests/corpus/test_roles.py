"""A column's role: the default from its name, and what stating one changes."""

import json

import gymnasium as gym
import numpy as np
import pytest
from typer.testing import CliRunner

import rollmill
from rollmill.cli.app import app
from rollmill.errors import ConflictError, UsageError

RANGE = "observation/range"
GREY = np.random.default_rng(0).choice(np.array([10, 250], np.uint8), (3, 32, 32))
RGB = np.stack([GREY] * 3, axis=-1)


def write(url, columns, name="lab", key=None, **options):
    with rollmill.Writer(url, name, **options) as writer:
        writer.add({**columns, "action": np.zeros((3, 1))}, key=key)
    return rollmill.open(url)


def exact(corpus, name, values=GREY):
    return [np.array_equal(episode[name], values) for episode in corpus]


def stated(url):
    return next(iter(rollmill.open(url).datasets.values())).metadata.get("column_roles")


@pytest.mark.parametrize(
    ("name", "values", "is_colour"),
    [
        ("depth_camera/color", RGB, True),
        ("DepthSensor/rgb/image_raw", RGB, True),
        ("wrist_depth_cam_rgb", RGB, True),
        ("depth_camera/color", GREY, False),
        ("depth_camera/image", RGB, False),
        ("depth_camera/colorized", RGB, False),
        ("depth_camera/aligned_depth_to_color", RGB, False),
        ("depth_camera/color_mask", RGB, False),
        ("depth/rgb", RGB, False),
        ("segmentation_camera/rgb", RGB, False),
    ],
)
def test_the_name_gives_the_default(tmp_path, name, values, is_colour):
    name = f"observation/{name}"
    corpus = write(tmp_path / "c", {name: values}, images="jpeg:20")

    assert exact(corpus, name, values) == [not is_colour]
    assert (corpus.windows(2, channels_first=True)[0][name].max() <= 1) == is_colour


def test_stated_roles_win_over_names_and_outlast_their_writer(tmp_path):
    url, columns = tmp_path / "c", {RANGE: GREY, "observation/ids": GREY, "observation/label_printer": GREY}
    write(url, columns, images="jpeg:20", roles={RANGE: "depth", "*printer": "color"})
    corpus = write(url, columns, images="jpeg:20", roles="observation/ids=mask")

    assert stated(url) == {RANGE: "depth", "*printer": "colour", "observation/ids": "mask"}
    assert [exact(corpus, name) for name in columns] == [[True, True], [False, True], [False, False]]
    sample = corpus.windows(2, channels_first=True)[0]
    assert sample[RANGE].max() == 250
    assert sample["observation/label_printer"].max() <= 1


def test_an_unknown_role_is_refused_before_a_corpus_is_made(tmp_path):
    with pytest.raises(UsageError, match=r"colour, depth or mask.*'infrared'"):
        rollmill.Writer(tmp_path / "c", roles={RANGE: "infrared"})
    assert not (tmp_path / "c").exists()


@pytest.mark.slow
def test_optimize_and_training_go_by_each_datasets_roles(tmp_path):
    url = tmp_path / "c"
    write(url, {RANGE: GREY}, "stated")
    write(url, {RANGE: GREY}, "unstated")
    rollmill.Writer(url, "stated", roles={RANGE: "depth"}).close()

    assert rollmill.optimize(url, images="jpeg:20", dry_run=True, workers=0)["planned"]["shards"] == 1
    rollmill.optimize(url, images="jpeg:20", workers=0)

    assert exact(rollmill.open(url), RANGE) == [True, False]
    with pytest.raises(UsageError, match="in dataset 'stated', but not in 'unstated'"):
        rollmill.open(url).windows(2, channels_first=True)


@pytest.mark.parametrize("pattern", [RANGE, "observation", "*/range"])
@pytest.mark.parametrize(("old", "new", "name"), [(RANGE, "info/far", "info/far"), ("observation", "o", "o/range")])
def test_a_role_follows_a_copy_and_a_rename(tmp_path, pattern, old, new, name):
    write(tmp_path / "a", {RANGE: GREY}, roles={pattern: "mask"})

    rollmill.convert(tmp_path / "a", tmp_path / "b", rename={old: new}, resize="16x16", images="jpeg:20", workers=0)

    copy = rollmill.open(tmp_path / "b")
    assert np.unique(copy[0][name]).tolist() == [10, 250]
    assert copy.windows(2, columns=name, channels_first=True)[0][name].max() == 250
    assert rollmill.verify(tmp_path / "b", against_sources=True, workers=0)["status"] == "done"


@pytest.mark.slow
def test_convert_remembers_a_role_and_warns_of_a_slip(tmp_path):
    source, url = tmp_path / "a", tmp_path / "b"
    write(source, {RANGE: GREY})
    flags = ["--images", "jpeg:20", "--role", f"{RANGE}=depth", "--role", "rnage=mask", "--workers", "0", "--json"]

    result = CliRunner().invoke(app, ["convert", str(source), str(url), *flags])
    write(source, {RANGE: GREY})
    rollmill.convert(source, url, images="jpeg:20", workers=0)

    assert "The --role pattern 'rnage' matches no column." in json.loads(result.stdout)["datasets"][0]["warnings"]
    assert exact(rollmill.open(url), RANGE) == [True, True]


def test_a_role_cannot_change_midway_where_it_decides_values(tmp_path):
    write(tmp_path / "a", {RANGE: GREY})
    rollmill.convert(tmp_path / "a", tmp_path / "b", resize="16x16", workers=0)

    with pytest.raises(ConflictError, match="roles"):
        rollmill.convert(tmp_path / "a", tmp_path / "b", resize="16x16", roles={RANGE: "depth"}, workers=0)


@pytest.mark.slow
@pytest.mark.parametrize("was_taken_for_depth", [False, True])
def test_a_second_run_edits_a_depth_cameras_colour_as_the_first_did(tmp_path, was_taken_for_depth):
    source, url, name = tmp_path / "a", tmp_path / "b", "observation/depth_camera/color"
    write(source, {name: RGB})
    with pytest.MonkeyPatch.context() as patch:
        if was_taken_for_depth:  # As by an earlier version, which recorded no role.
            patch.setattr("rollmill.operators.model.roles._role_by_name", lambda name, type: "depth")
            patch.setattr("rollmill.operators.model.roles.Roles.as_metadata", lambda self: {})
        rollmill.convert(source, url, resize="16x16", workers=0)
    write(source, {name: RGB})

    rollmill.convert(source, url, resize="16x16", workers=0)

    first, second = (episode[name] for episode in rollmill.open(url))
    assert np.array_equal(first, second)
    assert (len(np.unique(second)) == 2) == was_taken_for_depth


class Rangefinder(gym.Env):
    observation_space = gym.spaces.Dict({"range": gym.spaces.Box(0, 255, GREY.shape[1:], np.uint8)})
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"range": GREY[0]}, {}

    def step(self, action):
        return {"range": GREY[1]}, 0.0, True, False, {}


@pytest.mark.slow
def test_collect_and_the_recorder_take_roles(tmp_path):
    for episodes, roles in ((1, {RANGE: "depth"}), (2, None)):
        rollmill.collect(Rangefinder, tmp_path / "a", episodes, name="d", images="jpeg:20", roles=roles, workers=0)
        with rollmill.Recorder(Rangefinder(), tmp_path / "b", images="jpeg:20", roles=roles) as env:
            env.reset()
            env.step(0)

    for url in (tmp_path / "a", tmp_path / "b"):
        assert exact(rollmill.open(url), RANGE, GREY[:2]) == [True, True]
        assert stated(url) == {RANGE: "depth"}


@pytest.mark.slow
def test_lint_and_display_heed_a_role(tmp_path):
    holes = GREY.astype(np.float32)
    holes[:, 0] = np.nan
    pages, rules = [], []
    for url, name, roles in (("a", RANGE, None), ("b", RANGE, {RANGE: "depth"}), ("c", "observation/depth", None)):
        corpus = write(tmp_path / url, {name: holes}, key="e", roles=roles)
        pages.append(corpus[0]._repr_html_().replace(name, ""))
        rules.append({finding["rule"] for finding in rollmill.lint(tmp_path / url, workers=0)["findings"]})

    assert pages[0] != pages[1] == pages[2]
    assert ["non-finite" in found for found in rules] == [True, False, False]


def test_an_export_heeds_roles(tmp_path):
    columns = {RANGE: GREY.astype(np.uint16)[..., None], "observation/ids": RGB, "observation/front": RGB}
    write(tmp_path / "c", columns, roles={RANGE: "depth", "observation/ids": "mask"})

    rollmill.export(tmp_path / "c", tmp_path / "out", format="lerobot", fps=10, images="video", workers=0)

    features = json.loads((tmp_path / "out/meta/info.json").read_text())["features"]
    assert features["observation.range"]["info"]["is_depth_map"]
    assert (features["observation.ids"]["dtype"], features["observation.front"]["dtype"]) == ("image", "video")
