import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import rollmill
from rollmill.errors import UsageError
from rollmill.operators.training.gathering import gatherer


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    url = tmp_path_factory.mktemp("described")
    with rollmill.Writer(url, name="arm") as writer:
        columns = {"action": [1, 2], "info/note": ["a", None], "info/gap": [None, 3]}
        writer.add(columns, key="first", instruction="lift", metadata={"take": 7, "scene": "x" * 100_000})
        writer.add(columns | {"info/note": ["c", "d"], "info/gap": [4, 5]}, key="second")
    return rollmill.open(url)


@pytest.mark.slow
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(-9, 9), min_size=1, max_size=4), st.integers(1, 3), st.sampled_from([0, 2**20]))
def test_offsets_pick_rows_up_to_the_final_observation(corpus, offsets, stride, kept_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gatherer, "DECODED_BYTES", kept_bytes)
        windows = corpus.windows(3, 1, 2, stride=stride, offsets={"observation": offsets}, fields=["id", "step"])
        batches = [windows[...], *windows.stream(9, buffer="10kB")]

    for name in ("observation/state", "observation/image"):
        stored = {episode.id: episode[name] for episode in corpus}
        for batch in batches:
            for id, step, values, mask in zip(
                *(batch[key] for key in ("id", "step", name, f"mask/{name}")), strict=True
            ):
                rows = step + np.array(offsets)
                assert_array_equal(values, stored[id][rows.clip(0, len(stored[id]) - 1)])
                assert_array_equal(mask, (rows >= 0) & (rows < len(stored[id])))


def test_fields_say_where_a_sample_comes_from(described):
    windows = described.windows(
        1, columns="action", fields=["instruction", "dataset", "id", "metadata", "metadata/take"]
    )

    batch = windows[[3, 0]]

    assert (batch["instruction"], batch["id"]) == (["", "lift"], ["arm/second", "arm/first"])
    assert (batch["metadata"], batch["metadata/take"]) == ([{}, described[0].metadata], [None, 7])
    assert windows[0]["dataset"] == "arm"


def test_the_batched_fetch_gives_lists_for_text_and_says_where_gaps_are(described):
    first, second = described.windows(2, columns="info", fields=["metadata", "metadata/take"]).__getitems__([0, 1])

    assert (first["info/note"], first["present/info/note"].tolist()) == (["a", ""], [True, False])
    assert (first["info/gap"].tolist(), first["present/info/gap"].tolist()) == ([0, 3], [False, True])
    assert second["present/info/gap"].all()
    assert (second["metadata/take"], second["present/metadata/take"]) == (0, False)
    assert json.loads(first["metadata"])["take"] == 7


def test_a_batch_transform_sees_whole_batches_on_every_path(described):
    def sized(batch):
        return {"size": np.full(len(batch["action"]), len(batch["action"]))}

    windows = described.windows(1, columns="action", batch_transform=sized)

    assert windows[0] == {"size": 1}
    assert windows.__getitems__([0, 1]) == [{"size": 2}] * 2
    assert [batch["size"].tolist() for batch in windows.stream(3)] == [[3, 3, 3], [1]]
    with pytest.raises(UsageError, match="an entry for each of 1 samples"):
        described.windows(1, batch_transform=lambda batch: {"mean": 0.5})[0]


def test_a_dataset_without_windows_is_named(write):
    write([{"action": np.zeros(3)}], "brief")
    corpus = write([{"action": np.zeros(9)}, {"action": np.zeros(2)}], "long")

    with pytest.warns(UserWarning, match="no windows of 'brief': each needs an episode of 4 steps"):
        assert len(corpus.windows(5, pad_after=1)) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": "task"}, "Expected fields among"),
        ({"fields": "id", "mask": "id"}, "both a field and"),
        ({"offsets": {"action": []}}, "a list of rows"),
        ({"offsets": {"action": [0.5]}}, "whole number"),
        ({"offsets": {"image": [0]}}, "none of the columns read"),
        ({"offsets": {"action": [0]}, "first": {"action": 1}}, "both name"),
        ({"batch_transform": 3}, "function of one batch"),
    ],
)
def test_wrong_options_are_refused_at_once(described, options, message):
    with pytest.raises(UsageError, match=message):
        described.windows(1, **options)
