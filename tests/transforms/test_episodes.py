"""Transforms that take steps, make several episodes, take arguments, or change the rate."""

import numpy as np
import pytest
from support.converting import convert
from support.episodes import ids, make_episode, write_corpus

import rollmill
from rollmill.errors import ConflictError, UsageError, UserCodeError

HERE = {"workers": 0, "progress": False}


def chunks(episode, length=4):
    for start in range(0, episode.num_steps, length):
        piece = episode[start : start + length]
        piece.metadata["origin"] = f"{episode.dataset} at {episode.fps}"
        yield piece


@pytest.mark.parametrize("images", ["jpeg", "video"])
@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"transform": lambda episode: episode[3:-2]}, range(3, 19)),
        ({"transform": lambda episode: episode[np.arange(20) % 9 < 2][1:]}, [1, 9, 10, 18, 19, 20]),
        ({"resample": "30:4"}, [0, 7, 15, 20]),
        ({"resample": "2:3"}, [*(np.arange(30) * 2 // 3), 20]),
    ],
)
def test_pictures_stay_encoded_when_steps_are_taken(converted, tmp_path, images, options, rows):
    corpus, receipt = converted(make_episode(0, 20, 32), source_images=images, **options)
    source = rollmill.open(tmp_path / "source0")[0]
    np.testing.assert_array_equal(corpus[0]["observation/image"], source["observation/image"][list(rows)])
    assert receipt["columns"]["observation/image"]["codec"].startswith(images)
    assert corpus[0].key == "e0"


@pytest.mark.parametrize(("fps", "steps", "entries"), [(12, 8, ":2"), (10, 7, "0, -2:-1"), (45, 30, ":-1")])
def test_resampling_keeps_the_sums_of_rewards_and_relative_actions(converted, fps, steps, entries):
    moves = np.random.default_rng(0).normal(size=(20, 3))
    episode = make_episode(2, 20) | {"action": moves, "observation": np.vstack([np.zeros(3), moves.cumsum(axis=0)])}

    corpus, _ = converted(episode, source_metadata={"fps": 30}, resample=fps, relative=f"action[{entries}]")

    (new,) = corpus
    assert (new.num_steps, new.total_reward, corpus.datasets["demo"].metadata) == (
        steps,
        40,
        {"fps": fps, "source_fps": 30},
    )
    assert np.flatnonzero(new["terminated"]).tolist() == [steps - 1]
    np.testing.assert_allclose(new["action"][:, :2].sum(axis=0), moves[:, :2].sum(axis=0))
    np.testing.assert_array_equal(new["action"][:, 2], moves[np.arange(steps) * 30 // fps, 2])
    if fps < 30:
        np.testing.assert_allclose(new["action"][:, :2], np.diff(new["observation"], axis=0)[:, :2])
    assert rollmill.verify(corpus.url, against_sources=True, **HERE)["ok"]


def test_padding_keeps_a_pictures_proportions(converted):
    pictures = np.full((3, 24, 48, 3), 200, np.uint8)
    corpus, _ = converted({"observation/image": pictures, "action": np.ones(3)}, resize="32x32:pad")
    expected = np.pad(np.full((3, 16, 32, 3), 200), ((0, 0), (8, 8), (0, 0), (0, 0)))
    np.testing.assert_array_equal(corpus[0]["observation/image"], expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"resample": 10}, UsageError, "does not say its rate"),
        ({"resample": "fast"}, UsageError, "steps a second"),
        ({"relative": "action"}, UsageError, "--resample or --subsample"),
        ({"transform": chunks, "transform_kwargs": {"size": 3}}, UsageError, "takes the argument 'size'"),
        ({"transform": lambda episode: episode[9:]}, UserCodeError, "takes none of its 5 steps"),
        ({"transform": lambda episode: [episode, 3]}, UserCodeError, "returned a int"),
    ],
)
def test_what_cannot_be_done_is_refused(converted, options, error, message):
    with pytest.raises(error, match=message):
        converted(make_episode(0), **options)


@pytest.mark.slow
def test_the_pieces_that_a_transform_makes_follow_their_source_exactly_once(tmp_path, url):
    source, options = tmp_path / "source", {"name": "d", "transform": chunks}
    write_corpus(source, range(2), steps=10, metadata={"fps": 30})
    assert convert(source, url, **options)["converted"] == 2
    first = rollmill.open(url)
    assert ids(first)[:4] == ["d/e0[0000:0004]", "d/e0[0004:0008]", "d/e0[0008:0010]", "d/e1[0000:0004]"]
    assert (first[4].parent, first[4].metadata) == ("d/e1", {"origin": "d at 30"})
    assert convert(source, url, **options)["already_there"] == 2
    assert rollmill.open(url).version == first.version

    with rollmill.edit(url, **HERE) as edit:
        edit.relabel("d/e0[0000:0004]", instruction="by hand")
        edit.delete("d/e0[0004:0008]")
        edit.trim("d/e1[0000:0004]", 1, 3)
    assert rollmill.verify(url, against_sources=True, transform=chunks, **HERE)["sources"]["compared"] == 4
    with rollmill.edit(source, **HERE) as edit:
        edit.set_steps(0, {"reward": 7})
        edit.trim("demo/e0", 0, 8)
    write_corpus(source, [2], steps=3)
    assert convert(source, url, **options)["converted"] == 2

    keys = ["e0[0000:0004]", "e1[0000:0004]", "e1[0004:0008]", "e1[0008:0010]", "e2"]
    assert [episode.key for episode in rollmill.open(url)] == keys
    assert [(episode.instruction, episode.total_reward) for episode in rollmill.open(url)[:2]] == [
        ("by hand", 7),
        (None, 2),
    ]

    convert(source, url, **options, transform_kwargs={"length": 8}, overwrite=True)
    assert ids(rollmill.open(url)) == ["d/e0", "d/e1[0000:0008]", "d/e1[0008:0010]", "d/e2"]
    assert rollmill.verify(url, against_sources=True, transform=chunks, **HERE)["ok"]
    convert(source, url, **options, overwrite=True)
    assert [episode.key for episode in rollmill.open(url)] == keys


@pytest.mark.slow
def test_a_job_file_gives_a_transform_arguments_and_a_version_and_overwrites_one_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_corpus(name, range(1), name=name)
    (tmp_path / "ends.py").write_text("def first(episode, steps):\n    return [episode[:steps], episode[:steps]]\n")
    job = """
        corpus: corpus
        workers: 0
        convert:
          transform: ends:first
          transform_kwargs: {steps: 2}
          source:
            - {path: a, transform_kwargs: {steps: %d}, transform_version: %d, overwrite: %s}
            - b
    """

    def run(*settings):
        (tmp_path / "job.yaml").write_text(job % settings)
        rollmill.run("job.yaml")
        return ids(rollmill.open("corpus"))

    assert run(3, 1, "false") == ["a/e0[0000:0003]", "a/e0[0000:0003~1]", "b/e0[0000:0002]", "b/e0[0000:0002~1]"]
    added = rollmill.open("corpus").episodes["added_at"][-1]
    with pytest.raises(ConflictError, match="transform_version"):
        run(3, 2, "false")
    assert run(4, 2, "true")[:3] == ["a/e0[0000:0004]", "a/e0[0000:0004~1]", "b/e0[0000:0002]"]
    assert rollmill.open("corpus").episodes["added_at"][-1] == added
