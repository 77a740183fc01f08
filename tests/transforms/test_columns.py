"""Choosing, renaming and editing columns."""

import tracemalloc

import numpy as np
import pytest
from support import cli
from support.episodes import make_episode, write_corpus

import rollmill
from rollmill.errors import ConflictError, SourceError, UsageError
from rollmill.operators.model.columns import LazyColumn
from rollmill.operators.model.episode import EpisodeData
from rollmill.operators.model.schema import ColumnType
from rollmill.operators.options.transforms import TransformOptions
from rollmill.operators.transforms import Changes, Transforms

RNG = np.random.default_rng(0)
FRAMES = RNG.integers(0, 256, (3, 32, 48, 3), np.uint8)


def codecs(receipt):
    return {column["name"]: column["codec"] for column in rollmill.info(receipt["corpus"])["datasets"][0]["columns"]}


def test_the_receipt_says_what_was_kept_dropped_and_renamed(converted):
    episode = make_episode(1, picture=16) | {"info": {"success": np.ones(5, bool)}}
    options = {"keep": ["observation", "action", "rew*"], "drop": "*/image", "rename": "observation=observation/arm"}
    corpus, receipt = converted(episode, cast="reward=float32", **options)
    assert set(corpus[0].keys()) == {"observation/arm/state", "action", "reward"}
    assert (corpus[0].success, corpus[0].complete) == (True, True)
    fates = {name: tuple(fate.values()) for name, fate in receipt["fields"].items()}
    assert fates["action"] == ("kept", "action", "")
    assert fates["observation/state"] == ("renamed", "observation/arm/state", "")
    assert fates["observation/image"] == ("dropped", None, "--drop */image")
    assert fates["terminated"] == ("dropped", None, "not in --keep")
    assert fates["reward"] == ("transformed", "reward", "cast from float64 to float32")
    assert receipt["warnings"] == []


def test_a_pattern_that_matches_nothing_is_reported_in_a_dry_run_too(tmp_path, url):
    write_corpus(tmp_path / "source")
    report = rollmill.convert(tmp_path / "source", url, drop="rewad", resize=8, rename="x=y", dry_run=True, workers=0)
    drop, resize, rename = report["datasets"][0]["warnings"]
    assert "--drop pattern 'rewad' matches no column" in drop
    assert "Did you mean 'reward'?" in drop
    assert resize.startswith("--resize matches no column")
    assert "--rename pattern 'x'" in rename


def test_crop_flip_and_channel_order_move_the_right_pixels(converted):
    episode = {"a": FRAMES, "b": FRAMES.transpose(0, 3, 1, 2), "c": FRAMES, "d": FRAMES.transpose(0, 3, 1, 2)}
    corpus, _ = converted(
        episode,
        crop=["16x20", "c=4x6+1+2"],
        flip={"a": "vertical", "b": "horizontal", "d": "both"},
        channels={"a": "bgr:rgb", "b": "chw:hwc,bgr:rgb", "c": "hwc:chw"},
    )
    centre = FRAMES[:, 8:24, 14:34]
    np.testing.assert_array_equal(corpus[0]["a"], centre[:, ::-1, :, ::-1])
    np.testing.assert_array_equal(corpus[0]["b"], centre[:, :, ::-1, ::-1])
    np.testing.assert_array_equal(corpus[0]["c"], FRAMES[:, 1:5, 2:8].transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(corpus[0]["d"], centre[:, ::-1, ::-1].transpose(0, 3, 1, 2))


@pytest.mark.parametrize("size", [(16, 24), (21, 17), (5, 7)])
def test_a_smaller_pixel_is_the_mean_of_the_area_it_covers(converted, size):
    corpus, _ = converted({"image": FRAMES}, resize=size)
    fine = FRAMES.repeat(size[0], 1).repeat(size[1], 2)
    expected = fine.reshape(3, size[0], 32, size[1], 48, 3).mean(axis=(2, 4))
    np.testing.assert_allclose(corpus[0]["image"], expected, atol=0.501)


def test_enlarging_is_linear(converted):
    ramp = np.broadcast_to(8 * np.arange(16, dtype=np.uint8), (1, 16, 16))
    corpus, _ = converted({"image": ramp}, resize=32)
    assert corpus[0]["image"][0, 0].tolist() == [0, *range(2, 120, 4), 120]


@pytest.mark.slow
def test_depth_and_masks_are_never_blended(converted):
    stripes = np.broadcast_to(np.arange(48) % 2 * 200, (3, 32, 48))
    episode = {"seg": stripes.astype("u1"), "range": stripes.astype("u2"), "z": stripes.astype("f4")[..., None]}
    corpus, receipt = converted(episode | {"grey": episode["seg"]}, resize="20x21", rename="seg=ids")
    for name in ("ids", "range", "z"):
        assert np.unique(corpus[0][name]).tolist() == [0, 200]
    assert len(np.unique(corpus[0]["grey"])) > 2
    assert receipt["fields"]["z"]["why"] == "resized to 20x21 by nearest neighbour"


@pytest.mark.slow
def test_columns_that_no_transform_touches_stay_encoded(converted):
    episode = {"a": FRAMES, "b": FRAMES, "c": FRAMES}
    plain, _ = converted(episode, source_images="jpeg")
    options = {"resize": ["32x48", "b=16x16"], "channels": "c=bgr:rgb", "rename": "a=front", "subsample": 2}
    corpus, receipt = converted(episode, source_images="jpeg", **options)
    assert codecs(receipt) == {"front": "jpeg:90", "b": "zstd:3", "c": "jpeg:90"}
    np.testing.assert_array_equal(corpus[0]["front"], plain[0]["a"][::2])
    np.testing.assert_array_equal(corpus[0]["c"], plain[0]["c"][::2, ..., ::-1])
    assert "decoded from jpeg" in receipt["fields"]["b"]["why"]


@pytest.mark.slow
def test_float_pictures_become_bytes_and_other_columns_stay(converted):
    episode = {"image": FRAMES.astype("f4"), "depth": FRAMES[..., 0] / 7, "action": np.full(3, 0.5)}
    for source, cast in ((episode, "uint8"), (episode | {"image": episode["image"] / 255}, "uint8:255")):
        corpus, _ = converted(source, cast=cast)
        np.testing.assert_array_equal(corpus[0]["image"], FRAMES, strict=True)
        assert corpus[0]["depth"].dtype == corpus[0]["action"].dtype == np.float64


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (256, "uint8"),
        (-1, "uint64"),
        (255.6, "uint8:round"),
        (0.5, "uint8"),
        (np.nan, "int32:round"),
        (2.0**63, "int64"),
        (1e6, "float16"),
        (2**24 + 1, "float32"),
        (2, "bool"),
    ],
)
def test_a_cast_that_would_lose_a_value_is_refused(converted, value, dtype):
    with pytest.raises(SourceError, match=r"episode e0: 'x', rows 0 to 1: the value .* cannot be cast"):
        converted({"x": np.array([0, value])}, cast={"x": dtype})


def test_gaps_and_rows_of_varying_shape_survive_a_cast(converted):
    episode = {"gaps": [1.0, None, 3.0], "ragged": [np.ones(1), None, np.ones(2)]}
    corpus, _ = converted(episode, cast=["gaps=int8", "ragged=int8"], subsample=1)
    assert (corpus[0]["gaps"].tolist(), corpus[0]["gaps"].dtype) == ([1, None, 3], np.int8)
    assert [row if row is None else (row.dtype, len(row)) for row in corpus[0]["ragged"]] == [
        ("i1", 1),
        None,
        ("i1", 2),
    ]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"resize": "big"}, UsageError, "HEIGHTxWIDTH"),
        ({"flip": "up"}, UsageError, "vertical"),
        ({"cast": "object"}, UsageError, "float32"),
        ({"channels": "bgr"}, UsageError, "bgr:rgb"),
        ({"rename": "action"}, UsageError, "OLD=NEW"),
        ({"subsample": 0}, UsageError, "from 1 up"),
        ({"crop": 17}, SourceError, "does not fit in 'observation/image', which is 16 high"),
        ({"resize": "action=8"}, SourceError, r"'action' is float32\[2\]"),
        ({"rename": "reward=action"}, SourceError, "two columns would be called 'action'"),
        ({"keep": "nothing"}, SourceError, "leave none of its columns"),
    ],
)
def test_a_wrong_option_says_what_was_expected(converted, options, error, message):
    with pytest.raises(error, match=message):
        converted(make_episode(0, picture=16), **options)


def test_a_second_run_must_mean_the_same_transforms(converted):
    spaces = {"observation_space": "all", "action_space": "two"}
    _, receipt = converted(make_episode(0, picture=32), source_metadata=spaces, resize=16)
    source, url = receipt["source"].partition("#")[0], receipt["corpus"]
    assert rollmill.convert(source, url, resize=(16, 16), workers=0)["already_there"] == 1
    with pytest.raises(ConflictError, match=r"16x16.*now.*20x20"):
        rollmill.convert(source, url, resize=20, workers=0)
    assert rollmill.open(url).datasets["demo"].metadata == {"source_observation_space": "all", "action_space": "two"}


@pytest.mark.slow
def test_each_source_may_have_its_own_transforms(tmp_path, url):
    for name in "ab":
        write_corpus(tmp_path / name, [0], name, picture=32)
    rollmill.convert([tmp_path / "a", {"path": tmp_path / "b", "resize": 20}], url, resize=16, workers=0)
    assert [episode["observation/image"].shape[1] for episode in rollmill.open(url)] == [16, 20]


def test_memory_does_not_grow_with_the_episode():
    column = LazyColumn(ColumnType("float32", (512, 512, 3)), 200, lambda a, b: np.ones((b - a, 512, 512, 3), "f4"))
    transforms = Transforms.parse(TransformOptions(crop=64, cast="uint8", resize=16, subsample=2))
    tracemalloc.start()
    try:
        (episode,) = transforms.apply(EpisodeData("long", {"image": column}, 200), Changes())
        small = episode.columns["image"]
        assert small.read(0, 100).sum() == 100 * 16 * 16 * 3
        assert tracemalloc.get_traced_memory()[1] < 40e6  # Of 630 MB.
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_the_command_line_has_the_same_transforms(tmp_path, url):
    write_corpus(tmp_path / "source", picture=32)
    (tmp_path / "mine.py").write_text("def odd(episode):\n    return episode if episode.seed % 2 else None\n")
    flags = ["--resize", "16x24", "--drop", "truncated", "--shift-actions", "-1", "--transform", "mine:odd"]
    printed = cli.run("convert", "source", url, *flags, "--workers", "0", cwd=tmp_path).stdout
    assert "2 converted + 0 already there + 2 filtered" in printed
    assert "resized to 16x24" in printed
    assert rollmill.open(url)[0]["observation/image"].shape == (5, 16, 24, 3)
    printed = cli.run("verify", url, "--against-sources", "--transform", "mine:odd", cwd=tmp_path).stdout
    assert "2 episodes compared" in printed
