"""What reading opens, decodes and sends, counted."""

import pickle
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import rollmill
from rollmill.errors import UsageError
from rollmill.operators.corpus.files import store
from rollmill.operators.corpus.index import schemas, sorted_table
from rollmill.operators.corpus.reading import selection, survey
from rollmill.operators.corpus.shards.steps import StepsReader
from rollmill.operators.training.gathering import gatherer


def numbered(number, steps):
    return {"observation": 1000 * number + np.arange(steps + 1), "action": np.full(steps, number)}


@pytest.fixture
def opened(monkeypatch):
    """How often each kind of file is read."""
    counts, read = Counter(), store.CorpusFiles.read

    def counting(self, file):
        counts[file.path.split("/")[1] if file.path.startswith("index") else file.path.split("/")[-1]] += 1
        return read(self, file)

    monkeypatch.setattr(store.CorpusFiles, "read", counting)
    return counts


@pytest.fixture
def decoded(monkeypatch):
    """The column of each row group that is decoded. None is cached."""
    names, arrow = [], StepsReader.arrow
    monkeypatch.setattr(store, "CACHE_BYTES", 1)
    monkeypatch.setattr(StepsReader, "arrow", lambda self, name, group: names.append(name) or arrow(self, name, group))
    return names


@pytest.fixture(scope="module")
def many_parts(tmp_path_factory):
    """Two datasets in several shards and parts of the ledger, which list only their three shortest lengths."""
    url = tmp_path_factory.mktemp("parts")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sorted_table, "MAX_PART_BYTES", 6000)
        patch.setattr(schemas, "_LENGTHS_LISTED", 3)
        for name, numbers in (("a", range(130)), ("b", range(130, 200))):
            with rollmill.Writer(url, name=name, shard_size=4000) as writer:
                for number in numbers:
                    writer.add(numbered(number, 1 + number % 9), key=number)
    return url


def test_samples_are_counted_without_opening_a_shard_and_one_read_opens_one(many_parts, opened):
    corpus = rollmill.open(many_parts)
    windows, transitions = corpus.windows(3), corpus.transitions()
    assert opened["episodes.parquet"] == opened["steps.parquet"] == 0

    assert (windows[-1]["action"][0], transitions[-1]["action"]) == (197, 199)
    assert 1 <= opened["episodes.parquet"] == opened["steps.parquet"] <= 2


@pytest.mark.slow
@pytest.mark.parametrize(("horizon", "stride"), [(1, 1), (3, 1), (6, 1), (2, 2)])
def test_streams_over_many_parts_give_each_window_once(many_parts, monkeypatch, horizon, stride):
    monkeypatch.setattr(selection, "_SMALL_PART_BYTES", 0)
    monkeypatch.setattr(gatherer, "DECODED_BYTES", 1)
    corpus = rollmill.open(many_parts)
    for view, numbers in ((corpus, range(200)), (corpus[7::3], range(7, 200, 3)), (corpus[::-2], range(199, 0, -2))):
        expected = [1000 * n + start for n in numbers for start in range(0, 2 + n % 9 - horizon, stride)]
        windows = view.windows(horizon, stride=stride)

        streamed = np.concatenate([batch["observation"][:, 0] for batch in windows.stream(50, buffer=5000)])
        only_b = np.concatenate([batch["action"] for batch in windows.stream(500, weights={"a": 0, "b": 1})])

        assert windows[...]["observation"][:, 0].tolist() == expected
        assert sorted(streamed) == sorted(expected)
        assert only_b.min() >= 130


def test_the_shard_list_tells_which_columns_unlike_datasets_share(write, monkeypatch):
    monkeypatch.setattr(survey, "_FEW_EPISODES", 0)
    monkeypatch.delattr(survey.ColumnSurvey, "of_episodes")
    write([numbered(0, 3)], "plain")
    corpus = write([numbered(1, 3) | {"reward": np.ones(3)}], "rewarded")

    assert list(corpus.windows(2).columns) == ["observation", "action"]
    with pytest.raises(UsageError, match="missing in 'plain'"):
        corpus.windows(2, columns="reward")


@pytest.mark.slow
def test_the_ledger_is_not_read_to_learn_the_columns_of_old_shards_overlays_or_views(write, url, monkeypatch):
    monkeypatch.setattr(survey, "_FEW_EPISODES", 0)
    with mock.patch("rollmill.operators.corpus.writing.shard_writer.length_details", return_value={}):
        write([numbered(0, 3), numbered(1, 3)])  # As the first release described a shard.

    def columns(view=slice(None), reads_ledger=False):
        with mock.patch.object(survey.ColumnSurvey, "of_episodes", wraps=survey.ColumnSurvey.of_episodes) as by_ledger:
            batch = rollmill.open(url)[view].windows(2)[...]
        assert by_ledger.called == reads_ledger
        return {name: values[-1, 0] for name, values in batch.items() if name != "mask"}

    def annotate(name, column, value, where=None):
        rollmill.annotate(url, lambda _: {column: np.full(3, value)}, name=name, where=where, workers=0, progress=False)

    plain = {"observation": 1001, "action": 1}
    assert columns() == columns(slice(1, 2)) == plain
    annotate("value", "value", 7, "id = 'demo/" + rollmill.open(url)[1].key + "'")
    assert columns() == plain
    assert columns(slice(1, 2), reads_ledger=True) == plain | {"value": 7}
    annotate("value", "value", 7)
    assert columns() == plain | {"value": 7}


def test_a_dataset_travels_without_what_it_has_read(many_parts):
    windows = rollmill.open(many_parts).select("num_steps > 1").windows(2)
    size, expected = len(pickle.dumps(windows)), windows[...]

    assert len(pickle.dumps(windows)) < size + 100
    assert_equal(pickle.loads(pickle.dumps(windows))[...], expected)


def test_a_stream_decodes_a_row_group_once_for_a_pool_and_not_for_each_batch(write, monkeypatch, decoded):
    monkeypatch.setattr(gatherer, "DECODED_BYTES", 1)
    transitions = write([numbered(number, 99) for number in range(8)], row_group_size=100).transitions()

    assert sum(len(batch["action"]) for batch in transitions.stream(8, buffer=16 * 400)) == 792
    assert Counter(decoded) == {"observation": 16, "action": 16}


@pytest.mark.slow
def test_a_refresh_follows_additions_and_deletions_and_decodes_only_what_is_new(write, url, decoded):
    transitions = write([numbered(0, 5), numbered(1, 9), numbered(2, 3)]).select("num_steps > 3").transitions()
    before = transitions[...]
    assert transitions.refresh() is transitions

    followed = transitions
    for number in (3, 4, 5):
        write([numbered(number, 6), numbered(9, 1)], name=f"later{number}")
        if number == 4:
            rollmill.delete(url, where="num_steps = 5")
        decoded.clear()
        followed = followed.refresh()
        batch = followed[...]
        assert sorted(decoded) == ["action", "observation"]

    assert_equal(batch, rollmill.open(url).select("num_steps > 3").transitions()[...])
    assert_array_equal(np.unique(batch["action"]), [1, 3, 4, 5])
    assert_equal(transitions[...], before)


def test_a_view_by_place_cannot_be_refreshed(corpus):
    assert len(corpus.refresh()) == len(corpus)
    with pytest.raises(UsageError, match="chosen by place or id"):
        corpus[:2].refresh()
