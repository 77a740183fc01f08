"""Every sample that a real tool wrote gives the values that the tool's own reader gave."""

import numpy as np
import pytest
from support.samples import SAMPLES
from support.sources import assert_same_values, convert


def each_sample(test):
    """No samples means no tests, rather than a skipped one."""
    return pytest.mark.parametrize("name", SAMPLES)(test) if SAMPLES else None


@each_sample
@pytest.mark.parametrize("place", ["disk", "s3"])
def test_a_sample_converts_to_its_expected_values(name, place, url, request):
    sample = SAMPLES[name]
    about, expected, source = sample.about, sample.expected(), sample.path
    if place == "s3":
        bucket = request.getfixturevalue("bucket")
        request.getfixturevalue("s3").upload(sample.folder / "source", f"{bucket}/source")
        source = f"{bucket}/{about['path']}"

    corpus, receipt = convert(source, url)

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
