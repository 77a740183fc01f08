"""The job: what it stores, that it does each episode once, and what it refuses."""

import json
import os
import shutil
import sys
import tracemalloc

import numpy as np
import pytest
from support import cli
from support.annotating import QUIET, doubled, values
from support.episodes import make_episode, write_corpus

import rollmill
from rollmill.errors import ConflictError, EpisodeError, NotFoundError, UsageError, UserCodeError


def annotate(url, function, name="value", **options):
    return rollmill.annotate(url, function, name=name, **QUIET | options)


def never(episode):
    raise AssertionError(episode.id)


def test_only_the_new_columns_are_stored_and_no_picture_is_read(url):
    write_corpus(url, picture=16)
    (shard,) = (url / "shards").iterdir()
    shutil.move(shard / "arrays.zarr", url.parent / "aside")

    report = annotate(url, doubled, reads=["reward", "observation/state"])

    shutil.move(url.parent / "aside", shard / "arrays.zarr")
    assert (report["status"], report["annotated"], report["columns"]) == ("done", 4, ["value", "extra/pair"])
    new = [file for file in (url / "shards").rglob("*") if file.is_file() and shard not in file.parents]
    assert {file.name for file in new} == {"episodes.parquet", "steps.parquet"}
    assert report["bytes_written"] == sum(file.stat().st_size for file in new)
    episode = rollmill.open(url)["demo/e3"]
    assert episode["value"].tolist() == [6.0] * 5
    assert np.array_equal(episode["extra"]["pair"], make_episode(3)["observation"]["state"][:, :2])


@pytest.mark.slow
def test_an_episode_is_done_once_for_each_name_and_version(annotated):
    version = rollmill.open(annotated).version
    report = annotate(annotated, never)
    assert (report["annotated"], report["already_done"], report["version"]) == (0, 4, version)

    rollmill.relabel(annotated, "true", success=True)
    rollmill.optimize(annotated, **QUIET)
    write_corpus(annotated, [4, 5], picture=16)
    assert annotate(annotated, never, dry_run=True)["remaining"] == 2
    assert annotate(annotated, doubled, function_kwargs={"factor": 10})["annotated"] == 2
    assert values(annotated) == [0, 2, 4, 6, 40, 50]

    assert annotate(annotated, doubled, version=2, function_kwargs={"factor": 3})["annotated"] == 6
    assert annotate(annotated, never, version="2")["annotated"] == 0
    assert values(annotated) == [0, 3, 6, 9, 12, 15]
    assert values(annotated, version=version) == [0, 2, 4, 6]


@pytest.mark.parametrize("folded", [False, True])
def test_a_new_version_leaves_none_of_the_old_ones_columns(annotated, folded):
    if folded:
        rollmill.optimize(annotated, **QUIET)
    annotate(annotated, lambda episode: {"extra": episode["reward"] > 1}, version="2")
    assert [list(episode)[6:] for episode in rollmill.open(annotated)] == [["extra"]] * 4
    assert values(annotated, "extra") == [False, False, True, True]
    assert rollmill.verify(annotated, **QUIET)["ok"]


def test_of_two_annotations_of_one_column_the_later_wins(annotated):
    annotate(annotated, lambda episode: {"value": -episode["reward"]}, "other", where="seed >= 2")
    assert values(annotated) == [0, 2, -2, -3]
    assert rollmill.open(annotated).steps.read("value")[::5].tolist() == [0, 2, -2, -3]
    annotate(annotated, doubled, version="2", where="seed = 3")
    assert values(annotated) == [0, 2, -2, 6]


def test_a_view_says_which_episodes_and_may_be_old(url):
    view = write_corpus(url).select("seed >= 2")
    rollmill.relabel(url, "true", success=True)
    assert annotate(url, doubled, where=view)["annotated"] == 2
    assert annotate(view, never)["already_done"] == 2
    assert values(url) == [None, None, 4, 6]


def test_labels_alone_leave_the_format_at_version_1(url):
    write_corpus(url)

    def judge(episode):
        return {"success": episode["reward"][0] > 1, "instruction": episode.key, "metadata": {"score": np.float32(1)}}

    assert annotate(url, judge)["annotated"] == 4
    assert annotate(url, never)["annotated"] == 0
    episode = rollmill.open(url).select("success")[0]
    assert (episode.id, episode.instruction, episode.metadata) == ("demo/e2", "e2", {"score": 1.0})
    assert len(episode.keys()) == 5
    assert rollmill.info(url)["format_version"] == 1
    assert "features" not in json.loads(max((url / "manifest").iterdir()).read_text())
    annotate(url, doubled, "columns")
    assert rollmill.info(url)["format_version"] == 2


def test_blocks_give_what_whole_episodes_do(url):
    write_corpus(url, steps=7, picture=16)
    with rollmill.Writer(url, name="demo") as writer:
        writer.add(make_episode(9, 0, 16))
    seen = []

    def brightness(episode):
        seen.append((getattr(episode, "start", None), len(episode["observation/image"]), len(episode["action"])))
        return {"light": episode["observation/image"].mean(axis=(1, 2, 3)), "push": episode["action"][:, 0]}

    annotate(url, brightness, block_steps=3)
    assert seen[:3] == [(0, 3, 3), (3, 3, 3), (6, 2, 1)]
    blocks = rollmill.open(url).version
    annotate(url, brightness, version="2")
    assert rollmill.diff(f"{url}@{blocks}", url, **QUIET)["equal"]


def test_blocks_join_as_the_rows_of_one_list_do(url):
    write_corpus(url, [0], steps=6)
    box = np.ones((1, 4), "float32")
    found = {
        "best": [None, None, box[0], None, None, None],
        "boxes": [box, box, box[:0], box, None, None],
        "caption": [None, None, "a", "b", "longer", None],
        "score": [0, 0, 0.5, 1, 2, 2],
        "nothing": [None] * 6,
    }

    def detect(block):
        return {name: rows[block.start : block.start + block.num_steps] for name, rows in found.items()}

    annotate(url, detect, block_steps=2)
    blocks = rollmill.open(url).version
    annotate(url, lambda episode: found, version="2")
    assert rollmill.diff(f"{url}@{blocks}", url, **QUIET)["equal"]
    with pytest.raises(EpisodeError, match=r"steps 2 to 4 of.*'tag' holds text after numbers"):
        annotate(url, lambda block: {"tag": [block.start and "late"] * 2}, "tags", block_steps=2)


@pytest.mark.slow
def test_memory_follows_the_block_and_not_the_episode(url):
    write_corpus(url, [0], steps=300)

    def depth(block):
        steps = np.arange(block.start, block.start + block.num_steps, dtype="float32")
        return {"depth": np.broadcast_to(steps[:, None, None], (len(steps), 512, 512))}

    tracemalloc.start()
    try:
        annotate(url, depth, block_steps=4)
        assert tracemalloc.get_traced_memory()[1] < 100e6  # Of 315 MB.
    finally:
        tracemalloc.stop()
    assert rollmill.open(url)[0].read("depth", 253, 258)[:, 7, 7].tolist() == [253, 254, 255, 256, 257]


def test_episodes_without_what_it_reads_are_counted_and_wait(url):
    write_corpus(url)
    write_corpus(url, [7], "filmed", picture=16)
    report = annotate(url, doubled, reads="observation/image")
    assert (report["status"], report["annotated"], report["skipped"]) == ("partial", 1, 4)
    assert annotate(url, doubled)["annotated"] == 4
    with pytest.raises(NotFoundError, match="'rewards'"):
        annotate(url, never, "other", reads=["rewards"])


def test_a_column_of_the_source_is_replaced_only_when_asked(url):
    write_corpus(url)

    def halved(episode):
        return {"reward": episode["reward"] / 2}

    with pytest.raises(EpisodeError, match=r"came with a column 'reward'.*--overwrite"):
        annotate(url, halved)
    annotate(url, halved, overwrite=True)
    assert values(url, "reward") == [0, 0.5, 1, 1.5]
    assert rollmill.open(url).episodes["total_reward"].to_pylist() == [0, 2.5, 5, 7.5]


@pytest.mark.slow
def test_added_observations_of_two_shapes_stop_no_later_job(url):
    write_corpus(url)
    annotate(url, lambda episode: {"observation/code": np.ones((5, 2))})
    annotate(url, lambda episode: {"observation/code": np.ones((5, 3))}, version="2", where="seed >= 2")
    assert rollmill.optimize(url, **QUIET)["status"] == "done"
    rollmill.drop(url, "demo", "reward")
    rollmill.trim(url, where="true", start=1, **QUIET)
    assert [episode["observation/code"].shape for episode in rollmill.open(url)] == [(4, 2), (4, 2), (4, 3), (4, 3)]


@pytest.mark.parametrize(
    ("returned", "options", "message"),
    [
        ({"action": np.zeros((5, 9))}, {"overwrite": True}, r"'action' has rows of shape \[9\], but this dataset's"),
        ({"value": np.zeros(3)}, {}, "'demo/e0'.*'value' has 3 rows, but an episode of 5 steps needs 5 or 6"),
        ({"value": np.zeros(3)}, {"block_steps": 2}, "steps 0 to 2 of.*3 rows, but the block has 2 steps"),
        ({"value": 1.5}, {}, "Put values of the whole episode in `metadata`"),
        ({"value": [object()] * 5}, {}, "expected numbers, text or bytes"),
        ({"observation": np.zeros(5)}, {}, "both a column and the group"),
        ({"_step": np.zeros(5)}, {}, "cannot name a column"),
        ({"success": np.zeros(5, bool)}, {}, "must be True, False or None"),
        ({"instruction": 3}, {}, "must be text"),
        ({"metadata": [1]}, {}, "must be a dict"),
        (None, {}, "Expected a dict of new columns"),
    ],
)
def test_a_result_that_does_not_fit_is_refused(url, returned, options, message):
    version = write_corpus(url).version
    with pytest.raises(EpisodeError, match=message):
        annotate(url, lambda episode: returned, **options)
    assert rollmill.open(url).version == version
    assert len(list((url / "shards").iterdir())) == 1


@pytest.mark.parametrize(
    "options",
    [{"name": ""}, {"name": None}, {"version": 1.5}, {"block_steps": 0}, {"gpus_per_worker": 1.5}, {"where": "5"}],
)
def test_wrong_options_are_refused(url, options):
    write_corpus(url, [0])
    with pytest.raises(UsageError):
        annotate(url, lambda episode: {}, **options)


def test_a_function_that_raises_is_named_and_what_was_finished_stays(url):
    write_corpus(url)
    with pytest.raises(UserCodeError, match="'demo/e2': ZeroDivisionError") as failure:
        annotate(url, lambda episode: doubled(episode, 2 // (episode.seed < 2)))
    assert (failure.value.report["annotated"], values(url)) == (2, [0, 2, None, None])
    assert annotate(url, doubled)["annotated"] == 2


def test_a_function_that_exits_does_not_end_the_job_as_a_success(url):
    write_corpus(url, [0])
    with pytest.raises(UserCodeError, match="'demo/e0': SystemExit"):
        annotate(url, lambda episode: sys.exit(0))


def meanwhile(action):
    """`doubled`, but once it has read episode 3, another job acts."""

    def function(episode):
        result = doubled(episode)
        if episode.seed == 3:
            action()
        return result

    return function


def test_an_episode_that_changed_meanwhile_gets_no_stale_result(url):
    write_corpus(url)

    def edit():
        with rollmill.edit(url) as changes:
            changes.set_steps(slice(15, 20), {"reward": 50})

    with pytest.raises(ConflictError, match=r"1 episode .* changed while the function ran, such as 'demo/e3'"):
        annotate(url, meanwhile(edit))
    assert values(url) == [0, 2, 4, None]
    assert annotate(url, doubled)["annotated"] == 1
    assert values(url) == [0, 2, 4, 100]


@pytest.mark.parametrize(
    ("action", "counts"),
    [
        (lambda url: rollmill.optimize(url, **QUIET), (4, 0, 0)),
        (lambda url: rollmill.annotate(url, "return_to_go", **QUIET), (4, 0, 0)),
        (lambda url: rollmill.delete(url, ids="demo/e3"), (3, 0, 1)),
        (lambda url: annotate(url, doubled, where="seed = 3"), (3, 1, 0)),
    ],
    ids=["optimize", "another annotation", "delete", "the same annotation"],
)
def test_other_jobs_go_on_beside_it(url, action, counts):
    write_corpus(url, shard_size=1)
    report = annotate(url, meanwhile(lambda: action(url)))
    assert (report["annotated"], report["already_done"], report["gone"]) == counts
    assert values(url) == [0, 2, 4, 6][: 4 - report["gone"]]
    assert rollmill.verify(url, **QUIET)["ok"]


def test_a_class_is_made_once_for_each_actor(shared_ray, bucket):
    class Model:
        def __init__(self, factor):
            self.factor, self.token = factor, os.urandom(4).hex()

        def __call__(self, episode):
            return {"value": self.factor * episode["reward"], "metadata": {"by": [os.getpid(), self.token]}}

    write_corpus(url := f"{bucket}/corpus", range(12))
    report = annotate(url, Model, function_kwargs={"factor": 2}, workers=2)
    assert (report["annotated"], values(url)) == (12, list(range(0, 24, 2)))
    makers = {tuple(episode.metadata["by"]) for episode in rollmill.open(url)}
    assert len(makers) == len(dict(makers)) <= 2
    assert os.getpid() not in dict(makers)
    assert rollmill.open(url).windows(2, columns="value")[-1]["value"].tolist() == [22, 22]


@pytest.mark.slow
def test_the_commands_and_job_file_steps(tmp_path):
    write_corpus(url := tmp_path / "corpus")
    (tmp_path / "mine.py").write_text("def scaled(episode, by):\n    return {'value': by * episode['reward']}\n")
    arguments = ["mine:scaled", "--name", "N", "--version", "7", "--reads", "reward", "--function-kwargs", "by=2"]
    assert "Annotated 4 episodes as 'N'" in cli.run("annotate", url, *arguments, cwd=tmp_path).stdout
    assert values(url) == [0, 2, 4, 6]
    (tmp_path / "job.yaml").write_text(
        "corpus: corpus\nsteps:\n"
        "  - annotate: {function: return_to_go, version: 2, function_kwargs: {gamma: 0}}\n"
        "  - drop: {dataset: demo, columns: value}\n"
    )
    assert "Dropped 1 column" in cli.run("run", "job.yaml", cwd=tmp_path).stdout
    assert (values(url), values(url, "return_to_go")) == ([None] * 4, [0, 1, 2, 3])
