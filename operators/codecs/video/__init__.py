"""Columns kept as video: packets are copied, and frames are addressed by number.

FFmpeg decodes and encodes. MP4's sample tables are read and written here, because FFmpeg tells a packet's place in
display order only by reading the packet, and a file in a bucket may be far larger than the part that is wanted.
"""

from .column import Clip, DepthScale, VideoColumn
from .encoder import VideoEncoder, can_encode, encode_video
from .file import VideoFile
from .opening import open_video, video_column
from .standalone import exact_clips, write_mp4
from .writer import Mp4Writer

__all__ = [
    "Clip",
    "DepthScale",
    "Mp4Writer",
    "VideoColumn",
    "VideoEncoder",
    "VideoFile",
    "can_encode",
    "encode_video",
    "exact_clips",
    "open_video",
    "video_column",
    "write_mp4",
]
