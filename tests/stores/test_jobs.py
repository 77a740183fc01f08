"""The jobs on each store. With ROLLMILL_ALL_STORES=1, every sample is converted from each."""

import pytest
from sources.test_samples import assert_expected
from support.clouds import EVERYTHING
from support.envs import assert_paired
from support.samples import LATER_SAMPLES, SAMPLES
from support.sources import convert
from support.sources.lerobot import write_lerobot
from support.stores import REMOTE, place_in

import rollmill

pytestmark = pytest.mark.slow

QUIET = {"workers": 0, "progress": False}


@pytest.mark.parametrize("kind", ["gcs", "azure"])
def test_a_corpus_lives_in_the_bucket_of_its_source(kind, request, tmp_path):
    write_lerobot(tmp_path, "v2.1", (5, 4))
    rollmill.convert(tmp_path / "arm", tmp_path / "reference", **QUIET)
    with place_in(kind, request, proxied=False) as place:
        source, url = place.upload(tmp_path / "arm"), f"{place.url}/corpus"
        assert rollmill.convert(source, url, limit=1, **QUIET)["converted"] == 1
        assert rollmill.convert(source, url, **QUIET)["converted"] == 1
        assert rollmill.optimize(url, **QUIET)["status"] == "done"
        rollmill.gc(url, older_than=0, force=True)
        assert len((place.root / "corpus/shards").children()) == 1
        assert rollmill.verify(url, **QUIET)["ok"]
        assert rollmill.diff(url, tmp_path / "reference", **QUIET)["status"] == "done"
        assert rollmill.export(url, f"{place.url}/out.zarr", format="replay-buffer", **QUIET)["finished"]
        assert rollmill.rechunk(f"{place.url}/out.zarr", arrays="data/action", chunk_length=2, **QUIET)["rewritten"]

        for episodes in (2, 3):
            rollmill.collect("support.envs:Counter", url, episodes=episodes, name="played", **QUIET)
        played = rollmill.open(url).select("dataset = 'played'")
        assert len(played) == 3
        assert_paired(played[2])
        files = list(place.root.files())
        (driver,) = rollmill.doctor(url)["machines"]
        outcomes = {check["check"]: check["outcome"] for check in driver["checks"]}
        assert [outcomes[check] for check in ("credentials", "create-if-absent", "store's clock")] == ["ok"] * 3
        assert list(place.root.files()) == files


def cases():
    for kind in REMOTE:
        for name in sorted(SAMPLES | LATER_SAMPLES):
            if EVERYTHING or (kind != "s3" and name == min(SAMPLES)):
                yield kind, name


@pytest.mark.parametrize(("kind", "name"), list(cases()))
def test_a_sample_converts_exactly(kind, name, request, url):
    sample = (SAMPLES | LATER_SAMPLES)[name]
    mapping = sample.about.get("options") if name in LATER_SAMPLES else None
    with place_in(kind, request, proxied=False) as place:
        source = f"{place.upload(sample.folder)}/{sample.about['path']}"  # One sample links to those beside it.
        assert_expected(sample, *convert(source, url, mapping=mapping))
