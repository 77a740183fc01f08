"""Running again, bad episodes and the receipt. Each format's own tests are in `tests/sources`."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from support.cli import run, run_json
from support.converting import actions, convert
from support.episodes import ids, write_corpus

import rollmill
from rollmill.errors import ConflictError, SourceError, UsageError


def counts(report):
    names = ("converted", "already_there", "filtered", "failed", "remaining", "replaced", "removed")
    return {name: report[name] for name in names if report[name]}


@pytest.mark.slow
def test_a_second_run_commits_nothing_and_says_so(demos, url):
    source = demos()
    version = convert(source, url)["version"]

    assert "Nothing to do" in run("convert", source, url).stdout
    assert rollmill.open(url).version == version
    assert counts(rollmill.open(url).datasets["demos.hdf5"].receipt) == {"converted": 4}


def test_a_larger_limit_adds_the_rest_and_a_smaller_one_removes_nothing(demos, url):
    source = demos(numbers=[1, 2, 10, 11])
    assert counts(convert(source, url, limit=3)) == {"converted": 3, "filtered": 1}
    assert counts(convert(source, url, limit=1)) == {"already_there": 1, "filtered": 3}
    assert counts(convert(source, url)) == {"converted": 1, "already_there": 3}
    assert list(actions(url)) == ["demo_1", "demo_2", "demo_10", "demo_11"]


@pytest.mark.slow
def test_a_changed_source_replaces_its_episodes_but_not_deleted_ones(demos, url):
    convert(demos(numbers=[0, 2, 3, 5]), url)
    rollmill.delete(url, "id LIKE '%demo_3'")

    report = convert(demos(numbers=[0, 1, 2, 3], value=100), url)

    assert counts(report) == {"converted": 3, "replaced": 2, "already_there": 1, "removed": 1}
    assert list(actions(url).items()) == [("demo_0", 100), ("demo_1", 101), ("demo_2", 102)]
    assert rollmill.verify(url)["ok"]
    assert rollmill.info(url)["shards"] == 1


def test_only_new_files_of_a_folder_are_read_and_they_take_their_place(tmp_path, url):
    def record(number):
        with h5py.File(tmp_path / "task" / f"episode_{number}.hdf5", "w") as file:
            file["action"] = file["observations/qpos"] = np.full((3, 14), float(number))

    (tmp_path / "task").mkdir()
    for number in (0, 10):
        record(number)
    convert(tmp_path / "task", url)
    record(2)

    assert counts(convert(tmp_path / "task", url)) == {"converted": 1, "already_there": 2}
    assert list(actions(url).values()) == [0, 2, 10]


def test_a_changed_source_without_episode_names_needs_overwrite(tmp_path, url):
    def save(rows):
        with h5py.File(tmp_path / "flat.hdf5", "w") as file:
            file["observations"] = file["actions"] = np.ones((rows, 2))
            file["rewards"] = file["terminals"] = np.ones(rows)
        return tmp_path / "flat.hdf5"

    convert(save(3), url)
    with pytest.raises(ConflictError, match="--overwrite"):
        convert(save(2), url)
    assert len(rollmill.open(url)) == 3
    assert counts(convert(tmp_path / "flat.hdf5", url, overwrite=True)) == {"converted": 2}
    assert len(rollmill.open(url)) == 2


def test_other_settings_are_refused_showing_both(demos, url):
    source = demos(picture=16)
    convert(source, url, images="jpeg")
    assert counts(convert(source, url, images="jpeg:90")) == {"already_there": 4}

    with pytest.raises(ConflictError, match=r"images: stored .*jpeg:90.*now .*jpeg:50"):
        convert(source, url, images="jpeg:50")
    convert(source, url, images="jpeg:50", name="small")
    assert list(rollmill.open(url).datasets) == ["demos.hdf5", "small"]


@pytest.mark.slow
def test_where_filters_once(demos, url):
    source = demos()
    assert counts(convert(source, url, where="total_reward >= 6")) == {"converted": 2, "filtered": 2}
    again = convert(source, url, where="total_reward >= 6")
    assert (counts(again), again["tasks"]) == ({"already_there": 2, "filtered": 2}, 0)
    assert list(actions(url)) == ["demo_2", "demo_3"]


@pytest.mark.slow
def test_the_first_bad_episode_stops_the_job_and_keeps_what_was_finished(demos, url):
    source = demos(widths={2: 3})

    result = run("convert", source, url, status=1)

    assert f"{source}, episode demo_2: 'action' has rows of shape [3], but this dataset's have [2]" in result.stderr
    assert "2 converted + 0 already there + 0 filtered + 1 failed + 1 not reached" in result.stdout
    assert list(actions(url)) == ["demo_0", "demo_1"]


@pytest.mark.slow
@pytest.mark.parametrize("task_size", [1, "1GB"])
def test_skipped_episodes_exit_3_and_are_tried_again(demos, url, task_size):
    source = demos(widths={2: 3})
    report = run_json("convert", source, url, "--on-error", "skip", "--task-size", task_size, status=3)
    assert counts(report) == {"converted": 3, "failed": 1}
    assert rollmill.open(url).datasets["demos.hdf5"].receipt["failures"][0]["key"] == "demo_2"

    assert counts(convert(source, url, on_error="skip")) == {"already_there": 3, "failed": 1}
    convert(demos(), url)
    assert list(actions(url).values()) == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_source_that_breaks_does_not_displace_what_was_good(demos, url):
    convert(demos(), url)
    assert counts(convert(demos(value=100, widths={1: 9}), url, on_error="skip"))["failed"] == 1
    assert list(actions(url).values()) == [100, 1, 102, 103]


def test_nan_rewards_are_kept_and_reported(demos, url):
    with h5py.File(source := demos(), "a") as file:
        file["data/demo_1/rewards"][2] = np.nan

    (warning,) = convert(source, url)["datasets"][0]["warnings"]

    assert "demo_1" in warning
    assert "NaN at step 2" in warning
    assert np.isnan(rollmill.open(url)[1]["reward"][2])


@pytest.mark.slow
def test_a_dry_run_shows_the_plan_and_writes_nothing(demos, url):
    output = run("convert", demos(picture=32), url, "--images", "jpeg", "--task-size", 1, "--dry-run").stdout

    for expected in ("(robomimic)", "4 to convert", "4 tasks", "uint8[32, 32, 3]", "jpeg:90", "looks like depth"):
        assert expected in output
    assert not Path(url).exists()


def test_the_reported_psnr_is_the_real_one_and_check_decodes_every_frame(demos, url):
    source = demos(numbers=[0], picture=32)

    (receipt,) = convert(source, url, images="jpeg:60", check=True)["datasets"]

    with h5py.File(source) as file:
        error = file["data/demo_0/obs/image"][:].astype(float) - rollmill.open(url)[0]["observation/image"]
        np.testing.assert_array_equal(file["data/demo_0/obs/depth"], rollmill.open(url)[0]["observation/depth"])
    psnr = 10 * np.log10(255**2 / np.mean(error**2))
    assert receipt["quality"] == {"observation/image": {"psnr": pytest.approx(psnr, abs=0.01), "frames": 3}}
    assert receipt["frames_checked"] == 6


def test_images_by_column(demos, url):
    (receipt,) = convert(demos(picture=32), url, images=["jpeg2000", "observation/depth=jpeg:99", "cam*=jpeg"])[
        "datasets"
    ]

    codecs = {name: column["codec"] for name, column in receipt["columns"].items() if column["lossy"]}
    assert codecs == {"observation/image": "jpeg2000:50", "observation/depth": "jpeg:99"}
    assert receipt["warnings"] == ["The --images pattern 'cam*' matches no column."]


def test_a_time_limit_stops_cleanly(demos, url):
    source = demos()
    assert convert(source, url, time_limit=0)["status"] == "stopped"
    assert counts(convert(source, url)) == {"converted": 4}


@pytest.mark.slow
def test_a_corpus_is_a_source_whose_bytes_are_copied(tmp_path, url):
    write_corpus(tmp_path / "lab", picture=32, images="jpeg:40", metadata={"fps": 5})
    write_corpus(tmp_path / "lab", range(2), name="other")
    rollmill.delete(tmp_path / "lab", "id = 'demo/e1'")

    assert counts(convert(tmp_path / "lab", url)) == {"converted": 5}

    assert rollmill.diff(tmp_path / "lab", url)["equal"]
    assert rollmill.open(url).datasets["demo"].metadata == {"fps": 5}
    assert "jpeg:40" in [column["codec"] for column in rollmill.info(url)["datasets"][0]["columns"]]
    write_corpus(tmp_path / "lab", [9], name="other")
    assert counts(convert(tmp_path / "lab", url)) == {"converted": 1, "already_there": 5}
    assert ids(rollmill.open(url))[-1] == "other/e9"


@pytest.mark.slow
def test_a_snapshot_of_a_corpus_is_a_source(tmp_path, url):
    write_corpus(lab := tmp_path / "lab")
    rollmill.tag(lab, "paper")
    rollmill.delete(lab, "id = 'demo/e1'")

    convert(f"{lab}@paper", url)

    assert rollmill.diff(f"{lab}@paper", url)["equal"]
    assert rollmill.verify(url, against_sources=True, workers=0)["sources"]["compared"] == 4
    with pytest.raises(SourceError, match="no snapshot 'papre'"):
        convert(f"{lab}@papre", url)


@pytest.mark.parametrize(
    "options",
    [{"format": "csv"}, {"on_error": "ignore"}, {"limit": -1}, {"where": "nope"}, {"format_options": {"x": 1}}],
)
def test_wrong_options_are_refused_before_anything_is_written(demos, url, options):
    with pytest.raises(UsageError):
        convert(demos(), url, **options)
    assert not Path(url).exists()


BAD_FILES = {
    "nothing is there": lambda path: path.unlink(),
    "is empty": lambda path: path.write_bytes(b""),
    "cut short|truncated": lambda path: path.write_bytes(path.read_bytes()[:3000]),
    "not recognised": lambda path: path.write_text("a,b\n1,2\n"),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_source_is_named_and_nothing_is_written(demos, url, message):
    BAD_FILES[message](source := demos())
    with pytest.raises(SourceError, match=message) as caught:
        convert(source, url)
    assert str(source) in str(caught.value)
    assert not Path(url).exists()
