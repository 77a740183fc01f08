import multiprocessing
import operator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from support.episodes import write_corpus
from support.videos import moving_frames

import rollmill
from rollmill.errors import CorpusError, NotFoundError, UsageError
from rollmill.operators.training.gathering import gatherer


def slow_windows(corpus, name, horizon, before=0, after=0, stride=1):
    before, after = min(before, horizon - 1), min(after, horizon - 1)
    found, masks = [], []
    for episode in corpus:
        steps, values = episode.num_steps, episode[name]
        for start in range(-before, steps - horizon + after + 1, stride) if steps else ():
            found.append([values[min(max(row, 0), steps - 1)] for row in range(start, start + horizon)])
            masks.append([0 <= row < steps for row in range(start, start + horizon)])
    return np.array(found), np.array(masks)


@pytest.mark.slow
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(*(st.integers(low, high) for low, high in ((1, 16), (0, 9), (0, 9), (1, 4), (1, 5))))
def test_windows_repeat_their_edges_and_never_mix_episodes(corpus, horizon, before, after, stride, k):
    windows = corpus.windows(horizon, before, after, stride=stride, first={"observation/image": k})

    batch = windows[...]

    for name, rows in (("action", horizon), ("observation/state", horizon), ("observation/image", k)):
        values, masks = slow_windows(corpus, name, horizon, before, after, stride)
        assert_array_equal(batch[name], values[:, :rows], strict=True)
    assert_array_equal(batch["mask"], masks, strict=True)


def test_single_samples_batches_and_batched_fetch_agree(corpus):
    windows, picks = corpus[::-1].windows(4, 1, 2), [7, -1, 7, 30]

    singles = [windows[pick] for pick in picks]

    assert_equal(windows.__getitems__(picks), singles)
    assert_equal(windows[picks], {name: np.stack([each[name] for each in singles]) for name in singles[0]})
    assert_equal(list(windows)[30], singles[-1])
    assert windows[[]]["action"].shape == (0, 4, 2)
    with pytest.raises(IndexError, match=f"no window {len(windows)}"):
        windows[len(windows)]


def test_changing_a_sample_does_not_change_the_dataset(corpus):
    windows = corpus.windows(2)
    for values in windows[0].values():
        values[...] = 0

    assert_equal(windows[0], corpus.windows(2)[0])


def test_locate_tells_a_windows_episode_and_start(corpus):
    windows = corpus.windows(10, pad_before=1, stride=2)

    places, starts = windows.locate(...)

    assert places.tolist() == [0] * 2 + [2] * 6 + [5] + [6] * 3
    assert starts[:4].tolist() == [-1, 1, -1, 1]


def test_a_selection_without_windows_is_an_empty_dataset(corpus):
    for windows in (corpus.windows(99, columns=["action"], first={"action": 1}), corpus[:0].windows(1)):
        assert (len(windows), list(windows), list(windows.stream(4))) == (0, [], [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"images": "jpeg"}, {"images": "video"}, {"chunks": {"observation": "3,20"}}, {"chunks": {"action": 4}}],
    ids=str,
)
def test_every_kind_of_storage_gives_the_episodes_own_values(write, any_url, options):
    episodes = [{"observation": moving_frames(n, start=n), "action": np.arange(n) * n} for n in (9, 30)]
    write(episodes, "plain", any_url)
    corpus = write(episodes, "other", any_url, **options)
    windows = corpus.windows(3, 1, 1)
    picks = np.random.default_rng(0).integers(len(windows), size=40)

    batch = windows[picks]

    for name in episodes[0]:
        assert_array_equal(batch[name], slow_windows(corpus, name, 3, 1, 1)[0][picks], strict=True)


def test_small_columns_beyond_the_memory_limit_still_read_right(write, monkeypatch):
    monkeypatch.setattr(gatherer, "DECODED_BYTES", 200_000)
    values = np.random.default_rng(0).normal(size=(3000, 64))
    windows = write([{"action": part} for part in np.split(values, 3)], row_group_size=170).windows(5)
    batches = np.random.default_rng(0).integers(len(windows), size=(12, 6))

    with ThreadPoolExecutor(3) as pool:
        found = [batch["action"] for batch in pool.map(windows.__getitem__, batches)]

    assert_array_equal(found, values[(batches + batches // 996 * 4)[..., None] + np.arange(5)])


def test_pictures_come_channels_first_and_only_colours_are_scaled(write):
    rng = np.random.default_rng(0)
    image, flat = rng.integers(0, 256, (3, 16, 20, 3), np.uint8), rng.integers(0, 256, (3, 16, 20), np.uint8)
    corpus = write([{"observation": {"image": image, "grey": flat, "seg": flat, "depth": flat.astype(np.uint16)}}])

    sample = corpus.windows(3, channels_first=True)[0]

    assert_array_equal(sample["observation/image"], image.transpose(0, 3, 1, 2) / np.float32(255), strict=True)
    assert sample["observation/image"].flags.c_contiguous
    assert_array_equal(sample["observation/grey"], flat[:, None] / np.float32(255), strict=True)
    for name in ("seg", "depth"):
        assert_array_equal(sample[f"observation/{name}"], flat[:, None].astype(np.float32), strict=True)


def test_the_normalizer_comes_first_and_the_transform_last(corpus):
    def as_pair(sample):
        return sample["observation/image"], {"action": sample["action"]}

    normalizer = corpus.normalizer()
    windows = corpus.windows(2, normalizer=normalizer, channels_first=True, transform=as_pair)

    images, rest = windows[:3]

    stored = corpus.windows(2)[:3]
    assert_allclose(images, stored["observation/image"].transpose(0, 1, 4, 2, 3) / 255 * 2 - 1, atol=1e-6)
    assert_array_equal(rest["action"], normalizer.normalize(stored)["action"])
    assert_array_equal(windows[1][0], images[1])


def test_text_and_unshared_infos_come_only_on_request(write):
    first = {"action": [1, 2], "info": {"note": ["a", "b"], "gap": [None, 3]}, "mask": [1, 0]}
    corpus = write([first, first | {"info": first["info"] | {"late": [1, 2]}}])

    assert list(corpus.windows(2, mask="real")[0]) == ["action", "info/gap", "mask", "real"]
    sample = corpus.windows(2, columns=["info/note", "*gap"], mask=None)[1]
    assert {name: values.tolist() for name, values in sample.items()} == {
        "info/note": ["a", "b"],
        "info/gap": [None, 3],
    }
    with pytest.raises(UsageError, match=r"info/late: int64 in 'demo'; missing in 'demo' \('demo/.*' lacks it\)"):
        corpus.windows(2, columns=["info"])
    with pytest.raises(UsageError, match="both a column and the padding mask"):
        corpus.windows(2)


def test_columns_that_are_not_shared_name_the_datasets(url):
    write_corpus(url, name="blind")
    corpus = write_corpus(url, name="seeing", picture=16)

    for ask in (lambda: corpus.windows(2), corpus.transitions, lambda: corpus.stats(["observation/image"])):
        with pytest.raises(UsageError, match=r"observation/image: missing in 'blind'; uint8\[16, 16, 3\] in 'seeing'"):
            ask()
    assert len(corpus.windows(2, columns=["action"])) == 2 * len(corpus.select("dataset = 'seeing'").windows(2))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"horizon": 0}, UsageError, "at least 1 for horizon"),
        ({"horizon": 2.5}, UsageError, "whole number"),
        ({"horizon": 10**30}, UsageError, "at most"),
        ({"stride": 0}, UsageError, "stride"),
        ({"first": {"action": 0}}, UsageError, "first"),
        ({"first": {"observation": 2}, "columns": "action"}, UsageError, "none of the columns read"),
        ({"columns": ["observation/imag"]}, NotFoundError, "Did you mean 'observation/image'"),
        ({"columns": []}, UsageError, "at least one column"),
        ({"columns": 3}, UsageError, "names of columns"),
        ({"mask": False}, UsageError, "None to leave it out"),
        ({"normalizer": "range"}, UsageError, "corpus.normalizer"),
    ],
)
def test_wrong_options_are_refused_at_once(corpus, options, error, message):
    with pytest.raises(error, match=message):
        corpus.windows(**{"horizon": 2} | options)


@pytest.mark.parametrize(("images", "file"), [("lossless", "c.0.0.0.0"), ("jpeg", "c.0.0.0.0"), ("video", "0.mp4")])
def test_a_damaged_frame_raises_naming_its_episode_and_file(url, images, file):
    write_corpus(url, [0, 1], picture=32, images=images)
    (path,) = Path(url).rglob(file)
    data = bytearray(path.read_bytes())
    data[100] ^= 1
    path.write_bytes(data)
    windows = rollmill.open(url).windows(2)

    for read in (lambda: windows[::-1], lambda: list(windows.stream(2))):
        with pytest.raises(CorpusError, match=f"episode 'demo/e0', column 'observation/image'.*{file}"):
            read()
    assert windows[-1]["observation/image"].shape == (2, 32, 32, 3)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_datasets_work_in_other_processes_after_use_in_this_one(bucket, method):
    corpus = write_corpus(bucket + "/corpus", picture=32, images="video")
    datasets = [corpus.windows(3, 1, 1, normalizer=corpus.normalizer()), corpus.transitions()]
    expected = [dataset.__getitems__([5, 0]) for dataset in datasets]

    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert_equal(list(pool.map(operator.methodcaller("__getitems__", [5, 0]), datasets)), expected)


def test_transitions_pair_each_step_with_the_next_observation(corpus):
    batch = corpus.transitions()[...]

    for name in ("observation/state", "observation/image"):
        assert_array_equal(batch[name], np.concatenate([episode[name][:-1] for episode in corpus]))
        assert_array_equal(batch["next_" + name], np.concatenate([episode[name][1:] for episode in corpus]))
    for name in ("action", "reward", "terminated", "truncated"):
        assert_array_equal(batch[name], corpus.steps.read(name), strict=True)
    assert batch["has_next"].all()


@pytest.mark.parametrize(
    ("last_step", "expected"),
    [
        ("drop", [(0, 1), (10, 11), (20, 21)]),
        ("terminal", [(0, 1), (1, None), (10, 11), (20, 21)]),
        ("keep", [(0, 1), (1, None), (10, 11), (11, None), (20, 21), (30, None)]),
    ],
)
def test_a_missing_final_observation_is_flagged_and_never_taken_from_the_next_episode(write, last_step, expected):
    corpus = write(
        [
            {"observation": [0, 1], "action": [0, 0], "terminated": [False, True]},
            {"observation": [10, 11], "action": [0, 0], "terminated": [False, False]},
            {"observation": [20, 21], "action": [0], "terminated": [False]},
            {"observation": [30], "action": [0]},
        ]
    )

    transitions = list(corpus.transitions(["observation", "action"], last_step=last_step))

    assert [(t["observation"], t["next_observation"] if t["has_next"] else None) for t in transitions] == expected
    assert all(t["has_next"] or t["next_observation"] == t["observation"] for t in transitions)
