import contextlib
import shutil
import zipfile

import numpy as np
import pytest
import zarr
from support import cli
from support.episodes import write_corpus
from support.zarr_stores import BUFFER, assert_holds_buffer, files_of, write_buffer

import rollmill
from rollmill.errors import ConflictError, RollmillError, SourceError, StorageError, UsageError
from rollmill.operators.rechunk import files, pieces
from rollmill.operators.rechunk.pieces import ArrayPiece
from rollmill.operators.storage import Location


def rechunk(*places, **options):
    return rollmill.rechunk(*places, **{"workers": 0, "progress": False} | options)


@pytest.fixture
def buffer(tmp_path):
    return write_buffer(tmp_path / "buffer.zarr")


@pytest.mark.parametrize(
    ("options", "image", "action"),
    [
        ({}, [12, 4, 4, 3], [12, 2]),
        ({"chunk_size": 100}, [2, 4, 4, 3], [12, 2]),
        ({"chunk_size": 24}, [1, 2, 4, 3], [3, 2]),
        ({"max_chunk_length": 5}, [5, 4, 4, 3], [5, 2]),
        ({"chunk_length": 20}, [20, 4, 4, 3], [20, 2]),
        ({"chunks": (4, 1, 2)}, [4, 1, 2, 3], [4, 1]),
        ({"chunks": "data/img=1"}, [1, 4, 4, 3], [3, 2]),
        ({"chunks": {"*/img": 1}, "chunk_size": 40}, [1, 4, 4, 3], [5, 2]),
        ({"chunks": "keep", "compression": "zstd"}, [3, 4, 4, 3], [3, 2]),
        ({"chunk_length": 4, "arrays": "data/action"}, [3, 4, 4, 3], [4, 2]),
    ],
)
def test_options_choose_the_chunks_and_a_second_run_touches_nothing(buffer, options, image, action):
    rechunk(buffer, **options)
    assert_holds_buffer(buffer)
    assert [list(zarr.open_group(buffer)[f"data/{name}"].chunks) for name in ("img", "action")] == [image, action]
    stamps = {file: file.stat().st_mtime_ns for file in buffer.rglob("*")}
    assert rechunk(buffer, **options)["rewritten"] == 0
    assert {file: file.stat().st_mtime_ns for file in buffer.rglob("*")} == stamps


def test_a_store_goes_between_folder_zip_and_bucket(tmp_path, bucket):
    source = write_buffer(tmp_path / "a", format=3)
    (source / "data/README").write_text("kept")
    rechunk(source, tmp_path / "b.zarr.zip", chunks=5)
    assert_holds_buffer(zarr.storage.ZipStore(tmp_path / "b.zarr.zip"), 5)
    rechunk(tmp_path / "b.zarr.zip", f"{bucket}/c", chunks="data/img=2", check=True)
    rechunk(f"{bucket}/c", chunks=7, compression="zstd")
    rechunk(f"{bucket}/c", f"{bucket}/d.zip", chunks=4)
    rechunk(f"{bucket}/d.zip", tmp_path / "e", chunks="keep")
    assert_holds_buffer(tmp_path / "e", 4)
    assert (tmp_path / "e/data/README").read_text() == "kept"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b.zarr.zip", "e"]
    assert not any("rollmill" in name for name in zipfile.ZipFile(tmp_path / "b.zarr.zip").namelist())
    assert not any("rollmill" in file.name for file in Location.parse(bucket).files())


@pytest.mark.parametrize("format", [2, 3])
def test_consolidated_metadata_above_the_given_array_follows(tmp_path, format):
    rechunk(write_buffer(tmp_path, format) / "data/img", chunks=5)
    assert_holds_buffer(tmp_path, 5)


@pytest.mark.slow
def test_an_array_behind_a_link_is_not_lost(buffer, tmp_path):
    shutil.move(buffer / "data/img", tmp_path / "elsewhere")
    (buffer / "data/img").symlink_to(tmp_path / "elsewhere")
    rechunk(buffer, tmp_path / "copy", chunks=5)
    rechunk(buffer, chunks=2)
    assert_holds_buffer(tmp_path / "copy", 5)
    assert_holds_buffer(buffer, 2)


def test_a_dry_run_and_a_spent_time_limit_change_nothing(buffer, tmp_path):
    before = files_of(buffer)
    report = rechunk(buffer, tmp_path / "copy", dry_run=True)
    assert (report["status"], report["remaining"], report["in_shape"]) == ("done", 2, 1)
    assert rechunk(buffer, time_limit=0)["status"] == "stopped"
    assert (files_of(buffer), (tmp_path / "copy").exists()) == (before, False)


@pytest.mark.slow
def test_only_a_zarr_store_is_overwritten_and_only_on_request(buffer, tmp_path):
    rechunk(buffer, tmp_path / "copy", chunks=1)
    with pytest.raises(ConflictError, match="--overwrite"):
        rechunk(buffer, tmp_path / "copy", chunks=6)
    rechunk(buffer, tmp_path / "copy", chunks=6, overwrite=True)
    rechunk(buffer, tmp_path / "fresh", chunks=6)
    assert files_of(tmp_path / "copy") == files_of(tmp_path / "fresh")
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/thesis.tex").touch()
    with pytest.raises(ConflictError, match="is not a Zarr store"):
        rechunk(buffer, tmp_path / "papers", overwrite=True)
    for overlapping in (buffer, buffer / "inside", tmp_path):
        with pytest.raises(UsageError, match="overlaps the source"):
            rechunk(buffer, overlapping, overwrite=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunks": "img=1"}, "'img' matches no array. The store has data/action, data/img"),
        ({"chunks": 1, "chunk_size": "1MB"}, "only one of"),
        ({"chunks": "data/action=1,1,1"}, "fewer axes"),
        ({"chunk_length": 0}, "one row or more"),
        ({"chunk_length": 10**10}, "past the limits"),
        ({"compression": "jpeg"}, "Expected one of zstd"),
    ],
)
def test_a_wrong_option_says_what_was_expected(buffer, options, message):
    with pytest.raises(UsageError, match=message):
        rechunk(buffer, **options)


def test_zips_and_corpora_are_not_changed_in_place(buffer, tmp_path):
    with pytest.raises(UsageError, match="Give a destination"):
        rechunk(shutil.make_archive(tmp_path / "zipped", "zip", buffer))
    write_corpus(tmp_path / "corpus", picture=16)
    with pytest.raises(SourceError, match="rollmill optimize"):
        rechunk(tmp_path / "corpus")
    with pytest.raises(UsageError, match="rollmill optimize"):
        rechunk(next(tmp_path.glob("corpus/shards/*/arrays.zarr")))


def test_files_too_large_for_memory_are_copied_in_parts(buffer, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PART_BYTES", 50)
    monkeypatch.setattr(pieces, "PART_BYTES", 50)
    for source in (buffer, shutil.make_archive(tmp_path / "deflated", "zip", buffer)):
        rechunk(source, tmp_path / "copy", chunks="keep", overwrite=True)
        assert files_of(tmp_path / "copy") == files_of(buffer)


def after_each_piece(monkeypatch, act):
    run = ArrayPiece.run
    monkeypatch.setattr(ArrayPiece, "run", lambda piece: (run(piece), act(piece))[0])


def test_a_write_by_another_program_stops_the_swap_and_survives(buffer, monkeypatch):
    with monkeypatch.context() as patch:
        after_each_piece(patch, lambda piece: zarr.open_array(buffer / "data/action").__setitem__(0, 7))
        with pytest.raises(ConflictError, match="Another program changed"):
            rechunk(buffer, arrays="data/action")
    rechunk(buffer, arrays="data/action")
    np.testing.assert_array_equal(zarr.open_group(buffer)["data/action"], [[7, 7], *BUFFER["data/action"][1:]])


@pytest.mark.parametrize("format", [2, 3])
def test_a_worker_that_was_given_up_and_goes_on_during_the_swap_changes_nothing(tmp_path, monkeypatch, format):
    """The two grids have chunks of one size and name, so a new chunk decodes as an old one."""
    values, ran, move = np.arange(1, 65).reshape(8, 8), [], Location.move
    zarr.create_array(tmp_path, data=values, chunks=(2, 4), zarr_format=format, compressors=None)

    def move_and_let_the_rivals_run(file, target):
        move(file, target)
        for piece in ran:
            with contextlib.suppress(RollmillError):  # Nobody waits for its answer.
                run(piece)

    run = ArrayPiece.run
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1)
    after_each_piece(monkeypatch, ran.append)
    monkeypatch.setattr(Location, "move", move_and_let_the_rivals_run)
    assert rechunk(tmp_path, chunks=(4, 2))["rewritten"] == 1
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], values)


def test_a_hole_in_what_was_staged_stops_the_swap(buffer, monkeypatch):
    with monkeypatch.context() as patch:
        after_each_piece(patch, lambda piece: (piece.recode.target / "1.0").remove())
        with pytest.raises(StorageError, match=r"1\.0 was written, and is now missing"):
            rechunk(buffer, chunks="data/action=4")
    assert_holds_buffer(buffer, 3)
    rechunk(buffer, chunks="data/action=4")
    assert_holds_buffer(buffer)


def test_a_chunk_that_is_stored_wrongly_stops_the_swap(buffer, monkeypatch):
    write = Location.write
    monkeypatch.setattr(Location, "write", lambda file, data, sync=True: write(file, data[::-1]))
    with pytest.raises(StorageError, match="does not read back"):
        rechunk(buffer)
    assert_holds_buffer(buffer, 3)


@pytest.mark.slow
def test_the_command_reports_each_array_and_runs_on_ray(buffer):
    printed = cli.run("rechunk", buffer, "--chunks", "data/img=1", "--compression", "zstd", "--workers", "2").stdout
    assert "[3, 4, 4, 3] -> [1, 4, 4, 3]  lz4 -> zstd:3" in printed
    assert "Rewrote 3 arrays" in printed
    assert_holds_buffer(buffer, 1)
