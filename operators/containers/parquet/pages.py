"""A Parquet column of files whose pages are too large for memory, as a stream.

Arrow holds a page up to three times over, and writers put up to 1,024 values in one, whatever their size.
"""

from __future__ import annotations

import io
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...model.schema import MAX_NESTING, MAX_ROW_BYTES
from ...storage import Location

LARGE_PAGE_BYTES = 48 * 2**20

_BLOCK_BYTES = 2**20
_SNAPPY_WINDOW = 2**16  # No known writer refers further back.
_MAX_PAGE_VALUES = 2**24
_CODECS = ("UNCOMPRESSED", "SNAPPY", "ZSTD", "GZIP", "BROTLI")
_ENCODINGS = {"PLAIN", "RLE", "PLAIN_DICTIONARY", "RLE_DICTIONARY"}
# The numbers of parquet.thrift: kinds of page, and the fields of a page's header.
_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_KIND, _SIZE, _STORED_SIZE, _CRC = 1, 2, 3, 4
_DETAILS = {_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}
# The fields of those details.
_COUNT, _LEVEL_BYTES, _IS_COMPRESSED = 1, 5, 7
_ENCODING = {_DATA: 2, _DATA_V2: 4}
_PLAIN = 0


def has_large_pages(location: Location, span: tuple[int, int], chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether `stream_values` can read the column chunk, and by its first page should."""
    if chunk.total_uncompressed_size <= LARGE_PAGE_BYTES or chunk.physical_type != "BYTE_ARRAY":
        return False
    if chunk.compression not in _CODECS or not _ENCODINGS.issuperset(chunk.encodings):
        return False
    try:
        return bool(_struct(io.BytesIO(location.read(span[0], span[0] + 2**14)))[_SIZE] > LARGE_PAGE_BYTES)
    except (OSError, KeyError, TypeError):
        return False


def stream_values(location: Location, span: tuple[int, int], codec: str, depth: int) -> Iterator[bytes | None]:
    """The values of a chunk outside any list, with `depth` optional levels above them. Damage raises OSError."""
    starts = range(*span, 4 * _BLOCK_BYTES)
    chunk = _stream(location.read(start, min(start + starts.step, span[1])) for start in starts)
    ends = [0]  # Of the dictionary's entries, which wait on disk.
    with tempfile.TemporaryFile() as dictionary:

        def entry(number: int) -> bytes:
            dictionary.seek(ends[number])
            return dictionary.read(ends[number + 1] - ends[number])

        try:
            while chunk.peek(1):
                header = _struct(chunk)
                kind, details = header[_KIND], header[_DETAILS[header[_KIND]]]
                count = details[_COUNT]
                if not 0 <= count <= _MAX_PAGE_VALUES:
                    raise OSError(f"a page declares {count:,} values")
                blocks = _stored(chunk, header)
                levels, page = _open_page(_stream(blocks), kind, details, codec, depth)
                if kind == _DICTIONARY:
                    for _ in range(count):
                        ends.append(ends[-1] + dictionary.write(_prefixed(page)))
                else:
                    present = [level == depth for level in _runs(io.BytesIO(levels), depth.bit_length(), count)]
                    if details[_ENCODING[kind]] == _PLAIN:
                        values = (_prefixed(page) for _ in range(sum(present)))
                    else:
                        values = (entry(number) for number in _dictionary_numbers(page, sum(present)))
                    for is_there in present:
                        if is_there:
                            yield next(values)
                        else:
                            yield None
                for _ in blocks:
                    pass
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise OSError(f"a page makes no sense: {error!r}") from error


def _open_page(
    stored: IO[bytes], kind: int, details: dict[int, Any], codec: str, depth: int
) -> tuple[bytes, IO[bytes]]:
    """A page's definition levels, and a stream of its values."""
    if kind == _DATA_V2:
        levels = _exactly(stored, details[_LEVEL_BYTES])
        if not details.get(_IS_COMPRESSED, True):
            return levels, stored
        return levels, _decompressed(stored, codec)
    page = _decompressed(stored, codec)
    if kind == _DATA and depth:
        return _prefixed(page), page
    return b"", page


def _dictionary_numbers(page: IO[bytes], count: int) -> list[int]:
    if not count:
        return []
    return _runs(page, _exactly(page, 1)[0], count)


def _stored(chunk: IO[bytes], header: dict[int, Any]) -> Iterator[bytes]:
    """A page's bytes. The checksum is checked before the last ones are given."""
    crc, left = 0, header[_STORED_SIZE]
    while left > 0:
        block = _exactly(chunk, min(left, _BLOCK_BYTES))
        crc = zlib.crc32(block, crc)
        left -= len(block)
        if not left and crc != header.get(_CRC, crc) % 2**32:
            raise OSError("a page does not match its checksum")
        yield block


def _decompressed(stored: IO[bytes], codec: str) -> IO[bytes]:
    if codec == "SNAPPY":
        return _stream(_unsnap(stored))
    if codec == "UNCOMPRESSED":
        return stored
    page: IO[bytes] = pa.CompressedInputStream(stored, codec.lower())
    return page


def _unsnap(stored: IO[bytes]) -> Iterator[bytes]:
    """Decompress raw Snappy, which no library streams. Picture files do not compress, so it is mostly long literals."""
    left, out, given = _varint(stored), bytearray(), 0
    while left > 0:
        tag = _exactly(stored, 1)[0]
        size, kind = divmod(tag, 4)
        if kind == 0:  # A literal. A long one's size follows the tag.
            if size >= 60:
                size = int.from_bytes(_exactly(stored, size - 59), "little")
            size += 1
            out += _exactly(stored, size)
        else:  # A copy of earlier bytes.
            back = int.from_bytes(_exactly(stored, 1 << (kind - 1)), "little")
            if kind == 1:
                size, back = 4 + size % 8, back + (tag >> 5 << 8)
            else:
                size += 1
            if not 0 < back <= len(out):
                raise OSError("its Snappy data refers to bytes that are not there")
            start = len(out) - back
            out += (out[start : start + size] * -(-size // back))[:size]
        left -= size
        if left <= 0 or len(out) > _BLOCK_BYTES:
            yield bytes(out[given:])
            del out[:-_SNAPPY_WINDOW]
            given = len(out)


def _runs(file: IO[bytes], bits: int, count: int) -> list[int]:
    """Parquet's mix of repeated and bit-packed numbers."""
    if bits > 32:
        raise OSError(f"a page declares numbers of {bits} bits")
    if not bits:
        return [0] * count
    numbers: list[int] = []
    while len(numbers) < count:
        length, is_packed = divmod(_varint(file), 2)
        length = min(length, count - len(numbers))
        if is_packed:
            digits = np.unpackbits(np.frombuffer(_exactly(file, length * bits), np.uint8), bitorder="little")
            numbers += (digits.reshape(-1, bits) @ (1 << np.arange(bits))).tolist()
        else:
            numbers += [int.from_bytes(_exactly(file, -(-bits // 8)), "little")] * length
    return numbers[:count]


def _struct(file: IO[bytes], depth: int = 0) -> dict[int, Any]:
    """A struct of Thrift's compact protocol, by field number, with the types that page headers use."""
    fields: dict[int, Any] = {}
    number = 0
    while True:
        tag = _exactly(file, 1)[0]
        if not tag:
            return fields
        step, kind = divmod(tag, 16)
        if step:
            number += step
        else:
            number = _signed(file)
        if kind in (1, 2):
            fields[number] = kind == 1
        elif kind in (4, 5, 6):
            fields[number] = _signed(file)
        elif kind == 8:
            _exactly(file, _varint(file))
        elif kind == 12 and depth < MAX_NESTING:
            fields[number] = _struct(file, depth + 1)
        else:
            raise OSError("a page's header is unreadable")


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = _exactly(file, 1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise OSError("a number has no end")


def _signed(file: IO[bytes]) -> int:
    value = _varint(file)
    return (value >> 1) ^ -(value & 1)


def _prefixed(file: IO[bytes]) -> bytes:
    return _exactly(file, int.from_bytes(_exactly(file, 4), "little"))


def _exactly(file: IO[bytes], size: int) -> bytes:
    if 0 <= size <= MAX_ROW_BYTES:
        data = file.read(size)
        if len(data) == size:
            return data
    raise OSError(f"a page lacks {size:,} bytes that it declares")


def _stream(blocks: Iterable[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Blocks(iter(blocks)))


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
