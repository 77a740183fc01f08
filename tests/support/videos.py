"""Video files made and read by PyAV alone."""

import os
from fractions import Fraction

import av
import numpy as np

from rollmill.operators.codecs.video.priority import keeping_priority

X265 = "log-level=none:pools=none:frame-threads=1:ctu=16:"  # x265 garbles pictures that are one block wide.
KINDS = {
    "h264": ("libx264", {"g": "4", "bf": "0"}),
    "h264-b-frames": ("libx264", {"x264-params": "keyint=24:scenecut=0:bframes=3:b-adapt=0"}),
    "h264-open-gop": ("libx264", {"x264-params": "keyint=8:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}),
    "hevc-open-gop": ("libx265", {"x265-params": X265 + "keyint=8:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}),
    "av1": ("libsvtav1", {"g": "2", "preset": "10"}),
    "vp9": ("libvpx-vp9", {"g": "6"}),
    "mpeg4": ("mpeg4", {"g": "9", "bf": "2"}),
}


def moving_frames(count, height=48, width=64, start=0):
    """Smooth colour frames, each plainly unlike every other near it."""
    y, x = np.mgrid[:height, :width]
    t = np.arange(start, start + count)[:, None, None]
    waves = [np.sin(x / 9 + t / 2), np.cos(y / 7 - t / 3), np.sin((x + y) / 13 + t / 5)]
    return (128 + 80 * np.stack(waves, -1)).astype(np.uint8)


def write_video(path, frames, kind="h264", fps=10, *, pixels="yuv420p", given="rgb24", container=None, **options):
    encoder, defaults = KINDS.get(kind, (kind, {}))
    os.environ.setdefault("SVT_LOG", "0")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=container or {}) as file, keeping_priority():
        height, width = frames[0].shape[:2]
        settings = {"height": height, "width": width, "pix_fmt": pixels, "thread_count": 1}
        stream = file.add_stream(encoder, Fraction(fps), defaults | options, **settings)
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, given)))
        file.mux(stream.encode())
    return path


def read_video(path, pixels="rgb24"):
    with av.open(str(path)) as file:
        return np.stack([frame.to_ndarray(format=pixels) for frame in file.decode(video=0)])


def packets_of(path):
    with av.open(str(path)) as file:
        return [bytes(packet) for packet in file.demux(video=0) if packet.size]
