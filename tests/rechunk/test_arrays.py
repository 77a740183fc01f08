"""Every kind of array keeps its values, as zarr reads them."""

import gc
import json
import tracemalloc

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from support.zarr_stores import files_of
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec
from zarr.dtype import VariableLengthBytes, VariableLengthUTF8

import rollmill
from rollmill.errors import SourceError
from rollmill.operators.containers.zarr import chunks as chunk_reading
from rollmill.operators.containers.zarr import coding
from rollmill.operators.rechunk import output, pieces, reader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

NUMBERS = np.arange(7 * 5 * 3).reshape(7, 5, 3)
TEXT = np.char.add("é", NUMBERS.astype(str))
ANY_LENGTH = VariableLengthUTF8()
RECORDS = np.rec.fromarrays([NUMBERS, NUMBERS / 2], names="a,b").view(np.ndarray).astype([("a", "<i4"), ("b", "<f8")])
KINDS = {
    "floats with NaN": (np.where(NUMBERS % 4, NUMBERS, np.nan).astype("f4"), {"fill_value": np.nan}),
    "booleans": (NUMBERS % 3 == 0, {}),
    "complex": (NUMBERS * 1j, {"fill_value": 1 + 2j}),
    "times": (NUMBERS.astype("M8[s]"), {}),
    "fixed text": (TEXT.astype("U5"), {"fill_value": "?"}),
    "fixed bytes": (NUMBERS.astype("S3"), {}),
    "text": (TEXT.astype(ANY_LENGTH.to_native_dtype()), {"dtype": ANY_LENGTH, "fill_value": "none"}),
    "bytes": (NUMBERS.astype("S3").astype(object), {"dtype": VariableLengthBytes(), "fill_value": b"\xff"}),
    "records": (RECORDS, {}),
    "no compressor": (NUMBERS, {"compressors": None}),
}
FORMAT_2 = {
    "big-endian": (NUMBERS.astype(">i4"), {"fill_value": 7}),
    "F order": (NUMBERS, {"order": "F"}),
    "text in F order": (KINDS["text"][0], {"dtype": ANY_LENGTH, "order": "F"}),
    "delta": (NUMBERS, {"filters": [numcodecs.Delta("i8", "i2")], "compressors": numcodecs.Zlib(), "order": "F"}),
    "scaled": (NUMBERS / 10, {"filters": [numcodecs.FixedScaleOffset(0, 10, "f8", "u1")]}),
    "packed bits": (NUMBERS % 3 == 0, {"filters": [numcodecs.PackBits()], "compressors": None}),
    "nested keys": (NUMBERS, {"chunk_key_encoding": {"name": "v2", "separator": "/"}, "fill_value": None}),
}
FORMAT_3 = {
    "big-endian": (NUMBERS.astype("i4"), {"serializer": BytesCodec(endian="big"), "fill_value": 7}),
    "transposed": (NUMBERS, {"filters": [TransposeCodec(order=(2, 0, 1))]}),
    "delta": (NUMBERS, {"filters": [{"name": "numcodecs.delta", "configuration": {"dtype": "<i8"}}]}),
    "checksum": (NUMBERS, {"compressors": [GzipCodec(), Crc32cCodec()], "dimension_names": list("tyx")}),
    "bit shuffle": (NUMBERS, {"compressors": BloscCodec(cname="lz4", shuffle="bitshuffle")}),
    "dotted keys": (NUMBERS, {"chunk_key_encoding": {"name": "default", "separator": "."}}),
    "shards": (NUMBERS, {"shards": (6, 4, 3), "fill_value": -1}),
    "index first": (KINDS["text"][0], {"dtype": ANY_LENGTH, "shards": {"shape": (6, 2, 3), "index_location": "start"}}),
}
CASES = [
    pytest.param(format, *case, id=f"{format}-{name}")
    for format, own in ((2, FORMAT_2), (3, FORMAT_3))
    for name, case in (KINDS | own).items()
]


def rechunk(*places, **options):
    return rollmill.rechunk(*places, workers=0, progress=False, **options)


def document(folder):
    return json.loads(next(f for f in (folder / ".zarray", folder / "zarr.json") if f.exists()).read_text())


@pytest.mark.parametrize(("format", "values", "options"), CASES)
def test_values_fill_filters_and_format_are_kept(tmp_path, format, values, options):
    source, copy = tmp_path / "source", tmp_path / "copy"
    options = {"dtype": values.dtype, "shape": (11, 5, 3), "chunks": (3, 2, 3)} | options
    array = zarr.create_array(source, zarr_format=format, attributes={"k": [1]}, **options)
    array[:7] = values
    expected, before = array[...], document(source)
    assert rechunk(source, copy, chunks="4,3,2")["rewritten"] == 1
    assert rechunk(source, chunks=2, compression="blosc:zstd:1")["rewritten"] == 1
    for place, chunks in ((copy, (4, 3, 2)), (source, (2, 5, 3))):
        after = zarr.open_array(place, mode="r")
        np.testing.assert_array_equal(after[...], expected, strict=True)
        assert (after.chunks, after.filters, bool(after.shards)) == (chunks, array.filters, bool(array.shards))
        changed = {key for key, value in document(place).items() if json.dumps(value) != json.dumps(before[key])}
        assert changed <= {"chunks", "compressor", "chunk_grid", "codecs"}
    assert zarr.open_array(copy).compressors == array.compressors
    names = [type(codec).__name__ for codec in zarr.open_array(source).compressors]
    assert names == ["Blosc" if format == 2 else "BloscCodec"] + ["Crc32cCodec"] * (len(array.compressors) == 2)


@pytest.mark.parametrize("format", [2, 3])
@pytest.mark.parametrize("compression", ["zstd:1", "lz4", "none"])
def test_scalars_and_empty_arrays_take_a_compressor(tmp_path, format, compression):
    root = zarr.open_group(tmp_path, zarr_format=format)
    root.create_array("scalar", shape=(), dtype="f8")[...] = 2.5
    root.create_array("word", shape=(), dtype=str)[...] = "hello"
    root.create_array("empty", shape=(0, 3), dtype="f8", chunks=(5, 3))
    assert rechunk(tmp_path)["in_shape"] == 3
    assert rechunk(tmp_path, compression=compression)["rewritten"] == 3
    root = zarr.open_group(tmp_path)
    assert (root["scalar"][...], root["word"][...], root["empty"].chunks) == (2.5, "hello", (5, 3))
    assert rechunk(tmp_path, compression=compression)["in_shape"] == 3


@pytest.mark.parametrize("shards", [None, (40,)])
def test_absent_chunks_stay_absent_and_are_counted(tmp_path, shards):
    array = zarr.create_array(tmp_path, shape=(400,), chunks=(10,), shards=shards, dtype="i2", fill_value=9)
    array[120:130] = 1
    expected = array[...]
    (report,) = rechunk(tmp_path, chunks=25, compression="none")["arrays"]
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], expected)
    assert report["absent_files"] == (9 if shards else 39)
    assert sorted(files_of(tmp_path)) == (["c/2", "zarr.json"] if shards else ["c/4", "c/5", "zarr.json"])


@pytest.mark.slow
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 10), st.integers(1, 10)), min_size=1, max_size=2), st.data()
)
def test_any_grid_becomes_any_other_in_any_memory(tmp_path_factory, axes, data):
    shape, old, new = zip(*axes, strict=True)
    values, folder = np.arange(1, 1 + np.prod(shape)).reshape(shape), tmp_path_factory.mktemp("grid")
    shards = data.draw(st.sampled_from([None, tuple(2 * length for length in old)]))
    zarr.create_array(folder, data=values, chunks=old, shards=shards)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "BLOCK_BYTES", data.draw(st.sampled_from([8, 100, 10**6])))
        patch.setattr(pieces, "PIECE_BYTES", data.draw(st.sampled_from([200, 10**6])))
        patch.setattr(chunk_reading, "WHOLE_SHARD_BYTES", data.draw(st.sampled_from([1, 10**6])))
        rechunk(folder, chunks=new)
    np.testing.assert_array_equal(zarr.open_array(folder)[...], values)


@pytest.mark.slow
def test_a_finished_piece_frees_its_chunks_without_the_garbage_collector(tmp_path, monkeypatch):
    zarr.create_array(tmp_path, data=np.arange(4000), chunks=(70,))
    monkeypatch.setattr(pieces, "PIECE_BYTES", 4000)
    gc.collect()
    gc.disable()
    try:
        rechunk(tmp_path, chunks=100)
        assert not [each for each in gc.get_objects() if type(each) is reader.BlockReader]
    finally:
        gc.enable()


@pytest.mark.slow
def test_crossing_grids_take_little_memory_and_are_not_read_over_and_over(tmp_path, monkeypatch):
    zarr.create_array(tmp_path, data=np.arange(4), chunks=(2,))
    rechunk(tmp_path, chunks=4)  # The first call imports modules, which would count as its memory.
    values = np.arange(2**22, dtype="u4").reshape(2**11, 2**11)
    zarr.create_array(tmp_path, data=values, chunks=(2**11, 2**6), compressors=None, overwrite=True)
    decoded, decode = [], coding.ChunkCoder.decode
    monkeypatch.setattr(pieces, "BLOCK_BYTES", 2**20)
    monkeypatch.setattr(output, "_UNSENT_TO_DISK_BYTES", 2**20)
    monkeypatch.setattr(output, "_HELD_BYTES", 2**20)
    monkeypatch.setattr(reader, "_CARRIED_BYTES", 2**20)
    monkeypatch.setattr(coding.ChunkCoder, "decode", lambda *a: decoded.append((c := decode(*a)).nbytes) or c)
    tracemalloc.start()
    try:
        rechunk(tmp_path, chunks=2**6)
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 2
    finally:
        tracemalloc.stop()
    assert sum(decoded) <= 4 * values.nbytes  # Two passes, each checked. One pass would read it 16 times.
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], values)
    assert len(files_of(tmp_path)) == 1 + 2**5


def test_a_filter_that_would_round_differently_leaves_the_array_as_it_is(tmp_path):
    values = np.array([1e8, 1e8, 1e-3, 2e-3], "f4")
    zarr.create_array(tmp_path / "a", data=values, chunks=(2,), filters=[numcodecs.Delta("f4")], zarr_format=2)
    for places in ([tmp_path / "a"], [tmp_path / "a", tmp_path / "b"]):
        with pytest.raises(SourceError, match="filters would change values"):
            rechunk(*places, chunks=4)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a")[...], values)


def test_a_pickled_array_is_copied_as_bytes_and_never_run(tmp_path):
    source = tmp_path / "source"
    zarr.open_group(source, zarr_format=2).create_array("objects", shape=(1,), dtype="u1")
    pickled = document(source / "objects") | {"dtype": "|O", "filters": [{"id": "pickle"}], "compressor": None}
    (source / "objects/.zarray").write_text(json.dumps(pickled))
    (source / "objects/0").write_bytes(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode())
    report = rechunk(source, tmp_path / "copy", compression="zstd")
    assert (report["status"], report["skipped"]) == ("partial", 1)
    assert "'pickle' is unknown, or could run code" in report["arrays"][0]["why"]
    assert files_of(tmp_path / "copy") == files_of(source)
    assert not (tmp_path / "ran").exists()


def test_encoded_pictures_are_decoded_only_when_named(tmp_path):
    import imagecodecs

    frames = np.arange(2 * 16 * 16 * 3).reshape(2, 16, 16, 3).astype("u1")
    root = zarr.open_group(tmp_path, zarr_format=2)
    root.create_array("img", shape=frames.shape, dtype="u1", chunks=(1, 16, 16, 3))
    encoded = document(tmp_path / "img") | {"compressor": {"id": "imagecodecs_jpeg2k"}}
    (tmp_path / "img/.zarray").write_text(json.dumps(encoded))
    for row, frame in enumerate(frames):
        (tmp_path / f"img/{row}.0.0.0").write_bytes(imagecodecs.jpeg2k_encode(frame))
    before = files_of(tmp_path)
    assert rechunk(tmp_path, compression="zstd")["left"] == 1
    assert files_of(tmp_path) == before
    rechunk(tmp_path, compression="img=zstd")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "img")[...], frames)


@pytest.mark.parametrize("options", [{}, {"compressors": None}, {"shards": (4,)}])
def test_a_damaged_chunk_is_named_and_nothing_is_swapped(tmp_path, options):
    zarr.create_array(tmp_path, data=np.arange(8), chunks=(2,), **options)
    (tmp_path / "c/1").write_bytes((tmp_path / "c/1").read_bytes()[:-3])
    before = files_of(tmp_path)
    with pytest.raises(SourceError, match="'c/1' does not decode"):
        rechunk(tmp_path)
    assert before.items() <= files_of(tmp_path).items()


def test_an_absurd_shape_is_refused_at_once(tmp_path):
    zarr.create_array(tmp_path, shape=(10**15,), chunks=(1,), dtype="u1")
    assert "past the limits" in rechunk(tmp_path)["arrays"][0]["why"]
