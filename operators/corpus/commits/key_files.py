"""Keeping key files for the parts that their range of keys cannot rule out. Keys that count up never need any."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Container, Sequence
from itertools import groupby

from ...errors import CorpusError
from ...model.columns import Array
from ..index import sorted_table
from ..index.key_file import MOST_PARTS, KeyFile, hashes_in, table_name
from ..index.schemas import EPISODES, PAIRS, key_range
from ..index.snapshot import TablePart
from ..index.sorted_table import SortedTable
from .draft import Draft

_MOST_ENTRIES = 2**21  # Of one file, which is built in memory.
_FULL_PARTS_LEFT_OUT = 3  # So most commits write no key file, and a look-up reads this much besides.
_MOST_OVERLAPS = 4
_OLDER_PARTS_AT_ONCE = 32  # That other writers left without a key file.
_TIER_RATIO = 2


def update(draft: Draft) -> None:
    for kind in (EPISODES, PAIRS):
        if not draft.has_changed(kind):
            continue
        table = draft.table(kind)
        paths = {part.file.path for part in table.parts}
        files = {}
        for file in draft.key_files(kind):
            with contextlib.suppress(CorpusError):  # What is damaged is made again.
                if 2 * _entries_for(file, paths) > file.entry.rows:
                    files[file.entry.file.path] = file
        kept = list(files.values())
        for parts in _to_enter(draft, table, kept):
            kept = _merged(draft, kept, {part.file.path: hashes_in(table, part) for part in parts}, paths)
        draft.set_entries(table_name(kind), tuple(file.entry for file in kept))


def drop(draft: Draft, paths: Container[str]) -> None:
    """Give up some key files. Later commits make them again."""
    for kind in (EPISODES, PAIRS):
        kept = [file.entry for file in draft.key_files(kind) if file.entry.file.path not in paths]
        draft.set_entries(table_name(kind), tuple(kept))


def _entries_for(file: KeyFile, paths: set[str]) -> int:
    return sum(count for path, count in file.parts.items() if path in paths)


def _to_enter(draft: Draft, table: SortedTable, files: Sequence[KeyFile]) -> list[list[TablePart]]:
    """The parts that need a key file now, in groups that fit one."""
    known = {path for file in files for path in file.parts}
    loose = [part for part in table.parts if part.file.path not in known]
    if _are_few(loose):
        return []
    if table.kind is EPISODES:
        scattered = _scattered(table.parts)
        loose = [part for part in loose if part.file.path in scattered]
    if _are_few(loose):
        return []
    older = {part.file.path for part in draft.before.table(table.kind).parts}
    waiting = [part.file.path for part in loose if part.file.path in older][_OLDER_PARTS_AT_ONCE:]
    later = set(waiting)
    groups: list[list[TablePart]] = [[]]
    entries = 0
    for part in loose:
        if part.file.path in later:
            continue
        if entries >= _MOST_ENTRIES or len(groups[-1]) == MOST_PARTS:
            groups.append([])
            entries = 0
        groups[-1].append(part)
        entries += part.rows * len(table.kind.keys)
    return groups


def _are_few(parts: Sequence[TablePart]) -> bool:
    return bool(
        sum(part.stats["decoded_bytes"] for part in parts) <= _FULL_PARTS_LEFT_OUT * sorted_table.MAX_PART_BYTES
    )


def _scattered(parts: Sequence[TablePart]) -> set[str]:
    """The paths of the ledger's parts whose range of keys overlaps that of many others of their dataset."""
    found = set()
    for _, group in groupby(parts, lambda part: (part.first[0], part.last[0])):
        ranges = {part.file.path: key_range(part) for part in group}
        lows, highs = (sorted(each) for each in zip(*ranges.values(), strict=True))
        for path, (low, high) in ranges.items():
            if bisect.bisect_right(lows, high) - bisect.bisect_left(highs, low) > _MOST_OVERLAPS:
                found.add(path)
    return found


def _merged(draft: Draft, files: list[KeyFile], hashes: dict[str, Array], paths: set[str]) -> list[KeyFile]:
    """The files with a new one, which absorbs those that are not much larger. So an entry is seldom written again."""
    files = sorted(files, key=lambda file: -file.entry.rows)
    while files:
        ours, theirs = sum(map(len, hashes.values())), files[-1].entry.rows
        is_full = ours + theirs > _MOST_ENTRIES or len(hashes) + len(files[-1].parts) > MOST_PARTS
        if is_full or theirs > _TIER_RATIO * ours:
            break
        with contextlib.suppress(CorpusError):
            hashes |= {path: each for path, each in files.pop().hashes().items() if path in paths}
    return [*files, KeyFile.write(draft.store, hashes)]
