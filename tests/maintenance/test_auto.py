"""`--auto`, in a corpus and in a plain Zarr store."""

import json
import time
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr

import rollmill
from rollmill.operators.corpus.shards.candidates import Verdict
from rollmill.operators.errors import UsageError
from rollmill.operators.training.gathering import gatherer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Numcodecs codecs are not")]
HERE = {"workers": 0, "progress": False}


def fading(rows):
    """Noise that brightens with time, which only differences compress."""
    return (
        np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
        + np.arange(rows, dtype="u1")[:, None, None, None]
    )


def write(url, columns, **options):
    with rollmill.Writer(url, name="arm", **options) as writer:
        writer.add(columns)


def format_version(url):
    return json.loads(max((url / "manifest").iterdir()).read_text())["format_version"]


def test_size_makes_breakout_three_times_smaller_and_the_next_night_does_nothing(tmp_path):
    pytest.importorskip("ale_py")
    from benchmarks.auto import breakout

    columns = next(breakout(1))
    write(tmp_path, columns)
    report = rollmill.optimize(tmp_path, auto="size", **HERE)
    assert report["before"]["bytes"] >= 3 * report["after"]["bytes"]
    assert format_version(tmp_path) == 1
    np.testing.assert_array_equal(rollmill.open(tmp_path)[0]["observation"], columns["observation"])
    again = rollmill.optimize(tmp_path, auto="size", **HERE)
    assert (again["version"], again["measured"]) == (report["version"], [])
    write(tmp_path, columns)
    assert "layout" not in rollmill.optimize(tmp_path, dry_run=True, **HERE)["planned"]["reasons"]


def test_parquet_gets_an_encoding_and_jpeg_is_left_alone(tmp_path):
    action = np.arange(0, 6000, 3)[:, None] + [0, 1]
    write(tmp_path, {"observation": np.zeros((2001, 16, 16, 3), "u1"), "action": action}, images="jpeg")
    dry = rollmill.optimize(tmp_path, auto="size", dry_run=True, **HERE)
    (column,) = dry["measured"]
    assert all(each["bytes"] and each["windows_per_second"] for each in column["candidates"])
    assert "auto" not in rollmill.info(tmp_path)["layout"]
    assert rollmill.optimize(tmp_path, auto="size", **HERE)["layout"] == {"auto": ["action=parquet:delta (size)"]}
    steps = pq.read_table(max((tmp_path / "shards").iterdir()) / "steps.parquet")
    assert steps["action"].to_pylist()[:-1] == action.tolist()


@pytest.mark.parametrize("rows", [1, 4])
def test_differences_need_format_2_and_stock_zarr_reads_them(tmp_path, rows):
    frames = fading(70)
    write(tmp_path, {"observation": frames, "action": np.zeros(69)})
    assert "--compression observation=delta" in rollmill.optimize(tmp_path, auto="size", **HERE)["warnings"][0]
    assert format_version(tmp_path) == 1
    report = rollmill.optimize(tmp_path, compression="delta", chunks={"observation": rows}, **HERE)
    assert (format_version(tmp_path), report["moved"]) == (2, 1)
    stock = zarr.open_group(max((tmp_path / "shards").iterdir()) / "arrays.zarr", mode="r")["observation"]
    np.testing.assert_array_equal(stock[:70], frames)


def test_the_options_that_a_warning_names_take_a_column_out_of_the_picture_codec_that_was_chosen(tmp_path):
    depth = np.random.default_rng(0).integers(0, 3, (64, 40, 40)).cumsum(0) + np.arange(1600).reshape(40, 40)
    write(tmp_path, {"observation/depth": depth.astype("u2")})
    first = rollmill.optimize(tmp_path, auto="size", **HERE)
    words = first["warnings"][0].partition("optimize once with ")[2].split()
    options = {flag.removeprefix("--"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    assert options.keys() == {"compression", "chunks", "images"}

    report = rollmill.optimize(tmp_path, **options, **HERE)
    assert (report["moved"], report["warnings"]) == (1, [])
    assert (max((tmp_path / "shards").iterdir()) / "arrays.zarr").exists()
    np.testing.assert_array_equal(rollmill.open(tmp_path)[0]["observation/depth"], depth)


def test_balanced_gives_small_chunks_to_wide_states_that_cannot_stay_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(gatherer, "DECODED_BYTES", 1000)
    states = np.random.default_rng(0).normal(size=(501, 111)).astype("f4")
    write(tmp_path, {"observation": states, "action": np.arange(500)})
    column, *_ = rollmill.optimize(tmp_path, auto="balanced", **HERE)["measured"]
    assert column["candidates"][column["chosen"]]["chunk"][0] <= 32
    batch = rollmill.open(tmp_path).transitions()[np.array([400, 7, 7, 33])]
    np.testing.assert_array_equal(batch["observation"], states[[400, 7, 7, 33]])


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"zarr_format": 3}, {"shards": (64, 16, 16, 3)}])
def test_rechunk_chooses_once_and_stock_zarr_reads_the_same(tmp_path, layout):
    source, frames = tmp_path / "a.zarr", fading(150)
    if layout != {"zarr_format": 2}:  # Format 3 takes no differences of pictures.
        frames = frames[::10].repeat(10, axis=0)
    zarr.create_array(source, data=frames, chunks=(1, 16, 16, 3), **layout)
    (array,) = rollmill.rechunk(source, auto="size", **HERE)["arrays"]
    assert array["before"]["bytes"] > 3 * array["after"]["bytes"]
    np.testing.assert_array_equal(zarr.open_array(source)[:], frames)
    assert rollmill.rechunk(source, auto="size", **HERE)["rewritten"] == 0
    rollmill.rechunk(source, chunks=(3, 5), **HERE)
    np.testing.assert_array_equal(zarr.open_array(source)[:], frames)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_stock_zarr_can_go_on_writing_to_what_rechunk_chose(tmp_path, zarr_format):
    walks = np.random.default_rng(0).integers(0, 3, (64, 20, 20)).cumsum(0) + 1000 * np.arange(400).reshape(20, 20)
    arrays = {"times": walks.ravel().cumsum(), "states": walks.reshape(64, 400), "depth": walks.transpose(0, 2, 1)}
    root = zarr.open_group(tmp_path / "a.zarr", zarr_format=zarr_format)
    for name, values in (arrays | {"empty": np.zeros((0, 5))}).items():
        root.create_array(name, data=values, chunks=(16, *values.shape[1:]) if values.ndim > 1 else (4096,))
    rollmill.rechunk(tmp_path / "a.zarr", auto="size", **HERE)

    assert zarr.open_array(tmp_path / "a.zarr/times").filters
    for name, values in arrays.items():
        array = zarr.open_array(tmp_path / "a.zarr" / name)
        array.append(values)
        array.append(values[:7])
        np.testing.assert_array_equal(array[:], np.concatenate([values, values, values[:7]]), name)


def grainy(rows):
    """Each line is a random walk, which only a picture codec compresses."""
    return (128 + np.random.default_rng(0).integers(-1, 2, (rows, 64, 64, 3)).cumsum(2)).astype("u1")


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"zarr_format": 3}, {"shards": (8, 64, 64, 3)}])
def test_rechunk_tells_of_jpeg_xl_and_takes_it_when_asked(tmp_path, layout):
    frames = grainy(12)
    root = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=layout.get("zarr_format", 3))
    root.create_array("img", data=frames, chunks=(4, 64, 64, 3), shards=layout.get("shards"))
    (array,) = rollmill.rechunk(tmp_path / "a.zarr", auto="size", dry_run=True, **HERE)["arrays"]
    assert "--compression img=jpegxl" in array["why"]
    (array,) = rollmill.rechunk(tmp_path / "a.zarr", compression="img=jpegxl", **HERE)["arrays"]
    assert array["before"]["bytes"] > 1.25 * array["after"]["bytes"]
    assert rollmill.rechunk(tmp_path / "a.zarr", compression="img=jpegxl", **HERE)["in_shape"] == 1
    rollmill.rechunk(tmp_path / "a.zarr", compression="img=zstd", **HERE)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a.zarr/img")[:], frames)
    root.create_array("action", data=np.ones((12, 2)))
    with pytest.raises(UsageError, match="'action' is float64"):
        rollmill.rechunk(tmp_path / "a.zarr", compression="jpegxl", **HERE)


@pytest.mark.parametrize("job", ["optimize", "in place", "copy"])
def test_measuring_stops_at_the_time_limit_and_goes_on_in_the_next_run(tmp_path, monkeypatch, job):
    columns = {"action": fading(40), "observation": fading(40)}
    if job == "optimize":
        write(tmp_path / "a", columns)
        run = partial(rollmill.optimize, tmp_path / "a", auto="size", **HERE)
    else:
        for name, frames in columns.items():
            zarr.open_group(tmp_path / "a").create_array(name, data=frames, chunks=(1, 16, 16, 3))
        run = partial(rollmill.rechunk, tmp_path / "a", {"copy": tmp_path / "b"}.get(job), auto="size", **HERE)
    report = run(time_limit=0)
    assert (report["status"], report["measured"]) == ("stopped", [])
    describe, later = Verdict.describe, time.time() + 3600

    def describe_late(*arguments):
        patch.setattr(time, "time", lambda: later)
        return describe(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Verdict, "describe", describe_late)
        first = run(time_limit=600)
    second = run()
    assert [(each["status"], len(each["measured"])) for each in (first, second)] == [("stopped", 1), ("done", 1)]
    assert first["measured"][0]["column"] != second["measured"][0]["column"]
    assert not list(tmp_path.rglob(".rollmill-rechunk"))


def test_an_unknown_goal_is_refused(tmp_path):
    for job in (rollmill.optimize, rollmill.rechunk):
        with pytest.raises(UsageError, match="size or --auto balanced"):
            job(tmp_path, auto="fast")
