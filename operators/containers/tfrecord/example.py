"""The protobuf message `tf.train.Example`, parsed into places so that only what is asked for is read."""

from __future__ import annotations

import bisect
from array import array
from collections.abc import Iterator
from functools import cached_property
from typing import Protocol

import numpy as np

from ...errors import SourceError
from ...model.columns import Array

BYTES, FLOATS, INTEGERS = "bytes", "floats", "integers"
_KINDS = {1: BYTES, 2: FLOATS, 3: INTEGERS}
_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_FIXED_BYTES = {_FIXED_32: 4, _FIXED_64: 8}
_UNPACKED = {BYTES: _DELIMITED, FLOATS: _FIXED_32, INTEGERS: _VARINT}
_LONGEST_VARINT = 10
_LONGEST_KEY = 4096
_MOST_FEATURES = 100_000
_MOST_PIECES = 10_000_000
_PIECE_BYTES = 2**20


class Sliceable(Protocol):
    """A record's bytes, in memory or on disk."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes | memoryview: ...


def _malformed(what: str) -> SourceError:
    return SourceError(f"The record is not a tf.train.Example: {what}.")


def _varint(head: bytes | memoryview, at: int) -> tuple[int, int]:
    """The number at `at`, and where it ends."""
    value = shift = 0
    for byte in head[at : at + _LONGEST_VARINT]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, at + shift // 7
    raise _malformed("a number does not end")


def _fields(data: Sliceable, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """The number, wire type, start and stop of each field's value."""
    while start < stop:
        head = data[start : min(start + 2 * _LONGEST_VARINT, stop)]
        tag, first = _varint(head, 0)
        wire = tag & 7
        if wire == _DELIMITED:
            size, first = _varint(head, first)
        elif wire == _VARINT:
            size = _varint(head, first)[1] - first
        elif wire in _FIXED_BYTES:
            size = _FIXED_BYTES[wire]
        else:
            raise _malformed(f"a field has the wire type {wire}")
        first += start
        start = first + size
        if start > stop:
            raise _malformed("a field is longer than its message")
        yield tag >> 3, wire, first, start


def parse_example(data: Sliceable) -> dict[str, ExampleFeature]:
    features = {}
    for number, wire, start, stop in _fields(data, 0, len(data)):
        if (number, wire) != (1, _DELIMITED):
            continue
        for inner, inner_wire, first, last in _fields(data, start, stop):
            if (inner, inner_wire) == (1, _DELIMITED):
                key, feature = _entry(data, first, last)
                features[key] = feature
                if len(features) > _MOST_FEATURES:
                    raise _malformed(f"it has over {_MOST_FEATURES:,} features")
    return features


def _entry(data: Sliceable, start: int, stop: int) -> tuple[str, ExampleFeature]:
    key, feature = "", ExampleFeature(data, None)
    for number, wire, first, last in _fields(data, start, stop):
        if (number, wire) == (1, _DELIMITED):
            key = bytes(data[first : min(last, first + _LONGEST_KEY)]).decode(errors="replace")
        elif (number, wire) == (2, _DELIMITED):
            for kind, kind_wire, *span in _fields(data, first, last):
                if kind in _KINDS and kind_wire == _DELIMITED:
                    if feature.kind != _KINDS[kind]:
                        feature = ExampleFeature(data, _KINDS[kind])
                    feature.lists.extend(span)
    return key, feature


class ExampleFeature:
    """A list of byte strings, float32 or int64. `kind` is None if it is empty of all three."""

    def __init__(self, data: Sliceable, kind: str | None) -> None:
        self._data = data
        self.kind = kind
        self.lists = array("q")  # The start and stop of each message that adds to it: nearly always one.

    @cached_property
    def _values(self) -> array[int]:
        """The start and stop of each string, packed run or lone number."""
        spans = array("q")
        for place in range(0, len(self.lists), 2):
            for number, wire, start, stop in _fields(self._data, self.lists[place], self.lists[place + 1]):
                if number == 1:
                    if wire not in (_DELIMITED, _UNPACKED[self.kind or BYTES]):
                        raise _malformed(f"a list of {self.kind} holds another type")
                    if len(spans) >= 2 * _MOST_PIECES:
                        raise _malformed(f"a list has over {_MOST_PIECES:,} pieces")
                    spans.extend((start, stop))
        return spans

    @cached_property
    def _pieces(self) -> tuple[array[int], array[int]]:
        """Numbers in pieces that decode alone: the start and stop of each, and the count before each."""
        spans, counts = array("q"), array("q", [0])
        for place in range(0, len(self._values), 2):
            start, stop = self._values[place : place + 2]
            while start < stop:
                end = min(start + _PIECE_BYTES, stop)
                if self.kind == FLOATS:
                    count, torn = divmod(end - start, 4)
                else:
                    ends = np.frombuffer(self._data[start:end], np.uint8) < 0x80
                    count, torn = int(np.count_nonzero(ends)), int(ends[::-1].argmax())
                if not count or (torn and end == stop):
                    raise _malformed("a list of numbers ends inside one")
                spans.extend((start, end - torn))
                counts.append(counts[-1] + count)
                start = end - torn
        return spans, counts

    def __len__(self) -> int:
        if self.kind in (FLOATS, INTEGERS):
            _, counts = self._pieces
            return counts[-1]
        return len(self._values) // 2

    def strings(self, start: int, stop: int, longest: int = 2**63) -> list[bytes | memoryview]:
        """Byte strings `start:stop`, or the first `longest` bytes of each."""
        spans = self._values[2 * start : 2 * stop]
        return [self._data[a : min(b, a + longest)] for a, b in zip(spans[::2], spans[1::2], strict=True)]

    def numbers(self, start: int, stop: int) -> Array:
        """Numbers `start:stop` as float32 or int64."""
        spans, counts = self._pieces
        blocks = [np.empty(0, np.float32 if self.kind == FLOATS else np.int64)]
        for place in range(bisect.bisect_right(counts, start) - 1, bisect.bisect_left(counts, stop)):
            piece = self._data[spans[2 * place] : spans[2 * place + 1]]
            if self.kind == FLOATS:
                values = np.frombuffer(piece, "<f4")
            else:
                values = _varints(np.frombuffer(piece, np.uint8))
            blocks.append(values[max(0, start - counts[place]) : stop - counts[place]])
        return np.concatenate(blocks)


def _varints(data: Array) -> Array:
    ends = np.flatnonzero(data < 0x80)
    values = data[ends].astype(np.uint64)
    if len(ends) < len(data):
        lengths = np.diff(ends, prepend=-1)
        longest = int(lengths.max())
        if longest > _LONGEST_VARINT:
            raise _malformed("a number does not end")
        for back in range(1, longest):  # From the most significant group of seven bits to the least.
            longer = np.flatnonzero(lengths > back)
            values[longer] = values[longer] << np.uint64(7) | data[ends[longer] - back] & 0x7F
    return values.view(np.int64)
