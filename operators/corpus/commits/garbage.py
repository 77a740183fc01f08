"""Telling the files that some snapshot needs from those that none does."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ...storage import FileInfo, Location
from ...storage.location import in_parallel
from ..files.file_ref import unique_name
from ..files.store import CorpusFiles
from ..index import history, key_file, pages
from ..index.index import Index
from ..index.schemas import DATASETS, SHARDS, TABLES
from ..index.snapshot import Snapshot, TablePart
from ..index.sorted_table import TableKind
from . import dates

_NAME = "[0-9a-f]{28}"
_INDEX_FOLDERS = "|".join(["records", "clock", pages.FOLDER, key_file.FOLDER, *(kind.name for kind in TABLES)])
_OURS = re.compile(
    rf"index/({_INDEX_FOLDERS})/{_NAME}\.(parquet|json|bin)"
    rf"|(manifest|index/({_INDEX_FOLDERS})|shards/{_NAME}(/.+)?)/\.[0-9a-f]{{16}}\.tmp"
    rf"|shards/{_NAME}/((episodes|steps)\.parquet|arrays\.zarr/(.+/)?(zarr\.json|c(\.0)+)|videos/.+/\d+\.mp4)"
)
_VERSIONS_AT_ONCE = 256
_FEW_VERSIONS = 100
_VERSIONS_PAST_NEWEST = 1024


def store_time(store: CorpusFiles) -> float:
    """The present by the store's own clock, which is the one that dates its files."""
    if store.root.is_local:
        return dates.present(store)
    folder, name = store.root / "index/clock", f"{unique_name()}.json"
    (folder / name).write(b"{}")
    times = {file.name: file.modified for file in folder.files()}  # A listing gives finer times than a look.
    (folder / name).remove()
    if name not in times:  # Another `gc` took it.
        return store_time(store)
    return times[name]


def listed(store: CorpusFiles, folder: str) -> Iterator[FileInfo]:
    return (replace(file, name=f"{folder}/{file.name}") for file in (store.root / folder).files())


def snapshot_files(store: CorpusFiles, newest: Snapshot) -> Iterator[FileInfo]:
    """The files in `manifest/`. Expired ones are left out where they are most, except when their number doubles."""
    first, end = newest.expiry.versions_before, newest.version + 1
    if first <= end - first + _FEW_VERSIONS or first.bit_length() < end.bit_length():
        yield from listed(store, "manifest")
        return
    versions = list(range(first, end))
    if store.root.is_local:  # The search for the newest does not see past a long run of lost files.
        later = range(end, end + _VERSIONS_PAST_NEWEST)
        versions += [version for version in later if os.path.exists(history.snapshot_location(store, version).path)]
    for start in range(0, len(versions), _VERSIONS_AT_ONCE):
        locations = [history.snapshot_location(store, each) for each in versions[start : start + _VERSIONS_AT_ONCE]]
        for file in filter(None, in_parallel(Location.info, locations)):
            yield replace(file, name=f"manifest/{file.name}")


def shard_files(store: CorpusFiles, children: Sequence[FileInfo]) -> Iterator[FileInfo]:
    """The files in these children of `shards/`. Links to folders are not followed."""

    def files_of(child: FileInfo) -> list[FileInfo]:
        path = f"shards/{child.name}"
        if not child.is_folder:
            return [replace(child, name=path)]
        if store.root.is_local and os.path.islink((store.root / path).path):
            return []
        return list(listed(store, path))

    for start in range(0, len(children), _VERSIONS_AT_ONCE):
        for files in in_parallel(files_of, children[start : start + _VERSIONS_AT_ONCE]):
            yield from files


def is_ours(path: str) -> bool:
    """Whether rollmill gives files this name. Snapshots do not count, as they are never removed."""
    return bool(_OURS.fullmatch(path))


def named_at(path: str) -> float:
    """When one of our files was named, in seconds by its writer's clock."""
    name = re.search(_NAME, path)
    if name is None:
        return 0.0
    return int(name[0][:12], 16) / 1000


def remove(store: CorpusFiles, paths: Sequence[str]) -> None:
    """Delete files, and on a local disk the folders of shards that this leaves empty."""
    in_parallel(lambda path: (store.root / path).remove(), paths)
    if store.root.is_local:
        for folder in {"/".join(path.split("/")[:2]) for path in paths if path.startswith("shards/")}:
            _remove_if_empty((store.root / folder).path)


def remove_abandoned_folders(store: CorpusFiles, children: Iterable[FileInfo], until: float) -> None:
    """A killed writer may leave a shard's folder without a file in it."""
    if not store.root.is_local:
        return
    for child in children:
        if child.is_folder and child.modified <= until and re.fullmatch(_NAME, child.name):
            _remove_if_empty((store.root / f"shards/{child.name}").path)


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        for inner, _, _ in os.walk(folder, topdown=False):
            os.rmdir(inner)


def snapshots(store: CorpusFiles, versions: Iterable[int]) -> Iterator[Snapshot]:
    ordered = sorted(versions)
    for start in range(0, len(ordered), _VERSIONS_AT_ONCE):
        yield from in_parallel(lambda version: history.load(store, version), ordered[start : start + _VERSIONS_AT_ONCE])


class References:
    """The files that some versions need. Versions share most of their index, and each part is read once."""

    def __init__(self, store: CorpusFiles) -> None:
        self.tagged: set[int] = set()  # By the versions given to `keep`.
        self._store = store
        self._versions: set[int] = set()
        self._paths: set[str] = set()  # Of index files, and of shards' folders.

    def keep(self, versions: Iterable[int], *, with_tagged: bool = True) -> None:
        """Note what these versions need, and the versions that they tag."""
        for snapshot in self._add(versions):
            self.tagged.update(snapshot.tags.values())
        if with_tagged:
            for _ in self._add(self.tagged):
                pass

    def needs(self, path: str) -> bool:
        return path in self._paths or "/".join(path.split("/")[:2]) in self._paths

    def _add(self, versions: Iterable[int]) -> Iterator[Snapshot]:
        new = set(versions) - self._versions
        unread: list[tuple[TableKind, TablePart]] = []
        for snapshot in snapshots(self._store, new):
            for name, entries in snapshot.tables.items():
                fresh = [entry for entry in entries if entry.file.path not in self._paths]
                parts = [p for p in pages.unfold(self._store, fresh) if p.file.path not in self._paths]
                self._paths.update(part.file.path for part in (*fresh, *parts))
                unread += [(kind, part) for kind in (SHARDS, DATASETS) if kind.name == name for part in parts]
            if len(unread) >= _VERSIONS_AT_ONCE:
                self._follow(unread)
            yield snapshot
        self._follow(unread)
        self._versions |= new

    def _follow(self, unread: list[tuple[TableKind, TablePart]]) -> None:
        def note(item: tuple[TableKind, TablePart]) -> None:
            kind, part = item
            rows = Index(self._store, Snapshot()).table(kind).load(part)
            if kind is SHARDS:
                self._paths.update([f"shards/{id}" for id in rows["id"].to_pylist()])
            else:
                self._paths.update(rows["path"].to_pylist())

        in_parallel(note, unread)
        unread.clear()
