"""`videos/`: columns kept as video, in as few MP4 files as their codec parameters allow."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...codecs.video import Clip, Mp4Writer, VideoColumn, VideoFile, encode_video
from ...codecs.video.mp4 import parse_header
from ...codecs.video.table import PacketTable
from ...errors import CorpusError
from ...model.columns import Array, Column, LazyColumn
from ..files.file_ref import FileRef, checksum
from ..files.store import ByteRanges, CorpusFiles
from .description import ColumnStorage, Shard
from .steps import read_checked

_ROOT = "videos"


class VideoSink:
    """Video of the column's codec is copied. Anything else is encoded, each episode from a keyframe of its own."""

    placement_field = "clips"
    placement_type = pa.list_(pa.struct([(field, pa.int32()) for field in ("file", "packet", "skip", "count")]))

    def __init__(self, folder: Path, path: str, name: str, storage: ColumnStorage) -> None:
        assert storage.codec is not None
        self._folder, self._path, self._name = folder, f"{_ROOT}/{path}", name
        self._codec, self._depth = storage.codec, storage.depth
        self._writers: list[Mp4Writer] = []
        self._latest: dict[bytes, int] = {}  # By codec parameters.
        self.bytes = 0

    def add(self, column: Column) -> list[dict[str, int]]:
        """Append a column, and return its clips. A failure leaves only dead packets."""
        if isinstance(column, VideoColumn) and (column.codec, column.depth) == (self._codec, self._depth):
            return [self._copy(clip) for clip in column.clips]
        frames = LazyColumn(column.type, len(column), lambda a, b: read_checked(self._name, column, a, b))
        return [self._copy(clip) for clip in encode_video(frames, self._codec).clips]

    def _copy(self, clip: Clip) -> dict[str, int]:
        table = clip.file.table
        number = self._latest.get(table.parameters)
        if number is None or not self._writers[number].accepts(clip):
            number = len(self._writers)
            (self._folder / self._path).mkdir(parents=True, exist_ok=True)
            self._writers.append(Mp4Writer(self._folder / self._path / f"{number}.mp4", table.fps))
            self._latest[table.parameters] = number
        writer = self._writers[number]
        before = writer.size
        try:
            placed = writer.add(clip)
        finally:
            self.bytes += writer.size - before
        return {"file": number, "packet": placed.packet, "skip": placed.skip, "count": clip.count}

    def finish(self) -> dict[str, Any]:
        headers: list[tuple[int, str] | None] = []
        for writer in self._writers:
            if writer.frames:
                header = writer.close()
                headers.append((len(header), checksum(header)))
            else:
                writer.path.unlink()
                headers.append(None)
        self.bytes = sum(writer.path.stat().st_size for writer in self._writers if writer.frames)
        return {"path": self._path, "headers": headers}

    def close(self) -> None:
        """Writers hold no file open."""


class _StoredFile(VideoFile):
    error = CorpusError
    advice = "Restore it from a copy, or run `rollmill verify` to see what is hit."

    def __init__(self, store: CorpusFiles, file: FileRef, header_size: int, header_checksum: str) -> None:
        super().__init__(store.location_of(file))
        self._store, self.file = store, file
        self._header_size, self._header_checksum = header_size, header_checksum

    @property
    def table(self) -> PacketTable:
        return self._store.cached(self.file.path, self._read_table, lambda table: table.nbytes)

    def _read_table(self) -> PacketTable:
        header = self._read(self.file.size - self._header_size, self.file.size)
        if checksum(header) != self._header_checksum:
            raise self._store.damaged(self.file, "its index does not match its checksum")
        return parse_header(bytes(header))

    def _read(self, start: int, stop: int) -> memoryview:
        return self._store.read_ranges(self.file, [(start, stop)])[0]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        with super().blamed():
            try:
                yield
            except ValueError:
                if self._store.disk_cache:
                    self._store.disk_cache.forget(self.file)
                raise


class StoredVideo:
    """One video column of a shard."""

    def __init__(self, store: CorpusFiles, shard: Shard, name: str) -> None:
        column = shard.columns[name]
        assert column.storage.codec is not None
        self._storage, self._codec = column.storage, column.storage.codec
        self._files = {
            number: _StoredFile(store, shard.files[f"{column.details['path']}/{number}.mp4"], *header)
            for number, header in enumerate(column.details["headers"])
            if header
        }

    def column(self, placement: list[dict[str, int]], rows: int) -> VideoColumn:
        clips = [Clip(self._files[clip["file"]], clip["packet"], clip["skip"], clip["count"]) for clip in placement]
        return VideoColumn(self._storage.type, clips, self._codec, self._storage.depth)

    def byte_ranges(self, placements: pa.Array, starts: Array, stops: Array) -> Iterator[ByteRanges]:
        for placement, start, stop in zip(placements.to_pylist(), starts.tolist(), stops.tolist(), strict=True):
            for clip in self.column(placement, stop).slice(start, stop).clips:
                assert isinstance(clip.file, _StoredFile)
                with clip.file.blamed():
                    table = clip.file.table
                    key = table.key_for(clip.first_frame)
                    end = table.end_of(key, clip.first_frame + clip.count)
                last = min(end + 2 * table.delay, table.next_key(end)) - 1  # A decoder reads on past B-frames.
                yield ByteRanges(
                    clip.file.file, table.offsets[[key]], table.offsets[[last]] + np.int64(table.sizes[last])
                )
