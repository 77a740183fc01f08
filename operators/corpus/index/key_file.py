"""A key file says which of some parts of a table may hold a key, at the cost of one small read.

It names those parts by path, and parts never change. So it stays true whoever commits, and a part that it does not
name is simply read.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...model.columns import Array
from ...model.rows import among
from ..files.file_ref import checksum, unique_name
from ..files.store import CorpusFiles
from .hashing import text_hashes
from .snapshot import TablePart
from .sorted_table import SortedTable, TableKind

FOLDER = "keys"
MOST_PARTS = 2**16
_NUMBER_BITS = np.uint64(MOST_PARTS - 1)  # An entry is a key's hash, with its part's number in these.
_BLOCK_ENTRIES = 2048
_BLOCK_BYTES = 8 * _BLOCK_ENTRIES
_BLOCKS_AT_ONCE = 256


def table_name(kind: TableKind) -> str:
    """Under which a snapshot's `tables` list the key files of a table."""
    return f"{kind.name}_{FOLDER}"


def short_hashes(hashes: Array) -> Array:
    """What key files keep of these hashes, in order."""
    return np.sort(hashes & ~_NUMBER_BITS)


def hashes_in(table: SortedTable, part: TablePart) -> Array:
    """The short hashes of the keys that a part has."""

    def load() -> Array:
        return short_hashes(np.concatenate([text_hashes(table.column(part, name)) for name in table.kind.keys]))

    return table.store.cached((part.file.path, "hashes"), load, lambda hashes: hashes.nbytes)


@dataclass(frozen=True)
class _Header:
    parts: dict[str, int]  # The number of entries, by path.
    firsts: Array  # Of each block.
    checksums: list[str]


@dataclass(frozen=True)
class KeyFile:
    """Reading it raises CorpusError if it is damaged."""

    store: CorpusFiles
    entry: TablePart  # In the snapshot.

    @classmethod
    def write(cls, store: CorpusFiles, hashes: Mapping[str, Array]) -> KeyFile:
        """From the short hashes of each part, by its path."""
        entries = np.concatenate(list(hashes.values())).astype("<u8", copy=False)
        entries |= np.repeat(np.arange(len(hashes), dtype=np.uint16), [len(each) for each in hashes.values()])
        entries.sort()
        data = entries.data.cast("B")
        content = {
            "parts": {path: len(each) for path, each in hashes.items()},
            "firsts": entries[::_BLOCK_ENTRIES].tolist(),
            "checksums": [checksum(data[at : at + _BLOCK_BYTES]) for at in range(0, len(data), _BLOCK_BYTES)],
        }
        header = json.dumps(content, separators=(",", ":")).encode()
        file = store.write(f"index/{FOLDER}/{unique_name()}.bin", header + data)
        return cls(store, TablePart(file, len(entries), (), (), {"header": [len(header), checksum(header)]}))

    @property
    def parts(self) -> dict[str, int]:
        """How many entries it has for each part, by path."""
        return self._header.parts

    def parts_with(self, wanted: Array) -> set[str]:
        """The paths of the parts that have any of these short hashes."""
        firsts = self._header.firsts
        needed = np.zeros(len(firsts) + 1, np.int64)  # Equal hashes may run through several blocks.
        np.add.at(needed, np.maximum(firsts.searchsorted(wanted) - 1, 0), 1)
        np.add.at(needed, firsts.searchsorted(wanted | _NUMBER_BITS, "right"), -1)
        numbers: set[int] = set()
        for entries in self._blocks(np.flatnonzero(needed.cumsum()).tolist()):
            numbers.update(np.unique(entries[among(entries & ~_NUMBER_BITS, wanted)] & _NUMBER_BITS).tolist())
        paths = list(self.parts)
        return {paths[number] for number in numbers}

    def hashes(self) -> dict[str, Array]:
        """All that `write` was given."""
        entries = np.concatenate(list(self._blocks(list(range(len(self._header.firsts))))))
        entries = entries[np.argsort(entries.astype(np.uint16), kind="stable")]
        entries &= ~_NUMBER_BITS
        return dict(zip(self.parts, np.split(entries, np.cumsum(list(self.parts.values()))[:-1]), strict=True))

    def _blocks(self, numbers: list[int]) -> Iterator[Array]:
        file, start = self.entry.file, self.entry.stats["header"][0]
        for at in range(0, len(numbers), _BLOCKS_AT_ONCE):
            some = numbers[at : at + _BLOCKS_AT_ONCE]
            spans = [(start + n * _BLOCK_BYTES, min(start + (n + 1) * _BLOCK_BYTES, file.size)) for n in some]
            blocks = self.store.read_ranges(file, spans)
            for number, block in zip(some, blocks, strict=True):
                self._check(block, self._header.checksums[number])
            yield np.frombuffer(b"".join(blocks), "<u8")

    @cached_property
    def _header(self) -> _Header:
        size, expected = self.entry.stats["header"]

        def load() -> _Header:
            (data,) = self.store.read_ranges(self.entry.file, [(0, size)])
            self._check(data, expected)
            content = json.loads(bytes(data))
            return _Header(content["parts"], np.array(content["firsts"], np.uint64), content["checksums"])

        return self.store.cached(self.entry.file.path, load, lambda _: 3 * size)

    def _check(self, data: memoryview, expected: str) -> None:
        if checksum(data) != expected:
            raise self.store.damaged(self.entry.file, f"expected checksum {expected}, found {checksum(data)}")
