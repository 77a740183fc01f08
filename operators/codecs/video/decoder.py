"""Decoders that are kept between reads, as making one costs more than a frame does."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ...model.columns import Array
from ...model.schema import MAX_ROW_BYTES
from .file import VideoFile
from .mp4 import empty_file, parameter_sets
from .pyav import PixelConverter
from .table import PacketTable

if TYPE_CHECKING:
    from av import Packet, VideoCodecContext, VideoFrame

_MAX_IDLE = 16
_MAX_IDLE_PIXELS = 8 * 2**20
_CHEAP_RESTART = 8  # Packets. Further into a GOP than this, a decoder's place is worth keeping for the next read.
_MAX_DELAY = 16
_USUAL_DELAY = 2  # What encoders declare once B-frames are allowed, even if they then use none.


def _new_context(parameters: bytes) -> VideoCodecContext:
    import av

    try:
        with av.open(io.BytesIO(empty_file(parameters)), "r", format="mp4") as container:
            context = container.streams.video[0].codec_context
    except (av.FFmpegError, IndexError):
        context = None
    if context is None:
        raise ValueError(f"PyAV has no decoder for its codec parameters ({parameters[4:8].decode('latin-1')!r})")
    return context


@lru_cache(64)
def codec_name(parameters: bytes) -> str:
    """FFmpeg's name for the codec, such as `h264` or `av1`."""
    return str(_new_context(parameters).codec.canonical_name)


class _Decoder:
    """One of FFmpeg's decoders, and its place in the file that it read last."""

    def __init__(self, table: PacketTable) -> None:
        self.kind = (table.parameters, table.delay)
        self.pixels = table.size[0] * table.size[1]
        self.converter = PixelConverter()
        self._context = _new_context(table.parameters)
        self._context.thread_count = 1  # Workers already take every core, and threads do not survive a fork.
        self._delay = min(table.delay, _MAX_DELAY)
        self._context.options = {
            "err_detect": "crccheck+explode",
            "max_pixels": str(MAX_ROW_BYTES),
            "has_b_frames": str(self._delay),  # A decoder that has to guess the delay drops frames.
        }
        self._parameter_sets = parameter_sets(table.parameters)
        self._table: PacketTable | None = None  # None where the next read has to start again.
        self._key = self._next_packet = self._next_frame = 0
        self._held: list[VideoFrame] = []

    def can_continue(self, table: PacketTable, key: int, start: int) -> bool:
        return self._table is table and key < self._next_packet and self._next_frame <= start

    @property
    def is_spare(self) -> bool:
        return self._table is None or self._next_packet - self._key <= _CHEAP_RESTART

    def frames(self, file: VideoFile, table: PacketTable, key: int, start: int, stop: int) -> Iterator[VideoFrame]:
        if not self.can_continue(table, key, start):
            self._context.flush_buffers()
            self._table = table
            self._key = self._next_packet = key
            self._held = []
        self._next_frame = start
        for batch in self._batches(file, table, table.end_of(key, stop)):
            for frame in batch:
                if frame.pts >= stop:
                    self._held.append(frame)
                elif frame.pts >= start:
                    if frame.pts != self._next_frame or frame.is_corrupt:
                        raise ValueError(f"frame {self._next_frame} does not decode")
                    self._next_frame += 1
                    yield frame
            if self._next_frame == stop:
                return
        raise ValueError(f"frame {self._next_frame} does not decode")

    def _batches(self, file: VideoFile, table: PacketTable, end: int) -> Iterator[list[Any]]:
        held, self._held = self._held, []
        yield held
        if (self._delay or self._context.has_b_frames) and end - self._key > _CHEAP_RESTART:
            # Push the last frames out with further packets, since draining would lose the decoder's place.
            end = min(end + 2 * max(self._delay, _USUAL_DELAY), table.next_key(end))
        for packets, contents in file.fetch(table, table.decodable(self._key, self._next_packet, end)):
            for number, content in zip(packets.tolist(), contents, strict=True):
                self._next_packet = number + 1
                yield self._decode(self._packet(content, int(table.frame_of[number]), number == self._key))
        self._table = None
        yield self._decode(None)

    def _packet(self, content: memoryview, frame: int, is_first: bool) -> Packet[Any]:
        import av

        if not content:
            raise ValueError(f"the packet of frame {frame} is empty")
        if is_first and self._parameter_sets:
            # Parameter sets inside an earlier file's packets outlive a flush, and would silently apply to these.
            content = memoryview(self._parameter_sets + content)
        packet = av.Packet(len(content))  # A copy, since decoders read a little past the end.
        packet.update(content)  # type: ignore[arg-type]
        packet.pts = frame
        return packet

    def _decode(self, packet: Packet[Any] | None) -> list[VideoFrame]:
        import av

        try:
            return list(self._context.decode(packet))
        except av.FFmpegError as error:
            raise ValueError(f"packet {self._next_packet - 1} does not decode ({error.strerror})") from error


class _DecoderPool:
    """Idle decoders, the longest idle first. One that is in use belongs to a single thread."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_Decoder] = []

    def _overflows(self, more: list[_Decoder]) -> bool:
        decoders = self._idle + more
        return len(decoders) > _MAX_IDLE or sum(decoder.pixels for decoder in decoders) > _MAX_IDLE_PIXELS

    def _best_idle(self, table: PacketTable, key: int, start: int) -> _Decoder | None:
        """One that can go on from its place; or one whose place is cheap to lose; or any, if a new one has no room."""
        alike = [decoder for decoder in self._idle if decoder.kind == (table.parameters, table.delay)]
        for decoder in alike:
            if decoder.can_continue(table, key, start):
                return decoder
        for decoder in alike:
            if decoder.is_spare:
                return decoder
        if alike and self._overflows(alike[:1]):
            return alike[0]
        return None

    @contextmanager
    def borrow(self, table: PacketTable, key: int, start: int) -> Iterator[_Decoder]:
        """A decoder that raises is not taken back."""
        with self._lock:
            decoder = self._best_idle(table, key, start)
            if decoder:
                self._idle.remove(decoder)
        decoder = decoder or _Decoder(table)
        yield decoder
        with self._lock:
            while self._idle and self._overflows([decoder]):
                del self._idle[0]
            self._idle.append(decoder)


_pool = _DecoderPool()


def decode_into(out: Array, file: VideoFile, start: int, pixel_format: str) -> None:
    """Fill the contiguous `out` with the frames from `start` on, in a pixel format of one plane."""
    rows = out.reshape(*out.shape[:2], -1).view(np.uint8)
    with file.blamed():
        table = file.table
        key = table.key_for(start)
        with _pool.borrow(table, key, start) as decoder:
            for target, frame in zip(rows, decoder.frames(file, table, key, start, start + len(out)), strict=True):
                if (frame.height, frame.width) != out.shape[1:3]:
                    raise ValueError(f"frame {frame.pts} is {frame.height} × {frame.width}, unlike the others")
                plane: Any = decoder.converter.convert(frame, pixel_format).planes[0]
                target[...] = np.ndarray(target.shape, np.uint8, plane, strides=(plane.line_size, 1))


def stored_frames(file: VideoFile, start: int, stop: int) -> Iterator[VideoFrame]:
    """Frames as the codec itself holds them, with no conversion of their colours."""
    with file.blamed():
        table = file.table
        key = table.key_for(start)
        with _pool.borrow(table, key, start) as decoder:
            yield from decoder.frames(file, table, key, start, stop)


def stored_pixel_format(file: VideoFile, frame: int) -> str:
    """How the codec itself holds the pixels, such as `yuv420p`."""
    (decoded,) = stored_frames(file, frame, frame + 1)
    return decoded.format.name
