"""Mixes of robots, held to plain NumPy."""

import json
import pickle
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rollmill
from rollmill import Part
from rollmill.errors import ConflictError, NotFoundError, UsageError

LENGTHS = {"arm": [9, 1, 14, 6], "dual": [11, 7]}
WIDTHS = {"arm": 7, "dual": 10}
VECTORS = {"state": "observation/state", "action": "action"}


def episodes_of(robot):
    rng, width = np.random.default_rng(WIDTHS[robot]), WIDTHS[robot]
    for steps in LENGTHS[robot]:
        episode = {
            "observation/state": rng.normal(size=(steps + 1, width)),
            "observation/top": rng.integers(1, 256, (steps + 1, 32, {"arm": 32, "dual": 64}[robot], 3), np.uint8),
            "action": rng.normal(size=(steps, width)).astype(np.float32),
        }
        if robot == "dual":
            episode["observation/wrist"] = rng.integers(1, 256, (steps + 1, 16, 16, 3), np.uint8)
        yield episode


def write_robot(url, robot, **options):
    with rollmill.Writer(url, name="demo", **options) as writer:
        for number, episode in enumerate(episodes_of(robot)):
            writer.add(episode, key=f"e{number}", instruction=f"{robot} {number}", metadata={"take": number or None})
    return rollmill.open(url, storage_options=options.get("storage_options"))


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    arm, dual = (write_robot(tmp_path_factory.mktemp(robot), robot) for robot in LENGTHS)
    cameras = {"image/base": "observation/top", "image/wrist": "observation/wrist"}
    return {"arm": Part(arm, VECTORS | {"image/base": "observation/top"}), "dual": Part(dual, VECTORS | cameras)}


def mixed(parts, changes=None, **options):
    changed = {name: replace(part, **(changes or {}).get(name, {})) for name, part in parts.items()}
    defaults = {"horizon": 4, "pad_after": 3, "first": {"state": 1, "image": 1}, "image_size": (16, 16)}
    return rollmill.mix(changed, **defaults | {"widths": {"state": 12, "action": 12}} | options)


def plain_windows(robot, horizon, before, after, stride):
    """Every window's rows of each stored column, and its mask."""
    found = []
    for episode, steps in zip(episodes_of(robot), LENGTHS[robot], strict=True):
        for start in range(-before * stride, steps - (horizon - 1 - after) * stride):
            rows = start + stride * np.arange(horizon)
            window = {name: values[rows.clip(0, steps - 1)] for name, values in episode.items()}
            found.append(window | {"mask": (rows >= 0) & (rows < steps)})
    return {name: np.stack([window[name] for window in found]) for name in found[0]}


def plain_normalized(values, mode):
    rows = values.reshape(-1, values.shape[-1])
    if mode == "gaussian":
        return (values - rows.mean(0)) / rows.std(0)
    low, high = np.quantile(rows, {"quantile": [0.01, 0.99], "range": [0, 1]}[mode], axis=0)
    return 2 * (values - low) / (high - low) - 1


@pytest.mark.parametrize("seed", range(12))
def test_a_mix_equals_plain_numpy(parts, seed):
    rng = np.random.default_rng(seed)
    horizon = int(rng.integers(1, 5))
    before, after, history = rng.integers(horizon, size=3).tolist()
    mode, clip = ["gaussian", "quantile", "range"][seed % 3], [None, 0.5][seed % 2]
    drawn = {robot: rng.integers(1, [4, 7]).tolist() for robot in parts}
    changes = {
        robot: {"stride": stride, "relative": {f"action[:{n}]": f"state[-{n}:]"}, "unscaled": "action[-1]"}
        for robot, (stride, n) in drawn.items()
    }
    first = {"state": history + 1, "image": 1}
    mix = mixed(
        parts, changes, horizon=horizon, pad_before=before, pad_after=after, first=first, normalize=mode, clip=clip
    )

    batch, start = mix[...], 0
    for robot, (stride, n) in drawn.items():
        plain, width = plain_windows(robot, horizon, before, after, stride), WIDTHS[robot]
        own = {name: values[start : start + len(plain["mask"])] for name, values in batch.items()}
        start += len(plain["mask"])
        state, action = plain["observation/state"][:, : history + 1], plain["action"].astype(float)
        action[..., :n] -= state[:, :1, -n:]
        expected = {"state": plain_normalized(state, mode), "action": plain_normalized(action, mode)}
        expected = {name: values.clip(-(clip or np.inf), clip) for name, values in expected.items()}
        expected["action"][..., -1] = action[..., -1]
        for name, values in expected.items():
            assert own[name].dtype == np.float32
            assert_allclose(own[name], np.pad(values, [(0, 0), (0, 0), (0, 12 - width)]), atol=1e-4)
            assert (own[f"present/{name}"] == (np.arange(12) < width)).all()
        assert_array_equal(own["mask"], plain["mask"])
        assert set(own["dataset"]) == {robot}
        if not clip:
            restored = mix.restore(robot, own["action"], {"observation": {"state": state[:, 0]}})
            assert_allclose(restored, plain["action"], atol=1e-4)
    assert start == len(mix)
    order = rng.integers(len(mix), size=9)
    for name, values in mix[order].items():
        assert_array_equal(values, np.array(batch[name])[order])


def test_cameras_take_one_size_and_an_absent_one_is_zeros(parts):
    mix = mixed(parts, {"arm": {"columns": parts["arm"].columns | {"image/side": None}}})
    arm, dual = mix[0], mix[-1]

    cameras = ["image/base", "image/wrist", "image/side"]
    assert set(arm) == {*VECTORS, *cameras, "mask", "dataset", "instruction"} | {
        f"present/{name}" for name in [*VECTORS, *cameras]
    }
    assert (arm["dataset"], arm["instruction"], dual["instruction"]) == ("arm", "arm 0", "dual 1")
    assert [[sample[f"present/{name}"] for name in cameras] for sample in (arm, dual)] == [[1, 0, 0], [1, 1, 0]]
    assert_array_equal(arm["image/wrist"], np.zeros((1, 16, 16, 3), np.uint8), strict=True)
    last = list(episodes_of("dual"))[-1]
    assert_array_equal(dual["image/wrist"][0], last["observation/wrist"][-2])
    halved = last["observation/top"][-2].reshape(8, 4, 16, 4, 3).mean((1, 3))
    assert_allclose(dual["image/base"][0], np.pad(halved, [(4, 4), (0, 0), (0, 0)]), atol=0.51)
    assert mix[[]]["image/base"].shape == (0, 1, 16, 16, 3)
    sized = mixed(parts, image_size={"image": (20, 24), "image/wrist": (8, 8)})[-1]
    assert (sized["image/base"].shape, sized["image/wrist"].shape) == ((1, 20, 24, 3), (1, 8, 8, 3))


def test_columns_are_joined_and_one_may_serve_twice(parts):
    columns = {"state": ["observation/state[:2,5]", "action[-1]"], "action": "observation/state[:4]"}
    part = Part(parts["arm"].view, columns, stride=2, relative={"action": "state"})
    mix = rollmill.mix({"arm": part}, offsets={"state": [-1, 0], "action": [1, 2]}, fields=["id", "step"])

    sample, episode = mix[6], next(episodes_of("arm"))
    state = np.hstack([episode["observation/state"][:9, [0, 1, 5]], episode["action"][:, -1:]])
    assert (sample["id"], sample["step"]) == ("demo/e0", 6)
    assert_array_equal(sample["state"], state[[4, 6]])
    assert_allclose(sample["action"], episode["observation/state"][[8, 9], :4] - state[6])
    assert (sample["mask/state"].tolist(), sample["mask/action"].tolist()) == ([True, True], [True, False])
    observation = {name: episode[name][6] for name in ("observation/state", "action")}
    assert_allclose(mix.restore("arm", sample["action"], observation), episode["observation/state"][[8, 9], :4])
    with pytest.raises(UsageError, match=r"Part 'arm'.*own 'observation/state'"):
        mix.restore("arm", sample["action"])
    with pytest.raises(UsageError, match="in a dict by stored column"):
        mix.restore("arm", sample["action"], observation["observation/state"])


def homogeneous(position, vector):
    """Rodrigues' formula."""
    angle = np.linalg.norm(vector)
    cross = np.cross(np.eye(3), vector / angle)
    turn = np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross
    return np.block([[turn, position[:, None]], [np.zeros(3), 1]])


def test_poses_compose(write):
    rng = np.random.default_rng(0)
    states, targets = rng.normal(size=(2, 8, 6))
    poses = [homogeneous(*np.split(row, 2)) for row in targets]
    actions = np.array([[*pose[:3, 3], *pose[:2, :3].ravel(), 0.25] for pose in poses])
    corpus = write([{"observation/state": states, "action": actions}])
    part = Part(corpus, VECTORS, poses={"action[:9]": "state"}, rotation={"action": "6d", "state": "axis-angle"})
    mix = rollmill.mix({"arm": part}, 3, first={"state": 1})

    for start, sample in enumerate(mix):
        seen = np.linalg.inv(homogeneous(*np.split(states[start], 2))) @ poses[start : start + 3]
        assert_allclose(sample["action"], [[*pose[:3, 3], *pose[:2, :3].ravel(), 0.25] for pose in seen], atol=1e-9)
        restored = mix.restore("arm", sample["action"], {"observation/state": states[start]})
        assert_allclose(restored, actions[start : start + 3], atol=1e-9)


def test_gaps_are_zero_and_absent_and_integers_do_not_wrap(write):
    force = np.ma.masked_array([[1.0, 2], [3, 9], [5, 4]], [[0, 0], [0, 1], [0, 0]])
    corpus = write([{"info/force": force, "action": np.array([5, 3, 1], np.uint8)}])
    columns = {"force": "info/force", "action": "action", "plain": "action"}
    part = Part(corpus, columns, relative={"action": "action"})

    batch = rollmill.mix({"arm": part}, 2, first={"force": 1}, pad_after=1, normalize={"force": "range"})[...]

    assert batch["force"][:, 0].tolist() == [[-1, -1], [0, 0], [1, 1]]
    assert batch["present/force"].tolist() == [[True, True], [True, False], [True, True]]
    assert batch["action"].tolist() == [[0, -2], [0, -2], [0, 0]]
    assert_array_equal(batch["plain"], np.array([[5, 3], [3, 1], [1, 1]], np.uint8), strict=True)


def test_a_large_part_is_fitted_to_a_draw_and_a_normalizer_can_be_given(parts):
    whole, drawn, again = (mixed(parts, normalize="gaussian", fit_windows=most) for most in (None, 10, 10))
    assert (
        drawn.normalizers["arm"].to_json() == again.normalizers["arm"].to_json() != whole.normalizers["arm"].to_json()
    )

    held_out = {"arm": replace(parts["arm"], view=parts["arm"].view[:1], normalizer=whole.normalizers["arm"])}
    assert_array_equal(mixed(held_out)[...]["action"], whole[:9]["action"])
    of_states = mixed(parts, normalize={"state": "range"}).normalizers["arm"]
    with pytest.raises(UsageError, match="Part 'arm': normalize= covers 'action', but"):
        mixed(parts, {"arm": {"normalizer": of_states}}, normalize="range")


def origins(batches):
    return [each for batch in batches for each in zip(batch["instruction"], batch["step"].tolist(), strict=True)]


def test_streams_go_by_weight_and_split_by_rank(parts):
    even = mixed(parts, fields="step")
    batches = [batch for rank in range(3) for batch in even.stream(5, rank=rank, world_size=3)]
    assert sorted(origins(batches)) == sorted(origins([even[...]]))

    weighted = mixed(parts, {"dual": {"weight": 3}})
    assert Counter(name for batch in weighted.stream(5) for name in batch["dataset"]) == {"arm": 12, "dual": 36}
    assert {name for batch in weighted.stream(5, weights={"arm": 1, "dual": 0}) for name in batch["dataset"]} == {"arm"}


@pytest.mark.slow
def test_a_stream_from_a_bucket_and_a_disk_resumes(parts, bucket):
    changes = {"arm": {"stride": 2, "weight": 2}, "dual": {"stride": 3}}
    local = mixed(parts, changes, normalize="quantile", fields="step", pad_before=1)
    changes["dual"]["view"] = write_robot(f"{bucket}/dual", "dual")
    mix = mixed(parts, changes, normalize="quantile", fields="step", pad_before=1)
    number_of = {origin: number for number, origin in enumerate(origins([local[...]]))}

    stream = mix.stream(4, seed=1, buffer="100kB")
    taken = [batch for _, batch in zip(range(5), stream, strict=False)]
    resumed = pickle.loads(pickle.dumps(mix)).stream(4, seed=1, buffer="100kB")
    resumed.load_state_dict(json.loads(json.dumps(stream.state_dict())))
    batches = [*taken, *resumed]

    assert origins(batches) == origins(mix.stream(4, seed=1, buffer="100kB"))
    for batch in batches:
        for name, values in local[[number_of[origin] for origin in origins([batch])]].items():
            assert_array_equal(batch[name], values)


def test_samples_for_collation_keep_gaps_known(parts):
    samples = mixed(parts, fields="metadata/take", transform=lambda sample: sample | {"seen": 1}).__getitems__([0, -1])
    assert [(each["metadata/take"], each["present/metadata/take"], each["seen"]) for each in samples] == [
        (0, False, 1),
        (1, True, 1),
    ]


def test_a_saved_mix_repeats_after_its_corpus_changes(parts, url, tmp_path):
    view = write_robot(url, "arm")[[3, 0, 1]]
    changes = {
        "arm": {"view": view, "weight": np.float32(2), "relative": {"action": "state"}, "unscaled": ["action[6]"]}
    }
    mix = mixed(parts, changes, normalize="quantile", clip=1, horizon=np.int64(5))
    mix.save(file := tmp_path / "mix.json")
    rollmill.delete(url, "id = 'demo/e0'")

    loaded = rollmill.Mix.load(file)

    for before, after in zip(mix.stream(8), loaded.stream(8), strict=True):
        for name, values in before.items():
            assert_array_equal(after[name], values, strict=True)
    loaded.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == file.read_text()
    (tmp_path / "again.json").write_text(file.read_text().replace('"stride"', '"strode"'))
    with pytest.raises(UsageError, match=r"again\.json is not a whole mix"):
        rollmill.Mix.load(tmp_path / "again.json")
    shutil.rmtree(url)
    write_robot(url, "arm")
    with pytest.raises(ConflictError, match=r"Part 'arm'.*another corpus"):
        rollmill.Mix.load(file)


def test_norm_stats_are_of_relative_values_before_padding(parts, tmp_path):
    mixed(parts, {"arm": {"relative": {"action": "state"}}}).save_norm_stats("arm", tmp_path / "norm_stats.json")

    plain = plain_windows("arm", 4, 0, 3, 1)
    state = plain["observation/state"][:, :1]
    written = json.loads((tmp_path / "norm_stats.json").read_text())["norm_stats"]
    assert list(written) == ["state", "actions"]
    for figures, values in zip(written.values(), (state, plain["action"] - state), strict=True):
        rows = values.reshape(-1, 7)
        assert list(figures) == ["mean", "std", "q01", "q99"]
        expected = [rows.mean(0), rows.std(0), *np.quantile(rows, [0.01, 0.99], axis=0)]
        assert_allclose(list(figures.values()), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("dual", "options", "message"),
    [
        ({"columns": {"action": "action"}}, {}, "Part 'dual' lacks 'state'"),
        ({"columns": VECTORS | {"state": "observation/stat"}}, {}, "Part 'dual'.*Did you mean 'observation/state'"),
        ({"columns": VECTORS | {"state": "observation"}}, {}, "Part 'dual'.*no single column"),
        ({"columns": VECTORS | {"state": "action[:11]"}}, {}, "Part 'dual'.*within 10 numbers"),
        ({"columns": VECTORS | {"image/base": "action"}}, {}, "part 'dual'. Pictures and vectors"),
        ({"columns": VECTORS | {"mask": "observation/top"}}, {}, "'mask' for another purpose"),
        ({}, {"widths": {"state": 12, "action": 8}}, "Part 'dual' has 10 numbers in 'action', and widths= allows 8"),
        ({}, {"widths": None}, r"float64\[10\] in part 'dual'. Pad"),
        ({}, {"image_size": None}, "part 'dual'. Give one size"),
        ({}, {"image_size": 224}, "height, width"),
        ({}, {"first": {"images": 1}}, "first= names 'images'"),
        ({}, {"normalize": {"image": "range"}}, "none of the output vectors"),
        ({}, {"normalize": "zscore"}, "Unknown normalizer"),
        ({}, {"clip": 1}, "nothing is normalised"),
        ({}, {"horizon": 12, "pad_after": 0}, "Part 'dual': It has no window"),
        ({"relative": {"action": "state[:6]"}}, {}, "Part 'dual'.*as many of each"),
        ({"relative": {"action": "observation/state"}}, {}, "Part 'dual'.*one of the output vectors"),
        ({"relative": {"action": "state", "action[1]": "state[0]"}}, {}, "Part 'dual'.*twice"),
        ({"relative": {"action": "state"}}, {"offsets": {"state": [-1]}}, "Part 'dual'.*Add 0"),
        ({"poses": {"action[:6]": "state[:6]"}}, {}, "Part 'dual'.*form of the rotation"),
        ({"poses": {"action": "state"}, "rotation": "6d"}, {}, "Part 'dual'.*a pose is 9 numbers"),
        ({"weight": -1}, {}, "Part 'dual'.*weight of 0 or more"),
        ({"stride": 0.5}, {}, "Part 'dual'.*stride"),
        ({"view": "a/path"}, {}, "Part 'dual'.*rollmill.open"),
    ],
)
def test_bad_input_is_refused_when_the_mix_is_made(parts, dual, options, message):
    with pytest.raises((UsageError, NotFoundError), match=message):
        mixed(parts, {"dual": dual}, **options)
