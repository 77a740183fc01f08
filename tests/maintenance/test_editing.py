import pickle
from pathlib import Path

import numpy as np
import pytest
from support.commands import invoke, invoke_json
from support.episodes import ids, make_episode, write_corpus

import rollmill
from rollmill.errors import ConflictError, EpisodeError, NotFoundError, UsageError


def shard_files(url):
    return sorted(Path(url, "shards").rglob("*"))


def keys(url):
    return [episode.key for episode in rollmill.open(url)]


@pytest.mark.slow
def test_index_edits_make_one_commit_and_rewrite_no_shard(url):
    write_corpus(url, name="other")
    before = write_corpus(url)
    shards = shard_files(url)

    with rollmill.edit(url) as edit:
        assert edit.delete("demo/e0") == edit.delete(where="id = 'demo/e1'") == 1
        edit.rename_dataset("demo", "lift")
        edit.relabel(["lift/e2"], instruction="lift it", success=True, metadata={"operator": 2})
        edit.remove_dataset("other")

    after = rollmill.open(url)
    assert (after.version, ids(after), list(after.datasets)) == (before.version + 1, ["lift/e2", "lift/e3"], ["lift"])
    assert (after[0].instruction, after[0].metadata) == ("lift it", {"operator": 2})
    assert ids(after.select("success")) == ["lift/e2"]
    assert (edit.report["deleted"], edit.report["removed"], edit.report["relabelled"]) == (2, 4, 1)
    assert shard_files(url) == shards
    assert len(rollmill.open(url, before.version)) == 8


def test_an_error_a_dry_run_and_an_empty_edit_leave_nothing(url):
    before = write_corpus(url, picture=16)
    shards = shard_files(url)

    def change(edit, id):
        with edit:
            edit.set_steps(0, {"reward": 1})
            edit.delete(id)

    with pytest.raises(NotFoundError, match="nope"):
        change(rollmill.edit(url), "demo/nope")
    change(dry := rollmill.edit(url, dry_run=True), "demo/e1")
    with rollmill.edit(url) as edit:
        edit.delete(where="false")

    assert (dry.report["deleted"], edit.report["changed"]) == (1, False)
    assert (rollmill.open(url).version, shard_files(url)) == (before.version, shards)
    with pytest.raises(UsageError, match="ended"):
        edit.clear()


def test_relabelling_merges_metadata_wherever_it_is_kept(url):
    with rollmill.Writer(url, name="d") as writer:
        writer.add(
            make_episode(0), key="k", instruction="x", metadata={"a": 1, "b": 2, "big": "x" * 3000, "c": "y" * 3000}
        )
    with rollmill.edit(url) as edit:
        edit.relabel("d/k", instruction=None, metadata={"a": None, "big": None, "new": [1]})

    episode = rollmill.open(url)[0]
    assert (episode.instruction, episode.metadata) == (None, {"b": 2, "c": "y" * 3000, "new": [1]})


def test_deleted_keys_stay_out_and_a_removed_dataset_can_return(url):
    write_corpus(url)
    with rollmill.edit(url) as edit:
        edit.clear()
    assert len(write_corpus(url)) == 0
    with rollmill.edit(url) as edit:
        edit.remove_dataset("demo")
    assert len(write_corpus(url)) == 4


@pytest.mark.parametrize(
    "index",
    [3, -1, slice(3, 12), slice(None, None, -7), [17, 2, 9], np.array([[0, 6], [7, 19]]), np.arange(20) % 3 == 0, ...],
)
def test_assigned_steps_read_back_as_numpy_would(url, index):
    before = write_corpus(url)
    actions, rewards = before.steps.read("action", ...), before.steps.read("reward", ...)
    actions[index] = values = np.random.default_rng(0).normal(size=actions[index].shape)
    rewards[index] = 100

    with rollmill.edit(url) as edit:
        edit.set_steps(index, {"action": values, "reward": 100})

    after = rollmill.open(url)
    np.testing.assert_array_equal(after.steps.read("action", ...), actions, strict=True)
    assert after.episodes["total_reward"].to_pylist() == rewards.reshape(4, 5).sum(axis=1).tolist()
    assert ids(after) == ids(before)
    for old, new in zip(before, after, strict=True):
        np.testing.assert_array_equal(old["observation/state"], new["observation/state"])


def test_an_assigned_picture_is_exact_and_the_others_lose_nothing_more(url):
    before = write_corpus(url, range(2), picture=32, images="jpeg")
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3))

    with rollmill.edit(url) as edit:
        edit.set_steps(1, {"observation/image": noise})
        edit.set_steps([4, 9], {"terminated": False})

    expected = before[0]["observation/image"]
    expected[1] = noise
    after = rollmill.open(url)
    np.testing.assert_array_equal(after[0]["observation/image"], expected)
    np.testing.assert_array_equal(after[1]["observation/image"], before[1]["observation/image"])
    assert [episode.complete for episode in after] == [False, False]


def test_assigning_fills_gaps_and_lengthens_text(url):
    with rollmill.Writer(url) as writer:
        writer.add({"action": np.arange(3), "gap": [1, None, None], "text": ["a", "b", "c"]})
    with rollmill.edit(url) as edit:
        edit.set_steps(1, {"gap": 7, "text": "longer"})
    episode = rollmill.open(url)[0]
    assert (episode["gap"].tolist(), episode["text"].tolist()) == ([1, 7, None], ["a", "longer", "c"])


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda edit: edit.set_steps(20, {"reward": 0}), IndexError),
        (lambda edit: edit.set_steps(0, {"rewards": 0}), NotFoundError),
        (lambda edit: edit.set_steps(0, {"action": [1, 2, 3]}), EpisodeError),
        (lambda edit: edit.set_steps(0, {"action": 1e300}), EpisodeError),
        (lambda edit: edit.set_steps(0, {"terminated": 0.5}), EpisodeError),
        (lambda edit: edit.set_steps(0, {"reward": "high"}), EpisodeError),
        (lambda edit: edit.delete(), UsageError),
        (lambda edit: edit.delete(3), UsageError),
        (lambda edit: edit.delete(["demo/e0", "demo/e9"]), NotFoundError),
        (lambda edit: edit.relabel("demo/e0"), UsageError),
        (lambda edit: edit.relabel("demo/e0", instruction=3), UsageError),
        (lambda edit: edit.relabel("demo/e0", metadata={"a": "x" * 100_000}), UsageError),
        (lambda edit: edit.rename_dataset("demo", "other"), ConflictError),
        (lambda edit: edit.set_capacity(steps=0), UsageError),
        (lambda edit: edit.shrink(-1), UsageError),
        (lambda edit: edit.add_pair("demo/e0", ("demo/e1", 2, 6)), UsageError),
        (lambda edit: edit.add_pair("demo/e0", "demo/e1", (1, float("nan"))), UsageError),
        (lambda edit: edit.add_pair("demo/e0", "demo/e1", priors=(1, 1)), UsageError),
        (lambda edit: edit.update_votes(0, (1, 0)), NotFoundError),
    ],
)
def test_a_wrong_change_is_refused_at_once_and_changes_nothing(two_datasets, change, error):
    with rollmill.edit(two_datasets) as edit, pytest.raises(error):
        change(edit)
    assert not edit.report["changed"]


@pytest.fixture(scope="module")
def two_datasets(tmp_path_factory):
    url = str(tmp_path_factory.mktemp("edit") / "corpus")
    write_corpus(url, range(3))
    write_corpus(url, range(1), name="other")
    return url


@pytest.mark.parametrize("images", ["lossless", "jpeg", "video"])
def test_an_episode_cut_in_the_middle_becomes_two(url, images):
    before = write_corpus(url, range(3), steps=12, picture=32, images=images)

    with rollmill.edit(url) as edit:
        edit.remove_steps(12 + 3, 12 + 10)

    after, whole = rollmill.open(url), before[1]
    assert keys(url) == ["e0", "e1[00:03]", "e1[10:12]", "e2"]
    for piece, start, stop in ((after[1], 0, 3), (after[2], 10, 12)):
        np.testing.assert_array_equal(piece["action"], whole["action"][start:stop])
        np.testing.assert_array_equal(piece["observation/image"], whole["observation/image"][start : stop + 1])
    assert [(e.seed, e.complete, e.total_reward) for e in after[1:3]] == [(1, False, 3), (None, True, 2)]
    assert len(write_corpus(url, range(3))) == 4
    assert rollmill.verify(url, workers=0, progress=False)["ok"]


def test_removing_ranges_and_shrinking_act_on_flat_steps(url):
    states = write_corpus(url, range(6)).steps.read("observation/state", ...)

    with rollmill.edit(url) as edit:
        edit.remove_steps(3, 15)
        edit.remove_steps(-2, None)
        edit.shrink(7)

    assert keys(url) == ["e0[0:3]", "e3[0:4]"]
    np.testing.assert_array_equal(rollmill.open(url).steps.read("observation/state"), states[[0, 1, 2, 15, 16, 17, 18]])
    assert edit.report["steps_removed"] == 23


def test_a_capacity_drops_the_oldest_by_arrival_in_every_writers_commit(url):
    write_corpus(url, [0, 1], name="a")
    early = rollmill.Writer(url, name="a")
    write_corpus(url, [2, 3], name="b")
    with rollmill.edit(url) as edit:
        edit.set_capacity(steps=17)
    assert (keys(url), edit.report["evicted"]) == (["e1", "e2", "e3"], 1)

    with early:
        early.add(make_episode(4, steps=10), key="e4")

    assert ids(rollmill.open(url)) == ["a/e4", "b/e3"]
    assert rollmill.log(url)["commits"][0]["summary"] == {"added": 1, "evicted": 2}
    assert len(write_corpus(url, [0, 1], name="a")) == 2
    with rollmill.edit(url) as edit:
        edit.set_capacity()
    assert len(write_corpus(url, range(5, 9))) == 6


def test_a_capacity_in_bytes_or_episodes_holds(url):
    write_corpus(url, range(8), picture=32)
    with rollmill.edit(url) as edit:
        edit.set_capacity(bytes=int(rollmill.info(url)["bytes"] * 0.7))
    assert keys(url) == ["e3", "e4", "e5", "e6", "e7"]
    with rollmill.edit(url) as edit:
        edit.set_capacity(episodes=2, bytes="1GB")
    assert keys(url) == ["e6", "e7"]


@pytest.fixture
def paired(url):
    write_corpus(url)
    with rollmill.edit(url) as edit:
        edit.add_pair("demo/e0", ("demo/e1", 1, 3), votes=(2, 0), priors=((1, 2), (3, 4)))
        edit.add_pair("demo/e2", "demo/e3", votes=np.array([0.5, 0.5]))
    return url


def test_pairs_give_both_sides_padded_with_lengths_votes_and_priors(paired):
    corpus = rollmill.open(paired)
    pairs = pickle.loads(pickle.dumps(corpus.pairs))
    first, second = pairs

    np.testing.assert_array_equal(first["observation/state"], corpus[0]["observation/state"][:5])
    np.testing.assert_array_equal(first["action_2"], np.pad(corpus[1]["action"][1:3], ((0, 3), (0, 0))))
    assert [first[name] for name in ("length", "length_2", "votes", "votes_2")] == [5, 2, 2, 0]
    assert (first["beta_priori_2"].tolist(), second["beta_priori"].tolist()) == ([3, 4], [1, 1])
    assert pairs.table["episode_2"].to_pylist() == ["demo/e1", "demo/e3"]
    assert [len(corpus[1:].pairs), len(corpus[1:3].pairs), corpus[1:].pairs[0]["id"]] == [1, 0, 1]
    assert "reward" not in pairs.with_columns(["observation"])[-1]


def test_votes_are_updated_by_id_and_no_id_is_used_twice(paired):
    with rollmill.edit(paired) as edit:
        edit.update_votes(0, (3, 1))
        edit.delete("demo/e3")
        edit.add_pair("demo/e0", "demo/e2")
    table = rollmill.open(paired).pairs.table
    assert (table["id"].to_pylist(), table["votes_2"].to_pylist()) == ([0, 2], [1, 0])
    assert table["beta_priori"].to_pylist() == [[1, 2], None]


def test_cutting_an_episode_drops_its_pairs_and_says_so(paired):
    assert "Dropped 1 preference pair" in invoke("cut", paired, "--start", 6, "--stop", 7).stdout
    assert rollmill.open(paired).pairs.table["id"].to_pylist() == [1]


def test_an_edit_keeps_what_others_commit_meanwhile(url):
    write_corpus(url)
    with rollmill.edit(url) as edit:
        edit.delete(where="seed IN (0, 9)")
        edit.set_steps(0, {"reward": 5})
        write_corpus(url, [9])
        rollmill.delete(url, ids=["demo/e0", "demo/e3"])
    assert keys(url) == ["e1", "e2", "e9"]
    assert rollmill.open(url)[0].total_reward == 9


CHANGES = {
    "relabel": lambda edit: edit.relabel("demo/e0", instruction=str(id(edit))),
    "assign": lambda edit: edit.set_steps(0, {"action": 0}),
    "cut": lambda edit: edit.remove_steps(1, 2),
    "delete": lambda edit: edit.delete("demo/e0"),
    "pair": lambda edit: edit.add_pair("demo/e0", "demo/e2"),
    "vote": lambda edit: edit.update_votes(0, (id(edit), 0)),
}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("relabel", "assign"),
        ("assign", "relabel"),
        ("cut", "delete"),
        ("delete", "relabel"),
        ("pair", "cut"),
        ("vote", "vote"),
    ],
)
def test_an_edit_fails_whole_if_what_it_touches_changed_meanwhile(paired, ours, theirs):
    edit = rollmill.edit(paired)
    edit.delete("demo/e3")
    CHANGES[ours](edit)
    with rollmill.edit(paired) as rival:
        CHANGES[theirs](rival)

    with pytest.raises(ConflictError, match="while this edit was open"):
        edit.commit()
    assert rollmill.open(paired).version == rival.report["version"]


@pytest.mark.slow
def test_the_commands_edit_as_python_does(url):
    write_corpus(url)
    invoke("relabel", url, "--id", "demo/e3", "--instruction", "go", "--failure", "--metadata", "take=2")
    invoke("rename", url, "demo", "new")
    assert "Evicted 3 episodes" in invoke("capacity", url, "--episodes", 1).stdout
    (episode,) = rollmill.open(url)
    assert (episode.id, episode.instruction, episode.success, episode.metadata) == ("new/e3", "go", False, {"take": 2})
    assert invoke_json("remove", url, "new")["episodes"] == 0
