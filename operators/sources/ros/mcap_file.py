"""MCAP files. The library parses the summary and the definitions; messages are cut from their chunks uncopied."""

from __future__ import annotations

import io
import struct
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ...storage import Location, open_file
from .parts import LARGEST_RECORD, ChunkedPart, LogChunk, Topic

MAGIC = b"\x89MCAP0\r\n"
_SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _METADATA, _DATA_END = 3, 4, 5, 6, 12, 15
_RECORD, _MESSAGE_HEAD, _CHUNK_HEAD = struct.Struct("<BQ"), struct.Struct("<HIQQ"), struct.Struct("<QQQII")
_RUN_BYTES = 2**20  # Of records outside any chunk, which are indexed as if they were one.


def _parsed(kind: str, body: bytes | memoryview) -> Any:
    from mcap import records
    from mcap.data_stream import ReadDataStream

    return getattr(records, kind).read(ReadDataStream(io.BytesIO(body)))


class McapPart(ChunkedPart):
    def __init__(self, location: Location, size: int) -> None:
        super().__init__(location, size)
        self._schemas: dict[int, Any] = {}
        self.is_torn = size < 45 or location.read(size - len(MAGIC), size) != MAGIC
        if self.is_torn or not self._read_summary():
            self.opening_bytes = size
            self._read_from_front()

    def _read_summary(self) -> bool:
        from mcap.reader import SeekingReader

        # The library would wrap an unbuffered file anew for each record, and so close it.
        with io.BufferedReader(open_file(self.location, 2**16)) as file:  # type: ignore[type-var]
            reader = SeekingReader(file, record_size_limit=LARGEST_RECORD)
            summary = reader.get_summary()
            if not (summary and summary.chunk_indexes and summary.channels):
                return False
            if any(each.schema_id not in (0, *summary.schemas) for each in summary.channels.values()):
                return False
            self.metadata = {record.name: record.metadata for record in reader.iter_metadata()}
        self._schemas = summary.schemas
        for channel in summary.channels.values():
            self._connect(channel)
        for each in sorted(summary.chunk_indexes, key=lambda each: each.chunk_start_offset):
            start, times = each.chunk_start_offset, (each.message_start_time, each.message_end_time)
            if each.message_index_offsets or any(times):  # Else it holds only definitions.
                self.chunks.append(LogChunk(start, start + each.chunk_length, *times, set(each.message_index_offsets)))
        if summary.statistics:
            self._counts.update(summary.statistics.channel_message_counts)
        return True

    def counts(self) -> Counter[int]:
        if not self._counts:  # Statistics are optional.
            for chunk in self.chunks:
                data = memoryview(self.location.read(chunk.start, chunk.stop))
                self._counts.update(id for id, *_ in self.unpack(data))
        return self._counts

    def _read_from_front(self) -> None:
        from zstandard import ZstdError

        with open_file(self.location, 4 * 2**20) as file:
            start, has_ended = file.seek(len(MAGIC)), False
            while not has_ended:
                records = []
                while file.tell() - start < _RUN_BYTES and not has_ended:
                    head = file.read(_RECORD.size)
                    opcode, length = _RECORD.unpack(head.ljust(_RECORD.size, b"\0"))
                    is_whole = len(head) == _RECORD.size and length <= min(LARGEST_RECORD, self.size - file.tell())
                    has_ended = not is_whole or opcode in (0, _DATA_END)
                    if has_ended:
                        self.is_torn |= opcode != _DATA_END
                        break
                    records.append(head + file.read(length))
                    if opcode == _CHUNK:
                        break
                try:
                    self.index(start, memoryview(b"".join(records)))
                except (ValueError, struct.error, RuntimeError, ZstdError):
                    self.is_torn = True
                    return
                start = file.tell()

    def _connect(self, channel: Any) -> None:
        name, definition = channel.message_encoding, b""
        if channel.schema_id:
            schema = self._schemas[channel.schema_id]
            name, definition = schema.name, schema.data
        if name.count("/") == 1 and channel.message_encoding in ("cdr", "ros1"):
            name = name.replace("/", "/msg/")
        self.topics.setdefault(channel.id, Topic(channel.topic, name, channel.message_encoding, definition))

    def unpack(self, data: memoryview) -> Iterator[tuple[int, int, memoryview, int | None]]:
        return self._records(data, 0, is_chunk=False)

    def _records(
        self, data: memoryview, base: int | None, *, is_chunk: bool
    ) -> Iterator[tuple[int, int, memoryview, int | None]]:
        stop = 0
        while stop < len(data):
            opcode, length = _RECORD.unpack_from(data, stop)
            start = stop + _RECORD.size
            stop = start + length
            if stop > len(data):
                raise ValueError("a record is cut short")
            if opcode == _MESSAGE:
                id, _, logged, _ = _MESSAGE_HEAD.unpack_from(data, start)
                start += _MESSAGE_HEAD.size
                place = None
                if base is not None:
                    place = base + start
                yield id, logged, data[start:stop], place
            elif opcode == _CHUNK and not is_chunk:
                yield from self._records(*_chunk_records(data[start:stop], start), is_chunk=True)
            elif opcode == _SCHEMA:
                schema = _parsed("Schema", data[start:stop])
                self._schemas[schema.id] = schema
            elif opcode == _CHANNEL:
                self._connect(_parsed("Channel", data[start:stop]))
            elif opcode == _METADATA:
                record = _parsed("Metadata", data[start:stop])
                self.metadata[record.name] = record.metadata


def _chunk_records(chunk: memoryview, base: int) -> tuple[memoryview, int | None]:
    """A chunk's content, checked, and its offset if it is not compressed."""
    import lz4.frame
    import zstandard

    _, _, size, crc, name_length = _CHUNK_HEAD.unpack_from(chunk)
    start = _CHUNK_HEAD.size + name_length + 8
    compression, records = bytes(chunk[_CHUNK_HEAD.size : start - 8]), chunk[start:]
    if size > LARGEST_RECORD:
        raise ValueError(f"it declares {size:,} bytes, and the limit is {LARGEST_RECORD:,}")
    if compression == b"zstd":
        records = memoryview(zstandard.ZstdDecompressor().stream_reader(records).read(size))
    elif compression == b"lz4":
        records = memoryview(lz4.frame.LZ4FrameDecompressor().decompress(bytes(records), size + 1))
    elif compression:
        raise ValueError(f"its compression is {compression!r:.40}; expected zstd, lz4 or none")
    if len(records) != size or (crc and zlib.crc32(records) != crc):
        raise ValueError("it does not match its size or its checksum")
    if compression:
        return records, None
    return records, base + start
