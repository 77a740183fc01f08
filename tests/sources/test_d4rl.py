import h5py
import numpy as np
import pytest
from support.sources import assert_same_episodes, convert
from support.sources.d4rl import write_d4rl, write_flat

from rollmill.errors import ConflictError, SourceError, UsageError
from rollmill.operators.sources import d4rl

ROWS = np.arange(10)


def walk(folder, terminals=(), **datasets):
    """Ten rows whose observation is their number."""
    required = {"observations": ROWS[:, None] * 1.0, "actions": ROWS, "rewards": ROWS * 0.0}
    return write_flat(folder / "walk.h5", required | {"terminals": np.isin(ROWS, terminals)} | datasets)


def lengths(corpus):
    return [episode.num_steps for episode in corpus]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [3, 1, 1, 1, 4]),
        ({"cut": "timeouts"}, [6, 4]),
        ({"cut": "timeouts", "max_steps": "4"}, [4, 2, 4]),
        ({"max_steps": 2}, [2, 1, 1, 1, 1, 2, 2]),
    ],
)
@pytest.mark.parametrize("block_rows", [1, 4, 1000])
def test_where_episodes_end_is_the_users_choice(options, expected, block_rows, tmp_path, url, monkeypatch):
    monkeypatch.setattr(d4rl, "BLOCK_BYTES", 8 * block_rows)

    corpus, _ = convert(walk(tmp_path, [2, 3, 4, 5], timeouts=ROWS == 5), url, format_options=options)

    assert lengths(corpus) == expected
    assert np.concatenate([episode["observation"][:, 0] for episode in corpus]).tolist() == ROWS.tolist()
    assert np.concatenate([episode["terminated"] for episode in corpus]).nonzero()[0].tolist() == [2, 3, 4, 5]
    assert [episode.metadata["first_row"] for episode in corpus] == np.cumsum([0, *expected[:-1]]).tolist()


@pytest.mark.parametrize("options", [{"cut": "never"}, {"max_steps": 0}, {"max_steps": "many"}])
def test_a_wrong_option_is_refused(options, tmp_path, url):
    with pytest.raises(UsageError, match=f"option {next(iter(options))} takes"):
        convert(walk(tmp_path), url, format_options=options)


def test_no_time_limit_is_guessed(tmp_path, url):
    corpus, receipt = convert(walk(tmp_path), url)

    assert (lengths(corpus), "truncated" in corpus[0]) == ([10], False)
    assert "max_steps" in receipt["guesses"][0]


def test_next_observations_are_compared_in_the_observations_dtype_with_nan_equal(tmp_path, url):
    seen = np.arange(11)[:, None] / 3
    seen[4] = np.nan
    path = walk(tmp_path, observations=seen[:-1].astype(np.float32), next_observations=seen[1:])

    (episode,) = convert(path, url)[0]

    np.testing.assert_array_equal(episode["observation"], seen.astype(np.float32), strict=True)


def test_shuffled_transitions_are_kept_with_a_warning(tmp_path, url):
    corpus, receipt = convert(walk(tmp_path, next_observations=ROWS[:, None] + 50.0), url)

    assert [episode["observation"][:, 0].tolist() for episode in corpus] == [[row, row + 50] for row in ROWS]
    assert "shuffled" in receipt["warnings"][0]


@pytest.mark.slow
def test_long_episodes_match_whether_or_not_the_plan_kept_their_final_rows(tmp_path, url, monkeypatch):
    monkeypatch.setattr(d4rl, "_KEPT_FINAL_BYTES", 1)
    monkeypatch.setattr(d4rl, "BLOCK_BYTES", 50_000)
    sample = write_d4rl(tmp_path, lengths=(20_000, 3, 17_000, 1))

    assert_same_episodes(convert(sample.path, url)[0], sample.episodes)


def test_metadata_is_never_a_column_and_the_virtual_group_is_skipped(tmp_path, url):
    path = walk(tmp_path, costs=ROWS, **{"metadata/weights": ROWS, "metadata/algorithm": np.bytes_("SAC")})
    with h5py.File(path, "a") as file:
        file["virtual/0/actions"] = h5py.ExternalLink("elsewhere.h5", "actions")

    corpus, receipt = convert(path, url)

    assert set(corpus[0]) == {"observation", "action", "reward", "terminated", "info/costs"}
    metadata = {"file": "walk.h5", "metadata/weights": ROWS.tolist(), "metadata/algorithm": "SAC"}
    assert corpus.datasets["walk.h5"].metadata == metadata
    assert receipt["fields"]["virtual"]["fate"] == "dropped"


def test_datasets_of_unequal_length_are_refused(tmp_path, url):
    with pytest.raises(SourceError, match=r"'actions' with a row for each of 10 rewards, found the shape \(9,\)"):
        convert(walk(tmp_path, actions=ROWS[1:]), url)


def test_a_changed_file_needs_overwrite_since_keys_are_only_places(tmp_path, url):
    convert(walk(tmp_path, [4]), url)

    with pytest.raises(ConflictError, match="--overwrite"):
        convert(walk(tmp_path, [2], costs=ROWS), url)
