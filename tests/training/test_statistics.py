import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from support.arrays import assert_close
from support.cli import run, run_json
from support.episodes import write_corpus

import rollmill
from rollmill.errors import UsageError
from rollmill.pipelines import stats as job


def test_statistics_equal_numpys_over_every_stored_row(corpus):
    view = corpus[[5, 0, 2]]

    stats = view.stats(quantiles=[0, 0.25, 0.5, 1])

    assert list(stats) == corpus[0].keys()
    for name, found in stats.items():
        values = np.concatenate([episode[name] for episode in view]).astype(np.float64)
        axis = (0, 1, 2) if name == "observation/image" else 0
        assert (found.count, found.quantile_error) == (len(values), 0)
        for figure in ("min", "max", "mean", "std"):
            assert_close(getattr(found, figure), getattr(values, figure)(axis), rtol=1e-12)
        for fraction in (0, 0.25, 0.5, 1):
            assert_allclose(found.quantile(fraction), np.quantile(values, fraction, axis), rtol=1e-12)


@pytest.mark.slow
def test_quantiles_of_unlike_episodes_keep_their_stated_error(write, monkeypatch):
    monkeypatch.setattr(job, "_PIECE_BYTES", 500_000)
    rng = np.random.default_rng(0)
    parts = [1e9 + rng.normal(mean, spread, (60_000, 2)) for mean, spread in ((0, 1), (30, 5), (1, 0.1), (-2, 1))]
    values = np.concatenate(parts)

    found = write([{"action": part} for part in parts]).stats(workers=0)["action"]

    assert 0 < found.quantile_error < 1e-3
    for fraction, quantile in found.quantiles.items():
        assert np.all(np.quantile(values, fraction - found.quantile_error, 0) <= quantile)
        assert np.all(quantile <= np.quantile(values, fraction + found.quantile_error, 0))
    assert_allclose(found.std, (values - 1e9).std(0), rtol=1e-7)


def test_gaps_and_values_that_are_not_finite_are_counted_and_left_out(write):
    action = np.array([[1, np.nan], [3, np.nan], [np.inf, np.nan]])
    corpus = write([{"action": action, "info": {"hit": [None, 2, 4], "note": ["a", "b", "c"]}}])

    stats = corpus.stats(["action", "info"])

    assert_equal((stats["action"].mean, stats["action"].missing), ([2, np.nan], [1, 3]))
    assert_equal(stats["action"].quantile(0.5), [2, np.nan])
    assert (stats["info/hit"].count, stats["info/hit"].missing, stats["info/hit"].mean) == (3, 1, 3)
    assert_array_equal(corpus.normalizer("gaussian")["action"].normalize([3, 7]), [1, 7])
    with pytest.raises(UsageError, match="'info/note' is str"):
        corpus.stats("info/note")
    with pytest.raises(UsageError, match="from 0 to 1"):
        corpus.stats(quantiles=[99])


@pytest.mark.slow
def test_the_command_shows_shared_columns_and_says_what_it_left_out(url):
    write_corpus(url, name="blind")
    corpus = write_corpus(url, name="seeing", picture=16)

    shown = run("stats", url).stdout
    report = run_json("stats", url, "--column", "reward", "--where", "seed > 1", "--quantile", "0.5")

    assert f"{corpus.stats('action')['action'].max[1]:.5g}" in next(x for x in shown.splitlines() if "action[1]" in x)
    assert "Left out observation/image: it is missing in 'blind'" in shown
    assert (report["episodes"], report["steps"]) == (4, 20)
    figures = {"count": 20, "missing": 0, "min": 2, "max": 3, "mean": 2.5, "std": 0.5}
    assert report["columns"] == {"reward": figures | {"quantiles": {"0.5": 2.5}, "quantile_error": 0}}


def test_an_empty_selection_has_no_statistics_and_fits_no_normalizer(corpus):
    assert rollmill.stats(corpus.url, where="false")["columns"] == {}
    with pytest.raises(UsageError, match="no steps"):
        corpus[:0].normalizer()


RAMP = np.linspace(0, 100, 101)
VALUES = np.stack([RAMP, -2 * RAMP, np.full(101, 0.1), RAMP == 100], axis=1)


@pytest.mark.parametrize(
    ("mode", "first_row", "last_row"),
    [
        ("identity", [0, 0, 0.1, 0], [100, -200, 0.1, 1]),
        ("range", [-1, 1, 0, -1], [1, -1, 0, 1]),
        ("max_abs", [0, 0, 0.0005, 0], [0.5, -1, 0.0005, 0.005]),
        ("gaussian", [-50 / RAMP.std(), 50 / RAMP.std(), 0, -0.1], [50 / RAMP.std(), -50 / RAMP.std(), 0, 10]),
        ("quantile", [-50 / 49, 50 / 49, 0, -1], [50 / 49, -50 / 49, 0, 1]),
    ],
)
def test_each_normalizer_follows_its_rule_inverts_and_saves(write, tmp_path, mode, first_row, last_row):
    write([{"action": VALUES}]).normalizer(mode).save(tmp_path / "normalizer.json")
    normalizer = rollmill.Normalizer.load(tmp_path / "normalizer.json")

    scaled = normalizer.normalize({"action": VALUES})

    assert_close(scaled["action"][[0, -1]], np.float32([first_row, last_row]), atol=1e-5)
    assert_allclose(normalizer.denormalize(scaled)["action"], VALUES, atol=1e-4)


def test_absolute_actions_scale_each_arms_position_only(write):
    action = np.stack([np.zeros(20), np.full(20, 4.0)])

    scaled = write([{"action": action}]).normalizer("absolute_action")["action"].normalize(action)

    assert scaled[1].tolist() == ([1] * 3 + [4] * 7) * 2


def test_modes_go_by_pattern_and_apply_to_nested_observations(corpus):
    normalizer = corpus.normalizer({"observation": "range", "*/state": "gaussian", "action": "max_abs"})
    observation = {"image": np.full((16, 16, 3), 255, np.uint8), "state": corpus.stats()["observation/state"].mean}

    scaled = normalizer.normalize({"observation": observation, "reward": 5})

    modes = {name: scaling.mode for name, scaling in normalizer.items()}
    assert modes == {"observation/state": "gaussian", "observation/image": "image", "action": "max_abs"}
    assert_allclose(scaled["observation"]["image"], 1, atol=1e-6)
    assert_allclose(scaled["observation"]["state"], 0, atol=1e-6)
    assert scaled["reward"] == 5
    assert_equal(corpus.transitions(normalizer=normalizer)[:5], normalizer.normalize(corpus.transitions()[:5]))


def test_a_normalizer_that_does_not_fit_is_refused(corpus, write):
    with pytest.raises(UsageError, match="Unknown normalizer 'minmax'"):
        corpus.normalizer("minmax")
    with pytest.raises(UsageError, match="arms of 7, 8 or 10"):
        corpus.normalizer({"action": "absolute_action"})
    with pytest.raises(UsageError, match=r"'action' is for values whose shape ends in \(4,\); found \(2,\)"):
        corpus.windows(1, normalizer=write([{"action": VALUES}]).normalizer())
    zero = '{"format": 1, "columns": {"a": {"mode": "range", "scale": 0, "offset": 0}}}'
    for text in ("", "[]", '{"format": 2, "columns": {}}', zero):
        with pytest.raises(UsageError, match="not a saved normalizer"):
            rollmill.Normalizer.from_json(text)


def test_a_normalizer_that_would_change_nothing_is_refused(corpus):
    normalizer = corpus.normalizer({"observation/state": "range"})
    with pytest.raises(UsageError, match="none of the columns read: action"):
        corpus.windows(1, columns="action", normalizer=normalizer)
    with pytest.raises(UsageError, match="would change none of state"):
        normalizer.normalize({"state": np.zeros(3)})
    with pytest.raises(UsageError, match=r"normalizer\[NAME\].denormalize"):
        normalizer.denormalize(np.zeros(3))
    with pytest.raises(UsageError, match="modes by column"):
        corpus.normalizer(["action"])
