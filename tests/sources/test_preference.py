import numpy as np
import pytest
from support.sources import convert
from support.sources.preference import VOTES, write_preference


@pytest.mark.parametrize("hdf5", [False, True])
def test_votes_and_priors_belong_to_the_pair(hdf5, tmp_path, url):
    corpus, receipt = convert(write_preference(tmp_path, hdf5).path, url)

    pairs = corpus.pairs.table
    np.testing.assert_array_equal(np.column_stack([pairs["votes"], pairs["votes_2"]]), VOTES)
    assert (pairs["beta_priori"].to_pylist(), pairs["beta_priori_2"].to_pylist()) == ([[1, 0.5]] * 3, [[2, 0.5]] * 3)
    assert corpus[3].metadata == {"pair": 1, "side": 1, "slot_rows": 6}
    assert "starts with zeros" in receipt["guesses"][0]


@pytest.mark.slow
@pytest.mark.parametrize("length", [7, 2.5, -1, np.nan])
def test_a_length_that_does_not_fit_its_slot_is_damage(length, tmp_path, url):
    sample = write_preference(tmp_path, lengths=[(6, 4), (length, 5), (6, 2)])

    corpus, receipt = convert(sample.path, url, on_error="skip")

    (failure,) = receipt["failures"]
    assert (failure["key"], len(corpus), len(corpus.pairs.table)) == ("pair_1_a", 5, 2)
    assert "its slot has 6 rows" in failure["reason"]
