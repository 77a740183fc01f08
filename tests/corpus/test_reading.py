import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr
from support.episodes import ids, make_episode, write_corpus

import rollmill
from rollmill.errors import CorpusError, FormatVersionError, NotFoundError, UsageError


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    url = tmp_path_factory.mktemp("reading") / "corpus"
    write_corpus(url, range(3), name="a")
    write_corpus(url, range(3, 5), name="b")
    return write_corpus(url, [5], name="a")


def test_episodes_go_by_dataset_then_arrival(corpus):
    assert ids(corpus) == [episode.id for episode in corpus] == ["a/e0", "a/e1", "a/e2", "a/e5", "b/e3", "b/e4"]
    assert corpus.episodes.column_names == (
        "id dataset num_steps seed instruction total_reward success complete splits added_at metadata".split()  # noqa: SIM905
    )


def test_views_are_corpora(corpus):
    assert ids(corpus[1:5][::-2]) == ["b/e3", "a/e2"]
    assert ids(corpus[[4, -1, 0]]) == ids(corpus[["b/e3", "b/e4", "a/e0"]]) == ["b/e3", "b/e4", "a/e0"]
    assert ids(corpus[np.arange(6) % 3 == 0]) == ["a/e0", "a/e5"]
    assert ids(corpus.select("total_reward > 12").select("dataset = 'b'")[1:]) == ["b/e4"]
    assert list(corpus.select("dataset = 'b'").datasets) == ["b"]
    assert ids(corpus[[]]) == ids(corpus.select("success")) == []
    assert corpus[np.int64(-1)].id == "b/e4"
    assert "a/e0" in corpus
    assert "a/e0" not in corpus[1:]


def test_a_view_pickles(corpus):
    copy = pickle.loads(pickle.dumps(corpus.select("seed > 3")))
    np.testing.assert_array_equal(copy[0]["action"], make_episode(5)["action"])


def test_changing_what_was_read_changes_no_later_read(corpus):
    corpus[1]["reward"][:] = -1
    assert corpus[1]["reward"].tolist() == [1.0] * 5


def test_wrong_names_say_what_there_is(corpus):
    with pytest.raises(IndexError, match="there are 6"):
        corpus[6]
    with pytest.raises(KeyError, match="no episode 'a/e3'"):
        corpus["a/e3"]
    with pytest.raises(KeyError, match="Did you mean 'action'"):
        corpus[0]["actions"]
    with pytest.raises(UsageError, match="column's name"):
        corpus[0][1:3]
    with pytest.raises(UsageError, match=r"\.url"):
        rollmill.info(corpus)
    with pytest.raises(NotFoundError, match="versions are 0 to 3"):
        rollmill.open(corpus.url, version=4)
    with pytest.raises(NotFoundError, match="no corpus"):
        rollmill.open(corpus.url + "-not")


@pytest.mark.parametrize(
    "where",
    [
        "steps > 1",
        "",
        "true; SELECT 1",
        "id IN (SELECT * FROM read_text('pyproject.toml'))",
        "true, false",
        "5",
        "seed",
        ["a/e1"],
    ],
)
def test_a_condition_is_one_expression_over_the_index(corpus, where):
    with pytest.raises(UsageError, match="num_steps"):
        corpus.select(where)


@pytest.mark.slow
def test_a_snapshot_never_changes(url):
    before = write_corpus(url, range(3))
    rollmill.delete(url, "seed = 1")
    write_corpus(url, [7])

    assert ids(before) == ids(rollmill.open(f"{url}@1")) == ["demo/e0", "demo/e1", "demo/e2"]
    assert ids(rollmill.open(url)) == ["demo/e0", "demo/e2", "demo/e7"]
    with pytest.raises(UsageError, match="names a snapshot"):
        rollmill.Writer(f"{url}@1")


def test_a_copy_opens_under_any_name(url, tmp_path):
    write_corpus(url, picture=16)
    moved = shutil.move(url, tmp_path / "lab@home [1]")
    assert rollmill.verify(moved)["ok"]
    assert len(rollmill.open(f"{moved}@0")) == 0


def test_a_newer_format_is_refused_by_name(url):
    write_corpus(url)
    newest = Path(url, "manifest/0000000001.json")
    newest.write_text(json.dumps(json.loads(newest.read_text()) | {"format_version": 7}))

    for use in (rollmill.open, rollmill.Writer):
        with pytest.raises(FormatVersionError, match=r"format version 7.*up to version 2"):
            use(url)


def read_everything(url):
    corpus = rollmill.open(url)
    return corpus.datasets["demo"].metadata, [[episode[name] for name in episode] for episode in corpus]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


DAMAGE = {"removed": Path.unlink, "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]), "flipped": flip_a_bit}
FILES = ["index/episodes/*", "index/shards/*", "shards/*/episodes.parquet", "shards/*/steps.parquet", "**/c.0.0.0.0"]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", FILES)
def test_a_damaged_file_is_named_and_never_read(url, pattern, damage):
    write_corpus(url, picture=32, images="jpeg")
    (path,) = Path(url).glob(pattern)
    DAMAGE[damage](path)

    with pytest.raises(CorpusError) as caught:
        read_everything(url)
    assert str(path) in str(caught.value)
    assert [problem["file"] for problem in rollmill.verify(url)["problems"]] == [str(path.relative_to(url))]


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["shards/*/steps.parquet", "shards/*/arrays.zarr/*/*/c.*"])
def test_random_damage_to_a_shard_never_gives_wrong_values(url, pattern):
    rng = np.random.default_rng(0)
    columns = {"action": rng.normal(size=(3000, 50)), "observation/image": rng.integers(0, 9, (3000, 16, 16), "uint8")}
    with rollmill.Writer(url, row_group_size=500) as writer:
        writer.add(columns)
    (path,) = Path(url).glob(pattern)
    whole, refused = path.read_bytes(), 0

    for place in [*rng.integers(0, len(whole), 12), *(len(whole) - rng.integers(1, 3000, 12)), *range(0, 60, 5)]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << int(rng.integers(8))]) + whole[place + 1 :])
        try:
            episode = rollmill.open(url)[0]
            np.testing.assert_equal({name: episode[name] for name in columns}, columns)
        except CorpusError as error:
            refused += str(path) in str(error)
    assert refused >= 20


def test_a_damaged_or_lost_snapshot_is_noticed(url):
    for number in range(4):
        write_corpus(url, [number])
    Path(url, "manifest/0000000002.json").unlink()
    assert rollmill.open(url).version == 4
    assert [problem["file"] for problem in rollmill.verify(url)["problems"]] == ["manifest/0000000002.json"]

    newest = Path(url, "manifest/0000000004.json")
    newest.write_text(newest.read_text().replace('"episodes":4', '"episodes":3'))
    with pytest.raises(CorpusError, match=r"0000000004\.json is damaged"):
        rollmill.open(url)


@pytest.mark.slow
@pytest.mark.parametrize("images", ["lossless", "jpeg", "jpeg2000"])
def test_stock_zarr_reads_what_we_read(url, images):
    rng = np.random.default_rng(0)
    columns = {
        "colour": make_episode(1, 2, picture=40)["observation"]["image"],
        "grey": rng.integers(0, 255, (3, 20, 24), "uint8"),
        "one_channel": rng.integers(0, 255, (3, 20, 24, 1), "uint8"),
        "flags": rng.random((3, 5000)) < 0.5,
        "split": rng.normal(size=(3, 7, 50_000)),
    }
    with rollmill.Writer(url, images=images) as writer:
        writer.add({"observation": columns})

    (root,) = Path(url).glob("shards/*/arrays.zarr")
    for name, ours in rollmill.open(url)[0]["observation"].items():
        np.testing.assert_array_equal(zarr.open_group(root, mode="r")[f"observation/{name}"][:3], ours, strict=True)
