import pytest
from support.episodes import ids, write_corpus

import rollmill
from rollmill.errors import UsageError


@pytest.mark.parametrize(("share", "held_out"), [(0, 0), (0.01, 1), (0.5, 4), (1, 6)])
def test_a_split_keeps_an_episode_on_each_side(corpus, share, held_out):
    train, validation = corpus.split(share, seed=1)

    assert len(validation) == held_out
    assert sorted(ids(train) + ids(validation)) == ids(corpus)
    assert ids(validation) == ids(corpus.split(share, seed=1)[1])


@pytest.mark.parametrize("by", ["position", "id"])
def test_the_cap_only_removes_training_episodes(corpus, by):
    train, validation = corpus.split(0.3, by=by)

    capped, same = corpus.split(0.3, max_train=2, by=by)

    assert len(capped) == 2
    assert set(ids(capped)) < set(ids(train))
    assert ids(same) == ids(validation)


def test_splitting_by_id_moves_no_episode_as_the_corpus_grows(url):
    before = write_corpus(url, range(100, 200), steps=1)
    after = write_corpus(url, range(300), steps=1)

    for old, new in zip(before.split(0.2, by="id"), after.split(0.2, by="id"), strict=True):
        assert set(ids(old)) < set(ids(new))
    assert 40 < len(after.split(0.2, by="id")[1]) < 80
    assert ids(after.split(0.2, by="id")[1]) != ids(after.split(0.2, seed=1, by="id")[1])


def test_the_sources_own_splits_are_views(url):
    with rollmill.Writer(url, name="d") as writer:
        for key, splits in (("a", ["train"]), ("b", None), ("c", ["valid", "small"]), ("e", ["small", "train"])):
            writer.add({"action": [0]}, key=key, splits=splits)
    corpus = rollmill.open(url)

    found = {name: ids(view) for name, view in corpus.splits.items()}

    assert found == {"train": ["d/a", "d/e"], "valid": ["d/c"], "small": ["d/c", "d/e"]}
    assert corpus[1:2].splits == corpus[:0].splits == {}


@pytest.mark.parametrize("share", [10, "valid", float("nan")])
def test_a_share_that_is_none_is_refused(corpus, share):
    with pytest.raises(UsageError, match="from 0 to 1"):
        corpus.split(share)
