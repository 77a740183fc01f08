"""Errors say in fields which file is at fault, and why."""

import pickle
from pathlib import Path

import pytest
from support.commands import invoke_json
from support.episodes import write_corpus

import rollmill
from rollmill import errors

KINDS = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, errors.RollmillError)]


@pytest.mark.parametrize("kind", KINDS)
def test_fields_are_optional_and_survive_pickling(kind):
    plain = kind("Bad.")
    assert (str(plain), plain.args, plain.file, plain.reason) == ("Bad.", ("Bad.",), None, None)
    copy = pickle.loads(pickle.dumps(kind("Bad.", file=Path("/a"), reason="is empty")))
    assert (type(copy), str(copy), copy.file, copy.reason) == (kind, "Bad.", "/a", "is empty")


def test_a_missing_file_of_a_corpus_is_named_through_an_episode_and_by_verify(url):
    write_corpus(url, [0])
    (file,) = Path(url).glob("shards/*/steps.parquet")
    file.unlink()

    with pytest.raises(errors.CorpusError) as caught:
        rollmill.open(url)[0]["action"]

    assert (caught.value.file, caught.value.reason) == (str(file), "is missing")
    assert rollmill.verify(url, workers=0, progress=False)["problems"][0]["message"] == f"{file} is missing."


def test_json_shows_the_fields(url):
    write_corpus(url, [0])
    error = invoke_json("delete", url, "--where", "nope", status=2)["error"]
    assert (error["file"], error["reason"]) == (None, None)

    file = Path(url, "manifest/0000000001.json")
    file.write_text("{")
    for command in ("info", "gc"):
        error = invoke_json(command, url, status=1)["error"]
        assert (error["code"], error["file"]) == ("bad-corpus", str(file))
        assert error["reason"].startswith("is damaged")
        assert "Restore" not in error["reason"]


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(errors.StorageError) as caught:
        write_corpus(tmp_path / "file/corpus")
    assert caught.value.file.startswith(str(tmp_path / "file/corpus"))
    assert "is a file, not a folder" in caught.value.reason


@pytest.mark.slow
def test_convert_names_the_file_of_a_source_that_cannot_be_read(url, tmp_path):
    file = tmp_path / "demos/cut.hdf5"
    file.parent.mkdir()
    file.write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(100))

    with pytest.raises(errors.SourceError) as caught:
        rollmill.convert(file.parent, url, workers=0, progress=False)

    assert caught.value.file == str(file)
    assert caught.value.reason.startswith("is not a readable HDF5 file")
    assert str(caught.value).count(str(file)) == 1


def test_convert_names_the_file_of_an_episode_that_cannot_be_read(url, tmp_path):
    write_corpus(tmp_path / "source", [0], picture=16)
    (file,) = tmp_path.glob("source/shards/*/arrays.zarr/**/c.0*")
    file.write_bytes(b"?" + file.read_bytes()[1:])

    with pytest.raises(errors.SourceError) as caught:
        rollmill.convert(tmp_path / "source", url, workers=0, progress=False)

    assert (caught.value.file, caught.value.reason) == (str(file), "is damaged: a chunk does not match its checksum")
