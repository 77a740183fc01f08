"""A job dies before each of its changes to the store in turn."""

import contextlib
import itertools
import shutil
import threading

import numpy as np
import pytest
import zarr
from support import cli
from support.zarr_stores import BUFFER, assert_holds_buffer, files_of, write_buffer

import rollmill
from rollmill.errors import SourceError
from rollmill.operators.rechunk import pieces
from rollmill.operators.storage import Location
from rollmill.operators.storage.location import in_parallel

OPTIONS = {"chunks": "data/img=4", "compression": "data/img=zstd:1", "workers": 0, "progress": False}
LOCKED = "rollmill-rechunk-is-unfinished"


class Killed(BaseException):
    pass


@contextlib.contextmanager
def dying_at(is_fatal):
    """Once dead, the job changes nothing more, so no clean-up can help it."""
    changes, lock, dead = itertools.count(), threading.Lock(), []

    def mortal(action, change):
        def call(file, *arguments, **options):
            with lock:
                if dead or is_fatal(next(changes), action):
                    dead.append(True)
                    raise Killed
            return change(file, *arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for action in ("write", "upload", "copy", "move", "remove"):
            patch.setattr(Location, action, mortal(action, getattr(Location, action)))
        yield dead


def contents(place):
    names = [file.name for file in place.files()]
    return dict(zip(names, in_parallel(lambda name: (place / name).read(), names), strict=True))


def reads_right_or_fails(files):
    """Whether every way of opening the array worked."""
    store = zarr.storage.MemoryStore({key: zarr.core.buffer.cpu.Buffer.from_bytes(data) for key, data in files.items()})
    failures = []
    for open_array in (
        lambda: zarr.open_array(store, path="data/img"),
        lambda: zarr.open_consolidated(store)["data/img"],
    ):
        try:
            array = open_array()
        except (ValueError, KeyError) as error:
            failures.append(str(error))
        else:
            np.testing.assert_array_equal(array[...], BUFFER["data/img"])
    assert all(LOCKED in failure for failure in failures)
    return not failures


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 400)


@pytest.mark.slow
@pytest.mark.parametrize(("format", "on_s3"), [(2, False), (3, False), (2, True)])
def test_a_kill_at_any_step_in_place_loses_nothing_and_the_same_command_finishes(tmp_path, request, format, on_s3):
    write_buffer(tmp_path / "original", format)
    for other in ("meta", "data/action"):
        shutil.rmtree(tmp_path / "original" / other)
    original = files_of(tmp_path / "original")
    rollmill.rechunk(tmp_path / "original", **OPTIONS)
    assert zarr.open_consolidated(tmp_path / "original")["data/img"].chunks[0] == 4
    root, readable = Location.parse(request.getfixturevalue("bucket") if on_s3 else tmp_path), []
    for step in itertools.count():
        store = root / f"store{step}"
        in_parallel(lambda key, store=store: (store / key).write(original[key]), original)
        with dying_at(lambda number, _, step=step: number == step) as dead:
            rollmill.rechunk(store.url, **OPTIONS)
        readable.append(reads_right_or_fails(contents(store)))
        if not on_s3:
            with dying_at(lambda number, _, step=step: number == step % 4):  # The recovery dies too.
                rollmill.rechunk(store.url, **OPTIONS)
            reads_right_or_fails(contents(store))
        assert rollmill.rechunk(store.url, **OPTIONS)["status"] == "done"
        assert contents(store) == files_of(tmp_path / "original")
        if not dead:
            break
    assert [is_readable for is_readable, _ in itertools.groupby(readable)] == [True, False, True]
    assert not list(tmp_path.rglob(".rollmill*"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["copy", "copy.zip"])
def test_a_kill_at_any_step_of_a_copy_leaves_no_array_with_holes(tmp_path, name):
    source = write_buffer(tmp_path / "source")
    for step in itertools.count(0, 1 if name == "copy" else 6):
        copy = tmp_path / str(step) / name
        with dying_at(lambda number, _, step=step: number == step) as dead:
            rollmill.rechunk(source, copy, **OPTIONS)
        if not dead:
            break
        if (copy / "data/img/.zarray").exists():
            np.testing.assert_array_equal(zarr.open_array(copy / "data/img")[...], BUFFER["data/img"])
        rollmill.rechunk(source, copy, **OPTIONS)
        assert_holds_buffer(copy if copy.is_dir() else zarr.storage.ZipStore(copy), 4, [True])
        assert not list(copy.parent.rglob("*.rollmill*"))
    assert step > 20


def test_finished_pieces_are_not_done_again_unless_the_array_changed(tmp_path, monkeypatch):
    store, boxes, run = write_buffer(tmp_path / "a"), [], pieces.ArrayPiece.run
    with dying_at(lambda number, _: number == 3):
        rollmill.rechunk(store, **OPTIONS)
    changed = shutil.copytree(store, tmp_path / "b")
    zarr.open_array(changed / "data/img")[0] = 99
    monkeypatch.setattr(pieces.ArrayPiece, "run", lambda piece: boxes.append(piece.box[0]) or run(piece))
    rollmill.rechunk(store, **OPTIONS)
    rollmill.rechunk(changed, **OPTIONS)
    assert boxes == [(8, 12), (0, 8), (8, 12)]
    assert zarr.open_group(changed)["data/img"][0].min() == 99


def test_an_interrupted_swap_is_finished_whatever_is_asked_next_and_never_guessed(tmp_path):
    store = write_buffer(tmp_path / "a")
    with dying_at(lambda _, action: action == "move"):
        rollmill.rechunk(store, **OPTIONS)
    with pytest.raises(SourceError, match="Run that again first"):
        rollmill.rechunk(store, tmp_path / "copy", **OPTIONS)
    tidied = shutil.copytree(store, tmp_path / "b", ignore=shutil.ignore_patterns(".rollmill*"))
    with pytest.raises(SourceError, match="unreadable rather than wrong"):
        rollmill.rechunk(tidied, **OPTIONS)
    assert rollmill.rechunk(store, chunks=2, workers=0)["recovered"] == ["data/img"]
    assert_holds_buffer(store, 2)


@pytest.mark.slow
def test_a_process_that_is_really_killed_is_finished_by_the_next(tmp_path):
    values = np.arange(1, 201)
    zarr.create_array(tmp_path, data=values, chunks=(50,), zarr_format=2)
    with cli.start("rechunk", tmp_path, "--chunks", "1", "--workers", "0") as process:
        cli.wait_until(lambda: process.poll() is not None or any(tmp_path.glob(".rollmill-rechunk/*/chunks")))
        process.kill()
    rollmill.rechunk(tmp_path, chunks=1, workers=0)
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], values)
    assert len(files_of(tmp_path)) == 202


@pytest.mark.parametrize("on_s3", [False, True])
@pytest.mark.slow
def test_an_overwritten_store_stays_until_its_replacement_is_whole(tmp_path, request, on_s3):
    source = write_buffer(tmp_path / "source")
    rollmill.rechunk(source, tmp_path / "new", **OPTIONS)
    old, new = files_of(write_buffer(tmp_path / "old")), files_of(tmp_path / "new")
    root, states = Location.parse(request.getfixturevalue("bucket") if on_s3 else tmp_path), []
    for step in itertools.count(0, 23 if on_s3 else 5):
        store = root / f"store{step}"
        in_parallel(lambda key, store=store: (store / key).write(old[key]), old)
        with dying_at(lambda number, _, step=step: number == step) as dead:
            rollmill.rechunk(source, store.url, overwrite=True, **OPTIONS)
        left = contents(store)
        shown = {key: data for key, data in left.items() if not key.startswith(".rollmill")}
        if shown not in (old, new):
            assert all(left.get(f".rollmill-rechunk/new/{key}") == data for key, data in new.items())
        states.append("old" if shown == old else "new" if shown == new else "landing")
        rollmill.rechunk(source, store.url, overwrite=True, **OPTIONS)
        assert contents(store) == new
        if not dead:
            break
    assert [state for state, _ in itertools.groupby(states)] == ["old", "landing", "new"]
