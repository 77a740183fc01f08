"""Whether two episodes hold the same values, however each is stored."""

from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from ...codecs.encoded import EncodedColumn
from ...codecs.stacks import StackColumn
from ...codecs.video import VideoColumn
from ...model.columns import Array, Column, Values, as_column
from ...model.episode import EpisodeData
from ...model.json_values import to_json
from ...model.rows import unequal
from ..shards.arrays import StoredChunks

_FIELDS = ("num_steps", "seed", "instruction", "metadata", "splits")


def episode_differences(a: EpisodeData, b: EpisodeData) -> list[str]:
    """One phrase for each field or column that differs."""
    values = {name: (getattr(a, name), getattr(b, name)) for name in _FIELDS}
    values |= {"success": (a.is_success(), b.is_success()), "complete": (a.is_complete(), b.is_complete())}
    texts = {name: [to_json(value, sort_keys=True) for value in pair] for name, pair in values.items()}
    found = [f"{name}: {first:.80} and {second:.80}" for name, (first, second) in texts.items() if first != second]
    for name in {**a.columns, **b.columns}:
        if name not in b.columns:
            found.append(f"{name}: only in the first")
        elif name not in a.columns:
            found.append(f"{name}: only in the second")
        else:
            difference = column_difference(as_column(a.columns[name]), as_column(b.columns[name]))
            if difference:
                found.append(f"{name}: {difference}")
    return found


def column_difference(a: Column, b: Column) -> str | None:
    """How two columns differ, or None. NaN equals NaN, and a gap equals a gap."""
    if a.type != b.type:
        return f"{a.type} and {b.type}"
    if len(a) != len(b):
        return f"{len(a)} and {len(b)} rows"
    if isinstance(a, StoredChunks) and isinstance(b, StoredChunks) and a.has_chunks_of(b):
        return None
    if isinstance(a, VideoColumn) and isinstance(b, VideoColumn) and _same_packets(a, b):
        return None
    if isinstance(a, StackColumn) and isinstance(b, StackColumn) and _same_frames(a, b):
        return None
    for start, stop in a.spans():
        if not _same_bytes(a, b, start, stop):
            row = first_different_row(a.read(start, stop), b.read(start, stop))
            if row is not None:
                return f"first differs in row {start + row}"
    return None


def _same_bytes(a: Column, b: Column, start: int, stop: int) -> bool:
    if not (isinstance(a, EncodedColumn) and isinstance(b, EncodedColumn)):
        return False
    alike = (a.codec, a.grid.chunk) == (b.codec, b.grid.chunk)
    return alike and list(a.chunks(start, stop)) == list(b.chunks(start, stop))


def _same_frames(a: StackColumn, b: StackColumn) -> bool:
    return np.array_equal(a.firsts, b.firsts) and not column_difference(a.frames, b.frames)


def _same_packets(a: VideoColumn, b: VideoColumn) -> bool:
    """Whether a decoder is given the same input for both, which is far cheaper to tell than what it makes of it."""
    return a.depth == b.depth and all(x == y for x, y in zip_longest(_decoder_input(a), _decoder_input(b)))


def _decoder_input(column: VideoColumn) -> Iterator[object]:
    for clip in column.clips:
        with clip.file.blamed():
            table, first = clip.file.table, clip.first_frame
            key = table.key_for(first)
            packets = table.decodable(key, key, table.end_of(key, first + clip.count))
            shown = np.argsort(table.frame_of[packets]).tolist()
            yield table.parameters, first - int(table.frame_of[key]), clip.count, shown
            for _, contents in clip.file.fetch(table, packets):
                yield from map(bytes, contents)


def first_different_row(a: Values, b: Values) -> int | None:
    """For blocks of the same type and length."""
    if isinstance(a, list) or isinstance(b, list):
        return next((row for row, (x, y) in enumerate(zip(a, b, strict=True)) if not _same_row(x, y)), None)
    differs = unequal(a, b)
    if not differs.any():
        return None
    return int(np.unravel_index(differs.argmax(), differs.shape)[0])


def _same_row(a: Array | None, b: Array | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.shape == b.shape and not unequal(a, b).any()
