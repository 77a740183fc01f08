"""What h5py reads a remote file through."""

from __future__ import annotations

import gc
import math
import struct
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, Self

import h5py

from ...storage.range_file import SMALL_PIECE_BYTES, RangeFile
from ...storage.ranges import ByteSpan
from ...storage.read_ahead import WINDOW_BYTES, LookAhead

_GROUP_NODE, _CHUNK_NODE = b"TREE\0", b"TREE\1"
_NODE_HEAD_BYTES = 24
_CHUNK_NODE_CHILDREN = 64  # Its room, with HDF5's usual settings.
_FIRST_GUESSES_BYTES = 256 * 2**10
_STEP_BYTES = 256 * 2**10
_NODE_BYTES = 544  # Of a group's index node with HDF5's usual settings. Its leaves are smaller.


class Hdf5Stream(RangeFile):
    """A remote file for h5py. While one is entered, only `collect_garbage` collects cycles.

    h5py holds its lock while it waits for bytes, and takes the same lock to free an object. A collection that began on
    a network thread could therefore wait for h5py, which waits for that thread.
    """

    _lock: ClassVar = threading.RLock()
    _entered: ClassVar[int] = 0
    _collector_was_on: ClassVar[bool] = False
    _listing = False
    _guessed = 0  # Bytes, around headers.
    wanted_until = 0  # Where the run of groups that will be read ends.

    def __enter__(self) -> Self:
        with self._lock:
            if not Hdf5Stream._entered:
                Hdf5Stream._collector_was_on = gc.isenabled()
                gc.disable()
            Hdf5Stream._entered += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        with self._lock:
            Hdf5Stream._entered -= 1
            if not Hdf5Stream._entered and self._collector_was_on:
                gc.enable()

    def collect_garbage(self) -> None:
        if self._collector_was_on and gc.get_count()[0] > gc.get_threshold()[0]:
            gc.collect(1)

    @contextmanager
    def listing(self) -> Iterator[None]:
        """While a group is listed, fetch all children of each index node at once. They lie all over the file."""
        self._listing = True
        try:
            yield
        finally:
            self._listing = False

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer)
        node = memoryview(buffer)[:size]
        if size >= _NODE_HEAD_BYTES and bytes(node[:4]) == b"TREE":
            self.prefetch(_children(bytes(node), self._listing))
        return size

    def fetch_header(self, address: int) -> bool:
        """Fetch a header with what surrounds it, which is mostly its members' headers and their small values.

        Returns False once such guesses would be a noticeable part of the file, or of what is read of it.
        """
        allowed = min(self._size // 256, _FIRST_GUESSES_BYTES) + self._fetched // 64
        if self._guessed + SMALL_PIECE_BYTES > allowed:
            return False
        before, start = self._fetched, max(0, address - SMALL_PIECE_BYTES // 4)
        self.prefetch([(start, start + SMALL_PIECE_BYTES)])
        self._guessed += self._fetched - before
        return True

    def _miss(self, start: int, stop: int) -> None:
        if stop - start > SMALL_PIECE_BYTES // 2 or not self.fetch_header(start):
            super()._miss(start, stop)


def _children(node: bytes, is_listing: bool) -> list[ByteSpan]:
    """The nodes below one of an index, if they will be read. HDF5 would ask for one after another."""
    if node.startswith(_GROUP_NODE) and is_listing:
        key_bytes, child_bytes = 8, _NODE_BYTES
    elif node.startswith(_CHUNK_NODE) and node[5]:  # Its level. Below the lowest lie the chunks themselves.
        key_bytes, rest = divmod(len(node) - _NODE_HEAD_BYTES - 8 * _CHUNK_NODE_CHILDREN, _CHUNK_NODE_CHILDREN + 1)
        child_bytes = len(node)
        if rest or key_bytes <= 0 or child_bytes > SMALL_PIECE_BYTES:
            return []
    else:
        return []
    entry = struct.Struct(f"<{key_bytes}xQ")
    count = min(int.from_bytes(node[6:8], "little"), (len(node) - _NODE_HEAD_BYTES) // entry.size)
    entries = node[_NODE_HEAD_BYTES : _NODE_HEAD_BYTES + count * entry.size]
    return [(address, address + child_bytes) for (address,) in entry.iter_unpack(entries)]


class RowFetcher:
    """Fetches exactly the chunks of a dataset's rows, side by side and `window` bytes ahead."""

    def __init__(self, stream: Hdf5Stream, dataset: h5py.Dataset, wanted: range, window: int) -> None:
        self._stream = stream
        self._dataset = dataset
        self._wanted = wanted
        self._window = window
        self._row_bytes = math.prod(dataset.shape[1:]) * dataset.dtype.itemsize
        chunk_rows = dataset.chunks[0] if dataset.chunks else 1
        self._step = chunk_rows * max(1, _STEP_BYTES // max(1, chunk_rows * self._row_bytes))  # In rows.

    def reach(self, start: int, stop: int) -> None:
        self._stream.collect_garbage()
        for step in range(start // self._step, -(-stop // self._step)):
            self._ahead.reach(step)

    @cached_property
    def _ahead(self) -> LookAhead[int]:
        stream, spans = self._stream, self._spans()
        sizes = {step: sum(stop - start for start, stop in spans[step]) for step in sorted(spans)}
        last = max(sizes, default=None)
        run_on = min(sum(sizes.values()) // 8, WINDOW_BYTES // 2)

        def start(steps: list[int]) -> None:
            stream.prefetch(span for step in steps if sizes.get(step, 0) <= WINDOW_BYTES for span in spans[step])
            if steps[-1] == last:  # What was written next is mostly read next.
                end = max(stop for _, stop in spans[steps[-1]])
                stream.prefetch([(end, min(end + run_on, stream.wanted_until))])

        return LookAhead(sizes, start, self._window)

    def _spans(self) -> dict[int, list[ByteSpan]]:
        """Where the bytes of each wanted step lie."""
        steps = range(self._wanted.start // self._step, -(-self._wanted.stop // self._step))
        spans: dict[int, list[ByteSpan]] = defaultdict(list)

        def note(chunk: h5py.h5d.StoreInfo) -> bool | None:
            step = chunk.chunk_offset[0] // self._step
            if step in steps:
                spans[step].append((chunk.byte_offset, chunk.byte_offset + chunk.size))
            return step >= steps.stop or None  # Anything but None ends the walk.

        if self._dataset.chunks:
            self._dataset.id.chunk_iter(note)
            return spans
        offset = self._dataset.id.get_offset()
        if offset is not None:
            for step in steps:
                first, last = step * self._step, min((step + 1) * self._step, len(self._dataset))
                spans[step].append((offset + first * self._row_bytes, offset + last * self._row_bytes))
        return spans
