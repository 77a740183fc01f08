"""Columns of stacked frames. Each frame lies once in an array or a video, and the episode list says where."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...codecs.chunk import VIDEO
from ...codecs.stacks import StackColumn, Stacking
from ...model.columns import Array, Column, LazyColumn
from ..files.store import ByteRanges, CorpusFiles
from .arrays import ArraySink, StoredArray
from .description import ARRAY, ColumnStorage, Shard
from .steps import read_checked
from .videos import StoredVideo, VideoSink


def frames_storage(storage: ColumnStorage) -> tuple[Stacking, ColumnStorage]:
    """How a stack holds its frames, and how those are kept."""
    stacking = Stacking.of(storage.type)
    assert stacking is not None
    assert storage.codec is not None
    frame = stacking.frame
    if storage.codec.name == VIDEO:
        return stacking, ColumnStorage(frame, VIDEO, storage.codec)
    return stacking, ColumnStorage(frame, ARRAY, storage.codec, (1, *(frame.shape or ())))


class StackSink:
    """Frames that are encoded already are copied, as those of any other column."""

    placement_field = "stack"

    def __init__(self, folder: Path, path: str, name: str, storage: ColumnStorage) -> None:
        self._name = name
        self._stacking, frames = frames_storage(storage)
        self._frames: ArraySink | VideoSink
        if frames.kind == VIDEO:
            self._frames = VideoSink(folder, path, name, frames)
        else:
            self._frames = ArraySink(folder, path, name, frames)
        numbers = pa.list_(pa.int32())
        self.placement_type = pa.struct({"frames": self._frames.placement_type, "rows": numbers, "firsts": numbers})
        self.bytes = 0

    def add(self, column: Column) -> dict[str, Any]:
        if isinstance(column, StackColumn):
            stacks = column
        else:
            checked = LazyColumn(column.type, len(column), lambda a, b: read_checked(self._name, column, a, b))
            stacks = StackColumn.of(self._stacking, checked)
        try:
            frames = self._frames.add(stacks.frames)
        finally:
            self.bytes = self._frames.bytes
        rows = np.flatnonzero(np.diff(stacks.firsts, prepend=-2) != 1)
        return {"frames": frames, "rows": rows.tolist(), "firsts": stacks.firsts[rows].tolist()}

    def finish(self) -> dict[str, Any]:
        details = self._frames.finish()
        self.bytes = self._frames.bytes
        return details

    def close(self) -> None:
        self._frames.close()


class StoredStack:
    """One column of stacks of a shard."""

    def __init__(self, store: CorpusFiles, shard: Shard, name: str) -> None:
        column = shard.columns[name]
        self._stacking, frames = frames_storage(column.storage)
        of_frames = replace(shard, columns={name: replace(column, storage=frames)})
        self._frames: StoredArray | StoredVideo
        if frames.kind == VIDEO:
            self._frames = StoredVideo(store, of_frames, name)
        else:
            self._frames = StoredArray(store, of_frames, name)

    def column(self, placement: Mapping[str, Any], rows: int) -> StackColumn:
        firsts = _first_frames(placement, 0, rows)
        frames = int((firsts + self._stacking.count).max(initial=0))
        return StackColumn(self._stacking, self._frames.column(placement["frames"], frames), firsts)

    def byte_ranges(self, placements: pa.Array, starts: Array, stops: Array) -> Iterator[ByteRanges]:
        wanted = np.flatnonzero(starts < stops)
        placements = placements.take(wanted)
        firsts = list(map(_first_frames, placements.to_pylist(), starts[wanted], stops[wanted]))
        begins = np.array([each.min() for each in firsts], np.int64)
        ends = np.array([each.max() for each in firsts], np.int64) + self._stacking.count
        return self._frames.byte_ranges(placements.field("frames"), begins, ends)


def _first_frames(placement: Mapping[str, Any], start: int, stop: int) -> Array:
    """A row that is not listed starts one frame after the row before."""
    listed, firsts = np.array(placement["rows"], np.int64), np.array(placement["firsts"], np.int64)
    rows = np.arange(start, stop)
    numbers: Array = rows + (firsts - listed)[listed.searchsorted(rows, "right") - 1]
    return numbers
