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

from ..schema import MAX_NESTING, MAX_ROW_BYTES
from ..storage import Location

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


def has_large_pages(location: Location, span: tuple[int, int], chunk: Any) -> bool:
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
                if not 0 <= (count := details[1]) <= _MAX_PAGE_VALUES:
                    raise OSError(f"a page declares {count:,} values")
                stored = _stream(blocks := _stored(chunk, header))
                levels = _exactly(stored, details[5]) if kind == _DATA_V2 else b""
                is_compressed = kind != _DATA_V2 or details.get(7, True)
                page = _decompressed(stored, codec) if is_compressed else stored
                if kind == _DICTIONARY:
                    for _ in range(count):
                        ends.append(ends[-1] + dictionary.write(_prefixed(page)))
                else:
                    levels = _prefixed(page) if kind == _DATA and depth else levels
                    present = [n == depth for n in _runs(io.BytesIO(levels), depth.bit_length(), count)]
                    if details[2 if kind == _DATA else 4] == 0:  # Plain.
                        yield from (_prefixed(page) if is_there else None for is_there in present)
                    else:
                        numbers = iter(_runs(page, _exactly(page, 1)[0], sum(present)) if any(present) else ())
                        yield from (entry(next(numbers)) if is_there else None for is_there in present)
                for _ in blocks:
                    pass
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise OSError(f"a page makes no sense: {error!r}") from error


def _stored(chunk: IO[bytes], header: dict[int, Any]) -> Iterator[bytes]:
    """A page's bytes. The checksum is checked before the last ones are given."""
    crc, left = 0, header[_STORED_SIZE]
    while left > 0:
        crc = zlib.crc32(block := _exactly(chunk, min(left, _BLOCK_BYTES)), crc)
        if not (left := left - len(block)) and crc != header.get(_CRC, crc) % 2**32:
            raise OSError("a page does not match its checksum")
        yield block


def _decompressed(stored: IO[bytes], codec: str) -> IO[bytes]:
    if codec == "SNAPPY":
        return _stream(_unsnap(stored))
    page: IO[bytes] = stored if codec == "UNCOMPRESSED" else pa.CompressedInputStream(stored, codec.lower())
    return page


def _unsnap(stored: IO[bytes]) -> Iterator[bytes]:
    """Raw Snappy, which no library streams. Picture files do not compress, so it is mostly long literals."""
    left, out, given = _varint(stored), bytearray(), 0
    while left > 0:
        size, kind = divmod(tag := _exactly(stored, 1)[0], 4)
        if kind == 0:
            size = 1 + (size if size < 60 else int.from_bytes(_exactly(stored, size - 59), "little"))
            out += _exactly(stored, size)
        else:
            back = int.from_bytes(_exactly(stored, 1 << (kind - 1)), "little")
            size, back = (4 + size % 8, back + (tag >> 5 << 8)) if kind == 1 else (size + 1, back)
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
    numbers: list[int] = [] if bits else [0] * count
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
    while tag := _exactly(file, 1)[0]:
        step, kind = divmod(tag, 16)
        number = number + step if step else _signed(file)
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
    return fields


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
    if not 0 <= size <= MAX_ROW_BYTES or len(data := file.read(size)) != size:
        raise OSError(f"a page lacks {size:,} bytes that it declares")
    return data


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
