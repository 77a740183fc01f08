"""Hashing whole columns of text at once. The hashes are stored, so they can never change: see docs/format.md."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from ...model.columns import Array

_TEXTS_AT_ONCE = 2**15  # Their words stay in the processor's cache.
_FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
_SHIFTS = np.uint64(30), np.uint64(27), np.uint64(31)
_FACTORS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def mixed(values: Array) -> Array:
    """SplitMix64's finaliser, after which every bit of a uint64 depends on all that it had."""
    values = (values ^ (values >> _SHIFTS[0])) * _FACTORS[0]
    values = (values ^ (values >> _SHIFTS[1])) * _FACTORS[1]
    return np.asarray(values ^ (values >> _SHIFTS[2]))


def text_hashes(texts: pa.Array | pa.ChunkedArray) -> Array:
    """A uint64 for each value of a string column without nulls."""
    chunks = [texts]
    if isinstance(texts, pa.ChunkedArray):
        chunks = texts.chunks
    blocks = [chunk[at : at + _TEXTS_AT_ONCE] for chunk in chunks for at in range(0, len(chunk), _TEXTS_AT_ONCE)]
    return np.concatenate([np.empty(0, np.uint64), *map(_block_hashes, blocks)])


def _block_hashes(texts: pa.Array) -> Array:
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(texts) + 1, 4 * texts.offset).astype(np.intp)
    padded = bytes(data[offsets[0] : offsets[-1]]) + bytes(8)
    word_at = np.ndarray(len(padded) - 7, "<u8", padded, strides=1)
    starts, left = offsets[:-1] - offsets[0], offsets[1:] - offsets[:-1]
    hashes = mixed(left.astype(np.uint64))
    unfinished = np.flatnonzero(left)
    while len(unfinished):
        words = word_at[starts[unfinished]] & _FIRST_BYTES[np.minimum(left[unfinished], 8)]
        hashes[unfinished] = mixed(hashes[unfinished] ^ words)
        starts[unfinished] += 8
        left[unfinished] -= 8
        unfinished = unfinished[left[unfinished] > 0]
    return hashes
