"""Calls that give the same result on every supported version of PyAV. No other file asks which one is installed."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream

LIMITED_RANGE, _FULL_RANGE = 1, 2


class PixelConverter:
    """Changes the pixel format of frames on one thread, by the colour matrix and range that each frame declares."""

    def __init__(self) -> None:
        import av
        from av.video.reformatter import VideoReformatter

        self._reformatter = VideoReformatter()
        self._is_before_17 = int(av.__version__.partition(".")[0]) < 17

    def convert(self, frame: VideoFrame, format: str, color_range: int | None = None) -> VideoFrame:
        if not self._is_before_17:
            return self._reformatter.reformat(frame, format=format, dst_color_range=color_range, threads=1)
        if format not in ("rgb24", "rgba") or frame.format.is_rgb:
            return self._reformatter.reformat(frame, format=format, dst_color_range=color_range)
        # These versions take all video for limited BT.601 unless the two ranges differ. RGB ignores its own.
        other_range = _FULL_RANGE
        if frame.color_range == _FULL_RANGE:
            other_range = LIMITED_RANGE
        return self._reformatter.reformat(
            frame, format=format, src_color_range=frame.color_range, dst_color_range=other_range
        )


def may_change_parameters(packet: Packet[VideoStream]) -> bool:
    """Whether the container may hand over new codec parameters beside this packet."""
    if hasattr(packet, "has_sidedata"):
        return packet.has_sidedata("new_extradata")
    # PyAV 15 cannot tell. Only FLV and MP4 do so, and MP4 says so in its index.
    return bool(packet.stream.container.format.name == "flv")
