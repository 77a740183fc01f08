"""Writing FFV1 to an MP4 file, which the FFmpeg in PyAV 15 reads but does not write."""

from __future__ import annotations

from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from .file import checksums
from .mp4 import FIRST_PACKET_OFFSET, build_header, ffv1_parameters, file_start

if TYPE_CHECKING:
    from av import Packet, VideoStream
    from av.video.codeccontext import VideoCodecContext


class Ffv1Container:
    """Stands in for PyAV's output container, with one track of keyframes. The file begins with its first packet."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._end = FIRST_PACKET_OFFSET
        self._sizes: list[int] = []
        self._checksums: list[int] = []

    def add_stream(
        self, codec: Literal["ffv1"], rate: Fraction, options: dict[str, str], **settings: object
    ) -> VideoCodecContext:
        import av

        self._rate = Fraction(rate)
        self._encoder = av.CodecContext.create(codec, "w")
        self._encoder.options = options
        for name, value in {**settings, "time_base": 1 / self._rate, "gop_size": 1}.items():
            setattr(self._encoder, name, value)
        return self._encoder

    def mux(self, packets: list[Packet[VideoStream]]) -> None:
        if not packets:
            return
        if not self._sizes:
            self._path.write_bytes(file_start(0))
        contents = [memoryview(packet) for packet in packets]
        with self._path.open("r+b") as file:
            file.seek(self._end)
            file.writelines(contents)
        self._end += sum(map(len, contents))
        self._sizes += map(len, contents)
        self._checksums += checksums(contents).tolist()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if not self._sizes:
            return
        parameters = ffv1_parameters(self._encoder.width, self._encoder.height, self._encoder.extradata or b"")
        frames = np.arange(len(self._sizes))
        sizes, sums = np.array(self._sizes), np.array(self._checksums)
        with self._path.open("r+b") as file:
            file.write(file_start(self._end - FIRST_PACKET_OFFSET))
            file.seek(self._end)
            file.write(build_header(parameters, self._rate, sizes, frames, frames, sums, range(len(frames))))
            file.truncate()
