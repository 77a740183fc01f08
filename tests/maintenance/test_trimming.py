"""Trims, splits and idle rules."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.commands import invoke, invoke_json
from support.converting import convert
from support.episodes import ids, write_corpus

import rollmill
from rollmill.errors import ConflictError, EpisodeError, NotFoundError, UsageError
from rollmill.operators.codecs import chunk
from rollmill.operators.codecs.video import decoder

HERE = {"workers": 0, "progress": False}


def shards(url):
    return len(list(Path(url, "shards").iterdir()))


def assert_has_steps(piece, whole, steps):
    steps = list(steps)
    for name in whole:
        rows = steps + [steps[-1] + 1] * (len(whole[name]) > whole.num_steps)
        np.testing.assert_array_equal(piece[name], whole[name][rows], strict=True)


@pytest.mark.parametrize("images", ["lossless", "jpeg", "video"])
def test_steps_are_taken_without_decoding_a_frame(url, images):
    before = write_corpus(url, range(3), steps=30, picture=32, images=images)
    mask = np.isin(np.arange(30), [1, 2, 5, 20, 21, 28])
    refuse = {"side_effect": AssertionError("decoded")}

    with (
        mock.patch.object(decoder._Decoder, "frames", **refuse),
        mock.patch("rollmill.operators.codecs.encoded.decode", wraps=chunk.decode, **refuse),
        rollmill.edit(url, **HERE) as edit,
    ):
        edit.trim("demo/e0", 3, 21)
        pieces = edit.split("demo/e1", [(0, 11, "reach"), (11, 30)])
        edit.keep_steps("demo/e2", mask)

    after = rollmill.open(url)
    assert ids(after) == ["demo/e0", *pieces, "demo/e2"] == ["demo/e0", "demo/e1[00:11]", "demo/e1[11:30]", "demo/e2"]
    kept = [(0, range(3, 21)), (1, range(11)), (1, range(11, 30)), (2, np.flatnonzero(mask))]
    for piece, (number, steps) in zip(after, kept, strict=True):
        assert_has_steps(piece, before[number], steps)
    assert [(e.parent, e.instruction, e.seed, e.complete) for e in after] == [
        (None, None, None, False),
        ("demo/e1", "reach", 1, False),
        ("demo/e1", None, None, True),
        (None, None, None, False),
    ]
    assert [edit.report[name] for name in ("trimmed", "split", "pieces", "steps_removed", "deleted")] == [
        2,
        1,
        2,
        36,
        0,
    ]
    assert (after.version, shards(url)) == (before.version + 1, 2)
    assert rollmill.verify(url, **HERE)["ok"]


@pytest.mark.slow
def test_trimming_both_ends_of_a_real_robots_video_decodes_nothing_and_leaves_its_frames(url):
    source = Path(__file__).parents[3] / "shared/benchmarks/g1"
    if not source.exists():
        pytest.skip("The G1 sample is not in ../shared.")
    rollmill.convert(source, url, **HERE)
    before, size = rollmill.open(url), rollmill.info(url)["bytes"]

    with mock.patch.object(decoder._Decoder, "frames") as decoding, rollmill.edit(url, **HERE) as edit:
        for episode in before:
            edit.trim(episode.id, 15, episode.num_steps - 15)

    assert (decoding.call_count, rollmill.info(url)["shards"]) == (0, 1)
    assert rollmill.info(url)["bytes"] < size
    for old, new in zip(before, rollmill.open(url), strict=True):
        (camera,) = (name for name in old if "cam_high" in name)
        np.testing.assert_array_equal(new.read(camera, 0, 3), old.read(camera, 15, 18))
        np.testing.assert_array_equal(new.read(camera, -3), old.read(camera, -18, -15))
    assert rollmill.verify(url, against_sources=True, **HERE)["ok"]


def test_labels_and_metadata_stay_and_changes_to_waiting_pieces_make_one_shard(url):
    metadata = {"operator": 2, "big": "x" * 3000}
    with rollmill.Writer(url, name="d") as writer:
        for key in "abc":
            columns = {"action": np.arange(20), "info/success": np.arange(20) == 19}
            writer.add(columns, key=key, instruction="lift", metadata=metadata)

    with rollmill.edit(url, **HERE) as edit:
        for key in "ab":
            edit.trim(f"d/{key}", 2, 18)
            first, second = edit.split(f"d/{key}", [(0, 8), (8, None, "place")])
            edit.trim(second, stop=3)
            edit.relabel(first, metadata={"phase": 1})
        edit.delete("d/c")

    found = [(e.key, e["action"].tolist()[::2], e.instruction, e.success, e.metadata) for e in rollmill.open(url)]
    assert found[:2] == [
        ("a[00:08]", [2, 4, 6, 8], "lift", True, metadata | {"phase": 1}),
        ("a[08:16]", [10, 12], "place", True, metadata),
    ]
    assert (len(found), shards(url)) == (4, 2)


@pytest.mark.parametrize("by", ["position", "id"])
def test_pieces_stay_on_their_parents_side_of_a_split(url, by):
    held_out = set(ids(write_corpus(url, range(12)).split(0.4, by=by)[1]))
    with rollmill.edit(url, **HERE) as edit:
        for number in range(0, 12, 2):
            edit.split(f"demo/e{number}", [(0, 2), (2, 5)])
        edit.remove_steps(5, 6)
    train, validation = ({e.parent or e.id for e in side} for side in rollmill.open(url).split(0.4, by=by))
    assert validation == held_out
    assert not train & validation


def test_votes_follow_their_steps(url):
    write_corpus(url, steps=10)
    with rollmill.edit(url, **HERE) as edit:
        edit.add_pair("demo/e0", ("demo/e1", 6, 9), votes=(2, 0))
        edit.add_pair(("demo/e0", 0, 2), "demo/e2")
        edit.add_pair(("demo/e0", 1, 5), "demo/e1")
        edit.trim("demo/e0", 2, 8)
        edit.split("demo/e1", [(0, 4), (4, 10)])

    sides = rollmill.open(url).pairs.table.select(
        ["episode", "start", "stop", "episode_2", "start_2", "stop_2", "votes"]
    )
    assert [list(pair.values()) for pair in sides.to_pylist()] == [
        ["demo/e0", 0, 6, "demo/e1[04:10]", 2, 5, 2],
        ["demo/e0", 0, 3, "demo/e1[04:10]", 0, 6, 0],
    ]
    assert (edit.report["pairs_moved"], edit.report["pairs_dropped"]) == (2, 1)


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    return write_corpus(str(tmp_path_factory.mktemp("trim") / "corpus"), range(1)).url


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda edit: edit.trim("demo/e0", 2, 6), "has 5 steps.*found 2 and 6"),
        (lambda edit: edit.trim("demo/e0", -1, 3), "0 <= start"),
        (lambda edit: edit.trim("demo/e0", 3, 3), "start < stop"),
        (lambda edit: edit.trim("demo/e0", 0.5, 3), "whole numbers"),
        (lambda edit: edit.trim("demo/e7", 0, 3), "no episode 'demo/e7'"),
        (lambda edit: edit.trim(0, 0, 3), "episode's id"),
        (lambda edit: edit.split("demo/e0", []), "at least one span"),
        (lambda edit: edit.split("demo/e0", (0, 3)), "each span as"),
        (lambda edit: edit.split("demo/e0", [(0, 3), (2, 5)]), "overlap"),
        (lambda edit: edit.split("demo/e0", [(0, 3), (3, 9)]), "found 3 and 9"),
        (lambda edit: edit.split("demo/e0", [(0, 3, 7)]), "must be text"),
        (lambda edit: edit.keep_steps("demo/e0", [True] * 6), r"shape \(6,\)"),
        (lambda edit: edit.keep_steps("demo/e0", [0, 1, 2, 3, 4]), "True or False"),
        (lambda edit: edit.keep_steps("demo/e0", [False] * 5), "keeps no step"),
        (lambda edit: edit.set_metadata("demo", fps=0), "above zero"),
        (lambda edit: edit.set_metadata("other", fps=5), "no dataset"),
    ],
)
def test_a_wrong_span_is_refused_at_once_and_changes_nothing(untouched, change, message):
    with rollmill.edit(untouched) as edit:
        with pytest.raises((UsageError, NotFoundError), match=message):
            change(edit)
        edit.trim("demo/e0", 0, 5)
    assert not edit.report["changed"]


@pytest.mark.slow
def test_a_trim_survives_a_compaction_and_fails_if_its_episode_changed(url):
    write_corpus(url, shard_size=1)
    with rollmill.edit(url, **HERE) as edit:
        edit.trim("demo/e0", 1, 4)
        rollmill.optimize(url, **HERE)
    late = rollmill.edit(url, **HERE)
    late.trim("demo/e1", 1, 4)
    late.trim("demo/e2", 1, 4)
    rollmill.trim(url, ids="demo/e2", start=2, **HERE)

    with pytest.raises(ConflictError, match="'e2' was changed"):
        late.commit()
    assert [episode.num_steps for episode in rollmill.open(url)] == [3, 5, 3, 5]


@pytest.mark.slow
def test_converting_again_undoes_nothing_and_verify_compares_the_pieces(tmp_path, url):
    source = tmp_path / "source"
    write_corpus(source, range(3), steps=10, metadata={"fps": 30})
    convert(source, url, name="d")
    with rollmill.edit(url, **HERE) as edit:
        edit.trim("d/e0", 2, 9)
        edit.split("d/e1", [(0, 4, "reach"), (4, 10)])
        edit.set_metadata("d", fps=5)
    rollmill.trim(url, ids="d/e0", start=1, **HERE)
    edited = rollmill.open(url)

    write_corpus(source, [3], steps=10)
    rollmill.optimize(source, **HERE)
    assert convert(source, url, name="d")["converted"] == 1

    after = rollmill.open(url)
    assert after.episodes[:4] == edited.episodes
    assert after.datasets["d"].metadata["fps"] == 5
    report = rollmill.verify(url, against_sources=True, **HERE)
    assert (report["ok"], report["sources"]["compared"]) == (True, 5)

    with rollmill.edit(source) as edit:
        edit.set_steps([0, 19], {"action": 9})  # The first was trimmed away.
    assert rollmill.verify(url, against_sources=True, **HERE)["sources"]["differing"] == 1
    assert [each["key"] for each in convert(source, url, name="d")["datasets"][0]["kept_episodes"]] == ["e1"]
    assert rollmill.open(url).episodes == after.episodes

    assert convert(source, url, name="d", overwrite=True)["curation_lost"]["edits"] == 3
    assert [episode.num_steps for episode in rollmill.open(url)] == [10] * 4
    assert rollmill.open(url).datasets["d"].metadata["fps"] == 5


@pytest.mark.slow
def test_collecting_again_undoes_nothing_and_replay_plays_what_starts_at_a_reset(url):
    rollmill.collect("CartPole-v1", url, 3, name="d", **HERE)
    with rollmill.edit(url, **HERE) as edit:
        edit.trim("d/0", 0, 5)
        edit.split("d/1", [(0, 3), (3, 6)])
        edit.keep_steps("d/2", np.arange(rollmill.open(url)[2].num_steps) != 2)
    edited = rollmill.open(url).episodes

    rollmill.collect("CartPole-v1", url, 4, name="d", **HERE)

    assert rollmill.open(url).episodes[:-1] == edited
    report = rollmill.replay(url, progress=False)
    assert (report["identical"], report["different"], report["skipped"]) == (3, 0, 2)

    with rollmill.edit(url, **HERE) as edit:
        edit.set_steps(-1, {"reward": 5})  # That is no trim.
    report = rollmill.replay(url, progress=False)
    assert (report["identical"], report["different"], report["skipped"]) == (2, 1, 2)


def test_thousands_of_trims_are_one_commit_and_a_shard_for_each_worker(url, shared_ray):
    before = write_corpus(url, range(1000))
    with rollmill.edit(url, workers=2, progress=False) as edit:
        for id in ids(before):
            edit.trim(id, 1, 4)
    after = rollmill.open(url)
    assert (after.version, rollmill.info(url)["shards"]) == (before.version + 1, 2)
    np.testing.assert_array_equal(
        after.steps.read("action", ...), before.steps.read("action", ...).reshape(-1, 5, 2)[:, 1:4].reshape(-1, 2)
    )


def write_actions(url, *actions, states=None):
    with rollmill.Writer(url, name="d") as writer:
        for number, action in enumerate(actions):
            columns = {"action": action, "info/step": np.arange(len(action))}
            if states is not None:
                columns["observation/state"] = states
            writer.add(columns, key=str(number), success=True)


def steps_left(url):
    return [episode["info/step"].tolist() for episode in rollmill.open(url)]


def speeds(*stretches):
    """Rests and motion in turn, with a gripper that stays open."""
    moving = np.repeat(np.arange(len(stretches)) % 2, stretches)[:, None]
    actions = np.random.default_rng(0).uniform(0.5, 1, (len(moving), 4)) * moving
    return np.hstack([actions, np.ones_like(moving)])


@pytest.mark.parametrize("as_positions", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [range(5, 31)]),
        ({"margin": 2}, [range(3, 33)]),
        ({"throughout": True}, [[*range(5, 15), *range(21, 31)]]),
        ({"split": True}, [range(5, 15), range(21, 31)]),
        ({"min_steps": 7}, [range(31)]),
    ],
)
def test_rests_are_found_in_noisy_speeds_and_positions(url, as_positions, options, expected):
    actions = speeds(5, 10, 6, 10, 8)
    if as_positions:
        actions[:, :4] = 3 + actions[:, :4].cumsum(axis=0)
    write_actions(url, actions + np.random.default_rng(1).normal(0, 1e-3, actions.shape))
    rollmill.trim(url, idle=True, **options, **HERE)
    assert steps_left(url) == list(map(list, expected))


def test_a_steady_command_is_no_rest_while_the_robot_moves(url):
    actions = np.vstack([speeds(0, 10), np.ones((10, 5))])
    write_actions(url, actions, states=np.vstack([np.zeros(5), actions.cumsum(axis=0)]))
    assert not rollmill.trim(url, idle=True, **HERE)["changed"]


def test_the_presets_follow_openpi_and_openvla_once(url, tmp_path):
    write_actions(url, speeds(3, 20, 7, 15, 9, 12, 8, 30), speeds(40))
    report = rollmill.trim(url, rule="openpi", **HERE)
    # A rest's first step differs from the one before. The third stretch is under 16 steps, and the others lose 10.
    assert steps_left(url) == [[*range(36), *range(74, 94)], list(range(40))]
    assert (report["all_idle_ids"], rollmill.trim(url, rule="openpi", **HERE)["changed"]) == (["d/1"], False)

    actions = speeds(3, 2, 4, 1)
    actions[[1, 7, 8], -1] = -1
    write_actions(tmp_path / "libero", actions)
    rollmill.trim(tmp_path / "libero", rule="openvla", **HERE)
    assert steps_left(tmp_path / "libero") == [[3, 4, 7, 9]]


@pytest.mark.slow
def test_a_dry_run_shows_what_would_go_and_writes_nothing(url):
    write_actions(url, speeds(5, 10, 4))
    files = sorted(Path(url).rglob("*"))

    shown = invoke("trim", url, "--idle", "--dry-run", "--workers", 0).stdout

    assert "d/0: of 19 steps, without 0:5, 15:19" in shown
    assert "Would trim 1 episode. Would remove 9 steps." in shown
    assert sorted(Path(url).rglob("*")) == files
    assert invoke_json("trim", url, "--idle", "--workers", 0)["trims"] == [
        {"id": "d/0", "steps": 19, "kept": [[5, 15]]}
    ]
    invoke("amend", url, "d", "--metadata", "fps=12.5")
    assert rollmill.open(url).datasets["d"].metadata == {"fps": 12.5}
    with pytest.raises(EpisodeError, match=r"'d/0'.*no column 'speed'"):
        rollmill.trim(url, column="speed", **HERE)
    with pytest.raises(UsageError, match="either --idle"):
        rollmill.trim(url)
