"""The promises that every format keeps. Subclass `SourceContract`, name the format, and write a small sample."""

import os
import pickle

import pytest

import rollmill
from rollmill.errors import SourceError
from rollmill.operators.model.columns import read_all
from rollmill.operators.sources.registry import load_format
from rollmill.operators.storage import Location
from support.sources import Written, assert_same_episodes, convert


class SourceContract:
    format: str

    def write(self, folder) -> Written:
        """Write one dataset of three episodes or more inside the empty `folder`."""
        raise NotImplementedError

    @pytest.fixture
    def folder(self, tmp_path):
        (folder := tmp_path / "my data [1]").mkdir()
        return folder

    @pytest.fixture
    def sample(self, folder):
        return self.write(folder)

    def check(self, corpus, sample):
        assert_same_episodes(corpus, sample.episodes, sample.lossy)
        unknown = [None] * len(sample.episodes)
        assert [episode.seed for episode in corpus] == (sample.seeds or unknown)
        assert [episode.instruction for episode in corpus] == (sample.instructions or unknown)

    def test_it_is_detected_converted_and_accounted_for_once(self, sample, url):
        corpus, receipt = convert(sample.path, url)

        self.check(corpus, sample)
        assert (receipt["format"], receipt["converted"]) == (self.format, len(sample.episodes))
        targets = {field["target"] for field in receipt["fields"].values() if field["target"]}
        for column in sample.episodes[0]:
            assert any(f"{column}/".startswith(f"{target}/") for target in targets), f"no field led to {column}"
        assert all(field["why"] for field in receipt["fields"].values() if field["fate"] in ("dropped", "transformed"))

        again, receipt = convert(sample.path, url)

        assert (receipt["converted"], receipt["already_there"]) == (0, len(sample.episodes))
        assert again.version == corpus.version

    def test_it_is_found_below_a_bucket_prefix_and_split_into_tasks(self, sample, folder, s3, bucket, url):
        s3.upload(folder, f"{bucket}/{folder.name}")

        corpus, receipt = convert(bucket, url, task_size=1)

        self.check(corpus, sample)
        assert (receipt["format"], len(corpus.datasets)) == (self.format, 1)
        assert receipt["tasks"] > 1

    def test_a_task_needs_nothing_but_its_pickled_entries_in_any_order(self, sample, url):
        (planned,) = rollmill.convert(sample.path, url, workers=0, progress=False, dry_run=True)["datasets"]
        kind, location = load_format(self.format), Location.parse(planned["source"])
        with kind(location) as source:
            entries = pickle.loads(pickle.dumps(source.plan())).entries

        def read(source, entry):
            return {name: read_all(column) for name, column in source.read(entry).columns.items()}

        with kind(location) as source:
            backwards = [read(source, entry) for entry in reversed(entries)]
        assert_same_episodes(backwards[::-1], sample.episodes, sample.lossy)
        for entry, expected in zip(entries, sample.episodes, strict=True):
            with kind(location) as source:
                source.expected = [entry]
                assert_same_episodes([read(source, entry)], [expected], sample.lossy)

    @pytest.mark.slow
    @pytest.mark.parametrize("images", [None, "jpeg"])
    def test_new_file_times_cost_no_episode_and_no_curation(self, sample, folder, url, images):
        first, second, third, *_ = (episode.id for episode in convert(sample.path, url, images=images)[0])
        with rollmill.edit(url) as edit:
            edit.relabel(first, instruction="by hand")
            edit.add_pair(first, second, votes=(5, 1))
            edit.delete(third)
        before, shards = rollmill.open(url), set(os.listdir(f"{url}/shards"))
        for path in folder.rglob("*"):
            os.utime(path, (1e9, 1e9))

        after, receipt = convert(sample.path, url, images=images)

        assert (receipt["already_there"], receipt["kept"]) == (len(sample.episodes), 0)
        assert (after.episodes, after.pairs.table) == (before.episodes, before.pairs.table)
        assert set(os.listdir(f"{url}/shards")) == shards
        assert convert(sample.path, url, images=images)[1]["tasks"] == 0

    @pytest.mark.slow
    def test_a_truncated_file_is_refused_by_name_and_converts_once_restored(self, sample, url):
        whole = sample.fragile.read_bytes()
        sample.fragile.write_bytes(whole[: len(whole) // 2])

        with pytest.raises(SourceError) as refusal:
            convert(sample.path, url)
        assert sample.fragile.name in str(refusal.value)

        sample.fragile.write_bytes(whole)
        self.check(convert(sample.path, url, overwrite=True)[0], sample)
