import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from support.episodes import ids, make_episode, write_corpus
from support.samples import SAMPLES

import rollmill
from rollmill.operators.corpus.shards.steps import StepsWriter

IMAGE = "observation/image"


def optimize(url, **options):
    return rollmill.optimize(url, **{"workers": 0, "progress": False} | options)


def fragmented(url, shards=4, picture=32, **options):
    for first in range(0, 2 * shards, 2):
        corpus = write_corpus(url, [first, first + 1], picture=picture, **options)
    return corpus


def assert_same(url, before):
    assert rollmill.diff(f"{url}@{before.version}", url, workers=0, progress=False)["differences"] == []
    assert rollmill.open(url).episodes.equals(before.episodes)
    assert rollmill.verify(url, workers=0, progress=False)["ok"]


def stored(url, name):
    columns = [c for dataset in rollmill.info(url)["datasets"] for c in dataset["columns"] if c["name"] == name]
    return sorted({(column["codec"], tuple(column["chunk"] or ())) for column in columns})


def files(url):
    return {path: path.stat().st_mtime_ns for path in Path(url).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_small_shards_become_one_and_nothing_else_changes(any_url):
    before = fragmented(any_url)

    report = optimize(any_url)

    assert (report["before"]["shards"], report["after"]["shards"], report["moved"]) == (4, 1, 8)
    assert_same(any_url, before)
    for old, new in zip(before, rollmill.open(any_url), strict=True):
        np.testing.assert_array_equal(old[IMAGE], new[IMAGE])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shard_size": "45kB"},
        {"shard_size": "3kB"},
        {"compression": "none", "shard_size": "60kB"},
        {"images": "jpeg"},
    ],
)
def test_a_night_with_nothing_new_writes_nothing(url, options):
    fragmented(url, 9)
    rollmill.delete(url, "seed % 5 = 0")
    assert optimize(url, **options)["moved"]
    before = files(url)

    assert optimize(url, **options)["planned"]["tasks"] == optimize(url)["planned"]["tasks"] == 0
    assert files(url) == before


def test_full_shards_are_left_alone_and_oversized_ones_are_split(url):
    before = write_corpus(url, range(12), picture=32)
    size = rollmill.info(url)["bytes"]
    assert optimize(url, shard_size=size)["moved"] == 0

    assert 3 <= optimize(url, shard_size=size // 4)["after"]["shards"] <= 5
    assert_same(url, before)


def test_deleted_episodes_leave_the_shards(url):
    write_corpus(url, picture=32)
    rollmill.delete(url, "seed < 3")

    report = optimize(url)

    assert report["planned"]["reasons"] == {"deleted": 1}
    assert report["after"]["bytes"] < report["before"]["bytes"] / 2
    assert ids(rollmill.open(url)) == ["demo/e3"]


@pytest.mark.slow
def test_datasets_and_dtypes_keep_shards_of_their_own(url):
    for name in ("a", "b"):
        for dtype in ("float32", "float64") * 2:
            with rollmill.Writer(url, name=name) as writer:
                writer.add({"action": np.ones((3, 2), dtype)})
    before = rollmill.open(url)

    assert optimize(url)["after"]["shards"] == 4
    assert optimize(url)["moved"] == 0
    assert_same(url, before)


@pytest.mark.slow
def test_gaps_text_ragged_rows_large_metadata_and_empty_episodes_survive(url):
    for number in range(2):
        with rollmill.Writer(url, name="odd") as writer:
            info = {"gap": [1.0, None, 3.0], "text": ["a", "é", ""], "ragged": [[1], [1, 2], None]}
            writer.add({"action": np.arange(3), "info": info}, metadata={"model": "x" * 5000, "n": number})
            writer.add({"action": np.arange(0), "observation": np.zeros((1, 16, 16), np.uint8)})
    with rollmill.edit(url) as edit:
        edit.relabel(where="metadata ->> 'n' = '0'", metadata={"model": "small"})
    before = rollmill.open(url)

    assert optimize(url, chunks={"info/gap": 2, "action": 2})["after"]["shards"] == 1

    assert_same(url, before)
    assert [episode.metadata.get("model", "")[:5] for episode in rollmill.open(url)] == ["small", "", "xxxxx", ""]
    assert (stored(url, "info/gap"), stored(url, "action")) == ([("parquet", ())], [("zstd:3", (2,))])


@pytest.mark.slow
@pytest.mark.parametrize("sample", list(SAMPLES)[::6])
def test_converted_samples_keep_their_values_and_convert_stays_up_to_date(url, sample):
    rollmill.convert(SAMPLES[sample].path, url, task_size=1, on_error="skip", workers=0, progress=False)
    before = rollmill.open(url)

    optimize(url, compression="lz4")

    assert rollmill.diff(f"{url}@{before.version}", url, workers=0, progress=False)["equal"]
    assert rollmill.convert(SAMPLES[sample].path, url, on_error="skip", workers=0, progress=False)["converted"] == 0


@pytest.mark.parametrize(("compression", "codec"), [("zstd:9", "zstd:9"), ("lz4", "lz4"), ("blosc:lz4", "blosc:lz4:5")])
def test_layout_is_applied_remembered_and_followed_by_later_writers(url, compression, codec):
    before = fragmented(url, 2)

    optimize(url, compression=compression, chunks={IMAGE: (4, 16)}, chunk_size="observation/state=48")

    assert_same(url, before)
    write_corpus(url, [10], picture=32)
    assert stored(url, IMAGE) == [(codec, (4, 16, 32, 3))]
    assert stored(url, "observation/state") == [(codec, (4, 3))]
    newest = max(Path(url, "shards").iterdir())
    images = zarr.open_group(newest / "arrays.zarr", mode="r")[IMAGE]
    np.testing.assert_array_equal(images[:6], make_episode(10, picture=32)["observation"]["image"])


def test_the_latest_and_the_most_specific_chunk_option_wins(url):
    with rollmill.Writer(url) as writer:
        writer.add({"info/a": np.zeros((9, 2000)), "info/b": np.zeros((9, 2000))})
    optimize(url, chunks=2)

    optimize(url, chunk_size="info/a=48kB")
    assert (stored(url, "info/a"), stored(url, "info/b")) == ([("zstd:3", (3, 2000))], [("zstd:3", (2, 2000))])
    assert optimize(url, chunk_size="64kB")["layout"] == {"chunk_size": ["info/a=48000", "*=64000"]}
    assert stored(url, "info/b") == [("zstd:3", (4, 2000))]


@pytest.mark.parametrize(
    ("options", "chunk"),
    [({"chunks": "1,64,64"}, (1, 64)), ({"chunks": 10**9}, (4, 2000)), ({"chunk_size": "1TB"}, (4, 2000))],
)
def test_no_remembered_chunks_stop_a_later_writer(url, options, chunk, monkeypatch):
    monkeypatch.setattr("rollmill.operators.corpus.shards.layout._LARGEST_CHUNK_BYTES", 64_000)
    write_corpus(url, [0])
    optimize(url, **options)

    with rollmill.Writer(url, name="later") as writer:
        writer.add({"info/scan": np.ones((5, 2000))})

    assert stored(url, "info/scan") == [("zstd:3", chunk)]


def test_outgrowing_a_capacity_in_bytes_is_foretold_and_reported(url):
    before = fragmented(url, 2)
    with rollmill.edit(url) as edit:
        edit.set_capacity(bytes=rollmill.info(url)["bytes"])

    assert "capacity" in optimize(url, compression="none", dry_run=True)["warnings"][0]
    report = optimize(url, compression="none")

    assert report["evicted"] == len(before) - len(rollmill.open(url)) > 0
    assert "capacity" in report["warnings"][0]


@pytest.mark.parametrize("images", ["jpeg:70", "video"])
def test_encoded_frames_move_as_bytes(url, images, monkeypatch):
    before = fragmented(url, images=images)
    with monkeypatch.context() as patch:
        for name in ("codecs.encoded.decode", "codecs.encoded.encode", "codecs.video.column.decode_into"):
            patch.setattr(f"rollmill.operators.{name}", None)
        assert optimize(url, compression="lz4")["after"]["shards"] == 1

    for old, new in zip(before, rollmill.open(url), strict=True):
        np.testing.assert_array_equal(old[IMAGE], new[IMAGE])


def test_a_lossy_codec_is_a_logged_edit_and_is_never_remembered(url):
    fragmented(url, 2)
    with rollmill.Writer(url, name="demo") as writer:
        writer.add({"action": np.zeros((1, 2)), "info/mask": np.ones((1, 32, 32), np.uint8)})

    report = optimize(url, images="jpeg:80")

    assert report["quality"][IMAGE]["psnr"] > 30
    assert (report["re_encoded"], report["layout"]) == (4, {})
    assert any(f"{IMAGE}=jpeg:80" in c["summary"].get("lossy", "") for c in rollmill.log(url)["commits"])
    assert stored(url, "info/mask") == [("zstd:3", (1, 32, 32))]
    write_corpus(url, [10], picture=32)
    optimize(url)
    assert [codec for codec, _ in stored(url, IMAGE)] == ["jpeg:80", "zstd:3"]


@pytest.mark.slow
def test_a_lossless_video_codec_is_remembered_for_raw_frames_only(url):
    before = fragmented(url, 1)
    assert optimize(url, images="video:ffv1")["re_encoded"] == 0
    assert_same(url, before)

    write_corpus(url, [10], picture=32)
    write_corpus(url, [11], picture=32, images="jpeg")
    optimize(url)

    assert [codec for codec, _ in stored(url, IMAGE)] == ["jpeg:90", "video:ffv1"]


@pytest.mark.slow
def test_a_dry_run_predicts_size_and_quality_and_writes_nothing(url):
    fragmented(url)
    before = files(url)

    (expected,) = optimize(url, images="jpeg:60", dry_run=True)["expected"]["columns"]

    assert files(url) == before
    report = optimize(url, images="jpeg:60")
    (found,) = (column for column in rollmill.info(url)["datasets"][0]["columns"] if column["name"] == IMAGE)
    assert expected["after"]["bytes"] == pytest.approx(found["bytes"], rel=0.15)
    assert expected["psnr"] == pytest.approx(report["quality"][IMAGE]["psnr"], abs=3)
    assert min(expected[side]["windows_per_second"] for side in ("before", "after")) > 0


@pytest.mark.slow
def test_stopping_at_the_time_limit_keeps_what_is_finished(url, monkeypatch):
    before = fragmented(url)
    assert optimize(url, time_limit=0)["status"] == "stopped"
    with monkeypatch.context() as patch:
        patch.setattr("rollmill.pipelines.optimize.rewrite.should_stop", iter([False] * 5 + [True]).__next__)
        report = optimize(url)

    assert (report["status"], report["moved"]) == ("stopped", 5)
    assert_same(url, before)
    assert optimize(url)["after"]["shards"] == 1


def test_a_copy_with_a_wrong_value_is_never_committed(url, monkeypatch):
    before, add = fragmented(url), StepsWriter.add

    def faulty(self, slot, columns, *rest):
        add(self, slot, {**columns, "reward": np.zeros(5)} if slot == 6 else columns, *rest)

    monkeypatch.setattr(StepsWriter, "add", faulty)
    report = optimize(url)

    assert report["status"] == "fault"
    assert "'e6'" in report["failures"][0]
    assert "'reward'" in report["failures"][0]
    assert rollmill.open(url).version == before.version


def test_a_copy_that_the_store_damaged_is_never_committed(url, monkeypatch):
    before = fragmented(url)

    def damage(path):
        if Path(path).name.startswith("c.0"):
            Path(path).write_bytes(b"?" + Path(path).read_bytes()[1:])

    monkeypatch.setattr("rollmill.operators.storage.local.sync", damage)

    assert "checksum" in optimize(url)["failures"][0]
    assert rollmill.open(url).version == before.version


@pytest.mark.slow
def test_a_damaged_shard_is_reported_not_copied_and_holds_up_no_other(url):
    fragmented(url, 3, name="a")
    fragmented(url, 2, name="b")
    damaged = min(Path(url).glob("shards/*/arrays.zarr/observation/image/c.*"))
    damaged.write_bytes(b"?" + damaged.read_bytes()[1:])

    report = optimize(url)

    assert report["status"] == "fault"
    assert str(damaged) in report["failures"][0]
    assert [dataset["shards"] for dataset in rollmill.info(url)["datasets"]] == [2, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "gzip"},
        {"chunks": "action=1,2,3"},
        {"images": "action=jpeg"},
        {"shard_size": "big"},
        {"chunks": 4, "chunk_size": "1MB"},
    ],
)
def test_wrong_options_change_nothing(url, options):
    before = fragmented(url, 2)
    with pytest.raises(rollmill.errors.UsageError):
        optimize(url, **options)
    assert rollmill.open(url).version == before.version


def test_options_without_effect_are_pointed_out(url):
    fragmented(url, 1)
    warnings = optimize(url, compression=["imgae=lz4", "reward=lz4"], dry_run=True)["warnings"]
    assert ["matches no column" in warnings[0], "Parquet" in warnings[1]] == [True, True]


@pytest.mark.slow
def test_on_ray_the_result_is_the_same(url, tmp_path):
    before = fragmented(url, 6)
    copy = shutil.copytree(url, tmp_path / "copy")

    report = optimize(url, shard_size="30kB", workers=2)

    assert report["workers"] == 2
    assert report["after"]["shards"] == optimize(copy, shard_size="30kB")["after"]["shards"] < 6
    assert_same(url, before)
