import json
import pickle
import time
from pathlib import Path

import numpy as np
import pytest
from support.clocks import DAY, age
from support.commands import invoke, invoke_json
from support.episodes import ids, make_episode, write_corpus

import rollmill
from rollmill.errors import ConflictError, CorpusError, ExpiredError, FormatVersionError, NotFoundError, UsageError


def collect_now(url, **options):
    return rollmill.gc(url, older_than=0, force=True, **options)


def files(url):
    return {path for path in Path(url).rglob("*") if path.is_file()}


def is_whole(url):
    return rollmill.verify(url, workers=0, progress=False)["ok"]


def with_garbage(url):
    """Versions 1 and 2 add a shard each, and version 3 deletes the first."""
    write_corpus(url, [0, 1], picture=16)
    write_corpus(url, [2, 3], picture=16)
    rollmill.delete(url, "seed < 2")


@pytest.mark.slow
def test_a_tag_names_a_snapshot_and_the_log_shows_it(url):
    with_garbage(url)
    rollmill.tag(f"{url}@2", "full")
    tagged = rollmill.tag(url, "v1.0")

    assert rollmill.tag(url, "v1.0") == tagged
    assert (len(rollmill.open(f"{url}@full")), rollmill.open(url, "v1.0").version) == (4, 4)
    assert {c["version"]: c["tags"] for c in rollmill.log(url)["commits"] if c["tags"]} == {2: ["full"], 4: ["v1.0"]}
    with pytest.raises(ConflictError, match="--overwrite"):
        rollmill.tag(url, "full")
    assert rollmill.tag(url, "full", version=1, overwrite=True)["tagged"] == 1
    rollmill.tag(url, "full", delete=True)
    with pytest.raises(NotFoundError, match=r"v1\.0"):
        rollmill.open(f"{url}@full")


@pytest.mark.parametrize("name", ["", "12", "a/b", "a@b", "a b", "x" * 101, "a\n"])
def test_a_tag_that_could_not_be_addressed_is_refused(url, name):
    with pytest.raises(UsageError):
        rollmill.tag(url, name)


def test_rollback_restores_the_index_but_not_tags_and_can_be_undone(url):
    before = write_corpus(url)
    with rollmill.edit(url) as edit:
        edit.set_capacity(episodes=1)
    rollmill.tag(url, "small")

    assert rollmill.rollback(url, 1)["version"] == 4

    assert rollmill.open(url).episodes.equals(before.episodes)
    assert len(write_corpus(url, [9])) == 5
    rollmill.rollback(url, "small")
    assert ids(rollmill.open(url)) == ["demo/e3"]


@pytest.mark.slow
def test_gc_removes_exactly_what_no_kept_version_needs(any_url):
    with_garbage(any_url)
    expected = collect_now(any_url, dry_run=True)
    assert len(rollmill.open(any_url, 1)[0]["action"]) == 5

    report = collect_now(any_url)

    assert report["removed_files"] == expected["removed_files"] > 6
    assert is_whole(any_url)
    assert [commit["expired"] for commit in rollmill.log(any_url)["commits"]] == [False, False, True, True, True]
    again = collect_now(any_url)
    assert (again["removed_files"], again["version"]) == (0, report["version"])
    for use in (rollmill.open, rollmill.rollback, lambda url, version: rollmill.tag(url, "late", version=version)):
        with pytest.raises(ExpiredError, match="Version 2"):
            use(any_url, 2)


def test_grace_counts_from_when_a_file_stopped_being_referenced(url):
    write_corpus(url, [0])
    age(url, 30)
    rollmill.delete(url, "true")
    age(url, 6)
    assert rollmill.gc(url)["removed_files"] == 0
    assert len(rollmill.open(url, 1)[0]["action"]) == 5

    age(url, 2)
    rollmill.gc(url)

    assert list(Path(url, "shards").iterdir()) == []
    assert len(list(Path(url, "manifest").iterdir())) == 4


@pytest.mark.slow
def test_gc_goes_by_the_stores_clock_not_its_own(any_url, monkeypatch):
    with_garbage(any_url)
    now = time.time
    monkeypatch.setattr("time.time", lambda: now() + 30 * DAY)
    assert rollmill.gc(any_url)["removed_files"] == 0


@pytest.mark.slow
def test_tags_pin_and_untagging_starts_the_grace(url):
    with_garbage(url)
    rollmill.tag(f"{url}@1", "kept")
    write_corpus(url, [4])
    age(url, 30)
    rollmill.tag(url, "kept", delete=True)

    assert rollmill.gc(url)["removed_files"]
    assert is_whole(f"{url}@1")
    age(url, 8)
    rollmill.gc(url)
    with pytest.raises(ExpiredError):
        rollmill.open(url, 1)
    assert len(list(Path(url, "shards").iterdir())) == 2


@pytest.mark.slow
def test_a_short_grace_needs_force(url):
    with_garbage(url)
    before = files(url)
    assert "--force" in invoke("gc", url, "--older-than", "59m", status=2).stderr
    assert files(url) == before


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("fault", ["garbled", "missing", "too new"])
def test_gc_deletes_nothing_if_a_manifest_is_unreadable_or_too_new(url, version, fault):
    with_garbage(url)
    write_corpus(url, [4])
    path = Path(url, f"manifest/{version:010d}.json")
    if fault == "missing":
        path.unlink()
    else:
        path.write_text(
            "{" if fault == "garbled" else json.dumps(json.loads(path.read_text()) | {"format_version": 99})
        )
    before = files(url)

    with pytest.raises(FormatVersionError if fault == "too new" else CorpusError, match="Nothing was deleted"):
        collect_now(url)
    assert files(url) == before


def test_gc_deletes_nothing_if_a_shard_list_is_damaged(url):
    with_garbage(url)
    max(Path(url, "index/shards").iterdir()).write_bytes(b"junk")
    before = files(url)
    with pytest.raises(CorpusError, match="Nothing was deleted"):
        collect_now(url)
    assert files(url) == before


def test_gc_collects_what_a_kill_left_half_written(url):
    write_corpus(url, [0])
    left = [folder / ".0123456789abcdef.tmp" for folder in (Path(url, "manifest"), Path(url, "shards", "0" * 28))]
    for path in left:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    age(url, 8)

    report = rollmill.gc(url)

    assert (report["removed_files"], report["foreign_files"]) == (2, 0)
    assert not files(url) & set(left)


def test_gc_never_deletes_a_file_that_is_not_ours(url, tmp_path):
    with_garbage(url)
    dead = min(Path(url, "shards").iterdir())
    names = ["README.md", "index/notes.json", "manifest/old.json", "shards/mine/steps.parquet", dead / "notes.txt"]
    foreign = [Path(url, name) for name in names] + [tmp_path / "elsewhere/steps.parquet"]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    Path(url, "shards", "0" * 28).symlink_to(tmp_path / "elsewhere")

    report = collect_now(url)

    assert [path.read_text() for path in foreign] == ["mine"] * 6
    assert [path.name for path in files(dead)] == ["notes.txt"]
    assert "index/notes.json" in report["foreign"]


@pytest.mark.parametrize("images", ["lossless", "video"])
def test_a_reader_whose_snapshot_expires_in_mid_read_is_told_so(any_url, images):
    write_corpus(any_url, [0], picture=32, images=images)
    reader, unread = rollmill.open(any_url), pickle.dumps(rollmill.open(any_url))
    episode = reader[0]
    episode.read("observation/image", 0, 1)
    rollmill.delete(any_url, "true")
    collect_now(any_url)

    for read in (lambda: episode.read("observation/image", 4), lambda: pickle.loads(unread)[0]):
        with pytest.raises(ExpiredError, match=r"Version 1 .* has expired"):
            read()


@pytest.mark.slow
def test_pages_of_a_large_index_are_kept_while_needed_and_then_collected(url, monkeypatch):
    monkeypatch.setattr("rollmill.operators.corpus.index.sorted_table.MAX_PART_BYTES", 300)
    write_corpus(url, range(40))
    rollmill.tag(url, "all")
    rollmill.delete(url, "seed % 2 = 0")
    collect_now(url)
    assert [len(list(rollmill.open(url, version))) for version in ("all", None)] == [40, 20]
    pages = len(files(f"{url}/index/pages"))

    rollmill.tag(url, "all", delete=True)
    collect_now(url)

    assert 0 < len(files(f"{url}/index/pages")) < pages
    assert is_whole(url)
    assert rollmill.log(url)["commits"][-2]["episodes"] == 40


@pytest.mark.slow
def test_repair_drops_damaged_episodes_and_the_next_convert_restores_them(url, tmp_path):
    source = tmp_path / "source"
    write_corpus(source, picture=16)
    rollmill.convert(source, url, task_size=1, workers=0, progress=False)
    damaged = sorted(Path(url).glob("shards/*/steps.parquet"))[1]
    damaged.write_bytes(damaged.read_bytes()[:-1])

    assert "Dropped 1 episode" in invoke("verify", url, "--repair").stdout

    assert is_whole(url)
    assert rollmill.convert(source, url, workers=0, progress=False)["converted"] == 1
    assert rollmill.diff(source, url, workers=0, progress=False)["equal"]
    assert rollmill.verify(url, repair=True, workers=0, progress=False)["repaired"] is None


def test_repair_lets_the_next_collect_restore_the_same_episodes(url):
    def collect():
        rollmill.collect("CartPole-v1", url, episodes=3, seed=1, workers=0, progress=False)
        return rollmill.open(url).steps.read("observation", ...)

    before = collect()
    next(Path(url).glob("shards/*/episodes.parquet")).unlink()
    assert rollmill.verify(url, repair=True, workers=0, progress=False)["repaired"]["lost"]
    np.testing.assert_array_equal(collect(), before)


def test_a_writer_that_idled_through_gc_goes_on(url):
    write_corpus(url, [0])
    with rollmill.Writer(url, name="demo") as writer:
        writer.add(make_episode(1))  # It has no file yet, and no part of the index has been read.
        write_corpus(url, [2])
        write_corpus(url, [3])
        assert collect_now(url)["removed_files"]
        assert not writer.add(make_episode(0), key="e0")
    assert len(rollmill.open(url)) == 4


@pytest.mark.slow
def test_the_commands_tag_roll_back_and_collect(url):
    with_garbage(url)
    invoke("tag", f"{url}@2", "full")
    assert invoke_json("rollback", url, "full")["episodes"] == 4
    assert "Expired 4 versions" in invoke("gc", url, "--older-than", "0s", "--force").stdout
