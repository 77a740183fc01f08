"""`report` gives success and return by any field, with filtered episodes counted."""

import json

import gymnasium as gym
import numpy as np
import pytest

import rollmill
from rollmill.cli.commands.declaration import COMMANDS
from rollmill.errors import ConflictError, UsageError

HERE = {"workers": 0, "progress": False}


class Coin(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, prize=1.0):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.odds = options["odds"]
        return 0, {}

    def step(self, action):
        won = bool(self.np_random.random() < self.odds)
        return 0, self.prize * won, True, False, {"success": won}


TASKS = [
    {"name": "fair", "options": {"odds": 0.5}, "metadata": {"room": "a|b"}},
    {"name": "sure", "options": {"odds": 1.0}, "metadata": {"room": "a|b"}},
    {"name": "never", "options": {"odds": 0.0}},
]


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    url = tmp_path_factory.mktemp("suite") / "corpus"
    for prize in (10, 2):
        rollmill.collect(
            Coin, url, 10, name=f"p{prize}", tasks=TASKS, env_kwargs={"prize": prize}, where="success", **HERE
        )
    return url


@pytest.mark.slow
def test_filtered_episodes_count(suite):
    fair, never, sure = rollmill.report(suite, by=["task"])["rows"]
    kept = len(rollmill.open(suite).select("dataset LIKE '%/fair'"))
    assert (fair["task"], fair["episodes"], fair["success_rate"]) == ("fair", 20, kept / 20)
    assert (never["episodes"], never["filtered"], never["mean_return"]) == (20, 20, 0)
    assert never["success_interval"] == [0, pytest.approx(0.161125, abs=1e-6)]
    assert sure["success_interval"] == [pytest.approx(0.838875, abs=1e-6), 1]
    half = 2.093024 * np.std([10] * 10 + [2] * 10, ddof=1) / 20**0.5
    assert sure["return_interval"] == pytest.approx([6 - half, 6 + half], abs=1e-4)


@pytest.mark.parametrize(
    ("by", "groups"),
    [
        ("prize", [(2, 30), (10, 30)]),
        ("env_kwargs.prize", [(2, 30), (10, 30)]),
        ("room", [("a|b", 40), (None, 20)]),
        ("odds", [(0, 20), (0.5, 20), (1, 20)]),
        ("settings.seed", [(0, 60)]),
    ],
)
def test_any_setting_or_metadata_is_a_field(suite, by, groups):
    assert [(row[by], row["episodes"]) for row in rollmill.report(suite, by=by)["rows"]] == groups


def test_it_is_a_table_markdown_or_json(suite, tmp_path):
    made = rollmill.report(suite, by="room,prize", where="dataset LIKE '%/sure'", output=tmp_path / "r.md")
    assert "| a\\|b | 2 | 10 | 10/10 | 100.0% | 72.2% to 100.0% | 2 | 2 to 2 |" in (tmp_path / "r.md").read_text()
    rollmill.report(suite, by="room,prize", where="dataset LIKE '%/sure'", output=tmp_path / "r.json")
    assert json.loads((tmp_path / "r.json").read_text())["rows"] == made["rows"]
    assert list(COMMANDS["report"].render(rollmill.report(suite)))[-1].split()[:2] == ["(all)", "60"]
    with pytest.raises(ConflictError, match="--overwrite"):
        rollmill.report(suite, output=tmp_path / "r.md")


def test_a_view_or_the_steps_choose_among_stored_episodes(suite):
    corpus = rollmill.open(suite)
    by_view = rollmill.report(corpus[:3])
    assert (by_view["total"]["episodes"], by_view["total"]["filtered"]) == (3, 0)
    assert "Filtered episodes do not count" in by_view["warnings"][-1]
    by_steps = rollmill.report(suite, where="id IN (SELECT episode FROM steps WHERE dataset LIKE '%/sure')")
    assert 0 < by_steps["total"]["episodes"] == len(corpus.select("dataset LIKE '%/sure'"))


def test_a_field_that_no_episode_has_is_refused(suite):
    with pytest.raises(UsageError, match="Did you mean 'prize'"):
        rollmill.report(suite, by=["task", "price"])


def test_few_labels_and_broken_returns_are_told(tmp_path):
    url = tmp_path / "corpus"
    rollmill.collect("CartPole-v1", url, 6, **HERE)
    rollmill.relabel(url, "id = 'CartPole-v1/0'", success=True)
    again = rollmill.collect("CartPole-v1", url, 6, **HERE)
    assert "success 100.0% of 1 labelled" in "\n".join(COMMANDS["collect"].render(again))
    assert "100.0% of 1 labelled" in "\n".join(COMMANDS["status"].render(rollmill.status(url)))
    with rollmill.Writer(url, name="broken") as writer:
        writer.add({"action": np.zeros(2), "reward": np.array([1, np.inf])})
    made = rollmill.report(url)
    assert (made["total"]["labelled"], made["total"]["mean_return"]) == (1, again["dataset"]["mean_return"])
    assert "1 of 7 episodes" in made["warnings"][0]
    assert "1 return of NaN or infinity" in made["warnings"][1]
