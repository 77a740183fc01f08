"""Subsampling and shifting, on episodes whose values are their step numbers."""

import numpy as np
import pytest
from support.episodes import write_corpus

import rollmill


def counting(steps, final_observation=True):
    return {
        "observation": np.arange(steps + final_observation),
        "action": np.arange(steps),
        "reward": np.arange(steps, dtype=np.uint8) + 100,
        "terminated": np.arange(steps) == steps - 1,
        "truncated": np.zeros(steps, bool),
        "info/success": np.arange(steps) == 1,
    }


def values(episode):
    return {name: episode[name].tolist() for name in episode}


def test_a_subsampled_step_stands_for_all_the_steps_of_its_group(converted):
    corpus, _ = converted(counting(7), source_metadata={"fps": 30}, subsample=3)
    assert values(corpus[0]) == {
        "observation": [0, 3, 6, 7],
        "action": [0, 3, 6],
        "reward": [303, 312, 106],
        "terminated": [False, False, True],
        "truncated": [False] * 3,
        "info/success": [True, False, False],
    }
    assert corpus.datasets["demo"].metadata == {"fps": 10, "source_fps": 30}


@pytest.mark.parametrize("every", [2, 3, 50])
def test_subsampling_keeps_the_return_the_end_and_the_final_observation(converted, every):
    cases = [(steps, final) for steps in range(7) for final in (False, True)]
    corpus, _ = converted(*(counting(*case) for case in cases), subsample=every)
    for episode, (steps, final) in zip(corpus, cases, strict=True):
        assert episode["observation"].tolist() == [*episode["action"].tolist(), *[steps] * final]
        assert episode.num_steps == -(-steps // every)
        assert (episode.total_reward, episode.complete) == (sum(range(100, 100 + steps)), steps > 0)


def test_observations_recorded_after_their_action_are_realigned_and_none_is_lost(converted):
    corpus, receipt = converted(counting(4, final_observation=False), counting(1), shift_actions=1)
    shifted = values(corpus[0])
    assert (shifted["observation"], shifted["action"]) == ([0, 1, 2, 3], [1, 2, 3])
    assert (shifted["reward"], shifted["terminated"]) == ([101, 102, 103], [False, False, True])
    assert (receipt["converted"], receipt["filtered"]) == (1, 1)
    assert receipt["fields"]["action"]["why"] == "first 1 row left out by the shift"


def test_a_negative_shift_keeps_the_end_of_the_episode(converted):
    corpus, _ = converted(counting(4), shift_actions=-2)
    shifted = values(corpus[0])
    assert (shifted["observation"], shifted["action"]) == ([2, 3, 4], [0, 1])
    assert (shifted["reward"], shifted["terminated"]) == ([102, 103], [False, True])
    assert corpus[0].success


@pytest.mark.slow
def test_video_is_shifted_without_decoding_and_subsampled_by_frame(converted):
    frames = np.arange(0, 240, 20, np.uint8).repeat(32 * 32 * 3).reshape(12, 32, 32, 3)
    episode = {"image": frames, "action": np.arange(11)}
    decoded = converted(episode, source_images="video")[0][0]["image"]
    corpus, receipt = converted(episode, source_images="video", shift_actions=-3)
    assert receipt["columns"]["image"]["codec"].startswith("video")
    np.testing.assert_array_equal(corpus[0]["image"], decoded[3:])
    corpus, _ = converted(episode, source_images="video", subsample=4)
    np.testing.assert_array_equal(corpus[0]["image"], decoded[[0, 4, 8, 11]])


def test_gaps_stay_gaps_when_subsampling(converted):
    corpus, _ = converted({"reward": [1.0, None, None, None], "info/seen": [None, 1, 2, 3]}, subsample=2)
    assert values(corpus[0]) == {"reward": [1.0, None], "info/seen": [None, 2]}


def test_preference_pairs_follow_their_steps(tmp_path, url):
    write_corpus(tmp_path / "source", [0, 1], steps=9)
    with rollmill.edit(tmp_path / "source") as edit:
        edit.add_pair(("demo/e0", 4, 8), "demo/e1", votes=(1, 0))
    rollmill.convert(tmp_path / "source", url, subsample=2, workers=0)
    (pair,) = rollmill.open(url).pairs.table.to_pylist()
    assert [pair[name] for name in ("start", "stop", "start_2", "stop_2")] == [2, 4, 0, 5]
