"""`rechunk --auto`: trying layouts on a sample of an array, and the note that keeps the choice in its folder."""

from __future__ import annotations

import json
import math
import posixpath
import shlex
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..codecs.chunk import DELTA, EXACT_JPEG_XL
from ..containers.zarr import grid
from ..containers.zarr.array import Document, Unsupported, ZarrArray
from ..containers.zarr.coding import ChunkCoder
from ..containers.zarr.store import ZarrStore
from ..corpus.shards.candidates import OutOfTime, Trial, chunk_lengths, compressed_arrays, search
from ..corpus.shards.description import ARRAY, ColumnStorage
from ..model.columns import Array
from ..model.schema import ColumnType
from ..records import MeasuredColumn
from .files import Sizes
from .reader import BlockReader
from .rules import can_take_differences, can_take_pictures, changes_for, compressor_of
from .swap import GRID_FIELDS

NOTE = ".rollmill-auto"
_LARGEST_NOTE_BYTES = 2**16
_SAMPLED_BLOCKS, _BLOCK_BYTES, _LARGEST_ROW_BYTES = 3, 8 * 2**20, 32 * 2**20
_TIMED_CHUNKS = 8
_SECONDS_PER_CHUNK = 100e-6  # To find and fetch one, whatever its size.


class ArrayChoice(NamedTuple):
    goal: str
    fields: Document  # Of the array's document.
    measured: MeasuredColumn | None = None  # None if an earlier run chose.
    advice: str = ""

    def to_bytes(self) -> bytes:
        return json.dumps({"goal": self.goal, "fields": self.fields}).encode()


def can_be_measured(array: ZarrArray) -> bool:
    has_values = bool(array.shape) and 0 not in array.shape
    return array.dtype.kind in "biufc" and has_values and array.row_bytes <= _LARGEST_ROW_BYTES


def note_of(store: ZarrStore, path: str) -> bytes:
    return store.read(posixpath.join(path, NOTE), _LARGEST_NOTE_BYTES) or b""


def remembered(text: bytes, path: str, document: Document, goal: str) -> ArrayChoice | None:
    """What an earlier run chose for this goal. A note that is damaged or no longer fits counts as none."""
    try:
        note = json.loads(text)
        fields = {name: note["fields"][name] for name in GRID_FIELDS if name in note["fields"]}
        ZarrArray.parse(path, document | fields)
        if note["goal"] == goal:
            return ArrayChoice(goal, fields)
    except (ValueError, KeyError, TypeError, RecursionError, Unsupported):
        pass
    return None


def choose(
    store: ZarrStore, array: ZarrArray, document: Document, stored: Sizes, goal: str, must_stop: Callable[[], bool]
) -> ArrayChoice | None:
    """None if the sample has no stored chunk."""
    if must_stop():
        raise OutOfTime
    type = ColumnType.of(array.dtype, array.shape[1:])
    lengths = chunk_lengths(type, goal)
    blocks = _sample(
        store, array, stored, max(lengths[-1], _BLOCK_BYTES // array.row_bytes // lengths[-1] * lengths[-1])
    )
    if not blocks:
        return None
    candidates = compressed_arrays(type, sorted({min(rows, array.rows) for rows in lengths}))
    if not can_take_differences(array, document):
        candidates = [each for each in candidates if each.codec and each.codec.name != DELTA]
    if can_take_pictures(array):
        candidates.append(ColumnStorage(type, ARRAY, EXACT_JPEG_XL, (1, *array.shape[1:])))

    def try_out(storage: ColumnStorage) -> Trial:
        trial = _trial(storage, ZarrArray.parse(array.path, document | changes_for(array, document, storage)), blocks)
        # The programs that read the store would fail until they register the codec.
        return trial._replace(can_be_taken=storage.codec != EXACT_JPEG_XL)

    present = _trial(ColumnStorage(type, ARRAY, compressor_of(array), array.chunks), array, blocks)
    verdict = search(goal, present, candidates, try_out, must_stop)
    fields = {}
    if verdict.chosen is not present:
        fields = changes_for(array, document, verdict.chosen.storage)
    size, advice = sum(stored.values()), ""
    forgone = verdict.forgone(size)
    if forgone:
        option = shlex.quote(f"{array.path}=jpegxl".lstrip("="))
        advice = f"it {forgone} with --compression {option}, which zarr reads once imagecodecs' codecs are registered"
    return ArrayChoice(goal, fields, verdict.describe(array.path, goal, size), advice)


def _sample(store: ZarrStore, array: ZarrArray, stored: Sizes, rows: int) -> list[Array]:
    """A few runs of rows, spread over the array."""
    count = max(1, array.rows // rows)
    numbers = sorted({count * (2 * each + 1) // (2 * _SAMPLED_BLOCKS) for each in range(_SAMPLED_BLOCKS)})
    boxes = [array.box(number * rows, (number + 1) * rows) for number in numbers]
    reader, blocks = BlockReader(store, array, stored, boxes), []
    for box in boxes:
        block = np.empty([stop - start for start, stop in box], array.dtype)
        if reader.fill(box, block) != []:
            blocks.append(block)
    return blocks


def _trial(storage: ColumnStorage, array: ZarrArray, blocks: list[Array]) -> Trial:
    """Chunks that are longer than a block are cut to it, and their cost is scaled up."""
    rows = min(array.chunks[0], len(blocks[0]))
    cut = replace(array, chunks=(rows, *array.chunks[1:]), sharding=None)
    coder, encoded, decoded_bytes = ChunkCoder(cut), [], 0
    for block in blocks:
        whole_bands = block[: len(block) // rows * rows]
        decoded_bytes += whole_bands.nbytes
        for _, within_chunk, within_block in grid.overlaps(grid.whole(whole_bands.shape), cut.chunks):
            chunk = np.full(cut.chunks, array.fill)
            chunk[within_chunk] = whole_bands[within_block]
            encoded.append(coder.encode(chunk))
    costs = []
    for data in encoded[:: math.ceil(len(encoded) / _TIMED_CHUNKS)]:
        started = time.thread_time()
        coder.decode(data)
        costs.append(time.thread_time() - started)
    seconds = _SECONDS_PER_CHUNK + float(np.median(costs)) * array.chunks[0] / rows
    chunks_per_window = math.prod(grid.counts(array.shape, array.chunks)[1:]) * (1 + 1 / array.chunks[0])
    return Trial(storage, decoded_bytes / sum(map(len, encoded)), seconds * chunks_per_window)
