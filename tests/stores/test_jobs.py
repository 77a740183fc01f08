"""The jobs on each store. With ROLLMILL_ALL_STORES=1, every sample is converted from each."""

import pytest
from sources.test_samples import assert_expected
from support.clouds import EVERYTHING
from support.samples import SAMPLES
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


def cases():
    for kind in REMOTE:
        for name in sorted(SAMPLES):
            if EVERYTHING or (kind != "s3" and name == min(SAMPLES)):
                yield kind, name


@pytest.mark.parametrize(("kind", "name"), list(cases()))
def test_a_sample_converts_exactly(kind, name, request, url):
    with place_in(kind, request, proxied=False) as place:
        assert_expected(SAMPLES[name], *convert(place.upload(SAMPLES[name].path), url))
