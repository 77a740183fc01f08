"""The container of ROS 1. rosbags' own reader refuses a bag without an index, and seeks to every chunk to open one."""

from __future__ import annotations

import bz2
import struct
from collections.abc import Iterator

from ...errors import bad_source
from ...storage import Location, open_file
from .parts import LARGEST_RECORD, ChunkedPart, LogChunk, Topic

MAGIC = b"#ROSBAG V2.0\n"
_MESSAGE, _CHUNK, _CHUNK_INFO, _CONNECTION = b"\x02", b"\x05", b"\x06", b"\x07"
_LENGTH = struct.Struct("<I")


def _fields(data: memoryview) -> dict[bytes, bytes]:
    fields, position = {}, 0
    while position < len(data):
        stop = position + 4 + _LENGTH.unpack_from(data, position)[0]
        name, _, value = bytes(data[position + 4 : stop]).partition(b"=")
        fields[name], position = value, stop
    return fields


def _records(data: memoryview) -> Iterator[tuple[dict[bytes, bytes], memoryview, int]]:
    """Each record's header, its body, and where that starts."""
    position = 0
    while position < len(data):
        middle = position + 4 + _LENGTH.unpack_from(data, position)[0]
        stop = middle + 4 + _LENGTH.unpack_from(data, middle)[0]
        if stop > len(data):
            raise struct.error("a record is cut short")
        yield _fields(data[position + 4 : middle]), data[middle + 4 : stop], middle + 4
        position = stop


def _number(field: bytes) -> int:
    return int.from_bytes(field, "little")


def _time(field: bytes) -> int:
    return _number(field[:4]) * 10**9 + _number(field[4:])


class BagPart(ChunkedPart):
    def __init__(self, location: Location, size: int) -> None:
        super().__init__(location, size)
        try:
            header, body, start = next(_records(memoryview(location.read(len(MAGIC), 8192))))
        except (struct.error, StopIteration):
            raise bad_source(location, "ends inside its header", "Copy it again, or remove it.") from None
        if header.get(b"encryptor"):
            raise bad_source(location, "is encrypted", "Decrypt it with `rosbag decrypt`.")
        if not self._read_index(header):
            self.is_torn, self.opening_bytes = True, size
            self._read_from(len(MAGIC) + start + len(body))

    def _read_index(self, bag: dict[bytes, bytes]) -> bool:
        position = _number(bag[b"index_pos"])
        if not position or not 0 <= self.size - position < LARGEST_RECORD:
            return False
        try:
            records = list(_records(memoryview(self.location.read(position, self.size))))
        except struct.error:
            return False
        infos = [(header, body) for header, body, _ in records if header.get(b"op") == _CHUNK_INFO]
        if len(infos) != _number(bag[b"chunk_count"]):
            return False
        for header, body, _ in records:
            if header.get(b"op") == _CONNECTION:
                self._connect(header, body)
        for header, body in sorted(infos, key=lambda info: _number(info[0][b"chunk_pos"])):
            counts, start = dict(struct.iter_unpack("<II", body)), _number(header[b"chunk_pos"])
            self._counts.update(counts)
            if self.chunks:
                self.chunks[-1].stop = start
            times = _time(header[b"start_time"]), _time(header[b"end_time"])
            self.chunks.append(LogChunk(start, position, *times, set(counts)))
        return True

    def _read_from(self, position: int) -> None:
        """Every whole chunk. The one that was being written declares no length yet."""
        with open_file(self.location, 4 * 2**20) as file:
            file.seek(position)
            while True:
                record = b""
                for _ in ("header", "body"):
                    prefix = file.read(4)
                    length = _number(prefix)
                    if len(prefix) < 4 or not 0 < length <= min(LARGEST_RECORD, self.size - file.tell()):
                        return
                    record += prefix + file.read(length)
                try:
                    if next(_records(memoryview(record)))[0].get(b"op") == _CHUNK:
                        self.index(position, memoryview(record))
                except (struct.error, ValueError, KeyError, OSError, RuntimeError):
                    return
                position += len(record)

    def _connect(self, header: dict[bytes, bytes], body: memoryview) -> None:
        fields = _fields(body)
        package, _, name = fields[b"type"].decode().rpartition("/")
        topic = Topic(header[b"topic"].decode(), f"{package}/msg/{name}", "ros1", fields[b"message_definition"])
        self.topics.setdefault(_number(header[b"conn"]), topic)

    def unpack(self, data: memoryview) -> Iterator[tuple[int, int, memoryview, int | None]]:
        import lz4.frame

        chunk, body, start = next(_records(data))
        compression, size = chunk[b"compression"], _number(chunk[b"size"])
        if compression != b"none":
            decompressor = {b"bz2": bz2.BZ2Decompressor, b"lz4": lz4.frame.LZ4FrameDecompressor}[compression]()
            body = memoryview(decompressor.decompress(bytes(body), min(size + 1, LARGEST_RECORD)))
        if len(body) != size:
            raise ValueError(f"it holds {len(body):,} bytes, and declares {size:,}")
        for header, payload, offset in _records(body):
            if header[b"op"] == _CONNECTION:
                self._connect(header, payload)
            elif header[b"op"] == _MESSAGE:
                place = None
                if compression == b"none":
                    place = start + offset
                yield _number(header[b"conn"]), _time(header[b"time"]), payload, place
