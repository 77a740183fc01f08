import errno
import shutil
from unittest import mock

import numpy as np
import pytest
from support.source_contract import SourceContract
from support.sources import assert_same_episodes, convert
from support.sources.rcs import UUIDS, record, write_rcs, write_rows

from rollmill.errors import SourceError, StorageError
from rollmill.operators.containers.parquet import row_group
from rollmill.operators.containers.parquet import rows as parquet_rows


class TestToday(SourceContract):
    format = "rcs"

    def write(self, folder):
        return write_rcs(folder, batch=5)


class TestNamedByUuid(SourceContract):
    format = "rcs"

    def write(self, folder):
        return write_rcs(folder, "by-uuid")


class TestConsolidatedWithoutEnvAction(SourceContract):
    format = "rcs"

    def write(self, folder):
        return write_rcs(folder, "no-env-action", batch=7, shuffled=True)


@pytest.fixture
def write(tmp_path):
    (root := tmp_path / "recordings").mkdir()

    def write(*files):
        for number, rows in enumerate(files):
            write_rows(root / f"2026-05-01_part-0-{number}.parquet", rows)
        return root

    return write


@pytest.mark.parametrize(("layout", "steps"), [("today", 4), ("no-env-action", 3)])
def test_each_action_goes_with_the_observation_before_it(write, url, layout, steps):
    corpus, receipt = convert(write(record(0, 5, layout)[0]), url)
    (episode,) = corpus
    assert episode["observation/joints"][:, 0].tolist() == list(range(steps + 1))
    assert episode["action/joints"][:, 0].tolist() == list(range(1, steps + 1))
    assert (episode.success, episode.metadata["date"], corpus.datasets["recordings"].metadata["fps"]) == (
        True,
        "2026-05-01",
        20,
    )
    assert receipt["fields"]["obs.frames.wrist.rgb.intrinsics"]["why"] == "it is null in every row"


def test_the_last_row_without_an_action_is_kept_as_metadata_and_its_pictures_are_reported(write, url):
    corpus, receipt = convert(write(record(0, 5, "no-env-action")[0]), url)
    assert corpus[0].metadata["last_row"]["obs"]["joints"] == [4, 0]
    assert any("'obs.frames.wrist.rgb.data' is lost" in warning for warning in receipt["warnings"])


def test_jpeg_bytes_are_copied(write, tmp_path, url):
    rows, _ = record(0, 3)
    convert(write(rows), url)
    stored = b"".join(file.read_bytes() for file in (tmp_path / "corpus").rglob("c.*"))
    assert all(row["obs"]["frames"]["wrist"]["rgb"]["data"] in stored for row in rows)


def test_an_episode_too_short_for_a_step_is_counted(write, url):
    corpus, receipt = convert(write(record(0, 2, "no-env-action")[0] + record(1, 3, "no-env-action")[0]), url)
    assert (len(corpus), receipt["filtered"]) == (1, 1)


def test_a_change_of_instruction_is_kept(write, url):
    rows, _ = record(0, 4)
    rows[2]["instruction"] = rows[3]["instruction"] = "stop"
    (episode,) = convert(write(rows), url)[0]
    assert (episode.instruction, episode.metadata["instruction_changes"]) == (
        "wave",
        [{"row": 2, "instruction": "stop"}],
    )


@pytest.mark.slow
def test_runs_and_files_may_differ_in_their_types(write, url):
    (first, _), (second, _) = record(0, 4), record(1, 3, "no-env-action")
    for row in first[:2] + second:
        row["reward"] = 0
    corpus, _ = convert(write(first[:2], first[2:], second), url)
    assert [episode["reward"].dtype for episode in corpus] == [np.float64, np.int64]
    assert corpus[0]["reward"].tolist() == [0, first[2]["reward"], first[3]["reward"]]


def test_a_value_that_is_sometimes_null_is_a_reported_gap(write, url):
    rows, _ = record(0, 3)
    rows[1]["obs"]["pose"] = rows[1]["obs"]["pose_shape"] = None
    corpus, receipt = convert(write(rows), url)
    assert corpus[0]["observation/pose"].mask.all((1, 2)).tolist() == [False, True, False]
    assert "'obs.pose' is null in only some rows" in receipt["warnings"][0]


@pytest.mark.parametrize("step", [0, 2])
def test_a_missing_picture_is_named(write, url, step):
    rows, _ = record(0, 3)
    rows[step]["obs"]["frames"]["wrist"]["depth"] = None
    with pytest.raises(SourceError, match=f"'obs.frames.wrist.depth.data' is null at step {step}"):
        convert(write(rows), url)


@pytest.mark.parametrize(
    ("second", "message"), [(np.s_[4:], "step 2 is missing"), (np.s_[1:], "step 1 is there twice")]
)
def test_a_lost_or_copied_file_is_reported(write, url, second, message):
    rows, _ = record(0, 6)
    with pytest.raises(SourceError, match=rf"part-0-\d\.parquet .*{message}"):
        convert(write(rows[:2], rows[second]), url)


@pytest.mark.slow
def test_a_footerless_file_costs_only_its_episode_even_if_it_is_the_last_part(tmp_path, url):
    sample = write_rcs(tmp_path, "by-uuid")
    sample.fragile.write_bytes(sample.fragile.read_bytes()[:-4])
    corpus, receipt = convert(sample.path, url, on_error="skip")
    assert_same_episodes(corpus, sample.episodes[:2], sample.lossy)
    assert receipt["failed"] == 1


@pytest.mark.slow
def test_a_new_file_makes_only_its_episode_new(tmp_path, url):
    sample = write_rcs(tmp_path, "by-uuid")
    shutil.move(sample.fragile, tmp_path / "later")
    convert(sample.path, url)
    shutil.move(tmp_path / "later", sample.fragile)
    corpus, receipt = convert(sample.path, url)
    assert (receipt["converted"], corpus[2].key) == (1, max(UUIDS))
    assert_same_episodes(corpus, sample.episodes, sample.lossy)


def test_shuffled_rows_are_fetched_once_however_little_fits_in_memory(tmp_path, s3, proxy, bucket, url, monkeypatch):
    monkeypatch.setattr(parquet_rows, "_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(parquet_rows, "_GROUP_CACHE_BYTES", 500_000)
    noise = np.random.default_rng(0).integers(0, 255, (20, 64, 64, 3), np.uint8)
    sample = write_rcs(tmp_path, counts=[20] * 8, batch=40, shuffled=True, pictures=lambda seed, _: noise + seed)
    s3.upload(sample.path, f"{bucket}/rcs")
    corpus, _ = convert(bucket, url)
    assert proxy.downloaded < 1.5 * sample.fragile.stat().st_size
    name = "observation/frames/wrist/depth/data"
    assert np.array_equal(corpus[7][name], sample.episodes[7][name])


@pytest.mark.slow
def test_a_row_group_too_large_for_memory_is_read_in_any_order(tmp_path, url, monkeypatch):
    monkeypatch.setattr(row_group, "GROUP_BYTES", 1000)
    monkeypatch.setattr(row_group, "_BATCH_BYTES", 2000)
    sample = write_rcs(tmp_path, counts=[40], batch=1000, shuffled=True)
    assert_same_episodes(convert(sample.fragile, url)[0], sample.episodes, sample.lossy)


@pytest.mark.slow
def test_an_episode_that_may_go_on_in_a_footerless_dated_file_fails_until_that_is_back(write, url):
    (first, _), (second, _), (other_day, _) = record(0, 3), record(1, 6), record(2, 3)
    root = write(first + second[:3], second[3:])
    write_rows(root / "2026-04-01_part-0-0.parquet", other_day)
    whole = (last := root / "2026-05-01_part-0-1.parquet").read_bytes()
    last.write_bytes(whole[:-100])

    corpus, receipt = convert(root, url, on_error="skip")
    assert [episode.key for episode in corpus] == [first[0]["uuid"], other_day[0]["uuid"]]
    assert f"last rows may be in {last}" in receipt["failures"][0]["reason"]

    last.write_bytes(whole)
    assert [episode.num_steps for episode in convert(root, url)[0]] == [2, 5, 2]


@pytest.mark.slow
def test_later_damage_neither_shortens_nor_removes_converted_episodes(write, url):
    (first, _), (second, _) = record(0, 6), record(1, 3)
    root = write(first[:3], first[3:] + second)
    convert(root, url)
    (root / "2026-05-01_part-0-1.parquet").write_bytes(b"PAR1")

    assert [episode.num_steps for episode in convert(root, url, on_error="skip")[0]] == [5, 2]


def test_files_that_a_shell_listed_are_their_folders_dataset(write, url):
    rows, _ = record(0, 6)
    root = write(rows[:3], rows[3:])
    (root / "2026-05-01_part-0-1.parquet").rename(root / "2026-05-01_part-0-1.PARQUET")

    corpus, _ = convert(sorted(root.iterdir()), url)

    assert ([episode.num_steps for episode in corpus], list(corpus.datasets)) == ([5], ["recordings"])
    assert convert(root, url)[1]["already_there"] == 1


def test_a_full_temporary_folder_is_not_blamed_on_the_source(tmp_path, url, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(StorageError, match=r"no space for temporary files .* set TMPDIR"):
        convert(write_rcs(tmp_path, counts=[9, 9], batch=100, shuffled=True).path, url)
