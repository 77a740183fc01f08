import json
import shutil
import zlib

import imagecodecs
import numpy as np
import pytest
import simplejpeg
from support.sources import assert_same_episodes, assert_same_values, convert, frames
from support.sources.rlds import sequence, tensor, write_rlds, write_tfds

from rollmill.errors import SourceError
from rollmill.operators.containers.tfrecord import records

PICTURES = frames(0, 2)
GREY = PICTURES[..., :1].copy()


@pytest.fixture
def sample(tmp_path):
    return write_rlds(tmp_path)


def amend(sample, **changes):
    document = sample.path / "dataset_info.json"
    document.write_text(json.dumps(json.loads(document.read_text()) | changes))


def two_steps(folder, node, stored):
    """One episode with the feature `x`. `stored` gives the record's lists by what follows that name."""
    features = {"steps/action": np.zeros(2)} | {f"steps/x{suffix}": values for suffix, values in stored.items()}
    return write_tfds(folder / "toy/1.0.0", {"action": tensor("float32"), "x": node}, {"train": [[features]]})


def png(pictures):
    return [imagecodecs.png_encode(picture) for picture in pictures]


def test_splits_and_descriptions_are_kept_and_jpeg_is_copied(sample, tmp_path, url):
    corpus, _ = convert(sample.path, url)

    assert [episode.splits for episode in corpus] == [["val"], ["train"], ["train"], ["train"]]
    assert corpus[2].metadata == {"split": "train", "shard": sample.fragile.name, "record": 1, "episode_id": 2}
    (dataset,) = corpus.datasets.values()
    assert dataset.metadata["descriptions"] == {"steps/observation/state": "metres"}
    original = simplejpeg.encode_jpeg(sample.episodes[0]["observation/image"][1], 95)
    assert any(original in file.read_bytes() for file in (tmp_path / "corpus").rglob("*") if file.is_file())


def test_on_request_the_last_row_is_the_final_observation(tmp_path, url):
    sample = write_rlds(tmp_path, shards=[("train", 3)], steps=1)

    corpus, receipt = convert(sample.path, url, format_options={"final_observation": True})

    ends = [{"terminated": [False], "truncated": [True]}, {"terminated": [False, True], "truncated": [False, False]}]
    expected = [
        rows | {name: rows[name][:-1] for name in ("action", "reward")} | {k: np.array(v) for k, v in flags.items()}
        for rows, flags in zip(sample.episodes[1:], ends, strict=True)
    ]
    assert_same_episodes(corpus, expected, sample.lossy)
    assert receipt["filtered"] == 1
    assert "only a final observation" in receipt["warnings"][0]


@pytest.mark.parametrize(
    ("node", "stored", "expected"),
    [
        (tensor("uint64"), {"": np.array([-1, 5])}, np.array([2**64 - 1, 5], np.uint64)),
        (tensor("float64"), {"": np.array([0.1, 2])}, np.float32([0.1, 2]).astype(float)),
        (tensor("string"), {"": [b"\xff\0", b"a"]}, np.array([b"\xff\0", b"a"], object)),
        (tensor("int16", -1, encoding="BYTES"), {"": [b"\1\0\2\0"] * 2}, np.int16([[1, 2]] * 2)),
        (
            tensor("bool", -1, -1, encoding="zlib"),
            {"/value": [zlib.compress(b"\1\0")] * 2, "/shape": np.array([2, 1, 2, 1])},
            np.array([[[True], [False]]] * 2),
        ),
        (
            sequence(tensor("int32")),
            {"/ragged_flat_values": np.arange(6), "/ragged_row_lengths_0": np.array([3, 3])},
            np.arange(6, dtype=np.int32).reshape(2, 3),
        ),
        (
            tensor("float32", 1, 1, 1, kind="image"),
            {"": png(np.float32([0.1, 7]).view(np.uint8).reshape(2, 1, 1, 4))},
            np.float32([0.1, 7]).reshape(2, 1, 1, 1),
        ),
        (tensor("uint8", -1, -1, 3, kind="image", encodingFormat="jpeg"), {"": png(GREY)}, GREY.repeat(3, 3)),
        (tensor("uint8", 32, 48, 3, kind="image"), {"": png(np.concatenate([PICTURES, GREY], 3))}, PICTURES),
    ],
)
def test_each_encoding_gives_its_declared_values(node, stored, expected, tmp_path, url):
    assert_same_values(convert(two_steps(tmp_path, node, stored), url)[0][0]["info/x"], expected)


def test_a_column_may_mix_jpeg_and_png(tmp_path, url):
    files = [simplejpeg.encode_jpeg(PICTURES[0], 95), *png(PICTURES[1:])]

    corpus, _ = convert(two_steps(tmp_path, tensor("uint8", 32, 48, 3, kind="image"), {"": files}), url)

    assert_same_values(corpus[0]["info/x"], PICTURES, lossy=True)


def test_an_optional_feature_may_be_absent(tmp_path, url):
    assert convert(two_steps(tmp_path, tensor("int64", optional=True), {}), url)[0][0].keys() == ["action"]


@pytest.mark.parametrize(
    ("node", "stored", "message"),
    [
        ({"audio": {}}, {"": np.arange(4)}, "of the kind 'audio'"),
        (tensor("int64"), {}, "has no 'steps/x'"),
        (tensor("int64", 10**9, 10**9), {"": np.arange(2)}, "found 2 values"),
        (tensor("int64"), {"": np.zeros(2)}, "found 2 floats"),
        (tensor("uint8", 10**6, 10**6, encoding="zlib"), {"": [b"", b""]}, "the limit is"),
        (tensor("uint8", 4, encoding="zlib"), {"": [zlib.compress(bytes(10**7))] * 2}, "more than 4"),
        (sequence(tensor("int32")), {"/ragged_row_lengths_0": np.array([1, 2])}, "varies between steps"),
        (tensor("uint8", -1, -1, 3, kind="image"), {"": png([PICTURES[0], PICTURES[0, :9]])}, "varies between steps"),
    ],
)
def test_a_feature_that_cannot_be_imported_is_named(node, stored, message, tmp_path, url):
    with pytest.raises(SourceError, match=f"episode train_0_0: .*'steps/x' cannot be imported.*{message}"):
        convert(two_steps(tmp_path, node, stored), url)


def test_a_feature_that_cannot_be_imported_can_be_dropped(tmp_path, url):
    corpus, _ = convert(two_steps(tmp_path, {"audio": {}}, {"": np.arange(4)}), url, drop=["info/x"])

    assert corpus[0].keys() == ["action"]


def test_the_highest_finished_version_is_read(tmp_path, url):
    write_rlds(tmp_path, version="1.9.0", steps=1)
    newest = write_rlds(tmp_path, version="1.10.0")
    shutil.copytree(tmp_path / "toy/1.9.0", tmp_path / "toy/2.0.0.incompleteA1B2")

    corpus, receipt = convert(tmp_path / "toy", url)

    assert_same_episodes(corpus, newest.episodes, newest.lossy)
    assert "1.10.0 is read" in receipt["guesses"][0]


def test_a_bad_checksum_fails_its_record_alone(sample, url):
    data = bytearray(sample.fragile.read_bytes())
    data[500] ^= 1
    sample.fragile.write_bytes(data)

    corpus, receipt = convert(sample.path, url, on_error="skip")

    assert [episode.key for episode in corpus] == ["val_0_0", "train_0_1", "train_1_0"]
    assert f"{sample.fragile} is damaged: record 0 does not match its checksum" in receipt["failures"][0]["reason"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fileFormat": "array_record"}, "stored as 'array_record'"),
        ({"name": "other"}, "other-val.tfrecord-00000-of-00001 is missing"),
        ({"splits": [{"name": "train", "shardLengths": ["1", "1"]}]}, "holds more than the 1 records"),
        ({"splits": [{"name": "train", "shardLengths": ["3", "1"]}]}, "ends after 2 records"),
        ({"splits": [{"name": "train", "shardLengths": [str(10**15), "1"]}]}, "more episodes than the shard files"),
        ({"splits": [{"name": "a", "shardLengths": ["1"], "filepathTemplate": "../../{SPLIT}"}]}, "leads outside"),
    ],
)
def test_shards_that_are_not_as_listed_are_refused(changes, message, sample, url):
    amend(sample, **changes)

    with pytest.raises(SourceError, match=message):
        convert(sample.path, url)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ('{"type": "FeaturesDict", "content": {}}', "early TFDS releases"),
        ('{"featuresDict": {"features": {"label": {"classLabel": {}}}}}', "no sequence 'steps'"),
        ('{"sequence": {"feature": ' * 100 + "{}" + "}}" * 100, "nested more than"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=["old", "not episodes", "deep", "deeper"],
)
def test_features_of_another_form_are_refused(document, message, sample, url):
    (sample.path / "features.json").write_text(document)

    with pytest.raises(SourceError, match=message):
        convert(sample.path, url)


def test_envloggers_own_format_is_refused_by_name(tmp_path, url):
    (tmp_path / "log").mkdir()
    (tmp_path / "log/metadata.riegeli").write_bytes(b"\x83")

    with pytest.raises(SourceError, match="Riegeli"):
        convert(tmp_path / "log", url)


def test_an_unlisted_shard_and_unreliable_flags_are_reported(tmp_path, url):
    path = write_tfds(
        tmp_path / "1.0.0", {"is_last": tensor("bool")}, {"a": [[{"steps/is_last": np.zeros(2, int)}] * 2]}
    )
    (path / "toy-a.tfrecord-00001").write_bytes(b"half a record")

    corpus, receipt = convert(path, url)

    assert len(corpus) == 2
    assert "'toy-a.tfrecord-00001' is not read" in receipt["warnings"][0]
    assert "is_last is false" in receipt["warnings"][1]


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_a_record_too_large_to_hold_is_read_in_slices(place, sample, url, s3, bucket, monkeypatch):
    monkeypatch.setattr(records, "LARGEST_IN_MEMORY", 100)
    monkeypatch.setattr(records, "BLOCK_BYTES", 1000)

    corpus, _ = convert(sample.path if place == "disk" else s3.upload(sample.path, f"{bucket}/toy"), url)

    assert_same_episodes(corpus, sample.episodes, sample.lossy)
