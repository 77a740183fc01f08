import json

import numpy as np
import pytest
from support import cli
from support.episodes import ids
from support.samples import SAMPLES

import rollmill
from rollmill.errors import UsageError
from rollmill.operators.lint.finding import RULES
from rollmill.operators.model import columns

STEPS = 40
BOX = {"type": "Box", "dtype": "float32", "shape": [2], "low": -1, "high": 1}


def healthy(number, steps=STEPS):
    rng = np.random.default_rng(number)
    time = np.arange(steps + 1)
    state = np.sin(time[:, None] / 12 + rng.uniform(0, 6, 3)).astype(np.float32)
    image = np.full((steps + 1, 32, 48, 3), 60 + number, np.uint8)
    for step in time:
        image[step, 8:24, step % 40 : step % 40 + 8] = 250
    return {
        "observation/state": state,
        "observation/joints": np.cos(state),
        "observation/image": image,
        "action": rng.uniform(-1, 1, (steps, 2)).astype(np.float32),
        "reward": np.ones(steps),
        "terminated": np.arange(steps) == steps - 1,
        "truncated": np.zeros(steps, bool),
        "info/timestamp": time / 30 + rng.uniform(0, 0.005, steps + 1),
    }


def write(url, episodes, metadata=None, **options):
    with rollmill.Writer(url, name="d", metadata=metadata or {"action_space": BOX}, **options) as writer:
        for number, episode in enumerate(episodes):
            writer.add(episode, key=str(number))
    return url


def found(url, **options):
    report = rollmill.lint(url, workers=0, progress=False, **options)
    assert report["status"] == ("fault" if report["findings"] else "done")
    return [(each["rule"], each["episode"], each["column"], each["steps"]) for each in report["findings"]]


def setting(column, rows, value):
    def plant(episodes):
        values = episodes[2][column]
        values[rows] = value(values) if callable(value) else value

    return plant


def in_each(column, value):
    return lambda episodes: [episode.update({column: value(episode)}) for episode in episodes]


def replacing(number, episode):
    return lambda episodes: episodes.__setitem__(number, episode)


STATE, IMAGE, CLOCK = "observation/state", "observation/image", "info/timestamp"
DEFECTS = [
    (setting(STATE, (7, 1), np.nan), ("non-finite", "d/2", STATE, [[7, 8]])),
    (setting("reward", [3, 4, 9], -np.inf), ("non-finite", "d/2", "reward", [[3, 5], [9, 10]])),
    (setting("action", (5, 0), 1.01), ("action-range", "d/2", "action", [[5, 6]])),
    (in_each(STATE, lambda e: np.ones_like(e[STATE])), ("constant-column", None, STATE, [])),
    (in_each("observation/joints", lambda e: e[STATE]), ("duplicate-column", None, STATE, [])),
    (in_each("observation/wrist", lambda e: e[IMAGE]), ("duplicate-column", None, "observation/wrist", [])),
    (setting(IMAGE, slice(10, 25), lambda frames: frames[10]), ("frozen-camera", "d/2", IMAGE, [[10, 25]])),
    (setting(IMAGE, slice(0, 20), 3), ("black-camera", "d/2", IMAGE, [[0, 20]])),
    (replacing(4, healthy(1)), ("duplicate-episode", "d/4", None, [])),
    (setting(CLOCK, slice(20, None), lambda times: times[20:] + 0.04), ("timestamp-gap", "d/2", CLOCK, [[20, 21]])),
    (setting(CLOCK, slice(20, None), lambda times: times[20:] - 0.5), ("timestamp-gap", "d/2", CLOCK, [[20, 21]])),
    (replacing(3, healthy(3, steps=2)), ("extreme-length", "d/3", None, [])),
    (replacing(3, healthy(3, steps=400)), ("extreme-length", "d/3", None, [])),
    (replacing(3, healthy(3, steps=0)), ("extreme-length", "d/3", None, [])),
    (setting(STATE, slice(20, None), lambda state: state[20:] + 1), ("state-jump", "d/2", STATE, [[20, 21]])),
    (setting(STATE, (20, 0), 50), ("state-jump", "d/2", STATE, [[20, 22]])),
    (setting("terminated", 11, True), ("early-end-flag", "d/2", "terminated", [[11, 12]])),
]


def planted(plant):
    episodes = [healthy(number) for number in range(6)]
    plant(episodes)
    return episodes


def test_every_rule_has_a_planted_defect_and_is_documented(pytestconfig):
    assert {finding[0] for _, finding in DEFECTS} == set(RULES)
    page = (pytestconfig.rootpath / "docs/inspect.md").read_text()
    assert [rule for rule in RULES if f"`{rule}`" not in page] == []


@pytest.mark.parametrize(("plant", "finding"), DEFECTS, ids=[finding[0] for _, finding in DEFECTS])
def test_a_planted_defect_is_the_only_finding(url, plant, finding):
    assert found(write(url, planted(plant))) == [finding]
    assert found(url, skip=finding[0]) == []


EVERYWHERE = [
    ("non-finite", "reward", -1, np.nan),
    ("action-range", "action", 5, 2),
    ("black-camera", IMAGE, slice(0, 2), 0),
    ("frozen-camera", IMAGE, slice(None), 99),
    ("timestamp-gap", CLOCK, slice(20, None), np.arange(21) / 30 + 5),
    ("state-jump", STATE, (20, 0), 50),
    ("early-end-flag", "terminated", -2, True),
]


@pytest.mark.parametrize(("rule", "column", "rows", "value"), EVERYWHERE, ids=[case[0] for case in EVERYWHERE])
@pytest.mark.slow
def test_what_every_episode_shares_is_one_finding_and_deletes_nothing(url, rule, column, rows, value):
    episodes = [healthy(number) for number in range(3)]
    for episode in episodes:
        episode[column][rows] = value

    assert found(write(url, episodes), rules=rule) == [(rule, None, column, [])]
    report = rollmill.lint(url, rules=rule, workers=0, progress=False)
    assert report["findings"][0]["message"].startswith("in 3 of 3 episodes, such as d/0: ")
    assert rollmill.delete(url, findings=report)["deleted"] == 0


@pytest.mark.slow
def test_a_habit_of_the_dataset_does_not_hide_an_episode_with_a_fault_of_its_own(url):
    episodes = [healthy(number, 12 + number) for number in range(10)]
    for number, episode in enumerate(episodes[1:]):
        episode["terminated"][-2 - number % 3 :] = True
    episodes[4]["terminated"][5] = True

    assert found(write(url, episodes), rules="early-end-flag") == [
        ("early-end-flag", None, "terminated", []),
        ("early-end-flag", "d/4", "terminated", [[5, 6], [14, 15]]),
    ]


@pytest.mark.slow
def test_a_dataset_that_is_a_copy_or_has_no_steps_is_one_finding(url):
    datasets = {"copy": [healthy(0), healthy(1)], "empty": [healthy(0, 0)] * 2, "more": [healthy(1), healthy(2)]}
    write(url, [healthy(0), healthy(1)])
    for name, episodes in datasets.items():
        with rollmill.Writer(url, name=name) as writer:
            for number, episode in enumerate(episodes):
                writer.add(episode, key=str(number))

    findings = rollmill.lint(url, workers=0, progress=False)["findings"]

    assert [(each["rule"], each["dataset"], each["episode"]) for each in findings] == [
        ("duplicate-episode", "copy", None),
        ("extreme-length", "empty", None),
        ("duplicate-episode", "more", "more/0"),
    ]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return write(tmp_path_factory.mktemp("clean") / "corpus", map(healthy, range(6)))


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_is_silent_on_clean_data(clean, rule):
    assert found(clean, rules=[rule]) == []


def pause(episodes):
    for name in (STATE, "observation/joints", IMAGE):
        episodes[2][name] = episodes[2][name][np.r_[:10, [10] * 15, 11:27]]


def turning(episode):
    return np.stack([(np.arange(STEPS) * 0.1 + episode[STATE][0, 0] + 4) % (2 * np.pi)], 1)


def flipping(episode):
    return (episode[STATE] / 10 + 0.5) * np.where(np.arange(STEPS + 1) < 20, 1, -1)[:, None]


LOOKALIKES = {
    "a robot at rest": pause,
    "an angle that wraps": in_each("observation/angle", turning),
    "a quaternion that flips": in_each("observation/quat", flipping),
    "a switch": in_each("observation/closed", lambda e: (e[STATE] > 0).astype(np.float32)),
    "a bump": in_each("observation/force", lambda e: e[STATE] + 99 * (np.arange(STEPS + 1) == 20)[:, None]),
    "calibration": in_each("observation/intrinsics", lambda e: np.ones((STEPS, 4))),
    "rounding at a bound": setting("action", 0, 1 + 1e-7),
    "depth without an echo": in_each("observation/depth", lambda e: np.where(e[IMAGE][..., 0] > 200, np.inf, 1.0)),
    "gaps": in_each("info/rare", lambda e: [None, 1.0] * (STEPS // 2)),
}


@pytest.mark.parametrize("plant", LOOKALIKES.values(), ids=LOOKALIKES)
@pytest.mark.slow
def test_what_only_looks_like_a_defect_is_not_reported(url, plant):
    assert found(write(url, planted(plant))) == []


@pytest.mark.parametrize("images", ["jpeg", "video"])
@pytest.mark.slow
def test_camera_defects_show_through_lossy_codecs(url, images):
    episodes = planted(setting(IMAGE, slice(10, 30), lambda frames: frames[10]))
    episodes[4][IMAGE][5:8] = 0
    frozen, black = found(write(url, episodes, images=images))
    assert (frozen, black) == (("frozen-camera", "d/2", IMAGE, [[10, 30]]), ("black-camera", "d/4", IMAGE, [[5, 8]]))


@pytest.mark.slow
def test_a_frozen_picture_with_fine_detail_shows_through_video(url):
    scene = np.random.default_rng(0).integers(0, 256, (120, 200, 1), np.uint8).repeat(4, 0).repeat(4, 1).repeat(3, 2)
    frames = np.stack([scene[:, 7 * step : 7 * step + 512] for step in np.r_[:10, [10] * 20, 30:41]])
    write(url, [healthy(0) | {IMAGE: frames}], images="video:h264:28")
    assert found(url) == [("frozen-camera", "d/0", IMAGE, [[10, 30]])]


@pytest.mark.slow
def test_findings_do_not_depend_on_where_blocks_end(url, monkeypatch):
    episodes = planted(setting(IMAGE, slice(10, 25), lambda frames: frames[10]))
    episodes[3]["terminated"][[7, 8]] = True
    episodes[4] = episodes[0]
    whole = found(write(url, episodes))
    monkeypatch.setattr(columns, "BLOCK_BYTES", 8)
    assert found(url, skip="timestamp-gap") == whole
    assert [rule for rule, *_ in whole] == ["frozen-camera", "early-end-flag", "duplicate-episode"]


def test_nested_and_discrete_actions_are_held_to_their_spaces(url):
    space = {"type": "Dict", "subspaces": {"arm": BOX, "mode": {"type": "Discrete", "n": 3, "start": 1}}}
    write(url, [{"action": {"arm": np.zeros((4, 2)), "mode": [1, 3, 4, 0]}}], {"action_space": space})
    assert found(url) == [("action-range", "d/0", "action/mode", [[2, 4]])]


def test_end_flags_in_mid_episode_are_normal_in_robomimic_data(url):
    assert found(write(url, planted(setting("terminated", 11, True)), {"env_args": {"env_name": "Lift"}})) == []


@pytest.mark.slow
@pytest.mark.parametrize(("env", "episodes"), [("CartPole-v1", 200), ("FrozenLake-v1", 200), ("Hopper-v5", 40)])
def test_collected_data_is_healthy(url, env, episodes):
    rollmill.collect(env, url, episodes=episodes, workers=0, progress=False)
    assert found(url) == []


# These two have real faults: one-step episodes, and a camera that the robot did not have.
REAL_FAULTS = {"public-d4rl-maze2d": {"extreme-length"}, "public-rlds-bridge": {"black-camera", "constant-column"}}


@pytest.mark.parametrize("name", [name for name in SAMPLES if name.startswith(("public-", "robomimic-", "rcs-"))])
@pytest.mark.slow
def test_sample_datasets_have_only_their_real_faults(url, name):
    rollmill.convert(SAMPLES[name].path, url, workers=0, progress=False)
    assert {rule for rule, *_ in found(url)} == REAL_FAULTS.get(name, set())


def test_ray_finds_the_same_across_pieces(any_url, shared_ray, monkeypatch):
    monkeypatch.setattr("rollmill.pipelines.lint._PIECE_SECONDS", 1e-4)
    episodes = planted(in_each("observation/joints", lambda e: e[STATE]))
    episodes[1]["reward"][3], episodes[5] = np.nan, episodes[0]
    report = rollmill.lint(write(any_url, episodes), workers=2, progress=False)
    assert report["workers"] == 2
    assert report["counts"] == {"non-finite": 1, "duplicate-column": 1, "duplicate-episode": 1}
    assert report["findings"] == rollmill.lint(any_url, workers=0, progress=False)["findings"]
    assert found(any_url, where="id != 'd/0'", skip="non-finite,duplicate-column") == []


@pytest.mark.slow
def test_the_command_names_episodes_and_steps_and_delete_takes_its_report(url, tmp_path):
    episodes = planted(setting(STATE, slice(7, 10), np.nan))
    episodes[4] = episodes[1]
    version, saved = rollmill.open(write(url, episodes)).version, tmp_path / "findings.json"

    text = cli.run("lint", url, "--output", saved, "--workers", 0, status=1).stdout
    assert "d/2: observation/state is NaN or infinite at steps 7–9" in text
    assert "d/4: has the same observations and actions as d/1" in text
    assert rollmill.open(url).version == version

    assert cli.run_json("delete", url, "--findings", saved)["deleted"] == 2
    assert ids(rollmill.open(url)) == ["d/0", "d/1", "d/3", "d/5"]
    assert rollmill.delete(url, findings=json.loads(saved.read_text()))["deleted"] == 0
    assert found(url) == []


@pytest.mark.slow
def test_an_old_report_never_deletes_the_last_copy_of_an_episode(url):
    report = rollmill.lint(write(url, [healthy(0)] * 3), workers=0, progress=False)
    rollmill.delete(url, ids="d/0")

    rollmill.delete(url, findings=report)

    assert ids(rollmill.open(url)) == ["d/1"]


def test_wrong_rules_and_reports_are_refused(url, clean, tmp_path):
    with pytest.raises(UsageError, match="leaves no rule"):
        found(clean, rules="state-jump", skip="state-jump")
    with pytest.raises(UsageError, match="is a folder"):
        found(clean, output=tmp_path)
    with pytest.raises(UsageError, match=r"no lint rule 'nan'.*non-finite"):
        found(clean, rules=["nan"])
    report = rollmill.lint(write(url, planted(replacing(4, healthy(1)))), workers=0, progress=False)
    with pytest.raises(UsageError, match="is about"):
        rollmill.delete(clean, findings=report)
    (tmp_path / "other.json").write_text("[1]")
    with pytest.raises(UsageError, match="not a lint report"):
        rollmill.delete(clean, findings=tmp_path / "other.json")
    assert len(rollmill.open(clean)) == 6


@pytest.mark.slow
def test_a_scan_that_stops_early_says_so(clean):
    report = rollmill.lint(clean, time_limit=0, workers=0, progress=False)
    assert (report["status"], report["remaining"]) == ("stopped", 6)
