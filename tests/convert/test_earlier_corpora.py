"""Datasets that were converted before the LeRobot importer gave all that it gives now."""

import contextlib
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.converting import convert
from support.sources.lerobot import editing, write_lerobot

import rollmill
from rollmill.operators.sources.lerobot.source import LeRobotSource
from rollmill.operators.sources.lerobot.texts import SourceTexts


@contextlib.contextmanager
def as_in_the_first_release():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LeRobotSource, "_note_absent_parts", lambda *_: None)
        patch.setattr(SourceTexts, "metadata", lambda *_: {})
        patch.setattr(LeRobotSource, "_keeps_actions_as_info", True)
        yield


@pytest.fixture
def root(tmp_path):
    return write_lerobot(tmp_path, "v2.1", lengths=(4, 3)).path


def change_rows(root, change):
    for file in root.glob("data/*/*.parquet"):
        pq.write_table(change(pq.read_table(file)), file)


def other_rewards(rows):
    return rows.drop_columns("next.reward").append_column("next.reward", pa.array([7.0] * len(rows), pa.float32()))


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"overwrite": True, "cast": "float32"}])
def test_a_camera_that_never_had_files_holds_nothing_back(root, url, options):
    with editing(root / "meta/info.json") as info:
        info["features"]["observation.images.ghost"] = {"dtype": "video"}
    with as_in_the_first_release():
        convert(root, url)
    change_rows(root, other_rewards)

    report = convert(root, url, **options)

    assert (report["status"], report["converted"], report["kept"]) == ("done", 2, 0)


def test_a_camera_that_had_files_is_missed_under_any_name(root, url):
    with as_in_the_first_release():
        convert(root, url, rename="observation/images/top=observation/cam")
    for video in root.rglob("*.mp4"):
        video.unlink()

    assert convert(root, url, overwrite=True)["kept"] == 2


@pytest.mark.slow
def test_metadata_that_came_later_is_no_difference(root, url):
    change_rows(root, lambda rows: rows.append_column("language", pa.array(["wipe"] * len(rows))))
    with as_in_the_first_release():
        convert(root, url)
    for file in root.glob("data/*/*.parquet"):
        os.utime(file, (1e9, 1e9))

    assert convert(root, url)["already_there"] == 2
    assert rollmill.verify(url, against_sources=True, workers=0)["ok"]
    convert(root, url, overwrite=True)
    assert "source_instruction" in rollmill.open(url)[0].metadata


@pytest.mark.slow
@pytest.mark.parametrize(("options", "name"), [({}, "info/actions/arm"), ({"rename": "info/actions/arm=x"}, "x")])
def test_parts_of_the_action_keep_their_names_until_an_overwrite(root, url, options, name):
    change_rows(root, lambda rows: rows.rename_columns({"action": "actions.arm"}))
    with editing(root / "meta/info.json") as info:
        info["features"]["actions.arm"] = info["features"].pop("action")
    with as_in_the_first_release():
        convert(root, url, limit=1, **options)

    for _ in range(2):
        assert "so it stays so" in " ".join(convert(root, url, **options)["datasets"][0]["warnings"])
    assert [name in episode for episode in rollmill.open(url)] == [True, True]
    assert rollmill.verify(url, against_sources=True, workers=0)["ok"]
    convert(root, url, overwrite=True)
    assert ["action/arm" in episode for episode in rollmill.open(url)] == [True, True]
