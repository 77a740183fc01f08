"""A corpus that a release wrote opens, whole, in every later one. The folders in `data` are never written again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.annotating import doubled, values, write_overlays
from support.every_feature import QUIET, columns_of_every_kind, write_every_feature, write_later_codecs

import rollmill

pytestmark = pytest.mark.slow

LOSSY = ("jpeg", "jpeg2000", "h264", "hevc", "av1", "vp9", "camera", "top", "cam_high", "cam_left_wrist", "cam_low")
DESCRIPTION = ["id", "num_steps", "seed", "instruction", "total_reward", "success", "complete", "splits"]


@pytest.fixture(params=["corpus-v1"])
def released(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / "data" / request.param, tmp_path / "released")


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    write_every_feature(url := tmp_path_factory.mktemp("fresh") / "corpus")
    return url


def plain(column):
    return [row.tolist() for row in column] if isinstance(column, list) else column.tolist()


def assert_same(old, new):
    assert old.episodes.select(DESCRIPTION) == new.episodes.select(DESCRIPTION)
    assert old.pairs.table == new.pairs.table
    for was, now in zip(old, new, strict=True):
        assert (was.keys(), was.metadata) == (now.keys(), now.metadata)
        for name in was:
            a, b = was[name], now[name]
            if name.rpartition("/")[2] in LOSSY and a.dtype == np.uint8:  # Encoders change with their versions.
                assert a.shape == b.shape
                assert np.abs(a.astype(int) - b).mean() < 2, (was.id, name)
            else:
                assert (getattr(a, "dtype", None), plain(a)) == (getattr(b, "dtype", None), plain(b)), (was.id, name)


def test_it_reads_as_one_written_today(released, fresh):
    assert rollmill.verify(released, **QUIET)["ok"]
    for version in (None, "before-edits"):
        assert_same(rollmill.open(released, version), rollmill.open(fresh, version))
    corpus = rollmill.open(released)
    written, stored = columns_of_every_kind(2), corpus["kinds/take/2"]
    assert sorted(stored) == sorted(written)
    for name, column in written.items():
        assert plain(stored[name]) == [row.tolist() if hasattr(row, "tolist") else row for row in column], name
    assert corpus.datasets["kinds"].metadata == {"fps": 20, "rig": {"arms": 2}}
    assert corpus.datasets["fold_towel"].receipt["failed"] == 1
    assert rollmill.replay(released, where="dataset = 'CartPole-v1'", progress=False)["status"] == "done"
    with pytest.raises(rollmill.errors.ExpiredError):
        rollmill.open(released, 1)


def test_jobs_carry_on_with_it(released, fresh):
    with rollmill.edit(released) as edit:
        edit.set_capacity()
    report = rollmill.collect("CartPole-v1", released, 8, max_steps=20, where="num_steps > 18", **QUIET)
    assert report["collected"] == 0
    with rollmill.Writer(released, name="kinds") as writer:
        assert not writer.add(columns_of_every_kind(0), key="take/0")  # It was deleted.
    rollmill.rollback(released, "before-edits")
    rollmill.optimize(released, compression="zstd:5", **QUIET)
    rollmill.gc(released, older_than=0, force=True)

    assert rollmill.verify(released, **QUIET)["ok"]
    assert_same(rollmill.open(released), rollmill.open(fresh, "before-edits"))


def test_a_corpus_with_overlays_reads_as_one_written_today_and_jobs_carry_on(tmp_path):
    released = shutil.copytree(Path(__file__).parent / "data/corpus-v2", tmp_path / "released")
    write_overlays(tmp_path / "fresh")
    assert rollmill.info(released)["format_version"] == 2
    assert rollmill.verify(released, **QUIET)["ok"]
    assert rollmill.diff(released, tmp_path / "fresh", **QUIET)["equal"]

    assert rollmill.annotate(released, doubled, name="value", version="2", **QUIET)["annotated"] == 2
    rollmill.optimize(released, **QUIET)
    rollmill.gc(released, older_than=0, force=True)
    assert values(released) == [0, 3, 6, 9, 8]
    assert rollmill.verify(released, **QUIET)["ok"]


def test_a_corpus_with_differences_and_stacks_gives_its_frames(tmp_path):
    released = Path(__file__).parent / "data/corpus-v2-codecs"
    frames, stacks = write_later_codecs(tmp_path / "fresh")

    corpus = rollmill.open(released)

    np.testing.assert_array_equal(corpus["differences/0"]["observation"], frames)
    np.testing.assert_array_equal(corpus["stacks/0"]["observation/stack"], stacks)
    assert rollmill.verify(released, **QUIET)["ok"]
