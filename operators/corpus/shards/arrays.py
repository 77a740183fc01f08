"""`arrays.zarr`: pictures and large tensors, each column one Zarr v3 shard object.

The object is written and read directly, as zarr-python costs many times more per frame.
"""

from __future__ import annotations

import json
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa
import xxhash

from ...codecs.chunk import DELTA, Bytes, Codec, decode_rows, difference_filters, zarr_3_codecs
from ...codecs.encoded import EncodedColumn, Grid
from ...errors import EpisodeError
from ...model.columns import Array, Column
from ...model.rows import equal_runs
from ...model.schema import ColumnType
from ..files.file_ref import FileRef, checksum
from ..files.store import ByteRanges, CorpusFiles
from .description import ColumnStorage, Shard
from .steps import read_checked

_ROOT = "arrays.zarr"
_CRC_BYTES = 4
_COPY_FACTOR = 8  # Encoded chunks are small, so more of them move at once.
_DISK_BLOCK_BYTES, _BUCKET_BLOCK_BYTES = 2**20, 16 * 2**20  # To stay in the CPU's cache, or to make few requests.
_PLAIN_SEGMENT = re.compile(r"(?!__|zarr\.json$)[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}(?<!\.)")


def safe_path(name: str, taken: Iterable[str] = ()) -> str:
    """A column's name where that is a harmless path, even on a disk that ignores case; else a stand-in."""
    segments = name.split("/")
    lower = name.lower() + "/"
    clashes = any(lower.startswith(o.lower() + "/") or (o.lower() + "/").startswith(lower) for o in taken if o != name)
    if len(name) <= 400 and all(map(_PLAIN_SEGMENT.fullmatch, segments)) and not clashes:
        return name
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', name)[:60].strip('-')}-{checksum(name.encode())}".lstrip("-")


def _crc(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(_CRC_BYTES, "little")


class ArraySink:
    """Writes one column of a shard. Each episode starts a new chunk, so its chunks can move to another as they are."""

    placement_field = "start"
    placement_type = pa.int64()

    def __init__(self, folder: Path, path: str, name: str, storage: ColumnStorage) -> None:
        assert storage.codec is not None
        assert storage.chunk is not None
        self.bytes = 0
        self._folder, self._path, self._name = folder, f"{_ROOT}/{path}", name
        self._type, self._codec = storage.type, storage.codec
        self._grid = Grid(storage.type, storage.chunk)
        self._sizes, self._digest = array("Q"), xxhash.xxh3_64()
        self.object = _object_path(self._path, storage)
        (folder / self.object).parent.mkdir(parents=True)
        self._file = (folder / self.object).open("wb", buffering=2**18)

    @property
    def _rows(self) -> int:
        return len(self._sizes) // len(self._grid.cells) * self._grid.band_rows

    def add(self, column: Column) -> int:
        """Append a column, and return the row where it starts. A failure leaves only dead rows."""
        first, grid = self._rows, self._grid
        fits = isinstance(column, EncodedColumn) and (column.codec, column.grid.chunk) == (self._codec, grid.chunk)
        if fits and isinstance(column, StoredChunks):
            for block, sizes in column.stored_blocks():
                self._append(block)
                self._sizes.extend(sizes)
        elif fits and isinstance(column, EncodedColumn):
            spans = list(column.spans(grid.band_rows))
            for number in range(0, len(spans), _COPY_FACTOR):
                start, stop = spans[number][0], spans[number : number + _COPY_FACTOR][-1][1]
                self._write(column.chunks(start, stop), stop - start)
        else:
            for start, stop in column.spans(grid.band_rows):
                rows = np.asarray(read_checked(self._name, column, start, stop))
                self._write(list(grid.encode(self._codec, rows)), stop - start)
        return first

    def _write(self, chunks: Sequence[Bytes], rows: int) -> None:
        expected = -(-rows // self._grid.band_rows) * len(self._grid.cells)
        if len(chunks) != expected:
            raise EpisodeError(f"{self._name!r} gave {len(chunks)} chunks where {expected} were expected.")
        whole = list(map(bytes, chunks))
        self._append(b"".join([part for chunk in whole for part in (chunk, _crc(chunk))]))
        self._sizes.extend([len(chunk) + _CRC_BYTES for chunk in whole])

    def _append(self, data: Bytes) -> None:
        self._file.write(data)
        self._digest.update(data)
        self.bytes += len(data)

    @property
    def checksum(self) -> str:
        """Of the object, kept as it is written so that it need not be read again."""
        return self._digest.hexdigest()

    def finish(self) -> dict[str, Any]:
        sizes = np.array(self._sizes, "<u8")
        index = np.stack([np.cumsum(sizes) - sizes, sizes], axis=1).astype("<u8").tobytes()
        self._append(index + _crc(index))
        self.close()
        (self._folder / self._path / "zarr.json").write_text(json.dumps(self._metadata()))
        for group in Path(self._path).parents[:-1]:
            (self._folder / group / "zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
        return {"path": self._path, "chunks": len(sizes)}

    def close(self) -> None:
        self._file.close()

    def _metadata(self) -> dict[str, object]:
        shape, chunk = (self._rows, *self._grid.row_shape), self._grid.chunk
        whole = [max(1, -(-size // step)) * step for size, step in zip(shape, chunk, strict=True)]
        codecs = zarr_3_codecs(self._codec, self._type.numpy_dtype.itemsize)
        if self._codec.name == DELTA:
            codecs = difference_filters(chunk, self._type.numpy_dtype, 3) + codecs
        sharding = {
            "chunk_shape": chunk,
            "codecs": [*codecs, {"name": "crc32c"}],
            "index_codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
            "index_location": "end",
        }
        attributes = {"column": self._name}
        if self._codec.bgr:
            attributes["channel_order"] = "bgr"
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": shape,
            "data_type": self._type.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": whole}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {"b": False, "c": [0, 0]}.get(self._grid.dtype.kind, 0),
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "attributes": attributes,
        }


def _object_path(array_path: str, storage: ColumnStorage) -> str:
    return f"{array_path}/c{'.0' * len(storage.chunk or ())}"


class StoredArray:
    """One column of a shard, all episodes end to end."""

    def __init__(self, store: CorpusFiles, shard: Shard, name: str) -> None:
        column = shard.columns[name]
        assert column.storage.codec is not None
        assert column.storage.chunk is not None
        self._store, self._codec = store, column.storage.codec
        self._type, self.grid = column.storage.type, Grid(column.storage.type, column.storage.chunk)
        self.file: FileRef = shard.files[_object_path(column.details["path"], column.storage)]
        self._chunks: int = column.details["chunks"]

    def column(self, start: int, rows: int) -> Column:
        return StoredChunks(self, self._type, self._codec, start // self.grid.band_rows, rows)

    def blocks(self, chunks: range) -> Iterator[tuple[memoryview, list[int]]]:
        """Runs of chunks as they are stored, CRCs included, with their sizes. Each is checked, and none is copied."""
        offsets, crcs = self.offsets(), array("I")
        limit = _BUCKET_BLOCK_BYTES
        if self._store.root.is_local:
            limit = _DISK_BLOCK_BYTES
        start = chunks.start
        while start < chunks.stop:
            stop = min(int(offsets.searchsorted(offsets[start] + limit)), chunks.stop)
            (block,) = self._store.read_ranges(self.file, [(int(offsets[start]), int(offsets[stop]))])
            ends = offsets[start : stop + 1] - offsets[start]
            data = np.frombuffer(block.toreadonly(), np.uint8)  # The CRC library takes an array, but no memoryview.
            found = array("I", [google_crc32c.value(data[a : b - _CRC_BYTES]) for a, b in pairwise(ends.tolist())])
            if (data[ends[1:, None] + np.arange(-_CRC_BYTES, 0)].view("<u4").ravel() != found).any():
                raise self._store.damaged(self.file, "a chunk does not match its checksum")
            crcs.extend(found)
            yield block, np.diff(ends).tolist()
            start = stop
        self._store.cached((self.file.path, chunks), lambda: checksum(crcs.tobytes()), len)

    def fingerprint(self, chunks: range) -> str:
        """A checksum of the chunks' own. It is remembered from `blocks`, so checking a copy reads only the copy."""

        def read() -> str:
            for _ in self.blocks(chunks):
                pass
            return self.fingerprint(chunks)

        return self._store.cached((self.file.path, chunks), read, len)

    def read_into(self, out: Array, positions: Array, rows: Array) -> None:
        """Put ascending `rows` at `positions` of `out`. Each chunk is decoded once, and a frame straight into place."""
        grid, cells = self.grid, len(self.grid.cells)
        if grid.band_rows > 1 and grid.chunk[1:] == grid.row_shape and self._are_small(len(rows)):
            bands, within = np.divmod(rows, grid.band_rows)
            bands, numbers = np.unique(bands, return_inverse=True)
            decoded = np.empty((len(bands), *grid.chunk), grid.dtype)
            decode_rows(self._codec, zip(self._fetch_each(bands), range(len(bands)), strict=True), decoded)
            out[positions] = decoded[numbers, within]
            return
        if grid.band_rows > 1 or cells > 1 or out.dtype != grid.dtype:
            bands, within = np.divmod(rows, grid.band_rows)
            for start, stop in equal_runs(bands):
                chunks = self.fetch(bands[start] * cells, (bands[start] + 1) * cells)
                out[positions[start:stop]] = grid.decode(self._codec, chunks)[within[start:stop]]
            return
        targets = dict(zip(rows.tolist(), positions.tolist(), strict=True))  # Each row once.
        has_repeats = len(targets) < len(rows)
        distinct = rows
        if has_repeats:
            distinct = np.array(list(targets))
        decode_rows(self._codec, zip(self._fetch_each(distinct), targets.values(), strict=True), out)
        if has_repeats:
            for row, position in zip(rows.tolist(), positions.tolist(), strict=True):
                if position != targets[row]:
                    out[position] = out[targets[row]]

    def _are_small(self, chunks: int) -> bool:
        return 0 < chunks * self.grid.band_rows * self._type.row_bytes <= _BUCKET_BLOCK_BYTES

    def _fetch_each(self, chunks: Array) -> list[bytes]:
        """All are checked before any is decoded, as decoding flushes the CPU's caches."""
        offsets = self.offsets()
        spans = list(zip(offsets[chunks].tolist(), offsets[chunks + 1].tolist(), strict=True))
        return list(map(self.unwrap, self._store.read_ranges(self.file, spans)))

    def byte_ranges(self, placements: pa.Array, starts: Array, stops: Array) -> Iterator[ByteRanges]:
        firsts, offsets = np.asarray(placements), self.offsets()
        rows, cells = self.grid.band_rows, len(self.grid.cells)
        yield ByteRanges(
            self.file, offsets[(firsts + starts) // rows * cells], offsets[-(-(firsts + stops) // rows) * cells]
        )

    def fetch(self, start: int, stop: int) -> list[bytes]:
        """The encoded chunks `start:stop`, which lie side by side."""
        ends = self.offsets()[start : stop + 1].tolist()
        (block,) = self._store.read_ranges(self.file, [(ends[0], ends[-1])])
        return [self.unwrap(block[a - ends[0] : b - ends[0]]) for a, b in pairwise(ends)]

    def offsets(self) -> Array:
        """Where each chunk starts, and then where the last one ends."""
        return self._store.cached(self.file.path, self._read_offsets, lambda offsets: offsets.nbytes)

    def unwrap(self, stored: memoryview) -> bytes:
        data = bytes(stored[:-_CRC_BYTES])
        if _crc(data) != stored[-_CRC_BYTES:]:
            raise self._store.damaged(self.file, "a chunk does not match its checksum")
        return data

    def _read_offsets(self) -> Array:
        start = self.file.size - 16 * self._chunks - _CRC_BYTES
        index = np.frombuffer(self.unwrap(self._store.read_ranges(self.file, [(start, self.file.size)])[0]), "<u8")
        return np.append(index[::2].astype(np.int64), start)


class StoredChunks(EncodedColumn):
    """One episode's rows of a stored array, which can move to another shard in large blocks."""

    def __init__(self, array: StoredArray, type: ColumnType, codec: Codec, band: int, rows: int) -> None:
        cells = len(array.grid.cells)
        super().__init__(
            type, rows, codec, lambda a, b: array.fetch((band + a) * cells, (band + b) * cells), array.grid.chunk
        )
        self._array = array
        self._chunks = range(band * cells, (band - (-rows // array.grid.band_rows)) * cells)

    def stored_blocks(self) -> Iterator[tuple[memoryview, list[int]]]:
        return self._array.blocks(self._chunks)

    def has_chunks_of(self, other: StoredChunks) -> bool:
        alike = (self.codec, self.grid.chunk) == (other.codec, other.grid.chunk)
        return alike and self._array.fingerprint(self._chunks) == other._array.fingerprint(other._chunks)
