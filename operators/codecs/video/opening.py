"""Opening a video file of any container, on disk or in a bucket."""

from __future__ import annotations

import contextlib
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...storage import Location, ScratchFolder, open_file
from ...storage.failures import no_such_file
from ...storage.lfs import refuse_lfs_pointer
from .column import VideoColumn
from .ffv1 import Ffv1Container
from .file import VideoFile
from .mp4 import ChangingParameters, NotPlainMp4, find_header, parse_header
from .pyav import PixelConverter, may_change_parameters
from .table import PacketTable

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.stream import VideoStream

_HEAD_BYTES = 256
_READ_AHEAD_BYTES = 2**20
# Not playlists and the like, through which a file could make FFmpeg open other files and addresses.
_CONTAINERS = "mov,matroska,avi,mpegts,ivf,flv,nut,ogg,gif"
_SAFE_TO_COPY = ("h264", "hevc", "av1", "vp9", "ffv1", "mjpeg")  # One frame a packet, in any container.


class _SourceFile(VideoFile):
    """A video outside a corpus. One that is not plain MP4 is read through a rewrapped copy."""

    def __init__(self, location: Location, size: int, scratch: ScratchFolder | None) -> None:
        super().__init__(location)
        self._location = location
        self._size = size
        self._scratch = scratch  # Lives as long as the file in it is used.
        self._block = (0, b"")
        with self.blamed():
            try:
                self._table = self._read_table()
            except NotPlainMp4 as reason:
                self._scratch = ScratchFolder()
                may_copy = not isinstance(reason, ChangingParameters)
                self._location = Location.parse(_as_plain_mp4(location, self._scratch.path / "video.mp4", may_copy))
                self._size = Path(self._location.path).stat().st_size
                self._table = self._read_table()

    @property
    def table(self) -> PacketTable:
        return self._table

    def _read_table(self) -> PacketTable:
        head = self._location.read(0, min(self._size, _HEAD_BYTES))
        refuse_lfs_pointer(self._location, head)
        if len(head) < 8:
            raise ValueError("it is empty")
        return parse_header(self._location.read(*find_header(head, self._location.read, self._size)))

    def _read(self, start: int, stop: int) -> bytes | memoryview:
        """Bytes of the file. From a bucket, read ahead and fetch no byte twice, as conversions go in order."""
        if self._location.is_local:
            return self._location.read(start, stop)
        offset, block = self._block
        if not offset <= start <= stop <= offset + len(block):
            kept = b""
            if offset <= start:
                kept = block[start - offset :]
            end = min(max(stop, start + _READ_AHEAD_BYTES), self._size)
            offset, block = start, kept + self._location.read(start + len(kept), end)
            self._block = offset, block
        return memoryview(block)[start - offset : stop - offset]


def open_video(location: Location, size: int | None = None, scratch: ScratchFolder | None = None) -> VideoFile:
    """Read a file's index. Other containers than plain MP4 are first rewrapped in a temporary file."""
    if size is None:
        info = location.info()
        if info is None or info.is_folder:
            raise no_such_file(location)
        size = info.size
    return _SourceFile(location, size, scratch)


def video_column(location: Location, size: int | None = None) -> VideoColumn:
    """The frames that a player shows of a video file, as RGB rows. Its packets are copied, not encoded again."""
    file = open_video(location, size)
    return VideoColumn.of([(file, np.flatnonzero(file.table.times >= 0))])


def _as_plain_mp4(location: Location, path: Path, may_copy: bool) -> Path:
    import av

    rewrites = [_encode_exactly]
    if may_copy:
        rewrites.insert(0, _copy_packets)
    try:
        for rewrite in rewrites:
            with (
                open_file(location, 2**20) as file,
                av.open(file, "r", container_options={"format_whitelist": _CONTAINERS}) as source,
            ):
                if not source.streams.video or source.streams.video[0].codec_context is None:
                    raise ValueError("it has no video track that PyAV can decode")
                with contextlib.suppress(NotPlainMp4):
                    rewrite(source, source.streams.video[0], path)
                    break
    except av.FFmpegError as error:
        raise ValueError(f"it is damaged, or no video file ({error.strerror})") from error
    if not path.exists():
        raise ValueError("it has no frames")
    return path


def _copy_packets(source: InputContainer, stream: VideoStream, path: Path) -> None:
    import av

    context = stream.codec_context
    has_no_times = source.format.name == "avi" and context.has_b_frames
    if context.codec.canonical_name not in _SAFE_TO_COPY or has_no_times:
        raise NotPlainMp4
    with av.open(str(path), "w", format="mp4") as target:
        try:
            copy = target.add_stream_from_template(stream, opaque=True)
        except ValueError as error:  # This FFmpeg does not put the codec in MP4.
            raise NotPlainMp4 from error
        for packet in source.demux(stream):
            if packet.is_corrupt:
                raise ValueError("it is cut short or damaged")
            if packet.size:
                if packet.pts is None or packet.is_discard or may_change_parameters(packet):
                    raise NotPlainMp4
                packet.stream = copy
                target.mux(packet)


def _encode_exactly(source: InputContainer, stream: VideoStream, path: Path) -> None:
    """Store the decoded frames without loss, where MP4 cannot hold the packets as they are."""
    context = stream.codec_context
    context.thread_count = 1
    context.options = {"err_detect": "crccheck+explode"}
    rate = Fraction(stream.guessed_rate or 30)
    size = {"width": context.width, "height": context.height}
    converter = PixelConverter()
    with Ffv1Container(path) as target:
        copy: Any = target.add_stream("ffv1", rate, {"level": "3"}, pix_fmt="bgr0", thread_count=1, **size)
        if context.pix_fmt in {format.name for format in copy.codec.video_formats if format.name.startswith("gray")}:
            copy.pix_fmt = context.pix_fmt
        for number, frame in enumerate(source.decode(stream)):
            if copy.pix_fmt == "bgr0":
                frame = converter.convert(frame, "rgb24")
            frame.pts, frame.time_base = number, 1 / rate
            target.mux(copy.encode(frame))
        target.mux(copy.encode())
