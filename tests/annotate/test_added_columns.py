"""Added columns are like any other to every job, until they are dropped."""

import json
import os
import urllib.request

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from support.annotating import QUIET, doubled, values, write_overlays
from support.episodes import make_episode, write_corpus

import rollmill
from rollmill.errors import ConflictError, FormatVersionError, NotFoundError, UsageError
from rollmill.pipelines.optimize.publish import OptimizePublisher
from rollmill.viewer import Viewer


def shard_ids(url):
    return {path.name for path in (url / "shards").iterdir() if any(path.rglob("*.parquet"))}


def shards_in_use(url):
    return rollmill.info(url)["shards"]


def done_again(url):
    return rollmill.annotate(url, doubled, name="value", **QUIET)["annotated"]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """A corpus with overlays, and a copy that has all columns in ordinary shards."""
    folder = tmp_path_factory.mktemp("twins")
    write_overlays(folder / "overlaid")
    rollmill.convert(folder / "overlaid", folder / "copy", **QUIET)
    return folder / "overlaid", folder / "copy"


@pytest.mark.slow
def test_a_copy_has_them_in_version_1(twins):
    assert [rollmill.info(url)["format_version"] for url in twins] == [2, 1]
    assert values(twins[1]) == [0, 3, 6, 9, None]
    assert rollmill.diff(*twins, **QUIET)["equal"]


@pytest.mark.parametrize(
    "read",
    [
        lambda view: view.steps[...],
        lambda view: view.windows(3, pad_after=2)[...],
        lambda view: view.transitions(columns=["observation/state", "action", "reward", "value"])[...],
        lambda view: next(iter(view.windows(2, columns=["value", "extra"]).stream(16, seed=1, shuffle=False))),
    ],
    ids=["steps", "windows", "transitions", "stream"],
)
def test_training_reads_them(twins, read):
    overlaid, copy = (read(rollmill.open(url).select("seed < 4")) for url in twins)
    assert set(overlaid["value"].ravel()) == {0, 3, 6, 9}
    np.testing.assert_equal(overlaid, copy)


def test_windows_say_which_episode_lacks_one(twins):
    with pytest.raises(UsageError, match="'demo/e4' lacks it"):
        rollmill.open(twins[0]).windows(2, columns="value")


def test_sql_and_statistics_see_them(twins):
    sql = "SELECT sum(value) AS value, max(caption) AS caption FROM steps GROUP BY episode ORDER BY episode"
    table = rollmill.open(twins[0]).sql(sql).to_pydict()
    assert table == {"value": [0, 15, 30, 45, None], "caption": [None, None, None, "step 4", None]}
    overlaid, copy = (rollmill.stats(url, columns="value", where="seed < 4", **QUIET)["columns"] for url in twins)
    assert overlaid == copy
    assert overlaid["value"]["mean"] == 4.5


def test_lint_checks_them(annotated):
    rollmill.annotate(annotated, lambda episode: {"ratio": np.full(5, np.nan)}, name="n", where="seed = 2", **QUIET)
    findings = rollmill.lint(annotated, **QUIET)["findings"]
    assert [(each["rule"], each["episode"]) for each in findings if each["column"] == "ratio"] == [
        ("non-finite", "demo/e2")
    ]


@pytest.mark.slow
def test_the_viewer_shows_them(annotated):
    with Viewer(annotated, port=0) as viewer, urllib.request.urlopen(f"{viewer.url}/api/episode?id=demo/e1") as reply:
        assert {"value", "extra/pair"} <= {plot["name"] for plot in json.load(reply)["plots"]}


def test_exports_hold_them(annotated, tmp_path):
    rollmill.export(annotated, tmp_path / "out", format="lerobot", fps=10, **QUIET)
    (data,) = (tmp_path / "out/data").rglob("*.parquet")
    assert np.ravel(pq.read_table(data)["value"].to_pylist())[::5].tolist() == [0, 2, 4, 6]


def test_diff_and_rollback_see_them_and_gc_keeps_what_is_needed(annotated):
    with_columns = rollmill.open(annotated).version
    assert rollmill.diff(f"{annotated}@1", annotated, **QUIET)["changed"] == 4
    rollmill.rollback(annotated, 1)
    assert values(annotated) == [None] * 4
    rollmill.rollback(annotated, with_columns)
    assert done_again(annotated) == 0

    old = shard_ids(annotated)
    rollmill.annotate(annotated, doubled, name="value", version="2", function_kwargs={"factor": 3}, **QUIET)
    rollmill.gc(annotated, older_than=0, force=True)
    assert len(old & shard_ids(annotated)) == 1
    assert values(annotated) == [0, 3, 6, 9]
    assert rollmill.verify(annotated, **QUIET)["ok"]

    rollmill.delete(annotated, "true")
    assert shards_in_use(annotated) == 0


def test_optimize_folds_them_in(url):
    write_overlays(url)
    before = rollmill.open(url).version
    assert rollmill.optimize(url, dry_run=True, **QUIET)["planned"]["reasons"] == {"overlays": 2}
    rollmill.optimize(url, **QUIET)
    assert shards_in_use(url) == 1
    assert rollmill.diff(f"{url}@{before}", url, **QUIET)["equal"]
    assert rollmill.optimize(url, **QUIET)["moved"] == 0


def test_optimize_keeps_a_column_that_arrives_while_it_runs(annotated, monkeypatch):
    commit = OptimizePublisher.commit

    def after_another_job(publisher):
        rollmill.annotate(annotated, "return_to_go", **QUIET)
        commit(publisher)

    monkeypatch.setattr(OptimizePublisher, "commit", after_another_job)
    rollmill.optimize(annotated, **QUIET)
    assert (values(annotated, "return_to_go"), shards_in_use(annotated)) == ([0, 5, 10, 15], 1)


def test_step_edits_fold_them_in(annotated):
    with rollmill.edit(annotated) as edit:
        edit.set_steps(0, {"value": -1})
        edit.trim("demo/e1", 1, 4)
        edit.split("demo/e2", [(0, 2), (2, 5)])
    corpus = rollmill.open(annotated)
    assert [episode["value"].tolist() for episode in corpus] == [[-1, 0, 0, 0, 0], [2] * 3, [4] * 2, [4] * 3, [6] * 5]
    for episode in corpus:
        assert np.array_equal(episode["extra/pair"], episode["observation/state"][:, :2])
    assert done_again(annotated) == 0
    assert rollmill.verify(annotated, **QUIET)["ok"]


def test_a_capacity_counts_their_bytes(annotated):
    rollmill.capacity(annotated, bytes=rollmill.info(annotated)["bytes"])
    assert len(rollmill.open(annotated)) == 4
    rollmill.annotate(annotated, "return_to_go", **QUIET)
    assert len(rollmill.open(annotated)) < 4


def test_a_damaged_overlay_costs_only_its_columns(url):
    write_corpus(url)
    own = shard_ids(url)
    done_again(url)
    for id in shard_ids(url) - own:
        (url / "shards" / id / "steps.parquet").write_bytes(b"damaged")
    assert sum(problem["episodes"] for problem in rollmill.verify(url, **QUIET)["problems"]) == 4
    repaired = rollmill.verify(url, repair=True, **QUIET)["repaired"]
    assert (repaired["lost"], repaired["lost_columns"], values(url)) == (0, 4, [None] * 4)
    assert (done_again(url), values(url)) == (4, [0, 2, 4, 6])


@pytest.mark.parametrize("folded", [False, True])
def test_only_an_episode_that_its_source_replaces_loses_them(tmp_path, url, folded):
    def write_source(rewards, age):
        with h5py.File(tmp_path / "demo.hdf5", "w") as file:
            for number, reward in enumerate(rewards):
                file[f"data/demo_{number}/actions"] = np.ones((3, 2))
                file[f"data/demo_{number}/obs/state"] = np.ones((3, 2))
                file[f"data/demo_{number}/rewards"] = np.full(3, reward)
        os.utime(tmp_path / "demo.hdf5", (age, age))
        return rollmill.convert(tmp_path / "demo.hdf5", url, **QUIET)

    write_source([1.0, 2.0], 1e9)
    done_again(url)
    if folded:
        rollmill.optimize(url, **QUIET)
    compared = rollmill.verify(url, against_sources=True, **QUIET)
    assert (compared["ok"], compared["sources"]["compared"]) == (True, 2)
    assert write_source([1.0, 5.0], 1.1e9)["status"] == "done"
    assert values(url) == [2, None]
    assert (done_again(url), values(url)) == (1, [2, 10])


@pytest.mark.parametrize(
    ("change", "evicted"), [("annotate", False), ("annotate and trim", False), ("assign", False), ("trim", True)]
)
def test_an_episode_stays_away_though_it_was_changed_before_it_left(tmp_path, url, change, evicted):
    def write_source(count, age):
        with h5py.File(tmp_path / "demo.hdf5", "w") as file:
            steps = np.arange(3 * count)
            file["observations"] = file["actions"] = steps[:, None] * 1.0
            file["rewards"], file["terminals"] = np.zeros(3 * count), steps % 3 == 2
        os.utime(tmp_path / "demo.hdf5", (age, age))
        rollmill.convert(tmp_path / "demo.hdf5", url, name="demo", **QUIET)

    write_source(2, 1e9)
    if "annotate" in change:
        rollmill.annotate(url, lambda episode: {"reward": np.ones(3)}, name="reward", overwrite=True, **QUIET)
    first = rollmill.open(url)[0].id
    with rollmill.edit(url) as edit:
        if "assign" in change:
            edit.set_steps(0, {"reward": 7})
        if "trim" in change:
            edit.trim(first, 1, 3)
    if evicted:
        rollmill.capacity(url, episodes=1)
        rollmill.capacity(url, unlimited=True)
    else:
        rollmill.delete(url, ids=first)
    write_source(3, 1.1e9)
    assert [episode["action"][0, 0] for episode in rollmill.open(url)] == [3, 6]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["minari", "robomimic", "replay-buffer", "lerobot-v2.1"])
def test_other_exports_are_those_of_a_copy_without_overlays(annotated, tmp_path, format):
    rollmill.convert(annotated, tmp_path / "copy", **QUIET)
    rate = {"fps": 10} if format.startswith("lerobot") else {}
    for name, source in (("a", annotated), ("b", tmp_path / "copy")):
        out = tmp_path / name / ("out.hdf5" if format == "robomimic" else "out-v0")
        rollmill.export(source, out, format=format, **rate, **QUIET)
        rollmill.convert(out, tmp_path / name / "back", name="back", **QUIET)
    first, second = (rollmill.open(tmp_path / name / "back") for name in "ab")
    np.testing.assert_equal(first.steps[...], second.steps[...])
    (column,) = (name for name in first[0] if name.endswith("value"))
    assert np.ravel(values(tmp_path / "a/back", column)).tolist() == [0, 2, 4, 6]


def test_a_feature_from_the_future_is_refused_by_name(annotated):
    newest = max((annotated / "manifest").iterdir())
    snapshot = json.loads(newest.read_text())
    assert (snapshot["format_version"], snapshot["features"]) == (2, ["overlays"])
    newest.write_text(json.dumps(snapshot | {"features": ["overlays", "holograms"]}))
    with pytest.raises(FormatVersionError, match="'holograms'"):
        rollmill.open(annotated)


def test_dropping_added_columns_copies_no_others(annotated):
    before = shard_ids(annotated)
    assert rollmill.drop(annotated, "demo", "extra")["columns_dropped"] == 1
    assert (values(annotated), values(annotated, "extra/pair")) == ([0, 2, 4, 6], [None] * 4)
    assert not any(list((annotated / "shards" / id).rglob("*.zarr")) for id in shard_ids(annotated) - before)
    assert done_again(annotated) == 0

    before = shard_ids(annotated)
    with rollmill.edit(annotated) as edit:
        edit.drop_columns("demo", "val*")
    assert (shard_ids(annotated), shards_in_use(annotated)) == (before, 1)
    assert rollmill.diff(f"{annotated}@1", annotated, **QUIET)["equal"]
    assert done_again(annotated) == 4


def test_dropping_a_camera_leaves_the_rest_and_other_datasets(url):
    write_corpus(url, picture=16)
    write_corpus(url, [7], "other", picture=16)
    rollmill.drop(url, "demo", ["observation/image", "truncated"])
    corpus = rollmill.open(url)
    assert list(corpus[1]) == ["observation/state", "action", "reward", "terminated"]
    assert np.array_equal(corpus[1]["action"], make_episode(1, picture=16)["action"])
    assert "observation/image" in corpus["other/e7"]
    assert rollmill.info(url)["format_version"] == 1
    assert rollmill.verify(url, **QUIET)["ok"]
    write_corpus(url, [4], picture=32)  # The camera's shape no longer binds the dataset.


def test_a_drop_survives_optimize_and_refuses_what_makes_no_sense(annotated):
    with rollmill.edit(annotated) as edit:
        with pytest.raises(NotFoundError, match="'worth'"):
            edit.drop_columns("demo", "worth")
        with pytest.raises(UsageError, match="without any column"):
            edit.drop_columns("demo", "*")
        edit.drop_columns("demo", ["value", "extra"])
        rollmill.optimize(annotated, **QUIET)
    assert rollmill.diff(f"{annotated}@1", annotated, **QUIET)["equal"]

    edit = rollmill.edit(annotated)
    edit.drop_columns("demo", "reward")
    done_again(annotated)
    with pytest.raises(ConflictError, match="was changed"):
        edit.commit()
