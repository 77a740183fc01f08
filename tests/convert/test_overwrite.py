"""`convert --overwrite`: the old stays until the new has landed, and curation passes from one to the other."""

import contextlib
import shutil

import numpy as np
import pytest
from support.converting import actions, convert, curate, curation
from support.sources.d4rl import write_d4rl

import rollmill
from rollmill.errors import ConflictError, RollmillError
from rollmill.pipelines.convert import piece
from rollmill.pipelines.convert.publish import ConvertPublisher

NOTHING_LOST = {"deletions": 0, "labels": 0, "pairs": 0, "edits": 0}


def dtypes(url):
    return [episode["action"].dtype.name for episode in rollmill.open(url)]


@contextlib.contextmanager
def stopping_after(monkeypatch, episodes):
    """As a time limit would."""
    asked = iter(range(10**6))
    with monkeypatch.context() as patch:
        patch.setattr(piece, "should_stop", lambda: next(asked) >= episodes)
        yield


@pytest.mark.slow
def test_curation_and_the_datasets_place_outlive_it_night_after_night(demos, url):
    source = demos(steps=4)
    convert(source, url, name="d")
    expected = curate(url)
    convert(demos("later.hdf5", numbers=[9]), url)

    for _ in range(2):
        for dry_run in (True, False):
            report = convert(source, url, name="d", overwrite=True, subsample=2, dry_run=dry_run)
            assert report["curation_lost"] == NOTHING_LOST
        assert (report["status"], report["overwritten"], report["deleted"]) == ("done", 3, 1)
        assert curation(url) == expected
        assert [episode.num_steps for episode in rollmill.open(url)] == [2, 2, 2, 3]
    assert convert(source, url, name="d", subsample=2)["version"] == report["version"]
    assert rollmill.verify(url, against_sources=True, workers=0)["ok"]


@pytest.mark.parametrize("options", [{"crop": "64x64"}, {"crop": "64x64", "on_error": "skip"}, {"where": "false"}])
def test_one_that_converts_nothing_changes_nothing(demos, url, options):
    version = convert(source := demos(picture=16), url)["version"]

    with contextlib.suppress(RollmillError):
        assert convert(source, url, overwrite=True, **options)["status"] == "partial"

    assert convert(source, url)["version"] == version


@pytest.mark.slow
def test_one_that_stops_is_noticed_and_finished_by_the_same_command(demos, url, monkeypatch):
    convert(source := demos(numbers=range(5), picture=32), url)
    options = {"cast": "action=float32", "resize": "16x16"}

    for done in (2, 4):
        with stopping_after(monkeypatch, 2):
            report = convert(source, url, overwrite=True, **options)
        assert (report["status"], report["converted"], report["outdated"]) == ("stopped", 2, 5 - done)
        assert dtypes(url) == ["float32"] * done + ["float64"] * (5 - done)
        with pytest.raises(ConflictError, match="overwrite to the stored settings is unfinished"):
            convert(source, url)
        assert rollmill.optimize(url, compression=f"zstd:{done}", workers=0, progress=False)["status"] == "done"
        verified = rollmill.verify(url, workers=0)
        assert (verified["ok"], verified["outdated"]) == (True, {"demos.hdf5": 5 - done})
        assert rollmill.info(url)["datasets"][0]["outdated"] == 5 - done

    report = convert(source, url, overwrite=True, **options)

    assert (report["status"], report["converted"], report["outdated"]) == ("done", 1, 0)
    convert(source, fresh := f"{url}-fresh", **options)
    assert rollmill.diff(url, fresh, workers=0)["equal"]
    assert rollmill.open(url).datasets["demos.hdf5"].settings == rollmill.open(fresh).datasets["demos.hdf5"].settings


@pytest.mark.slow
def test_one_that_was_killed_is_verified_against_its_new_source(demos, url, monkeypatch):
    convert(demos(), url, name="d")
    monkeypatch.setattr(ConvertPublisher, "end", lambda _: None)
    with stopping_after(monkeypatch, 2):
        convert(demos("other.hdf5", numbers=range(7, 11)), url, name="d", overwrite=True)

    assert rollmill.verify(url, against_sources=True, workers=0)["sources"]["compared"] == 2


def test_one_that_stopped_can_be_turned_back(demos, url, monkeypatch):
    convert(source := demos(), url)
    with stopping_after(monkeypatch, 2):
        convert(source, url, overwrite=True, cast="float32")

    assert convert(source, url, overwrite=True)["status"] == "done"
    assert dtypes(url) == ["float64"] * 4


@pytest.mark.slow
def test_an_episode_whose_replacement_fails_stays_until_that_is_mended(demos, url):
    convert(demos(), url)
    options = {"overwrite": True, "cast": "float32", "on_error": "skip"}

    report = convert(demos(widths={2: 3}), url, **options)

    assert (report["status"], report["outdated"]) == ("partial", 1)
    assert dtypes(url) == ["float32", "float32", "float64", "float32"]
    assert convert(demos(), url, **options)["status"] == "done"
    assert dtypes(url) == ["float32"] * 4


@pytest.mark.parametrize(("options", "status"), [({}, "done"), ({"cast": "float32"}, "partial")])
def test_a_short_listing_on_the_night_of_an_overwrite_removes_nothing(demos, url, options, status):
    convert(demos(), url)
    short = demos(numbers=[0])

    report = convert(short, url, overwrite=True, **options)

    assert (report["status"], report["kept"], len(actions(url))) == (status, 3, 4)
    assert convert(short, url, overwrite=True, prune=True, **options)["status"] == "done"
    assert list(actions(url)) == ["demo_0"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"limit": 2}, {"where": "total_reward < 5"}])
def test_what_new_options_leave_out_goes_and_is_counted_first(demos, url, options):
    convert(source := demos(), url, name="d")
    curate(url)

    for dry_run in (True, False):
        report = convert(source, url, name="d", overwrite=True, dry_run=dry_run, **options)
        assert (report["dropped"], report["curation_lost"]) == (2, NOTHING_LOST | {"pairs": 1})
        assert "1 preference pair" in report["datasets"][0]["warnings"][0]
    assert (report["status"], list(actions(url))) == ("done", ["demo_1"])

    convert(source, url, name="d", overwrite=True)
    assert list(actions(url)) == ["demo_1", "demo_2", "demo_3"]


@pytest.mark.slow
def test_edits_of_steps_go_and_are_counted_but_their_labels_stay(demos, url):
    convert(source := demos(), url, name="d")
    with rollmill.edit(url) as edit:
        edit.remove_steps(9, 12)
        edit.remove_steps(4, 5)
        edit.set_steps(0, {"action": -1})
        edit.relabel("d/demo_0", instruction="by hand")

    for dry_run in (True, False):
        report = convert(source, url, name="d", overwrite=True, dry_run=dry_run)
        assert report["curation_lost"] == NOTHING_LOST | {"edits": 3}
    assert actions(url) == {"demo_0": 0, "demo_1": 1, "demo_2": 2}
    assert rollmill.open(url)[0].instruction == "by hand"


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"cast": "float32"}])
def test_curation_follows_a_moved_source(demos, tmp_path, url, options):
    convert(source := demos(), url, name="d")
    expected = curate(url)

    report = convert(shutil.copy(source, tmp_path / "moved.hdf5"), url, name="d", overwrite=True, **options)

    assert (curation(url), report["curation_lost"]) == (expected, NOTHING_LOST)


@pytest.mark.slow
def test_other_episodes_under_the_same_keys_inherit_nothing(demos, url):
    convert(demos(numbers=range(6)), url, name="d")
    curate(url)
    other = demos("other.hdf5", value=100, steps=4)

    for dry_run in (True, False):
        report = convert(other, url, name="d", overwrite=True, dry_run=dry_run)
        assert report["curation_lost"] == {"deletions": 1, "labels": 1, "pairs": 1, "edits": 0}
    assert list(actions(url).values()) == [100, 101, 102, 103]
    assert not any(episode.instruction for episode in rollmill.open(url))
    assert (len(rollmill.open(url).pairs), report["dropped"]) == (0, 2)


@pytest.mark.slow
def test_a_source_without_names_that_changes_again_starts_it_afresh(tmp_path, url, monkeypatch):
    convert(write_d4rl(tmp_path, lengths=(5, 2, 4)).path, url)
    with stopping_after(monkeypatch, 1):
        convert(write_d4rl(tmp_path, lengths=(3, 3, 3)).path, url, overwrite=True)
    sample = write_d4rl(tmp_path, lengths=(2, 6))

    assert convert(sample.path, url, overwrite=True)["status"] == "done"
    for episode, expected in zip(rollmill.open(url), sample.episodes, strict=True):
        np.testing.assert_array_equal(episode["action"], expected["action"])


def test_a_job_with_the_old_settings_commits_nothing_after_it(demos, url, monkeypatch):
    def overwrite_once():
        monkeypatch.undo()
        convert(source, url, overwrite=True, cast="float32")

    convert(source := demos(), url, limit=1)
    monkeypatch.setattr(piece, "should_stop", overwrite_once)

    with pytest.raises(ConflictError, match="other settings"):
        convert(source, url)
    assert dtypes(url) == ["float32"] * 4


@pytest.mark.slow
def test_votes_on_some_steps_follow_them_where_that_is_known(demos, url):
    convert(source := demos(steps=8), url, name="d")
    with rollmill.edit(url) as edit:
        edit.add_pair(("d/demo_0", 2, 6), "d/demo_1", votes=(5, 1))

    for dry_run in (True, False):
        assert (
            convert(source, url, name="d", overwrite=True, subsample=2, dry_run=dry_run)["curation_lost"]
            == NOTHING_LOST
        )
    (pair,) = rollmill.open(url).pairs.table.to_pylist()
    assert (pair["start"], pair["stop"], pair["stop_2"], pair["votes"]) == (1, 3, 4, 5)

    for dry_run in (True, False):
        assert convert(source, url, name="d", overwrite=True, dry_run=dry_run)["curation_lost"]["pairs"] == 1
    assert len(rollmill.open(url).pairs) == 0


@pytest.mark.slow
def test_those_who_use_an_unfinished_one_are_told(demos, tmp_path, url, monkeypatch):
    convert(source := demos(), url)
    with stopping_after(monkeypatch, 1):
        convert(source, url, overwrite=True, subsample=2)

    with pytest.warns(UserWarning, match="'demos.hdf5' is unfinished: it has yet to replace 3 selected episodes"):
        rollmill.open(url).windows(1)
    for where, is_told in (("true", True), ("id LIKE '%demo_0'", False)):
        report = rollmill.export(url, tmp_path / "out.hdf5", format="robomimic", where=where, dry_run=True)
        assert ("settings" in report["changed"]) == is_told
