"""Which rows of which data files are an episode's, going by the rows' own `episode_index`."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from ...containers.parquet.arrow import to_numpy
from ...containers.parquet.file import ParquetFile
from ...containers.parquet.rows import MAX_EPISODE_ROWS, ParquetCache, ParquetRows, RowNumbers, compact
from ...errors import SourceError, bad_content, bad_source
from ...model.columns import Array
from ...model.rows import groups
from ...storage import FileInfo, Location
from ...storage.location import in_parallel

RowCounts: TypeAlias = dict[FileInfo, int]  # Of one episode, in each file that has some.

_EPISODE_INDEX = ("episode_index",)
_UNNUMBERED = -1  # Stands for the episode of rows whose `episode_index` is null or negative.

STALE_FILE = "The episode list names the wrong data file for some episodes. Their rows were found in other files."
STALE_LENGTH = "The episode list gives some episodes another length than they have rows. The rows were believed."


class RowFinder:
    """Finds episodes in the shared data files of version 3. Other files than the listed one are opened only at need."""

    def __init__(self, root: Location, cache: ParquetCache, all_files: Callable[[], list[FileInfo]]) -> None:
        self._root, self._cache, self._all_files = root, cache, all_files
        self._contents: dict[FileInfo, dict[int, RowNumbers]] = {}

    def rows(self, episode: int, counts: RowCounts) -> ParquetRows:
        files = self._cache.files([(self._root / info.name, info) for info in counts])
        return ParquetRows.of(
            self._cache, list(zip(files, (self._episodes_in(info)[episode] for info in counts), strict=True))
        )

    def find(self, episode: int, listed: Sequence[FileInfo], length: int | None) -> RowCounts:
        """Where an episode's rows are, given where the list has them. Empty if there are none."""
        counts = self._count(episode, listed)
        if sum(counts.values()) == length or not listed:
            return counts
        files = self._all_files()
        if listed[0] not in files:
            return counts
        if not counts:
            counts = self._search(episode, files, files.index(listed[0]))
        if counts and sum(counts.values()) < (length or 0):  # The rest may be in the files around.
            places = [files.index(file) for file in counts]
            counts = self._count(episode, files[max(0, min(places) - 1) : max(places) + 2])
        return choose_files(episode, counts, listed[0], length)

    def refuse_unnumbered(self, episode: int, files: Sequence[FileInfo]) -> None:
        """For an episode with fewer rows than listed: those of no episode may be the rest."""
        for file, rows in self._count(_UNNUMBERED, files).items():
            raise bad_content(
                self._root / file.name,
                f"{rows:,} rows have no episode_index, and episode {episode} has fewer rows than are listed",
                "Number them, or skip the episode.",
            )

    def _search(self, episode: int, files: list[FileInfo], start: int) -> RowCounts:
        for place in sorted(range(len(files)), key=lambda place: abs(place - start)):
            try:
                counts = self._count(episode, [files[place]])
            except SourceError:
                continue  # That is the failure of the episodes listed in it.
            if counts:
                return counts
        return {}

    def _count(self, episode: int, files: Sequence[FileInfo]) -> RowCounts:
        return {file: len(self._episodes_in(file)[episode]) for file in files if episode in self._episodes_in(file)}

    def _episodes_in(self, info: FileInfo) -> dict[int, RowNumbers]:
        if info not in self._contents:
            (file,) = self._cache.files([(self._root / info.name, info)])
            self._contents[info] = _rows_by_episode(file)
        return self._contents[info]


@dataclass
class ListedContent:
    """What the episode list says of one data file."""

    rows: int = 0
    episodes: array[int] = field(default_factory=lambda: array("q"))


def footers_agree(root: Location, listed: Mapping[FileInfo, ListedContent]) -> bool:
    """Whether each file has as many rows as the lengths listed for it, and only of those episodes. No row is read."""

    def agrees(info: FileInfo) -> bool:
        try:
            file = ParquetFile(root / info.name, info)
        except SourceError:
            return True  # That is the failure of the episodes listed in it.
        if _EPISODE_INDEX not in file.types:
            return True  # So is this.
        bounds = (file.bounds(group, _EPISODE_INDEX) for group in range(len(file.starts) - 1))
        episodes = {episode for pair in bounds if pair for episode in pair}
        return file.rows == listed[info].rows and episodes.issubset(listed[info].episodes)

    return all(in_parallel(agrees, list(listed)))


def count_all_rows(root: Location, files: Sequence[FileInfo]) -> tuple[dict[int, RowCounts], dict[FileInfo, str]]:
    """Every episode that the files hold, and why each file that cannot be read cannot."""

    def count(info: FileInfo) -> dict[int, int] | SourceError:
        try:
            file = ParquetFile(root / info.name, info)
            return {episode: len(rows) for episode, rows in _rows_by_episode(file).items() if episode != _UNNUMBERED}
        except SourceError as error:
            return error

    episodes: dict[int, RowCounts] = {}
    faults = {}
    for info, counts in zip(files, in_parallel(count, files), strict=True):
        if isinstance(counts, SourceError):
            faults[info] = str(counts)
            continue
        for episode, rows in counts.items():
            episodes.setdefault(episode, {})[info] = rows
    return episodes, faults


def choose_files(episode: int, counts: RowCounts, listed: FileInfo | None, length: int | None) -> RowCounts:
    """An episode's own rows, where several files have some: they may be its parts, or copies left by an edit."""
    if len(counts) <= 1 or sum(counts.values()) == length:
        return counts
    whole = [file for file, rows in counts.items() if rows == length]
    if listed in whole:
        whole = [listed]
    if len(whole) == 1:
        return {whole[0]: counts[whole[0]]}
    found = " and ".join(f"{rows:,} in {file.name}" for file, rows in counts.items())
    raise SourceError(
        f"Several files have rows of episode {episode} ({found}), and its listed length ({length}) does not tell "
        "which count. Remove the stale file, or skip the episode."
    )


def check_one_recording(rows: ParquetRows, episode: int, length: object) -> None:
    """Refuse rows that start again half way: they are two recordings under one number, not a wrong length."""
    for path in (("frame_index",), ("timestamp",)):
        if path not in rows.types:
            continue
        values = np.ravel(np.asanyarray(rows.values(path)))
        if values.dtype.kind in "iuf" and (values[1:] < values[:-1]).any():
            raise bad_source(
                rows.where(),
                f"has {len(rows):,} rows of episode {episode}, whose listed length is {length}, and their {path[0]} "
                "starts again",
                "Remove the stale rows, or skip the episode.",
            )
        return


def _rows_by_episode(file: ParquetFile) -> dict[int, RowNumbers]:
    episodes = np.maximum(_episode_of_each_row(file), _UNNUMBERED)
    return {episode: compact(rows) for episode, rows in groups(episodes)}


def _episode_of_each_row(file: ParquetFile) -> Array:
    """Each row's `episode_index`. Only row groups of several episodes are read: for the others, the footer tells."""
    path = _EPISODE_INDEX
    if path not in file.types:
        raise bad_source(file.location, "has no column 'episode_index'", "Restore it.")
    if file.rows > 5 * MAX_EPISODE_ROWS:
        raise bad_source(file.location, f"has {file.rows:,} rows; the limit is {5 * MAX_EPISODE_ROWS:,}", "Split it.")
    counts = np.diff(file.starts)
    known = np.full(len(counts), _UNNUMBERED)
    for group in range(len(counts)):
        least, greatest = file.bounds(group, path) or (None, None)
        if type(least) is int and least == greatest:
            known[group] = least
    episodes = np.repeat(known, counts)
    mixed = np.flatnonzero((known < 0) & (counts > 0)).tolist()
    if mixed:
        values = np.ma.filled(np.asanyarray(to_numpy(file.read((path,), mixed)[path])), _UNNUMBERED)
        if values.size != (episodes < 0).sum() or values.dtype.kind not in "iuf":
            raise bad_content(file.location, "'episode_index' should hold one number a row", "Restore it.")
        episodes[episodes < 0] = values.ravel()
    return episodes
