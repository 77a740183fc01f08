"""Where each packet of a video lies, and which frame it holds."""

from __future__ import annotations

import struct
from fractions import Fraction
from functools import cached_property

import numpy as np

from ...model.columns import Array


class PacketTable:
    """The index of a video: finds the packets that a frame needs.

    Packets are numbered in decoding order and frames in display order. Each packet holds one frame.
    `parameters` is the MP4 sample entry: all that a decoder is told before the first packet.
    """

    def __init__(
        self,
        parameters: bytes,
        offsets: Array,
        sizes: Array,
        keys: Array,
        times: Array,
        fps: Fraction,
        checksums: Array | None = None,
        is_turned: bool = False,
    ) -> None:
        self.parameters = parameters
        self.offsets = offsets
        self.sizes = sizes
        self.keys = keys  # The packets that decoding can start at.
        self.fps = fps
        self.checksums = checksums
        self.is_turned = is_turned  # Players are told to rotate or mirror the frames. Decoding does not.
        self.packet_of = np.argsort(times, kind="stable").astype(np.int32)
        self.frame_of = np.argsort(self.packet_of, kind="stable").astype(np.int32)
        self.times = times[self.packet_of]  # Of each frame, in seconds. Players hide those before zero.
        self._key_frames = self.frame_of[keys]
        if (np.diff(self._key_frames) < 0).any():
            raise ValueError("its keyframes are out of order")

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        width, height = struct.unpack_from(">HH", self.parameters, 32)
        return height, width

    @cached_property
    def delay(self) -> int:
        """By how many packets B-frames can hold a frame back."""
        return int((np.arange(len(self)) - self.frame_of).max(initial=0))

    def key_for(self, frame: int) -> int:
        """The last packet from which `frame` can be decoded.

        In an open GOP, frames that are shown before a keyframe but stored after it need the keyframe before.
        """
        position = int(self._key_frames.searchsorted(np.int32(frame), "right")) - 1
        if position < 0:
            raise ValueError(f"no keyframe comes before frame {frame}")
        return int(self.keys[position])

    def next_key(self, packet: int) -> int:
        """The first keyframe from `packet` on, or the end."""
        position = int(self.keys.searchsorted(np.int32(packet)))
        if position == len(self.keys):
            return len(self)
        return int(self.keys[position])

    def end_of(self, key: int, stop: int) -> int:
        """The packet after the last that is needed to decode from `key` up to frame `stop`."""
        packets = self.packet_of[self.frame_of[key] : stop]
        if stop > len(self) or packets.min() < key:
            raise ValueError(f"frame {stop - 1} cannot be reached from its keyframe")
        return int(packets.max()) + 1

    def decodable(self, key: int, start: int, stop: int) -> Array:
        """Packets `start:stop`, without those that refer to what lies before `key`."""
        return start + np.flatnonzero(self.frame_of[start:stop] >= self.frame_of[key])
