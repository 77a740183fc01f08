"""Every sample that a real tool wrote gives the values that the tool's own reader gave."""

import numpy as np
import pytest
from support.cli import run_json
from support.samples import LATER_SAMPLES, SAMPLES, SHARED
from support.sources import assert_same_values, convert

import rollmill

needs_samples = pytest.mark.skipif(not SAMPLES, reason="there are no sample datasets: set ROLLMILL_TEST_DATA")


@pytest.mark.slow
@needs_samples
@pytest.mark.parametrize("name", list(SAMPLES) or ["absent"])
def test_a_sample_converts_to_its_expected_values(name, url):
    assert_expected(SAMPLES[name], *convert(SAMPLES[name].path, url))


@needs_samples
def test_one_command_converts_a_bucket_prefix_that_holds_every_sample(s3, bucket, url):
    report = run_json("convert", s3.upload(SHARED / "datasets", f"{bucket}/all"), url, "--workers", 0)

    corpus = rollmill.open(url)
    for name, sample in SAMPLES.items():
        path = f"{name}/{sample.about['path']}/"
        (receipt,) = (dataset for dataset in report["datasets"] if f"{dataset['name']}/".startswith(path))
        try:
            assert_expected(sample, corpus.select(f"dataset = '{receipt['name']}'"), receipt)
        except AssertionError as error:
            error.add_note(f"in the sample {name}")
            raise
    assert rollmill.verify(url, workers=0)["ok"]


@needs_samples
@pytest.mark.parametrize("name", list(LATER_SAMPLES) or ["absent"])
def test_a_later_sample_converts_from_disk_and_from_a_bucket(name, s3, bucket, tmp_path):
    sample = LATER_SAMPLES[name]
    s3.upload(sample.folder, f"{bucket}/{name}")
    for number, source in enumerate([sample.path, f"{bucket}/{name}/{sample.about['path']}"]):
        assert_expected(sample, *convert(source, tmp_path / str(number), mapping=sample.about.get("options")))


def assert_expected(sample, corpus, receipt):
    about, expected = sample.about, sample.expected()
    episodes = list(corpus)
    assert receipt["format"] == about["format"]
    assert (len(episodes), sum(episode.num_steps for episode in episodes)) == (about["episodes"], about["steps"])
    found = {f"{number}/{column}" for number, episode in enumerate(episodes) for column in episode}
    unstored = {f"{number}/{column}" for number in range(len(episodes)) for column in about.get("not_in_expected", ())}
    assert found == {key for key in expected if not key.startswith("pairs/")} | unstored
    for key in found - unstored:
        number, _, column = key.partition("/")
        assert_same_values(episodes[int(number)][column], expected[key], key, column in about["lossy"])
    assert [episode.seed for episode in episodes] == about.get("seeds", [None] * len(episodes))
    assert [episode.instruction for episode in episodes] == about.get("instructions", [None] * len(episodes))
    if "splits" in about:
        assert [episode.splits for episode in episodes] == [[split] for split in about["splits"]]
    for episode, fields in zip(episodes, about.get("episode_metadata", ()), strict=False):
        assert {key: episode.metadata[key] for key in fields} == fields
    for key in expected:
        if key.startswith("pairs/"):
            values = np.array(corpus.pairs.table[key.removeprefix("pairs/")].to_pylist())
            np.testing.assert_array_equal(values.reshape(expected[key].shape), expected[key], key)
