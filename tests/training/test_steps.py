import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.episodes import make_episode

import rollmill
from rollmill.errors import NotFoundError, UsageError

LENGTHS = [4, 0, 1, 7, 3]
TOTAL = sum(LENGTHS)
INDEXES = [
    0,
    4,
    -1,
    np.int64(5),
    np.uint8(14),
    slice(2, 9),
    slice(None, None, -2),
    slice(5, 5),
    slice(10, 99),
    ...,
    [],
    [14, 0, 0, -3],
    np.array([[1, 2], [13, 4]]),
    np.arange(TOTAL) % 3 == 0,
]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    url = tmp_path_factory.mktemp("steps")
    with rollmill.Writer(url) as writer:
        for number, steps in enumerate(LENGTHS):
            writer.add(make_episode(number, steps, picture=16))
            if number % 2:
                writer.flush()
    return rollmill.open(url)


def end_to_end(corpus, name):
    return np.concatenate([episode[name][: episode.num_steps] for episode in corpus])


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: str(index).replace("\n", "")[:20])
def test_steps_are_indexed_as_numpy_would(corpus, index):
    found = corpus.steps[index]

    assert list(found) == corpus[0].keys()
    for name, values in found.items():
        assert_array_equal(values, end_to_end(corpus, name)[index], strict=True)
    assert_array_equal(corpus.steps.read("action", index), found["action"], strict=True)


def test_a_view_numbers_its_own_steps(corpus):
    view = corpus[[3, 0, 3]]

    assert (len(corpus.steps), len(view.steps)) == (TOTAL, 18)
    assert_array_equal(view.steps.read("observation")["image"], end_to_end(view, "observation/image"))


@pytest.mark.parametrize("index", [TOTAL, -TOTAL - 1, [0, TOTAL], [True], 1.5, "action", (1, 2), None, True, 2**70])
def test_a_wrong_index_is_refused(corpus, index):
    with pytest.raises(IndexError, match=r"There is no step|Expected an int|A mask needs"):
        corpus.steps[index]


def test_a_misspelt_column_gets_a_hint(corpus):
    with pytest.raises(NotFoundError, match="Did you mean 'action'"):
        corpus.steps.read("actoin", 0)


def test_gaps_text_and_varying_shapes_read_across_episodes(any_url):
    with rollmill.Writer(any_url) as writer:
        writer.add({"action": [1, 2], "info": {"hit": [None, 5], "say": ["a", "bb"], "points": [[1], [2, 3]]}})
        writer.add({"action": [0.5], "info": {"hit": [7], "say": ["long"], "points": [[4, 5, 6]]}})
    steps = rollmill.open(any_url).steps

    found = steps[::-1]

    assert_array_equal(found["action"], np.array([0.5, 2, 1]), strict=True)
    assert found["info/hit"].tolist() == [7, 5, None]
    assert_array_equal(found["info/say"], np.array(["long", "bb", "a"]), strict=True)
    assert [row.tolist() for row in found["info/points"]] == [[4, 5, 6], [2, 3], [1]]
    assert steps[1]["info/points"].tolist() == [2, 3]
    assert steps.read("info/hit", 0) is np.ma.masked


def test_only_the_episodes_that_are_read_must_agree(url):
    for name, width in (("narrow", 2), ("wide", 3)):
        with rollmill.Writer(url, name=name) as writer:
            writer.add({"action": np.ones((2, width)), "reward": [1.0, 2.0]})
    steps = rollmill.open(url).steps

    assert steps[-1]["action"].shape == (3,)
    assert steps.read("reward").tolist() == [1, 2, 1, 2]
    with pytest.raises(UsageError, match=r"action: float64\[2\] in 'narrow'; float64\[3\] in 'wide'"):
        steps[...]
