"""MP4's `moov` box, to and from a packet table (ISO/IEC 14496-12)."""

from __future__ import annotations

import io
import struct
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

import numpy as np

from ...errors import UsageError
from ...model.columns import Array
from .table import PacketTable

MAX_PACKETS = 4_000_000  # 37 hours at 30 frames a second.
MAX_HEADER_BYTES = 128 * 2**20
FILE_TYPE = b"\0\0\0\x1cftypisom\0\0\2\0isomiso2mp41"
FIRST_PACKET_OFFSET = len(FILE_TYPE) + 16

_CHECKSUMS = b"xxh3"  # Our own box. Players skip what they do not know.
_SAMPLE_ENTRY_BYTES = 86
_MAX_TOP_BOXES = 64
_MAX_REORDERED = 64  # The first frame is among so many packets.
_HEVC_PARAMETER_SETS = (32, 33, 34)  # The unit types of those for videos, sequences and pictures.
_FPS_RANGE = (0.001, 100_000)
_IDENTITY = struct.pack(">9I", 2**16, 0, 0, 0, 2**16, 0, 0, 0, 2**30)


class NotPlainMp4(Exception):
    """Another container, or an MP4 file that has fragments, several edits or changing parameters."""


class ChangingParameters(NotPlainMp4):
    """An MP4 track with several sets of codec parameters, whose packets cannot be copied under one of them."""


def frame_rate(fps: float | Fraction) -> Fraction:
    if not _FPS_RANGE[0] <= fps <= _FPS_RANGE[1]:
        raise UsageError(f"Expected a frame rate from {_FPS_RANGE[0]} to {_FPS_RANGE[1]:,}, found {fps}.")
    return Fraction(fps).limit_denominator(1001)


def find_header(head: bytes, read: Callable[[int, int], bytes], size: int) -> tuple[int, int]:
    """Where `moov` starts and stops, in a file that begins with `head`."""
    if head[4:8] not in (b"ftyp", b"moov", b"mdat", b"free", b"wide"):
        raise NotPlainMp4
    position = 0
    for _ in range(_MAX_TOP_BOXES):
        if position + 8 > size:
            break
        start = head[position : position + 16]
        if len(start) < 16:
            start = read(position, position + 16)
        kind, _, length = _box_start(memoryview(start), size - position)
        if kind == b"moov" and position + length <= size:
            if length > MAX_HEADER_BYTES:
                raise ValueError(f"its index takes {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
            return position, position + length
        position += length
    raise ValueError("it has no index: it is cut short, or its writer was stopped before it closed the file")


def parse_header(header: bytes) -> PacketTable:
    """The first video track. Raises ValueError for a header that is damaged."""
    try:
        moov = _child(memoryview(header), b"moov")
        for kind, track in _boxes(moov):
            if kind == b"trak" and bytes(_child(track, b"mdia", b"hdlr")[8:12]) == b"vide":
                return _parse_track(moov, track)
    except (struct.error, IndexError, KeyError, ZeroDivisionError) as error:
        raise ValueError("its index is damaged") from error
    raise ValueError("it has no video track")


def _parse_track(moov: memoryview, track: memoryview) -> PacketTable:
    tables = dict(_boxes(_child(track, b"mdia", b"minf", b"stbl")))
    if struct.unpack_from(">I", tables[b"stsd"], 4) != (1,):
        raise ChangingParameters
    if b"stsz" not in tables or b"mvex" in dict(_boxes(moov)):
        raise NotPlainMp4
    same_size, count = struct.unpack_from(">II", tables[b"stsz"], 4)
    if count > MAX_PACKETS:
        raise ValueError(f"it declares {count:,} frames, and the limit is {MAX_PACKETS:,}")
    sizes = np.full(count, same_size)
    if not same_size:
        sizes = _rows(tables[b"stsz"][4:], ">u4", 1)[:, 0]

    durations = _expand(tables[b"stts"], count)
    ticks = np.cumsum(durations) - durations
    if b"ctts" in tables:
        ticks += _expand(tables[b"ctts"], count)
    timescale = _timescale(_child(track, b"mdia", b"mdhd"))
    pause, first_tick = _edit(track, ticks)
    times = (ticks - first_tick) / timescale + pause / _timescale(_child(moov, b"mvhd"))
    steps = durations[: max(1, count - 1)]  # The last is often made up.
    rate = timescale * len(steps) / max(1, int(steps.sum()))
    fps = frame_rate(min(max(rate, _FPS_RANGE[0]), _FPS_RANGE[1]))

    keys = np.arange(count)
    if b"stss" in tables:
        keys = _rows(tables[b"stss"], ">u4", 1)[:, 0] - 1
    if len(keys) and (keys[0] < 0 or keys[-1] >= count or (np.diff(keys) <= 0).any()):
        raise ValueError("its list of keyframes is damaged")
    own = dict(_boxes(moov)).get(_CHECKSUMS)
    checksums = None
    if own is not None:
        checksums = np.frombuffer(own, ">u4", count).astype(np.uint32)
    parameters = _parameters(tables[b"stsd"][8:])
    offsets = _offsets(tables, sizes)
    sizes, keys = sizes.astype(np.uint32), keys.astype(np.int32)
    return PacketTable(parameters, offsets, sizes, keys, times, fps, checksums, _is_turned(track))


def _is_turned(track: memoryview) -> bool:
    """Whether the track's matrix, which comes last but for its size, does more than move and scale the picture."""
    a, b, _, c, d = struct.unpack_from(">5i", _child(track, b"tkhd")[-44:])
    return bool(b or c or a < 0 or d < 0)


def _offsets(tables: dict[bytes, memoryview], sizes: Array) -> Array:
    """Where each packet starts. Packets lie end to end in chunks, of which only the starts are listed."""
    name, dtype = b"stco", ">u4"
    if b"co64" in tables:
        name, dtype = b"co64", ">u8"
    chunks = _rows(tables[name], dtype, 1)[:, 0]
    runs = _rows(tables[b"stsc"], ">u4", 3)
    lengths = runs[np.searchsorted(runs[:, 0], np.arange(len(chunks)) + 1, "right") - 1, 1]
    firsts = np.cumsum(lengths) - lengths
    if lengths.sum() < len(sizes) or (chunks < 0).any():
        raise ValueError("its list of chunks is damaged")
    chunk = np.searchsorted(firsts, np.arange(len(sizes)), "right") - 1
    before = np.cumsum(sizes) - sizes
    offsets: Array = chunks[chunk] + before - before[firsts[chunk]]
    return offsets


def _parameters(entry: memoryview) -> bytes:
    """A sample entry without its bit rates, which differ between files that are otherwise alike."""
    kind, body = next(_boxes(entry), (b"", entry[:0]))
    fixed, extensions = body[: _SAMPLE_ENTRY_BYTES - 8], body[_SAMPLE_ENTRY_BYTES - 8 :]
    if len(fixed) < _SAMPLE_ENTRY_BYTES - 8:
        raise ValueError("its codec parameters are damaged")
    return _box(kind, bytes(fixed), *(_box(name, bytes(box)) for name, box in _boxes(extensions) if name != b"btrt"))


def decoder_setup(parameters: bytes) -> tuple[bytes, bytes] | None:
    """The kind (`avcC` or `hvcC`) and content of the box that holds H.264's or HEVC's parameter sets."""
    boxes = _boxes(memoryview(parameters)[_SAMPLE_ENTRY_BYTES:])
    return next(((kind, bytes(body)) for kind, body in boxes if kind in (b"avcC", b"hvcC")), None)


def unit_length_bytes(kind: bytes, setup: bytes) -> int:
    """How many bytes give the length of each unit in a packet, by what `decoder_setup` returns."""
    place = {b"avcC": 4, b"hvcC": 21}[kind]
    return (int.from_bytes(setup[place : place + 1]) & 3) + 1


def parameter_sets(parameters: bytes) -> bytes:
    """H.264's or HEVC's parameter sets, in the form that they have inside a packet. Other codecs have none."""
    found = decoder_setup(parameters)
    if found is None:
        return b""
    kind, setup = found
    box = io.BytesIO(setup)

    def number(size: int) -> int:
        return int.from_bytes(box.read(size))

    def units(count: int) -> list[bytes]:
        return [box.read(number(2)) for _ in range(count)]

    if kind == b"avcC":
        box.seek(5)
        sets = units(number(1) & 31)  # Those of sequences, then those of pictures.
        sets += units(number(1))
    else:
        box.seek(22)
        sets = []
        for _ in range(number(1)):
            unit_type = number(1) & 63
            group = units(number(2))
            if unit_type in _HEVC_PARAMETER_SETS:
                sets += group
    size = unit_length_bytes(kind, setup)
    return b"".join(len(unit).to_bytes(size) + unit for unit in sets if 0 < len(unit) < 256**size)


def _edit(track: memoryview, ticks: Array) -> tuple[int, int]:
    """How long the movie waits before the track starts, and at which of its own ticks it starts."""
    try:
        box = _child(track, b"edts", b"elst")
    except KeyError:
        # B-frames put the first frame late, which an edit would undo.
        return 0, min(ticks[:_MAX_REORDERED].tolist(), default=0)
    layout = ">IiI"
    if box[0]:  # The version with 64-bit times.
        layout = ">QqI"
    edits = list(struct.iter_unpack(layout, box[8:]))
    starts = [start for _, start, _ in edits if start >= 0]
    if len(starts) > 1:
        raise NotPlainMp4
    return sum(length for length, start, _ in edits if start < 0), sum(starts)


def _timescale(box: memoryview) -> int:
    offset = 12
    if box[0]:  # The version with 64-bit times.
        offset = 20
    (timescale,) = struct.unpack_from(">I", box, offset)
    if not timescale:
        raise ValueError("its time scale is zero")
    return int(timescale)


def _rows(box: memoryview, dtype: str, width: int) -> Array:
    (count,) = struct.unpack_from(">I", box, 4)
    if 8 + count * width * np.dtype(dtype).itemsize > len(box):
        raise ValueError("its index is cut short")
    return np.frombuffer(box, dtype, count * width, 8).astype(np.int64).reshape(count, width)


def _expand(box: memoryview, count: int) -> Array:
    """The first `count` values of a table of (repeats, value)."""
    repeats, values = _rows(box, ">i4", 2).T
    if (repeats < 0).any() or repeats.sum() < count:
        raise ValueError("its list of times is damaged")
    expanded: Array = values[np.searchsorted(np.cumsum(repeats), np.arange(count), "right")]
    return expanded


def _box_start(data: memoryview, available: int) -> tuple[bytes, int, int]:
    """A box's kind, where its content starts, and its length."""
    length, kind = struct.unpack_from(">I4s", data)
    start = 8
    if length == 1:  # A 64-bit length follows.
        start, length = 16, int.from_bytes(data[8:16])
    elif length == 0:
        length = available
    if length < start:
        raise ValueError("its structure is damaged")
    return kind, start, length


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        kind, start, length = _box_start(data, len(data))
        yield kind, data[start:length]
        data = data[length:]


def _child(data: memoryview, *path: bytes) -> memoryview:
    for kind in path:
        data = dict(_boxes(data))[kind]
    return data


def _box(kind: bytes, *parts: bytes) -> bytes:
    return b"".join([struct.pack(">I4s", 8 + sum(map(len, parts)), kind), *parts])


def _table(kind: bytes, rows: Array | Sequence[tuple[int, ...]]) -> bytes:
    return _box(kind, struct.pack(">II", 0, len(rows)), np.asarray(rows, ">u4").tobytes())


def ffv1_parameters(width: int, height: int, extradata: bytes) -> bytes:
    """The sample entry of an FFV1 track. Its other fields are the fixed ones: 72 dots an inch, 24 bits, no palette."""
    fields = struct.pack(">6xH16xHHII4xH32xHh", 1, width, height, 72 << 16, 72 << 16, 1, 24, -1)
    return _box(b"FFV1", fields, _box(b"glbl", extradata))


def file_start(packet_bytes: int) -> bytes:
    """What comes before the packets. The header comes after them."""
    return FILE_TYPE + struct.pack(">I4sQ", 1, b"mdat", 16 + packet_bytes)


def build_header(
    parameters: bytes, fps: Fraction, sizes: Array, frames: Array, keys: Array, checksums: Array, shown: range
) -> bytes:
    """The `moov` box for packets that lie end to end and hold `frames`. Players show only those in `shown`.

    Readers disagree about edit lists, so there is one only where frames are to be hidden.
    """
    count = len(sizes)
    tick = fps.denominator * -(-10_000 // fps.numerator)
    timescale = int(tick * fps)
    lead = frames - np.arange(count)
    duration = len(shown) * tick
    offsets = edits = b""
    delay = 0
    if len(shown) < count:
        delay = -int(lead.min(initial=0))
        edits = _box(
            b"edts", _box(b"elst", struct.pack(">B3xIQqI", 1, 1, duration, (delay + shown.start) * tick, 2**16))
        )
    if lead.any():
        rows = np.stack([np.ones_like(lead), (lead + delay) * tick], 1)
        offsets = _box(b"ctts", struct.pack(">B3xI", 1, count), rows.astype(">i4").tobytes())  # Version 1 is signed.
    chunks = min(count, 1)  # All packets lie in one, and a file without packets lists none.
    samples = [
        _box(b"stsd", struct.pack(">II", 0, 1), parameters),
        _table(b"stts", [(count, tick)][:chunks]),
        offsets,
        _table(b"stss", keys + 1),
        _table(b"stsc", [(1, count, 1)][:chunks]),
        _box(b"stsz", struct.pack(">III", 0, 0, count), sizes.astype(">u4").tobytes()),
        _table(b"stco", [(FIRST_PACKET_OFFSET,)][:chunks]),
    ]
    media = [
        _box(b"mdhd", struct.pack(">B19xIQH2x", 1, timescale, count * tick, 0x55C4)),  # The language is "und".
        _box(b"hdlr", struct.pack(">8x4s13x", b"vide")),
        _box(
            b"minf",
            _box(b"vmhd", struct.pack(">I8x", 1)),
            _box(b"dinf", _box(b"dref", struct.pack(">II", 0, 1), _box(b"url ", struct.pack(">I", 1)))),
            _box(b"stbl", *samples),
        ),
    ]
    width, height = struct.unpack_from(">HH", parameters, 32)
    track = [
        _box(b"tkhd", struct.pack(">BxH16xI4xQ16x36sH2xH2x", 1, 3, 1, duration, _IDENTITY, width, height)),
        edits,
        _box(b"mdia", *media),
    ]
    movie = _box(b"mvhd", struct.pack(">B19xIQIH10x36s24xI", 1, timescale, duration, 2**16, 2**8, _IDENTITY, 2))
    return _box(b"moov", movie, _box(b"trak", *track), _box(_CHECKSUMS, checksums.astype(">u4").tobytes()))


def empty_file(parameters: bytes) -> bytes:
    """A file with no packets, from which FFmpeg sets up a decoder just as it would for the real one."""
    none = np.empty(0, np.int64)
    return FILE_TYPE + build_header(parameters, Fraction(30), none, none, none, none, range(0))
