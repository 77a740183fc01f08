"""What every kind of store promises, on its real client and a server on loopback."""

import os
import pickle
import time

import pytest
from support.clocks import age
from support.stores import BUCKETS, HOMES, KINDS, REMOTE, place_in

from rollmill.operators.errors import MissingFileError, StorageError
from rollmill.operators.storage import Location, clock, failures
from rollmill.operators.storage.location import in_parallel
from rollmill.operators.storage.stores import azure, bucket, gcs, s3

pytestmark = pytest.mark.slow

ODD = "a b+c%41#d?e[1]é@2.txt"
FILES = {"top/a.txt": b"0123456789", "top/a1": b"1", f"top/{ODD}": b"odd", "top/empty": b"", "top/in/ner/b": b"bb"}


def on(kinds):
    return pytest.mark.parametrize("place", kinds, indirect=True)


@pytest.fixture
def place(request, monkeypatch):
    monkeypatch.setattr(failures, "pauses", lambda: iter(lambda: 0.001, None))
    with place_in(request.param, request) as place:
        place.fill(FILES)
        yield place


@on(KINDS)
def test_reads_give_exactly_the_bytes_that_are_there(place):
    top = pickle.loads(pickle.dumps(place.root / "top"))
    file = top / "a.txt"
    spans = [(0, None), (3, None), (2, 5), (8, 99), (10, 20), (10, None), (50, 60), (4, 4)]
    assert [file.read(*span) for span in spans] == [FILES["top/a.txt"][slice(*span)] for span in spans]
    assert [bytes(part) for part in file.read_ranges([(7, 9), (0, 2)])] == [b"78", b"01"]
    assert (top / "empty").read() == (top / "empty").read(0, 1024) == b""
    assert (top / ODD).read() == b"odd"
    with pytest.raises(MissingFileError, match="no such file"):
        (top / "a").read()


@on(KINDS)
def test_looks_and_listings_agree(place):
    top = place.root / "top"
    assert [(child.name, child.is_folder) for child in top.children()] == [
        (ODD, False), ("a.txt", False), ("a1", False), ("empty", False), ("in", True),
    ]  # fmt: skip
    listed = list(top.files())
    assert {f"top/{file.name}": file.size for file in listed} == {name: len(data) for name, data in FILES.items()}
    assert [file.version for file in listed] == [(top / file.name).info().version for file in listed]
    assert (top / ODD).info().name == ODD
    assert (top / "in").info().is_folder
    assert (top / "a").info() is None
    assert (top / "absent").children() == list((top / "absent").files()) == (top / "a.txt").children() == []


@on(KINDS)
def test_a_version_changes_with_the_content(place, tmp_path):
    age(tmp_path, 1)  # A version that is a date moves in whole seconds on the web, and in the clock's ticks on a disk.
    before = (place.root / "top/a.txt").info().version
    place.fill({"top/a.txt": b"9876543210"})
    assert (place.root / "top/a.txt").info().version != before
    assert (place.root / "top/a.txt").read(0, 2) == b"98"


@on([*HOMES, "hub"])
def test_a_pattern_matches_files_and_folders(place):
    def names(pattern):
        return sorted(match.relative_to(place.root) for match in (place.root / pattern).glob())

    assert names("t?p/a[0-9]") == ["top/a1"]
    assert names("*/i*") == ["top/in"]
    assert names("**/b") == ["top/in/ner/b"]
    assert names("top/z*") == []


@on(REMOTE)
@pytest.mark.parametrize("fault", ["503", "429", "reset", "cut"])
def test_reading_rides_out_faults(place, fault):
    top = place.root / "top"
    top.info()
    place.proxy.fail(fault, "GET", "", times=2)
    assert (top / "a.txt").read(1, 9) == b"12345678"
    place.proxy.fail(fault, "GET", "", times=2)
    assert [file.name for file in (top / "in").files()] == ["ner/b"]
    assert place.proxy.faults_fired >= 2


@on(REMOTE)
def test_a_store_that_stays_down_is_an_error_and_no_missing_file(place, monkeypatch):
    monkeypatch.setattr(failures, "PATIENCE_SECONDS", 0)
    place.proxy.fault = lambda request: "503"
    file = place.root / "top/a.txt"
    for request in (file.read, file.info, file.parent.children):
        with pytest.raises(StorageError, match="did not answer") as caught:
            request()
        assert failures.is_passing(caught.value)
    assert len(place.proxy.requests) < 20  # The client does not try again by itself.


@on(HOMES)
def test_one_creator_wins(place):
    for number in range(3):
        file = place.root / f"race/{number}"
        won = in_parallel(lambda rival, file=file: file.create(b"%d" % rival), range(8))
        assert won.count(True) == 1
        assert file.read() == b"%d" % won.index(True)


@on(BUCKETS)
@pytest.mark.parametrize("fault", ["503", "reset", "lose"])
def test_writing_rides_out_faults(place, fault):
    turns = iter([fault, None] * 4)
    place.proxy.fault = lambda request: next(turns, None) if request.method in ("PUT", "POST", "DELETE") else None
    first, second, third = (place.root / name for name in ("first", "second", "third"))
    assert first.create(b"ours") == (fault != "lose")
    second.write(b"data")
    second.move(third)
    assert (first.read(), second.exists(), third.read()) == (b"ours", False, b"data")
    assert place.proxy.faults_fired >= 4


@on(HOMES)
def test_copies_and_removals_take_names_literally(place):
    top = place.root / "top"
    (top / ODD).copy(top / "a[1]")
    assert (top / "a[1]").read() == b"odd"
    for name in ("a[1]", ODD, "absent"):
        (top / name).remove()
    (top / "in").remove_tree()
    assert [file.name for file in top.files()] == ["a.txt", "a1", "empty"]


def send_parts_through(proxy, monkeypatch):
    """The emulator of GCS gives its own address for them."""
    from gcsfs.core import initiate_upload

    async def initiate(*arguments):
        return (await initiate_upload(*arguments)).replace(f":{proxy.upstream.port}/", f":{proxy.port}/")

    monkeypatch.setattr("gcsfs.core.initiate_upload", initiate)


@on(HOMES)
def test_a_large_upload_is_whole_and_only_a_failed_part_is_sent_again(place, tmp_path, monkeypatch):
    part = 5 * 2**20
    for module, name in ((s3, "_PART_BYTES"), (gcs, "_PART_BYTES"), (azure, "_BLOCK_BYTES")):
        monkeypatch.setattr(module, name, part)
    data = os.urandom(2 * part + 5)
    (tmp_path / "large").write_bytes(data)
    if place.url.startswith("gs:"):
        send_parts_through(place.proxy, monkeypatch)
    if place.proxy:
        turns = iter([None, "503"])
        place.proxy.fault = lambda request: next(turns, None) if request.uploaded == part else None
    (place.root / "large").upload(tmp_path / "large")
    assert (place.root / "large").read() == data
    if place.proxy:
        assert sum(request.uploaded == part for request in place.proxy.requests) == 3


@on(BUCKETS)
def test_a_listing_is_flat_and_can_start_at_a_name(place, monkeypatch):
    place.proxy.requests.clear()
    assert len(list(place.root.files())) == len(FILES)
    assert abs(clock.present(place.root) - time.time()) < 30
    assert len(place.proxy.requests) == 1

    monkeypatch.setattr(bucket, "PAGE_NAMES", 2)
    top = place.root / "top"
    assert [file.name for file in top.files_after("", 2)] == [ODD, "a.txt"]
    assert [file.name for file in top.files_after("a.txt", 2)] == ["a1", "empty"]
    assert [file.name for file in top.files_after("empty", 1)] == ["in/ner/b"]
    assert top.files_after("z", 1) == []


@on(BUCKETS)
def test_a_missing_bucket_is_named(place):
    folder = Location.parse(f"{place.url}-absent/folder")
    for request in (folder.children, lambda: (folder / "file").create(b"1")):
        with pytest.raises(StorageError, match="bucket does not exist"):
            request()


@on(["hub", "http"])
def test_a_store_without_conditional_writes_is_no_home(place):
    with pytest.raises(StorageError, match=r"Cannot write a corpus at .* Use a disk"):
        (place.root / "new").create(b"1")
    with pytest.raises(StorageError, match="takes no single files"):
        (place.root / "new").write(b"1")
