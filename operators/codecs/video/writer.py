"""Copying clips into an MP4 file without decoding them."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import EpisodeError
from ...model.columns import Array
from ...model.rows import among
from .column import Clip
from .file import checksums
from .mp4 import FIRST_PACKET_OFFSET, MAX_PACKETS, build_header, file_start, frame_rate
from .table import PacketTable

_BUFFER_BYTES = 2**18


class Placed(NamedTuple):
    """Where a clip went: its keyframe's packet, the frames to skip from there, and the number of its first frame."""

    packet: int
    skip: int
    frame: int


@dataclass
class _PacketRun:
    """Packets `key:end` of a source, which decode without any other. They start at packet and frame `position`."""

    table: PacketTable
    key: int
    end: int
    position: int

    def place_of(self, frame: int) -> int:
        """The number that a frame of the source has in the new file."""
        return self.position + frame - int(self.table.frame_of[self.key])


class Mp4Writer:
    """A constant-frame-rate file of clips with identical codec parameters. It is valid once it is closed.

    A clip brings along the frames that it is decoded from, so the file may hold more frames than its clips.
    No file is held open between calls, and a clip that fails leaves the writer usable.
    """

    def __init__(self, path: Path, fps: float | Fraction) -> None:
        self.path = path
        self.frames = 0
        self.size = FIRST_PACKET_OFFSET
        self._fps = frame_rate(fps)
        self._run: _PacketRun | None = None
        self._end = 0  # The frame after the last clip.
        self._packets: list[Array] = []  # Rows of size, order of display, whether a keyframe, checksum.
        path.write_bytes(file_start(0))

    def accepts(self, clip: Clip) -> bool:
        """Whether a player would decode the clip rightly after those that are here. If not, start another file."""
        if self._run is None:
            return True
        with clip.file.blamed():
            table, key, end = _span(clip)
            return (
                table.parameters == self._run.table.parameters
                and self.frames + end - key <= MAX_PACKETS
                and (self._continues(table, key) or clip.file.starts_afresh(key))
            )

    def appends(self, clip: Clip) -> bool:
        """Whether the clip is accepted, and its first frame would come straight after the last clip's."""
        with clip.file.blamed():
            table, key, _ = _span(clip)
            return self.accepts(clip) and self._run_for(table, key).place_of(clip.first_frame) == self._end

    def add(self, clip: Clip) -> Placed:
        """Copy a clip that is accepted."""
        with clip.file.blamed():
            table, key, _ = _span(clip)
            if self._run and table.parameters != self._run.table.parameters:
                raise EpisodeError(f"The video {clip.file.name} has other codec parameters than {self.path}.")
            run = self._run_for(table, key)
            first = clip.first_frame
            end = table.end_of(run.key, first + clip.count)  # No frame before the clip is left out, so numbers hold.
            with self.path.open("r+b", buffering=_BUFFER_BYTES) as file:
                for packets, contents in clip.file.fetch(table, table.decodable(run.key, run.end, end)):
                    file.seek(self.size)
                    file.writelines(contents)
                    file.flush()
                    order = run.position * 2**32 + table.frame_of[packets].astype(np.int64)
                    is_key = among(packets.astype(np.int32), table.keys)
                    sums = _checksums(table, packets, contents)
                    self._packets.append(np.stack([table.sizes[packets], order, is_key, sums], 1))
                    self.size += int(table.sizes[packets].sum())
                    self.frames += len(packets)
                    run.end = int(packets[-1]) + 1
                    self._run = run
            # Only packets of its own GOP can have been left out of the run.
            next_key = min(key, table.next_key(run.key + 1))
            packet = run.position + len(table.decodable(run.key, run.key, next_key)) + key - next_key
            self._end = run.place_of(first + clip.count)
            return Placed(packet, first - int(table.frame_of[key]), run.place_of(first))

    def _run_for(self, table: PacketTable, key: int) -> _PacketRun:
        if self._run and self._continues(table, key):
            return self._run
        return _PacketRun(table, key, key, self.frames)

    def _continues(self, table: PacketTable, key: int) -> bool:
        return self._run is not None and self._run.table is table and self._run.key <= key <= self._run.end

    def close(self, shown: range | None = None) -> bytes:
        """Finish the file, and return its header, which is its last part. Players show only the frames in `shown`."""
        if self._run is None:
            raise EpisodeError(f"A video needs at least one frame, and {self.path} would have none.")
        sizes, order, is_key, sums = np.concatenate(self._packets).T
        frames = np.argsort(np.argsort(order, kind="stable"), kind="stable")
        parameters = self._run.table.parameters
        shown = shown or range(self.frames)
        header = build_header(parameters, self._fps, sizes, frames, np.flatnonzero(is_key), sums, shown)
        with self.path.open("r+b") as file:
            file.write(file_start(self.size - FIRST_PACKET_OFFSET))
            file.seek(self.size)
            file.write(header)
            file.truncate()
        return header


def _checksums(table: PacketTable, packets: Array, contents: list[memoryview]) -> Array:
    if table.checksums is None:
        return checksums(contents)
    known: Array = table.checksums[packets]
    return known


def _span(clip: Clip) -> tuple[PacketTable, int, int]:
    table, first = clip.file.table, clip.first_frame
    key = table.key_for(first)
    return table, key, table.end_of(key, first + clip.count)
