"""Finding the rows that have some keys, in a table that is sorted by something else."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import CorpusError
from ...logs import logger_for
from ...model.columns import Array
from ...model.rows import among
from ...storage.location import in_parallel
from .hashing import text_hashes
from .key_file import KeyFile, hashes_in, short_hashes
from .schemas import key_range, key_rank, range_of
from .snapshot import TablePart
from .sorted_table import SortedTable

_log = logger_for(__name__)

_FEW_PARTS = 2  # Reading so many costs no more than ruling them out.
_FEW_KEYS = 4096


class KeySearch:
    """One look-up of many keys. It rules parts out by their range of keys, then by key files, then by their hashes."""

    def __init__(self, table: SortedTable, files: Sequence[KeyFile], keys: pa.Array) -> None:
        self._table, self._files, self._keys = table, files, keys

    def parts(self, parts: Sequence[TablePart]) -> list[TablePart]:
        """Those of these parts that may have one of the keys."""
        if not len(self._keys):
            return []
        parts = self._in_range(parts)
        if len(parts) <= _FEW_PARTS:
            return parts
        unknown = {part.file.path for part in parts}
        found = set()
        for answered, hits in self._answers(unknown):
            found |= hits
            unknown -= answered
        return [
            part for part in parts if part.file.path in found or (part.file.path in unknown and self._has_hash(part))
        ]

    def rows(self, parts: Sequence[TablePart]) -> pa.Table:
        """The rows of these parts that have one of the keys."""
        found = []
        for rows in map(self._table.load, self.parts(parts)):
            is_wanted = np.zeros(len(rows), bool)
            for name in self._table.kind.keys:
                is_wanted |= pc.is_in(rows[name], self._keys_like(rows[name])).to_numpy()
            found.append(rows.filter(is_wanted))
        return self._table.concat(found)

    def _in_range(self, parts: Sequence[TablePart]) -> list[TablePart]:
        if not parts or "min_key" not in parts[0].stats:
            return list(parts)
        lowest, highest = map(key_rank, range_of(self._keys))
        ranges = [(part, *key_range(part)) for part in parts]
        ranges = [(part, low, high) for part, low, high in ranges if low <= highest and lowest <= high]
        if len(ranges) > _FEW_PARTS and 1 < len(self._keys) <= _FEW_KEYS:
            ranks = sorted(map(key_rank, self._keys.to_pylist()))
            return [part for part, low, high in ranges if ranks[bisect.bisect_left(ranks, low)] <= high]
        return [part for part, _, _ in ranges]

    def _answers(self, paths: set[str]) -> list[tuple[set[str], set[str]]]:
        """From each key file, which of these parts it knows, and which parts have a hash."""

        def ask(file: KeyFile) -> tuple[set[str], set[str]]:
            try:
                known = paths.intersection(file.parts)
                if known:
                    return known, file.parts_with(self._short_hashes)
            except CorpusError as error:
                _log.info("Reading the index itself, as a key file cannot be used: %s", error)
            return set(), set()

        if self._table.store.root.is_local:
            return list(map(ask, self._files))
        return in_parallel(ask, self._files)

    def _has_hash(self, part: TablePart) -> bool:
        fewer, more = sorted((hashes_in(self._table, part), self._short_hashes), key=len)
        return bool(among(fewer, more).any())

    def _keys_like(self, column: pa.ChunkedArray) -> pa.Array:
        """The keys that may be in one part's column. With all of them, every part would cost as much as the search."""
        if len(self._keys) <= max(_FEW_KEYS, len(column)):
            return self._keys
        order, ordered = self._by_hash
        theirs = np.sort(text_hashes(column))
        starts, stops = ordered.searchsorted(theirs), ordered.searchsorted(theirs, "right")
        counts = stops - starts
        places = np.repeat(stops - counts.cumsum(), counts) + np.arange(counts.sum())
        return self._keys.take(order[places])

    @cached_property
    def _hashes(self) -> Array:
        return text_hashes(self._keys)

    @cached_property
    def _short_hashes(self) -> Array:
        return short_hashes(self._hashes)

    @cached_property
    def _by_hash(self) -> tuple[Array, Array]:
        order = np.argsort(self._hashes)
        return order, self._hashes[order]
