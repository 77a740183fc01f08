"""Sources that show less, change or return, and the curation that must outlive that."""

import contextlib
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from support.cli import run
from support.converting import actions, convert, curate, curation, votes
from support.episodes import ids, write_corpus
from support.sources.d4rl import write_d4rl
from support.sources.lerobot import write_lerobot
from support.sources.unienv import write_unienv_media

import rollmill
from rollmill.errors import ConflictError, SourceError
from rollmill.operators.corpus.writing.batch import BatchWriter
from rollmill.operators.sources.source import Source

pytestmark = pytest.mark.slow


def test_a_tenth_may_vanish_and_more_only_with_prune(demos, url):
    convert(demos(numbers=range(20)), url)
    assert convert(demos(numbers=range(2, 20)), url)["removed"] == 2

    short = demos(numbers=range(4, 20))
    for dry_run in (True, False):
        report = convert(short, url, dry_run=dry_run)
        assert (report["removed"], report["kept"]) == (0, 2)
        assert "--prune" in report["datasets"][0]["warnings"][0]
    assert [each["key"] for each in report["datasets"][0]["kept_episodes"]] == ["demo_2", "demo_3"]
    assert convert(short, url)["version"] == report["version"]

    assert convert(short, url, prune=True, dry_run=True)["removed"] == convert(short, url, prune=True)["removed"] == 2
    assert list(actions(url).values()) == list(range(4, 20))


def test_episodes_keep_their_order_while_they_are_away(demos, url):
    convert(demos(numbers=[1, 2, 3, 10, 11]), url)
    convert(demos(numbers=[3, 12]), url)
    assert list(actions(url).values()) == [1, 2, 3, 10, 11, 12]


@pytest.mark.parametrize(("gone", "lost"), [(1, {"labels": 1}), (2, {"pairs": 1})])
def test_one_episode_with_labels_or_votes_goes_only_with_prune(demos, url, gone, lost):
    convert(demos(), url, name="d")
    expected = curate(url)
    source = demos(numbers={0, 1, 2, 3} - {gone})

    assert convert(source, url, name="d")["kept"] == 1
    assert curation(url) == expected

    for dry_run in (True, False):
        report = convert(source, url, name="d", prune=True, dry_run=dry_run)
        assert {name: count for name, count in report["curation_lost"].items() if count} == lost
    assert f"demo_{gone}" not in actions(url)


def test_an_episode_that_the_filter_now_rejects_is_a_removal_too(demos, url):
    convert(source := demos(), url, where="total_reward < 100")
    with h5py.File(source, "a") as file:
        file["data/demo_1/rewards"][0] = file["data/demo_2/rewards"][0] = 100

    assert convert(source, url, where="total_reward < 100")["kept"] == 2
    assert convert(source, url, where="total_reward < 100", prune=True)["removed"] == 2
    assert convert(source, url, where="total_reward < 100")["tasks"] == 0
    assert list(actions(url)) == ["demo_0", "demo_3"]


def test_new_content_inherits_labels_and_votes_and_the_report_says_so(demos, url):
    convert(demos(), url, name="d")
    expected = curate(url)

    for value, steps in ((100, 3), (200, 5)):
        report = convert(demos(value=value, steps=steps), url, name="d")
        assert list(actions(url).values()) == [value + 1, value + 2, value + 3]
        assert curation(url) == expected
        assert "Check that they still apply" in report["datasets"][0]["warnings"][0]
    assert rollmill.open(url).pairs.table.select(["stop", "stop_2"]).to_pylist() == [{"stop": 5, "stop_2": 5}]
    assert rollmill.verify(url, workers=0)["ok"]


def test_only_the_labels_that_were_set_are_kept(tmp_path, url):
    write_corpus(lab := tmp_path / "lab", range(2))
    convert(lab, url)
    with rollmill.edit(url) as edit:
        edit.relabel("demo/e0", success=True)
    with rollmill.edit(url) as edit:
        edit.relabel("demo/e0", metadata={"by": "us"})
    with rollmill.edit(lab) as edit:
        edit.relabel("demo/e0", instruction="theirs", success=False, metadata={"by": "them", "arm": 2})

    convert(lab, url)

    episode = rollmill.open(url)[0]
    assert (episode.instruction, episode.success, episode.metadata) == ("theirs", True, {"by": "us", "arm": 2})


def test_splits_outlive_a_source_that_no_longer_gives_them(demos, url):
    with h5py.File(source := demos(), "a") as file:
        file["mask/valid"] = [b"demo_1"]
    convert(source, url)
    convert(demos(value=100), url)
    assert [episode.key for episode in rollmill.open(url).splits["valid"]] == ["demo_1"]


def test_votes_on_some_steps_hold_back_an_episode_whose_length_changed(demos, url):
    convert(demos(), url, name="d")
    with rollmill.edit(url) as edit:
        edit.add_pair(("d/demo_0", 1, 3), "d/demo_1")
    source = demos(value=100, steps=2)

    assert convert(source, url, name="d")["kept"] == 1
    assert list(actions(url).values()) == [0, 101, 102, 103]
    assert convert(source, url, name="d", prune=True)["curation_lost"]["pairs"] == 1
    assert (actions(url)["demo_0"], votes(url)) == (100, [])


def test_edited_steps_stay_and_block_nothing(demos, url):
    convert(demos(), url, name="d")
    with rollmill.edit(url) as edit:
        edit.relabel("d/demo_0", instruction="by hand")
        edit.set_steps(0, {"action": -1})

    report = convert(demos(numbers=range(5), value=100), url, name="d", prune=True)

    assert list(actions(url).values()) == [-1, 101, 102, 103, 104]
    assert "--overwrite" in report["datasets"][0]["kept_episodes"][0]["reason"]


def test_a_split_episode_is_counted_as_kept_when_its_source_changes_or_goes(demos, url):
    convert(demos(), url, name="d")
    with rollmill.edit(url, workers=0) as edit:
        pieces = edit.split("d/demo_1", [(0, 1), (1, 3)])

    def kept(source, **options):
        return [each["key"] for each in convert(source, url, name="d", **options)["datasets"][0]["kept_episodes"]]

    assert kept(demos(numbers=range(5))) == []  # The file has changed, and the episode has not.
    changed = demos(numbers=range(5), value=10)
    assert kept(changed) == kept(changed, prune=True) == ["demo_1"]
    assert list(actions(url).values()) == [10, 1, 1, 12, 13, 14]

    without = demos(numbers=[0, 2, 3, 4], value=10)
    assert [f"d/{key}" for key in kept(without)] == pieces
    assert kept(without, prune=True) == []
    assert list(actions(url).values()) == [10, 12, 13, 14]
    assert kept(demos(numbers=range(5), value=10)) == []
    assert list(actions(url).values()) == [10, 11, 12, 13, 14]


def test_pieces_that_have_moved_up_still_go_with_their_whole(demos, url):
    convert(demos(), url, name="d")
    with rollmill.edit(url, workers=0) as edit:
        edit.delete(["d/demo_0", "d/demo_1"])
        edit.split("d/demo_3", [(0, 1), (1, 3)])
    assert convert(demos(numbers=[2, 4]), url, name="d")["kept"] == 2

    assert convert(demos(numbers=[2, 4]), url, name="d", prune=True)["removed"] == 2
    assert list(actions(url)) == ["demo_2", "demo_4"]


def test_labels_outlive_a_repair(demos, url):
    convert(source := demos(), url, name="d")
    labels, _ = curate(url)
    (steps,) = Path(url).glob("shards/*/steps.parquet")
    steps.unlink()
    rollmill.verify(url, repair=True, workers=0)

    assert convert(source, url, name="d")["converted"] == 3
    assert curation(url)[0] == labels


def test_an_episode_that_a_source_corpus_has_lost_stays_even_with_prune(tmp_path, url):
    write_corpus(lab := tmp_path / "lab", range(2))
    (steps,) = lab.glob("shards/*/steps.parquet")
    write_corpus(lab, [2])
    convert(lab, url)
    steps.unlink()
    rollmill.verify(lab, repair=True, workers=0)

    assert convert(lab, url, prune=True)["kept"] == 2
    assert ids(rollmill.open(url)) == ["demo/e0", "demo/e1", "demo/e2"]


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"overwrite": True, "cast": "float32"}])
def test_an_absent_chunk_replaces_nothing_unless_it_was_absent_before(tmp_path, url, options):
    root = zarr.open_group(path := tmp_path / "b.zarr", mode="w", zarr_format=2)
    action = root.create_array("data/action", data=np.arange(1.0, 13).reshape(6, 2), chunks=(2, 2))
    root.create_array("data/sparse", data=np.array([0.0, 0, 1, 1, 1, 1]), chunks=(2,))
    root.create_array("meta/episode_ends", data=np.array([2, 4, 6]))
    assert not (path / "data/sparse/0").exists()
    convert(path, url)
    action[0] = -1
    (path / "data/action/1.0").unlink()

    assert convert(path, url, **options)["kept"] == 1
    assert list(actions(url).values()) == [-1, 5, 9]
    convert(path, url, prune=True, **options)
    assert list(actions(url).values()) == [-1, 0, 9]


def test_a_camera_whose_files_are_away_costs_no_pictures(tmp_path, url):
    root = write_lerobot(tmp_path).path
    before = convert(root, url)["version"]
    for video in root.rglob("*.mp4"):
        video.unlink()

    report = convert(root, url, on_error="skip")

    assert report["kept"] + report["failed"] == report["found"]
    assert rollmill.diff(url, f"{url}@{before}", workers=0)["equal"]


def test_the_mere_beginning_of_an_episode_does_not_replace_it(demos, url):
    convert(demos(numbers=[0], steps=5), url)
    assert convert(source := demos(numbers=[0], steps=3), url)["kept"] == 1
    assert convert(source, url, prune=True)["replaced"] == 1


@pytest.mark.parametrize("images", ["jpeg", "video"])
def test_a_change_in_lossy_pictures_alone_is_found(demos, url, images):
    convert(source := demos(picture=32), url, images=images)
    with h5py.File(source, "a") as file:
        file["data/demo_2/obs/image"][1, :8] = 255

    report = convert(source, url, images=images)

    assert (report["replaced"], report["already_there"]) == (1, 3)
    assert rollmill.open(url)[2]["observation/image"][1, :4].mean() > 200


def test_a_source_without_names_that_changed_anywhere_adds_nothing(tmp_path, url):
    source = write_d4rl(tmp_path, lengths=(5, 2)).path
    before = convert(source, url)["version"]
    write_d4rl(tmp_path, lengths=(4, 3, 6))

    with pytest.raises(ConflictError, match="--overwrite"):
        convert(source, url, task_size=1)
    assert rollmill.open(url).version == before


@contextlib.contextmanager
def after_reading(monkeypatch, event):
    """Let something happen once, when a task has read its episodes and nothing of them is committed."""
    finish = BatchWriter.finish

    def finish_late(writer):
        monkeypatch.setattr(BatchWriter, "finish", finish)
        event()
        return finish(writer)

    monkeypatch.setattr(BatchWriter, "finish", finish_late)
    yield
    assert BatchWriter.finish is finish


def test_what_changed_during_the_job_is_not_stored_and_the_rest_is(tmp_path, url, monkeypatch):
    def record(number, value):
        with h5py.File(tmp_path / "new.tmp", "w") as file:
            file["action"] = file["observations/qpos"] = np.full((3, 14), float(value))
        os.replace(tmp_path / "new.tmp", tmp_path / f"task/episode_{number}.hdf5")

    (tmp_path / "task").mkdir()
    record(0, 0)
    record(1, 1)
    with after_reading(monkeypatch, lambda: (record(1, 7), record(2, 2))):
        report = convert(tmp_path / "task", url, on_error="skip")

    assert (report["status"], actions(url)) == ("partial", {"episode_0": 0})
    assert "changed while this job ran" in report["datasets"][0]["failures"][0]["reason"]
    convert(tmp_path / "task", url)
    assert list(actions(url).values()) == [0, 7, 2]


def test_an_older_read_of_a_file_never_replaces_a_newer(demos, url, monkeypatch):
    def newer():
        os.replace(demos("new.hdf5", value=100), source)
        convert(source, url)

    source = demos()
    with after_reading(monkeypatch, newer), pytest.raises(SourceError, match="changed while this job ran"):
        convert(source, url)
    assert list(actions(url).values()) == [100, 101, 102, 103]


@pytest.mark.parametrize("has_rival", [False, True])
def test_a_source_corpus_may_change_during_a_job_but_its_older_read_never_wins(tmp_path, url, monkeypatch, has_rival):
    def newer():
        with rollmill.edit(lab) as edit:
            edit.relabel("demo/e0", instruction="newer")
        if has_rival:
            convert(lab, url)

    write_corpus(lab := tmp_path / "lab")
    with after_reading(monkeypatch, newer):
        report = convert(lab, url, on_error="skip")
    assert (rollmill.open(url)[0].instruction == "newer", report["failed"]) == (has_rival, has_rival)


def test_votes_follow_whoever_changed_them(tmp_path, url):
    def vote(corpus, id, counts):
        with rollmill.edit(corpus) as edit:
            edit.update_votes(id, counts)

    write_corpus(lab := tmp_path / "lab")
    with rollmill.edit(lab) as edit:
        for other in (1, 2, 3):
            edit.add_pair("demo/e0", f"demo/e{other}", votes=(1, 0))
    convert(lab, url)
    vote(lab, 0, (2, 0))
    vote(url, 1, (3, 0))
    vote(lab, 2, (4, 0))
    vote(url, 2, (5, 0))

    for _ in range(2):
        (warning,) = convert(lab, url)["datasets"][0]["warnings"]
        assert "1 preference pair" in warning
        assert votes(url) == [2, 3, 5]
    convert(lab, url, prune=True)
    assert votes(url) == [2, 3, 4]
    assert "source_pairs" not in rollmill.open(url).datasets["demo"].receipt


@pytest.mark.parametrize("options", [{}, {"cast": "float32"}])
def test_a_copied_selection_holds_no_byte_about_other_datasets(tmp_path, url, options):
    write_corpus(lab := tmp_path / "lab", name="secret-name", metadata={"customer": "secret-customer"})
    write_corpus(lab, name="open")

    report = convert(lab, url, where="dataset = 'open'", **options)

    assert (report["converted"], report["filtered"]) == (4, 4)
    for version in range(report["version"] + 1):
        assert set(rollmill.open(url, version).datasets) <= {"open"}
    assert not any(b"secret" in path.read_bytes() for path in Path(url).rglob("*.json"))
    assert convert(url, tmp_path / "next")["converted"] == 4


def test_an_emptied_dataset_of_a_source_corpus_blocks_nothing(tmp_path, url):
    write_corpus(lab := tmp_path / "lab", name="emptied")
    write_corpus(lab, name="full")
    convert(lab, url)
    shutil.copytree(url, pruned := tmp_path / "pruned")
    rollmill.delete(lab, "dataset = 'emptied'")

    assert convert(lab, url)["kept"] == convert(lab, pruned, prune=True)["removed"] == 4
    assert convert(lab, tmp_path / "new")["converted"] == 4


def test_the_command_says_what_stayed_and_a_job_file_can_prune(demos, url):
    convert(demos(), url)
    with h5py.File(source := demos(), "a") as file:
        del file["data/demo_0"], file["data/demo_1"]
    convert(source, url)

    output = run("convert", source, url).stdout
    assert "2 kept" in output
    assert "--prune" in output
    assert "up to date" not in output

    rollmill.run({"convert": {"source": str(source), "corpus": url, "prune": True}}, workers=0)
    assert list(actions(url)) == ["demo_2", "demo_3"]


def test_episodes_that_fail_stay_or_go_are_logged(demos, url, caplog):
    convert(demos(), url, name="d")
    rollmill.relabel(url, ids="d/demo_3", instruction="by hand")
    convert(demos(numbers=range(3)), url, name="d")
    convert(demos(numbers=[0, 1, 3], widths={1: 5}), url, name="d", on_error="skip")

    messages = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert [message.split()[1:6] for message in messages] == [
        ["'demo_3'", "of", "'d'", "was", "kept"],
        ["'demo_1'", "of", "'d'", "failed:", f"{demos()},"],
        ["'demo_2'", "of", "'d'", "was", "removed:"],
    ]


@pytest.mark.parametrize("is_rerun", [False, True])
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_source_may_gain_files_during_a_job(tmp_path, url, monkeypatch, version, is_rerun):
    root = write_lerobot(tmp_path / "early", version, lengths=(7, 5), per_file=(1, 1)).path
    later = write_lerobot(tmp_path / "later", version, lengths=(7, 5, 9), per_file=(1, 1)).path

    def arrive():
        for file in later.rglob("*.*"):
            target = root / file.relative_to(later)
            if file.is_file() and ("meta" in file.parts or not target.exists()):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, target)

    if is_rerun:
        convert(root, url, limit=1)
    with after_reading(monkeypatch, arrive):
        assert convert(root, url)["status"] == "done"

    assert len(rollmill.open(url)) == 2
    assert convert(root, url)["converted"] == 1


def test_a_rerun_notices_a_file_that_changes_under_it(demos, url, monkeypatch):
    convert(source := demos(), url, limit=1)
    with after_reading(monkeypatch, lambda: os.replace(demos("new.hdf5", value=100), source)):
        assert convert(source, url, on_error="skip")["failed"] == 3


def test_an_idle_rerun_lists_no_files_beyond_its_plan(demos, url, monkeypatch):
    convert(source := demos(), url)
    monkeypatch.setattr(Source, "file_versions", lambda _: pytest.fail("listed"))
    assert convert(source, url)["already_there"] == 4


def test_a_source_without_names_that_lacks_files_is_damaged_and_not_changed(tmp_path, url):
    convert(root := write_unienv_media(tmp_path).path, url)
    for picture in root.glob("storage/obs.wrist/*.jp*g"):
        picture.unlink()

    with pytest.raises(SourceError, match="Mend the source"):
        convert(root, url)
