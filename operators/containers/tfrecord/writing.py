"""Writing `tf.train.Example` messages as records. A message is a list of byte strings, so pictures are not copied."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import BinaryIO, TypeAlias

import google_crc32c
import numpy as np

from ...model.columns import Array
from .records import masked

Message: TypeAlias = list[bytes]

LARGEST_MESSAGE = 2**31 - 1  # That protobuf parses.
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3
_SHIFTS = np.arange(0, 64, 7, dtype=np.uint64)


def size_of(message: Message) -> int:
    return sum(map(len, message))


def _field(number: int, value: Message) -> Message:
    head, size = [number << 3 | 2], size_of(value)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return [bytes([*head, size]), *value]


def _packed_varints(numbers: Array) -> bytes:
    values = numbers.astype(np.int64).view(np.uint64).reshape(-1, 1)
    longest = max(1, -(-int(values.max(initial=0)).bit_length() // 7))
    rest = values >> _SHIFTS[:longest]
    is_used = rest > 0
    is_used[:, 0] = True
    groups = rest.astype(np.uint8) & 0x7F
    groups[:, :-1] |= is_used[:, 1:].astype(np.uint8) << 7
    return bytes(groups[is_used].tobytes())


def bytes_feature(strings: Iterable[bytes]) -> Message:
    return _field(_BYTES_LIST, [part for string in strings for part in _field(1, [string])])


def float_feature(blocks: Iterable[Array]) -> Message:
    return _field(_FLOAT_LIST, _field(1, [block.astype("<f4").tobytes() for block in blocks]))


def integer_feature(blocks: Iterable[Array]) -> Message:
    return _field(_INT64_LIST, _field(1, [_packed_varints(block) for block in blocks]))


def example(features: Mapping[str, Message]) -> Message:
    entries: Message = []
    for key, feature in features.items():
        entries += _field(1, _field(1, [key.encode()]) + _field(2, feature))
    return _field(1, entries)


def write_record(file: BinaryIO, message: Message) -> None:
    for parts in ([size_of(message).to_bytes(8, "little")], message):
        crc = 0
        for part in parts:
            crc = google_crc32c.extend(crc, part)
        file.writelines(parts)
        file.write(masked(crc).to_bytes(4, "little"))
