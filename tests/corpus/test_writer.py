import errno
import json
import resource
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.arrays import assert_close
from support.cli import committed, wait_until
from support.episodes import ids, make_episode, write_corpus

import rollmill
from rollmill.errors import CorpusError, EpisodeError, UsageError
from rollmill.operators.storage import failures


def test_values_come_back_exactly_on_disk_and_s3(any_url):
    corpus = write_corpus(any_url, range(3), picture=32, metadata={"fps": np.int64(20)})

    assert ids(corpus) == ["demo/e0", "demo/e1", "demo/e2"]
    assert corpus.datasets["demo"].metadata == {"fps": 20}
    for number, episode in enumerate(corpus):
        expected = make_episode(number, picture=32)
        np.testing.assert_equal({name: episode[name] for name in expected}, expected)
        assert (episode.seed, episode.total_reward, episode.complete) == (number, 5.0 * number, True)


DTYPES = ["bool", "int8", "uint16", "int64", "uint64", "float16", "float32", ">f8", "complex64", "datetime64[ms]"]


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 3), (16, 16, 1), (3, 20, 20), (700, 3), (2, 1, 2, 1, 2)])
def test_every_dtype_and_shape_survives(url, shape):
    rng = np.random.default_rng(0)
    columns = {f"observation/{n}": rng.integers(0, 100, (4, *shape)).astype(dtype) for n, dtype in enumerate(DTYPES)}
    with rollmill.Writer(url) as writer:
        writer.add(columns)
        writer.add({name: values[:1] for name, values in columns.items()})

    for name, values in columns.items():
        native = values.astype(values.dtype.newbyteorder("="))
        np.testing.assert_array_equal(rollmill.open(url)[0][name], native, strict=True)
        np.testing.assert_array_equal(rollmill.open(url)[1][name], native[:1], strict=True)


def test_extreme_values_keep_their_bits(url):
    floats = np.array([np.nan, -np.inf, -0.0, 5e-324])
    with rollmill.Writer(url) as writer:
        writer.add({"action": floats, "info/big": np.full(4, 2**64 - 1, np.uint64)}, seed=2**64 - 1)

    episode = rollmill.open(url)[0]
    assert episode["action"].tobytes() == floats.tobytes()
    assert episode["info/big"].tolist() == [episode.seed] * 4 == [2**64 - 1] * 4


def test_gaps_text_bytes_and_varying_shapes(url):
    infos = [{"n": 1, "note": "öffne\0die Tür"}, {"hits": [1, 2]}, {"n": 0.5, "hits": [3], "raw": b"\xff\0"}]
    with rollmill.Writer(url) as writer:
        writer.add({"action": [0, 1], "info": [{}, {}]})
        writer.add({"action": [0, 1], "info": infos})

    first, second = rollmill.open(url)
    assert first.keys() == ["action"]
    info = second["info"]
    assert info["n"].tolist() == [1.0, None, 0.5]
    assert info["note"].tolist() == ["öffne\0die Tür", None, None]
    assert info["raw"].tolist() == [None, None, b"\xff\0"]
    assert [row if row is None else row.tolist() for row in info["hits"]] == [None, [1, 2], [3]]


def test_a_partly_masked_row_keeps_its_mask(url):
    values = np.ma.masked_array([[1, 2], [3, 4], [5, 6]], [[0, 1], [1, 1], [0, 0]])
    with rollmill.Writer(url) as writer:
        writer.add({"info/x": values})

    assert rollmill.open(url)[0]["info/x"].tolist() == [[1, None], [None, None], [5, 6]]


def test_episodes_keep_their_own_dtypes_and_their_order(url):
    dtypes = ["float32", "int64", "float32", "float64", "int64"]
    with rollmill.Writer(url) as writer:
        for dtype in dtypes:
            writer.add({"reward": np.ones(2, dtype)})

    assert [episode["reward"].dtype for episode in rollmill.open(url)] == dtypes


def test_an_episode_may_have_no_steps(url):
    with rollmill.Writer(url) as writer:
        writer.add({"observation": np.ones((1, 20, 20, 3), "uint8"), "action": []})
        writer.add({"observation": np.ones((2, 20, 20, 3), "uint8"), "action": [[1.0, 2.0]]})

    empty = rollmill.open(url)[0]
    assert (empty.num_steps, len(empty["observation"]), len(empty["action"])) == (0, 1, 0)
    assert rollmill.verify(url)["ok"]


@pytest.mark.slow
def test_an_episode_larger_than_a_block_is_read_in_any_range(url):
    state = np.random.default_rng(0).normal(size=(30_000, 50))
    tensor = np.arange(3 * 700_000, dtype=np.int32).reshape(3, 700, 1000)
    with rollmill.Writer(url) as writer:
        writer.add({"observation/state": state, "action": state[:-1, 0]})
        writer.add({"info/tensor": tensor, "info/wide": tensor.reshape(3, -1)})

    long, wide = rollmill.open(url)
    np.testing.assert_array_equal(long.read("observation/state", 4000, -7), state[4000:-7])
    np.testing.assert_array_equal(long["action"], state[:-1, 0])
    np.testing.assert_array_equal(wide.read("info/wide", 1, 3), tensor.reshape(3, -1)[1:])
    np.testing.assert_array_equal(wide["info/tensor"], tensor)


def test_it_copies_what_it_is_given(url):
    values = np.zeros((3, 2))
    with rollmill.Writer(url) as writer:
        writer.add({"action": values})
        values += 1

    assert not rollmill.open(url)[0]["action"].any()


def test_a_known_key_is_skipped_even_after_a_delete(url):
    write_corpus(url, range(2))
    rollmill.delete(url, "seed = 0")

    with rollmill.Writer(url, name="demo") as writer:
        added = [writer.add(make_episode(9), key=key) for key in ("e0", "e1", "e2", "e2")]

    assert added == [False, False, True, False]
    assert ids(rollmill.open(url)) == ["demo/e1", "demo/e2"]


def test_large_metadata_leaves_the_index_and_small_metadata_stays(url):
    metadata = {"model": "<xml/>" * 5000, "robot": "panda", "pose": np.eye(2), "blob": b"\xff"}
    with rollmill.Writer(url) as writer:
        writer.add(make_episode(0), metadata=metadata)

    corpus = rollmill.open(url)
    small = {"robot": "panda", "pose": [[1, 0], [0, 1]], "blob": {"base64": "/w=="}}
    assert json.loads(corpus.episodes["metadata"][0].as_py()) == small
    assert corpus[0].metadata == {**small, "model": metadata["model"]}


def test_names_stay_text(url, tmp_path):
    names = ["../../up", "a b'c\"", "zarr.json", "CAM", "cam", "a.b", "x" * 300, "*[1]"]
    columns = {f"observation/{name}": np.full((2, 16, 16), n, "uint8") for n, name in enumerate(names)}
    columns |= {"info/a.b": np.ones(2), "info/a/b": np.zeros(2)}
    with rollmill.Writer(url, name="../it's @ home") as writer:
        writer.add(columns, key="../k/1")

    episode = rollmill.open(url)["../it's @ home/../k/1"]
    np.testing.assert_equal({name: episode[name] for name in episode}, columns)
    assert [path.name for path in tmp_path.iterdir()] == ["corpus"]
    assert len(list(Path(url).glob("shards/*/arrays.zarr/**/c.0.0.0"))) == len(names)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else [1]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"observation": np.ones(5), "action": np.ones(3)}, {}, "'observation' has 5 rows.*3 or 4"),
        ({"action": np.ones(3), "reward": np.ones(4)}, {}, "'reward' has 4 rows"),
        ({"action": np.ones((3, 5))}, {}, r"'action' has rows of shape \[5\].*\[2\]"),
        ({"info": [1], "info/a": [1]}, {}, "both a column and the group"),
        ({"_step": [1]}, {}, "cannot name a column"),
        ({"info/a": [object()]}, {}, "holds a object"),
        ({"info/a": [1, "two"]}, {}, "mixes numbers"),
        ({"info/a": ["\udc80"]}, {}, "Unicode"),
        ({"info/a": 3}, {}, "one int"),
        (nested(100), {}, "nested more than 32"),
        ({}, {}, "dict of columns"),
        ({"reward": [1]}, {"seed": -1}, "seed must be"),
        ({"reward": [1]}, {"instruction": 3}, "instruction must be text"),
        ({"reward": [1]}, {"metadata": "note"}, "must be a dict"),
        ({"reward": [1]}, {"success": [False]}, "one value for `success`"),
        ({"reward": [1]}, {"key": ""}, "key must be"),
        ({"reward": [1]}, {"metadata": {"f": print}}, "JSON cannot"),
        ({"reward": [1]}, {"metadata": nested(100)}, "nested more than 32"),
    ],
)
def test_a_bad_episode_is_refused_and_the_writer_goes_on(url, columns, options, message):
    with rollmill.Writer(url) as writer:
        writer.add(make_episode(0))
        with pytest.raises(EpisodeError, match=message):
            writer.add(columns, **options)
        writer.add(make_episode(1))

    assert [episode.total_reward for episode in rollmill.open(url)] == [0, 5]
    assert rollmill.verify(url)["ok"]


def test_a_later_writer_is_held_to_the_shapes_of_the_dataset(url):
    write_corpus(url)
    with rollmill.Writer(url, name="demo") as writer, pytest.raises(EpisodeError, match="shape"):
        writer.add({"action": np.ones((2, 9))})


@pytest.mark.parametrize(
    ("options", "bad", "message"),
    [
        ({"schema": {"action": ("float64", (2,)), "terminated": bool}}, {"action": np.ones((1, 2), "f4")}, "float32"),
        ({"schema": {"action": np.ones(2), "terminated": "bool"}}, {"reward": [1]}, "'reward' to be absent"),
        ({"allow_nan": False}, {"action": [[1, np.nan]]}, "'action' is NaN in row 0"),
        ({"require_end": True}, {"terminated": [False]}, "end flag"),
    ],
)
def test_checks_on_request(url, options, bad, message):
    good = {"action": np.ones((1, 2)), "terminated": [True]}
    with rollmill.Writer(url, **options) as writer:
        writer.add(good)
        with pytest.raises(EpisodeError, match=message):
            writer.add(good | bad)
    with rollmill.Writer(url, name="unchecked") as writer:
        writer.add(good | bad)

    assert len(rollmill.open(url)) == 2


def test_shard_size_and_row_group_size(url):
    corpus = write_corpus(url, range(12), steps=99, shard_size="10kB", row_group_size=64)

    files = [pq.read_metadata(path) for path in Path(url).glob("shards/*/steps.parquet")]
    assert len(files) == rollmill.info(url)["shards"] == 3
    assert max(file.row_group(n).num_rows for file in files for n in range(file.num_row_groups)) == 64
    np.testing.assert_array_equal(corpus[5]["action"], make_episode(5, 99)["action"])


def test_an_idle_writer_commits_on_its_interval(url):
    with rollmill.Writer(url, commit_interval=0.05) as writer:
        writer.add(make_episode(0))
        assert wait_until(lambda: committed(url)) == 1


def test_nothing_shows_before_a_commit_and_a_closed_writer_refuses(url):
    writer = rollmill.Writer(url)
    writer.add(make_episode(0))
    assert committed(url) == 0
    writer.flush()
    assert committed(url) == 1
    writer.close()
    with pytest.raises(UsageError, match="closed"):
        writer.add(make_episode(1))


def test_jpeg_keeps_colours_and_leaves_depth_and_masks_exact(url):
    red = np.zeros((2, 32, 32, 3), np.uint8) + np.array([250, 0, 0], np.uint8)
    noise = np.random.default_rng(0).integers(0, 255, (2, 32, 32, 1))
    columns = {"rgb": red, "grey": red[..., 0], "depth": noise.astype("uint16"), "hand_mask": noise.astype("uint8")}
    with rollmill.Writer(url, images="jpeg") as writer:
        writer.add({"observation": columns})

    stored = rollmill.open(url)[0]["observation"]
    codecs = {column["name"].split("/")[1]: column["codec"] for column in rollmill.info(url)["datasets"][0]["columns"]}
    assert codecs == {"rgb": "jpeg:90", "grey": "jpeg:90", "depth": "zstd:3", "hand_mask": "zstd:3"}
    for name, values in columns.items():
        assert_close(stored[name], values, atol=2 if "jpeg" in codecs[name] else 0)


@pytest.mark.parametrize("options", [{"images": "webp"}, {"images": "jpeg:0"}, {"shard_size": "big"}, {"name": ""}])
def test_wrong_options_leave_no_corpus(url, options):
    with pytest.raises(UsageError):
        rollmill.Writer(url, **options)
    assert not Path(url).exists()


def test_a_folder_that_holds_other_files_is_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(CorpusError, match=r"thesis\.tex"):
        rollmill.Writer(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_disk_without_hard_links_is_named_as_the_fault(url, monkeypatch):
    monkeypatch.setattr("os.link", mock.Mock(side_effect=PermissionError(errno.EPERM, "Operation not permitted")))
    with pytest.raises(rollmill.errors.StorageError, match="no hard links"):
        rollmill.Writer(url)


def test_episodes_that_an_interrupt_took_are_named_and_can_be_added_again(url, monkeypatch):
    with rollmill.Writer(url, name="demo") as writer:
        writer.add(make_episode(0), key="e0")
        with monkeypatch.context() as patch:
            patch.setattr("pyarrow.parquet.ParquetWriter", mock.Mock(side_effect=KeyboardInterrupt))
            with pytest.raises(KeyboardInterrupt):
                writer.flush()
        writer.add(make_episode(1), key="e1")

        with pytest.raises(rollmill.errors.StorageError, match="1 episode, from 'e0' on, must be added again"):
            writer.flush()
        assert writer.add(make_episode(0), key="e0")

    assert ids(rollmill.open(url)) == ["demo/e1", "demo/e0"]


FILL_THE_DISK = """
import sys, numpy as np, rollmill
writer = rollmill.Writer(sys.argv[1], name="demo")
try:
    for n in range(50):
        writer.add({"info/noise": np.random.default_rng(n).integers(0, 255, (4, 128, 128, 3), "uint8")}, key=n)
except rollmill.errors.StorageError as error:
    print(error)
writer.add({"reward": [7.0]}, key="at exit")
"""


@pytest.mark.slow
def test_a_full_disk_says_what_was_lost_and_leaves_the_corpus_valid(url):
    write_corpus(url, range(2))

    result = subprocess.run(
        [sys.executable, "-c", FILL_THE_DISK, url],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)),
        capture_output=True,
        text=True,
        check=True,
    )

    assert "no space left" in result.stdout
    assert "from '0' on, must be added again" in result.stdout
    assert ids(rollmill.open(url)) == ["demo/e0", "demo/e1", "demo/at exit"]
    assert rollmill.verify(url)["ok"]
    assert len(list(Path(url, "shards").iterdir())) == 2


@pytest.mark.slow
def test_failed_uploads_leave_no_copies_and_a_damaged_shard_is_not_uploaded(bucket, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(failures, "PATIENCE_SECONDS", 0)
    with rollmill.Writer(bucket, name="demo") as writer:
        writer.add(make_episode(0), key="e0")
        proxy.fail("503", "PUT", "/steps.parquet", times=3)
        for _ in range(3):
            with pytest.raises(rollmill.errors.StorageError, match="kept for the next flush"):
                writer.flush()
        (waiting,) = tmp_path.rglob("steps.parquet")
        waiting.write_bytes(waiting.read_bytes()[::-1])

        with pytest.raises(rollmill.errors.StorageError, match=r"is damaged.*from 'e0' on, must be added again"):
            writer.flush()
        assert writer.add(make_episode(0), key="e0")

    assert ids(rollmill.open(bucket)) == ["demo/e0"]
    assert len(proxy.fs.find(f"{bucket}/shards")) == 2
