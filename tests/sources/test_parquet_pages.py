"""Pages too large for Arrow are streamed, and give what Arrow gives."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollmill.errors import SourceError
from rollmill.operators.containers.parquet import pages
from rollmill.operators.containers.parquet.file import ParquetFile, fields_of
from rollmill.operators.storage import Location

PATH = ("image", "bytes")


@pytest.fixture(autouse=True)
def every_page_is_large(monkeypatch):
    monkeypatch.setattr(pages, "LARGE_PAGE_BYTES", 0)
    monkeypatch.setattr(pages, "_BLOCK_BYTES", 70_000)
    monkeypatch.delattr(ParquetFile, "_reader")


def write(path, size, **options):
    rng = random.Random(0)
    files = [rng.randbytes(rng.randrange(size)) * rng.choice([1, 3]) + b"ab" * rng.randrange(99) for _ in range(40)]
    values = [*rng.choices([*files, None, b""], k=60), *[None] * 20, *[files[0]] * 20, *files]
    rows = [None if value is None and rng.random() < 0.5 else {"bytes": value} for value in values]
    paging = {"write_batch_size": 20, "data_page_size": 1, "dictionary_pagesize_limit": 28 * size}
    pq.write_table(pa.table({"image": rows}), path, **paging, **options)
    return values


def read(path):
    location = Location.parse(path)
    batches = ParquetFile(location, location.info()).batches(0, (PATH,), 2**20)
    return [value for batch in batches for value in fields_of(batch, (PATH,))[PATH].to_pylist()]


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip", "brotli"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("dictionary", [True, False])
def test_every_value_comes_back(tmp_path, compression, version, dictionary):
    options = {"compression": compression, "data_page_version": version, "use_dictionary": dictionary}
    values = write(tmp_path / "file", 20_000, write_page_checksum=True, **options)
    assert read(tmp_path / "file") == values


@pytest.mark.slow
@pytest.mark.parametrize("checksums", [True, False])
def test_damage_is_reported_as_such(tmp_path, monkeypatch, checksums):
    monkeypatch.setattr("rollmill.operators.containers.parquet.file.has_large_pages", lambda *_: True)
    write(path := tmp_path / "file", 20, write_page_checksum=checksums)
    whole, rng, refused = path.read_bytes(), random.Random(0), 0
    size = pq.read_metadata(path).row_group(0).column(0).total_compressed_size
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[4 + rng.randrange(size)] ^= rng.randrange(1, 256)
        path.write_bytes(damaged)
        try:
            read(path)
        except SourceError:
            refused += 1
    assert refused > (100 if checksums else 20)
